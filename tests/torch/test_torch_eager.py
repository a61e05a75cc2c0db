"""Ops on real torch tensors: memory, versions, gradients and errors."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import opreg
from opreg import custom_op
from tests.bridges.ops import append, evens, positives, scale_, shift, wave
from tests.torch.torch_runners import RUNNERS

pytestmark = pytest.mark.peer

SEEN = []


@custom_op("eager::double(Tensor x) -> Tensor")
def double(x):
    SEEN.extend([x, x + x])
    return SEEN[-1]


@custom_op("eager::exp_of(Tensor x, Tensor y) -> Tensor")
def exp_of(x, y):
    return np.exp(x + y)


@exp_of.impl("Autograd")
def _(ctx, grad):
    SEEN.append((ctx.needs_grad.x, ctx.needs_grad.y))
    both = grad * ctx.outputs[0]
    return both, both


@custom_op("eager::observe(Tensor x, Tensor(a!) peak) -> Tensor")
def observe(x, peak):
    peak[...] = np.maximum(peak, x.max())
    return np.round(x)


@observe.impl("Abstract")
def _(x, peak):
    return np.empty_like(x)


@observe.impl("Autograd", saves=[])
def _(ctx, grad, grad_peak):
    return grad, None


@custom_op("eager::jitter(Tensor x, Tensor(a!) noise, Generator rng) -> Tensor", key="Composite")
def jitter(x, noise, rng):
    noise[...] = rng.standard_normal(x.shape)
    return x * noise


@pytest.fixture(autouse=True)
def _fresh():
    SEEN.clear()
    torch.compiler.reset()


@pytest.fixture
def op_of():
    with opreg.Library("scratch") as library:

        def define(schema, kernel, key="CPU"):
            op = library.define(schema)
            library.impl(op.name, key)(kernel)
            return op

        yield define


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


DTYPES = "bool uint8 int8 int16 int32 int64 uint32 float16 float32 float64 complex64 bfloat16"


@pytest.mark.parametrize("name", [*DTYPES.split(), "float8_e4m3fn"])
def test_nothing_is_copied(name):
    x = torch.arange(12.0).reshape(3, 4).to(getattr(torch, name))[1:, ::2].T
    y = double(x)
    given, returned = SEEN
    assert (type(given), given.dtype.name, y.dtype) == (np.ndarray, name, x.dtype)
    assert (given.ctypes.data, returned.ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert given.tolist() == x.tolist()
    assert y.tolist() == returned.tolist()


def test_a_tensor_stays_resizable_and_is_not_kept():
    x = torch.ones(2)
    wave(x)
    x.resize_(100)
    y = exp_of(x.requires_grad_(), x)
    gone = weakref.ref(y), weakref.ref(x)
    gc.disable()
    try:
        del x, y
        assert [ref() for ref in gone] == [None, None]
    finally:
        gc.enable()


def test_tensors_whose_memory_is_not_their_values():
    z = torch.tensor([1 + 2j])
    assert double(z.conj()).tolist() == [2 - 4j]
    assert double(z.conj().imag).tolist() == [-4]
    assert double(torch._efficientzerotensor(2)).tolist() == [0, 0]
    assert double(torch.tensor(3)).tolist() == 6
    assert double(torch.empty(0, 2)).shape == (0, 2)
    with pytest.raises(opreg.UnsupportedError, match="to_dense"):
        double(torch.ones(2).to_sparse())


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: x,
        lambda x: (x + 0)[::-1][::-1][::-1],
        lambda x: np.broadcast_to(x[:1] + 0, x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.sum(),
    ],
)
def test_any_result_becomes_a_tensor_of_its_own(op_of, kernel):
    x = torch.tensor([1.0, 2.0])
    y = op_of("op(Tensor x) -> Tensor", kernel)(x)
    assert y.add_(1).tolist() == (kernel(np.array([1, 2], np.float32)) + 1).tolist()
    assert x.tolist() == [1, 2]


def test_arguments_bind_and_convert_as_for_numpy(op_of):
    cache = torch.zeros(3, 1)
    append(at=torch.tensor(2), row=torch.nn.Parameter(torch.ones(1), False), cache=cache)
    assert cache.tolist() == [[0], [0], [1]]
    nested = op_of(
        "nested(Dict(str, Tensor) x, Tensor[][] y, ScalarType dtype) -> (Tensor[], str)",
        lambda x, y, dtype: ([(x["a"] + y[0][0]).astype(dtype)], dtype.name),
    )
    (total,), name = nested({"a": torch.ones(())}, [[torch.ones(())]], torch.bfloat16)
    assert (total.item(), total.dtype, name) == (2, torch.bfloat16, "bfloat16")
    largest = torch.ones(2, 1).max(0)  # A tuple of a class of its own.
    assert [y.tolist() for y in shift(largest, None)] == [[1], [0]]
    zeros = op_of("zeros(Tensor x, int[] shape) -> Tensor", lambda x, shape: np.zeros(shape))
    assert zeros(cache, cache.shape).shape == (3, 1)
    assert opreg.ops.prim.sin(torch.zeros(1)).tolist() == [0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: wave(x, 1.0, 2), opreg.CallError, "table::wave"),
        (lambda x: wave(x, "a"), opreg.CallError, "scale"),
        (lambda x: wave(x, size=1), opreg.CallError, "size"),
        (lambda x: wave(x, x), opreg.CallError, "only a 0-d tensor"),
        (lambda x: wave(x, leaf(1.0)[0]), opreg.ConversionError, "needs a gradient"),
        (lambda x: scale_(x, np.ones(2)), opreg.CallError, r"'by' is ndarray.*torch.as_tensor"),
        (lambda x: scale_(x, x.to("meta")), opreg.CallError, "must be on one device"),
        (lambda x: scale_(x[:1].expand(2), x), opreg.ReadOnlyError, "'x' is written.*expanded"),
        (lambda x: scale_(x.requires_grad_(), x * 2), opreg.GradientError, "writes a leaf"),
        (lambda x: scale_(x.requires_grad_()[:1], x[1:]), opreg.GradientError, "writes a leaf"),
        (lambda x: scale_(x.split(1)[0], leaf(2.0)), opreg.GradientError, "several results"),
        (lambda x: opreg.capture(lambda: wave(x))(), opreg.CaptureError, "torch tensors inside"),
    ],
)
def test_a_bad_call_writes_nothing(call, error, message):
    x = torch.full((2,), 3.0)
    with pytest.raises(error, match=message):
        call(x)
    assert (x.tolist(), x._version) == ([3, 3], 0)


def test_an_empty_tensor_may_be_written_whatever_its_strides():
    x = torch.empty_strided((0, 2), (1, 0))
    scale_(x, torch.ones(2))
    assert x._version == 1


def test_a_kernel_that_fails_has_bumped_the_version():
    cache = torch.zeros(2, 1)
    with pytest.raises(IndexError):
        append(cache, torch.ones(1), 5)
    assert cache._version == 1


def test_an_optimizer_step_and_inference_mode():
    weight = leaf(1.0, 2.0)
    with torch.no_grad():
        assert scale_(weight, weight) is weight
    with torch.inference_mode():
        state = scale_(torch.full((2,), 2.0), weight)
    assert (weight.tolist(), weight.is_leaf, state.tolist()) == ([1, 4], True, [2, 8])
    with pytest.raises(opreg.ReadOnlyError, match="inference mode"):
        scale_(state, state)


def test_modes_see_the_call():
    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            SEEN.append(op.name)
            return op(*args, **kwargs)

    class TorchLog(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            SEEN.append(func.name().partition(".")[0])
            return func(*args, **(kwargs or {}))

    x = torch.zeros(2)
    with Log():
        wave(x)
    with TorchLog():
        wave(x)
        assert evens(x).data_ptr() == x.data_ptr()
    assert SEEN[:2] == ["table::wave", "table::wave"]


def test_a_view_shares_memory_and_version(op_of):
    base = torch.arange(8.0)
    view = evens(base[1:])
    view.add_(10)
    assert (base.tolist(), base._version) == ([0, 11, 2, 13, 4, 15, 6, 17], 1)
    bits = op_of("bits(Tensor(a) x) -> Tensor(a)", lambda x: x.view(np.int16)[1::2])
    assert bits(base[2:3]).view(torch.bfloat16).tolist() == [2]
    flip = op_of("flip(Tensor(a) x) -> Tensor(a)", lambda x: x[::-1])
    with pytest.raises(opreg.UnsupportedError, match="no reversed or unaligned views"):
        flip(base)


def test_gradients_of_a_write_through_a_view(op_of):
    odds = op_of("odds(Tensor(a) x) -> Tensor(a)", lambda x: x[1::2], "Composite")

    def fn(x):
        y = x * 1
        first, second = evens(y), odds(y)
        before = first.sum() + (second * 3).sum()
        first.mul_(second.clone())
        return before + y * y

    assert torch.autograd.gradcheck(fn, leaf(1.0, 2.0, 3.0, 4.0))


def test_a_view_keeps_its_custom_gradient(op_of):
    reverse = op_of("reverse(Tensor(a) x) -> Tensor(a)", lambda x: x)
    reverse.impl("Autograd")(lambda ctx, grad: -grad)
    x = leaf(1.0)
    assert torch.autograd.grad(reverse(x).sum(), x)[0].tolist() == [-1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: wave(x * y),
        lambda x, y: exp_of(x, y),
        lambda x, y: shift([x, y], y, x)[1],
        lambda x, y: scale_(x * 1, y),
        lambda x, y: positives(x * y) ** 2,
    ],
)
def test_derivatives_to_the_third_order(fn):
    def slope(x, y):
        return torch.autograd.grad(fn(x, y).sum(), x, create_graph=True)[0]

    inputs = leaf(0.5, -1.0), leaf(0.25, 2.0)
    assert torch.autograd.gradcheck(fn, inputs)
    assert torch.autograd.gradgradcheck(fn, inputs)
    assert torch.autograd.gradgradcheck(slope, inputs)


def test_gradients_share_no_memory_and_only_the_needed_are_asked_for():
    x, y = leaf(0.0), leaf(0.0)
    exp_of(x, y).backward()
    x.grad += 1
    exp_of(x.detach(), y).backward()
    assert (x.grad.tolist(), y.grad.tolist(), SEEN) == ([2], [2], [(True, True), (False, True)])


def test_a_bfloat16_gradient():
    x = torch.tensor([1.5, 3.0], dtype=torch.bfloat16, requires_grad=True)
    shift([x], None)[0].sum().backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([3, 6], torch.bfloat16)
    assert double(x.detach()).dtype == torch.bfloat16
    assert SEEN[0].dtype == ml_dtypes.bfloat16


def test_an_overwritten_tensor_is_an_error_only_if_the_backward_reads_it(op_of):
    x = leaf(0.0)
    argument = x * 1
    y = exp_of(argument, x)
    argument += 1
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [2]
    y += 1
    with pytest.raises(opreg.GradientError, match=r"eager::exp_of reads output 0, which an in-pl"):
        y.backward()
    square = op_of("square(Tensor x) -> Tensor", lambda x: x * x)
    square.impl("Autograd")(lambda ctx, grad: 2 * grad * ctx.inputs.x)
    assert torch.autograd.grad(square(x + 3).add_(1), x)[0].tolist() == [6]


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_a_missing_backward_is_an_error_in_the_backward(op_of, way):
    opaque = op_of("opaque(Tensor x) -> Tensor", lambda x: x + 1)
    opaque.impl("Abstract")(lambda x: np.empty_like(x))
    y = RUNNERS[way](lambda x: opaque(x))(leaf(1.0))
    assert y.tolist() == [2]
    with pytest.raises(opreg.GradientError, match="scratch::opaque, which has no Autograd impl"):
        y.backward()


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_a_running_statistic_gets_no_history(way):
    weight, peak = leaf(1.25), torch.zeros((), dtype=torch.float64)
    step = RUNNERS[way](lambda x: observe(weight * x, peak).sum())
    for x in (2.0, 4.0, 1.0):
        step(torch.tensor([x], dtype=torch.float64)).backward()
    assert (weight.grad.tolist(), peak.item(), peak.requires_grad) == ([7], 5, False)


def test_a_composite_with_an_effect_runs_once():
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    x, noise = leaf(1.0, 2.0), torch.zeros(2, dtype=torch.float64)
    y = jitter(x, noise, rng)
    drawn = twin.standard_normal(2)
    assert (noise.tolist(), y.tolist()) == (drawn.tolist(), (drawn * [1, 2]).tolist())
    noise.zero_()
    y.sum().backward()
    assert (x.grad.tolist(), rng.random()) == (drawn.tolist(), twin.random())


def test_activation_checkpointing():
    from torch.utils.checkpoint import checkpoint

    def fn(x):
        return checkpoint(lambda x: exp_of(wave(x), x), x, use_reentrant=False)

    assert torch.autograd.gradcheck(fn, leaf(0.5, 1.0))


def test_only_a_traced_backward_takes_a_batch_of_gradients():
    x, jacobian = torch.ones(2), torch.autograd.functional.jacobian
    assert torch.allclose(jacobian(wave, x, vectorize=True), jacobian(wave, x))
    with opreg.Library("batched_grads") as library:
        op = library.define("f(Tensor x) -> Tensor")
        library.impl(op, "CPU")(lambda x: x * 2)
        library.impl(op, "Autograd")(lambda ctx, grad: grad.numpy() * 2)
        with pytest.raises(opreg.GradientError, match="one gradient at a time"):
            jacobian(op, x, vectorize=True)


def test_a_missing_torch_names_the_extra():
    done = subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['torch'] = None; import opreg.torch"],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert "MissingExtraError" in done.stderr
    assert "pip install 'opreg[torch]'" in done.stderr


OVERLOADS = """
import opreg, opreg.torch, torch

for number, more in enumerate(["", "", ", int n=0", ", float a=0"]):
    op = opreg.define(f"exiting::f.form{number}(Tensor x{more}) -> Tensor")
    op.impl_abstract(lambda x, *rest: x + 1)
    assert op(torch.ones(2, device="meta")).shape == (2,)
"""


def test_a_process_exits_cleanly_after_overloads_of_one_signature():
    command = [sys.executable, "-c", OVERLOADS]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
