"""The reductions that leave NaN out. Those that sort are in `_quantiles`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._core.accumulation import in_float32, widened
from opreg._errors import CallError, ShapeError
from opreg.numpy import _elementwise, _reductions, _statistics
from opreg.numpy._conversion import tensor_of
from opreg.numpy._cumulative import cumprod, cumsum
from opreg.numpy._dtypes import cast
from opreg.numpy._floats import isnan
from opreg.numpy._protocols import implements
from opreg.numpy._reducing import (
    INDEX,
    Axes,
    DType,
    divided,
    finish,
    has_nans,
    insist,
    mask_for,
    optional_dtype,
)
from opreg.numpy._reductions import argmax, argmin, prod, reduce
from opreg.numpy._statistics import degrees_lost, level_root, squared_length, std, var

__all__ = ["nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin"]
__all__ += ["nanprod", "nanstd", "nansum", "nanvar"]


def _filled(a: Any, value: float) -> Tensor:
    x = tensor_of(a)
    return _elementwise.where(isnan(x), value, x) if has_nans(x) else x


@implements(np.nansum)
def nansum(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return _reductions.sum(_filled(a, 0), axis, dtype, out, keepdims, initial, where)


@implements(np.nanprod)
def nanprod(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return prod(_filled(a, 1), axis, dtype, out, keepdims, initial, where)


@implements(np.nancumsum)
def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    return cumsum(_filled(a, 0), axis, dtype, out)


@implements(np.nancumprod)
def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    return cumprod(_filled(a, 1), axis, dtype, out)


@implements(np.nanmax)
def nanmax(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.fmax, a, axis, None, out, keepdims, initial, where)


@implements(np.nanmin)
def nanmin(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.fmin, a, axis, None, out, keepdims, initial, where)


def _searchable(a: Any, axis: int | None, worst: float) -> Tensor:
    x = tensor_of(a)
    if has_nans(x):
        hopeless = _reductions.all(isnan(x), axis)
        insist(~hopeless, lambda: ShapeError("A slice holds nothing but NaN, so has no extreme."))
    return _filled(x, worst)


@implements(np.nanargmax)
def nanargmax(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    return argmax(_searchable(a, axis, -np.inf), axis, out, keepdims=keepdims)


@implements(np.nanargmin)
def nanargmin(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    return argmin(_searchable(a, axis, np.inf), axis, out, keepdims=keepdims)


def _counted(x: Tensor, where: Any, dtype: DType | None) -> Tensor:
    """The mask of the elements that count."""
    if dtype is not None and not issubclass(dtype.type, np.inexact):
        raise CallError(f"The result for {x.dtype} may be NaN, which dtype={dtype} cannot hold.")
    numbers: Tensor = ~isnan(x)
    return numbers if where is True else numbers & mask_for(where, x)


def _mean_of(x: Tensor, counted: Tensor, axis: Axes, dtype: Any, keepdims: bool) -> Tensor:
    total = _reductions.sum(x, axis, dtype, keepdims=keepdims, where=counted)
    return divided(total, _reductions.sum(counted, axis, INDEX, keepdims=keepdims))


@implements(np.nanmean)
def nanmean(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    x = tensor_of(a)
    if not has_nans(x):
        return _statistics.mean(x, axis, dtype, out, keepdims, where=where)
    counted = _counted(x, where, dtype := optional_dtype(dtype))
    wanted = x.dtype if dtype is None else dtype
    return finish(in_float32(wanted, _mean_of, x, counted, axis, dtype, keepdims), out)


def _var_of(
    x: Tensor, counted: Tensor, axis: Axes, dtype: Any, keepdims: bool, ddof: Any, mean: Any
) -> Tensor:
    x = widened(x)
    if mean is None:
        mean = _mean_of(x, counted, axis, dtype, True)
    deviations = _elementwise.where(counted, cast(x - mean, x.dtype), 0)
    total = _reductions.sum(squared_length(deviations), axis, dtype, keepdims=keepdims)
    freedom = _reductions.sum(counted, axis, INDEX, keepdims=keepdims) - ddof
    defined = freedom > 0
    return _elementwise.where(
        defined, divided(total, _elementwise.where(defined, freedom, 1)), np.nan
    )


def _std_of(*arguments: Any) -> Tensor:
    return level_root(_var_of(*arguments))


def _spread(
    fn: Callable[..., Tensor], x: Tensor, where: Any, axis: Axes, dtype: Any, *rest: Any
) -> Tensor:
    counted = _counted(x, where, dtype := optional_dtype(dtype))
    wanted = x.dtype if dtype is None else dtype
    result: Tensor = in_float32(wanted, fn, x, counted, axis, dtype, *rest)
    return result


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Tensor:
    x, ddof = tensor_of(a), degrees_lost(ddof, correction)
    if not has_nans(x):
        return var(x, axis, dtype, out, ddof, keepdims, where=where, mean=mean)
    return finish(_spread(_var_of, x, where, axis, dtype, keepdims, ddof, mean), out)


@implements(np.nanstd)
def nanstd(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Tensor:
    x, ddof = tensor_of(a), degrees_lost(ddof, correction)
    if not has_nans(x):
        return std(x, axis, dtype, out, ddof, keepdims, where=where, mean=mean)
    return finish(_spread(_std_of, x, where, axis, dtype, keepdims, ddof, mean), out)
