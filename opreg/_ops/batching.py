"""What the Vmap impls of built-in ops share. A batched Tensor has the batch as its first axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg._core import Tensor, call
from opreg._core.memory.views import Path, Step


class StepRule:
    """The Vmap impl of a view step. A write through the step needs its `arguments` too."""

    def __init__(self, arguments: Callable[..., tuple[Any, ...]]) -> None:
        """`arguments(size, *args)` are those that do the same to each element of a batch."""
        self.arguments = arguments

    def __call__(self, ctx: Any, x: Tensor, *args: Any) -> Any:
        return call(ctx.op, x, *self.arguments(ctx.size, *args))


UNCHANGED_STEP = StepRule(lambda size, *args: args)


def batched_path(path: Path, size: Any) -> Path:
    """The steps that take from a batch what `path` takes from each element."""
    return tuple(Step(op, op._python_of("Vmap").arguments(size, *args)) for op, args in path)
