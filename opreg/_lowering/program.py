"""A graph as calls of a host's rules. See "Lowering to a host" in `__init__.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from opreg._C import Loop
from opreg._compile.assembler import BINDINGS, Assembler
from opreg._compile.graph import Graph
from opreg._core import Device, Op
from opreg._core.schema_info import info_of, map_leaves
from opreg._errors import UnsupportedError
from opreg._ir.liveness import live_nodes
from opreg._ir.nodes import Block, Node, Passed, Value, values_in
from opreg._lowering.rules import Rule, Rules
from opreg._ops.basics import ITEM, REQUIRE
from opreg._ops.marks import WITH_GRADIENT
from opreg._passes.decomposition import decompose_for
from opreg._symbolic import Sym, Symbol, SymBool, evaluator

# Its binding is the host's device for the run, which stands for each Device in the graph.
PLACE: Final = Passed("place")


class Host:
    name: str
    rules: Rules

    def holds(self, dtype: np.dtype[Any]) -> bool:
        raise NotImplementedError

    def constant(self, value: Value) -> Callable[[Any], Any]:
        """A function from the run's place to the host's array for `value.constant`."""
        raise NotImplementedError

    def number(self, term: Sym) -> Callable[[Any], Any]:
        """A function from the run's bindings to the value of a symbolic number."""
        return evaluator(term)

    def bridged(self, node: Node) -> Rule:
        """The rule for a custom op, its functional form, or a gradient mark."""
        raise NotImplementedError

    def without_gradient(self, node: Node, rule: Rule) -> Rule:
        """For a node under `no_grad`."""
        raise NotImplementedError

    def binder(self, node: Node, symbols: list[Symbol]) -> Callable[[Any, Any], None]:
        """A function of the node's result and the bindings, which adds these symbols to them."""
        raise NotImplementedError


def is_bridged(node: Node) -> bool:
    return node.op is WITH_GRADIENT or not node.op.original._builtin


def leaf_stays(op: Op) -> bool:
    return bool(op._declared.keys() - {"Composite", "Abstract"})


def lower(graph: Graph, host: Host) -> Graph:
    """The graph with only custom ops, those that the host has rules for, and those that stay."""

    def stays(node: Node) -> bool:
        op = node.op.original
        if op._leaf:
            return leaf_stays(op)
        # One that cannot be opened stays too, so that the refusal names the very op.
        is_opaque = "Composite" not in node.op._impls and "Composite" not in op._impls
        return is_bridged(node) or is_opaque or host.rules.find(node) is not None

    outputs = graph._block.outputs
    live = graph._with(live_nodes(graph.nodes, outputs), outputs)
    return live if all(map(stays, live.nodes)) else decompose_for(live, stays)


def refusal(node: Node, problem: str) -> UnsupportedError:
    return UnsupportedError(f"{node.op.original.name}, called at {node.source}, {problem}")


def _requiring_arrays(block: Block) -> list[Node]:
    """The nodes, with `require(x)` for each `require(item(x))`: a host checks that without data."""
    arrays: dict[Any, Value] = {}
    nodes = []
    for node in block.nodes:
        if node.op is ITEM and isinstance(node.outputs[0], SymBool) and not node.inputs[0].shape:
            arrays[node.outputs[0].node] = node.inputs[0]
        elif node.op is REQUIRE and (key := getattr(node._values[0], "node", None)) in arrays:
            node = node._with(REQUIRE, [arrays[key], node._values[1]], ())
        elif node.op.schema.is_mutable:
            arrays.clear()
        nodes.append(node)
    return nodes


class HostProgram:
    """`program(bindings, inputs)` gives the outputs of a lowered block, which may be any nest.

    `UnsupportedError` names a node that the host cannot run.
    """

    def __init__(self, block: Block, symbols: Sequence[Symbol], host: Host) -> None:
        assembler = _Assembler(block.inputs, symbols, host)
        # The nodes of a plan (see `_passes/reinplace.py`) may write, which liveness does not see.
        writes = any(node.op.schema.is_mutable for node in block.nodes)
        kept = _requiring_arrays(block)
        for node in kept if writes else live_nodes(kept, block.outputs, symbols):
            assembler.add(node)
        result = assembler.operand(block.outputs)
        nodes = assembler.nodes

        def blame(step: int, error: Exception) -> Exception:
            if (node := nodes.get(step)) is not None:
                error.add_note(f"This came up in {node.op.original.name}, called at {node.source}.")
            return error

        self._loop = Loop(assembler.slots, assembler.steps, result, blame)

    def __call__(self, bindings: Any, inputs: Sequence[Any]) -> Any:
        return self._loop.run(bindings, *inputs)


class _Assembler(Assembler):
    def __init__(self, inputs: Sequence[Value], symbols: Sequence[Symbol], host: Host) -> None:
        super().__init__(inputs, symbols)
        self.host = host
        self.nodes: dict[int, Node] = {}  # By the step that runs each.

    def constant(self, value: Value) -> int:
        return self.step(self.host.constant(value), [self.operand(PLACE)])

    def number(self, term: Sym) -> Callable[[Any], Any]:
        return self.host.number(term)

    def add(self, node: Node) -> None:
        rule, values, outputs = self._rule(node), list(node._values), node.outputs
        for i in info_of(node.op).device_at:
            values[i] = map_leaves(lambda _: PLACE, values[i], Device)
        arguments = [self.operand(value) for value in values]
        self.nodes[len(self.steps)] = node
        slot = self.step(rule, arguments)
        if new := self.new_symbols(outputs):
            self.step(self.host.binder(node, new), [slot, BINDINGS])
        self.unpack(outputs[0] if len(outputs) == 1 else outputs, slot)

    def _rule(self, node: Node) -> Rule:
        host = self.host
        for value in values_in([node._values, node.outputs]):
            if not host.holds(value.dtype):
                raise refusal(
                    node,
                    f"has a {value.dtype} value, and {host.name} lacks that dtype, or arithmetic "
                    "on it. Convert the value outside the graph.",
                )
        if node._traps:
            raise refusal(
                node,
                f'is under an np.errstate that says "raise", and {host.name} reports no '
                "floating-point errors. Use opreg.require(np.isfinite(y).all()) in its place.",
            )
        rule = host.bridged(node) if is_bridged(node) else host.rules.find(node)
        if rule is None:
            raise refusal(node, f"has no form in {host.name}. Call it inside a custom op.")
        return host.without_gradient(node, rule) if node.no_grad else rule
