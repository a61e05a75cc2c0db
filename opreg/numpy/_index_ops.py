"""The ops behind advanced indexing.

In each, `indices` are integer arrays that broadcast together and index the consecutive axes of `x`
from `axis` on. `_index_keys` brings every NumPy key into that form, with a view of the array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.facts import UNARY_LINEAR
from opreg._core.stack import grad_enabled
from opreg._core.tensor import is_taped
from opreg._errors import IndexingError, ShapeError
from opreg._ops import basics, gather, views
from opreg._ops.shapes import broadcast_shapes, check_broadcast
from opreg._ops.writes import assign
from opreg._symbolic import Size, known, sym_max, sym_prod
from opreg.numpy import _creation, _elementwise
from opreg.numpy._dtypes import cast
from opreg.numpy._operands import INT64, count_up


class Selection:
    """The elements that index arrays pick from an array of some shape.

    With the indexed axes merged into one, they are what `prim::take` picks at `positions()`.
    """

    def __init__(self, shape: tuple[Size, ...], indices: Sequence[Tensor], axis: int) -> None:
        end = axis + len(indices)
        self.indices, self.sizes = indices, shape[axis:end]
        self.before, self.after = shape[:axis], shape[end:]
        try:
            self.picks = tuple(broadcast_shapes(*(index.shape for index in indices)))
        except ShapeError:
            shapes = ", ".join(str(index.shape) for index in indices)
            raise IndexingError(f"Index arrays of shapes {shapes} do not broadcast.") from None
        self.shape = (*self.before, *self.picks, *self.after)

    @property
    def merged(self) -> tuple[Size, ...]:
        return (*self.before, sym_prod(self.sizes), *self.after)

    def positions(self) -> Tensor:
        """Each pick's place on the merged axis: past its end if an index is out of bounds."""
        where = _elementwise.where
        place: Any = None
        for index, size in zip(self.indices, self.sizes, strict=True):
            index = cast(index, INT64)
            index = where(index < 0, index + size, index)
            inside = (index >= 0) & (index < size)
            if index.ndim == 0 and not known(sym_prod(self.picks) > 0):
                index = checked(index, inside)  # NumPy checks an integer even if nothing is picked.
            if place is None:
                place, valid = index, inside
            else:
                place, valid = place * size + index, valid & inside
        return views.reshape(where(valid, place, sym_prod(self.sizes)), (sym_prod(self.picks),))

    def updates(self, value: Tensor) -> Tensor:
        """`value`, which broadcasts to the selection, as the updates of a scatter."""
        flat = (*self.before, sym_prod(self.picks), *self.after)
        return views.reshape(views.broadcast(value, self.shape), flat)


def checked(places: Tensor, valid: Tensor) -> Tensor:
    """`places`, by a way that fails unless all are `valid`: only indexing primitives check data."""
    faults = views.reshape(cast(~valid, INT64), (valid.size,))
    zeros = gather.take(basics.full_like(places, 0, shape=(1,)), faults, 0)
    result: Tensor = places + views.reshape(zeros, places.shape)
    return result


def key_of(x: Any, indices: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """The NumPy key that a kernel uses."""
    if not isinstance(x, np.ndarray):
        # Other libraries wrap an index that is out of bounds.
        for index, size in zip(indices, x.shape[axis:], strict=False):
            if index.size and not -size <= int(index.min()) <= int(index.max()) < size:
                raise IndexingError(f"An index is out of bounds for an axis of size {size}.")
    return (*(slice(None),) * axis, *indices)


def apart_from(x: Any, other: Any) -> Any:
    """`other`, or a copy of it if writing `x` could change it."""
    return other.copy() if np.may_share_memory(x, other) else other


def _index_cpu(x: Any, indices: Sequence[Any], axis: int) -> Any:
    key = key_of(x, indices, axis)
    # Without the ellipsis, 0-d indices for all axes would give a scalar.
    return x[key] if indices[0].ndim else x[(*key, ...)]


def index_abstract(x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
    return abstract_tensor(Selection(x.shape, indices, axis).shape, x.dtype, x.device)


def index_composite(x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
    picked = Selection(x.shape, indices, axis)
    taken = gather.take(views.reshape(x, picked.merged), picked.positions(), axis)
    return views.reshape(taken, picked.shape)


def index_gradient(x: Tensor, indices: Sequence[Tensor], axis: int, grad: Tensor) -> Tensor:
    picked = Selection(x.shape, indices, axis)
    zeros = _creation.zeros(picked.merged, dtype=grad.dtype, device=grad.device)
    total = gather.scatter_add(zeros, picked.positions(), picked.updates(grad), axis)
    return views.reshape(total, x.shape)


def _index_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    return {"x": index_gradient(ctx.inputs.x, ctx.inputs.indices, ctx.inputs.axis, grad)}


INDEX = define_builtin(
    "opreg::index(Tensor x, Tensor[] indices, int axis) -> Tensor",
    cpu=_index_cpu,
    abstract=index_abstract,
    autograd=_index_backward,
    composite=index_composite,
    saves=["indices"],
    linear=UNARY_LINEAR,
)


def _index_put_cpu(x: Any, indices: Sequence[Any], axis: int, value: Any) -> None:
    if grad_enabled.get() is None:  # The tape is recording this call.
        indices = [index.copy("C") if index.ndim > 1 else index for index in indices]
    x[key_of(x, [apart_from(x, index) for index in indices], axis)] = apart_from(x, value)


def index_put(x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor) -> None:
    """Of repeated elements NumPy keeps the last in the indices' order in memory.

    The backward takes the last in C order, so where it may run, the indices are put in that.
    """
    if is_taped(value):
        indices = [basics.copy(index) if index.ndim > 1 else index for index in indices]
    call(INDEX_PUT, x, indices, axis, value)


def _index_put_abstract(x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor) -> None:
    check_broadcast(value.shape, Selection(x.shape, indices, axis).shape)


def _index_put_composite(x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor) -> None:
    picked = Selection(x.shape, indices, axis)
    # No reshape of `x` may outlive this line, or capture must guard the layout at the write.
    new = gather.scatter(
        views.reshape(x, picked.merged), picked.positions(), picked.updates(value), axis
    )
    assign(x, views.reshape(new, x.shape))


def _index_put_vmap(
    ctx: Any, x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor
) -> Any:
    """The batch is one more indexed axis. Unlike the Composite, this writes in place."""
    pairs = list(zip(indices, ctx.batched.indices, strict=True))
    rank = max(index.ndim - is_batched for index, is_batched in pairs)
    element = views.with_rank(basics.iota(ctx.size, INT64, x.device), rank)
    # Of repeated elements the last stays, in the order of the indices in memory.
    indices = [
        views.with_rank(basics.copy(i), rank) if flag else basics.copy(i) for i, flag in pairs
    ]
    picked_rank = x.ndim - 1 - len(indices) + rank
    value = views.with_rank(value if ctx.batched.value else value[None], picked_rank)
    call(INDEX_PUT, views.moved(x, 0, axis), [element, *indices], axis, views.moved(value, 0, axis))


def _index_put_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    indices, axis = ctx.inputs.indices, ctx.inputs.axis
    picked = Selection(grad.shape, indices, axis)
    zero = np.zeros((), grad.dtype)
    grads = {}
    if ctx.needs_grad.x:
        grads["x"] = basics.copy(grad, "K")
        call(INDEX_PUT, grads["x"], indices, axis, zero)
    if ctx.needs_grad.value:
        won = gather.is_last(picked.positions(), picked.merged[axis])
        won = views.reshape(won, (*picked.picks, *(1,) * len(picked.after)))
        grads["value"] = _elementwise.where(won, call(INDEX, grad, indices, axis), zero)
    return grads


# `value` has the dtype of `x`.
INDEX_PUT = define_builtin(
    "opreg::index_put(Tensor(a!) x, Tensor[] indices, int axis, Tensor value) -> ()",
    cpu=_index_put_cpu,
    abstract=_index_put_abstract,
    autograd=_index_put_backward,
    composite=_index_put_composite,
    vmap=_index_put_vmap,
    saves=["indices"],
    linear=(("x", "value"),),
)


def _copyto_cpu(x: Any, value: Any, mask: Any) -> None:
    np.copyto(x, apart_from(x, value), "unsafe", apart_from(x, mask))


def _copyto_abstract(x: Tensor, value: Tensor, mask: Tensor) -> None:
    check_broadcast(value.shape, x.shape)
    check_broadcast(mask.shape, x.shape)


def _copyto_composite(x: Tensor, value: Tensor, mask: Tensor) -> None:
    assign(x, _elementwise.where(mask, cast(value, x.dtype), x))


def _copyto_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    where, zero = _elementwise.where, np.zeros((), grad.dtype)
    grads = {}
    if ctx.needs_grad.x:
        grads["x"] = where(ctx.inputs.mask, zero, grad)
    if ctx.needs_grad.value:
        grads["value"] = where(ctx.inputs.mask, grad, zero)
    return grads


# This is also `x[mask] = number`, with no size that data decides.
COPYTO = define_builtin(
    "opreg::copyto(Tensor(a!) x, Tensor value, Tensor mask) -> ()",
    cpu=_copyto_cpu,
    abstract=_copyto_abstract,
    autograd=_copyto_backward,
    composite=_copyto_composite,
    saves=["mask"],
    linear=(("x", "value"),),
)


def _flatnonzero_composite(x: Tensor) -> Tensor:
    mask = cast(x, np.dtype(bool))
    return gather.nonzero(mask if mask.ndim == 1 else views.reshape(mask, (mask.size,)))


FLATNONZERO = define_builtin(
    "opreg::flatnonzero(Tensor x) -> Tensor",
    cpu=lambda x: np.flatnonzero(x),
    abstract=lambda x: abstract_tensor((gather.count_true(x),), INT64, x.device),
    composite=_flatnonzero_composite,
    nondifferentiable=True,
)


def flat_indices(mask: Tensor) -> Tensor:
    """The positions, in C order, of what `mask` picks."""
    result: Tensor = call(FLATNONZERO, mask)
    return result


def mask_indices(mask: Tensor) -> list[Tensor]:
    """The integer indices, one for each axis, that pick what `mask` does."""
    return unravel(flat_indices(mask), mask.shape)


def unravel(places: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    """Positions in C order as an index for each axis. Only the first can be out of bounds."""
    indices: list[Tensor] = []
    for size in reversed(shape[1:]):
        size = sym_max(size, 1)
        rest = places // size
        indices.insert(0, places - rest * size)
        places = rest
    return [places, *indices]


def grid_indices(x: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    """Indices that broadcast to `shape` and pick every element in place, on the device of `x`."""
    ndim = len(shape)
    return [
        views.getitem(count_up(x, size), (slice(None), *(None,) * (ndim - axis - 1)))
        for axis, size in enumerate(shape)
    ]
