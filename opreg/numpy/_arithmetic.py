"""The ufuncs of arithmetic. See `pointwise` for how each definition reads."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core.facts import UNARY_LINEAR
from opreg._ops import pointwise as p
from opreg._ops.pointwise import flat, kind
from opreg._ops.protocol import np_protocol
from opreg.numpy._elementwise import where
from opreg.numpy._pointwise import pointwise, primitive, run

__all__ = [
    "absolute",
    "add",
    "ceil",
    "conjugate",
    "divide",
    "divmod",
    "fabs",
    "float_power",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "gcd",
    "heaviside",
    "lcm",
    "maximum",
    "minimum",
    "modf",
    "multiply",
    "negative",
    "positive",
    "power",
    "reciprocal",
    "remainder",
    "rint",
    "sign",
    "square",
    "subtract",
    "trunc",
]

add = primitive(np.add, p.ADD, on_bool=p.OR)
subtract = primitive(np.subtract, p.SUBTRACT)
multiply = primitive(np.multiply, p.MULTIPLY, on_bool=p.AND)
divide = primitive(np.divide, p.DIVIDE)
power = primitive(np.power, p.POWER)
float_power = primitive(np.float_power, p.POWER)
maximum = primitive(np.maximum, p.MAXIMUM, on_bool=p.OR)
minimum = primitive(np.minimum, p.MINIMUM, on_bool=p.AND)
rint = primitive(np.rint, p.RINT)


@pointwise(np.positive, lambda g: g, widen=False, linear=UNARY_LINEAR)
def positive(x: Any) -> Any:
    return x


@pointwise(np.conjugate, lambda g: g, widen=False, linear=UNARY_LINEAR)
def conjugate(x: Any) -> Any:
    return x


@pointwise(np.negative, lambda g: -g, widen=False, linear=UNARY_LINEAR)
def negative(x: Any) -> Any:
    return x * -1 if kind(x.dtype) == "f" else 0 - x


@pointwise(np.absolute, lambda g, x: g * sign(x), widen=False)
def absolute(x: Any) -> Any:
    if kind(x.dtype) == "f":
        return where(x == 0, 0, maximum(x, -x))
    return maximum(x, -x) if kind(x.dtype) == "i" else x


@pointwise(np.fabs, lambda g, x: g * sign(x), widen=False)
def fabs(x: Any) -> Any:
    return abs(x)


@pointwise(np.sign, flat, widen=False)
def sign(x: Any) -> Any:
    if kind(x.dtype) == "u":
        return minimum(x, 1)
    if kind(x.dtype) == "i":
        return maximum(minimum(x, 1), -1)
    # NumPy's own dtypes give 0.0 for -0.0, and those of ml_dtypes keep it.
    rest = where(x == 0, 0, x) if issubclass(x.dtype.type, np.floating) else floor(x)
    return where(x > 0, 1, where(x < 0, -1, rest))


@pointwise(np.heaviside, flat, lambda g, x: where(x == 0, g, 0))
def heaviside(x: Any, y: Any) -> Any:
    return where(x == 0, y, maximum(sign(x), 0))


@pointwise(np.square, lambda g, x: g * (2 * x), widen=False)
def square(x: Any) -> Any:
    return x * x


@pointwise(np.reciprocal, lambda g, out: -(g * out) * out, widen=False)
def reciprocal(x: Any) -> Any:
    if kind(x.dtype) == "f":
        return 1 / x
    with np.errstate(all="ignore"):  # NumPy casts inf to an integer, which the platform decides.
        of_zero = np.reciprocal(np.zeros((), x.dtype))
    return where(x == 0, of_zero, where(abs(x) == 1, x, 0))


@pointwise(np.floor, flat, widen=False)
def floor(x: Any) -> Any:
    return run(p.FLOOR, x) if kind(x.dtype) == "f" else x


@pointwise(np.ceil, flat, widen=False)
def ceil(x: Any) -> Any:
    return -floor(-x) if kind(x.dtype) == "f" else x


@pointwise(np.trunc, flat, widen=False)
def trunc(x: Any) -> Any:
    return where(x < 0, ceil(x), floor(x)) if kind(x.dtype) == "f" else x


@pointwise(np.modf, backward=lambda ctx, fraction, whole: fraction)
def modf(x: Any) -> Any:
    return where(np_protocol.isinf(x), sign(x) * 0, fmod(x, 1)), trunc(x)


def _unless_nan(g: Any, mine: Any, other: Any, loses: Any) -> Any:
    return where(loses | np_protocol.isnan(mine), 0, where(mine == other, g * 0.5, g))


@pointwise(
    np.fmax,
    lambda g, x, y: _unless_nan(g, x, y, x < y),
    lambda g, x, y: _unless_nan(g, y, x, y < x),
    widen=False,
)
def fmax(x: Any, y: Any) -> Any:
    return maximum(*_without_lone_nans(x, y))


@pointwise(
    np.fmin,
    lambda g, x, y: _unless_nan(g, x, y, y < x),
    lambda g, x, y: _unless_nan(g, y, x, x < y),
    widen=False,
)
def fmin(x: Any, y: Any) -> Any:
    return minimum(*_without_lone_nans(x, y))


def _without_lone_nans(x: Any, y: Any) -> tuple[Any, Any]:
    if kind(x.dtype) != "f":
        return x, y
    return where(x == x, x, y), where(y == y, y, x)


def _safe_divisor(y: Any) -> Any:
    """1 in place of the integers that trap in hardware: 0, and -1 under the lowest value."""
    return where((y == 0) | (y == -1) if kind(y.dtype) == "i" else y == 0, 1, y)


@pointwise(np.fmod, *p.FMOD.rules, widen=False)
def fmod(x: Any, y: Any) -> Any:
    return run(p.FMOD, x, y if kind(y.dtype) == "f" else _safe_divisor(y))


def _rounded_up(rest: Any, y: Any) -> Any:
    """Where the quotient that leaves C's remainder `rest` is one above Python's."""
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


@pointwise(np.remainder, lambda g: g, lambda g, x, y: -g * (x // y))
def remainder(x: Any, y: Any) -> Any:
    rest = fmod(x, y)
    if kind(x.dtype) == "u":
        return rest
    result = where(_rounded_up(rest, y), rest + y, rest)
    if kind(x.dtype) == "i":
        return result
    # A zero takes the sign of y. Written so, it keeps its slope of 1.
    return where(rest == 0, where(y < 0, -(0 - rest), 0 - -rest), result)


@pointwise(np.floor_divide, flat, flat)
def floor_divide(x: Any, y: Any) -> Any:
    rest = fmod(x, y)
    if kind(x.dtype) == "f":
        quotient = (x - rest) / y
        quotient = where(_rounded_up(rest, y), quotient - 1, quotient)
        whole = floor(quotient)  # The division may have rounded to just below a whole number.
        whole = where(quotient - whole > 0.5, whole + 1, whole)
        plain = floor(x / y)
        return where(y == 0, plain, where(quotient == 0, plain * 0, whole))
    quotient = run(p.DIVIDE, x, _safe_divisor(y))
    if kind(x.dtype) == "i":
        quotient = where(y == -1, -x, quotient - _rounded_up(rest, y))
    return where(y == 0, 0, quotient)


def _divmod_backward(ctx: Any, quotient: Any, rest: Any) -> tuple[Any, Any]:
    return rest, -rest * ctx.outputs[0] if ctx.needs_grad.y else None


@pointwise(np.divmod, backward=_divmod_backward, saves=[0], widen=False)
def divmod(x: Any, y: Any) -> Any:
    return x // y, x % y


@pointwise(np.gcd)
def gcd(x: Any, y: Any) -> Any:
    # Euclid's algorithm is slowest on Fibonacci numbers, which gain 0.69 bits a step.
    for _ in range(math.ceil(8 * x.dtype.itemsize / 0.69) + 1):
        x, y = where(y == 0, x, y), fmod(x, y)
    return abs(x)


@pointwise(np.lcm)
def lcm(x: Any, y: Any) -> Any:
    return abs(x // gcd(x, y)) * abs(y)
