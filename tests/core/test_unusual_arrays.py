"""Arrays as people really have them, through each way of running a function, against NumPy."""

import asyncio
import pickle

import numpy as np
import pytest

import opreg
import opreg.numpy as xp


@opreg.custom_op("unusual::square(Tensor x) -> Tensor")
def square(x):
    return x * x


square.impl_abstract(lambda x: np.empty_like(x))
square.impl("Autograd")(lambda ctx, grad: 2 * grad * ctx.inputs.x)


@opreg.custom_op("unusual::bump(Tensor(a!) x) -> ()")
def bump(x):
    x += 1


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class Metres(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return NotImplemented


def plain():
    return np.arange(1.0, 7.0).reshape(2, 3)


def filled(array):
    array[...] = plain()
    return array


def mapped(path, mode):
    np.save(path / "x.npy", plain())
    return np.load(path / "x.npy", mmap_mode=mode)


WRITEABLE = {
    "byte-swapped": lambda _: plain().astype(plain().dtype.newbyteorder()),
    "unaligned": lambda _: filled(np.zeros(49, np.uint8)[1:].view(float).reshape(2, 3)),
    "a field": lambda _: filled(np.zeros((2, 3), [("a", "u1"), ("b", "f8")])["b"]),
    "mapped": lambda path: mapped(path, "r+"),
    "a subclass": lambda _: plain().view(Tagged),
}
READ_ONLY = {
    "read-only": lambda _: np.frombuffer(plain().tobytes()).reshape(2, 3),
    "mapped read-only": lambda path: mapped(path, "r"),
}
ARRAYS = WRITEABLE | READ_ONLY


def loaded(graph, path):
    graph.save(path / "graph")
    return opreg.Graph.load(path / "graph")


def held(fn, x, _):
    tensor = xp.asarray(x)
    return opreg.capture(lambda: fn(tensor))()()


RUNNERS = {
    "eager": lambda fn, x, _: fn(x),
    "Tensor": lambda fn, x, _: fn(xp.asarray(x)),
    "functionalized": lambda fn, x, _: opreg.functionalize(fn)(x),
    "graph": lambda fn, x, _: opreg.capture(fn)(x)(x),
    "decomposed": lambda fn, x, _: opreg.decompose(opreg.capture(fn)(x))(x),
    "loaded": lambda fn, x, path: loaded(opreg.capture(fn)(x), path)(x),
    "held": held,
}


def reads(x):
    return square(x) + 1, np.where(x > 2, x, x), np.pad(x, 1), x[[1, 0]] @ x.T


def reads_bits(x):
    return x.view(np.uint64), x[0, 1].view(np.uint64), np.signbit(x)


def writes(x):
    bump(x[0])
    x[:, 1] *= 2
    np.subtract.at(x, [1, 1], 0.5)
    return (x.sum(axis=0),)


def assert_equal(got, want):
    for a, b in zip(got, want, strict=True):
        assert np.array_equal(np.asarray(a), np.asarray(b))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", ARRAYS)
def test_reads_give_what_numpy_gives(kind, runner, tmp_path):
    x = ARRAYS[kind](tmp_path)
    assert_equal(RUNNERS[runner](reads, x, tmp_path), reads(plain()))
    assert_equal(RUNNERS[runner](reads_bits, x, tmp_path), reads_bits(x))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", WRITEABLE)
def test_writes_reach_the_array(kind, runner, tmp_path):
    x, want = WRITEABLE[kind](tmp_path), plain()
    assert_equal((*RUNNERS[runner](writes, x, tmp_path), x), (*writes(want), want))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", READ_ONLY)
def test_a_write_to_a_read_only_array_is_refused(kind, runner, tmp_path):
    with pytest.raises(opreg.OpregError, match="read-only"):
        RUNNERS[runner](writes, READ_ONLY[kind](tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ARRAYS)
def test_gradients_constants_and_checks(kind, tmp_path):
    array = ARRAYS[kind](tmp_path)
    x = xp.asarray(array)
    x.requires_grad = True
    assert_equal(opreg.grad(square(x) * array, [x], [array]), [2 * plain() ** 3])
    graph = opreg.capture(lambda y: y * array)(plain())
    for copy in (loaded(graph, tmp_path), pickle.loads(pickle.dumps(graph))):
        assert_equal([copy(plain())], [plain() ** 2])
    assert opreg.opcheck(square, (array,)).tried


def test_a_graph_that_reads_bytes_holds_an_abstract_impl_to_its_byte_order():
    def fn(x):
        y = square(x)
        return y, np.ones_like(y).view(np.uint64)

    x = WRITEABLE["byte-swapped"](None)
    with pytest.raises(opreg.ResultError, match="unusual::square"):
        opreg.capture(fn)(x)(x)


@pytest.mark.parametrize("decimals", [-1, 0, 1])
@pytest.mark.parametrize("dtype", [">c16", ">f8", ">i4"])
def test_rounding_gives_the_byte_order_that_numpy_gives(dtype, decimals):
    x = np.array([14.25, -2.5]).astype(dtype)
    got = opreg.capture(lambda x: np.round(x, decimals))(x)(x)
    np.testing.assert_array_equal(got, np.round(x, decimals), strict=True)


@pytest.mark.parametrize("runner", list(RUNNERS)[1:])
@pytest.mark.parametrize(
    "x",
    [np.ma.masked_greater(plain(), 4), plain().view(np.matrix), plain().view(Metres)],
    ids=lambda x: type(x).__name__,
)
def test_a_subclass_that_computes_differently_is_refused(x, runner, tmp_path):
    with pytest.raises(opreg.OpregError, match=f"{type(x).__name__}, which does not behave as"):
        RUNNERS[runner](lambda x: x.sum(axis=0), x, tmp_path)


def test_a_graph_refuses_such_a_subclass_when_it_runs():
    with pytest.raises(opreg.GuardError, match="Metres"):
        opreg.capture(np.exp)(plain())(plain().view(Metres))


def test_a_mode_is_seen_by_its_own_tasks_until_it_exits():
    class Count(opreg.Mode):
        calls = 0

        def dispatch(self, op, args, kwargs):
            self.calls += 1
            return op(*args, **kwargs)

    async def calls(count):
        for _ in range(count):
            square(plain())
            await asyncio.sleep(0)

    async def counted(count):
        with Count() as mode:
            await asyncio.gather(calls(count), asyncio.to_thread(square, plain()))
            late = asyncio.create_task(calls(1))
        await late
        return mode.calls

    async def main():
        return await asyncio.gather(counted(2), calls(9), counted(5))

    assert asyncio.run(main()) == [3, None, 6]
