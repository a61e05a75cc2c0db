"""`assign` in primitives: the new value of a base, found by undoing each view in turn."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_like, call
from opreg._core.memory.layout import inverse_order
from opreg._core.memory.overlap import path_overlaps_itself
from opreg._core.memory.views import Path, Step, follow_tensor, shape_at
from opreg._errors import UnsupportedError
from opreg._ops import gather, strided, views
from opreg._ops.basics import bitcast, cast, convert, full, iota
from opreg._ops.protocol import np_protocol
from opreg._ops.writes import ASSIGN, UPDATE_SLICE
from opreg._symbolic import same_shape


def assigned(x: Tensor, value: Tensor, path: Path) -> Tensor:
    """What `x` holds after `assign`, by pure ops alone: each step is undone in turn."""
    shapes = [x]
    for step in path:
        shapes.append(shape_at(abstract_like(shapes[-1]), (step,)))
    target = shapes[-1]
    new = cast(value, target.dtype)
    if new.ndim > target.ndim:
        new = views.reshape(new, new.shape[new.ndim - target.ndim :])
    if not same_shape(new.shape, target.shape):
        new = views.broadcast(new, target.shape)
    for depth, (op, args) in reversed(list(enumerate(path))):
        if op not in _INVERSES:
            raise UnsupportedError(
                f"a write through {op.name} has no form in primitives: write to a copy of that view"
            )
        if depth + 1 < len(path) and path_overlaps_itself(path[depth : depth + 1]):
            written = _written_part(shapes[depth + 1 :], path[depth + 1 :])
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


def _undo_complex_part(old: Any, like: Tensor, new: Tensor, imaginary: bool) -> Tensor:
    # By bits, since arithmetic on the parts would turn an infinity into a NaN.
    pairs = _in_pieces(old(), new.dtype)
    column = views.reshape(new, [new.size, 1])
    pairs = call(UPDATE_SLICE, pairs, column, [0, int(imaginary)], [1, 1])
    return views.reshape(_read_as(pairs, like.dtype), like.shape)


def _read_as(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x.dtype == dtype else bitcast(x, dtype)


def _in_pieces(x: Tensor, piece: np.dtype[Any]) -> Tensor:
    """A row for each element of `x`, which holds its bytes read as `piece`."""
    return _read_as(views.reshape(x, [x.size, 1]), piece)


def _bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Integers of the same size, unless there are none or a later step may need a complex."""
    return dtype if dtype.kind == "c" or dtype.itemsize > 8 else np.dtype(f"i{dtype.itemsize}")


def _written_part(shapes: list[Tensor], path: Path) -> Tensor:
    """A mask of what a write at `path` reaches, with a row for each element of `shapes[0]`.

    A view of a smaller dtype can write part of an element, so a row has a column for each part.
    """
    like = shapes[0]
    if all(shape.dtype == like.dtype for shape in shapes):
        piece = dtype = np.dtype(bool)
        path = tuple(step for step in path if step.op is not views.VIEW_DTYPE)
    else:
        piece = np.dtype(f"i{min(8, *(shape.dtype.itemsize for shape in shapes))}")
        dtype = _bits(like.dtype)
        path = tuple(
            Step(op, (_bits(args[0]),) if op is views.VIEW_DTYPE else args) for op, args in path
        )
    nothing = full(like.shape, 0, dtype, like.device)
    reached = shape_at(abstract_like(nothing), path).dtype
    ones = _read_as(full([reached.itemsize // piece.itemsize], -1, piece, like.device), reached)
    return cast(_in_pieces(assigned(nothing, ones, path), piece), np.dtype(bool))


def _undo_windows(old: Tensor, new: Tensor, written: Tensor, *args: Any) -> Tensor:
    """Undoes a view that shows elements twice, whose unwritten copies must not be stored."""
    parts, piece = written.shape[1], old.dtype
    positions = views.reshape(strided.flat_positions(old, *args[:3]), [new.size, 1])
    if parts > 1:
        piece = np.dtype(f"i{old.dtype.itemsize // parts}")
        positions = positions * parts + iota(parts, np.int64, old.device)
    size = old.size * parts
    flat = views.reshape(_in_pieces(old, piece), [size])
    # What was not written goes to one spare place past the end.
    longer = np_protocol.concatenate([flat, full([1], 0, piece, old.device)])
    positions = views.reshape(np_protocol.where(written, positions, size), [written.size])
    updates = views.reshape(_in_pieces(new, piece), [written.size])
    stored = call(views.SLICE, gather.scatter(longer, positions, updates, 0), [0], [size], [1])
    return views.reshape(_read_as(views.reshape(stored, [old.size, parts]), old.dtype), old.shape)


_INVERSES: dict[Any, Any] = {
    views.SLICE: _undo_slice,
    views.GETITEM: lambda old, like, new, key: _undo_slice(
        old, like, new, *views.box_of(like.shape, key)[:3]
    ),
    views.TRANSPOSE: lambda old, like, new, axes: views.transpose(new, inverse_order(axes)),
    views.RESHAPE: lambda old, like, new, shape: views.reshape(new, like.shape),
    views.CONTIGUOUS: lambda old, like, new: new,
    views.VIEW_DTYPE: lambda old, like, new, dtype: bitcast(new, like.dtype),
    views.COMPLEX_PART: _undo_complex_part,
    strided.RESTRIDE: _undo_restride,
}
ASSIGN._pure_form = assigned
