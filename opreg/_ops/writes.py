"""`assign`: the one built-in write through views. `inverses` has its pure form."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Array, Tensor, abstract_like, abstract_tensor, call, define_builtin
from opreg._core.describe import describe
from opreg._core.memory.overlap import view_overlaps_itself
from opreg._core.memory.views import Path, follow_tensor, shape_at
from opreg._errors import GradientError, ShapeError
from opreg._ops import views
from opreg._ops.basics import copy, full
from opreg._ops.batching import batched_path
from opreg._ops.shapes import check_broadcast, show
from opreg._symbolic import expect


def _update_slice(x: Array, update: Array, starts: Any, steps: Any) -> Array:
    result = x.copy(order="K")
    result[views.slice_key(starts, update.shape, steps)] = update
    return result


def _update_slice_abstract(x: Tensor, update: Tensor, starts: Any, steps: Any) -> Tensor:
    if update.dtype != x.dtype:
        raise ShapeError(f"prim::update_slice: {describe(update)} differs from {describe(x)}")
    views.check_slice(x, starts, update.shape, steps)
    return abstract_like(x)


def _update_slice_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    update, starts, steps = ctx.inputs.update, ctx.inputs.starts, ctx.inputs.steps
    zeros = full(update.shape, 0, update.dtype, update.device)
    return (
        call(UPDATE_SLICE, grad, zeros, starts, steps),
        call(views.SLICE, grad, starts, list(update.shape), steps),
    )


def _update_slice_vmap(ctx: Any, x: Tensor, update: Tensor, starts: Any, steps: Any) -> Any:
    x = views.with_batch(x, ctx.batched.x, ctx.size)
    update = views.with_batch(update, ctx.batched.update, ctx.size)
    return call(UPDATE_SLICE, x, update, [0, *starts], [1, *steps])


UPDATE_SLICE = define_builtin(
    "prim::update_slice(Tensor x, Tensor update, SymInt[] starts, int[] steps) -> Tensor",
    cpu=_update_slice,
    abstract=_update_slice_abstract,
    autograd=_update_slice_backward,
    saves=(),
    linear=(("x", "update"),),
    moves_data=True,
    layout="first",
    vmap=_update_slice_vmap,
)
UPDATE_SLICE.__doc__ = "A copy of `x` in which `slice(x, starts, update.shape, steps)` is `update`."


def assign_arrays(x: Array, value: Array, path: Path, key: str = "CPU") -> None:
    copies = []
    for op, args in path:
        view = op._impl(key).fn(x, *args)  # type: ignore[union-attr]
        # The path was found on another layout, if this is a gradient or a decomposed value.
        if op._may_copy and not np.may_share_memory(view, x):
            copies.append((x, view))
        x = view
    x[...] = value
    for parent, view in reversed(copies):
        parent[...] = view.reshape(parent.shape)


def _assign_abstract(x: Tensor, value: Tensor, path: Path) -> None:
    target = shape_at(x, path).shape
    extra = max(value.ndim - len(target), 0)
    for size in value.shape[:extra]:
        expect(
            size == 1,
            lambda: ShapeError(f"shape {show(value.shape)} cannot be broadcast to {show(target)}"),
        )
    check_broadcast(value.shape[extra:], target)


def _assign_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    value, path = ctx.inputs.value, ctx.inputs.path
    if view_overlaps_itself(grad, path):
        raise GradientError(
            "a backward passes a write to a strided view that shows elements twice: "
            "use np.add.at, or write to a copy"
        )
    if any(op is views.VIEW_DTYPE and args[0] != grad.dtype for op, args in path):
        raise GradientError("a backward passes a write through a dtype view: use astype instead")
    old = new = None
    if ctx.needs_grad.x and path:
        old = copy(grad)
        call(ASSIGN, old, np.zeros((), grad.dtype), path)
    if ctx.needs_grad.value:
        new = follow_tensor(grad, path)
        if value.ndim > new.ndim:
            new = views.reshape(
                views.sum_to(new, value.shape[value.ndim - new.ndim :]), value.shape
            )
    return old, new


def _assign_vmap(ctx: Any, x: Tensor, value: Tensor, path: Path) -> Any:
    if any(op is views.VIEW_DTYPE and args[0].itemsize != x.itemsize for op, args in path):
        return NotImplemented  # That needs the last axis dense, and the batch may lie inside it.
    rank = shape_at(abstract_tensor(x.shape[1:], x.dtype), path).ndim
    lead = [ctx.size] * ctx.batched.value
    if value.ndim - len(lead) > rank:  # NumPy drops such leading axes, which have one element.
        value = views.reshape(value, [*lead, *value.shape[value.ndim - rank :]])
    call(ASSIGN, x, views.with_rank(value, rank) if lead else value, batched_path(path, ctx.size))
    return None


ASSIGN = define_builtin(
    "opreg::assign(Tensor(a!) x, Tensor value, Any path) -> ()",
    cpu=assign_arrays,
    abstract=_assign_abstract,
    autograd=_assign_backward,
    saves=(),
    linear=(("x", "value"),),
    moves_data=True,
    vmap=_assign_vmap,
)


def assign(x: Any, value: Any) -> None:
    """`x[...] = value`, with NumPy's broadcasting and unsafe casting."""
    call(ASSIGN, x, value, ())
