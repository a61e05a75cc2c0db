"""A value that needs a gradient stays on the tape, or what would take it off is refused."""

import asyncio
import copy
import functools
import inspect
import json
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import ConversionError, GradientError


def leaf(data):
    return opreg.tensor(data, dtype=float, requires_grad=True)


@pytest.fixture
def library():
    with opreg.Library("lost") as library:
        yield library


def frozen(t):
    t.requires_grad = False
    return t


KEPT = {
    "tensor": opreg.tensor,
    "tensor of a list": lambda t: opreg.tensor([t]),
    "tensor of a dtype": lambda t: opreg.tensor([[t]], dtype=np.float32),
    "tolist": lambda t: t.tolist(),
    "sum of tolist": lambda t: sum(t.reshape(1).tolist()),
    "tensor of tolist": lambda t: opreg.tensor(t.reshape(1, 1).tolist()),
    "copy": copy.copy,
    "round": lambda t: round(t, 3) * 0 + t,
    "full": lambda t: xp.full(1, t),
    "fill": lambda t: (z := xp.zeros(1), z.fill(t))[0],
    "flat": lambda t: t.flat[0],
    "arange": lambda t: xp.arange(t, 1.5),
    "linspace": lambda t: xp.linspace(t, 5, 3)[0],
    "initial": lambda t: xp.sum(xp.zeros(2), initial=t),
    "initial of max": lambda t: xp.max(xp.zeros(2), initial=t),
    "pad": lambda t: xp.pad(xp.zeros(1), 1, constant_values=t)[0],
    "linear ramp": lambda t: xp.pad(xp.zeros(1), 1, "linear_ramp", end_values=t)[0],
    "nan_to_num": lambda t: xp.nan_to_num(xp.full(1, np.nan), nan=t),
    "interp": lambda t: xp.interp(xp.zeros(1), [1.0, 2.0], [0.0, 0.0], left=t),
    "trapezoid": lambda t: xp.trapezoid(xp.ones(2), dx=t),
    "quantile": lambda t: xp.quantile(xp.arange(5.0), t / 4 - 0.1),
    "select": lambda t: xp.select([xp.zeros(1) > 1], [xp.zeros(1)], t),
    "diff": lambda t: xp.diff(xp.zeros(1), append=t),
    "insert": lambda t: xp.insert(xp.zeros(1), 0, t)[0],
    "clip": lambda t: xp.clip(xp.zeros(1), t, None),
}
REFUSED = {
    "float": float,
    "complex": complex,
    "fabs": math.fabs,
    "ma.getdata": np.ma.getdata,
    "ma.add": lambda t: np.ma.add(t, 0),
    "masked product": lambda t: np.ma.ones(1) * t,
    "fsum": lambda t: math.fsum([t]),
    "float64": np.float64,
    "array of a list": lambda t: np.array([t]),
    "array of tolist": lambda t: np.array(t.reshape(1).tolist()),
    "fromiter": lambda t: np.fromiter([t], float),
    "np.full": lambda t: np.full(1, t),
    "ndarray.fill": lambda t: np.zeros(1).fill(t),
    "dlpack": np.from_dlpack,
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy of a view": lambda t: copy.deepcopy(t.reshape(1)[:]),
    "new leaf": lambda t: opreg.tensor(t, requires_grad=True),
    "frozen": frozen,
    "ddof": lambda t: xp.var(xp.arange(3.0), ddof=t),
    "ord": lambda t: xp.linalg.norm(xp.arange(3.0), t),
    "bytes": lambda t: np.frombuffer(t.tobytes()),
    "bits": lambda t: t.reshape(1).view(np.int64).view(float),
    "complex part": lambda t: (t * 1j).imag,
    "complex cast": lambda t: t.astype(complex).real,
    "fft": lambda t: np.fft.fft(t.reshape(1)).real,
    "fft and back": lambda t: np.fft.irfft(np.fft.rfft(xp.full(2, t)))[0],
}


def slope(f):
    x = leaf(1.0)
    return opreg.grad((f(x * x) + x).sum(), x)[0].item()


@pytest.mark.parametrize("name", KEPT)
def test_the_gradient_is_kept(name):
    assert slope(KEPT[name]) == 3


@pytest.mark.parametrize("name", REFUSED)
def test_losing_the_gradient_is_refused(name):
    with pytest.raises((opreg.OpregError, ValueError)) as raised:
        slope(REFUSED[name])
    # NumPy words a failed element in its own way, and chains the cause.
    assert isinstance(raised.value.__cause__ or raised.value, ConversionError | GradientError)


def test_a_tensor_shows_no_memory_to_other_libraries():
    assert not hasattr(leaf([1.0]), "__array_interface__")
    with pytest.raises(TypeError):
        memoryview(leaf([1.0]))


def test_the_cure_for_a_number_is_item():
    with pytest.raises(ConversionError, match=r"call item\(\)"):
        float(leaf(1.0) * 2)


@pytest.mark.parametrize(
    "cut", [lambda t: t.item(), lambda t: float(t.detach()), opreg.no_grad(math.fabs), int]
)
def test_what_cuts_the_tape(cut):
    assert slope(cut) == 1


def test_text_and_comparisons_need_no_cut():
    y = leaf([[1.0, 2.25]]) * 2
    assert f"{y.sum():.2f} {format(y[0, 0], '.0f')} {y.tolist()}" == "6.50 2 [[2.0, 4.5]]"
    assert y.tolist() == [[2, 4.5]] and y.tolist() != [[2, 4]]
    assert y[0].tolist() == pytest.approx([2, 4.5])
    assert json.dumps(y.detach().tolist()) == "[[2.0, 4.5]]"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_has_its_own_leaves_and_keeps_its_ties(clone):
    w = leaf([[1.0, 2.0]])
    twin = clone({"tied": w.T[1:], "w": w})
    (twin["w"].sum() + 10 * twin["tied"].sum()).backward()
    assert twin["w"].grad.tolist() == [[1, 11]] and w.grad is None


def store(out, x):
    out[...] = x


@pytest.mark.parametrize(
    "keys", [["CPU"], ["Composite"], ["CPU", "Composite"], ["CPU", "Autograd"]]
)
def test_an_op_cannot_write_a_gradient_into_a_bare_array(library, keys):
    op = library.define("store(Tensor(a!) out, Tensor x) -> ()")
    for key in keys:
        op.impl(key)(store if key != "Autograd" else lambda ctx, g: (None, g))
    out, x = np.zeros(1), leaf([2.0])
    with pytest.raises(ConversionError, match="into 'out', a bare array"):
        op(out, x * x)
    assert out.tolist() == [0]
    op(out, x.detach())
    assert out.tolist() == [2]


@pytest.mark.parametrize("keys", [["Composite"], ["CPU", "Composite"], ["CPU", "Autograd"]])
def test_state_that_no_gradient_reaches_may_be_bare(library, keys):
    def body(x, peak):
        with opreg.no_grad():
            peak[...] = x.max()
        return x * 3

    op = library.define("observe(Tensor x, Tensor(a!) peak) -> Tensor")
    for key in keys:
        op.impl(key)(body if key != "Autograd" else lambda ctx, g, g_peak: {"x": 3 * g})
    peak, x = np.zeros(()), leaf([2.0])
    assert opreg.grad(op(x, peak), x)[0].tolist() == [3] and peak == 2


def test_threads_add_to_one_grad():
    w = leaf(np.ones(1000))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: [w.sum().backward() for _ in range(100)], range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert set(w.grad.tolist()) == {800}


def test_an_abstract_gradient_is_refused(library):
    op = library.define("same(Tensor x) -> Tensor")
    op.impl("CPU")(lambda x: x.copy())
    op.impl("Autograd")(lambda ctx, g: opreg.abstract(g.shape, g.dtype))
    w = leaf([1.0])
    with pytest.raises(opreg.ResultError, match="returned an abstract Tensor for argument 'x'"):
        op(w).backward()
    with pytest.raises(GradientError, match="has no data"):
        (w * 2).backward(opreg.abstract((1,), float))
    assert w.grad is None


W = leaf(1.0)


def is_on():
    return (W * 2).requires_grad


def hidden(decorate):
    """`decorate` above a decorator that does not show the kind of its function."""
    return lambda fn: decorate(functools.wraps(fn)(lambda *args: fn(*args)))


DECORATORS = [opreg.no_grad, opreg.no_grad(), hidden(opreg.no_grad)]


@pytest.mark.parametrize("decorate", DECORATORS)
def test_no_grad_on_a_function_and_a_method(decorate):
    class Model:
        @decorate
        def run(self):
            return is_on()

    assert not Model().run() and not decorate(is_on)() and is_on()


@pytest.mark.parametrize("decorate", DECORATORS)
def test_no_grad_on_a_generator(decorate):
    seen = []

    @decorate
    def steps():
        try:
            seen.append((yield is_on()))
            yield is_on()
        except KeyError:
            yield is_on()
            return "done"
        finally:
            seen.append(is_on())

    run = steps()
    assert [next(run), is_on(), run.send(5), run.throw(KeyError())] == [False, True, False, False]
    with pytest.raises(StopIteration, match="done"):
        next(run)
    next(run := steps())
    run.close()
    assert seen == [5, False, False] and is_on()


@pytest.mark.parametrize("decorate", DECORATORS)
def test_no_grad_on_coroutines_and_async_generators(decorate):
    seen = []

    @decorate
    async def once():
        await asyncio.sleep(0)
        return is_on()

    @decorate
    async def steps():
        try:
            await asyncio.sleep(0)
            seen.append((yield is_on()))
            yield is_on()
        except KeyError:
            yield is_on()
        finally:
            await asyncio.sleep(0)
            seen.append(is_on())

    async def main():
        assert [await once(), is_on()] == [False, True]
        assert [(inside, is_on()) async for inside in steps()] == [(False, True)] * 2
        run = steps()
        assert not any([await anext(run), await run.asend(5), await run.athrow(KeyError())])
        await run.aclose()

    asyncio.run(main())
    assert seen == [None, False, 5, False]


def test_no_grad_keeps_the_kind_of_function():
    def generator():
        yield

    async def coroutine():
        pass

    async def async_generator():
        yield

    assert inspect.isgeneratorfunction(opreg.no_grad(generator))
    assert inspect.iscoroutinefunction(opreg.no_grad(coroutine))
    assert inspect.isasyncgenfunction(opreg.no_grad(async_generator))
    with pytest.raises(opreg.CallError, match="a function to decorate, or nothing, but got bool"):
        opreg.no_grad(False)
