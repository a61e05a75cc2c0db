"""Under JAX on a GPU, kernels get XLA's buffers and XLA's stream.

Without one, a stand-in for XLA calls the handler and the callback as XLA would.
"""

import ctypes
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
import opreg.jax
from opreg._native.building import build
from opreg.jax import _callbacks, _hosts_by_id, _native, _steps
from opreg.jax._calls import Call
from tests.backends import cupy_stand_in

pytestmark = pytest.mark.peer

KERNEL = """
#include <opreg/opreg.hpp>

void note(opreg::Stream stream, opreg::Tensor x) {
  x.data<int32_t>()[0] = reinterpret_cast<intptr_t>(stream.handle);
  x.data<int32_t>()[1] = x.device().type * 10 + x.device().index;
}
OPREG_PLUGIN(m) {
  m.def("jxc::note(Tensor(a!) x) -> ()");
  m.impl("jxc::note", "CUDA", note);
}
"""

XLA = """
#include <xla/ffi/api/c_api.h>
#include <cstring>

static char message[4096];

extern "C" __attribute__((visibility("default")))
const char* call(XLA_FFI_Handler* handler, int64_t* plan, size_t words, void* data) {
  XLA_FFI_Api api{};
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* a) -> XLA_FFI_Error* {
    a->stream = reinterpret_cast<void*>(777);
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* a) -> XLA_FFI_Error* {
    a->device_ordinal = 1;
    return nullptr;
  };
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* a) {
    return reinterpret_cast<XLA_FFI_Error*>(std::strcpy(message, a->message));
  };
  int64_t size = 2;
  XLA_FFI_Buffer buffer{sizeof buffer, nullptr, XLA_FFI_DataType_S32, data, 1, &size};
  XLA_FFI_Array attribute{XLA_FFI_DataType_S64, words, plan};
  void *buffers[] = {&buffer}, *attributes[] = {&attribute};
  XLA_FFI_CallFrame frame{};
  frame.api = &api;
  frame.args.size = frame.rets.size = frame.attrs.size = 1;
  frame.args.args = frame.rets.rets = buffers;
  frame.attrs.attrs = attributes;
  return reinterpret_cast<const char*>(handler(&frame));
}
"""


@pytest.fixture
def on_a_pretend_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.fixture(scope="module")
def xla():
    flags = [f"-I{jax.ffi.include_dir()}", "-O0"]
    xla = ctypes.CDLL(str(build("xla_stand_in", XLA, "c++", flags, opreg.get_include())))
    xla.call.restype = ctypes.c_char_p
    return xla


@pytest.fixture
def cupy(monkeypatch):
    with cupy_stand_in.as_cupy():
        import cupy

        external = lambda s: cupy_stand_in.stream(s.__cuda_stream__()[1])  # noqa: E731
        monkeypatch.setattr(cupy.cuda, "Stream", SimpleNamespace(from_external=external), False)
        yield cupy


def test_a_native_kernel_gets_the_stream_and_the_device(on_a_pretend_gpu, xla):
    handler, data = _native.handler(), np.zeros(2, np.int32)
    with opreg.load_inline("jax_note", KERNEL, flags=["-O0"]):
        plan = _native.plan_of(Call(opreg.ops.jxc.note, (jnp.zeros(2, jnp.int32),), {}))
    arguments = plan.ctypes, ctypes.c_size_t(plan.size), data.ctypes
    assert b"default backend" in xla.call(handler.opreg_xla_cpu, *arguments)
    assert xla.call(handler.opreg_xla_cuda, *arguments) is None and data.tolist() == [777, 21]
    plan[0] += 1
    assert b"another process" in xla.call(handler.opreg_xla_cuda, *arguments)


def test_a_python_kernel_gets_cupy_arrays_on_the_stream(on_a_pretend_gpu, cupy):
    seen = []
    with opreg.Library("jxc") as library:
        op = library.define("copy(Tensor(a!) out, Tensor x) -> ()")

        @op.impl("CUDA")
        def _(out, x):
            seen.append((type(x), cupy.cuda.get_current_stream().ptr))
            out[...] = x

        call = Call(op, (jnp.zeros(2), jnp.ones(2)), {})
        out, x = (cupy.asarray(np.full(2, k, np.float32)) for k in (0, 5))
        host, context = partial(_steps.run_op, call), SimpleNamespace(stream=777)
        _callbacks.run_on_buffers(host, call.aliases, context, [out], out, x)
        assert seen == [(cupy.ndarray, 777)] and cupy.asnumpy(out).tolist() == [5, 5]


def test_a_shard_of_a_python_kernel_gets_its_memory_and_stream(
    on_a_pretend_gpu, xla, cupy, monkeypatch
):
    seen, data, like = [], np.zeros(2, np.int32), jax.ShapeDtypeStruct((2,), np.int32)

    def host(arrays):
        seen.append((*arrays, cupy.cuda.get_current_stream().ptr, cupy_stand_in.state.device))
        return arrays

    monkeypatch.setattr(cupy, "asarray", lambda buffer: buffer.__cuda_array_interface__)
    monkeypatch.setattr(_native, "_planned", lambda plan, *_: lambda *arrays: plan)
    keeper = _hosts_by_id.Keeper("jxc::shard")
    plan = keeper.caller(False, host, [like], {0: 0})(like)
    arguments = (
        _native.handler().opreg_xla_cuda,
        plan.ctypes,
        ctypes.c_size_t(plan.size),
        data.ctypes,
    )
    assert xla.call(*arguments) is None
    memory = {"shape": (2,), "typestr": "<i4", "data": (data.ctypes.data, False), "version": 3}
    assert seen == [(memory, 777, 1)]
    del keeper
    assert b"jxc::shard failed: UnsupportedError" in xla.call(*arguments)


@pytest.mark.gpu
def test_a_native_kernel_on_a_gpu(native_kernels):
    assert jax.default_backend() == "gpu"
    x = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    weight = np.ones(512, np.float32)

    def fn(x):  # The matmul is still running when the kernel is enqueued.
        square = jnp.matmul(x, x, precision="highest")
        return opreg.jax.wrap(native_kernels.rms_norm)(square, weight) + 1

    want = native_kernels.rms_norm(x @ x, weight) + 1
    np.testing.assert_allclose(jax.jit(fn)(x), want, atol=1e-3)


@pytest.mark.gpu
def test_a_python_kernel_on_a_gpu():
    assert jax.default_backend() == "gpu"
    with opreg.Library("jxc") as library:
        op = library.define("double(Tensor(a!) x) -> ()")

        @op.impl("CUDA")
        def _(x):
            x *= 2

        fn = jax.jit(lambda x: opreg.jax.wrap(op)(x @ x) + 1)
        assert fn(jnp.ones((256, 256))).min() == 513
