"""A graph as text."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import Device
from opreg._core.describe import describe
from opreg._core.memory.views import Step
from opreg._core.schema_info import info_of
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ops.views import GETITEM
from opreg._ops.writes import ASSIGN

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

_INLINE = 4  # A constant with up to this many elements is shown where it is used.


def value_names(graph: Graph) -> dict[Value, str]:
    """A short name for each value, but for constants small enough to be shown whole."""
    specs = graph._signature.sources
    arguments = len(graph.inputs)
    names = {s.value: s.name if i < arguments else f"p{i - arguments}" for i, s in enumerate(specs)}
    results = constants = 0
    for reads, gives in [
        *((operands(n), n.outputs) for n in graph.nodes),
        (graph._block.outputs, ()),
    ]:
        for value in values_in(reads):
            if value not in names and value.constant is not None and value.constant.size > _INLINE:
                names[value] = f"c{constants}"
                constants += 1
        for value in values_in(gives):
            names[value] = f"%{results}"
            results += 1
    return names


def format_graph(graph: Graph) -> str:
    names, signature = value_names(graph), graph._signature
    arguments = [
        f"{slot.name}: {describe(signature.sources[slot.content].value)}"
        if slot.kind == "array"
        else f"{slot.name}={format_argument(slot.content, names)}"
        if slot.kind == "constant"
        else slot.name
        for slot in signature.slots
    ]
    lines = [f"graph {graph._name}({', '.join(arguments)}):"]
    for value, name in names.items():
        if value.constant is not None:
            lines.append(f"  constant {name}: {describe(value)}")
    for spec in signature.sources[len(graph.inputs) :]:
        lines.append(f"  parameter {names[spec.value]}: {describe(spec.value)}")
    for spec in signature.sources:
        if spec.layout is not None:
            layout = "is in C order" if spec.layout == "C" else f"has strides {spec.layout}"
            lines.append(f"  guard {names[spec.value]} {layout}")
        if spec.placement is not None and signature.sources[spec.placement.leader] is not spec:
            verb = "is" if spec.placement.strides is None else "overlaps"
            leader = signature.sources[spec.placement.leader].value
            lines.append(f"  guard {names[spec.value]} {verb} {names[leader]}")
    lines += [f"  guard {g.condition}  # {_short(g.location)}" for g in signature.guards]
    lines += [f"  {format_node(node, names)}  # {_short(node.source)}" for node in graph.nodes]
    for source, at in graph._output_spec.writes:
        target = names[signature.sources[source].value]
        lines.append(f"  {target} <- {format_argument(graph._block.outputs[at], names)}")
    outputs = iter(graph._block.outputs)
    results = [
        format_argument(content if kind == "constant" else next(outputs), names)
        for kind, content in graph._output_spec.results
    ]
    lines.append(f"  return {', '.join(results)}".rstrip())
    return "\n".join(lines)


def format_node(node: Node, names: dict[Value, str]) -> str:
    parts = [format_argument(value, names) for value in node.args]
    if node.op is GETITEM:
        parts[1] = _key(node.args[1])
    if node.op._original is ASSIGN:
        parts[2:] = [f"at={_path(node.args[2], names)}"] if node.args[2] else []
    for name, value in node.kwargs.items():
        if name == info_of(node.op).names[-1] and node.op._original is not None:
            shown = [f"{i}: {_path(path, names) or '[...]'}" for i, _, path in value]
            parts.append(f"views={{{', '.join(shown)}}}")
        else:
            parts.append(f"{name}={format_argument(value, names)}")
    outputs = ", ".join(_output(output, names) for output in node.outputs)
    text = f"{node.op.name}({', '.join(parts)}){' [no_grad]' * node.no_grad}"
    if node.errstate:
        text += f" [{', '.join(map('='.join, node.errstate))}]"
    return f"{outputs} = {text}" if outputs else text


def _output(output: Any, names: dict[Value, str]) -> str:
    if type(output) is Value:
        return f"{names[output]}: {describe(output)}"
    if isinstance(output, (list, tuple)):
        return f"[{', '.join(_output(item, names) for item in output)}]"
    return format_argument(output, names)


def format_argument(value: Any, names: dict[Value, str]) -> str:
    if type(value) is Value:
        if value in names:
            return names[value]
        assert value.constant is not None
        return str(value.constant[()] if not value.shape else value.constant.tolist())
    if type(value) is Step:
        return _path((value,), names)
    if isinstance(value, (list, tuple)):
        items = ", ".join(format_argument(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k!r}: {format_argument(v, names)}' for k, v in value.items())}}}"
    if isinstance(value, np.ndarray):
        return f"<{describe(value)}>"
    if isinstance(value, (np.dtype, Device)):
        return str(value)
    text = repr(value)
    return f"<{type(value).__name__}>" if " at 0x" in text or "\n" in text else text


def _path(path: Any, names: dict[Value, str]) -> str:
    return "".join(
        _key(args[0])
        if op is GETITEM
        else f".{op.__name__}({', '.join(format_argument(arg, names) for arg in args)})"
        for op, args in path
    )


def _key(key: tuple[Any, ...]) -> str:
    def show(item: Any) -> str:
        if type(item) is not slice:
            return "..." if item is Ellipsis else str(item)
        parts = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
        return ":".join("" if part is None else str(part) for part in parts)

    return f"[{', '.join(map(show, key[:-1] if len(key) > 1 and key[-1] is Ellipsis else key))}]"


def _short(location: str) -> str:
    return os.path.basename(location)
