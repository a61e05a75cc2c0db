"""What stands for a Tensor that differs among the elements of a batch."""

from __future__ import annotations

from typing import Any

from opreg._core import Tensor
from opreg._ir.nodes import Value


class Batched:
    """One value for each element. `like` is what the function sees of it."""

    __slots__ = ("data", "device", "dtype", "elements", "like", "shape")

    def __init__(self, data: Tensor, elements: list[Tensor] | None = None) -> None:
        self.data = data  # A Tensor of the parent, with the batch as its first axis.
        self.elements = elements  # What a loop stacked, in the layouts that it got them in.
        self.shape, self.dtype, self.device = data.shape[1:], data.dtype, data.device
        self.like = Value(self.shape, self.dtype, self.device)


class Ragged:
    """Elements whose sizes data decides, as that of `x[x > 0]`. Each call on them is a loop."""

    __slots__ = ("device", "dtype", "elements", "like", "shape")

    def __init__(self, elements: list[Tensor], shape: tuple[Any, ...]) -> None:
        self.elements = elements
        self.shape, self.dtype, self.device = shape, elements[0].dtype, elements[0].device
        self.like = Value(self.shape, self.dtype, self.device)


VARYING = (Batched, Ragged)
