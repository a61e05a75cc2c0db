"""Threads, Ctrl-C and long use leave opreg right, usable and no larger."""

import contextlib
import contextvars
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import custom_op
from tests.core.interrupts import interrupted


@custom_op("sturdy::scale(Tensor(a!) y, Tensor k) -> Tensor")
def scale(y, k):
    y *= k
    return y + 1


scale.impl_abstract(lambda y, k: np.empty_like(y))


@scale.impl("Autograd", saves=["y", "k"])
def _(ctx, g, g_y):
    return (g + g_y) * ctx.inputs.k, (g + g_y) * ctx.inputs.y


@custom_op("sturdy::twice(Tensor x) -> Tensor", key="Composite")
def twice(x):
    return x + x


@custom_op("sturdy::same(Tensor x) -> Tensor")
def same(x):
    return x.copy()


same.impl("Autograd")(lambda ctx, g: g)


def loss(w):
    y = twice(w)
    with opreg.no_grad():
        k = w[:1] * 0 + 3
    return scale(y[1:], k).sum() + y.reshape(-1)[0]


def gradient_of(fn, value):
    w = opreg.tensor([value, value], requires_grad=True)
    out = fn(w)
    return out.item(), opreg.grad(out, w)[0].tolist()


class Count(opreg.Mode):
    calls = 0

    def dispatch(self, op, args, kwargs):
        self.calls += op is same
        return op(*args, **kwargs)


def test_eight_threads_call_capture_run_and_register():
    shared, compiled = opreg.capture(loss)(np.ones(2)), opreg.compile(loss)
    barrier = threading.Barrier(8)

    def work(k):
        barrier.wait()
        for i in range(10):
            with opreg.Library(f"thread{k}") as library, Count() as count:
                op = library.define("add(Tensor x) -> Tensor")
                op.impl("CPU")(lambda x, i=i: x + i)
                assert op(same(np.zeros(1))) == [i]
            assert count.calls == 1
            own = opreg.capture(loss, dynamic=True)(np.ones(2))
            for fn in (loss, shared, compiled, own):
                assert gradient_of(fn, float(k)) == (8 * k + 1, [2, 6])
                assert fn(np.full(2, float(k))) == 8 * k + 1
            assert len(own.nodes) == len(shared.nodes)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


GRAPH = opreg.capture(loss)(np.ones(2))
WORK = {
    "kernel": lambda: twice(scale(np.ones(2), np.ones(2))),
    "capture": lambda: opreg.capture(loss)(np.ones(2)),
    "compile": lambda: opreg.compile(lambda x: x + np.zeros(2))(np.ones(2)),
    "backward": lambda: gradient_of(loss, 1.0),
    "graph": lambda: gradient_of(GRAPH, 1.0),
    "abstract": lambda: loss(opreg.abstract((2,), float, requires_grad=True)).backward(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORK)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_no_state_behind(name):
    def in_force():
        ours = [item for item in contextvars.copy_context().items() if "opreg" in item[0].name]
        changed = {variable: value for variable, value in ours if value != default(variable)}
        return changed, type(np), np.geterr()

    def default(variable):
        return contextvars.Context().run(variable.get)

    before = in_force()
    WORK[name]()
    at = 1
    # The error is held while the state is checked, as a prompt holds its last traceback.
    while (error := interrupted(WORK[name], at)) is not None:
        assert in_force() == before, (at, error)
        at += 1
    assert at > 50
    assert gradient_of(loss, 1.0) == gradient_of(GRAPH, 1.0) == (9, [2, 6])


def growth(work, times):
    """The blocks that `times` runs leave allocated, once as many runs have filled each cache."""
    counts = []
    for _ in range(2):
        for _ in range(times):
            work()
        while gc.collect():  # Each pass frees table keys that held further cycles.
            pass
        counts.append(sys.getallocatedblocks())
    return counts[1] - counts[0]


def test_a_million_calls_leave_reference_counts_flat():
    x = np.ones(1)
    tensor, leaf = opreg.tensor(x), opreg.tensor(x, requires_grad=True)
    watched = (x, tensor, leaf, same, x.dtype, tensor.device, opreg.Tensor, NotImplemented)

    def calls(times):
        for _ in range(times):
            same(x), same(x), same(tensor), same(x=tensor), same(leaf)
        for _ in range(times // 20):
            with contextlib.suppress(opreg.CallError):
                same(x, tensor)

    calls(20)
    gc.collect()
    before, blocks = [sys.getrefcount(item) for item in watched], sys.getallocatedblocks()
    calls(200_000)
    gc.collect()
    assert [sys.getrefcount(item) for item in watched] == before
    assert sys.getallocatedblocks() - blocks < 1000


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_thousands_of_captures_leave_memory_flat(dynamic):
    x = np.ones(2)

    def work():
        opreg.capture(lambda x: twice(x[1:]), dynamic=dynamic)(x)(x)
        with contextlib.suppress(opreg.ConversionError):
            opreg.capture(lambda x: bool(x), dynamic=dynamic)(x)

    assert growth(work, 1500) < 500


def test_many_backwards_leave_memory_flat():
    assert growth(lambda: gradient_of(loss, 1.0), 500) < 200


def test_a_long_tape_and_a_long_chain_of_views_are_freed():
    y = view = opreg.tensor([1.0], requires_grad=True)
    first = weakref.ref(y)
    for _ in range(20_000):
        y, view = same(y), view[...]
    del y, view
    assert first() is None
