"""A program as one flat list of calls, each with what it aliases and writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

_ANY_SIZE = 3  # Stands for a size with no example. PyTorch would take 0 or 1 for a constant.


@dataclass(eq=False)
class Step:
    """One call. It has no function if it is an input or a part of the model's state."""

    fn: Callable[..., Any] | None
    args: Any = ()  # With Steps in place of their values.
    like: Any = None  # PyTorch's result, with fake tensors.
    base: Step | None = None  # That of which the result is a view.
    undo: Callable[..., Any] | None = None  # Set if a layout decided that it is one.
    may_view: bool = False  # A layout decided that it is a copy, which a size of 1 can overturn.
    by_layout: bool = False  # Inputs that lie otherwise could overturn either.
    writes: list[Step] = field(default_factory=list)
    name: str = ""
    source: str = ""  # The model's "file:line".
    no_grad: bool = False

    @property
    def root(self) -> Step:
        step = self
        while step.base is not None:
            step = step.base
        return step


def hint(size: Any) -> Any:
    """The example's value of one of PyTorch's sizes, or None if data decides it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def some_value(size: Any) -> int:
    return _ANY_SIZE if hint(size) is None else int(hint(size))


def laid_out(like: Any) -> torch.Tensor:
    sizes, strides = ([*map(some_value, each)] for each in (like.shape, like.stride()))
    return torch.empty_strided(sizes, strides, device="meta")


def is_view(result: Any, x: Any) -> bool:
    """Whether an op that copies only when it must, such as `reshape` or `to`, gave a view."""
    if result.dtype != x.dtype:
        return False
    wanted = laid_out(result)
    try:
        view = laid_out(x).view(wanted.shape)
    except RuntimeError:
        return False
    axes = zip(view.shape, view.stride(), wanted.stride(), strict=True)
    return all(size < 2 or have == want for size, have, want in axes)


def always_views(result: Any, x: Any) -> bool:
    """Whether a reshape is a view in any layout, as it is if it can be one with gaps everywhere."""
    gapped = torch.empty([some_value(size) + 1 for size in x.shape], device="meta")
    try:
        gapped[(slice(1, None),) * x.ndim].view(laid_out(result).shape)
    except RuntimeError:
        return False
    return True


def memory_order(like: Any) -> list[int] | None:
    """The axes from the longest stride to the shortest. None if there are gaps or overlaps."""
    tensor = laid_out(like)
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return order if tensor.permute(order).is_contiguous() else None
