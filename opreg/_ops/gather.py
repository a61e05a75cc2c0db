"""Primitives that move elements by index: take, scatter, scatter_add, nonzero and concatenate.

Each `_check_*` reads only shapes and dtypes, so a kernel and an Abstract impl share it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin, memo
from opreg._core.accumulation import as_dtype, in_float32, widened, working_dtype
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, IndexingError, ShapeError
from opreg._ops import views
from opreg._ops.basics import full, iota
from opreg._ops.protocol import np_protocol
from opreg._symbolic import Size, data_symbol, expect


def take(x: Any, indices: Any, axis: int) -> Tensor:
    result: Tensor = call(TAKE, x, indices, axis)
    return result


def scatter(x: Any, indices: Any, updates: Any, axis: int) -> Tensor:
    result: Tensor = call(SCATTER, x, indices, updates, axis)
    return result


def scatter_add(x: Any, indices: Any, updates: Any, axis: int) -> Tensor:
    result: Tensor = in_float32(x.dtype, call, SCATTER_ADD, x, indices, updates, axis)
    return result


def nonzero(mask: Any) -> Tensor:
    result: Tensor = call(NONZERO, mask)
    return result


def concatenate(arrays: Sequence[Any], axis: int) -> Tensor:
    result: Tensor = call(CONCATENATE, list(arrays), axis)
    return result


def with_size(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    """`shape` with another size at `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*(slice(None),) * axis, key)


def count_true(mask: Tensor) -> Size:
    """How many elements of `mask` are not zero: one size for as long as it is unchanged."""
    facts = memo(mask)
    if "count_true" not in facts:
        total = mask.size
        empty = isinstance(total, int) and total == 0
        facts["count_true"] = 0 if empty else data_symbol(min=0, max=total)
    count: Size = facts["count_true"]
    return count


def _check_axis(name: str, x: Any, axis: int) -> None:
    if not 0 <= axis < x.ndim:
        raise ShapeError(f"{name} needs 0 <= axis < {x.ndim}, but got axis={axis}.")


def _check_take(name: str, x: Any, indices: Any, axis: int) -> tuple[Size, ...]:
    _check_axis(name, x, axis)
    if indices.ndim != 1 or indices.dtype != np.int64:
        raise CallError(
            f"{name} needs 1-d int64 indices, but got {indices.ndim}-d {indices.dtype}."
        )
    return with_size(x.shape, axis, indices.shape[0])


def _check_scatter(name: str, x: Any, indices: Any, updates: Any, axis: int) -> None:
    wanted = _check_take(name, x, indices, axis)
    if updates.dtype != x.dtype:
        raise CallError(f"{name} does not promote: x is {x.dtype}, updates are {updates.dtype}.")

    def error() -> Exception:
        return ShapeError(f"{name} needs updates of shape {wanted}, but got {updates.shape}.")

    if updates.ndim != x.ndim:
        raise error()
    for a, b in zip(wanted, updates.shape, strict=True):
        expect(a == b, error)


def _check_range(indices: Any, size: int) -> None:
    # Seen as unsigned, a negative index is too large as well.
    if indices.size and indices.view(np.uint64).max() >= size:
        raise IndexingError(f"An index is out of bounds for an axis of size {size}.")


def _take_cpu(x: Any, indices: Any, axis: int) -> Any:
    _check_take("prim::take", x, indices, axis)
    _check_range(indices, x.shape[axis])
    return x.take(indices, axis)


def _take_abstract(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return abstract_tensor(_check_take("prim::take", x, indices, axis), x.dtype, x.device)


def _take_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    zeros = full(ctx.inputs.x.shape, 0, grad.dtype, grad.device)
    return {"x": scatter_add(zeros, ctx.inputs.indices, grad, ctx.inputs.axis)}


def _merge_batch(x: Tensor, axis: int) -> Tensor:
    """A batch as one array, in which the elements follow one another along their `axis`."""
    size, *shape = x.shape
    return views.reshape(views.moved(x, 0, axis), with_size(shape, axis, size * shape[axis]))


def _split_batch(x: Tensor, axis: int, size: Size, count: Size) -> Tensor:
    """Undoes `_merge_batch`, for elements with `count` along `axis`."""
    shape = (*x.shape[:axis], size, count, *x.shape[axis + 1 :])
    return views.moved(views.reshape(x, shape), axis, 0)


def _merged_indices(indices: Tensor, limit: Size) -> Tensor:
    """A batch of indices, for the result of `_merge_batch`. Those out of bounds stay so."""
    starts = iota(indices.shape[0], np.int64, indices.device)[:, None] * limit
    places = np_protocol.where((indices >= 0) & (indices < limit), indices + starts, -1)
    return views.reshape(places, [indices.size])


def _take_vmap(ctx: Any, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if not ctx.batched.indices:
        return take(x, indices, axis + 1)
    if ctx.batched.x:
        taken = take(_merge_batch(x, axis), _merged_indices(indices, x.shape[axis + 1]), axis)
    else:
        taken = take(x, views.reshape(indices, [indices.size]), axis)
    return _split_batch(taken, axis, *indices.shape)


def _scatter_vmap(ctx: Any, x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Any:
    x = views.with_batch(x, ctx.batched.x, ctx.size)
    updates = views.with_batch(updates, ctx.batched.updates, ctx.size)
    if not ctx.batched.indices:
        return call(ctx.op, x, indices, updates, axis + 1)
    limit = x.shape[axis + 1]
    places = _merged_indices(indices, limit)
    merged = call(ctx.op, _merge_batch(x, axis), places, _merge_batch(updates, axis), axis)
    return _split_batch(merged, axis, ctx.size, limit)


TAKE = define_builtin(
    "prim::take(Tensor x, Tensor indices, int axis) -> Tensor",
    cpu=_take_cpu,
    abstract=_take_abstract,
    autograd=_take_backward,
    saves=["indices"],
    linear=UNARY_LINEAR,
    vmap=_take_vmap,
)
TAKE.__doc__ = """result[..., i, ...] = x[..., indices[i], ...] along `axis`, for 1-d int64 indices.
An index outside 0 <= index < x.shape[axis] is an error."""


def _scatter_cpu(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    _check_scatter("prim::scatter", x, indices, updates, axis)
    _check_range(indices, x.shape[axis])
    result = x.copy()
    result[along(axis, indices)] = updates
    return result


def _scatter_abstract(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    _check_scatter("prim::scatter", x, indices, updates, axis)
    return abstract_tensor(x.shape, x.dtype, x.device)


def is_last(indices: Tensor, size: Size) -> Tensor:
    """Which updates of a scatter into an axis of `size` no later one overwrites."""
    order = iota(indices.shape[0], np.int64, indices.device)
    last = full(size, 0, np.int64, indices.device)
    result: Tensor = take(scatter(last, indices, order, 0), indices, 0) == order
    return result


def _scatter_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    indices, axis = ctx.inputs.indices, ctx.inputs.axis
    grads = {}
    if ctx.needs_grad.x:
        zeros = full(ctx.inputs.updates.shape, 0, grad.dtype, grad.device)
        grads["x"] = scatter(grad, indices, zeros, axis)
    if ctx.needs_grad.updates:
        won = is_last(indices, grad.shape[axis])[(..., *(None,) * (grad.ndim - axis - 1))]
        grads["updates"] = np_protocol.where(
            won, take(grad, indices, axis), np.zeros((), grad.dtype)
        )
    return grads


SCATTER = define_builtin(
    "prim::scatter(Tensor x, Tensor indices, Tensor updates, int axis) -> Tensor",
    cpu=_scatter_cpu,
    abstract=_scatter_abstract,
    autograd=_scatter_backward,
    saves=["indices"],
    linear=(("x", "updates"),),
    vmap=_scatter_vmap,
)
SCATTER.__doc__ = """A copy of x with result[..., indices[i], ...] = updates[..., i, ...].
The indices are as for prim::take; of equal ones, the last wins."""


def _scatter_add_cpu(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    _check_scatter("prim::scatter_add", x, indices, updates, axis)
    _check_range(indices, x.shape[axis])
    result = x.astype(working_dtype(x.dtype), order="C")
    # NumPy's `at` is about five times faster on one axis than on rows.
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if x.ndim > 1:
        rows = np.arange(before, like=x)[:, None] * x.shape[axis] + indices
        indices = rows.reshape(-1, 1) * after + np.arange(after, like=x)
    np.add.at(result.reshape(-1), indices.reshape(-1), widened(updates).reshape(-1))
    return as_dtype(result, x.dtype)


def _scatter_add_abstract(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    _check_scatter("prim::scatter_add", x, indices, updates, axis)
    return abstract_tensor(x.shape, x.dtype, x.device)


def _scatter_add_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    if not ctx.needs_grad.updates:
        return {"x": grad}
    return {"x": grad, "updates": take(grad, ctx.inputs.indices, ctx.inputs.axis)}


SCATTER_ADD = define_builtin(
    "prim::scatter_add(Tensor x, Tensor indices, Tensor updates, int axis) -> Tensor",
    cpu=_scatter_add_cpu,
    abstract=_scatter_add_abstract,
    autograd=_scatter_add_backward,
    float32_form=scatter_add,
    saves=["indices"],
    linear=(("x", "updates"),),
    vmap=_scatter_vmap,
)
SCATTER_ADD.__doc__ = """A copy of x with result[..., indices[i], ...] += updates[..., i, ...].
The indices are as for prim::take; equal ones accumulate, floats in float32 or wider."""


def _check_nonzero(mask: Any) -> None:
    if mask.ndim != 1 or mask.dtype != np.bool_:
        raise CallError(f"prim::nonzero needs a 1-d bool mask, but got {mask.ndim}-d {mask.dtype}.")


def _nonzero_cpu(mask: Any) -> Any:
    _check_nonzero(mask)
    return mask.nonzero()[0].astype(np.int64, copy=False)


def _nonzero_abstract(mask: Tensor) -> Tensor:
    _check_nonzero(mask)
    return abstract_tensor((count_true(mask),), np.dtype(np.int64), mask.device)


NONZERO = define_builtin(
    "prim::nonzero(Tensor mask) -> Tensor", cpu=_nonzero_cpu, abstract=_nonzero_abstract
)
NONZERO.__doc__ = "The positions at which a 1-d bool mask is true, in rising order, as int64."


def _check_concatenate(arrays: Sequence[Any], axis: int) -> tuple[Size, ...]:
    if not arrays:
        raise ShapeError("concatenate needs at least one array.")
    first = arrays[0]
    _check_axis("prim::concatenate", first, axis)

    def error() -> Exception:
        shapes = ", ".join(str(x.shape) for x in arrays)
        return ShapeError(f"concatenate needs shapes that differ only at axis {axis}: {shapes}.")

    shape = first.shape
    total = shape[axis]
    for x in arrays[1:]:
        if x.dtype != first.dtype:
            raise CallError(f"prim::concatenate does not promote: got {first.dtype} and {x.dtype}.")
        if x.ndim != first.ndim:
            raise error()
        for k, size in enumerate(x.shape):
            if k == axis:
                total += size
            else:
                expect(size == shape[k], error)
    return with_size(shape, axis, total)


def _concatenate_cpu(arrays: Sequence[Any], axis: int) -> Any:
    _check_concatenate(arrays, axis)
    return np.concatenate(arrays, axis)


def _concatenate_abstract(arrays: Sequence[Tensor], axis: int) -> Tensor:
    return abstract_tensor(_check_concatenate(arrays, axis), arrays[0].dtype, arrays[0].device)


def _concatenate_backward(ctx: Any, grad: Tensor) -> dict[str, list[Tensor]]:
    axis, start, parts = ctx.inputs.axis, 0, []
    for x in ctx.inputs.arrays:
        stop = start + x.shape[axis]
        parts.append(grad[along(axis, slice(start, stop))])
        start = stop
    return {"arrays": parts}


CONCATENATE = define_builtin(
    "prim::concatenate(Tensor[] arrays, int axis) -> Tensor",
    cpu=_concatenate_cpu,
    abstract=_concatenate_abstract,
    autograd=_concatenate_backward,
    saves=[],
    linear=(("arrays",),),
)
CONCATENATE.__doc__ = "Arrays of one dtype, whose shapes differ only at `axis`, joined along it."
