"""CUDA plug-ins: compiled and loaded wherever nvcc is, and run under `make test-gpu`."""

import ctypes
import shutil

import numpy as np
import pytest

import opreg
from tests.native.producers import Labelled

pytestmark = pytest.mark.peer
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")

SOURCE = """
#include <cuda_bf16.h>
#include <opreg/opreg.hpp>

static_assert(opreg::dtype_of<__nv_bfloat16>() == opreg::dtype_of<opreg::BFloat16>());

__global__ void fill(float* x, int64_t count, float value, int64_t cycles) {
  for (const int64_t start = clock64(); clock64() - start < cycles;) {}
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) x[i] = value;
}

void late_fill(opreg::Tensor x, float value, int64_t cycles, int threads, opreg::Stream stream) {
  fill<<<1, threads, 0, stream>>>(x.data<float>(), x.numel(), value, cycles);
}

OPREG_PLUGIN(m) {
  m.def("gpu_test::late_fill(Tensor(a!) x, float value, int cycles=0, int threads=32) -> ()");
  m.impl("gpu_test::late_fill", "CUDA", late_fill);
  m.def("gpu_test::on_host() -> int");
  m.impl("gpu_test::on_host", "CPU", [] { return 7; });
}
"""


@pytest.fixture(scope="module")
def inline():
    with opreg.load_inline("gpu_test", SOURCE, flags=["-Werror=all-warnings"]):
        yield opreg.ops.gpu_test


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@needs_nvcc
def test_cuda_plugins_load_and_report_what_the_driver_says(inline, native_kernels):
    assert inline.on_host() == 7
    assert "cuda.cu" in native_kernels.rms_norm.kernel("CUDA").location
    # Empty, so that a real GPU is not sent to the host's memory.
    rows, slots = Labelled(np.zeros(0, np.float32)), Labelled(np.zeros(0, np.int64))
    for call in (
        lambda: inline.late_fill(rows, 1),
        lambda: native_kernels.cache_write(rows, rows, slots),
    ):
        if has_gpu():
            assert call() is None
        else:
            with pytest.raises(opreg.KernelError, match=r"CUDA error: .*(driver|device)"):
                call()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-12), ("f4", 1e-5), ("f2", 2e-3)])
@pytest.mark.parametrize("shape", [(5,), (3, 1001), (70_000, 3), (0, 4)])
def test_rms_norm_on_a_gpu(native_kernels, shape, dtype, tolerance):
    import cupy

    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=shape[::-1]).astype(dtype), rng.normal(size=shape[-1]).astype(dtype)
    result = native_kernels.rms_norm(cupy.asarray(x).T, cupy.asarray(weight))
    expected = native_kernels.rms_norm(x.T, weight)
    np.testing.assert_allclose(result.get(), expected, tolerance, tolerance / 100, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "c8", "c16"])
def test_cache_write_on_a_gpu(native_kernels, dtype):
    import cupy

    pool, slots = np.zeros((9, 2, 6), dtype), np.array([7, 0, 3])
    rows = np.arange(1, 19).reshape(3, 2, 3).astype(dtype)
    on_gpu = cupy.asarray(pool)
    native_kernels.cache_write(on_gpu[:, :, ::2], cupy.asarray(rows), cupy.asarray(slots))
    pool[slots, :, ::2] = rows
    np.testing.assert_array_equal(on_gpu.get(), pool)


@pytest.mark.gpu
def test_kernels_are_ordered_on_the_caller_s_stream_and_do_not_wait(inline, native_kernels):
    import cupy

    x, weight = cupy.zeros(64, "f4"), cupy.ones(64, "f4")
    cupy.cuda.Device().synchronize()
    # It does not wait for the default stream, so a kernel that went there would be out of order.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for value, cycles in ((1, 0), (-3, 2_000_000_000)):  # The first round loads and allocates.
            inline.late_fill(x, value, cycles)
            result = native_kernels.rms_norm(x * 2, weight) + x
            assert not (cycles and stream.done)
            stream.synchronize()
            np.testing.assert_allclose(result.get(), np.sign(value) + value, 1e-5)
            del result


@pytest.mark.gpu
def test_a_failed_launch_is_an_error_and_tensors_work(inline):
    x = opreg.tensor(np.zeros(4, np.float32), device="cuda")
    with pytest.raises(opreg.KernelError, match="CUDA error: invalid"):
        inline.late_fill(x, 1, threads=1 << 20)
    inline.late_fill(x[1:3], 2)
    assert x.to("cpu").tolist() == [0, 2, 2, 0]
