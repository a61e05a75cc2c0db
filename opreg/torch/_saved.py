"""What a Function keeps for its backward. An overwritten tensor is an error only if it is read."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Final

import torch

from opreg._core.schema_info import map_leaves
from opreg.torch import _private

_OVERWRITTEN: Final = "modified by an inplace operation"


class Slot:
    """A tensor of the forward call. `index` is its place among the saved ones, if it has one."""

    __slots__ = ("dtype", "index", "shape")

    def __init__(self, shape: Sequence[Any], dtype: torch.dtype, index: int | None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.index = index


def outline(tensor: torch.Tensor | Slot) -> Slot:
    return Slot(tensor.shape, tensor.dtype, None)


def numbered(nest: Any) -> tuple[Any, list[torch.Tensor | None]]:
    """The nest with a Slot for each tensor, and those tensors. None is one that is overwritten."""
    tensors: list[torch.Tensor | None] = []

    def number(item: torch.Tensor | Slot) -> Slot:
        if isinstance(item, Slot) and item.index is None:
            return item
        tensors.append(None if isinstance(item, Slot) else item)
        return Slot(item.shape, item.dtype, len(tensors) - 1)

    return map_leaves(number, nest, (torch.Tensor, Slot)), tensors


def carries_grad(tensor: torch.Tensor | Slot) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def save(ctx: Any, tensors: Sequence[torch.Tensor | None]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.versions = [
        None if t is None or t.is_inference() else _private.version_of(t) for t in tensors
    ]


def saved_in(ctx: Any) -> Sequence[torch.Tensor | None]:
    """With None for one that has been overwritten."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if _OVERWRITTEN not in str(error):
            raise
    return list(map(_unless_overwritten, _private.raw_saved_tensors(ctx), ctx.versions))


def _unless_overwritten(raw: Any, version: int | None) -> torch.Tensor | None:
    if raw.data is None or _private.version_of(raw.data) != version:
        return None
    # By itself an output has no history, which only a second derivative needs.
    with contextlib.suppress(RuntimeError):
        return raw.unpack()  # type: ignore[no-any-return]
    return None if torch.is_grad_enabled() else raw.data
