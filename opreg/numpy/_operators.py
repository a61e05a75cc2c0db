"""What Python's operators do with a Tensor, where that is more than a call of their ufunc."""

from __future__ import annotations

from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor, as_scalar, hooks
from opreg.numpy import _arithmetic, _logic  # noqa: F401  They fill FUNCTIONS.
from opreg.numpy._conversion import is_operand
from opreg.numpy._pointwise import FUNCTIONS, Function
from opreg.numpy._ufunc_calls import call_with_options


def _deferring(function: Function) -> Function:
    """Leaves an operand of an unknown type its turn, as Python's protocol asks."""

    def operator(x: Any, y: Any) -> Any:
        return function(x, y) if is_operand(x) and is_operand(y) else NotImplemented

    return operator


def _equality(function: Function, answer: bool) -> Function:
    def operator(x: Tensor, y: Any) -> Any:
        if y is None or isinstance(y, str):  # NumPy compares each element with these.
            return as_scalar(xp.full_like(x, answer, dtype=np.bool_))
        return function(x, y) if is_operand(y) else NotImplemented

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
    return xp.power(x, y) if ufunc is None else FUNCTIONS[ufunc](x)


def in_place(ufunc: np.ufunc, x: Tensor, y: Any) -> Any:
    """`x += y` and its like, for an `x` that is no scalar."""
    if not is_operand(y):
        return NotImplemented
    if ufunc is np.matmul:
        # The product reads all of x, which a backward pass must still find.
        return xp.matmul(x.copy("K"), x.copy("K") if y is x else y, out=x)
    if ufunc is np.power and (shortcut := _shortcut(x, y)) is not None:
        return call_with_options(shortcut, (x, x), {})
    return call_with_options(ufunc, (x, y, x), {})


hooks.operators.update({ufunc: _deferring(f) for ufunc, f in FUNCTIONS.items() if ufunc.nin == 2})
hooks.operators[np.power] = _deferring(_power)
hooks.operators[np.matmul] = _deferring(lambda x, y: xp.matmul(x, y))
hooks.operators[np.equal] = _equality(FUNCTIONS[np.equal], False)
hooks.operators[np.not_equal] = _equality(FUNCTIONS[np.not_equal], True)
