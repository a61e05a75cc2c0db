"""Functions that show an array's elements in another arrangement, as a view where NumPy does."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar
from opreg._core.memory.layout import phantom
from opreg._errors import ShapeError
from opreg._ops import basics, shapes, strided, views
from opreg._ops.shapes import as_shape, as_size, normalize_axis
from opreg._symbolic import Size, expect, same_shape
from opreg._symbolic.callers import is_users
from opreg.numpy._conversion import as_order, asarray, contiguous, tensor_of
from opreg.numpy._operands import as_axes, keep_scalar
from opreg.numpy._protocols import implements

__all__ = [
    "as_strided",
    "ascontiguousarray",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "copy",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "imag",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "ravel",
    "real",
    "reshape",
    "rollaxis",
    "rot90",
    "squeeze",
    "swapaxes",
    "transpose",
]

_ALL = slice(None)


def _layout(x: Tensor) -> Any:
    """An array without data that is laid out as `x`. Under capture this adds guards."""
    return phantom(x.shape, x.dtype, x.strides)


def _reading_order(x: Tensor, order: Any, allowed: str) -> list[int]:
    """The axes of `x`, from the slowest to the fastest, as `order` reads them."""
    letter = "C" if order is None else str(order).upper()
    if len(letter) != 1 or letter not in allowed:
        raise ShapeError(f"order must be one of {', '.join(allowed)}, not {order!r}.")
    axes = list(range(x.ndim))
    if letter == "C" or x.ndim < 2:
        return axes
    if letter == "K":
        return _memory_order(x)
    return axes[::-1] if letter == "F" or _layout(x).flags.fnc else axes


def _memory_order(x: Tensor) -> list[int]:
    """Largest stride first. As in NumPy's iterator, a stride of 0 compares with no other."""
    strides = [0 if n == 1 else abs(s) for n, s in zip(x.shape, x.strides, strict=True)]
    fastest: list[int] = []
    for axis in reversed(range(x.ndim)):
        place = len(fastest)
        for k in reversed(range(place)):
            if strides[axis] and strides[fastest[k]]:
                if strides[fastest[k]] <= strides[axis]:
                    break
                place = k
        fastest.insert(place, axis)
    return fastest[::-1]


def _permuted(x: Tensor, axes: list[int]) -> Tensor:
    return x if axes == sorted(axes) else views.transpose(x, axes)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    x, sizes = tensor_of(a), as_shape(shape)
    axes = _reading_order(x, order, "CFA")
    backwards = axes != sorted(axes) or str(order).upper() == "F"
    x, sizes = _permuted(x, axes), sizes[::-1] if backwards else sizes
    result = views.reshape(basics.copy(x, "C") if copy else x, sizes)
    if copy is not None and not copy:
        try:
            np.reshape(_layout(x), [int(size) for size in result.shape], copy=False)
        except ValueError:
            raise ShapeError(f"This layout needs a copy to take the shape {shape}.") from None
    return keep_scalar(transpose(result) if backwards else result, a)


@implements(np.ravel)
def ravel(a: Any, order: Any = "C") -> Tensor:
    x = tensor_of(a)
    x = _permuted(x, _reading_order(x, order, "CFAK"))
    return views.reshape(views.contiguous(x), (x.size,))


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Tensor:
    return basics.copy(tensor_of(a), as_order(order))


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    return contiguous(atleast_1d(asarray(a, dtype)))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tensor:
    x = tensor_of(a)
    order = range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"The axes {axes} do not order all {x.ndim} axes of the array.")
    return keep_scalar(views.transpose(x, list(order)), a)


permute_dims = transpose


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    x = tensor_of(a)
    first, second = normalize_axis(axis1, x.ndim), normalize_axis(axis2, x.ndim)
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return views.transpose(x, order)


@implements(np.matrix_transpose)
def matrix_transpose(x: Any) -> Tensor:
    return swapaxes(_matrices(x, "matrix_transpose"), -1, -2)


def _matrices(a: Any, function: str) -> Tensor:
    x = tensor_of(a)
    if x.ndim < 2:
        raise ShapeError(f"{function} needs at least two axes, but got shape {x.shape}.")
    return x


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    x = tensor_of(a)
    sources, targets = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise ShapeError(f"moveaxis needs a destination for each of the axes {source}.")
    moved = dict(zip(targets, sources, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[k] if k in moved else next(rest) for k in range(x.ndim)])


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    x = tensor_of(a)
    axis = normalize_axis(axis, x.ndim)
    start = start if start == x.ndim else normalize_axis(start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tensor:
    x = tensor_of(a)
    if axis is None:
        # The rank of the result hangs on each size, so each is decided.
        axes = tuple(k for k, size in enumerate(x.shape) if size == 1)
    else:
        axes = () if x.ndim == 0 and axis in (0, -1) else as_axes(axis, x.ndim)
    for k in axes:
        expect(
            x.shape[k] == 1,
            lambda: ShapeError(f"squeeze needs size 1 at axis {axis}, but got shape {x.shape}."),
        )
    # NumPy gives the array itself, which `is` can tell. A call of opreg.numpy gives a Tensor.
    if not axes and type(a) is Tensor and x._origin and not is_users(sys._getframe(1)):
        return x
    return keep_scalar(views.getitem(x, tuple(0 if k in axes else _ALL for k in range(x.ndim))), a)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any = 0) -> Tensor:
    x = tensor_of(a)
    ndim = x.ndim + len(as_shape(axis))
    axes = as_axes(axis, ndim)
    return views.getitem(x, tuple(None if k in axes else _ALL for k in range(ndim)))


def _at_least(arrays: tuple[Any, ...], *keys: tuple[Any, ...]) -> Any:
    """Index each array by the key for its rank, if there is one."""
    held = map(tensor_of, arrays)
    results = tuple(views.getitem(x, keys[x.ndim]) if x.ndim < len(keys) else x for x in held)
    return results[0] if len(results) == 1 else results


@implements(np.atleast_1d)
def atleast_1d(*arys: Any) -> Any:
    return _at_least(arys, (None,))


@implements(np.atleast_2d)
def atleast_2d(*arys: Any) -> Any:
    return _at_least(arys, (None, None), (None,))


@implements(np.atleast_3d)
def atleast_3d(*arys: Any) -> Any:
    return _at_least(arys, (None, None, None), (None, _ALL, None), (..., None))


def broadcast_shapes(*args: Any) -> tuple[Size, ...]:
    return tuple(shapes.broadcast_shapes(*map(as_shape, args)))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    return views.broadcast(tensor_of(array), as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    """The arrays in their common shape. Those that stretch are read-only, where NumPy warns."""
    arrays = [asarray(x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if same_shape(x.shape, shape) else views.broadcast(x, shape) for x in arrays)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tensor:
    x = tensor_of(m)
    axes = range(x.ndim) if axis is None else as_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1) if k in axes else _ALL for k in range(x.ndim))]


@implements(np.fliplr)
def fliplr(m: Any) -> Tensor:
    return flip(m, 1)


@implements(np.flipud)
def flipud(m: Any) -> Tensor:
    return flip(m, 0)


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    x = _matrices(m, "rot90")
    plane, turns = as_axes(axes, x.ndim), int(as_size(k) % 4)
    if len(plane) != 2:
        raise ShapeError(f"rot90 turns in the plane of two axes, but got {axes}.")
    flipped = flip(x, ((), plane[1], plane, plane[0])[turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


def _part(x: Tensor, imaginary: bool) -> Tensor:
    view = views.complex_part(x, imaginary)
    return as_scalar(basics.copy(view, "K")) if x._scalar else view


@implements(np.real)
def real(val: Any) -> Tensor:
    x = tensor_of(val)
    return _part(x, False) if x.dtype.kind == "c" else x


@implements(np.imag)
def imag(val: Any) -> Tensor:
    x = tensor_of(val)
    if x.dtype.kind == "c":
        return _part(x, True)
    zeros = basics.full_like(x, 0)
    # A broadcast is read-only, as NumPy's zeros are.
    return as_scalar(zeros) if x._scalar else views.broadcast(zeros, x.shape)


def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Tensor:
    """NumPy's `as_strided`, which Tensors cannot take over. The strides are in bytes."""
    return strided.as_strided(tensor_of(x), shape, strides, writeable=writeable)
