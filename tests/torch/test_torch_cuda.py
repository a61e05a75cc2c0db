"""Torch's CUDA tensors reach CUDA kernels with no copy, on PyTorch's current stream.

With no GPU, host tensors labelled as CUDA's stand in, beside the stand-in for CuPy.
"""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import opreg
import opreg.torch
from tests.backends import cupy_stand_in
from tests.native.producers import Labelled

pytestmark = pytest.mark.peer

SEEN = []
SOURCE = """
#include <opreg/opreg.hpp>

template <typename T> int64_t number(T* pointer) { return reinterpret_cast<intptr_t>(pointer); }

// It reads no tensor, so it is a kernel for any device.
void where(opreg::Stream on, opreg::Tensor x, opreg::Tensor out, int64_t& stream, int64_t& from,
           int64_t& to) {
  stream = number(on.handle), from = number(x.bytes()), to = number(out.bytes());
}

OPREG_PLUGIN(m) {
  m.def("on_gpu::where(Tensor(a!) x) -> (Tensor, int, int, int)");
  m.impl("on_gpu::where", "CUDA", where);
  m.impl_abstract("on_gpu::where", "empty_like(x), 0, 0, 0");
}
"""


@opreg.custom_op("on_gpu::square(Tensor x, Tensor(a!) total) -> Tensor", key="CUDA")
def square(x, total):
    import cupy

    total[...] = total + x
    result = x * x
    addresses = [a.__cuda_array_interface__["data"][0] for a in (x, result)]
    SEEN.append((type(x) is cupy.ndarray, cupy.cuda.get_current_stream().ptr, *addresses))
    return result


@square.impl("Abstract")
def _(x, total):
    return np.empty_like(x)


@square.impl("Autograd", saves=["x"])
def _(ctx, grad, grad_total):
    import cupy

    SEEN.append((grad.device.type, cupy.cuda.get_current_stream().ptr))
    return 2 * grad * ctx.inputs.x, None


class OnGpu(torch.Tensor):
    __dlpack_c_exchange_api__ = None
    device = torch.device("cuda:1")

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **options):
        return Labelled(_memory(self), 1).__dlpack__(**options)


def _memory(tensor):
    return tensor.detach().as_subclass(torch.Tensor).numpy()


def _stand_in(patch, cupy):
    current, empty = SimpleNamespace(cuda_stream=0), torch.empty

    @contextlib.contextmanager
    def side_stream():
        current.cuda_stream = 77
        yield 77
        current.cuda_stream = 0

    def adopt(array):
        return torch.from_numpy(array._array).as_subclass(OnGpu)

    def empty_on(shape, dtype, device):
        assert device == "cuda:1"
        return empty(shape, dtype=dtype).as_subclass(OnGpu)

    stream = SimpleNamespace(from_external=lambda s: cupy_stand_in.stream(s.__cuda_stream__()[1]))
    patch.setattr(cupy.cuda, "Stream", stream, raising=False)
    patch.setattr(cupy, "from_dlpack", lambda t: cupy.ndarray(_memory(t), 1), raising=False)
    patch.setattr(torch.utils.dlpack, "from_dlpack", adopt)
    patch.setattr(torch, "empty", empty_on)
    patch.setattr(torch.cuda, "current_stream", {1: current}.__getitem__)
    patch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    return SimpleNamespace(put=lambda t: t.as_subclass(OnGpu), side_stream=side_stream)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    @contextlib.contextmanager
    def side_stream():
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            yield stream.cuda_stream
        stream.synchronize()

    SEEN.clear()
    if request.param == "gpu":
        yield SimpleNamespace(put=torch.Tensor.cuda, side_stream=side_stream)
    else:
        with cupy_stand_in.as_cupy() as cupy:
            yield _stand_in(monkeypatch, cupy)


@pytest.fixture(scope="module")
def where():
    with opreg.load_inline("on_gpu", SOURCE, flags=["-O0"]):
        yield opreg.ops.on_gpu.where


def test_a_python_kernel_and_its_backward_get_cupy_arrays(gpu):
    x, total = gpu.put(torch.tensor([1.0, 3.0])).requires_grad_(), gpu.put(torch.ones(2))
    with gpu.side_stream() as handle:
        y = square(x, total)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert [(True, handle, x.data_ptr(), y.data_ptr()), ("cuda", handle)] == SEEN
    assert (y.device, y.tolist(), gradient.tolist()) == (x.device, [1, 9], [2, 6])
    assert (total.tolist(), total._version) == ([2, 4], 1)


def test_a_composite_runs_on_the_gpu(gpu):
    with opreg.Library("on_gpu") as library:
        twice = library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", "Composite")(lambda x: x + x)
        x = gpu.put(torch.ones(2))
        y = twice(x)
    assert (y.device, y.tolist()) == (x.device, [2, 2])


@pytest.fixture
def without_cupy(gpu):
    """It ends before `gpu` does, or it would put the stand-in back for all later tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        yield


def test_a_native_kernel_gets_the_tensors_themselves_and_needs_no_cupy(gpu, where, without_cupy):
    x = gpu.put(torch.arange(6.0).reshape(2, 3))
    with gpu.side_stream() as handle:
        y, *seen = where(x)
    assert seen == [handle, x.data_ptr(), y.data_ptr()]
    assert (y.device, y.shape, x._version) == (x.device, x.shape, 1)
    _, stream, copy, _ = where(x.T)
    assert (stream, x.flatten().tolist()) == (0, [0, 1, 2, 3, 4, 5])
    assert copy != x.data_ptr()


def test_a_missing_kernel_and_a_mix_of_devices(gpu):
    x = gpu.put(torch.ones(2))
    with opreg.Library("on_gpu") as library, pytest.raises(opreg.MissingKernelError, match="CUDA"):
        library.define("declared(Tensor x) -> Tensor")(x)
    with pytest.raises(opreg.CallError, match=r"'x' on cuda:\d, 'total' on cpu"):
        square(x, torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_example_s_native_kernel_under_inductor(native_kernels, dtype):
    def loss(norm):
        return lambda x, weight: norm(x * 2, weight).square().sum()

    inputs = [torch.randn(shape, dtype=dtype, device="cuda") for shape in ((5, 64), (64,))]
    inputs = [x.requires_grad_() for x in inputs]
    ours = torch.compile(loss(lambda x, w: native_kernels.rms_norm(x, w, eps=1e-6)), fullgraph=True)
    theirs = loss(lambda x, w: torch.nn.functional.rms_norm(x, (64,), w, 1e-6))
    found = [torch.autograd.grad(fn(*inputs), inputs) for fn in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
def test_a_kernel_is_ordered_after_torch_s_work_and_does_not_wait():
    x, total = torch.zeros(2, device="cuda"), torch.zeros(2, device="cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for cycles in (0, 2_000_000_000):  # The first round compiles and allocates.
            torch.cuda._sleep(cycles)
            y = square(x.add_(1), total)
            assert not (cycles and stream.query())
            assert y.tolist() == [v * v for v in x.tolist()]
            del y
