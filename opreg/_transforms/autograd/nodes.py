"""What the tape holds. An *edge* is a node and the flat position of one of its outputs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from opreg._C import SavedTensor as SavedTensor
from opreg._core import Device, Op, Tensor
from opreg._core.schema_info import SchemaInfo, info_of
from opreg._errors import GradientError

if TYPE_CHECKING:
    from opreg._transforms.autograd.recompute import Seen

# A node is always made after its inputs' nodes, so falling order is a valid backward order.
_order = itertools.count()


class Node:
    __slots__ = ("edges", "order")

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self.edges = edges
        self.order = next(_order)


Edge = tuple[Node, int]


class Leaf(Node):
    """An autograd leaf (PyTorch's `AccumulateGrad`). No write to its Tensor may be taped."""

    __slots__ = ("outer", "reached", "tensor", "wanted")

    def __init__(self, tensor: Tensor, outer: Edge | None = None) -> None:
        super().__init__(())
        self.tensor = weakref.ref(tensor)
        self.outer = outer  # Inside a capture, the edge of the Tensor that it stands in for.
        # Whether a `grad` in that capture reached this node, and had it among its inputs.
        self.reached = self.wanted = False


class Entrance(Leaf):
    """Where a capture's gradients end at a Tensor with a history outside, which may be written."""

    __slots__ = ()


class Junction(Node):
    """Passes its gradient on, if it has an edge. It gives a value an edge that nothing shares."""

    __slots__ = ()


class Hidden(Node):
    """Leads to what a Composite closes over, for which its op's backward gives nothing."""

    __slots__ = ()


class Rule(Node):
    """Its gradients are `backward(node, gradients, wanted)`, where no one op's impl gives them."""

    __slots__ = ("backward",)

    def __init__(
        self, edges: Sequence[Edge | None], backward: Callable[..., Sequence[Any]]
    ) -> None:
        super().__init__(edges)
        self.backward = backward


def no_backward(op: Op, problem: str) -> GradientError:
    return GradientError(f"no backward can pass through {op.name}: {problem}")


def blocked(op: Op, edges: Sequence[Edge | None], problem: str) -> Rule:
    """A node that refuses any backward."""

    def refuse(*_: Any) -> NoReturn:
        raise no_backward(op, problem)

    return Rule(edges, refuse)


class Call(Node):
    """One op call, as its functional form. `edges` has an entry for each Tensor argument.

    A further, last edge may lead to a `Hidden`.
    """

    __slots__ = (
        *("device", "impl", "info", "op", "outputs", "owns_outputs", "problem", "seen", "values"),
    )

    def __init__(
        self,
        op: Op,
        values: list[Any],
        edges: Sequence[Edge | None],
        device: Device,
        outputs: list[Any],
        info: SchemaInfo | None = None,
        impl: Any = None,
    ) -> None:
        """A caller that has the op's `info` at hand gives it, and the Autograd impl with it."""
        self.edges = edges
        self.order = next(_order)
        self.op = op
        self.info = info or info_of(op)
        self.impl: Any = impl if info else op._impl("Autograd")
        # These two have a `SavedTensor` for each Tensor.
        self.values = values
        self.outputs = outputs
        self.device = device
        self.owns_outputs = True  # False if their history is elsewhere, and does not lead here.
        self.problem: str | None = None  # Why no backward may pass.
        self.seen: Seen | None = None  # Of a Composite that the backward runs again.
