"""The ufuncs on complex numbers, which have no decomposition."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg.jax._lax.numerics import DType, Function, divide, fence, where


def less(x: Any, y: Any) -> Any:
    """NumPy orders by real parts, then by imaginary ones."""
    are_numbers = (x.imag == x.imag) & (y.imag == y.imag)
    return ((x.real < y.real) & are_numbers) | ((x.real == y.real) & (x.imag < y.imag))


def _at_most(x: Any, y: Any) -> Any:
    return less(x, y) | (x == y)


def _maximum(x: Any, y: Any) -> Any:
    return where(jnp.isnan(x) | _at_most(y, x), x, y)


def _minimum(x: Any, y: Any) -> Any:
    return where(jnp.isnan(x) | _at_most(x, y), x, y)


def _clip(x: Any, low: Any, high: Any) -> Any:
    def is_below(x: Any, y: Any) -> Any:
        return where(x.real == y.real, x.imag < y.imag, x.real < y.real)

    x = where(jnp.isnan(x) | is_below(low, x), x, low)
    return where(jnp.isnan(x) | is_below(x, high), x, high)


def _multiply(x: Any, y: Any) -> Any:
    return lax.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _scaled(x: Any, factor: Any) -> Any:
    return lax.complex(x.real * factor, x.imag * factor)


def _divide(x: Any, y: Any) -> Any:
    """Smith's method, with NumPy's infinities and NaNs."""
    is_wide = abs(y.real) >= abs(y.imag)
    large, small = where(is_wide, y.real, y.imag), where(is_wide, y.imag, y.real)
    ratio = where(y == 0, 0, divide(small, large))
    length = where(y == 0, 0, large + small * ratio)
    real = where(is_wide, x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = where(is_wide, x.imag - x.real * ratio, x.imag * ratio - x.real)
    real, imag = where(y == 0, x.real, real), where(y == 0, x.imag, imag)
    return lax.complex(divide(real, length), divide(imag, length))


def _absolute(x: Any) -> Any:
    return where(jnp.isinf(x), math.inf, lax.abs(x))


def _sign(x: Any) -> Any:
    size, ends = _absolute(x), (jnp.isinf(x.real), jnp.isinf(x.imag))
    unit = lax.complex(divide(x.real, size), divide(x.imag, size))
    parts = zip(ends, (x.real, x.imag), strict=True)
    axis = lax.complex(*[where(is_end, jnp.sign(part), 0) for is_end, part in parts])
    endless = where(ends[0] & ends[1], complex(math.nan, math.nan), axis)
    return where(x == 0, 0, where(ends[0] | ends[1], endless, unit))


def _power(x: Any, y: Any) -> Any:
    """NumPy takes a whole exponent below 100 by squaring."""
    is_whole = (y.imag == 0) & (abs(y.real) < 100) & (y.real == lax.floor(y.real))
    count = where(is_whole, abs(y.real), 0).astype(np.int32)
    product, square = jnp.ones_like(x), x
    for bit in range(7):
        # A product with 1 would turn an infinity into a NaN.
        is_first = (count & (2**bit - 1) == 0) & (y.real > 0) & (y.real < 4)
        more = where(is_first, square, _multiply(product, square))
        product, square = where(count & 2**bit != 0, more, product), _multiply(square, square)
    product = where(y.real < 0, _divide(jnp.ones_like(x), product), product)
    result = where(is_whole, product, _exp(fence(_c_product(y, _log(x)))))
    of_zero = where(y.real > 0, jnp.zeros_like(x), complex(math.nan, math.nan))
    return where(y == 0, 1, where(x == 0, of_zero, result))


def _c_product(x: Any, y: Any) -> Any:
    """C's product, in which an infinite factor gives an infinity rather than two NaNs."""

    def direction(z: Any) -> Any:
        parts = [
            where(jnp.isinf(z) | (p != p), jnp.copysign(jnp.isinf(p).astype(p.dtype), p), p)
            for p in (z.real, z.imag)
        ]
        return lax.complex(*parts)

    plain = _multiply(x, y)
    is_lost = jnp.isnan(plain.real) & jnp.isnan(plain.imag) & (jnp.isinf(x) | jnp.isinf(y))
    return where(is_lost, _scaled(_multiply(direction(x), direction(y)), math.inf), plain)


# One part of each class that decides a result at infinity: each sign, in each quarter of a turn.
_SAMPLES = (0.5, 2.0, 3.5, 5.0, math.inf, 0.0)


@cache
def _edge_results(ufunc: np.ufunc, dtype: DType) -> Any:
    parts = np.array([*_SAMPLES, *[-x for x in _SAMPLES], math.nan])
    grid = np.empty((parts.size, parts.size), dtype)
    grid.real, grid.imag = parts[:, None], parts
    with np.errstate(all="ignore"):
        return ufunc(grid)


def _class_of(part: Any) -> Any:
    size = abs(part)
    above, right = lax.sin(size) > 0, lax.cos(size) > 0
    quarter = where(above, 1 - right.astype(np.int32), 2 + right.astype(np.int32))
    found = where(size == math.inf, 4, where(size == 0, 5, quarter))
    found = where(jnp.signbit(part), found + len(_SAMPLES), found)
    return where(part != part, 2 * len(_SAMPLES), found)


def _with_edges(ufunc: np.ufunc, fn: Function) -> Function:
    """XLA departs from C where a part is not finite. There the result is one of a few constants."""

    def function(x: Any) -> Any:
        table = jnp.asarray(_edge_results(ufunc, x.dtype))
        edge = table.at[_class_of(x.real), _class_of(x.imag)].get(mode="clip")
        return where(jnp.isfinite(x), fn(x), edge)

    return function


def _mirrored(fn: Function) -> Function:
    """For a function with `f(conj(x)) == conj(f(x))`. The sign of a zero picks a cut's side."""

    def function(x: Any) -> Any:
        is_below = jnp.signbit(x.imag)
        result = fn(where(is_below, lax.conj(x), x))
        return where(is_below, lax.conj(result), result)

    return function


def _turned(fn: Function) -> Function:
    """`-i * f(i * x)`, which makes a circular function of a hyperbolic one."""

    def function(x: Any) -> Any:
        result = fn(lax.complex(-x.imag, x.real))
        return lax.complex(result.imag, -result.real)

    return function


def _odd(fn: Function) -> Function:
    def function(x: Any) -> Any:
        is_left = jnp.signbit(x.real)
        result = _mirrored(fn)(where(is_left, -x, x))
        return where(is_left, -result, result)

    return function


def _log1p(x: Any) -> Any:
    shifted = lax.complex(x.real + 1, x.imag)  # NumPy's is no more exact than this.
    return lax.complex(lax.log(_absolute(shifted)), lax.atan2(x.imag, shifted.real))


_exp = _with_edges(np.exp, lax.exp)
_log = _with_edges(np.log, _mirrored(lax.log))
_ANALYTIC: dict[np.ufunc, Function] = {
    np.sqrt: _mirrored(lax.sqrt),
    np.expm1: lax.expm1,
    np.sin: lax.sin,
    np.cos: lax.cos,
    np.tan: _turned(lax.tanh),
    np.sinh: _turned(lax.sin),
    np.cosh: lambda x: lax.cos(lax.complex(-x.imag, x.real)),
    np.tanh: lax.tanh,
    np.arcsin: _odd(lax.asin),
    np.arccos: _mirrored(lax.acos),
    np.arctan: _turned(_odd(lax.atanh)),
    np.arcsinh: _turned(_odd(lax.asin)),
    np.arccosh: _mirrored(lax.acosh),
    np.arctanh: _odd(lax.atanh),
}
FUNCTIONS: dict[str, Function] = {
    **{ufunc.__name__: _with_edges(ufunc, fn) for ufunc, fn in _ANALYTIC.items()},
    "exp": _exp,
    "exp2": lambda x: _exp(_scaled(x, math.log(2))),
    "log": _log,
    "log2": lambda x: _scaled(_log(x), 1 / math.log(2)),
    "log10": lambda x: _scaled(_log(x), 1 / math.log(10)),
    "log1p": _log1p,
    "multiply": _multiply,
    "square": lambda x: _multiply(x, x),
    "divide": _divide,
    "reciprocal": lambda x: where(x == 0, math.nan, _divide(jnp.ones_like(x), x)),
    "power": _power,
    "float_power": _power,
    "conjugate": lax.conj,
    "absolute": _absolute,
    "sign": _sign,
    "rint": lambda x: lax.complex(jnp.rint(x.real), jnp.rint(x.imag)),
    "less": less,
    "less_equal": _at_most,
    "greater": lambda x, y: less(y, x),
    "greater_equal": lambda x, y: _at_most(y, x),
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": lambda x, y: where(jnp.isnan(y) | _at_most(y, x), x, y),
    "fmin": lambda x, y: where(jnp.isnan(y) | _at_most(x, y), x, y),
    "clip": _clip,
}
