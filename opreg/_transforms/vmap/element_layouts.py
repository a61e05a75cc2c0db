"""Answers questions about the layout of one element of a batch."""

from __future__ import annotations

from typing import Any

from opreg._context import context
from opreg._core import Op, Tensor
from opreg._core.memory.layout import (
    Order,
    inverse_order,
    is_dense,
    is_surely_contiguous,
    order_of,
    phantom,
    strides_of,
)
from opreg._core.memory.overlap import overlaps_itself
from opreg._ir.layouts import Layouts
from opreg._ir.nodes import Node, Value
from opreg._ir.sources import Source
from opreg._ops.basics import copy
from opreg._ops.views import getitem, transpose
from opreg._transforms.transform import is_recording


class ElementLayouts:
    """How each value would lie in memory in a loop, which decides whether a `reshape` aliases.

    The batch may lie otherwise, so this keeps the calls on one element, with no data.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._examples: list[Source] = []
        self._given: set[Value] = set()
        self._unasked: list[tuple[Value, Tensor]] = []
        self._shared: dict[int, Value] = {}
        self._enclosing = context.get()
        self.layouts = Layouts(self._nodes, self._examples)

    def add_example(self, like: Value, example: Tensor) -> None:
        index = len(self._examples)
        self._given.add(like)
        self._examples.append(Source(index, "", example, example, like, enclosing=self._enclosing))

    def add_result(self, like: Value, first: Tensor) -> None:
        """Of a custom kernel. To ask a capture for its layout adds a check, so that can wait."""
        if is_recording():
            self._unasked.append((like, first))
        else:
            self.add_example(like, first)

    def strides(self, like: Value) -> tuple[int, ...] | None:
        if (strides := self.layouts.strides(like)) is not None or not self._unasked:
            return strides
        while self._unasked:
            self.add_example(*self._unasked.pop())
        self.layouts.forget_unproven()
        return self.layouts.strides(like)

    def value_of(self, shared: Tensor) -> Value:
        if id(shared) not in self._shared:
            like = self._shared[id(shared)] = Value(shared.shape, shared.dtype, shared.device)
            self.add_example(like, shared)
        return self._shared[id(shared)]

    def add_call(self, op: Op, values: list[Any], outputs: list[Any]) -> None:
        self._nodes.append(Node(op, values, outputs, ""))

    def in_order(self, like: Value, elements: list[Tensor]) -> list[Tensor]:
        """Parts of a batch, or copies of them, in the order that `like` has, or else dense."""
        if not like.shape or like in self._given:
            return elements
        order = None
        if not self.layouts.is_contiguous(like):
            if (strides := self.layouts.strides(like)) is None:
                return [x if is_surely_contiguous(x) else copy(x, "K") for x in elements]
            wanted = phantom(like.shape, like.dtype, strides)
            order = order_of(wanted.shape, strides)
            if overlaps_itself(wanted) or (
                not is_dense(wanted) and order == _order_of(elements[0])
            ):
                return elements
        return [_dense(element, order) for element in elements]


def first_as_dense(batch: Tensor) -> Tensor:
    """The first element, without the gaps that a batch inside its axes leaves."""
    first = getitem(batch, (0, ...))
    return first if is_surely_contiguous(first) else copy(first, "K")


def _order_of(tensor: Tensor) -> Order | None:
    return order_of([int(size) for size in tensor.shape], strides_of(tensor))


def _dense(tensor: Tensor, order: Order | None) -> Tensor:
    turned = tensor if order is None else transpose(tensor, list(order))
    if is_surely_contiguous(turned):
        return tensor
    return copy(turned) if order is None else transpose(copy(turned), inverse_order(order))
