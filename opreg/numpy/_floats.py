"""The ufuncs that look at how a float is stored. See `pointwise` for how each reads."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core.facts import UNARY_LINEAR
from opreg._ops.basics import bitcast, convert
from opreg._ops.pointwise import flat, kind
from opreg.numpy._arithmetic import floor, sign
from opreg.numpy._dtypes import finfo
from opreg.numpy._elementwise import clip, where
from opreg.numpy._pointwise import pointwise
from opreg.numpy._releases import half_keeps_its_zero
from opreg.numpy._transcendental import exp2, log2

__all__ = [
    "copysign",
    "frexp",
    "isfinite",
    "isinf",
    "isnan",
    "ldexp",
    "nextafter",
    "signbit",
    "spacing",
]


@pointwise(np.isnan, widen=False)
def isnan(x: Any) -> Any:
    return x != x


@pointwise(np.isinf)
def isinf(x: Any) -> Any:
    return abs(x) == math.inf if kind(x.dtype) == "f" else x != x


@pointwise(np.isfinite)
def isfinite(x: Any) -> Any:
    return abs(x) < math.inf if kind(x.dtype) == "f" else x == x


def _bits(x: Any) -> Any:
    return bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


@pointwise(np.signbit)
def signbit(x: Any) -> Any:
    # No integer is as wide as a long double, and the conversion keeps every sign.
    return _bits(convert(x, np.dtype(np.float64)) if x.dtype.itemsize > 8 else x) < 0


@pointwise(np.copysign, lambda g, x, out: g * sign(x) * sign(out), flat)
def copysign(x: Any, y: Any) -> Any:
    size = abs(x)
    return where(signbit(y), -size, size)


@pointwise(np.nextafter, lambda g: g, flat, widen=False)
def nextafter(x: Any, y: Any) -> Any:
    if x.dtype.itemsize > 8:
        return NotImplemented
    # Floats of one sign are ordered as their bits are.
    bits, least = _bits(x), finfo(x.dtype).smallest_subnormal
    moved = bitcast(where((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    moved = where(x == 0, where(y < 0, -least, least), moved)
    if not np.signbit(np.array(-0.0, x.dtype)):  # The bits of -0.0 mean NaN in this dtype.
        moved = where((x == -least) & (x < y), 0, moved)
    arrived = x if x.dtype == np.float16 and half_keeps_its_zero() else y
    result = where(x == y, arrived, where(isnan(x) | isnan(y), math.nan, moved))
    finite = where(isfinite(x), x, 0)
    # Bits have no slope, so a zero brings in that of x.
    return result.detach() - (finite.detach() - finite)


@pointwise(np.spacing, flat, widen=False)
def spacing(x: Any) -> Any:
    # NumPy steps away from zero, except in float16, where it steps up.
    if x.dtype == np.float16:
        return where(isinf(x), math.nan, nextafter(x, math.inf) - x)
    below = x < 0 if issubclass(x.dtype.type, np.floating) else signbit(x)
    far = np.array(math.inf).astype(x.dtype)
    far = finfo(x.dtype).max if np.isnan(far) else far  # Some dtypes have no infinity.
    return where(abs(x) == far, math.nan, nextafter(x, where(below, -far, far)) - x)


@pointwise(
    np.ldexp,
    lambda g, exponent: ldexp(g, exponent),
    None,
    names=("x", "exponent"),
    linear=UNARY_LINEAR,
)
def ldexp(x: Any, exponent: Any) -> Any:
    info = np.finfo(x.dtype)
    # 2 ** exponent may not fit where the result does, so up to two steps go first. Those down stop
    # short of the subnormals, so that only the last product rounds.
    up, down = info.maxexp - 1, info.minexp + info.nmant + 1
    rest = convert(exponent, x.dtype)
    for _ in range(2):
        step = where(rest > up, up, where(rest < info.minexp, down, x.dtype.type(0)))
        x, rest = x * exp2(step), rest - step
    return x * exp2(clip(rest, info.minexp, up))


def _frexp_backward(ctx: Any, fraction: Any, exponent: None) -> Any:
    return ldexp(fraction, -ctx.outputs[1])


@pointwise(np.frexp, backward=_frexp_backward, saves=[1])
def frexp(x: Any) -> Any:
    ordinary = isfinite(x) & (x != 0)
    guess = convert(floor(log2(where(ordinary, abs(x), 0.5))), np.dtype(np.intc)) + 1
    size = abs(ldexp(x, -guess))  # The logarithm may have rounded across a whole number.
    exponent = where(ordinary, guess + (size >= 1) - (size < 0.5), 0)
    return ldexp(x, -exponent), exponent
