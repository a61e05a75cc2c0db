"""A tvm-ffi function as a kernel, and opreg's structs against tvm-ffi's and DLPack's own."""

import os
import subprocess

import numpy as np
import pytest
import tvm_ffi

import opreg
from opreg._native.kernel import Options
from tests.native.producers import Labelled

pytestmark = pytest.mark.peer

SOURCE = """
#include <opreg/opreg.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
namespace ffi = tvm::ffi;

#define SAME(A, a, B, b) static_assert(offsetof(A, a) == offsetof(B, b) && sizeof(A) == sizeof(B))
#define FIELD(name) SAME(OpregTensor, name, DLTensor, name)
FIELD(data); FIELD(device); FIELD(ndim); FIELD(dtype); FIELD(shape); FIELD(strides);
FIELD(byte_offset);
SAME(OpregDType, lanes, DLDataType, lanes);
SAME(OpregDevice, index, DLDevice, device_id);
SAME(OpregValue, as, TVMFFIAny, v_int64);
static_assert(+OPREG_DTYPE_BFLOAT == kDLBfloat && +OPREG_DTYPE_FLOAT8_E4M3FN == kDLFloat8_e4m3fn &&
              +OPREG_DTYPE_FLOAT8_E8M0FNU == kDLFloat8_e8m0fnu && +OPREG_DEVICE_ROCM == kDLROCM);

void scale(ffi::TensorView x, double by, ffi::Tensor out) {
  if (by < 0) TVM_FFI_THROW(ValueError) << "by is " << by;
  for (int64_t i = 0; i < x.numel(); ++i) {
    static_cast<double*>(out.data_ptr())[i] = by * static_cast<double*>(x.data_ptr())[i];
  }
}
int64_t stream_of(ffi::TensorView x) {
  const DLDevice device = x.device();
  return reinterpret_cast<int64_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream_of, stream_of);
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    library = tmp_path_factory.mktemp("tvm") / "kernels.so"
    includes = [f"-I{path}" for path in (opreg.get_include(), *tvm_ffi.libinfo.include_paths())]
    line = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", *includes]
    subprocess.run([*line, "-xc++", "-", "-o", library], input=SOURCE, text=True, check=True)
    return tvm_ffi.load_module(str(library))


@pytest.fixture
def adapted():
    with opreg.Library("tvm_test") as library:

        def register(schema, function, abstract=None, key="CPU", **options):
            op = library.define(schema)
            library.impl(op, key)(opreg.from_tvm_ffi(tvm_ffi.convert(function), **options))
            if abstract:
                library.impl(op, "Abstract")(abstract)
            return op

        yield register


def test_the_last_tensor_is_a_fresh_result_or_a_written_argument(module, adapted):
    fresh = adapted("f(Tensor x, float by) -> Tensor", module.scale, lambda x, by: np.empty_like(x))
    into = adapted("g(Tensor x, float by, Tensor(a!) out) -> ()", module.scale)
    x, out = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))
    np.testing.assert_array_equal(fresh(x.T, 2), 2 * x.T)
    into(x.T, 3, out.T)
    np.testing.assert_array_equal(out, 3 * x)
    with pytest.raises(ValueError, match=r"tvm_test::g: by is -1\n.*test_tvm_adapter.py"):
        into(x, -1, out)
    with pytest.raises(TypeError, match="Mismatched number of arguments"):
        adapted("h(Tensor x) -> ()", module.scale)(x)


def test_values_arrive_in_tvm_ffi_s_forms(adapted):
    seen = []

    def look(xs, sizes, name, dtype, device, absent, flag):
        seen.extend([[tuple(x.strides) for x in xs], [list(row) for row in sizes], name])
        seen.extend([str(dtype), str(device), absent, flag])
        return 1.5

    schema = "f(Tensor[] a, int[][] b, str c, ScalarType d, Device e, int? f, bool g) -> float"
    op, x = adapted(schema, look, strided=True), np.ones((2, 3))
    assert op([x, x.T], [[1], []], "a long enough name", "f2", "cpu", None, True) == 1.5
    assert seen == [
        [(3, 1), (1, 3)],
        [[1], []],
        "a long enough name",
        "float16",
        "cpu:0",
        None,
        True,
    ]


def test_the_stream_is_set_for_the_call_alone(module, adapted):
    op, x = adapted("f(Tensor x) -> int", module.stream_of, key="CUDA"), Labelled(np.ones(1), 1)
    assert op.kernel("CUDA").run(op, "CUDA", [x], Options(stream=0x1230)) == 0x1230
    assert not tvm_ffi.get_raw_stream(tvm_ffi.device("cuda:1"))


def test_what_tvm_ffi_cannot_do_is_refused(adapted):
    with pytest.raises(opreg.RegistrationError, match=r"takes a tvm_ffi\.Function"):
        opreg.from_tvm_ffi(np.sin)
    with pytest.raises(TypeError, match="takes no complex"):
        adapted("f(complex z) -> ()", lambda z: None)(1j)
    with pytest.raises(TypeError, match="must fill in fresh tensors"):
        adapted("g(Tensor x) -> Tensor", lambda x, out: x, np.copy)(np.ones(1))
    with pytest.raises(TypeError, match="does not fit the schema"):
        adapted("h() -> int", lambda: None)()
    sized = adapted(
        "i() -> Tensor", lambda out: None, lambda: opreg.numpy.empty(opreg.dynamic_size())
    )
    with pytest.raises(TypeError, match="size the data decides"):
        sized()
