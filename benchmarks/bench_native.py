"""The cost of calling a native kernel, beside tvm-ffi's, and the example package's CPU kernels."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import tvm_ffi
from harness import Report, best_times

import opreg

ROOT = Path(__file__).parent.parent

OPREG_SOURCE = """
#include <opreg/opreg.hpp>
using opreg::Tensor;

void add(Tensor x, Tensor y, Tensor out) {
  const float *a = x.data<float>(), *b = y.data<float>();
  float* sum = out.data<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) sum[i] = a[i] + b[i];
}
OPREG_PLUGIN(m) {
  m.def("bench_native::add_into(Tensor x, Tensor y, Tensor(a!) out) -> ()");
  m.impl("bench_native::add_into", "CPU", add);
  m.def("bench_native::add(Tensor x, Tensor y) -> Tensor");
  m.impl_abstract("bench_native::add", "empty_like(x)");
  m.impl("bench_native::add", "CPU", add);
}
"""

TVM_SOURCE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
using tvm::ffi::TensorView;

void add(TensorView x, TensorView y, TensorView out) {
  const auto *a = static_cast<float*>(x.data_ptr()), *b = static_cast<float*>(y.data_ptr());
  auto* sum = static_cast<float*>(out.data_ptr());
  for (int64_t i = 0, n = x.numel(); i < n; ++i) sum[i] = a[i] + b[i];
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
"""


def build_for_tvm(directory):
    source, library = directory / "add.cpp", directory / "add.so"
    source.write_text(TVM_SOURCE)
    includes = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-shared", "-fPIC"]
    subprocess.run([*compiler, *includes, source, "-o", library], check=True)
    return tvm_ffi.load_module(str(library)).add


def install_example(directory):
    source = shutil.copytree(ROOT / "examples" / "native_kernels", directory / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--no-deps", "--target", directory / "site", source], check=True)
    sys.path.append(str(directory / "site"))
    return importlib.import_module("native_kernels")


def calls(report, tvm_add):
    opreg.load_inline("bench_native", OPREG_SOURCE)
    adapted = opreg.define("bench_native::adapted(Tensor x, Tensor y, Tensor(a!) out) -> ()")
    adapted.impl("CPU")(opreg.from_tvm_ffi(tvm_add))
    x, y, out = np.ones(4, np.float32), np.ones(4, np.float32), np.zeros(4, np.float32)
    add, add_into = opreg.ops.bench_native.add, opreg.ops.bench_native.add_into
    for function in (add_into, tvm_add, adapted):
        out[:] = 0
        function(x, y, out)
        np.testing.assert_array_equal(out, x + y)
    names = {**locals(), "np_add": np.add}

    report.section("Three NumPy arrays of 4 floats, one of them written")
    cases = {
        "opreg": "add_into(x, y, out)",
        "tvm-ffi": "tvm_add(x, y, out)",
        "tvm-ffi's function through opreg": "adapted(x, y, out)",
        "np.add": "np_add(x, y, out)",
    }
    report.times(times := best_times(cases, names))
    report.at_least("tvm-ffi / opreg", times["tvm-ffi"] / times["opreg"], 5)
    report.section("Two arrays and a fresh result")
    report.times(best_times({"opreg": "add(x, y)", "np.add": "np_add(x, y)"}, names))


def compare(report, title, ours, numpy, pytorch):
    report.section(title)
    times = best_times({"opreg": ours, "NumPy": numpy, "PyTorch": pytorch}, rounds=15)
    report.times(times)
    for peer in ("NumPy", "PyTorch"):
        report.row(f"{peer} / opreg", f"{times[peer] / times['opreg']:.2f} x")


def as_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def rms_norm(report, package, shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    weight = x[0].copy()
    tx, tw = as_torch(x), as_torch(weight)

    def with_numpy():
        wide = x.astype(np.float32, copy=False)
        scale = 1 / np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
        return (wide * scale * weight).astype(dtype, copy=False)

    compare(
        report,
        f"RMS norm, {np.dtype(dtype)}{list(shape)}",
        lambda: package.rms_norm(x, weight),
        with_numpy,
        lambda: torch.nn.functional.rms_norm(tx, shape[-1:], tw, 1e-6),
    )


def writes(report, package):
    cache, rows = np.zeros((4096, 8, 128), np.float32), np.ones((32, 8, 128), np.float32)
    slots = np.random.default_rng(0).permutation(4096)[:32]
    y, x = np.zeros(1 << 16, np.float32), np.ones(1 << 16, np.float32)
    tcache, trows, tslots, ty, tx = map(as_torch, (cache, rows, slots, y, x))
    compare(
        report,
        "Cache write, 32 rows of float32[8, 128]",
        lambda: package.cache_write(cache, rows, slots),
        lambda: cache.__setitem__(slots, rows),
        lambda: tcache.index_copy_(0, tslots, trows),
    )
    compare(
        report,
        "axpy, float32[65536]",
        lambda: package.axpy(y, x, 0.5),
        lambda: y.__iadd__(0.5 * x),
        lambda: ty.add_(tx, alpha=0.5),
    )


def main():
    torch.set_num_threads(1)  # The example's kernels and NumPy use one.
    report = Report("Native kernels, on one thread")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OPREG_CACHE_DIR"] = scratch
        calls(report, build_for_tvm(Path(scratch)))
        package = install_example(Path(scratch))
    rms_norm(report, package, (1, 4096), np.float32)
    rms_norm(report, package, (128, 4096), np.float32)
    rms_norm(report, package, (128, 4096), ml_dtypes.bfloat16)
    writes(report, package)
    report.finish()


if __name__ == "__main__":
    main()
