"""The Vmap rules that follow from a built-in op's facts and from its schema."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opreg._core import Op, Tensor, call
from opreg._core.schema_info import (
    info_of,
    leaves,
    map_arguments,
    map_leaves,
    map_tensors,
    tensors_in,
)
from opreg._ops.views import with_batch, with_rank


def rule_from_facts(op: Op, flags: dict[str, Any]) -> Callable[..., Any] | None:
    """`flags` are those of `ctx.batched`."""
    if op._stacked:
        return _stacked
    if op._elementwise:
        return _elementwise
    info = info_of(op)
    has_axes = op._builtin and not {"axis", "axes"}.isdisjoint(info.names)
    if has_axes and not any(leaves([flags[info.names[i]] for i in info.tensor_at[1:]], bool)):
        return _along_axes
    return None


def _map_operands(fn: Callable[[Tensor, bool], Any], ctx: Any, values: Sequence[Any]) -> list[Any]:
    info = info_of(ctx.op)
    flags = iter(
        leaves(
            [getattr(ctx.batched, info.names[i]) for i in info.tensor_at if values[i] is not None],
            bool,
        )
    )
    return map_arguments(lambda tensor: fn(tensor, next(flags)), info, values)


def _stacked(ctx: Any, *values: Any) -> Any:
    batches = _map_operands(lambda x, flag: with_batch(x, flag, ctx.size), ctx, values)
    rank = max(batch.ndim for batch in tensors_in(batches)) - 1
    return call(ctx.op, *map_tensors(lambda batch: with_rank(batch, rank), batches))


def _elementwise(ctx: Any, *values: Any) -> Any:
    ranks = _map_operands(lambda x, flag: x.ndim - flag, ctx, values)
    rank = max(leaves([ranks[i] for i in info_of(ctx.op).tensor_at], int))
    return call(
        ctx.op, *_map_operands(lambda x, flag: with_rank(x, rank) if flag else x, ctx, values)
    )


def _along_axes(ctx: Any, first: Any, *rest: Any) -> Any:
    """For an op that works along named axes of its first argument, and shares any others."""
    info = info_of(ctx.op)
    flags = iter(leaves(getattr(ctx.batched, info.names[0]), bool))
    values = [map_tensors(lambda x: with_batch(x, next(flags), ctx.size), first), *rest]
    for at, name in enumerate(info.names):
        if name in ("axis", "axes"):
            values[at] = map_leaves(lambda axis: axis + (axis >= 0), values[at], int)
    return call(ctx.op, *values)
