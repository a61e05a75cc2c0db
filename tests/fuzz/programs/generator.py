"""Builds a program line by line, running each on NumPy to learn its shapes and its aliases."""

import itertools
import random

import numpy as np

from tests.fuzz.programs import oracle
from tests.fuzz.programs.inputs import INPUT_FEATURES, Inputs
from tests.fuzz.programs.kernels import JOURNAL
from tests.fuzz.programs.program import Program, evaluate
from tests.fuzz.programs.statements import MAKERS, Unfit, repeats_elements

NESTINGS = {"captured": "capture inside a capture", "prepared": "graph inside a graph"}
FEATURES = (
    *INPUT_FEATURES,
    *dict.fromkeys(maker.feature for maker in MAKERS),
    *NESTINGS.values(),
    *("overlapping arguments", "write through a view", "write to a closed-over Tensor"),
    *("output that aliases an input", "outputs that alias each other"),
)


def generate(seed, *, without=(), smooth=False, large=False):
    """The program for `seed`, with none of the `FEATURES` in `without`.

    A `smooth` one is differentiable and all in float64. A `large` one has arrays of about half a
    megabyte.
    """
    unknown = set(without) - set(FEATURES)
    assert not unknown, f"no such features: {unknown}"
    with np.errstate(all="ignore"):
        return Builder(seed, frozenset(without), smooth, large).program()


class Builder:
    def __init__(self, seed, without, smooth, large):
        self.seed, self.without, self.smooth, self.large = seed, without, smooth, large
        self.rng = random.Random(seed)
        self.inputs = Inputs(self.rng, without, smooth, large)
        self.features = self.inputs.features
        self.makers = [m for m in MAKERS if m.feature not in without and (m.smooth or not smooth)]
        self.scope = {**oracle.NAMES, "np": np}
        self.visible = []  # The names that the next line may use.
        self.own = set()  # Those that it may assign to, as `+=` does.
        self.constants, self.lines = [], []
        self.tags = set()  # Further features of the line being made.
        self._names = self._depth = 0

    def program(self):
        rng, inputs = self.rng, self.inputs
        rearranged = inputs.rearranged()
        specs = tuple(map(tuple, inputs.buffers))
        self.buffers = [np.ones(size, dtype) for dtype, size in specs]
        arguments = tuple((f"x{i}", text) for i, text in enumerate(inputs.arguments))
        held = tuple((f"p{i}", text) for i, text in enumerate(inputs.held))
        self.visible = [name for name, _ in arguments + held]
        self.own = {name for name, _ in arguments}
        values = evaluate([text for _, text in arguments + held], self.buffers)
        self.scope.update(zip(self.visible, values, strict=True))
        self.held = [self.scope[name] for name, _ in held]
        pairs = itertools.combinations(values, 2)
        if not any(a is not b and np.shares_memory(a, b) for a, b in pairs):
            self.features.discard("overlapping inputs")  # They only share a buffer.
        self._block(rng.randint(4, 14))
        outputs = self._outputs()
        return Program(
            *(self.seed, specs, arguments, held, tuple(self.constants), tuple(self.lines)),
            *(outputs, rearranged, self.smooth, frozenset(self.features)),
        )

    def _outputs(self):
        names = self.names(lambda x: True, scalars=True)
        outputs = [self._recent(names) for _ in range(self.rng.randint(1, 4))]
        arrays = [self.scope[name] for name in outputs]
        if any(np.shares_memory(x, b) for x in arrays for b in self.buffers):
            self.features.add("output that aliases an input")
        if any(np.shares_memory(x, y) for i, x in enumerate(arrays) for y in arrays[:i]):
            self.features.add("outputs that alias each other")
        if self.constants and self.rng.random() < 0.2:
            outputs.append(self.constants[0][0])
        return tuple(outputs)

    def _block(self, count):
        for _ in range(count):
            wrappers = [name for name, feature in NESTINGS.items() if feature not in self.without]
            if wrappers and self._depth < 2 and self.rng.random() < 0.025:
                self._nest(self.rng.choice(wrappers))
            else:
                any(self._try_line() for _ in range(20))

    def _try_line(self):
        [maker] = self.rng.choices(self.makers, [m.weight for m in self.makers])
        self.tags, self._new, constants = {maker.feature}, [], len(self.constants)
        JOURNAL.clear()
        try:
            line = maker.make(self)
            exec(line, self.scope)
            if any(overlaps for _, _, overlaps in JOURNAL.calls):
                self.tags.add("overlapping arguments")
            # By design no backward passes such a call, so a few are enough to see it refused.
            rare = (
                self.smooth and "overlapping arguments" in self.tags and self.rng.random() > 0.004
            )
            if rare or self.tags & self.without:
                raise Unfit
        except (Unfit, IndexError, OverflowError, TypeError, ValueError):
            del self.constants[constants:]
            return False
        self.lines.append("    " * self._depth + line)
        self.features |= self.tags
        self.visible += [name for name in self._new if name in self.scope]
        self.own.update(self._new)
        return True

    def _nest(self, wrapper):
        """An inner function and its call. Only one captured on the spot closes over values."""
        self._new = []
        given = [self.array(lambda x: True) for _ in range(self.rng.randint(1, 2))]
        name, parameters = self.new("inner"), [self.new() for _ in given]
        self.scope.update({p: self.scope[g] for p, g in zip(parameters, given, strict=True)})
        self.lines.append("    " * self._depth + f"def {name}({', '.join(parameters)}):")
        outer = self.visible, self.own
        closes = wrapper == "captured" and self.rng.random() < 0.5
        self.visible, self.own = (self.visible if closes else []) + parameters, set(parameters)
        self._depth += 1
        self._block(self.rng.randint(1, 4))
        returned = self._recent(self.names(lambda x: True, scalars=True))
        self.lines.append("    " * self._depth + f"return {returned}")
        self._depth -= 1
        self.visible, self.own = outer
        result = self.new()
        self.scope[result] = self.scope[returned]
        self.lines.append(
            "    " * self._depth + f"{result} = {wrapper}({name})({', '.join(given)})"
        )
        self.visible.append(result)
        self.own.add(result)
        self.features.add(NESTINGS[wrapper])

    # What follows serves the makers of statements.

    def new(self, prefix="v", visible=True):
        self._names += 1
        if visible:
            self._new.append(f"{prefix}{self._names}")
        return f"{prefix}{self._names}"

    def value(self, text):
        return eval(text, self.scope)

    def names(self, fits, scalars=False):
        kinds = (np.ndarray, np.generic) if scalars else np.ndarray
        return [n for n in self.visible if isinstance(x := self.scope[n], kinds) and fits(x)]

    def _recent(self, names):
        if not names:
            raise Unfit
        return self.rng.choice(names[-3:] if self.rng.random() < 0.5 else names)

    def array(self, fits=lambda x: x.ndim and x.size, scalars=False):
        return self._recent(self.names(fits, scalars))

    def target(self, fits=lambda x: True, repeats=False):
        """An array to write. NumPy leaves open what lands in an element that is shown twice."""
        name = self.array(
            lambda x: x.flags.writeable and fits(x) and (repeats or not repeats_elements(x))
        )
        array = self.scope[name]
        if name[0] == "v" and array.base is not None:
            self.tags.add("write through a view")
        if any(np.may_share_memory(array, held) for held in self.held):
            self.tags.add("write to a closed-over Tensor")
        return name

    def number(self):
        """A small positive integer: a literal, or the Python number among the arguments."""
        given = [name for name in self.visible if type(self.scope[name]) is int]
        return given[0] if given and self.rng.random() < 0.5 else str(self.rng.randint(1, 3))

    def constant(self, text):
        name = self.new("c", visible=False)
        self.scope[name] = self.value(text)
        self.constants.append((name, text))
        return name

    def alike(self, text, written=False):
        """An expression with the shape of another. It often shares memory with that one."""
        rng, like = self.rng, self.value(text)

        def fits(x):
            if written and not (x.flags.writeable and not repeats_elements(x)):
                return False
            return x.ndim >= like.ndim and min(x.shape, default=1) and _holds(x.shape, like.shape)

        names = self.names(fits)
        kin = [name for name in names if np.may_share_memory(self.scope[name], like)]
        others = [name for name in names if name not in kin]
        if not (others and rng.random() < 0.6) and (not kin or rng.random() < 0.4):
            return f"({text} + 1)" if like.ndim else f"np.ones_like({text})"
        name = rng.choice(others if others and rng.random() < 0.7 else kin or others)
        shape = self.scope[name].shape
        if shape == like.shape and rng.random() < 0.7:
            return name
        extra = len(shape) - like.ndim
        key = [str(rng.randrange(size)) for size in shape[:extra]]
        key += [self.window(*sizes) for sizes in zip(shape[extra:], like.shape, strict=True)]
        return f"{name}[{', '.join(key if like.ndim else [*key, '...'])}]"

    def window(self, size, count):
        """A slice that takes `count` of `size` elements."""
        if count == size:
            return self.rng.choice([":", ":", "::-1"])
        step = self.rng.choice([1, 1, 2]) if 0 < 2 * count - 1 <= size else 1
        start = self.rng.randint(0, size - max((count - 1) * step + 1, 0))
        return f"{start}:{start + count * step}" + f":{step}" * (step != 1)


def _holds(shape, inner):
    return all(a >= b for a, b in zip(shape[len(shape) - len(inner) :], inner, strict=True))
