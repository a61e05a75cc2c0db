"""Sorting, partitioning, and searching in sorted arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._errors import CallError, ShapeError
from opreg._ops import reductions as prims
from opreg._ops.gather import scatter, take
from opreg._ops.shapes import as_shape, normalize_axis
from opreg._symbolic import Size, expect, sym_and
from opreg.numpy._conversion import operand_of, tensor_of
from opreg.numpy._creation import arange
from opreg.numpy._dtypes import cast, result_type
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import flip, reshape
from opreg.numpy._products import pair
from opreg.numpy._protocols import implements, refuse_options
from opreg.numpy._reducing import INDEX, finish, one_axis
from opreg.numpy._selection import take_along_axis

__all__ = ["argpartition", "argsort", "lexsort", "partition", "searchsorted", "sort"]


def _values_abstract(x: Tensor, axis: int) -> Tensor:
    prims.check_axes("A sort", x, (axis,))
    return abstract_tensor(x.shape, x.dtype, x.device)


def _indices_abstract(x: Tensor, axis: int) -> Tensor:
    prims.check_axes("A sort", x, (axis,))
    return abstract_tensor(x.shape, INDEX, x.device)


def _sorted(x: Tensor, axis: int) -> Tensor:
    return take_along_axis(x, prims.argsort(x, axis), axis)


def _sort_backward(ctx: Any, grad: Tensor) -> Tensor:
    axis = ctx.inputs.axis
    ranks = prims.argsort(prims.argsort(ctx.inputs.x, axis), axis)
    return take_along_axis(grad, ranks, axis)


SORT = define_builtin(
    "opreg::sort(Tensor x, int axis, str? kind) -> Tensor",
    cpu=lambda x, axis, kind: np.sort(x, axis, kind),
    abstract=lambda x, axis, kind: _values_abstract(x, axis),
    composite=lambda x, axis, kind: _sorted(x, axis),
    autograd=_sort_backward,
    saves=["x"],
)
ARGSORT = define_builtin(
    "opreg::argsort(Tensor x, int axis, str? kind) -> Tensor",
    cpu=lambda x, axis, kind: np.argsort(x, axis, kind),
    abstract=lambda x, axis, kind: _indices_abstract(x, axis),
    composite=lambda x, axis, kind: prims.argsort(x, axis),
)


def _algorithm(kind: str | None, stable: bool | None) -> str | None:
    if kind is None:
        return "stable" if stable else None
    if kind not in ("quicksort", "mergesort", "heapsort", "stable"):
        raise ShapeError(f"kind must be quicksort, mergesort, heapsort or stable, not {kind!r}.")
    return kind


def _along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    x = tensor_of(a)
    return one_axis(x, None) if axis is None else (x, normalize_axis(axis, x.ndim))


@implements(np.sort)
def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    refuse_options("numpy.sort", order=order)
    x, axis = _along(a, axis)
    if descending:
        return flip(call(SORT, flip(x, axis), axis, _algorithm(kind, stable)), axis)
    result: Tensor = call(SORT, x, axis, _algorithm(kind, stable))
    return result


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = True,
    descending: bool = False,
) -> Tensor:
    """Stable by default, as the array API asks. `np.argsort(x)` keeps NumPy's default."""
    refuse_options("numpy.argsort", order=order)
    x, axis = one_axis(tensor_of(a), axis)
    # Mirrored twice for a falling order, so that equal elements still keep theirs.
    result: Tensor = call(
        ARGSORT, flip(x, axis) if descending else x, axis, _algorithm(kind, stable)
    )
    return x.shape[axis] - 1 - flip(result, axis) if descending else result


@implements(np.argsort)
def numpy_argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Tensor:
    return argsort(a, axis, kind, order, stable=stable)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The order by the last key, with ties settled by the keys before it."""
    columns = [operand_of(key, keys if isinstance(keys, tuple | list) else ()) for key in keys]
    if not columns:
        raise CallError("lexsort needs at least one key.")

    def error() -> Exception:
        return ShapeError(f"lexsort needs keys of one shape, not {[c.shape for c in columns]}.")

    axis = normalize_axis(axis, columns[0].ndim)
    order = prims.argsort(columns[0], axis)
    for key in columns[1:]:
        expect(key.ndim == order.ndim, error)
        expect(sym_and(*(a == b for a, b in zip(key.shape, order.shape, strict=True))), error)
        step = prims.argsort(take_along_axis(key, order, axis), axis)
        order = take_along_axis(order, step, axis)
    return order


def _checked(x: Tensor, kth: Sequence[Size], axis: int) -> tuple[Tensor, int]:
    prims.check_axes("partition", x, (axis,))
    size = x.shape[axis]
    for place in kth:
        # NumPy looks at kth only if there is something to partition.
        expect(
            (x.size == 0) | sym_and(-size <= place, place < size),
            lambda: ShapeError(f"kth={list(kth)} is out of bounds for an axis of size {size}."),
        )
    return x, axis


def _partition_backward(ctx: Any, grad: Tensor) -> Tensor:
    """The result has the same elements as x, so sorting both pairs them up."""
    axis = ctx.inputs.axis
    return _sort_backward(ctx, take_along_axis(grad, prims.argsort(ctx.outputs[0], axis), axis))


PARTITION = define_builtin(
    "opreg::partition(Tensor x, SymInt[] kth, int axis) -> Tensor",
    cpu=lambda x, kth, axis: np.partition(x, kth, axis),
    abstract=lambda x, kth, axis: _values_abstract(*_checked(x, kth, axis)),
    composite=lambda x, kth, axis: _sorted(*_checked(x, kth, axis)),
    autograd=_partition_backward,
    saves=["x", 0],
)
ARGPARTITION = define_builtin(
    "opreg::argpartition(Tensor x, SymInt[] kth, int axis) -> Tensor",
    cpu=lambda x, kth, axis: np.argpartition(x, kth, axis),
    abstract=lambda x, kth, axis: _indices_abstract(*_checked(x, kth, axis)),
    composite=lambda x, kth, axis: prims.argsort(*_checked(x, kth, axis)),
)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    x, axis = _along(a, axis)
    result: Tensor = call(PARTITION, x, as_shape(kth), axis)
    return result


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    x, axis = one_axis(tensor_of(a), axis)
    result: Tensor = call(ARGPARTITION, x, as_shape(kth), axis)
    return result


def _searchsorted_abstract(x: Tensor, values: Tensor, right: bool) -> Tensor:
    if x.ndim != 1:
        raise ShapeError(f"searchsorted searches a 1-d array, not one of shape {x.shape}.")
    return abstract_tensor(values.shape, INDEX, x.device)


def _searchsorted_composite(x: Tensor, values: Tensor, right: bool) -> Tensor:
    """Sorts both together, and counts the elements of x that come before each value."""
    _searchsorted_abstract(x, values, right)
    dtype = result_type(x.dtype, values.dtype)
    x, flat = cast(x, dtype), reshape(cast(values, dtype), (values.size,))
    # The sort is stable, so whichever comes first here comes first among equals.
    order = prims.argsort(concat([x, flat] if right else [flat, x]), 0)
    from_x = order < x.size if right else order >= flat.size
    counts = scatter(order, order, prims.cumsum(cast(from_x, INDEX), 0), 0)
    places = arange(flat.size, dtype=INDEX, device=x.device)
    return reshape(take(counts, places + x.size if right else places, 0), values.shape)


SEARCHSORTED = define_builtin(
    "opreg::searchsorted(Tensor x, Tensor values, bool right) -> Tensor",
    cpu=lambda x, values, right: x.searchsorted(values, "right" if right else "left"),
    abstract=_searchsorted_abstract,
    composite=_searchsorted_composite,
    vmap=lambda ctx, *values: NotImplemented if ctx.batched.x else call(ctx.op, *values),
)
for _op in (ARGSORT, ARGPARTITION, SEARCHSORTED):
    _op._nondifferentiable = True


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    x, values = pair(a, v)
    if side not in ("left", "right"):
        raise ShapeError(f"side must be 'left' or 'right', not {side!r}.")
    if sorter is not None:
        sorter = operand_of(sorter, (x,))
        if sorter.dtype.kind not in "iu" or sorter.ndim != 1 or x.ndim != 1:
            raise CallError("searchsorted needs a 1-d array, and 1-d integers as its sorter.")
        expect(sorter.size == x.size, lambda: ShapeError("sorter must be as long as the array."))
        x = take(x, cast(sorter, INDEX), 0)
    return finish(call(SEARCHSORTED, x, values, side == "right"))
