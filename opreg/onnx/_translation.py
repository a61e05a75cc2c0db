"""Turns the nodes of a graph into ONNX nodes, and its inputs and outputs into names."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opreg._compile.graph import Graph
from opreg._context import using
from opreg._core.pytree import leaf_names
from opreg._core.schema_info import leaves, map_leaves
from opreg._errors import OpregError
from opreg._ir.liveness import live_nodes
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ir.symbols import GraphEnv, symbols_given
from opreg._ops.basics import REQUIRE
from opreg._passes.decomposition import decompose_for
from opreg._passes.gradient_marks import without_marks
from opreg._symbolic import Sym, Symbol, as_symbol, same, simplify, symbols_of
from opreg._transforms.decompose import composite_of
from opreg.onnx import _movement, _pointwise, _reductions  # noqa: F401  (They fill the table.)
from opreg.onnx._builder import SMALL, Call, Wire
from opreg.onnx._dtypes import DType, Inexpressible, code_of
from opreg.onnx._rules import result_of, rule_for
from opreg.onnx._sizes import NUMBER_DTYPES, Scope

# Writes the node of a leaf, given its arguments with a Wire for each Value.
WriteLeaf = Callable[[Scope, Node, list[Any]], list[Wire]]


class Port(NamedTuple):
    """An input or an output. A size is an int or a name."""

    name: str
    dtype: DType
    shape: list[int | str]


class Program(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    calls: list[Call]
    arrays: dict[str, Any]  # The parameters and constants that the calls read.
    typed: list[Port]  # The results of leaves, whose types no reader could infer.


def translate(graph: Graph, checks: bool, write_leaf: WriteLeaf, is_body: bool = False) -> Program:
    """`is_body` opens the graph's own leaves, though not the leaves inside them."""
    opened = set(graph.nodes) if is_body else ()

    def stays(node: Node) -> bool:
        if node.op.original._leaf:
            return node not in opened
        # One that cannot be opened stays too, so that the refusal names the very op.
        return composite_of(node.op) is None or rule_for(node) is not None

    live = graph._with(live_nodes(graph.nodes, graph._block.outputs), graph._block.outputs)
    lowered = decompose_for(live, stays)
    if any(node in opened and node.op.original._leaf for node in lowered.nodes):
        raise Inexpressible("has no body that can be traced.")
    env = GraphEnv(lowered)
    try:
        with using(shape_env=env):
            return _Translation(lowered, checks, write_leaf).run()
    finally:
        env.closed = True


def port(name: str, dtype: DType, shape: Any) -> Port:
    sizes = map(simplify, shape)
    return Port(name, dtype, [size if type(size) is int else str(size) for size in sizes])


@contextlib.contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        raise Inexpressible(f"{culprit} {error}") from None


class _Translation:
    def __init__(self, graph: Graph, checks: bool, write_leaf: WriteLeaf) -> None:
        self.graph, self.write_leaf = graph, write_leaf
        self.scope = Scope(checks=checks)
        self.wires: dict[Value, Wire] = {}
        self.inputs: list[Port] = []
        self.typed: list[Port] = []
        self.names: dict[int, str] = {}  # Of the sources.
        self.pinned: set[Symbol] = set()  # Sizes that the guards leave only one value.

    def run(self) -> Program:
        graph, b = self.graph, self.scope
        _, nodes, flat_outputs = without_marks(graph._block._replace(outputs=graph.outputs))
        self._arguments()
        self._parameters()
        # Named before any node is, so that none takes a name of theirs.
        wanted = [(b.name(name), final) for name, final in self._results(list(flat_outputs))]
        self._guards()
        for node in live_nodes(nodes, flat_outputs):
            b.source = os.path.basename(node.source)
            with _blaming(f"{node.op.original.name}, called at {node.source},"):
                self._node(node)
        b.source = ""
        made = [(name, self._output(name, final)) for name, final in wanted]
        self._check_sources()
        if not made:
            raise Inexpressible("it returns and writes no array or number, as a model must.")
        calls = b.finish([(name, b.after_checks(wire)) for name, wire in made])
        read = {name for call in calls for name in call.inputs}
        read.update(each.name for each in self.inputs)
        outputs = [port(name, wire.dtype, wire.shape) for name, wire in made]
        arrays = {name: array for name, array in b.arrays.items() if name in read}
        typed = [each for each in self.typed if each.name in read]
        return Program(self.inputs, outputs, calls, arrays, typed)

    def _input(self, name: str, dtype: DType, shape: Any) -> Wire:
        wire = Wire(self.scope.name(name), dtype, shape)
        self.inputs.append(port(wire.name, dtype, shape))
        return wire

    def _arguments(self) -> None:
        b, signature = self.scope, self.graph._signature
        seen = []
        for name, kind, content in signature.slots:
            if kind == "number":
                wire = self._input(name, NUMBER_DTYPES[content.node.kind], ())
                seen.append((content, b.op("Unsqueeze", wire, [0]), name))
            elif kind == "array":
                value = signature.sources[content].value
                wire = self.wires[value] = self._input(name, value.dtype, value.shape)
                self.names[content] = wire.name
                for axis, size in enumerate(value.shape):
                    if not isinstance(size, Sym):
                        continue
                    if (symbol := as_symbol(size)) and type(simplify(size)) is int:
                        self.pinned.add(symbol)
                        b.symbols[symbol] = b.number(simplify(size))
                    else:
                        seen.append((size, b.size_of(wire, axis), f"axis {axis} of {name}"))
        with _blaming("an argument"):
            b.observe(seen)

    def _parameters(self) -> None:
        b, first = self.scope, len(self.graph.inputs)
        for i, tensor in enumerate(self.graph.parameters):
            spec = self.graph._signature.sources[first + i]
            if tensor._buffer is None:
                raise Inexpressible(f"{spec.name} has no data. Pass it as an argument.")
            # A written one is state: an input whose initializer is only its default.
            dtype, shape = spec.value.dtype, spec.value.shape
            wire = (
                self._input(f"p{i}", dtype, shape)
                if spec.written
                else Wire(b.name(f"p{i}"), dtype, shape)
            )
            self.wires[spec.value], self.names[first + i] = wire, wire.name
            b.arrays[wire.name] = tensor.detach().to("cpu").numpy()

    def _check_sources(self) -> None:
        """After the nodes, since a fault is better told by the line that meets it."""
        specs = self.graph._signature.sources
        for i, spec in enumerate(specs):
            if i < len(self.graph.inputs):
                with _blaming(f"the argument {spec.name}"):
                    code_of(spec.value.dtype)
            if spec.placement is not None and spec.placement.leader != i:
                raise Inexpressible(
                    f"{spec.name} shares memory with {specs[spec.placement.leader].name} and one "
                    "of them is written, but a model's inputs are apart. Pass their base alone."
                )

    def _results(self, flat_outputs: list[Any]) -> Iterator[tuple[str, Any]]:
        output_spec, values = self.graph._output_spec, iter(flat_outputs)
        names = leaf_names(self.graph._tree, "output")
        for name, (kind, content) in zip(names, output_spec.results, strict=True):
            if kind != "constant":
                yield name, next(values)
            elif isinstance(content, (bool, int, float, complex, np.generic)):
                yield name, content
        for source, final in output_spec.writes:
            yield f"{self.names[source]}.new", flat_outputs[final]

    def _guards(self) -> None:
        b, signature = self.scope, self.graph._signature
        sizes = {as_symbol(size) for value in self.graph.inputs for size in value.shape}
        for symbol in signature.symbols:
            if symbol.kind == "int" and symbol not in self.pinned and symbol in b.symbols:
                b.check_bounds(symbol, is_size=symbol in sizes)
        for guard in signature.guards:
            condition, location = guard.condition, guard.location
            if b.checks and not symbols_of(condition) <= self.pinned:
                b.source = os.path.basename(location)
                with _blaming(f"the guard {condition} of {location}"):
                    b.require(condition, f"{b.source} assumed {condition}")

    def _wire(self, value: Value) -> Wire:
        if value not in self.wires:
            self.wires[value] = self.scope.constant(value.constant)
        return self.wires[value]

    def _output(self, name: str, final: Any) -> Wire:
        with _blaming(f"the result {name}"):
            if type(final) is Value:
                code_of(final.dtype)
                return self._wire(final)
            if isinstance(final, Sym):
                return dataclasses.replace(self.scope.exact(final), shape=())
            return self.scope.constant(final)

    def _node(self, node: Node) -> None:
        b, results = self.scope, values_in(node.outputs)
        for value in (*operands(node), *results):
            code_of(value.dtype)
        if node._traps:
            raise Inexpressible(
                'is under an np.errstate that says "raise", and a model has no floating-point '
                "errors. Use opreg.require(np.isfinite(y).all()) in its place."
            )
        found = rule_for(node)
        if found is None and not node.op.original._leaf:
            raise Inexpressible(_why_not(node))
        arguments = map_leaves(self._wire, list(node._values), Value)
        if node.op is REQUIRE:
            arguments[1] = arguments[1].replace(node.source, b.source)
        new = [symbol for symbol in symbols_given(node) if symbol not in b.symbols]
        if found is None:
            made = self.write_leaf(b, node, arguments)
            self.typed += [port(wire.name, wire.dtype, wire.shape) for wire in made]
        else:
            wire = self._folded(node, arguments) or found.write(b, result_of(node), *arguments)
            made = [wire] if results else []
        for value, wire in zip(results, made, strict=True):
            self.wires[value] = dataclasses.replace(wire, shape=value.shape)
        for symbol in new:
            if symbol.kind == "int" and not _is_plain_count(node, symbol):
                b.check_bounds(symbol, is_size=False)

    def _folded(self, node: Node, arguments: list[Any]) -> Wire | None:
        """The result of a node that reads and makes only small constants."""
        result, wires = result_of(node), leaves(arguments, Wire)
        if type(result) is not Value or leaves([arguments, result.shape], Sym) or not wires:
            return None
        if node.op.name in ("prim::broadcast", "opreg::to") or np.prod(result.shape) > SMALL:
            return None
        if any(wire.constant is None or wire.constant.size > SMALL for wire in wires):
            return None
        try:
            with np.errstate(all="ignore"):
                array = node.op.kernel("CPU")(*map_leaves(lambda x: x.constant, arguments, Wire))
        except (OpregError, ArithmeticError, IndexError, ValueError):
            return None  # Then the model fails, as a run of the graph does.
        return self.scope.constant(array)


def _is_plain_count(node: Node, symbol: Symbol) -> bool:
    """Whether the symbol counts a mask's elements, and has no bounds but those that say so."""
    is_count = node.op.name == "prim::nonzero" and as_symbol(result_of(node).shape[0]) is symbol
    return is_count and same(symbol.min, 0) and same(symbol.max, node._values[0].shape[0])


def _why_not(node: Node) -> str:
    op = node.op.original
    if op.effectful:
        return "has an effect, and a model has none. Take the call out of the function."
    if op._builtin:
        return "has no form in ONNX. Call it inside an opreg.leaf, for a runtime that has it."
    problem = "no Composite impl" if composite_of(node.op) is None else "a Composite that fails"
    return (
        f"has {problem} to say what it does. Give it one that can be traced, or call it inside an "
        "opreg.leaf, for a runtime that has it."
    )
