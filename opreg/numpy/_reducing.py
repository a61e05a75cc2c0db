"""What the reductions, sorts, products and solvers share: axes, dtypes, `out=` and errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from opreg._core import Op, Tensor, abstract_tensor, as_scalar, define_builtin, wrap
from opreg._core.accumulation import is_narrow
from opreg._core.quiet import quiet
from opreg._errors import CallError, ShapeError
from opreg._ops.basics import item, scalar
from opreg._ops.protocol import np_protocol
from opreg._ops.reductions import check_axes, reduced_shape
from opreg._ops.shapes import normalize_axis
from opreg._symbolic import Size, Sym, expect
from opreg.numpy import _elementwise
from opreg.numpy._conversion import operand_of
from opreg.numpy._creation import full_like, zeros_like
from opreg.numpy._direct import is_open, plain
from opreg.numpy._dtypes import as_dtype, cast, kind, number
from opreg.numpy._manipulation import broadcast_to, reshape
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
        x = reshape(x, (x.size,))
    return x, normalize_axis(0 if axis is None else axis, x.ndim)


def keep_axes(result: Tensor, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return reshape(result, reduced_shape(x.shape, axes, True)) if keepdims else result


def reduced(name: str, x: Tensor, axes: Sequence[int], keepdims: bool, dtype: DType) -> Tensor:
    """The abstract result of a reduction."""
    check_axes(name, x, axes)
    return abstract_tensor(reduced_shape(x.shape, axes, keepdims), dtype, x.device)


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
    expect(item(np_protocol.all(condition)), error)


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


@lru_cache(maxsize=4096, typed=True)
def probe(function: Callable[..., Any], *dtypes: DType, ndim: int = 1, **options: Any) -> DType:
    """The dtype that NumPy's `function` gives, found by trying it on arrays of one element."""
    with quiet():
        try:
            result = function(*(np.ones((1,) * ndim, dtype) for dtype in dtypes), **options)
        except TypeError as error:
            given = ", ".join(map(str, dtypes))
            raise CallError(f"NumPy has no such computation on {given}: {error}") from None
    dtype: DType = result.dtype
    return dtype


def constant_like(value: Any, x: Tensor, dtype: DType | None = None) -> Tensor:
    """A number, size or array as an operand beside x, by default in x's dtype."""
    dtype = x.dtype if dtype is None else dtype
    if isinstance(value, Sym):
        return scalar(value, dtype, x.device)
    if type(value) in (bool, int, float):
        return number(value, dtype)
    return cast(operand_of(value, (x,)), dtype)


def filled_like(x: Tensor, value: Any, shape: Sequence[Size], dtype: DType | None = None) -> Tensor:
    """A new array on x's device, by default in x's dtype, to which `value` broadcasts."""
    if not isinstance(value, Tensor):
        return full_like(x, value, dtype, shape=shape)
    zeros = zeros_like(x, dtype, shape=shape)
    return _elementwise.where(True, cast(value, zeros.dtype), zeros)


def define_accumulating(schema: str, composite: Callable[..., Tensor], **impls: Any) -> Op:
    """An op whose kernel and Composite accumulate narrow floats in float32, unlike NumPy."""
    return define_builtin(schema, composite=composite, float32_form=composite, **impls)


def short_way(op: Op) -> Callable[..., Tensor | None]:
    """What `_direct` is for ufuncs: `attempt(function, x, *rest)` gives None if it cannot serve."""
    kernel, accumulates = op.kernel("CPU"), op._float32_form is not None

    def attempt(function: Callable[..., Any], x: Any, *rest: Any) -> Tensor | None:
        if type(x) is Tensor and is_open(op, kernel) and (data := plain(x)) is not None:
            if accumulates and data.itemsize < 4 and is_narrow(data.dtype):
                return None
            try:
                result = function(data, *rest)
            except (TypeError, ValueError):
                return None  # The long way words the error.
            return wrap(result) if type(result) is np.ndarray else as_scalar(wrap(result[...]))
        return None

    return attempt


def has_nans(x: Tensor) -> bool:
    """Whether NumPy's nan-functions look for NaN in x. They do not in bfloat16 and float8."""
    return issubclass(x.dtype.type, np.inexact)


def mask_for(where: Any, x: Tensor) -> Tensor:
    """A `where=` argument in x's shape."""
    mask = operand_of(where, (x,))
    if mask.dtype != BOOL and hasattr(where, "dtype"):
        raise CallError(f"where= must be a mask of dtype bool, not {mask.dtype}.")
    if mask.ndim == 0:
        return filled_like(x, mask, x.shape, BOOL)
    return broadcast_to(cast(mask, BOOL), x.shape)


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
