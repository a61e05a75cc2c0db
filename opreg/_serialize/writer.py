"""From a graph to a manifest and buffers."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import CPU, Array, Device, Op, Tensor, needs_grad
from opreg._core.memory.views import is_writeable
from opreg._core.pytree import Tree
from opreg._core.registry import find
from opreg._errors import OpregError
from opreg._ir.nodes import Node, Passed, Value
from opreg._ir.signature import Slot, SourceSpec, check_registry
from opreg._leaves import leaf_key
from opreg._ops.marks import WITH_GRADIENT
from opreg._serialize import buffers, classes, dtypes, parameters
from opreg._serialize.container import Refusal
from opreg._serialize.data import NO_GRAD, Encoder
from opreg._symbolic import Sym, Symbol, from_json, structure_key, symbols_of, to_json
from opreg._symbolic.serialization import Budget

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


class Writer(Encoder):
    """Fills the manifest's table, in which each entry comes after all that it refers to."""

    def __init__(self) -> None:
        self.table: list[list[Any]] = []
        self._indices: dict[Any, int] = {}
        self._alive: list[Any] = []  # What is known by its id must not be freed.
        self._arrays: list[tuple[Array, list[Any]]] = []  # With entries that await their places.
        self._pinned: set[int] = set()
        self._numbers: dict[Value, int] = {}
        self._where = ""
        self._budget = Budget()

    def write(self, graph: Graph) -> tuple[bytes, list[Array]]:
        fields, lines = self._graph(graph)
        packed, places = buffers.pack([array for array, _ in self._arrays], self._pinned)
        for (_, entry), place in zip(self._arrays, places, strict=True):
            entry += place
        text = "\n".join([*map(_dumps, self.table), _dumps(["graph", fields]), *lines, ""])
        return text.encode("utf-8", "surrogatepass"), packed

    def add(self, key: Any, make: Callable[[], list[Any]]) -> int:
        index = self._indices.get(key)
        if index is None:
            entry = make()
            index = self._indices[key] = len(self.table)
            self.table.append(entry)
        return index

    def refer(self, item: Any) -> int:
        if isinstance(item, Sym):
            key = type(item), structure_key(item)
            return self.add(key, lambda: self._expression(item))
        if isinstance(item, np.dtype):
            return self.add(("dtype", item), lambda: ["dtype", dtypes.encode(item)])
        if id(item) not in self._indices:
            self._alive.append(item)
        return self.add(id(item), lambda: self.entry(item))

    def _expression(self, item: Sym) -> list[Any]:
        symbols = {self.refer(s): s for s in sorted(symbols_of(item), key=lambda s: s.serial)}
        try:
            steps = to_json(item, self.refer)
            from_json(steps, symbols, self._budget)  # No file is written that a load would refuse.
        except ValueError as error:
            raise Unsavable(f"a symbolic size is past the limits of a file: {error}.") from None
        return ["expression", steps]

    def entry(self, item: Any) -> list[Any]:
        match item:
            case Value():
                return ["constant", self.refer(item.constant), self.refer(item.device)]
            case np.ndarray() if type(item) in (np.ndarray, np.memmap):
                entry = ["array", self.refer(item.dtype), item.shape, item.flags.writeable]
                self._arrays.append((item, entry))
                return entry
            case Device():
                return ["device", str(item)]
            case Symbol():
                facts = self.encode([item.min, item.max, item.example])
                role = "declared" if item.declared else "data" if item.from_data else "input"
                return ["symbol", item.name, item.kind, role, *facts, item.origin]
            case Passed():
                return ["generator", item.name]
            case type():
                return self.cls(item)
        return self.opaque(item)

    def refer_to_op(self, op: Op) -> int:
        return self.add(("op", op), lambda: self.op(op))

    def op(self, op: Op) -> list[Any]:
        if op._original is not None:
            return ["functional", self.refer_to_op(op._original)]
        if op._leaf:
            return ["leaf", self.leaf(op)]
        if find(op.name) is not op:
            raise Refusal(f"the op {op.name}, which is not in the registry")
        return ["op", op.name, str(op.schema), op.effectful, op._site.module]

    def leaf(self, op: Op) -> Any:
        try:
            return leaf_key(op)
        except OpregError as error:
            raise Unsavable(f"{op.name}: {error}") from None

    def gradient(self, op: Op) -> list[Any]:
        """An op that was expanded, and whose Autograd impl a gradient mark still names."""
        return ["gradient", op.name, str(op.schema), op.effectful]

    def cls(self, cls: type) -> list[Any]:
        return ["class", *classes.encode(cls)]

    def opaque(self, item: Any) -> list[Any]:
        if isinstance(item, np.random.Generator):
            raise Refusal("a Generator that is no argument of the graph")
        raise Refusal(f"a {type(item).__qualname__}")

    def value(self, value: Value) -> Any:
        number = self._numbers.get(value)
        if number is not None:
            return {"value": number}
        if value.constant is not None:
            return {"ref": self.refer(value)}
        self._numbers[value] = len(self._numbers)
        return {"new": self._type(value)}

    def _type(self, like: Any) -> int:
        key = "type", like.dtype, like.device, *map(structure_key, like.shape)
        return self.add(
            key,
            lambda: [
                "type",
                self.refer(like.dtype),
                self.refer(like.device),
                self.encode([*like.shape]),
            ],
        )

    def _graph(self, graph: Graph) -> tuple[dict[str, Any], list[str]]:
        signature = graph._signature
        check_registry(signature, {node.op for node in graph.nodes})
        if signature.outer_symbols or any(p._owner is not None for p in graph.parameters):
            raise Unsavable(
                "it closes over a value or a size of another capture, or of an abstract tensor. "
                "Pass that as an argument."
            )
        try:
            return self._fields(graph)
        except Refusal as error:
            raise Unsavable(
                f"{self._where} holds {error}. A file holds only arrays and plain data. Pass a "
                "Generator or a Tensor as an argument, close over other objects, and give ops "
                "their fields; or pickle the graph."
            ) from None

    def _fields(self, graph: Graph) -> tuple[dict[str, Any], list[str]]:
        signature, output_spec = graph._signature, graph._output_spec
        self._where = "an argument"
        fields: dict[str, Any] = {
            "name": graph._name,
            "symbols": [self.refer(symbol) for symbol in signature.symbols],
            "positional": signature.positional,
            "arguments": self._tree(signature.tree, is_result=False),
            "slots": [self._slot(slot) for slot in signature.slots],
            "sources": [self._source(spec) for spec in signature.sources],
            "guards": [[self.encode(g.condition), g.location] for g in signature.guards],
        }
        self._where = "a parameter"
        fields["parameters"] = self.parameters(graph)
        # As text at once: lists that outlive their node would keep the garbage collector busy.
        lines = [_dumps(self._node(node)) for node in graph.nodes]
        self._where = "the result"
        fields |= {
            "finals": self.encode(list(graph._block.outputs)),
            "outputs": output_spec.public,
            "writes": output_spec.writes,
            "handles": [self.encode(list(alias)) for alias in output_spec.aliases],
            "results": [self.encode(list(result)) for result in output_spec.results],
            "returns": self._tree(graph._tree, is_result=True),
        }
        return fields, lines

    def _slot(self, slot: Slot) -> Any:
        self._where = f"the argument {slot.name}"
        return self.encode(list(slot))

    def _source(self, spec: SourceSpec) -> Any:
        self._where = spec.name
        name, value, scalar, written, layout, placement, *joint = spec
        rest = joint if joint != [False, True] else []
        return [name, self.value(value), scalar, written, layout, placement, *rest]

    def _tree(self, tree: Tree | None, is_result: bool) -> Any:
        if tree is None:
            return None
        if is_result:
            self.check_result(tree)
        keys = None if tree.keys is None else self.encode(list(tree.keys))
        children = [self._tree(child, is_result) for child in tree.children]
        return [self.refer(tree.kind), keys, children, self.encode(tree.factory)]

    def check_result(self, tree: Tree) -> None:
        classes.check_result(tree)

    def _node(self, node: Node) -> list[Any]:
        source = self.add(("line", node.source), lambda: ["line", node.source])
        if node.op is WITH_GRADIENT and node._values[2] and (op := find(node._values[2][0])):
            self.add(("gradient", op), lambda: self.gradient(op))
        try:
            called, arguments = self.refer_to_op(node.op), self.encode(list(node._values))
            line = [
                called,
                arguments,
                self.encode(list(node.outputs)),
                source,
                NO_GRAD[node._grad_mode],
            ]
            return [*line, dict(node.errstate)] if node.errstate else line
        except Refusal:
            self._where = f"the call of {node.op.original.name} at {node.source}"
            raise

    def parameters(self, graph: Graph) -> list[int]:
        held = {id(tensor) for tensor in graph.parameters}
        for spec, tensor in parameters.with_specs(graph):
            if spec.layout is not None or spec.placement is not None:
                self._pinned.add(id(tensor._buffer))
        return [self.tensor(tensor, held) for tensor in graph.parameters]

    def tensor(self, tensor: Tensor, held: set[int]) -> int:
        return self.add(("tensor", id(tensor)), lambda: self._tensor(tensor, held))

    def _tensor(self, tensor: Tensor, held: set[int]) -> list[Any]:
        if (link := parameters.link_of(tensor, held)) is not None:
            parent, steps, detached = link
            is_leaf = detached and needs_grad(tensor)  # An autograd leaf.
            return ["view", self.tensor(parent, held), self.encode(list(steps)), detached, is_leaf]
        return self.unlinked(tensor)

    def unlinked(self, tensor: Tensor) -> list[Any]:
        if tensor._buffer is None:
            return ["abstract", self._type(tensor), needs_grad(tensor)]
        array = (
            tensor._buffer
            if tensor.device is CPU
            else np.require(tensor.detach().numpy(), requirements="C")
        )
        flags = [needs_grad(tensor), tensor._scalar, not is_writeable(tensor)]
        return ["tensor", self.refer(array), self.refer(tensor.device), *flags]


class Unsavable(Exception):
    """A `Refusal` that says where in the graph its cause is."""


_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
