"""Checks an installed opreg, outside its checkout. The arguments are the extras that it has."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np

import opreg

SOURCE = """
#include <opreg/opreg.hpp>
void twice(opreg::Tensor x) {
  for (int64_t i = 0; i < x.numel(); ++i) x.data<double>()[i] *= 2;
}
OPREG_PLUGIN(m) {
  m.def("installed::twice(Tensor(a!) x) -> ()");
  m.impl("installed::twice", "CPU", twice);
}
"""


def export():
    opreg.onnx.export(opreg.capture(np.negative)(np.ones(2)), "model.onnx")


def adapt():
    try:
        opreg.from_tvm_ffi(None)
    except opreg.OpregError as error:
        if "tvm_ffi.Function" not in str(error):
            raise


FEATURES = {
    "onnx": export,
    "tvm": adapt,
    "torch": lambda: importlib.import_module("opreg.torch"),
    "jax": lambda: importlib.import_module("opreg.jax"),
    "cuda": lambda: opreg.tensor([1.0]).to("cuda"),
}

package = Path(opreg.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists() and (package / "_C.pyi").exists()

opreg.load_inline("installed", SOURCE)
x = np.ones(3)
opreg.ops.installed.twice(x)
assert x.tolist() == [2, 2, 2]

subprocess.run([Path(sys.executable).parent / "opreg", "--version"], check=True)

for extra, use in FEATURES.items():
    try:
        use()
    except opreg.OpregError as error:
        assert extra not in sys.argv and f"opreg[{extra}]" in str(error), error
    else:
        assert extra in sys.argv, f"{extra} works, though it is not installed"
