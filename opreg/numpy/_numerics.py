"""Sampled functions and signals, as short compositions of other functions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar
from opreg._core.accumulation import in_float32
from opreg._errors import CallError, ShapeError
from opreg._ops.gather import along
from opreg._ops.shapes import as_size, normalize_axis
from opreg._symbolic import expect
from opreg.numpy import _reductions
from opreg.numpy._arithmetic import maximum, minimum
from opreg.numpy._conversion import tensor_of
from opreg.numpy._creation import empty_like
from opreg.numpy._cumulative import cumprod, diff
from opreg.numpy._diagonals import sliding_window_view
from opreg.numpy._dtypes import NUMBERS, cast, check_cast, kind, result_type
from opreg.numpy._elementwise import where
from opreg.numpy._floats import isfinite, isnan
from opreg.numpy._manipulation import atleast_1d
from opreg.numpy._operands import as_arrays, as_axes, beside, count_up
from opreg.numpy._padding import pad
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._releases import interpolates_nothing
from opreg.numpy._selection import take
from opreg.numpy._sorting import searchsorted

__all__ = ["convolve", "correlate", "gradient", "interp", "kron", "trapezoid", "vander"]

_FLOAT64 = np.dtype(np.float64)


def _need(condition: Any, problem: str) -> None:
    expect(condition, lambda: ShapeError(problem))


def _signals(name: str, a: Any, v: Any) -> list[Tensor]:
    signals = [atleast_1d(each) for each in as_arrays([a, v])]
    for each in signals:
        _need(each.ndim == 1 and each.size > 0, f"{name} needs two vectors that are not empty.")
    return [cast(each, result_type(*signals)) for each in signals]


def _slide(signal: Tensor, weights: Tensor, mode: str) -> Tensor:
    """The correlation of a signal with weights that are no longer than it."""
    m = weights.size
    pads = {"full": (m - 1, m - 1), "same": (m // 2, (m - 1) // 2), "valid": None}
    if not isinstance(mode, str) or mode not in pads:
        raise ShapeError(f"mode must be 'full', 'same' or 'valid', not {mode!r}.")
    if pads[mode] is not None:
        if kind(weights.dtype) in "fc":  # Times the padding, it would spoil sums at the ends.
            what = f"A convolution in mode {mode!r} whose shorter signal is not finite"
            expect(_reductions.all(isfinite(weights)).item(), lambda: unsupported(what))
        signal = pad(signal, pads[mode])
    return cast(sliding_window_view(signal, m) @ weights, signal.dtype)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    a, v = _signals("convolve", a, v)
    return _slide(v, a[::-1], mode) if v.size > a.size else _slide(a, v[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    a, v = _signals("correlate", a, v)
    return _slide(v.conj(), a, mode)[::-1].copy() if v.size > a.size else _slide(a, v.conj(), mode)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    """The polyline through the points `(xp, fp)`, at `x`."""
    x, knots, values = as_arrays([x, xp, fp])
    if kind(values.dtype) == "c":
        raise unsupported("numpy.interp of complex values")
    for each in (x, knots, values):
        check_cast(each.dtype, _FLOAT64, "safe")
    fits = knots.ndim == values.ndim == 1 and knots.size == values.size
    _need(fits, "interp needs xp and fp as vectors of one length.")
    is_idle = x.size == 0 if interpolates_nothing() else False
    _need((knots.size > 0) | is_idle, "interp needs at least one point.")
    return _interpolate(*(cast(each, _FLOAT64) for each in (x, knots, values)), left, right)


def _interpolate(x: Any, knots: Any, values: Any, *ends: Any) -> Tensor:
    last = knots.size - 1
    after = searchsorted(knots, x, "right")
    low, high = maximum(after - 1, 0), minimum(after, last)
    x0, x1, y0, y1 = (take(each, i) for each in (knots, values) for i in (low, high))
    between = low != high
    slope = (y1 - y0) / where(between, x1 - x0, 1)
    with np.errstate(invalid="ignore"):
        line = slope * where(between, x - x0, 0) + y0
        # An infinite value spoils the line from one side only, and never its own knot.
        other = where(x == x0, y0, slope * where(between, x - x1, 0) + y1)
    line = where(isnan(line), where(isnan(other) & (y0 == y1), y0, other), line)
    result = where(between, line, y0)
    for end, outside in zip(ends, (x < x0, ~between & (x > x0)), strict=True):
        if end is not None:
            result = where(outside, cast(beside(x, end), _FLOAT64), result)
    return as_scalar(where(isnan(x) & (knots.size > 1), x, result))


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, for even spacings."""
    x = tensor_of(f)
    axes = tuple(range(x.ndim)) if axis is None else as_axes(axis, x.ndim)
    spacings = (varargs or (1.0,)) * (len(axes) if len(varargs) <= 1 else 1)
    if len(spacings) != len(axes):
        raise CallError(f"gradient needs one spacing, or one for each of {len(axes)} axes.")
    if any(type(each) not in NUMBERS and tensor_of(each).ndim for each in spacings):
        raise unsupported("numpy.gradient with coordinates in place of a spacing")
    if edge_order not in (1, 2):
        raise ShapeError(f"edge_order must be 1 or 2, not {edge_order!r}.")
    x = cast(x, _FLOAT64) if x.dtype.kind in "iu" else x
    results = [_slopes(x, *pair, edge_order) for pair in zip(axes, spacings, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _slopes(x: Tensor, axis: int, step: Any, edge_order: int) -> Tensor:
    def at(key: Any) -> Any:
        return x[along(axis, key)]

    _need(x.shape[axis] > edge_order, "gradient needs more elements than edge_order on each axis.")
    result = empty_like(x, dtype=x.dtype if x.dtype.kind in "fc" else _FLOAT64)
    result[along(axis, slice(1, -1))] = (at(slice(2, None)) - at(slice(-2))) / (2.0 * step)
    if edge_order == 1:
        first, last = (at(1) - at(0)) / step, (at(-1) - at(-2)) / step
    else:
        first = -1.5 / step * at(0) + 2.0 / step * at(1) + -0.5 / step * at(2)
        last = 0.5 / step * at(-3) + -2.0 / step * at(-2) + 1.5 / step * at(-1)
    result[along(axis, 0)], result[along(axis, -1)] = first, last
    return result


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    values = tensor_of(y)
    if x is not None:
        x = beside(values, x)
    elif type(dx) not in NUMBERS:
        dx = beside(values, dx)
    dtype = result_type(values, dx if x is None else x)
    return as_scalar(in_float32(dtype, _trapezoid, values, x, dx, axis))


def _trapezoid(values: Tensor, x: Tensor | None, dx: Any, axis: int) -> Tensor:
    at = normalize_axis(axis, values.ndim)
    if x is not None and x.ndim == 1:
        dx = diff(x)[(slice(None), *[None] * (values.ndim - 1 - at))]
    elif x is not None:
        dx = diff(x, axis=axis)
    pairs = values[along(at, slice(1, None))] + values[along(at, slice(-1))]
    return _reductions.sum(dx * pairs / 2.0, axis)


@implements(np.kron)
def kron(a: Any, b: Any) -> Tensor:
    x, y = as_arrays([a, b])
    ndim = max(x.ndim, y.ndim)
    x, y = (each[(None,) * (ndim - each.ndim)] if ndim else each for each in (x, y))
    if not ndim:
        return x * y
    blocks = x[(slice(None), None) * ndim] * y[(None, slice(None)) * ndim]
    return blocks.reshape(tuple(map(operator.mul, x.shape, y.shape)))


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Tensor:
    x = tensor_of(x)
    _need(x.ndim == 1, "vander needs a vector.")
    count = x.size if N is None else as_size(N)
    _need(count >= 0, "vander needs a count of columns that is not negative.")
    x = cast(x, result_type(x.dtype, np.int64))
    powers = cumprod(where(count_up(x, count) == 0, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1].copy()
