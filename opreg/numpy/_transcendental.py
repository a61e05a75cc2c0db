"""Roots, exponentials, logarithms and trigonometry. See `pointwise` for how each reads.

The side of a `where` that is not taken is fed harmless values, since an infinite slope there
would turn the gradient of a decomposed graph into NaN. And a smooth function picks by `where`, not
by `maximum` or `abs`, whose kinks would show in its second derivative.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar, call
from opreg._core.facts import UNARY_LINEAR
from opreg._ops import pointwise as p
from opreg._ops.basics import as_tensor, convert
from opreg.numpy._arithmetic import fmax, fmin, rint
from opreg.numpy._elementwise import where
from opreg.numpy._pointwise import pointwise, primitive

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cbrt",
    "cos",
    "cosh",
    "deg2rad",
    "degrees",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "rad2deg",
    "radians",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]

_LN2 = math.log(2)
_DEGREE = math.pi / 180

sqrt = primitive(np.sqrt, p.SQRT)
exp = primitive(np.exp, p.EXP)
log = primitive(np.log, p.LOG)
sin = primitive(np.sin, p.SIN)
cos = primitive(np.cos, p.COS)
arctan = primitive(np.arctan, p.ARCTAN)
tanh = primitive(np.tanh, p.TANH)


def erf(x: Any) -> Tensor:
    """The error function. NumPy has none, so it is not in the namespace."""
    x = as_tensor(x)
    if p.kind(x.dtype) in "biu":
        x = convert(x, np.dtype(np.float64))
    return as_scalar(call(p.ERF.op, x))


def _unit(x: Any) -> Any:
    """1 with the sign of x, a zero's too. `x * _unit(x)` is an `abs` that has a slope at 0."""
    return where((x < 0) | (1 / x < 0), x.dtype.type(-1), x.dtype.type(1))


@pointwise(np.cbrt, lambda g, out: g / (3 * out * out))
def cbrt(x: Any) -> Any:
    size = abs(x)
    root = size ** (1 / 3)
    root = root + (size / (root * root) - root) / 3  # Newton's step, as 1/3 was rounded.
    return where((x == 0) | (size == math.inf), x, root * _unit(x))


def _over(x: Any, length: Any) -> Any:
    return x / where(length == 0, 1, length)


@pointwise(np.hypot, lambda g, x, out: g * _over(x, out), lambda g, y, out: g * _over(y, out))
def hypot(x: Any, y: Any) -> Any:
    width, height = abs(x), abs(y)
    wide = width > height
    large = where(wide, width, height)
    ratio = _over(where(wide, y, x), large)
    endless = (width == math.inf) | (height == math.inf)
    return where(endless, math.inf, large * sqrt(1 + ratio * ratio))


@pointwise(np.exp2, lambda g, out: g * out * _LN2)
def exp2(x: Any) -> Any:
    return 2**x


@pointwise(np.expm1, lambda g, x: g * exp(x))
def expm1(x: Any) -> Any:
    size = abs(x)
    small = where(size < 1, x, 0)
    half = tanh(small * 0.5)
    series = small * (1 + small * (0.5 + small / 6))  # Halving would lose a subnormal's last bit.
    near = where(size < np.finfo(x.dtype).eps, series, 2 * half / (1 - half))
    return where(size < 1, near, exp(x) - 1)


@pointwise(np.log1p, lambda g, x: g / (1 + x))
def log1p(x: Any) -> Any:
    rounded = 1 + x
    # The second term puts back what the rounding of 1 + x lost.
    lost = where((rounded > 0) & (rounded < 2), (x - (rounded - 1)) / rounded, 0)
    zero = where(x == 0, x, 0)
    series = zero * (1 - zero * (0.5 - zero / 3))  # It has the sign of a zero, and the slopes.
    return where(x == 0, series, log(rounded) + lost)


def _logarithm(x: Any, base: int, lowest: int, highest: int) -> Any:
    """Exact at the powers of `base`, on which the floor or ceiling of a logarithm turns."""
    scale = 1 / math.log(base)
    whole = fmin(fmax(rint(log(x) * scale), lowest), highest)
    return whole + log(x / base**whole) * scale


@pointwise(np.log2, lambda g, x: g / (x * _LN2))
def log2(x: Any) -> Any:
    info = np.finfo(x.dtype)
    return _logarithm(x, 2, info.minexp, info.maxexp - 1)


@pointwise(np.log10, lambda g, x: g / (x * math.log(10)))
def log10(x: Any) -> Any:
    decades = int(-np.finfo(x.dtype).minexp * math.log10(2))
    return _logarithm(x, 10, -decades, decades + 1)


def _top_and_gap(x: Any, y: Any) -> tuple[Any, Any]:
    """The larger, and -|x - y|, which is 0 for equal infinities."""
    top, other = where(x > y, x, y), where(x > y, y, x)
    return top, where((x == y) & (abs(x) == math.inf), 0, other - top)


@pointwise(
    np.logaddexp,
    lambda g, x, y: g * exp(-logaddexp(0, y - x)),
    lambda g, x, y: g * exp(-logaddexp(0, x - y)),
)
def logaddexp(x: Any, y: Any) -> Any:
    top, gap = _top_and_gap(x, y)
    return top + log1p(exp(gap))


@pointwise(
    np.logaddexp2,
    lambda g, x, y: g * exp2(-logaddexp2(0, y - x)),
    lambda g, x, y: g * exp2(-logaddexp2(0, x - y)),
)
def logaddexp2(x: Any, y: Any) -> Any:
    top, gap = _top_and_gap(x, y)
    return top + log1p(exp2(gap)) / _LN2


@pointwise(np.tan, lambda g, out: g * (1 + out * out))
def tan(x: Any) -> Any:
    return sin(x) / cos(x)


@pointwise(np.arcsin, lambda g, x: g / sqrt((1 - x) * (1 + x)))
def arcsin(x: Any) -> Any:
    return arctan(x / sqrt((1 - x) * (1 + x)))


@pointwise(np.arccos, lambda g, x: -g / sqrt((1 - x) * (1 + x)))
def arccos(x: Any) -> Any:
    return 2 * arctan(sqrt((1 - x) / (1 + x)))


def _over_square(value: Any, x: Any, y: Any) -> Any:
    length = hypot(x, y)
    return _over(_over(value, length), length)


@pointwise(
    np.arctan2,
    lambda g, x, y: g * _over_square(y, x, y),
    lambda g, x, y: -g * _over_square(x, x, y),
)
def arctan2(x: Any, y: Any) -> Any:
    up, right = _unit(x), _unit(y)
    rise, run = x * up, y * right
    steep = rise > run
    small, large = where(steep, run, rise), where(steep, rise, run)
    ratio = where((large == 0) & (small == 0), 0, _over(small, large))
    angle = arctan(where((small == math.inf) & (large == math.inf), 1, ratio))
    angle = where(steep, math.pi / 2 - angle, angle)
    return up * where(right < 0, math.pi - angle, angle)


def _hyperbolic(x: Any, is_odd: bool) -> Any:
    size = abs(x)
    is_far = size > 25  # From there on, exp(-|x|) is lost in rounding.
    near = where(is_far, 0, x)
    even = 0.5 * (exp(near) + exp(-near))
    # exp(|x|) overflows before its half does. Taking 1 from so large a number is exact.
    far = exp(size - 1) * (np.exp(x.dtype.type(1)) / 2)
    if is_odd:
        return where(is_far, far * _unit(x), tanh(near) * even)
    return where(is_far, far, even)


@pointwise(np.cosh, lambda g, x: g * sinh(x))
def cosh(x: Any) -> Any:
    return _hyperbolic(x, is_odd=False)


@pointwise(np.sinh, lambda g, x: g * cosh(x))
def sinh(x: Any) -> Any:
    return _hyperbolic(x, is_odd=True)


def _log_of_double(large: Any, x: Any, otherwise: Any) -> Any:
    return where(large, log(where(large, x, 1)) + _LN2, otherwise)


@pointwise(np.arcsinh, lambda g, x: g / hypot(x, 1))
def arcsinh(x: Any) -> Any:
    unit = _unit(x)
    size = x * unit
    large = size > 1 / np.finfo(x.dtype).eps
    rest = where(large, 0, size)
    near = log1p(rest + rest * rest / (1 + sqrt(1 + rest * rest)))
    return unit * _log_of_double(large, size, near)


@pointwise(np.arccosh, lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)))
def arccosh(x: Any) -> Any:
    large = x > 1 / np.finfo(x.dtype).eps
    rest = where(large, 1, x - 1)
    return _log_of_double(large, x, log1p(rest + sqrt(rest) * sqrt(rest + 2)))


@pointwise(np.arctanh, lambda g, x: g / ((1 - x) * (1 + x)))
def arctanh(x: Any) -> Any:
    return 0.5 * (log1p(x) - log1p(-x))


def _to_radians(x: Any) -> Any:
    return x * _DEGREE


def _to_degrees(x: Any) -> Any:
    return x * (1 / _DEGREE)


deg2rad = pointwise(np.deg2rad, _to_radians, linear=UNARY_LINEAR)(_to_radians)
radians = pointwise(np.radians, _to_radians, linear=UNARY_LINEAR)(_to_radians)
rad2deg = pointwise(np.rad2deg, _to_degrees, linear=UNARY_LINEAR)(_to_degrees)
degrees = pointwise(np.degrees, _to_degrees, linear=UNARY_LINEAR)(_to_degrees)
