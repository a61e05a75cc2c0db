"""Medians, quantiles and percentiles, with and without NaN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, call, define_builtin
from opreg._errors import ShapeError
from opreg._ops.reductions import merge_last, reduced_shape
from opreg._symbolic import Sym
from opreg.numpy import _arithmetic, _reductions
from opreg.numpy._arithmetic import ceil, maximum, minimum
from opreg.numpy._conversion import operand_of, tensor_of
from opreg.numpy._creation import full_like, zeros_like
from opreg.numpy._dtypes import cast, kind
from opreg.numpy._elementwise import where
from opreg.numpy._floats import isnan
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import broadcast_to, copy, moveaxis, reshape
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._reducing import (
    INDEX,
    Axes,
    axes_of,
    finish,
    has_nans,
    insist,
    keep_axes,
    probe,
    reduced,
)
from opreg.numpy._selection import take_along_axis
from opreg.numpy._sorting import sort
from opreg.numpy._statistics import mean

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

# How each method moves the fractional position at which the sorted data is read.
_METHODS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda place: place,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda place: (_arithmetic.floor(place) + ceil(place)) / 2,
}


def _nan_if_any(rows: Tensor, result: Tensor, keepdims: bool) -> Tensor:
    if not has_nans(rows):
        return result
    return where(_reductions.any(isnan(rows), -1, keepdims=keepdims), np.nan, result)


def _median_composite(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    rows = sort(merge_last(x, axes))
    size = rows.shape[-1]
    middle = mean(rows[..., (size - 1) // 2 : size // 2 + 1], -1)
    return keep_axes(_nan_if_any(rows, middle, False), x, axes, keepdims)


def _median_cpu(x: Any, axes: Sequence[int], keepdims: bool) -> Any:
    # NumPy treats the whole of an empty array differently from a list of all its axes.
    return np.median(x, None if len(axes) == x.ndim else tuple(axes), keepdims=keepdims)


MEDIAN = define_builtin(
    "opreg::median(Tensor x, int[] axes, bool keepdims) -> Tensor",
    cpu=_median_cpu,
    abstract=lambda x, axes, keepdims: reduced(
        "median", x, axes, keepdims, probe(np.median, x.dtype)
    ),
    composite=_median_composite,
)


@implements(np.median)
def median(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    """`overwrite_input` is a permission, of which no use is made."""
    x = tensor_of(a)
    return finish(call(MEDIAN, x, axes_of(axis, x.ndim), bool(keepdims)), out)


def _numbers_first(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Sorted rows, and the last place in each that holds a number. With none, it reads NaN."""
    rows = merge_last(x, axes)
    last = maximum(_reductions.sum(~isnan(rows), -1, keepdims=True) - 1, 0)
    guard = full_like(rows, np.nan, shape=(*rows.shape[:-1], 1))
    return sort(concat([rows, guard], -1)), last


@implements(np.nanmedian)
def nanmedian(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    x = tensor_of(a)
    if kind(x.dtype) in "biu":
        return median(x, axis, out, keepdims=keepdims)
    axes = axes_of(axis, x.ndim)
    rows, last = _numbers_first(x, axes)
    pairs = take_along_axis(rows, concat([last // 2, (last + 1) // 2], -1), -1)
    middle = where(last[..., 0] % 2 == 0, pairs[..., 0], mean(pairs, -1))
    return finish(keep_axes(middle, x, axes, keepdims), out)


def _read_at(rows: Tensor, places: Tensor, last: Tensor, dtype: Any, blend: bool) -> Tensor:
    """Sorted rows at fractional places, interpolated from the nearer end for accuracy."""
    floor = _arithmetic.floor(places)
    below = broadcast_to(cast(floor, INDEX), (*rows.shape[:-1], places.shape[-1]))
    low = take_along_axis(rows, below, -1)
    if not blend:
        return low
    high = take_along_axis(rows, minimum(below + 1, last), -1)
    share, span = cast(places - floor, dtype), cast(high - low, dtype)
    return where(share < 0.5, low + span * share, high - span * (1 - share))


def _quantile(
    function: Any, whole: int, x: Tensor, q: Any, axis: Axes, method: str, keepdims: bool
) -> Tensor:
    if method not in _METHODS:
        raise unsupported(f"method={method!r} of numpy.{function.__name__}")
    shares = operand_of(q, (x,))
    if type(q) in (int, float) or isinstance(q, Sym):
        dtype = probe(function, x.dtype, q=1.0 if shares.dtype.kind == "f" else 1, method=method)
    else:
        dtype = probe(function, x.dtype, shares.dtype, method=method)

    def outside() -> Exception:
        return ShapeError(f"q of {function.__name__} must lie between 0 and {whole}.")

    if isinstance(q, Tensor | Sym):
        insist((shares >= 0) & (shares <= whole), outside)
    elif not all(0 <= each <= whole for each in np.ravel(q)):
        raise outside()
    axes = axes_of(axis, x.ndim)
    skips = function.__name__.startswith("nan") and kind(x.dtype) == "f"
    if skips:
        rows, last = _numbers_first(x, axes)
    else:
        rows = sort(merge_last(x, axes))
        last = full_like(x, rows.shape[-1] - 1, INDEX, shape=())
    # Adding zero brings a plain number to x's device.
    fractions = (shares + zeros_like(x, bool, shape=())) / whole
    places = _METHODS[method](reshape(fractions, (shares.size,)) * last)
    values = _read_at(rows, places, last, dtype, method in ("linear", "midpoint"))
    values = cast(values if skips else _nan_if_any(rows, values, True), dtype)
    shape = (*shares.shape, *reduced_shape(x.shape, axes, keepdims))
    return reshape(copy(moveaxis(values, -1, 0), "C"), shape)


def _quantile_function(original: Any, whole: int) -> Callable[..., Tensor]:
    @implements(original)
    def function(
        a: Any,
        q: Any,
        axis: Axes = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        return finish(_quantile(original, whole, tensor_of(a), q, axis, method, keepdims), out)

    function.__name__ = function.__qualname__ = original.__name__
    return function


quantile = _quantile_function(np.quantile, 1)
percentile = _quantile_function(np.percentile, 100)
nanquantile = _quantile_function(np.nanquantile, 1)
nanpercentile = _quantile_function(np.nanpercentile, 100)
