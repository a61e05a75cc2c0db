"""The ufuncs that compare, and those of bools and bits. See `pointwise` for how each reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._ops import pointwise as p
from opreg._ops.basics import convert
from opreg._ops.pointwise import kind
from opreg.numpy._elementwise import where
from opreg.numpy._pointwise import pointwise, primitive, run

__all__ = [
    "bitwise_and",
    "bitwise_count",
    "bitwise_or",
    "bitwise_xor",
    "equal",
    "greater",
    "greater_equal",
    "invert",
    "left_shift",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "right_shift",
]

bitwise_and = primitive(np.bitwise_and, p.AND)
bitwise_or = primitive(np.bitwise_or, p.OR)
bitwise_xor = primitive(np.bitwise_xor, p.XOR)


def _mixed_signs(compare: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """Compares an int64 with a uint64, which no dtype holds both of."""
    if kind(x.dtype) == "i":
        return where(x < 0, compare(-1, 0), compare(convert(x, y.dtype), y))
    return where(y < 0, compare(0, -1), compare(x, convert(y, x.dtype)))


@pointwise(np.equal, widen=False)
def equal(x: Any, y: Any) -> Any:
    if kind(x.dtype) != kind(y.dtype):
        return _mixed_signs(lambda a, b: a == b, x, y)
    return run(p.EQUAL, x, y)


@pointwise(np.less, widen=False)
def less(x: Any, y: Any) -> Any:
    if kind(x.dtype) != kind(y.dtype):
        return _mixed_signs(lambda a, b: a < b, x, y)
    return ~x & y if kind(x.dtype) == "b" else run(p.LESS, x, y)


@pointwise(np.not_equal, widen=False)
def not_equal(x: Any, y: Any) -> Any:
    return ~(x == y)


@pointwise(np.less_equal, widen=False)
def less_equal(x: Any, y: Any) -> Any:
    return (x < y) | (x == y) if kind(x.dtype) == "f" else ~(y < x)


@pointwise(np.greater, widen=False)
def greater(x: Any, y: Any) -> Any:
    return y < x


@pointwise(np.greater_equal, widen=False)
def greater_equal(x: Any, y: Any) -> Any:
    return y <= x


def _truth(x: Any) -> Any:
    return x if kind(x.dtype) == "b" else x != 0


@pointwise(np.logical_not, widen=False)
def logical_not(x: Any) -> Any:
    return ~x if kind(x.dtype) == "b" else x == 0


@pointwise(np.logical_and, widen=False)
def logical_and(x: Any, y: Any) -> Any:
    return _truth(x) & _truth(y)


@pointwise(np.logical_or, widen=False)
def logical_or(x: Any, y: Any) -> Any:
    return _truth(x) | _truth(y)


@pointwise(np.logical_xor, widen=False)
def logical_xor(x: Any, y: Any) -> Any:
    return _truth(x) ^ _truth(y)


@pointwise(np.invert)
def invert(x: Any) -> Any:
    return x ^ ~np.zeros((), x.dtype)


def _shift(shift: p.Pointwise, x: Any, count: Any, emptied: Any) -> Any:
    """Shifts as NumPy does, where any count outside the width moves every bit out."""
    inside = count & (8 * x.dtype.itemsize - 1)
    return where(inside == count, run(shift, x, inside), emptied)


@pointwise(np.left_shift)
def left_shift(x: Any, y: Any) -> Any:
    return _shift(p.LEFT_SHIFT, x, y, 0)


@pointwise(np.right_shift)
def right_shift(x: Any, y: Any) -> Any:
    return _shift(p.RIGHT_SHIFT, x, y, -convert(x < 0, x.dtype) if kind(x.dtype) == "i" else 0)


@pointwise(np.bitwise_count)
def bitwise_count(x: Any) -> Any:
    # Sums neighbouring fields of 1, 2, 4... bits. Each mask drops the sign that a shift spreads.
    x, bits, field = abs(x), 8 * x.dtype.itemsize, 1
    while field < bits:
        mask = (2**bits - 1) // (2**field + 1)
        x = (x & mask) + (run(p.RIGHT_SHIFT, x, np.array(field, x.dtype)) & mask)
        field *= 2
    return x
