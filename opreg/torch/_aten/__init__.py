"""The built-in ops as ATen's. See "Lowering to a host" in `opreg/_lowering`.

An op has a rule of its own only where ATen gives NumPy's values and opreg's gradients, or can be
mended to. All others decompose. No rule reads data in Python, or asks what a symbolic size is.
"""

from opreg.torch._aten import (  # noqa: F401
    checks,
    complex_numbers,
    creation,
    fft,
    indexing,
    layers,
    linalg,
    pointwise,
    products,
    reductions,
    views,
)
from opreg.torch._aten.table import RULES, holds

__all__ = ["RULES", "holds"]
