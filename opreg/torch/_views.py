"""The built-in views as torch views, for results and writes that must share their base's memory.

PyTorch has no negative strides, so a step that reverses an axis gives a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.memory.indices import expand_key
from opreg._core.memory.views import Path, Step
from opreg._core.schema_info import leaves
from opreg._errors import IndexingError
from opreg._ops import views
from opreg._ops.strided import RESTRIDE
from opreg._symbolic import known
from opreg.torch import _private
from opreg.torch._arrays import torch_dtype
from opreg.torch._aten.dtypes import buffered
from opreg.torch._storages import shares_storage
from opreg.torch._tracing import is_recording

_SLICE: Final = torch.ops.aten.slice.Tensor


def _slice(x: torch.Tensor, starts: Any, sizes: Any, steps: Any) -> torch.Tensor:
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        first = start if step > 0 else start + (size - 1) * step
        stop = first + size * abs(step)
        x = _SLICE(
            x,
            axis,
            first,
            stop if abs(step) == 1 else torch.sym_min(stop, x.shape[axis]),
            abs(step),
        )
        x = x.flip(axis) if step < 0 else x
    return x if x.ndim else x[...]


def _getitem(x: torch.Tensor, key: tuple[Any, ...]) -> torch.Tensor:
    """Python's own indexing takes no integer that the data decides."""
    view, axis = x, 0
    for item in expand_key(key, x.ndim):
        if item is None:
            view = view.unsqueeze(axis)
        elif type(item) is not slice:
            view, axis = view.select(axis, item), axis - 1
        elif item.step is not None and item.step < 0:
            # Element i is element -1 - i of the flipped axis, for an i of either sign.
            ends = [None if end is None else -1 - end for end in (item.start, item.stop)]
            view = _SLICE(view.flip(axis), axis, *ends, -item.step)
        elif not (item.start is item.stop is item.step is None):
            view = _SLICE(view, axis, item.start, item.stop, item.step or 1)
        axis += 1
    return x[...] if view is x else view


def _view_dtype(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    target = torch_dtype(dtype)
    if target is x.dtype:
        return x[...]
    x = x.detach().resolve_conj().resolve_neg()
    if target.itemsize != x.itemsize:
        ratio = max(target.itemsize // x.itemsize, 1)
        if known(x.shape[-1] == 1):  # NumPy overlooks the stride of one element.
            x = x.select(-1, 0).unsqueeze(-1)
        if x.stride(-1) != 1 or any(n % ratio for n in (*x.stride()[:-1], x.storage_offset())):
            flat = x.clone(memory_format=torch.contiguous_format).view(-1).view(target)
            return flat.view(*x.shape[:-1], x.shape[-1] * x.itemsize // target.itemsize)
    return x.view(target)


def _restride(x: torch.Tensor, shape: Any, moves: Any, start: Any, writeable: bool) -> torch.Tensor:
    if any(size == 0 for size in shape):
        return x.reshape(-1)[:0].reshape(shape)
    for axis, limit in enumerate(x.shape):
        spans = [move[axis] * (size - 1) for size, move in zip(shape, moves, strict=True)]
        low, high = (start[axis] + sum(pick(span, 0) for span in spans) for pick in (min, max))
        if low < 0 or high >= limit:
            raise IndexingError(
                f"a strided view of shape {tuple(shape)} reaches outside an array of shape "
                f"{tuple(x.shape)}. Take it from the whole array."
            )
    # `as_strided` rests on a layout, which a compiler or a batch may change. Its backward also
    # spreads a gradient over all the elements of an expanded tensor that share a place.
    if (is_recording() and not writeable) or _private.in_functorch() or 0 in x.stride():
        return _gathered(x, shape, moves, start)
    strides = [_dot(move, x.stride()) for move in moves]
    flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset = x.storage_offset() + _dot(start, x.stride())
    offset += sum(strides[axis] * (shape[axis] - 1) for axis in flipped)
    view = x.as_strided(shape, [*map(abs, strides)], offset)
    return view.flip(flipped) if flipped else view


def _dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return sum(i * j for i, j in zip(a, b, strict=True))


def _gathered(x: torch.Tensor, shape: Any, moves: Any, start: Any) -> torch.Tensor:
    counts = [
        torch.arange(size, device=x.device).view(size, *[1] * (len(shape) - axis - 1))
        for axis, size in enumerate(shape)
    ]
    key = [first + _dot(counts, [move[axis] for move in moves]) for axis, first in enumerate(start)]
    return x[tuple(key)].expand(shape)


STEPS: Final[dict[Op, Callable[..., torch.Tensor]]] = {
    views.TRANSPOSE: lambda x, axes: x.permute(axes),
    views.RESHAPE: lambda x, shape: x.reshape(shape),
    views.CONTIGUOUS: lambda x: x.contiguous()[...],
    views.BROADCAST: lambda x, shape: x.expand(shape),
    views.SLICE: _slice,
    views.GETITEM: _getitem,
    views.VIEW_DTYPE: _view_dtype,
    views.COMPLEX_PART: lambda x, imaginary: x.imag if imaginary else x.real,
    views.DETACH: lambda x: x.detach(),
    RESTRIDE: _restride,
}


def follow(x: torch.Tensor, path: Path) -> torch.Tensor:
    for op, args in path:
        x = STEPS[op](x, *args)
    return x


def reverses(step: Step) -> bool:
    """Whether the step may walk an axis backwards. Its arguments are those of a graph."""
    op, args = step
    if op is views.GETITEM:
        return any(type(item) is slice and (item.step or 1) < 0 for item in args[0])
    if op is RESTRIDE:
        return not all(known(n >= 0) for move in args[1] for n in move)
    return op is views.SLICE and any(n < 0 for n in args[2])


def can_write_through(step: Step) -> bool:
    """Whether the step gives a view wherever PyTorch runs it, or else is a reshape."""
    is_plain = step.op not in (views.BROADCAST, views.VIEW_DTYPE, RESTRIDE)
    return is_plain and not reverses(step)


def assign(x: torch.Tensor, value: torch.Tensor, path: Path) -> None:
    """`opreg::assign`, at a path that it `can_write_through` and with no cast."""
    copies = []
    for op, args in path:
        view = STEPS[op](x, *args)
        if op._may_copy and not shares_storage(view, x):
            copies.append((x, view))
        x = view
    if shares_storage(value, x):
        if _layout(value) == _layout(x) and not copies:
            return
        value = value.clone()
    value = buffered(value)
    x.copy_(value.reshape(value.shape[value.ndim - x.ndim :]) if value.ndim > x.ndim else value)
    for parent, view in reversed(copies):
        parent.copy_(view.view(parent.shape))


def _layout(x: torch.Tensor) -> list[Any]:
    """Comparing two makes no guard on a symbolic size."""
    layout = [*x.shape, *x.stride(), x.storage_offset()]
    return [*map(str, layout)] if leaves(layout, torch.SymInt) else layout
