"""Reads the "graph" entry of a manifest, and the nodes that follow it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from opreg._core.pytree import Tree
from opreg._core.schema_info import info_of
from opreg._ir import errstate
from opreg._ir.nodes import Errstate, Node, Passed, Value
from opreg._ir.output_spec import OutputAlias, OutputSpec, Result
from opreg._ir.signature import Signature, Slot, SourceSpec
from opreg._ir.sources import Placement
from opreg._serialize import classes, soundness
from opreg._serialize.container import Refusal, damaged
from opreg._serialize.data import MAX_DEPTH, NO_GRAD, Decoder, fields
from opreg._symbolic import Guard, SymBool, SymFloat, SymInt

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

if TYPE_CHECKING:
    from opreg._serialize.reader import Reader

_NONE = type(None)
_FIELDS = {
    **dict.fromkeys(("symbols", "positional", "arguments", "slots", "sources", "guards"), list),
    **dict.fromkeys(("parameters", "finals", "writes", "handles", "results"), list),
    "name": str,
    "outputs": int,
    "returns": (list, _NONE),
}


class _Constants(Decoder):
    """Decodes what is the same in every run."""

    referable: tuple[str, ...] = ("dtype", "device", "class", "object")

    def __init__(self, reader: Reader, values: list[Value]) -> None:
        self.entry = reader.entry  # type: ignore[method-assign]
        self.values = values


class _Uses(_Constants):
    """Decodes arguments. They can name only values that are defined already."""

    referable = (*_Constants.referable, "expression", "constant", "array", "generator")

    def indexed(self, tag: str, index: int) -> Any:
        if tag != "value":
            return super().indexed(tag, index)
        if not 0 <= index < len(self.values):
            raise damaged(f"value {index} is used before anything gives it")
        return self.values[index]


class _Definitions(_Constants):
    """Decodes outputs, which take the next numbers."""

    referable = (*_Constants.referable, "expression")

    def indexed(self, tag: str, index: int) -> Any:
        if tag != "new":
            return super().indexed(tag, index)
        self.values.append(Value(*self.entry(index, "type")))
        return self.values[-1]


class GraphReader:
    def __init__(self, reader: Reader) -> None:
        values: list[Value] = []
        self.reader, self.entry = reader, reader.entry
        self.constant = _Constants(reader, values).decode
        self.use = _Uses(reader, values).decode
        self.define = _Definitions(reader, values).decode

    def read(self, cls: type[Graph], data: dict[str, Any], lines: Iterable[Any]) -> Graph:
        if data.keys() != _FIELDS.keys():
            raise ValueError(f"its fields must be {', '.join(_FIELDS)}")
        fields([data[name] for name in _FIELDS], *_FIELDS.values())
        signature = Signature(
            tuple(fields([name], str)[0] for name in data["positional"]),
            self._tree(data["arguments"], False, 0),
            tuple(map(self._slot, data["slots"])),
            tuple(map(self._source, data["sources"])),
            tuple(self.entry(index, "symbol") for index in data["symbols"]),
            tuple(
                Guard(*fields(self.use(guard), (SymBool, bool), str)) for guard in data["guards"]
            ),
        )
        nodes = list(map(self._node, lines))
        output_spec = OutputSpec(
            tuple(
                Result(*fields(self.constant(result), str, object)) for result in data["results"]
            ),
            tuple(self._alias(alias) for alias in data["handles"]),
            tuple(tuple(fields(write, int, int)) for write in data["writes"]),
            data["outputs"],
        )
        parameters = [self.entry(index, "tensor", "object") for index in data["parameters"]]
        flat_outputs, tree = self.use(data["finals"]), self._tree(data["returns"], True, 0)
        graph = cls._make(
            data["name"], signature, parameters, nodes, flat_outputs, output_spec, tree
        )
        try:
            soundness.check(graph)
        except Exception as error:  # An Abstract impl may raise anything for such arguments.
            raise Refusal(
                f"{str(error)[:2000] or type(error).__name__}\nThe file is damaged, or an op's "
                "Abstract impl is not what it was. Capture and save the graph again."
            ) from error
        _record_dependencies(graph)
        return graph

    def _tree(self, data: Any, is_result: bool, depth: int) -> Tree | None:
        if data is None:
            return None
        kind, keys, children, factory = fields(data, int, (list, _NONE), list, object)
        if keys is not None:
            keys = tuple(self.constant(keys))
        if depth > MAX_DEPTH or (keys is not None and len(set(keys)) != len(children)):
            raise ValueError("a container nests too deep, or its keys do not fit its items")
        items = tuple([self._tree(child, is_result, depth + 1) for child in children])
        tree = Tree(self.entry(kind, "class", "object"), keys, items, self.constant(factory))
        if is_result and self.reader.kinds[kind] == "class":
            try:
                classes.check_result(tree)
            except Refusal as error:
                raise damaged(f"its result holds {error}") from None
        return tree

    def _slot(self, data: Any) -> Slot:
        name, kind, content = fields(data, str, str, object)
        if kind == "constant":
            return Slot(name, kind, self.constant(content))
        wanted = {"array": int, "number": (SymInt, SymFloat), "passed": Passed}[kind]
        return Slot(name, kind, *fields([self.use(content)], wanted))

    def _source(self, data: Any) -> SourceSpec:
        flags = (bool, bool) if type(data) is list and len(data) == 8 else ()
        name, value, scalar, written, layout, placement, *joint = fields(
            data, str, dict, bool, bool, (str, list, _NONE), (list, _NONE), *flags
        )
        [value] = fields([self.define(value)], Value)
        if layout not in (None, "C"):
            layout = _strides(layout, value)
        if placement is not None:
            leader, offset, strides = fields(placement, int, int, (list, _NONE))
            placement = Placement(
                leader, offset, None if strides is None else _strides(strides, value)
            )
        return SourceSpec(name, value, scalar, written, layout, placement, *joint)

    def _node(self, data: Any) -> Node:
        more = (dict,) if type(data) is list and len(data) == 6 else ()
        op, arguments, outputs, line, no_grad, *modes = fields(
            data, int, list, list, int, (bool, _NONE), *more
        )
        op, line = self.entry(op, "op"), self.entry(line, "line")
        return Node(
            op,
            self.use(arguments),
            self.define(outputs),
            line,
            NO_GRAD[no_grad],
            *map(_errstate, modes),
        )

    def _alias(self, data: Any) -> OutputAlias:
        return OutputAlias(*fields(self.use(data), str, int, tuple, bool, (int, _NONE)))


def _errstate(modes: dict[str, Any]) -> Errstate:
    if not all(kind in errstate.KINDS and mode in errstate.MODES for kind, mode in modes.items()):
        raise ValueError("a node's errstate is none of NumPy's")
    return errstate.nested((), tuple(modes.items()))


def _strides(data: Any, value: Value) -> tuple[int, ...]:
    return tuple(fields(data, *[int] * value.ndim))


def _record_dependencies(graph: Graph) -> None:
    """Notes the impls that its shapes were checked against, so that replacing one fails a guard."""
    impl_dependencies = graph._signature.impl_dependencies
    for op in {node.op.original for node in graph.nodes}:
        if not op._builtin:
            impl_dependencies[op, "Abstract"] = op._impl("Abstract")
            if op._impl("Abstract") is None and info_of(op).returns:
                impl_dependencies[op, "Composite"] = op._impl("Composite")
