"""Values, nodes and blocks. None changes once its capture has ended, so graphs may share them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg._C import untrack
from opreg._core import CPU, Array, Device, Op, Shape
from opreg._core.describe import describe
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.stack import GradMode
from opreg._ops.functional_forms import VIEWS
from opreg._symbolic import Sym

Errstate = tuple[tuple[str, str], ...]  # The keywords of an `np.errstate`.


class Value:
    """An array in a graph: an input, a parameter, a constant or an output of a node."""

    __slots__ = ("constant", "device", "dtype", "shape")

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], device: Device, constant: Array | None = None
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.constant = constant  # Read-only, and on the host whatever `device` says.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<Value {describe(self)}>"


class Passed:
    """An input that is no array and goes to the ops as it is: a `np.random.Generator`."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Node:
    """One call of an op that writes nothing.

    `args` and `kwargs` have a `Value` for each tensor, and may hold symbolic numbers. `outputs`
    has an entry for each return: a `Value`, a list of them, None, or a number. `source` is the
    user's "file:line". No gradient is recorded for a node with `no_grad`. `errstate` has the
    pairs of kind and mode that an `np.errstate` inside the function set for the call.
    """

    __slots__ = ("_grad_mode", "_values", "errstate", "op", "outputs", "source")

    def __init__(
        self,
        op: Op,
        values: Sequence[Any],
        outputs: Sequence[Any],
        source: str,
        grad_mode: GradMode = True,
        errstate: Errstate = (),
    ) -> None:
        self.op = op
        self._values = values
        self.outputs = tuple(outputs)
        self.source = source
        self._grad_mode = grad_mode
        self.errstate = errstate
        if op._builtin or op.original._builtin:
            # Such a node is plain data and in no cycle. Left to the collector, the full passes
            # over a large graph would cost half as much again as building it.
            untrack(self, (values, self.outputs), Value)
        elif not info_of(op._original or op).has_others:
            untrack(values, self.outputs, Value)

    @property
    def no_grad(self) -> bool:
        return not self._grad_mode

    @property
    def args(self) -> tuple[Any, ...]:
        return info_of(self.op).split(self._values)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        kwargs = info_of(self.op).split(self._values)[1]
        if self.op._original is not None and kwargs[VIEWS] is None:
            del kwargs[VIEWS]
        return kwargs

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The Values among `args` and `kwargs`, in order."""
        return tuple(operands(self))

    @property
    def _traps(self) -> bool:
        """Whether it must raise on a floating-point error, which only NumPy's own kernel sees."""
        if not any(mode == "raise" for _, mode in self.errstate):
            return False
        return device_of(self) is CPU and not info_of(self.op).is_view_step

    @property
    def _has_effect(self) -> bool:
        """Whether it must run even if nothing reads its outputs."""
        return self.op.effectful or (bool(self.errstate) and self._traps)

    def _with(self, op: Op, values: Sequence[Any], outputs: Sequence[Any]) -> Node:
        """Another call, made at the same line and under the same settings."""
        return Node(op, values, outputs, self.source, self._grad_mode, self.errstate)

    def __repr__(self) -> str:
        return f"<Node {self.op.name} at {self.source}>"


class Block(NamedTuple):
    """A straight-line program. An output is a Value, a symbolic number, or a nest of those."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Any]


def values_in(nest: Any) -> list[Value]:
    return leaves(nest, Value)


def operands(node: Node) -> list[Value]:
    """The Values that a node reads, in order."""
    return leaves(node._values, Value)


def device_of(node: Node) -> Device:
    """The device of the call."""
    values = operands(node) or values_in(node.outputs)
    return values[0].device if values else CPU


def renamed(node: Node, names: Mapping[Value, Value]) -> Node:
    """The node with other Values for those of its operands that have a new name."""
    if not names or not any(value in names for value in operands(node)):
        return node
    values = list(node._values)
    for i in info_of(node.op).tensor_at:
        values[i] = map_leaves(lambda value: names.get(value, value), values[i], Value)
    return node._with(node.op, values, node.outputs)


def sizes_in(outputs: Any) -> list[Any]:
    """The symbolic sizes and numbers among a node's outputs, in the order that a run binds them."""
    found = []
    for output in leaves(outputs, (Value, Sym)):
        found += leaves(output.shape, Sym) if type(output) is Value else [output]
    return found


def renamed_outputs(block: Block, names: Mapping[Value, Value]) -> list[Any]:
    return [names.get(out, out) if type(out) is Value else out for out in block.outputs]
