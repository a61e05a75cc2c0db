"""What Python's operators do with a Tensor, where that is more than a call of their ufunc."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar
from opreg.numpy import _arithmetic, _direct, _logic  # noqa: F401  They fill the tables.
from opreg.numpy._arithmetic import power
from opreg.numpy._conversion import asarray, is_operand
from opreg.numpy._creation import full_like
from opreg.numpy._outputs import write_out
from opreg.numpy._pointwise import LEAN_UFUNCS, OPS, Function
from opreg.numpy._products import matmul
from opreg.numpy._ufunc_calls import call_with_options

_IN_PLACE = (
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift),
)
_REPEATED = {list, tuple, str}


def _equality(function: Function, answer: bool) -> Function:
    def operator(x: Tensor, y: Any) -> Any:
        if y is None or type(y) is str:  # NumPy compares each element with these.
            return as_scalar(full_like(x, answer, dtype=np.bool_))
        return function(x, y)

    return operator


def _shortcut(x: Any, exponent: Any) -> np.ufunc | None:
    """The ufunc that NumPy's `**` takes in place of `power`. Its dtype or last bit may differ."""
    if type(x) is not Tensor or x._scalar:
        return None
    if type(exponent) is int and exponent == 2:
        return np.square
    if type(exponent) in (int, float) and issubclass(x.dtype.type, np.inexact):
        return {0.5: np.sqrt, -1: np.reciprocal}.get(exponent)
    return None


def _power(x: Any, y: Any) -> Any:
    ufunc = _shortcut(x, y)
    return LEAN_UFUNCS[np.power](x, y) if ufunc is None else LEAN_UFUNCS[ufunc](x)


def _times(multiply: Function) -> Function:
    def operator(x: Any, y: Any) -> Any:
        # A NumPy scalar leaves `[0] * n` to the list, which repeats itself.
        if type(x) in _REPEATED and y._scalar:
            return x * y.__index__()
        if type(y) in _REPEATED and x._scalar:
            return y * x.__index__()
        return multiply(x, y)

    return operator


def _in_place(ufunc: np.ufunc) -> Function:
    def operator(x: Tensor, y: Any) -> Any:
        return call_with_options(ufunc, (x, y, x), {}) if is_operand(y) else NotImplemented

    return _direct.in_place(ufunc, OPS[ufunc], operator)


def _power_in_place(x: Tensor, y: Any) -> Any:
    if not is_operand(y):
        return NotImplemented
    ufunc = _shortcut(x, y)
    return power(x, y, x) if ufunc is None else call_with_options(ufunc, (x, x), {})


def _matmul(x: Any, y: Any) -> Any:
    return matmul(x, y) if is_operand(x) and is_operand(y) else NotImplemented


def _matmul_in_place(x: Tensor, y: Any) -> Any:
    if not is_operand(y):
        return NotImplemented
    # A backward pass must still find both factors, and `y` may be a view of `x`.
    return write_out(matmul(x.copy("K"), asarray(y, copy=True)), x)


OPERATORS = dict(LEAN_UFUNCS)
OPERATORS[np.multiply] = _times(LEAN_UFUNCS[np.multiply])
OPERATORS[np.power] = _power
OPERATORS[np.matmul] = _matmul
OPERATORS[np.equal] = _equality(LEAN_UFUNCS[np.equal], False)
OPERATORS[np.not_equal] = _equality(LEAN_UFUNCS[np.not_equal], True)
IN_PLACE: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    ufunc: _in_place(ufunc) for ufunc in _IN_PLACE
}
IN_PLACE[np.power] = _power_in_place
IN_PLACE[np.matmul] = _matmul_in_place
