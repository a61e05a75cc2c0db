"""NumPy's factories and conversions in traced code, held to the same code on plain arrays."""

import copy
import functools
import os
import pickle
import sys
import threading
import types

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.compile.numpy_programs import PROGRAMS

ZEROS = np.zeros


def matrix(seed, shape=(5, 4)):
    return np.random.default_rng(seed).normal(size=shape)


def assert_same(got, want):
    if isinstance(want, (tuple, list)):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert type(got) is type(want)
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def name_of(fn):
    return fn.__name__


@pytest.fixture
def library():
    with opreg.Library("ordinary") as made:
        yield made


RUNNERS = {
    "static": lambda fn: opreg.capture(fn)(matrix(0)),
    "dynamic": lambda fn: opreg.capture(fn, dynamic=True)(matrix(0)),
    "decomposed": lambda fn: opreg.decompose(opreg.capture(fn)(matrix(0))),
    "functionalize": opreg.functionalize,
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("program", PROGRAMS, ids=name_of)
def test_a_program_fills_numpys_arrays(program, runner):
    run = RUNNERS[runner](program)
    for seed in (1, 2):
        assert_same(run(matrix(seed)), program(matrix(seed)))


def _total(program, a):
    results = program(a)
    results = results if isinstance(results, (tuple, list)) else [results]
    return sum((result * result).sum() for result in results)


@pytest.mark.parametrize("how", ["tape", "graph"])
@pytest.mark.parametrize(
    "name",
    ["in_a_helper", "covariance", "padded_convolution", "views_made_before", "rows_of_a_loop"],
)
def test_a_composite_that_fills_them_has_its_gradient(name, how, library):
    program = next(each for each in PROGRAMS if each.__name__ == name)
    op = library.define("total(Tensor a) -> Tensor")
    library.impl("total", "Composite")(lambda a: _total(program, a))
    a, direction = matrix(1), matrix(2)
    x = opreg.tensor(a, requires_grad=True)
    (op if how == "tape" else opreg.decompose(opreg.capture(op)(a)))(x).backward()
    ahead, behind = (_total(program, a + step * direction) for step in (1e-6, -1e-6))
    assert (x.grad.numpy() * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_a_leaf_fills_them():
    graph = opreg.capture(opreg.leaf("ordinary::filled", _filled))(np.ones(3))
    assert graph(np.full(3, 2.0)).tolist() == [2, 0, 0]
    assert opreg.decompose(graph)(np.full(3, 2.0)).tolist() == [2, 0, 0]


def test_a_compiled_object_may_keep_one():
    class Model:
        table = None

        def __call__(self, x):
            if self.table is None:
                self.table = np.arange(3.0)
            return _filled(x) + self.table

    model = Model()
    compiled = opreg.compile(model)
    assert [compiled(np.full(3, n))[0] for n in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert type(model.table) is np.ndarray and model.table.tolist() == [0, 1, 2]


def test_a_backward_fills_them(library):
    op = library.define("head(Tensor x) -> Tensor")
    library.impl("head", "CPU")(lambda x: x[:2] ** 3)
    library.impl("head", "Abstract")(lambda x: np.empty(2))

    @library.impl("head", "Autograd")
    def _(ctx, grad):
        whole = np.zeros(ctx.inputs.x.shape)
        whole[:2] = 3 * ctx.inputs.x[:2] ** 2 * grad
        return whole

    x = opreg.tensor([1.0, 2, 3], requires_grad=True)
    graph = opreg.capture(lambda x: opreg.grad(op(x).sum(), [x])[0], dynamic=True)(x)
    assert graph(opreg.tensor([2.0, 1, 5, 7], requires_grad=True)).tolist() == [12, 3, 0, 0]
    (first,) = opreg.grad(op(x).sum(), [x], create_graph=True)
    assert opreg.grad(first.sum(), [x])[0].tolist() == [6, 12, 0]


def test_an_operator_in_place_keeps_the_object():
    def fn(x):
        y = same = np.ones((2, 2))
        y @= x
        y += x
        return same * 1, y is same

    x = matrix(1, (2, 2))
    assert_same(opreg.capture(fn)(x * 0)(x), fn(x))


def test_a_custom_op_writes_and_reads_them(library):
    scale = library.define("scale(Tensor(a!) out, Tensor x) -> ()")
    library.impl("scale", "CPU")(lambda out, x: np.copyto(out, 2 * x))

    def fn(x):
        y, z = np.empty(3), np.zeros(4)
        scale(y, x)
        scale(x=y, out=z[1:])
        return z, xp.concat([y, z])

    x = np.arange(3.0)
    z, both = opreg.capture(fn)(x * 0)(x)
    assert z.tolist() == [0, 0, 4, 8] and both.tolist() == [0, 2, 4, 0, 0, 4, 8]


def test_zeros_that_are_filled_are_no_constant_of_the_graph():
    def fn(x):
        y = np.empty((100, 3))
        y[...] = x
        return y

    graph = opreg.capture(fn)(np.ones(3))
    assert all(value.constant is None for node in graph.nodes for value in node.inputs)
    assert graph.copies() == []


def test_sizes_stay_symbolic():
    def fn(x):
        n = x.shape[0]
        y = np.zeros((n + 1, 2))
        y[1:, 0] = x * np.arange(n) + np.linspace(0, 1, n) @ np.eye(n)
        y[:, 1] += np.ones(n + 1) + np.full(n + 1, 2.0)
        return y

    graph = opreg.capture(fn, dynamic=True)(np.ones(3))
    for size in (2, 7):
        assert_same(graph(matrix(1, size)), fn(matrix(1, size)))


def test_an_abstract_impl_keeps_sizes_symbolic(library):
    op = library.define("pair(Tensor x) -> Tensor")
    library.impl("pair", "CPU")(lambda x: np.stack([x, x], 1))
    library.impl("pair", "Abstract")(lambda x: np.empty((x.shape[0], 2)))
    assert repr(op(opreg.abstract(("n",), "float64"))) == "Tensor(abstract float64[n, 2] cpu)"
    assert opreg.capture(op, dynamic=True)(np.ones(3))(np.ones(5)).shape == (5, 2)


def test_an_abstract_impl_may_read_an_array_of_symbolic_size(library):
    op = library.define("lower(Tensor x) -> Tensor")
    library.impl("lower", "CPU")(lambda x: x[np.tril_indices(len(x))])
    library.impl("lower", "Abstract")(lambda x: np.empty(int(np.tri(x.shape[0]).sum())))
    assert opreg.capture(op, dynamic=True)(np.ones((3, 3)))(np.ones((3, 3))).shape == (6,)


def _shuffled(n):
    order = np.arange(2 * n).reshape(n, 2)
    np.random.default_rng(0).shuffle(order)
    return order[:, 0]


def _drawn(n):
    noise = np.empty(n)
    np.random.default_rng(0).random(out=noise)
    return noise


def _reshaped(n):
    a = np.arange(3.0)
    a.resize(n)
    b = np.ones(n)
    b.flat[::2] = 5
    b.setflags(write=False)
    return a + b


def _through_a_buffer(n):
    a = np.zeros(n)
    memoryview(a)[1] = 3.0
    return a + pickle.loads(pickle.dumps(a)) + copy.deepcopy(a) + np.ma.array(a, mask=a > 9).sum()


READERS = {
    "branch": lambda n: 2.0 if (np.arange(n) * 2).sum() > 3 else 3.0,
    "list": lambda n: sum([10, 20, 30, 40][i] for i in np.arange(n)),
    "dict": lambda n: sum({0: 1, 1: 5, 2: 7, 3: 9}[i] for i in np.arange(n)),
    "key": lambda n: {1: 5}[np.arange(n)[1]] + {"4.0": 1}.get(str(np.ones(n).sum()), 0),
    "draws": lambda n: np.random.default_rng(0).normal(np.zeros(n), size=n),
    "tolist": lambda n: sum(np.linspace(0, 1, n).tolist()) + np.arange(n)[2].item(),
    "unknown function": lambda n: np.i0(np.arange(n)) + np.linalg.eigvals(np.eye(n)).real,
    "unknown method": lambda n: len(np.ones(n).dumps()) * 0 + np.arange(n).byteswap()[0],
    "mask": lambda n: len(np.arange(n)[np.arange(n) % 2 == 0]) + len(np.nonzero(np.eye(n))[0]),
    "plain table": lambda n: ZEROS(9)[np.arange(n)] + ZEROS(4).__iadd__(np.arange(n)),
    "objects": lambda n: sum(item is None for item in np.empty(n, object)),
    "text": lambda n: len(np.full(n, "ab")[0]) + len(np.zeros(n, "i4,f4").dtype.names),
    "types": lambda n: isinstance(np.ones(n), np.ndarray) + isinstance(np.ones(n).sum(), float),
}
IN_PLACE = {
    "shuffle": _shuffled,
    "out": _drawn,
    "base": lambda n: [(a := np.zeros(n)).base is None, a[1:].base is a].count(True),
    "members": _reshaped,
    "buffer": _through_a_buffer,
    "repr": lambda n: len(repr(np.zeros(n)) + str(np.ones(n)) + f"{np.arange(n)}"),
}


@pytest.mark.parametrize("name", [*READERS, *IN_PLACE])
def test_python_reads_them_until_traced_data_arrives(name):
    def fn(x):
        return x * {**READERS, **IN_PLACE}[name](x.shape[0])

    x = matrix(1, 4)
    assert_same(opreg.capture(fn)(x)(x), fn(x))


@pytest.mark.parametrize("name", [*READERS, "shuffle", "out", "members", "buffer"])
def test_reading_one_pins_its_size(name):
    def fn(x):
        return x * {**READERS, **IN_PLACE}[name](x.shape[0])

    x = matrix(1, 4)
    graph = opreg.capture(fn, dynamic=True)(x)
    assert_same(graph(x), fn(x))
    if name != "types":
        with pytest.raises(opreg.GuardError):
            graph(x[:3])


@pytest.mark.peer
@pytest.mark.parametrize("dynamic", [False, True])
def test_other_libraries_read_them(dynamic):
    from scipy import linalg, ndimage, signal

    def fn(x):
        n = x.shape[0]
        smooth = ndimage.gaussian_filter1d(np.arange(n, dtype=float), 1.0)
        return linalg.inv(linalg.toeplitz(np.arange(n) + 1.0)) @ x + smooth * signal.windows.hann(n)

    x = matrix(1, 4)
    assert_same(opreg.capture(fn, dynamic=dynamic)(x)(x), fn(x))


def _filled(x):
    y = np.zeros(3)
    y[0] = x[0]
    return y


@pytest.mark.parametrize(
    "read",
    [
        lambda y: float(y[0]),
        lambda y: 1 if y.any() else 0,
        lambda y: ZEROS(3).__setitem__(..., y),
        lambda y: np.random.default_rng(0).normal(y),
        lambda y: np.i0(y),
        lambda y: y.tobytes(),
    ],
)
def test_nothing_reads_the_old_elements(read):
    with pytest.raises((opreg.ConversionError, opreg.UnsupportedError)):
        opreg.capture(lambda x: read(_filled(x)))(np.ones(3))


def test_a_traced_array_is_not_shuffled_row_over_row():
    with pytest.raises(opreg.CaptureError, match="cannot shuffle"):
        opreg.capture(lambda x: np.random.default_rng(0).shuffle(x))(np.ones((3, 2)))


@pytest.mark.parametrize(
    "view",
    [
        lambda y: np.lib.stride_tricks.as_strided(y, (2, 2), (8, 8)),
        lambda y: xp.reshape(y, (3, 1)),
        lambda y: np.frombuffer(y.data),
    ],
)
def test_a_plain_view_that_would_go_stale_is_refused(view):
    def fn(x):
        y = np.zeros(3)
        windows = view(y)
        y[:] = x
        return x[0] * windows.sum()

    with pytest.raises(opreg.CaptureError, match="a plain view of it is still in use"):
        opreg.capture(fn)(np.ones(3))


def test_a_write_through_asarray_reaches_the_array():
    def fn(x):
        bare = np.ones(3)
        head, whole = xp.asarray(bare[:2]), xp.asarray(bare)
        head += x[:2]
        bare[2] = x[2]
        return bare * 2 + bare.sum() + whole

    x = matrix(1, 3)
    assert_same(opreg.capture(fn)(x * 0)(x), fn(x).numpy())


def test_a_write_through_asarray_reaches_an_array_of_any_other_origin():
    def fn(x, key):
        bare = np.random.default_rng(0).normal(size=3)
        xp.asarray(bare[key] if key else bare)[...] += x
        return bare * 2

    x = matrix(1, 3)
    assert_same(opreg.capture(fn)(x * 0, None)(x, None), fn(x, None))
    with pytest.raises(opreg.CaptureError, match="Use that Tensor in its place"):
        opreg.capture(fn)(x[1:], slice(1, None))


def test_an_array_that_is_stored_is_plain_afterwards():
    kept = []

    @functools.lru_cache
    def table(n):
        return np.arange(n) * 2.0

    def fn(x):
        kept.extend([np.zeros(3), np.ones((2, 2))[0], np.array([1, 2]).sum(keepdims=True)])
        return x * table(x.shape[0])

    run = opreg.functionalize(fn)
    assert run(np.ones(2)).tolist() == [0, 2]
    assert opreg.capture(lambda x: x * table(x.shape[0]), dynamic=True)(np.ones(3))
    assert {type(array) for array in [*kept, table(2), table(3)]} == {np.ndarray}
    assert table(3).tolist() == [0, 2, 4] and kept[0].flags.writeable


def test_a_stored_array_that_takes_traced_data_is_refused():
    @functools.lru_cache
    def total():
        return np.zeros(3)

    def fn(x):
        total()[:] += x
        return total() * 1

    with pytest.raises(opreg.CaptureError, match=r"outlives|stores a traced"):
        opreg.capture(fn)(np.ones(3))
    assert fn(np.ones(3)).tolist() == [1, 1, 1]


def test_results_may_hold_them_in_a_record():
    graph = opreg.capture(lambda x: types.SimpleNamespace(y=_filled(x)))(np.ones(3))
    assert graph(np.full(3, 2.0)).y.tolist() == [2, 0, 0]


def is_untouched():
    return np.zeros is ZEROS and type(np.zeros(1)) is np.ndarray


def test_kernels_threads_and_imports_see_numpy_as_it_is(library, tmp_path, monkeypatch):
    (tmp_path / "imported_in_a_capture.py").write_text("from numpy import zeros\n")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    kernel, outer = (library.define(f"{name}(Tensor x) -> Tensor") for name in ("kernel", "outer"))
    library.impl("kernel", "CPU")(lambda x: (seen.append(is_untouched()), x + 1)[1])

    @library.impl("outer", "Composite")
    def body(x):
        thread = threading.Thread(target=lambda: seen.append(is_untouched()))
        thread.start()
        thread.join()
        from imported_in_a_capture import zeros

        del sys.modules["imported_in_a_capture"]
        seen.extend([zeros is ZEROS, not is_untouched()])
        return kernel(x)

    outer(np.ones(2))
    opreg.functionalize(body)(np.ones(2))
    assert seen == [True] * 8


def test_numpy_is_itself_afterwards():
    taken = []

    def fn(x):
        taken.extend([np.zeros, np.asarray, np.ndarray])
        raise KeyError

    with pytest.raises(KeyError):
        opreg.functionalize(fn)(np.ones(2))
    assert type(np) is types.ModuleType and is_untouched() and taken[2] is np.ndarray
    assert type(taken[0](2)) is type(taken[1](opreg.tensor([1.0]))) is np.ndarray


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_sees_numpy_as_it_is():
    inside, done = threading.Event(), threading.Event()
    waiting = opreg.functionalize(lambda x: (inside.set(), done.wait(), x)[2])
    thread = threading.Thread(target=waiting, args=(np.ones(2),))
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            is_plain = type(np) is types.ModuleType
            os._exit(not (is_plain and opreg.capture(_filled)(np.ones(3))(np.ones(3))[0] == 1))
        finally:
            os._exit(2)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_factory_imported_by_name_is_refused_with_the_cure():
    def fn(x):
        y = ZEROS(3)
        y[:] = x
        return y

    with pytest.raises(opreg.ConversionError, match=r"spelled with `np\.`.*from numpy import"):
        opreg.capture(fn)(np.ones(3))


@pytest.mark.parametrize("name", ["shape", "dtype"])
def test_a_layout_cannot_be_set(name):
    with pytest.raises(opreg.UnsupportedError, match=f"`{name}` cannot be set"):
        opreg.capture(lambda x: setattr(x, name, 4))(np.ones((2, 2)))


def counts_pairs(x):
    counts, signs = np.zeros((2, 2)), (x > 0).astype(int)
    np.add.at(counts, (signs[0], signs[1]), 1)
    return counts


def adds_to_the_diagonal(x):
    square = np.ones((4, 4))
    square.flat[::5] += x[0]
    square.flat[1] = 7
    return square, square.flat[x[0].argmax()], np.arange(6.0).flat[(x[0] > 0).astype(int)]


def keeps_flat_an_iterator(x):
    square = np.zeros((2, 2))
    square.flat[1:3] = 2
    total = next(square.flat) + sum(square.flat) + square.flat[1] + len(square.flat)
    return x * total


EVERYDAY = [
    lambda x: np.mean([row.sum() for row in x]),
    lambda x: np.max([x[0], x[1], np.zeros(4)], axis=0),
    lambda x: np.sum(([x[0, 0], 1], [2, x[1, 1]]), 1),
    lambda x: (np.dot([x[0, 0], 2], [3, x[1, 1]]), np.all([x[0, 0] > 0, True]), np.sum([1, 2])),
    lambda x: (np.float32(x.sum()), np.float64(x[0] > 0), np.float32([x[0, 0]]), np.float32(1)),
    lambda x: (np.r_[0, x[0], 1:3, [2.5]], np.r_[x[0].astype(np.float32), 1.5], np.r_[x, x]),
    lambda x: (np.c_[x[0], x[1]], np.c_[np.ones(5), x], np.c_[x[0, 0], 1], np.r_[x[0, 0] > 0, 2]),
    counts_pairs,
    adds_to_the_diagonal,
    keeps_flat_an_iterator,
]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("fn", EVERYDAY)
def test_calls_that_numpy_would_not_hand_over(fn, runner):
    assert_same(RUNNERS[runner](fn)(matrix(1)), fn(matrix(1)))


def test_a_tensor_that_the_function_holds_is_a_bound_of_a_slice():
    start = opreg.tensor(1)
    fn = opreg.compile(lambda x: x[start:])
    assert fn(np.arange(3)).tolist() == [1, 2]
    start += 1
    assert fn(np.arange(3)).tolist() == [2]
