"""What the reductions, sorts, products and solvers share: axes, dtypes, `out=` and errors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor, as_scalar, blank
from opreg._errors import CallError, ShapeError
from opreg._prims.basics import item
from opreg._prims.reductions import check_axes, reduced_shape
from opreg._prims.shapes import normalize_axis
from opreg._symbolic import Size, expect
from opreg.numpy._dtypes import as_dtype, cast, kind
from opreg.numpy._outputs import check_out, write_out
from opreg.numpy._protocols import unsupported

Axes: TypeAlias = int | Sequence[int] | None
DType: TypeAlias = np.dtype[Any]

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)


def axes_of(axis: Axes, ndim: int) -> list[int]:
    """An `axis=` argument as rising axes."""
    if axis is None:
        return list(range(ndim))
    if not isinstance(axis, tuple | list):
        return [normalize_axis(axis, ndim)]
    axes = sorted({normalize_axis(each, ndim) for each in axis})
    if len(axes) != len(axis):
        raise ShapeError(f"An axis is repeated in axis={axis}.")
    return axes


def one_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """For the functions that take `axis=None`, or a 0-d array, to mean the flattened array."""
    if axis is None or x.ndim == 0:
        x = xp.reshape(x, (x.size,))
    return x, normalize_axis(0 if axis is None else axis, x.ndim)


def keep_axes(result: Tensor, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return xp.reshape(result, reduced_shape(x.shape, axes, True)) if keepdims else result


def reduced(name: str, x: Tensor, axes: Sequence[int], keepdims: bool, dtype: DType) -> Tensor:
    """The abstract result of a reduction."""
    check_axes(name, x, axes)
    return blank(reduced_shape(x.shape, axes, keepdims), dtype, x.device)


def expect_elements(name: str, x: Tensor, axes: Sequence[int]) -> None:
    check_axes(name, x, axes)
    for axis in axes:
        expect(
            x.shape[axis] != 0,
            lambda: ShapeError(
                f"{name} has no value for a zero-size axis: got shape {x.shape} and axes "
                f"{list(axes)}."
            ),
        )


def insist(condition: Tensor, error: Callable[[], Exception]) -> None:
    """Make sure of a fact about data: now if there is data, else on each run of the graph."""
    expect(item(xp.all(condition)), error)


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


@lru_cache(maxsize=4096, typed=True)
def probe(function: Callable[..., Any], *dtypes: DType, ndim: int = 1, **options: Any) -> DType:
    """The dtype that NumPy's `function` gives, found by trying it on arrays of one element."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            result = function(*(np.ones((1,) * ndim, dtype) for dtype in dtypes), **options)
        except TypeError as error:
            given = ", ".join(map(str, dtypes))
            raise CallError(f"NumPy has no such computation on {given}: {error}") from None
    dtype: DType = result.dtype
    return dtype


def constant_like(value: Any, x: Tensor, dtype: DType | None = None) -> Tensor:
    """A number, size or Tensor on x's device, and by default in x's dtype."""
    return xp.asarray(value, dtype=x.dtype if dtype is None else dtype, device=x.device)


def has_nans(x: Tensor) -> bool:
    """Whether NumPy's nan-functions look for NaN in x. They do not in bfloat16 and float8."""
    return issubclass(x.dtype.type, np.inexact)


def mask_for(where: Any, x: Tensor) -> Tensor:
    """A `where=` argument in x's shape."""
    if not hasattr(where, "dtype"):
        where = constant_like(where, x, BOOL)
    if where.dtype != BOOL:
        raise CallError(f"where= must be a mask of dtype bool, not {where.dtype}.")
    return xp.broadcast_to(constant_like(where, x, BOOL), x.shape)


def divided(total: Tensor, count: Tensor | Size | float) -> Tensor:
    """total / count in total's dtype, which need not be able to hold the count."""
    exact = np.float64 if kind(total.dtype) in "biu" else np.float32
    wide = np.promote_types(total.dtype, exact)
    return cast(cast(total, wide) / constant_like(count, total, wide), total.dtype)


def finish(result: Tensor, out: Any = None) -> Tensor:
    """A fresh result as NumPy gives it: a scalar if it is 0-d, or in `out`."""
    if out is None:
        return as_scalar(result)
    check_out(out)
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        # NumPy would round partial results, at places that depend on its buffer size.
        raise unsupported(f"An out= of dtype {out.dtype} for a result of dtype {result.dtype}")
    written: Tensor = write_out(result, out)
    return written
