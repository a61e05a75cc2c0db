"""What stands for a Tensor that differs among the elements of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg._core import Tensor
from opreg._ir.nodes import Value


class Batched:
    """One value for each element. `like` is what the function sees of it."""

    __slots__ = ("_compute", "data", "device", "dtype", "elements", "like", "shape", "total")

    def __init__(self, data: Tensor, elements: list[Tensor] | None = None) -> None:
        self.data = data  # A Tensor of the parent, with the batch as its first axis.
        self.elements = elements  # What a loop stacked, in the layouts that it got them in.
        self.total: Tensor | None = None  # The sum over the batch, where that came for free.
        self.shape, self.dtype, self.device = data.shape[1:], data.dtype, data.device
        self.like = Value(self.shape, self.dtype, self.device)

    @classmethod
    def deferred(cls, total: Tensor, compute: Callable[[], Tensor]) -> Batched:
        """One whose `data` is computed on first use, as often only its `total` is wanted."""
        self = cls.__new__(cls)
        self.total, self._compute, self.elements = total, compute, None
        self.shape, self.dtype, self.device = total.shape, total.dtype, total.device
        self.like = Value(self.shape, self.dtype, self.device)
        return self

    _compute: Callable[[], Tensor]

    def __getattr__(self, name: str) -> Tensor:
        if name != "data":
            raise AttributeError(name)
        self.data = self._compute()
        return self.data


class Ragged:
    """Elements whose sizes data decides, as that of `x[x > 0]`. Each call on them is a loop."""

    __slots__ = ("device", "dtype", "elements", "like", "shape")

    def __init__(self, elements: list[Tensor], shape: tuple[Any, ...]) -> None:
        self.elements = elements
        self.shape, self.dtype, self.device = shape, elements[0].dtype, elements[0].device
        self.like = Value(self.shape, self.dtype, self.device)


VARYING = (Batched, Ragged)
