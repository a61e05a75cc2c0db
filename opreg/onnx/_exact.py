"""Operations for which ONNX's operator, or onnxruntime's kernel, is not exact by itself."""

from __future__ import annotations

import numpy as np

from opreg._ops.pointwise import kind
from opreg.onnx._builder import SMALL, Builder, Wire
from opreg.onnx._dtypes import BOOL, UINT8, DType, code_of


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _lacks_negative_zero(x: Wire) -> bool:
    if x.constant is None or x.constant.size > SMALL:
        return False
    wide = x.constant.astype(np.float64)
    return not np.signbit(wide[wide == 0]).any()


def where(b: Builder, condition: Wire, x: Wire, y: Wire) -> Wire:
    """onnxruntime's Where turns -0.0 into 0.0 in its first branch, so none is put there."""
    if kind(x.dtype) != "f" or (_lacks_negative_zero(x) and x.shape == ()):
        return b.op("Where", condition, x, y)
    unless = b.op("Xor", condition, True)  # Its optimizer swaps the branches of a Not back.
    if _lacks_negative_zero(y) and y.shape == ():
        return b.op("Where", unless, y, x)
    return b.op("Mul", b.op("Where", unless, 1, x), b.op("Where", condition, 1, y))


def integer_power(b: Builder, x: Wire, y: Wire) -> Wire:
    """By squaring, since Pow goes through float64. The result has the operands' common shape."""
    if y.constant is not None and y.shape == () and y.constant > 0:
        result = x
        for digit in f"{int(y.constant):b}"[1:]:
            result = b.op("Mul", result, result)
            result = b.op("Mul", result, x) if digit == "1" else result
        return result
    signed = y.dtype.kind == "i"
    bits = 8 * y.dtype.itemsize - signed
    if y.constant is not None and y.constant.min(initial=0) >= 0:
        bits = int(y.constant.max(initial=1)).bit_length()
    elif signed:
        b.fail_if(b.op("Less", y, 0), f"an integer power at {b.source} has a negative exponent")
    result = b.constant(1, x.dtype)
    for bit in range(bits):
        is_set = b.cast(b.op("BitwiseAnd", y, 1 << bit), BOOL)
        result = b.op("Where", is_set, b.op("Mul", result, x), result)
        x = b.op("Mul", x, x)
    return result


def reinterpret(b: Builder, x: Wire, dtype: DType) -> Wire:
    """The bits of `x` as a dtype of the same size."""
    if x.dtype.kind in "biu" and dtype.kind in "biu":
        return b.cast(x, dtype)  # Between integers, Cast keeps the bits.
    if BOOL in (x.dtype, dtype):
        return reinterpret(b, reinterpret(b, x, UINT8), dtype)
    return x if x.dtype == dtype else b.emit("BitCast", [x], dtype, to=code_of(dtype))
