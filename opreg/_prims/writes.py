"""`assign`: the one built-in write through views, and its pure form in primitives."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import PURE_FORMS, Array, Tensor, blank_like, call, define_builtin, hooks
from opreg._core.describe import describe
from opreg._core.layout import path_overlaps_itself, view_overlaps_itself
from opreg._core.views import MAY_COPY, Path, Step, follow_tensor
from opreg._errors import GradientError, ShapeError, UnsupportedError
from opreg._prims import gather, strided, views
from opreg._prims.basics import bitcast, cast, convert, copy, full
from opreg._prims.shapes import check_broadcast, show
from opreg._symbolic import expect, same_shape


def _update_slice(x: Array, update: Array, starts: Any, steps: Any) -> Array:
    result = x.copy(order="K")
    result[views.slice_key(starts, update.shape, steps)] = update
    return result


def _update_slice_abstract(x: Tensor, update: Tensor, starts: Any, steps: Any) -> Tensor:
    if update.dtype != x.dtype:
        raise ShapeError(f"prim::update_slice: {describe(update)} differs from {describe(x)}")
    views.check_slice(x, starts, update.shape, steps)
    return blank_like(x)


def _update_slice_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    update, starts, steps = ctx.inputs.update, ctx.inputs.starts, ctx.inputs.steps
    zeros = full(update.shape, 0, update.dtype, update.device)
    return (
        call(UPDATE_SLICE, grad, zeros, starts, steps),
        call(views.SLICE, grad, starts, list(update.shape), steps),
    )


UPDATE_SLICE = define_builtin(
    "prim::update_slice(Tensor x, Tensor update, SymInt[] starts, int[] steps) -> Tensor",
    cpu=_update_slice,
    abstract=_update_slice_abstract,
    autograd=_update_slice_backward,
    saves=(),
)
UPDATE_SLICE.__doc__ = "A copy of `x` in which `slice(x, starts, update.shape, steps)` is `update`."


def assign_arrays(x: Array, value: Array, path: Path, key: str = "CPU") -> None:
    copies = []
    for op, args in path:
        view = op._impl(key).fn(x, *args)  # type: ignore[union-attr]
        # The path was found on another layout, if this is a gradient or a decomposed value.
        if op in MAY_COPY and not np.may_share_memory(view, x):
            copies.append((x, view))
        x = view
    x[...] = value
    for parent, view in reversed(copies):
        parent[...] = view.reshape(parent.shape)


def shape_at(x: Tensor, path: Path) -> Tensor:
    """An abstract Tensor like the view of `x` at `path`."""
    for op, args in path:
        x = op._impl("Abstract").fn(x, *args)  # type: ignore[union-attr]
    return x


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


ASSIGN = define_builtin(
    "opreg::assign(Tensor(a!) x, Tensor value, Any path) -> ()",
    cpu=assign_arrays,
    abstract=_assign_abstract,
    autograd=_assign_backward,
    saves=(),
)


def assign(x: Any, value: Any) -> None:
    """`x[...] = value`, with NumPy's broadcasting and unsafe casting."""
    call(ASSIGN, x, value, ())


def assigned(x: Tensor, value: Tensor, path: Path) -> Tensor:
    """What `x` holds after `assign`, by pure ops alone: each step is undone in turn."""
    shapes = [x]
    for step in path:
        shapes.append(shape_at(blank_like(shapes[-1]), (step,)))
    target = shapes[-1]
    new = cast(value, target.dtype)
    if new.ndim > target.ndim:
        new = views.reshape(new, new.shape[new.ndim - target.ndim :])
    if not same_shape(new.shape, target.shape):
        new = views.broadcast(new, target.shape)
    for depth, (op, args) in reversed(list(enumerate(path))):
        if op not in _INVERSES:
            raise UnsupportedError(f"a write through {op.name} has no form in primitives")
        if depth + 1 < len(path) and path_overlaps_itself(path[depth : depth + 1]):
            written = _written_part(shapes[depth + 1], path[depth + 1 :])
            new = _undo_windows(follow_tensor(x, path[:depth]), new, written, *args)
            continue
        # Only a step that hides elements reads the old value, so that is made on demand.
        new = _INVERSES[op](
            lambda: follow_tensor(x, path[:depth]),  # noqa: B023
            shapes[depth],
            new,
            *args,
        )
    return new if new._base is None and new is not value else convert(new, new.dtype)


def _undo_slice(old: Any, like: Tensor, new: Tensor, starts: Any, sizes: Any, steps: Any) -> Any:
    if not same_shape(new.shape, sizes):
        new = views.reshape(new, sizes)
    if same_shape(sizes, like.shape) and all(step == 1 for step in steps):
        return new
    return call(UPDATE_SLICE, old(), new, starts, steps)


def _undo_restride(old: Any, like: Tensor, new: Tensor, *args: Any) -> Tensor:
    positions = strided.flat_positions(like, *args[:3])
    flat = views.reshape(old(), [like.size])
    updates = views.reshape(new, [new.size])
    return views.reshape(gather.scatter(flat, positions, updates, 0), like.shape)


def _written_part(like: Tensor, path: Path) -> Tensor:
    """A mask of the elements that a write at `path` reaches, through dtype views too."""

    def bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(f"i{dtype.itemsize}")

    steps = tuple(
        Step(op, (bits(args[0]),) if op is views.VIEW_DTYPE else args) for op, args in path
    )
    dtype = bits(like.dtype) if any(op is views.VIEW_DTYPE for op, _ in path) else np.dtype(bool)
    nothing = full(like.shape, 0, dtype, like.device)
    ones = full((), -1, shape_at(blank_like(nothing), steps).dtype, like.device)
    return cast(assigned(nothing, ones, steps), np.dtype(bool))


def _undo_windows(old: Tensor, new: Tensor, written: Tensor, *args: Any) -> Tensor:
    """Undoes a view that shows elements twice, whose unwritten copies must not be stored."""
    size, flat = old.size, views.reshape(old, [old.size])
    positions = strided.flat_positions(old, *args[:3])
    positions = hooks.xp.where(views.reshape(written, [written.size]), positions, size)
    longer = hooks.xp.concatenate([flat, full([1], 0, old.dtype, old.device)])
    stored = gather.scatter(longer, positions, views.reshape(new, [new.size]), 0)
    return views.reshape(call(views.SLICE, stored, [0], [size], [1]), old.shape)


_INVERSES: dict[Any, Any] = {
    views.SLICE: _undo_slice,
    views.GETITEM: lambda old, like, new, key: _undo_slice(
        old, like, new, *views.box_of(like.shape, key)[:3]
    ),
    views.TRANSPOSE: lambda old, like, new, axes: views.transpose(new, views.inverse_order(axes)),
    views.RESHAPE: lambda old, like, new, shape: views.reshape(new, like.shape),
    views.CONTIGUOUS: lambda old, like, new: new,
    views.VIEW_DTYPE: lambda old, like, new, dtype: bitcast(new, like.dtype),
    strided.RESTRIDE: _undo_restride,
}
PURE_FORMS[ASSIGN] = assigned
hooks.assign = assign
