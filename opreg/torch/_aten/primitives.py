"""Rules for the primitives."""

from __future__ import annotations

from typing import Any

import torch

from opreg._errors import RequirementError
from opreg.torch import _private
from opreg.torch._arrays import torch_dtype
from opreg.torch._aten.table import RULES


def _divide(x: Any, y: Any) -> Any:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _require(condition: Any, message: str) -> None:
    if condition is False:
        raise RequirementError(message)
    _private.check(condition, lambda: message)


def _slice(x: Any, starts: Any, sizes: Any, steps: Any) -> Any:
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        if step < 0:
            x, start, step = x.flip(axis), x.shape[axis] - 1 - start, -step
        x = torch.ops.aten.slice(x, axis, start, start + size * step, step)
    return x


def _update_slice(x: Any, update: Any, starts: Any, steps: Any, axis: int = 0) -> Any:
    if axis == x.ndim:
        return update.clone()
    start, step = starts[axis], steps[axis]
    if step < 0:
        start, step = start + (update.shape[axis] - 1) * step, -step
        update = update.flip(axis)
    stop = start + update.shape[axis] * step
    part = torch.ops.aten.slice(x, axis, start, stop, step)
    inner = _update_slice(part, update, starts, steps, axis + 1)
    return torch.slice_scatter(x, inner, axis, start, stop, step)


def _prod(x: Any, axes: Any) -> Any:
    for axis in reversed(axes):
        x = x.prod(axis, dtype=x.dtype)
    return x if axes else x.clone()


_PLAIN: dict[str, Any] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": _divide,
    "fmod": torch.fmod,
    "power": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "less": torch.lt,
    "equal": torch.eq,
    "where": torch.where,
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_xor": torch.bitwise_xor,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "floor": torch.floor,
    "rint": torch.round,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "arctan": torch.atan,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "matmul": torch.matmul,
    "detach": torch.detach,
    "reshape": torch.reshape,
    "transpose": torch.permute,
    "concatenate": torch.cat,
    "broadcast": lambda x, shape: x.expand(shape),
    "item": lambda x: x.item(),
    "require": _require,
    "slice": _slice,
    "update_slice": _update_slice,
    "nonzero": lambda mask: torch.nonzero(mask).squeeze(1),
    "argsort": lambda x, axis: torch.argsort(x, dim=axis, stable=True),
    "cumsum": lambda x, axis: torch.cumsum(x, axis, dtype=x.dtype),
    "reduce_sum": lambda x, axes: x.sum(axes, dtype=x.dtype) if axes else x.clone(),
    "reduce_max": lambda x, axes: x.amax(axes) if axes else x.clone(),
    "reduce_prod": _prod,
    "convert": lambda x, dtype: x.to(torch_dtype(dtype), copy=True),
    "bitcast": lambda x, dtype: x.clone(memory_format=torch.contiguous_format).view(
        torch_dtype(dtype)
    ),
    "scalar": lambda v, dtype, place: torch.full((), v, dtype=torch_dtype(dtype), device=place),
    "iota": lambda size, dtype, place: torch.arange(size, device=place).to(torch_dtype(dtype)),
    "take": lambda x, indices, axis: x.index_select(axis, indices),
    "scatter": lambda x, indices, updates, axis: x.index_copy(axis, indices, updates),
    "scatter_add": lambda x, indices, updates, axis: x.index_add(axis, indices, updates),
}
for _name, _rule in _PLAIN.items():
    RULES.rule(f"prim::{_name}")(_rule)
RULES.rule("opreg::to")(lambda x, place: x.clone())
