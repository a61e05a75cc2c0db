"""Chooses the free axis, if any, along which each dimension of a mesh splits a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg._core.axes import Labels
from opreg.torch import _private
from opreg.torch._tracing import example_of


class Operand(NamedTuple):
    tensor: Any  # A DTensor.
    labels: Labels
    is_written: bool


class Split(NamedTuple):
    label: str
    shard: Any  # The placement of an operand that is split so.


Splits = Sequence[Split | None]  # One for each dimension of the mesh.


def placements_for(splits: Splits, labels: Labels, is_result: bool = False) -> tuple[Any, ...]:
    """An operand that lacks a split axis is needed whole, and such a result is a sum."""
    from torch.distributed.tensor import Partial, Replicate

    def place(split: Split | None) -> Any:
        if split is not None and split.label in labels:
            return _private.shard_like(split.shard, labels.index(split.label))
        return Partial() if split is not None and is_result else Replicate()

    return tuple(map(place, splits))


def choose_splits(operands: Sequence[Operand], mesh_ndim: int) -> Splits:
    """Those that move the least data. They rest on global shapes alone, so all ranks agree."""
    splits = [_cheapest(operands, dim) for dim in range(mesh_ndim)]

    def is_as_given(label: str) -> bool:
        wanted = [split if split and split.label == label else None for split in splits]
        given = ([_split_of(each, dim) for dim in range(mesh_ndim)] for each in operands)
        return any(wanted == [s if s and s.label == label else None for s in row] for row in given)

    # A strided shard has its meaning only beside the other shards of that axis.
    return [
        None if s and _private.is_strided_shard(s.shard) and not is_as_given(s.label) else s
        for s in splits
    ]


def _split_of(operand: Operand, dim: int) -> Split | None:
    placement = operand.tensor.placements[dim]
    if not (placement.is_shard() or _private.is_strided_shard(placement)):
        return None
    label = operand.labels[placement.dim]
    return None if label is None else Split(label, _private.shard_like(placement, 0))


def _cheapest(operands: Sequence[Operand], dim: int) -> Split | None:
    def cost(split: Split | None) -> int:
        total = 0
        for tensor, labels, is_written in operands:
            placement = tensor.placements[dim]
            if (placement,) != placements_for([split], labels):
                trips = (not placement.is_replicate()) + is_written
                total += trips * tensor.itemsize * math.prod(map(example_of, tensor.shape))
        return total

    options = list(dict.fromkeys(filter(None, (_split_of(each, dim) for each in operands))))
    return min([*options, None], key=cost) if options else None
