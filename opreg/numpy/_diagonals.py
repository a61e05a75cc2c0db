"""Diagonals and triangles of matrices, and sliding windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, call
from opreg._errors import ShapeError
from opreg._ops import basics, gather, views
from opreg._ops.shapes import as_shape, as_size, normalize_axis
from opreg._ops.strided import restride
from opreg._symbolic import expect, sym_max, sym_min
from opreg.numpy._conversion import tensor_of
from opreg.numpy._elementwise import where
from opreg.numpy._index_ops import INDEX_PUT
from opreg.numpy._manipulation import ravel
from opreg.numpy._operands import as_axes, beside, check_target, count_up, stored, write_bare
from opreg.numpy._protocols import implements
from opreg.numpy._selection import cycled

__all__ = [
    "diag",
    "diagflat",
    "diagonal",
    "fill_diagonal",
    "sliding_window_view",
    "tril",
    "triu",
]


def _move(ndim: int, *axes: int) -> list[int]:
    """One step along each of `axes`."""
    return [int(axis in axes) for axis in range(ndim)]


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x, offset = tensor_of(a), as_size(offset)
    if x.ndim < 2:
        raise ShapeError(f"diagonal needs at least two axes, but got shape {x.shape}.")
    rows, columns = as_axes((axis1, axis2), x.ndim)
    start = [0] * x.ndim
    start[rows], start[columns] = sym_max(-offset, 0), sym_max(offset, 0)
    length = sym_min(x.shape[rows] - start[rows], x.shape[columns] - start[columns])
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    shape = [*(x.shape[axis] for axis in others), sym_max(length, 0)]
    moves = [*(_move(x.ndim, axis) for axis in others), _move(x.ndim, rows, columns)]
    return restride(x, shape, moves, start, False)


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Tensor:
    x, k = tensor_of(v), as_size(k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag needs one or two axes, but got shape {x.shape}.")
    size = x.shape[0] + abs(k)
    places = count_up(x, x.shape[0]) * (size + 1) + (sym_max(-k, 0) * size + sym_max(k, 0))
    zeros = basics.full_like(x, 0, shape=(size * size,))
    return views.reshape(gather.scatter(zeros, places, x, 0), (size, size))


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Tensor:
    return diag(ravel(v), k)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if isinstance(a, np.ndarray):
        return write_bare(np.fill_diagonal, a, val, wrap)
    check_target(a, "fill_diagonal")
    if a.ndim < 2:
        raise ShapeError(f"fill_diagonal needs at least two axes, but got shape {a.shape}.")
    if a.ndim > 2:
        for size in a.shape[1:]:
            expect(size == a.shape[0], lambda: ShapeError(f"Shape {a.shape} is not a cube."))
    if wrap and a.ndim == 2:
        width = a.shape[1]
        flat = count_up(a, (a.size + width) // (width + 1)) * (width + 1)
        indices = [flat // sym_max(width, 1), flat % sym_max(width, 1)]
    else:
        indices = [count_up(a, sym_min(*a.shape[:2]))] * a.ndim
    values, count = cycled(stored(a, val), indices[0].size)
    call(INDEX_PUT, a, [index[:count] for index in indices], 0, values)
    return None


def _triangle(m: Any, k: Any, *, lower: bool) -> Tensor:
    x, k = tensor_of(m), as_size(k)
    if x.ndim == 0:
        raise ShapeError("A triangle needs at least one axis.")
    # NumPy takes a 1-d array as each row of a square.
    rows, columns = count_up(x, x.shape[-2:][0])[:, None] + k, count_up(x, x.shape[-1])
    inside = rows >= columns if lower else rows <= columns
    result: Tensor = where(inside, x, np.zeros((), x.dtype))
    return result


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Tensor:
    return _triangle(m, k, lower=True)


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Tensor:
    return _triangle(m, k, lower=False)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    array, windows = tensor_of(x), as_shape(window_shape)
    ndim = array.ndim
    axes = [normalize_axis(k, ndim) for k in as_shape(range(ndim) if axis is None else axis)]
    if len(axes) != len(windows):
        raise ShapeError(f"{len(axes)} axes need as many window sizes, but got {windows}.")

    def error() -> Exception:
        return ShapeError(f"Windows of shape {windows} do not fit into shape {array.shape}.")

    shape = list(array.shape)
    for k, window in zip(axes, windows, strict=True):
        expect(window >= 0, error)
        expect(window <= shape[k], error)
        shape[k] -= window - 1
    moves = [_move(ndim, k) for k in (*range(ndim), *axes)]
    return restride(array, [*shape, *windows], moves, [0] * ndim, bool(writeable))


@implements(np.diag_indices_from)
def _diag_indices_from(arr: Tensor) -> tuple[Tensor, ...]:
    for size in arr.shape or (0,):
        fits = arr.ndim >= 2 and size == arr.shape[0]
        expect(fits, lambda: ShapeError("diag_indices_from needs two or more axes of one size."))
    return (count_up(arr, arr.shape[0]),) * arr.ndim


def _triangle_indices(indices: Any) -> Any:
    def indices_from(arr: Tensor, k: int = 0) -> tuple[Tensor, ...]:
        if arr.ndim != 2:
            raise ShapeError(f"The indices of a triangle need a matrix, not shape {arr.shape}.")
        return tuple(beside(arr, each) for each in indices(int(arr.shape[0]), k, int(arr.shape[1])))

    return indices_from


implements(np.tril_indices_from)(_triangle_indices(np.tril_indices))
implements(np.triu_indices_from)(_triangle_indices(np.triu_indices))
