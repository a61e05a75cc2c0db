"""Gathers the nodes that run on a device into parts: `Backend.compile` fuses each into one call."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from opreg._backends.transfers import borrow, donate, lend, wrap_in_order
from opreg._compile.capture import Capture
from opreg._compile.graph import Graph
from opreg._compile.program import Program
from opreg._context import using
from opreg._core import CPU, Array, Device, Op, Tensor, abstract_tensor, hooks, wrap
from opreg._core.buffers import buffer_ops
from opreg._core.definitions import make_op
from opreg._core.memory.layout import Order, order_of, phantom
from opreg._core.schema_info import info_of
from opreg._errors import ResultError
from opreg._ir.layouts import phantom_of_result
from opreg._ir.nodes import (
    Block,
    Node,
    Value,
    device_of,
    operands,
    renamed,
    sizes_in,
    values_in,
)
from opreg._ir.symbols import symbols_given, symbols_in, symbols_read
from opreg._ops.basics import CONVERT, TO
from opreg._ops.views import DETACH
from opreg._passes.target import Target
from opreg._schema import parse_schema
from opreg._symbolic import Symbol, evaluate, sym_of

_MAX_COMPILED = 64  # Sets of sizes for one part.

_ON_DEVICE = parse_schema(
    "opreg::subgraph(Tensor[] inputs, Any numbers, Device device) -> Tensor[]"
)
_ON_HOST = parse_schema("opreg::subgraph(Tensor[] inputs, Any numbers) -> Tensor[]")
_BORROW = make_op(parse_schema("opreg::borrow(Tensor[] arrays, Device device) -> Tensor[]"))
_BORROW._tensor_rule = lambda arrays, device: [lend(x._buffer, device) for x in arrays]


def fuse(block: Block, target: Target) -> list[Node]:
    runs = _schedule(block.nodes, target)
    readers: dict[Value, set[int]] = {value: {-1} for value in values_in(block.outputs)}
    for i, run in enumerate(runs):
        for node in run if isinstance(run, list) else [run]:
            for value in operands(node):
                readers.setdefault(value, set()).add(i)
    loans = _loans(runs, readers, target.device) if target.backend._overrides("borrow") else {}
    absorbed = {node for uploads in loans.values() for node in uploads}
    fused = []
    for i, run in enumerate(runs):
        if isinstance(run, Node):
            fused += [] if run in absorbed else [run]
            continue
        made = values_in([node.outputs for node in run])
        results = [value for value in made if readers.get(value, {i}) != {i}]
        part = _Part(run, results, target)
        arrays = {node.outputs[0]: node._values[0] for node in loans.get(i, ())}
        downloads = [end for v in results if (end := _only_download(runs, readers[v] - {i}))]
        is_closed = len(arrays) == len(part.inputs) and len(downloads) == len(results)
        if arrays and is_closed and target.backend._overrides("donate"):
            absorbed.update(downloads)
            given = [arrays[value] for value in part.inputs]
            fused.append(part.host_node(given, [node.outputs[0] for node in downloads]))
            continue
        if arrays:  # Right before the part, so that no write comes between.
            values = [[*arrays.values()], target.device]
            fused.append(Node(_BORROW, values, [[*arrays]], run[0].source))
        fused.append(part.node(results))
    return fused


def _only_download(runs: list[Node | list[Node]], readers: set[int]) -> Node | None:
    reader, *others = readers
    run = None if others or reader < 0 else runs[reader]
    return run if isinstance(run, Node) and run.op is TO and run._values[1] is CPU else None


def _loans(
    runs: list[Node | list[Node]], readers: dict[Value, set[int]], device: Device
) -> dict[int, list[Node]]:
    """By the place of each part, the uploads that only this part reads."""
    loans: dict[int, list[Node]] = {}
    for node in runs:
        if isinstance(node, Node) and node.op is TO and node._values[0].device is CPU:
            reader, *others = readers.get(node.outputs[0], [-1])
            is_part = not others and reader >= 0 and isinstance(runs[reader], list)
            if is_part and node._values[1] is device:
                loans.setdefault(reader, []).append(node)
    return loans


def _schedule(nodes: Sequence[Node], target: Target) -> list[Node | list[Node]]:
    """The nodes, with each part as a list. Any that does not need the open part goes before it."""
    runs: list[Node | list[Node]] = []
    part: list[Node] = []
    made: set[Value] = set()
    bound: set[Symbol] = set()
    for node in nodes:
        binds = not bound.issuperset(symbols_given(node))
        bound.update(symbols_given(node))
        if not binds and device_of(node) is target.device and target.compiles(node):
            part.append(node)
            made.update(values_in(node.outputs))
            continue
        if not made.isdisjoint(operands(node)):
            runs.append(part)
            part, made = [], set()
        runs.append(node)
    return [*runs, part] if part else runs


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
    """Runs one part. It has the backend compile it for each new set of sizes."""

    def __init__(self, nodes: list[Node], results: list[Value], target: Target) -> None:
        made = set(values_in([node.outputs for node in nodes]))
        given = [value for node in nodes for value in operands(node) if value not in made]
        self.inputs = [value for value in dict.fromkeys(given) if value.constant is None]
        found = [s for n in nodes for s in (*symbols_read(n), *symbols_in(sizes_in(n.outputs)))]
        self.symbols, self.source = list(dict.fromkeys(found)), nodes[0].source
        block = Block(self.inputs, *_with_own_results(nodes, results))
        self.program = Program(block, self.symbols, False)
        self.nodes, self.target, self.count = block.nodes, target, len(results)
        self._cached_orders = lru_cache(_MAX_COMPILED)(partial(_result_orders, block, self.symbols))
        self._compiled: OrderedDict[Any, Callable[..., Sequence[Any]]] = OrderedDict()

    def node(self, results: list[Value]) -> Node:
        op = make_op(_ON_DEVICE)
        op._tensor_rule = self._on_device
        numbers = [*map(sym_of, self.symbols)]
        return Node(op, [self.inputs, numbers, self.target.device], [results], self.source)

    def host_node(self, arrays: list[Value], results: list[Value]) -> Node:
        """With its transfers inside. A graph of such nodes runs as one on the CPU does."""
        op = make_op(_ON_HOST, impls={"CPU": self._on_host})
        return Node(op, [arrays, [*map(sym_of, self.symbols)]], [results], self.source)

    def _on_device(self, inputs: list[Tensor], numbers: list[Any], device: Device) -> list[Tensor]:
        results = self._run(list(map(hooks.driver.buffer_of, inputs)), numbers)
        orders = self._orders(inputs, map(hooks.driver.strides, inputs), numbers)
        return [
            wrap_in_order(self.target.backend, *pair, device)
            for pair in zip(results, orders, strict=True)
        ]

    def _on_host(self, arrays: list[Array], numbers: list[Any]) -> list[Array]:
        backend, device = self.target.backend, self.target.device
        results = self._run([borrow(backend, array, device) for array in arrays], numbers)
        orders = self._orders(arrays, [array.strides for array in arrays], numbers)
        pairs = zip(results, orders, strict=True)
        return [donate(backend, buffer, order, device) for buffer, order in pairs]

    def _orders(self, inputs: list[Any], strides: Any, numbers: list[Any]) -> list[Order | None]:
        layouts = tuple(zip([x.shape for x in inputs], strides, strict=True))
        return self._cached_orders(layouts, *numbers)

    def _run(self, buffers: list[Any], numbers: list[Any]) -> list[Any]:
        backend, device = self.target.backend, self.target.device
        with using(stack=None), backend._on(device):
            results = self._function(buffers, numbers)(*buffers)
        fits = isinstance(results, (list, tuple)) and len(results) == self.count
        if not fits or not all(hasattr(r, "shape") and hasattr(r, "dtype") for r in results):
            raise ResultError(
                f"the function that the {backend.name} backend's compile gave must return a list "
                f"of {self.count} buffers, one for each of graph.outputs"
            )
        return buffer_ops(device._key).unshared(results, buffers)

    def _function(self, buffers: list[Any], numbers: list[Any]) -> Callable[..., Sequence[Any]]:
        key = (tuple(tuple(buffer.shape) for buffer in buffers), repr(numbers))
        function = self._compiled.get(key)
        if function is None:
            function = self._compiled[key] = self._compile(buffers, numbers)
            if len(self._compiled) > _MAX_COMPILED:
                self._compiled.popitem(last=False)
        return function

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
        _restore_lines(graph.nodes, self.nodes)
        return self.target.backend.compile(graph) or one_by_one


def _result_orders(
    block: Block, symbols: list[Symbol], layouts: Any, *numbers: Any
) -> list[Order | None]:
    """How the results would lie in NumPy. That decides whether a later `reshape` is a view."""
    bindings = dict(zip(symbols, numbers, strict=True))
    arrays = {
        value: phantom(shape, value.dtype, strides)
        for value, (shape, strides) in zip(block.inputs, layouts, strict=True)
    }
    for node in block.nodes:
        arrays.update((v, v.constant) for v in operands(node) if v.constant is not None)
        for value in values_in(node.outputs):
            array = phantom_of_result(node, value, arrays, lambda n: evaluate(n, bindings))
            shape = [evaluate(size, bindings) for size in value.shape]
            arrays[value] = phantom(shape, value.dtype) if array is None else array
    return [order_of(arrays[value].shape, arrays[value].strides) for value in block.outputs]


def _restore_lines(captured: Sequence[Node], originals: Sequence[Node]) -> None:
    """The capture of a part keeps the order of each op's calls, but gives all the caller's line."""
    lines: dict[Op, deque[str]] = defaultdict(deque)
    for node in originals:
        lines[node.op].append(node.source)
    for node in captured:
        if lines[node.op]:
            node.source = lines[node.op].popleft()
