"""Rules that move elements by index.

Each checks its indices itself. ATen's kernels skip that for an empty result, and Inductor's wrap a
negative index.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg._errors import IndexingError
from opreg.torch._aten.asserting import check
from opreg.torch._aten.dtypes import (
    accumulator,
    buffered,
    by_parts,
    cast,
    moving,
    repeating,
    stand_in,
)
from opreg.torch._aten.table import RULES


def checked(indices: Tensor, size: Any, may_wrap: bool = False) -> Tensor:
    """The int64 indices, which raise unless all are in bounds."""
    inside = (indices >= (-size if may_wrap else 0)) & (indices < size)
    which = f"of size {size}" if type(size) is int else "of its array"
    check(inside, IndexingError, f"An index is out of bounds for an axis {which}.")
    # Compiled code may read before it checks, and an error among its threads ends the process.
    return torch.where(inside, indices, 0)


@RULES.rule("prim::take")
def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    places = checked(indices, x.shape[axis])
    return repeating(lambda x: x.index_select(axis, places), x)


@RULES.rule("opreg::index")
def _index(x: Tensor, indices: list[Tensor], axis: int) -> Tensor:
    indices = [cast(index, torch.int64) for index in indices]
    # NumPy checks an array's indices only if something is picked, and an integer always.
    spread = torch.broadcast_tensors(*indices) if len(indices) > 1 else indices
    key = [
        checked(whole if index.ndim else index, size, may_wrap=True)
        for index, whole, size in zip(indices, spread, x.shape[axis:], strict=False)
    ]
    return repeating(lambda x: torch.ops.aten.index.Tensor(x, [*[None] * axis, *key]), x)


@RULES.rule("opreg::take")
def _take_any(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return _index(x, [indices], axis).contiguous()


@RULES.rule("prim::scatter")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """By a gather, as ATen's scatters let any of equal indices win, and give all a gradient."""
    size = x.shape[axis]
    news = torch.arange(indices.shape[0], device=x.device) + size
    sources = torch.arange(size, device=x.device)
    sources = sources.scatter_reduce(0, checked(indices, size), news, "amax")
    return moving(lambda *both: torch.cat(both, axis).index_select(axis, sources), x, updates)


@RULES.rule("prim::scatter_add")
def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    places = checked(indices, x.shape[axis])
    working = accumulator(x.dtype) if x.is_floating_point() else stand_in(x.dtype)

    def add(x: Tensor, updates: Tensor) -> Tensor:
        return x.index_add(axis, places, buffered(updates))

    if x.is_complex():
        return by_parts(add)(x, updates)
    return cast(add(cast(x, working), cast(updates, working)), x.dtype)


@RULES.rule("prim::nonzero")
def _nonzero(mask: Tensor) -> Tensor:
    return torch.nonzero(mask).squeeze(1)
