"""Rules for views and slices, and for joining arrays."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from opreg._core.memory.indices import expand_key
from opreg._core.schema_info import leaves
from opreg._ir.nodes import Node
from opreg._symbolic import Sym
from opreg.torch._aten.dtypes import STAND_INS, buffered, moving, repeating
from opreg.torch._aten.table import RULES

RULES.rule("prim::detach")(torch.detach)
RULES.rule("prim::reshape")(torch.reshape)
RULES.rule("prim::transpose")(torch.permute)
RULES.rule("opreg::contiguous")(lambda x: x.contiguous())
RULES.rule("opreg::complex_part")(lambda x, imaginary: x.imag if imaginary else x.real)


@RULES.rule("prim::broadcast")
def _broadcast(x: Tensor, shape: Any) -> Tensor:
    if x.requires_grad and x.dtype in STAND_INS:  # ATen has no sum for the backward.
        return repeating(lambda x: x.expand(shape), x)
    return x.expand(shape)


@RULES.rule("prim::concatenate")
def _concatenate(arrays: list[Tensor], axis: int) -> Tensor:
    return moving(lambda *arrays: torch.cat(arrays, axis), *arrays)


def _is_plain_key(node: Node) -> bool:
    """Whether it steps forwards, and only cuts axes of a fixed size. ATen would guard on others."""
    x, key = node.args
    items = [item for item in expand_key(key, x.ndim) if item is not None]
    return not leaves(key, Sym) and all(
        (type(item) is slice and item == slice(None))
        or (type(size) is int and (type(item) is int or (item.step or 1) > 0))
        for item, size in zip(items, x.shape, strict=True)
    )


RULES.rule("opreg::getitem", when=_is_plain_key)(operator.getitem)


def _span(limit: Any, start: Any, size: Any, step: int) -> tuple[Any, Any, int] | None:
    """The elements as a rising slice. None if ATen would need a guard to see that it fits."""
    if known(size == 0):
        return 0, 0, 1
    reach = (size - 1) * abs(step)
    first = start if step > 0 else start - reach
    stop = first + reach + 1
    fits = known(first >= 0) and known(first <= stop) and known(stop <= limit)
    return (first, stop, abs(step)) if fits else None


def _places(like: Tensor, start: Any, size: Any, step: int) -> Tensor:
    return torch.arange(size, device=like.device).mul(step).add(start)


def _is_whole(limit: Any, size: Any, step: int) -> bool:
    return step == 1 and known(size == limit)


def _flipped(x: Tensor, axis: int) -> Tensor:
    return moving(lambda x: x.flip(axis), x)


def _cut(x: Tensor, axis: int, start: Any, size: Any, step: int) -> Tensor:
    span = _span(x.shape[axis], start, size, step)
    if span is None:
        return moving(lambda x: x.index_select(axis, _places(x, start, size, step)), x)
    part: Tensor = torch.ops.aten.slice.Tensor(x, axis, *span)
    return part if step > 0 else _flipped(part, axis)


@RULES.rule("prim::slice")
def _slice(x: Tensor, starts: Any, sizes: Any, steps: Any) -> Tensor:
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        if not _is_whole(x.shape[axis], size, step):
            x = _cut(x, axis, start, size, step)
    return x


def _updated(x: Tensor, update: Tensor, cuts: list[tuple[int, Any, Any, int]]) -> Tensor:
    axis, start, size, step = cuts[0]
    if cuts[1:]:
        update = _updated(_cut(x, *cuts[0]), update, cuts[1:])
    span = _span(x.shape[axis], start, size, step)
    if span is None or x.is_complex():  # ATen has no derivative of a complex `slice_scatter`.
        return x.index_copy(axis, _places(x, start, size, step), update)
    return x.slice_scatter(update if step > 0 else update.flip(axis), axis, *span)


@RULES.rule("prim::update_slice")
def _update_slice(x: Tensor, update: Tensor, starts: Any, steps: Any) -> Tensor:
    update = buffered(update)
    boxes = enumerate(zip(starts, update.shape, steps, strict=True))
    cuts = [(axis, *box) for axis, box in boxes if not _is_whole(x.shape[axis], *box[1:])]
    if not cuts:
        return update.clone()
    return moving(lambda x, update: _updated(x, update, cuts), x, update)
