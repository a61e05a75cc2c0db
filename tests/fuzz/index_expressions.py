"""Random index expressions, read and written, against NumPy: eager, abstract and captured.

Run it long with `python -m tests.fuzz.index_expressions [count]`.
"""

import random
import sys
from collections import Counter

import numpy as np

import opreg
import opreg.numpy as xp

CAUGHT = (IndexError, TypeError, ValueError)
REFUSALS = (opreg.GuardError, opreg.RequirementError)
# The first is the example for capture. `a` to `d` are the axes, `j` and `k` sizes of indices.
SIZES = (
    {"a": 4, "b": 5, "c": 3, "d": 6, "j": 7, "k": 2},
    {"a": 3, "b": 2, "c": 5, "d": 4, "j": 1, "k": 3},
    {"a": 1, "b": 3, "c": 1, "d": 2, "j": 2, "k": 0},
    {"a": 2, "b": 0, "c": 3, "d": 0, "j": 2, "k": 1},
)
KINDS = {
    "slice": 8,
    "slice by size": 1,
    "traced slice": 1,
    "int": 3,
    "NumPy int": 1,
    "bare 0-d": 1,
    "traced scalar": 2,
    "traced 0-d": 1,
    "list": 2,
    "mixed list": 1,
    "array": 6,
    "mask": 3,
    "constant mask": 1,
    "None": 3,
    "bool": 1,
    "traced bool": 1,
}
MASKS = ("mask", "constant mask", "traced bool")
ARRAYS = (*MASKS, "list", "mixed list", "array", "bool")
STATEMENTS = (
    *["r = x[{key}]"] * 6,
    "r = x[{key}]; r += 1",
    "x[{key}] = 7.5",
    *["x[{key}] = v"] * 3,
    "x[{key}] = x[{key}] * 2 + 1",
    "x[{key}] += 1",
    "x[{key}] = np.flip(x[{key}])",
    "np.add.at(x, np.s_[{key}], v)",
    "np.maximum.at(x, np.s_[{key}], v)",
)


class Case:
    """One statement about `x`, as text, and recipes for its arguments at any sizes."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.axes = "abcd"[: self.random.choice((0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4))]
        self.recipes, self.kinds = {}, []
        self.key = "".join(f"{item}, " for item in self._items()) or "()"
        if self.key.count(",") == 1 and self.random.random() < 0.7:
            self.key = self.key.removesuffix(", ")
        self.statement = self.random.choice(STATEMENTS)
        self.text = self.statement.format(key=self.key)
        self.dtype = self.random.choice(("float64", "float64", "float32", "int32"))
        self.layout = self.random.choice(("C", "C", "F", "strided"))
        self.names = ["x", *self.recipes, *["v"] * ("v" in self.statement)]
        scope = {"np": np}
        exec(f"def fn({', '.join(self.names)}):\n r = None; {self.text}\n return r", scope)
        self.fn = scope["fn"]

    def __repr__(self):
        return f"seed {self.seed}: {self.text} on {self.layout} {self.dtype}[{self.axes}]"

    def _items(self):
        used = self.random.randint(max(len(self.axes) - 2, 0), len(self.axes))
        if self.random.random() < 0.4:
            cut = self.random.randint(0, used)
            tail = self.axes[len(self.axes) - (used - cut) :]
            return [*self._over(self.axes[:cut]), "...", *self._over(tail)]
        return self._over(self.axes[:used]) + ["0"] * (self.random.random() < 0.03)

    def _over(self, axes):
        items = []
        while axes or self.random.random() < 0.15:
            pool = list(KINDS) if axes else ["None", "None", "bool", "traced bool"]
            (kind,) = self.random.choices(pool, [KINDS[name] for name in pool])
            width = 0 if kind in ("None", "bool", "traced bool") else 1
            if kind in ("mask", "constant mask"):
                width = self.random.randint(1, min(len(axes), 3))
            self.kinds.append(kind)
            items.append(self._item(kind, axes[:width]))
            axes = axes[width:]
        return items

    def _argument(self, recipe):
        name = f"i{len(self.recipes)}"
        self.recipes[name] = recipe
        return name

    def _indices(self, axis, shape):
        dtype = self.random.choice(("int64", "int64", "int8", "uint8", "uint64"))

        def recipe(rng, sizes):
            size = sizes[axis] + (rng.random() < 0.03)  # Now and then one is out of bounds.
            low = 0 if dtype.startswith("u") else -size
            return rng.integers(low, max(size, 1), [sizes.get(s, 1) for s in shape], dtype)

        return self._argument(recipe)

    def _item(self, kind, axes):
        pick = self.random.choice
        small = pick((0, 0, -1, -1, 1, -2, 2))
        start, stop = (pick(("", "", "", 0, 1, 2, -1, -2, 5, -9)) for _ in range(2))
        step = pick(("", "", "", 2, -1, -2, 3))
        match kind:
            case "slice":
                return pick((":", f"{start}:{stop}:{step}", f"{start}:{stop}:{step}"))
            case "slice by size":
                return f"{start}:x.shape[0] - {pick((1, 3))}:{step}"
            case "traced slice":
                return f"{self._indices(axes, '')}:{stop}:{step}"
            case "int" | "NumPy int" | "bare 0-d":
                return {"int": "{}", "NumPy int": "np.int8({})"}.get(kind, "np.array({})").format(
                    small
                )
            case "traced scalar" | "traced 0-d":
                return self._indices(axes, "") + "[()]" * (kind == "traced scalar")
            case "list":
                return pick((f"[{small}]", f"[0, {small}]", f"np.array([[{small}], [0]])", "[]"))
            case "mixed list":
                return f"[{small}, {self._indices(axes, '')}[()]]"
            case "array":
                return self._indices(axes, pick(("k", "k", "k", "j1", "jk", "1")))
            case "mask" | "traced bool":
                return self._argument(
                    lambda rng, sizes: np.array(rng.random([sizes[s] for s in axes]) < 0.6)
                )
            case "constant mask":
                shape = [SIZES[0][s] for s in axes]
                return f"np.arange({np.prod(shape)}).reshape({shape}) % {pick((2, 3))} == 0"
        return pick(("True", "np.True_", "False")) if kind == "bool" else "None"

    def arguments(self, sizes):
        """New arrays, which hold the same values each time."""
        rng = np.random.default_rng([self.seed, *sizes.values()])
        shape = [sizes[axis] for axis in self.axes]
        x = np.array(
            rng.integers(-50, 50, shape), self.dtype, order=self.layout[0].replace("s", "C")
        )
        if self.layout == "strided" and shape:
            x = np.repeat(x, 2, -1)[..., ::-2]
        arrays = [x, *(recipe(rng, sizes) for recipe in self.recipes.values())]
        if "v" in self.names:
            arrays.append(np.array(rng.integers(-50, 50, self._value_shape(arrays)), self.dtype))
        return arrays

    def _value_shape(self, arrays):
        """That of the selection, with some axes dropped, stretched from 1 or put in front."""
        try:
            shape = eval(
                f"x[{self.key}]", {"np": np, **dict(zip(self.names, arrays, strict=False))}
            ).shape
        except IndexError:
            return ()
        chance = random.Random(self.seed).random
        kept = [1 if chance() < 0.25 else size for size in shape]
        if chance() < 0.3:
            return kept[int(chance() * (len(kept) + 1)) :]
        # `ufunc.at` refuses a further axis, but for some keys NumPy forgets to.
        return [1] * (chance() < 0.1 and ".at(" not in self.text) + kept

    @property
    def stretches_a_count(self):
        """Whether NumPy may broadcast a mask's count of 1, which opreg holds equal to the rest."""
        arrays = [kind for kind in self.kinds if kind in ARRAYS]
        return any(kind in MASKS for kind in arrays) and len(arrays) > 1

    @property
    def may_refuse(self):
        """Whether a graph may assume a size, which other data or sizes then break."""
        # An index array that is broadcast with a list has that list's length, as in its example.
        pinned = "array" in self.kinds and not {"list", "mixed list"}.isdisjoint(self.kinds)
        assumes = pinned or "constant mask" in self.kinds or "v" in self.names
        return assumes or self.stretches_a_count


def run_numpy(case, sizes):
    arrays = case.arguments(sizes)
    try:
        return arrays, case.fn(*arrays), None
    except CAUGHT as error:
        return arrays, None, error


def assert_equal(got, arrays, want, expected):
    np.testing.assert_array_equal(arrays[0], expected[0], strict=True)
    if want is not None:
        got = got.numpy() if isinstance(got, opreg.Tensor) else got
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)
        assert np.shares_memory(got, arrays[0]) == np.shares_memory(want, expected[0]), "aliasing"


def steps(array):
    return [s for n, s in zip(array.shape, array.strides, strict=True) if n > 1 and array.size]


def check_eager(case, sizes):
    expected, want, error = run_numpy(case, sizes)
    arrays = case.arguments(sizes)
    try:
        got = case.fn(*map(xp.asarray, arrays))
    except opreg.OpregError as ours:
        if not any(isinstance(ours, kind) and isinstance(error, kind) for kind in CAUGHT):
            raise
        np.testing.assert_array_equal(arrays[0], case.arguments(sizes)[0], "half written")
        return "raised"
    assert error is None, f"NumPy raises {error!r}"
    assert_equal(got, arrays, want, expected)
    if want is not None:
        assert got._scalar == isinstance(want, np.generic), "scalar or 0-d array"
        assert steps(got.numpy()) == steps(want), "layout"
    return "equal"


def check_abstract(case, sizes):
    arrays, want, error = run_numpy(case, sizes)
    if error is not None:
        return "raised"
    # A device that is absent shows any data made on the way.
    try:
        got = case.fn(*(opreg.abstract(array.shape, array.dtype, "npu") for array in arrays))
    except (opreg.IndexingError, opreg.ShapeError):
        if case.stretches_a_count:
            return "refused"
        raise
    if want is not None:
        assert (got.dtype, got._scalar) == (want.dtype, isinstance(want, np.generic))
        for size, real in zip(got.shape, want.shape, strict=True):
            assert not isinstance(size, int) or size == real or case.stretches_a_count, got
    return "equal"


def check_gradient(case, sizes):
    """All statements but the maximum are affine, so one step of NumPy gives the derivative."""
    if run_numpy(case, sizes)[2] is not None:
        return "raised"
    arrays, rng = case.arguments(sizes), np.random.default_rng(case.seed)
    moving = [k for k, name in enumerate(case.names) if name in ("x", "v")]
    moves = [rng.uniform(-1e-3, 1e-3, arrays[k].shape) for k in moving]

    def loss(values):
        held = list(arrays)
        for k, value in zip(moving, values, strict=True):
            held[k] = value.copy() if isinstance(value, opreg.Tensor) else np.array(value)
        result = case.fn(*held)
        parts = [held[0]] if result is None else [held[0], result]
        return sum((p * np.cos(np.arange(p.size)).reshape(p.shape)).sum() for p in parts)

    # The offsets keep the maximum away from ties.
    start = [arrays[k] + rng.uniform(0, 1, arrays[k].shape) for k in moving]
    leaves = [opreg.tensor(value, requires_grad=True) for value in start]
    grads = opreg.grad(loss(leaves), leaves)
    ours = sum((grad.numpy() * move).sum() for grad, move in zip(grads, moves, strict=True))
    theirs = loss([a + b for a, b in zip(start, moves, strict=True)]) - loss(start)
    np.testing.assert_allclose(ours, theirs, atol=1e-9)
    return "equal"


def check_graph(case, graph, sizes):
    expected, want, error = run_numpy(case, sizes)
    arrays = case.arguments(sizes)
    try:
        got = graph(*arrays)
    except opreg.OpregError as ours:
        if error is not None:
            return "raised"
        if isinstance(ours, REFUSALS) and case.may_refuse:
            return "refused"
        raise
    assert error is None, f"NumPy raises {error!r}"
    assert_equal(got, arrays, want, expected)
    return "equal"


CHECKS = {"eager": check_eager, "abstract": check_abstract, "gradient": check_gradient}


class Watch(opreg.Mode):
    """Under a mode, every index goes through its ops and takes no short cut."""

    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs)


def outcomes_of(case, way):
    if way == "watched":
        with Watch():
            return outcomes_of(case, "eager")
    if way in CHECKS:
        return [CHECKS[way](case, sizes) for sizes in SIZES]
    if run_numpy(case, SIZES[0])[2] is not None:
        return ["raised"]
    try:
        graph = opreg.capture(case.fn, dynamic=True)(*case.arguments(SIZES[0]))
    except (opreg.IndexingError, opreg.ShapeError):
        if case.stretches_a_count:
            return ["refused"]
        raise
    graph = opreg.decompose(graph) if way == "decomposed" else graph
    return [check_graph(case, graph, sizes) for sizes in SIZES]


def run(seeds, way):
    """How often the result was equal, both sides raised, or a graph refused."""
    outcomes = Counter()
    for case in map(Case, seeds):
        try:
            outcomes.update(outcomes_of(case, way))
        except BaseException as error:
            error.add_note(f"{way}, {case!r}")
            raise
    return outcomes


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    for way in (*CHECKS, "watched", "captured", "decomposed"):
        print(way, dict(run(range(count), way)))
