"""Norms of vectors and matrices, which `linalg` makes public."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import numpy as np

from opreg._core import Tensor, call
from opreg._core.accumulation import in_float32, widened
from opreg._errors import ShapeError
from opreg._ops.protocol import np_protocol
from opreg._ops.reductions import reduced_shape
from opreg._ops.shapes import normalize_axis
from opreg.numpy import _reductions, _ufuncs
from opreg.numpy._arithmetic import sign
from opreg.numpy._conversion import tensor_of
from opreg.numpy._dtypes import cast
from opreg.numpy._elementwise import where
from opreg.numpy._manipulation import moveaxis, reshape
from opreg.numpy._protocols import implements
from opreg.numpy._reducing import Axes, axes_of, define_accumulating, finish, keep_axes, reduced
from opreg.numpy._statistics import level_root, squared_length


def _inexact(a: Any) -> Tensor:
    x = tensor_of(a)
    return x if issubclass(x.dtype.type, np.inexact) else cast(x, np.dtype(np.float64))


def _cpu(x: Any, axes: Sequence[int], keepdims: bool, ord: float) -> Any:
    if ord == 2 and len(axes) in (x.ndim, 1, 2):
        return np.linalg.norm(x, None, None if len(axes) == x.ndim else tuple(axes), keepdims)
    return np.linalg.vector_norm(x, axis=tuple(axes), keepdims=keepdims, ord=ord)


def _abstract(x: Tensor, axes: Sequence[int], keepdims: bool, ord: float) -> Tensor:
    exact = not issubclass(x.dtype.type, np.inexact)
    return reduced("norm", x, axes, keepdims, np.finfo(float if exact else x.dtype).dtype)


def _composite(x: Tensor, axes: Sequence[int], keepdims: bool, ord: float) -> Tensor:
    x = _inexact(x)
    if ord == 2:
        return level_root(_reductions.sum(squared_length(x), axes, keepdims=keepdims))
    total = _reductions.sum(_level_power(_ufuncs.abs(x), ord), axes, keepdims=keepdims)
    return _level_power(total, 1 / ord)


def _level_power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, with no slope at zero, as in `_backward`."""
    zero = x == 0
    return where(zero, 0 if exponent > 0 else inf, where(zero, 1, x) ** exponent)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    """Zero where the norm or an element is zero, which is a subgradient, in place of NaN."""
    x, ord, grad = widened(ctx.inputs.x), ctx.inputs.ord, widened(grad)
    shape = reduced_shape(x.shape, ctx.inputs.axes, True)
    length, grad = reshape(widened(ctx.outputs[0]), shape), reshape(grad, shape)
    share: Tensor = x / where(length == 0, 1, length)
    if ord == 2:
        return grad * share
    slope: Tensor = sign(share) * abs(where(share == 0, 1, share)) ** (ord - 1)
    return grad * where(length == 0, 0, slope)


def _accumulating(fn: Callable[..., Any]) -> Callable[..., Any]:
    # NumPy takes bfloat16 and float8 for exact numbers, and gives their norm in float64.
    return lambda x, *rest: (
        in_float32(x.dtype, fn, x, *rest) if x.dtype == np.float16 else fn(x, *rest)
    )


NORM = define_accumulating(
    "opreg::norm(Tensor x, int[] axes, bool keepdims, float ord) -> Tensor",
    cpu=_accumulating(_cpu),
    abstract=_abstract,
    composite=_accumulating(_composite),
    autograd=_backward,
    saves=["x", 0],
)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    x = _inexact(x)
    axes = axes_of(axis, x.ndim)
    if isinstance(ord, str):
        raise ShapeError(f"ord={ord!r} is no norm of a vector.")
    ord = 2 if ord is None else float(ord)  # It chooses the ops, so it cannot stay traced.
    if ord == inf:
        return _reductions.max(_ufuncs.abs(x), axes, keepdims=keepdims, initial=0)
    if ord == -inf:
        return _reductions.min(_ufuncs.abs(x), axes, keepdims=keepdims)
    if ord == 0:
        return _reductions.sum(x != 0, axes, np.finfo(x.dtype).dtype, keepdims=keepdims)
    if ord == 1:
        return _reductions.sum(_ufuncs.abs(x), axes, keepdims=keepdims)
    return finish(call(NORM, x, axes, bool(keepdims), float(ord)))


def _matrix_norm(x: Tensor, rows: int, columns: int, ord: Any, keepdims: bool) -> Tensor:
    axes = axes_of((rows, columns), x.ndim)
    ord = ord if ord is None or isinstance(ord, str) else float(ord)
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord not in (1, -1, 2, -2, inf, -inf, "nuc"):
        raise ShapeError(f"ord={ord!r} is no norm of a matrix.")
    stack = moveaxis(x, (rows, columns), (-2, -1))
    if ord in (2, -2, "nuc"):
        parts = np_protocol.linalg.svdvals(stack)
    else:
        parts = _reductions.sum(_ufuncs.abs(widened(stack)), -2 if ord in (1, -1) else -1)
    if ord == "nuc":
        result = _reductions.sum(parts, -1)
    else:
        result = _reductions.max(parts, -1, initial=0) if ord > 0 else _reductions.min(parts, -1)
    result = finish(cast(result, np.finfo(x.dtype).dtype))
    return keep_axes(result, x, axes, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = _inexact(x)
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [normalize_axis(each, x.ndim) for each in listed]
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(f"norm takes one axis or two, but got {axes} of shape {x.shape}.")
    return _matrix_norm(x, axes[0], axes[1], ord, keepdims)
