"""Gathers the nodes that run on a device into parts: `Backend.compile` fuses each into one call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from opreg._compile.capture import Capture
from opreg._compile.graph import Graph
from opreg._compile.program import Program
from opreg._core import Tensor, abstract_tensor, hooks, wrap
from opreg._core.definitions import make_op
from opreg._core.schema_info import info_of, leaves
from opreg._errors import ResultError
from opreg._ir.nodes import (
    Block,
    Node,
    Passed,
    Value,
    device_of,
    operands,
    renamed,
    sizes_in,
    values_in,
)
from opreg._ir.symbols import symbols_given, symbols_in, symbols_read
from opreg._ops.basics import CONVERT
from opreg._ops.views import DETACH
from opreg._passes.target import Target
from opreg._schema import parse_schema
from opreg._symbolic import Symbol, sym_of

_MAX_COMPILED = 64  # Sets of sizes for one part.


def fuse(block: Block, target: Target) -> list[Node]:
    runs = _schedule(block.nodes, target)
    readers: dict[Value, set[int]] = {value: {-1} for value in values_in(block.outputs)}
    for i, run in enumerate(runs):
        for node in run if isinstance(run, list) else [run]:
            for value in operands(node):
                readers.setdefault(value, set()).add(i)
    fused = []
    for i, run in enumerate(runs):
        if isinstance(run, Node):
            fused.append(run)
            continue
        made = values_in([node.outputs for node in run])
        results = [value for value in made if readers.get(value, {i}) != {i}]
        fused.append(_part(run, results, target))
    return fused


def _schedule(nodes: Sequence[Node], target: Target) -> list[Node | list[Node]]:
    """The nodes, with each part as a list. Any that does not need the open part goes before it."""
    runs: list[Node | list[Node]] = []
    part: list[Node] = []
    made: set[Value] = set()
    bound: set[Symbol] = set()
    for node in nodes:
        binds = not bound.issuperset(symbols_given(node))
        bound.update(symbols_given(node))
        if not binds and _fits(node, target):
            part.append(node)
            made.update(values_in(node.outputs))
            continue
        if not made.isdisjoint(operands(node)):
            runs.append(part)
            part, made = [], set()
        runs.append(node)
    return [*runs, part] if part else runs


def _fits(node: Node, target: Target) -> bool:
    op = node.op
    if (
        op.effectful
        or op._original is not None
        or (op._tensor_rule is not None and op is not DETACH)
    ):
        return False
    gives_arrays = all(role.kind != "value" for role in info_of(op).returns)
    only_arrays = gives_arrays and not leaves(list(node._values), Passed)
    return only_arrays and device_of(node) is target.device and target.runs(node)


def _part(nodes: list[Node], results: list[Value], target: Target) -> Node:
    made = set(values_in([node.outputs for node in nodes]))
    given = [value for node in nodes for value in operands(node) if value not in made]
    inputs = [value for value in dict.fromkeys(given) if value.constant is None]
    found = [s for n in nodes for s in (*symbols_read(n), *symbols_in(sizes_in(n.outputs)))]
    symbols = list(dict.fromkeys(found))
    kernel = _Part(Block(inputs, *_with_own_results(nodes, results)), symbols, target)
    schema = parse_schema(
        "opreg::subgraph(Tensor[] inputs, Any numbers, Device device) -> Tensor[]"
    )
    op = make_op(schema, impls={target.device._key: kernel})
    values = [inputs, [sym_of(symbol) for symbol in symbols], target.device]
    return Node(op, values, [results], nodes[0].source)


def _with_own_results(nodes: list[Node], results: list[Value]) -> tuple[list[Node], list[Value]]:
    """Without `detach`, and with a copy of each result that is a view."""
    names: dict[Value, Value] = {}
    rewritten = []
    for node in nodes:
        if node.op is DETACH:
            names[node.outputs[0]] = names.get(node._values[0], node._values[0])
        else:
            rewritten.append(renamed(node, names))
    shared = set(values_in([node.outputs for node in nodes if info_of(node.op).has_views]))
    own = []
    for value in results:
        own.append(Value(value.shape, value.dtype, value.device) if value in shared else value)
        if value in shared:
            arguments = [names.get(value, value), value.dtype]
            rewritten.append(Node(CONVERT, arguments, own[-1:], nodes[-1].source))
    return rewritten, own


class _Part:
    """The kernel of one part. It has the backend compile it for each new set of sizes."""

    def __init__(self, block: Block, symbols: list[Symbol], target: Target) -> None:
        self.program = Program(block, symbols, False)
        self.symbols, self.target, self.count = symbols, target, len(block.outputs)
        self._compiled: OrderedDict[Any, Callable[..., Sequence[Any]]] = OrderedDict()

    def __call__(self, buffers: list[Any], numbers: list[Any], device: Any) -> Sequence[Any]:
        key = (tuple(tuple(buffer.shape) for buffer in buffers), repr(numbers))
        function = self._compiled.get(key)
        if function is None:
            function = self._compiled[key] = self._compile(buffers, numbers)
            if len(self._compiled) > _MAX_COMPILED:
                self._compiled.popitem(last=False)
        results = function(*buffers)
        if not isinstance(results, (list, tuple)) or len(results) != self.count:
            raise ResultError(
                f"the function that the {self.target.backend.name} backend's compile gave must "
                f"return a list of {self.count} buffers, one for each of graph.outputs"
            )
        return results

    def _compile(self, buffers: list[Any], numbers: list[Any]) -> Callable[..., Sequence[Any]]:
        device = self.target.device

        def subgraph(*inputs: Tensor) -> Any:
            return self.program(dict(zip(self.symbols, numbers, strict=True)), inputs)

        def one_by_one(*inputs: Any) -> list[Any]:
            return list(map(hooks.driver.buffer_of, subgraph(*[wrap(b, device) for b in inputs])))

        examples = [wrap(buffer, device) for buffer in buffers]
        graph: Graph = Capture(subgraph, False).run(
            tuple(abstract_tensor(t.shape, t.dtype, device) for t in examples), {}
        )
        return self.target.backend.compile(graph) or one_by_one
