"""Visualizes a graph: DOT for Graphviz, and an SVG that needs no other program."""

from __future__ import annotations

import html
import os
import unicodedata
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._core.describe import describe
from opreg._core.schema_info import leaves
from opreg._ir.nodes import Node, sizes_in, values_in
from opreg._ir.printing import format_argument, format_node, value_names
from opreg._symbolic import Sym, symbols_of

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

_FILLS = {
    "input": "#e3f0fb",
    "op": "#f6f6f6",
    "leaf": "#e1f3dc",
    "write": "#ffe9c7",
    "copy": "#ffd9d6",
    "output": "#e3f0fb",
}
_LONGEST = 110  # Characters in a line.


class Box(NamedTuple):
    kind: str  # A key of _FILLS.
    text: str
    note: str
    needs: tuple[int, ...] = ()  # The boxes that it reads.


def boxes_of(graph: Graph) -> list[Box]:
    """The inputs, the nodes in order, the writes to inputs, and the result."""
    names, specs = value_names(graph), graph._signature.sources
    reasons: dict[Any, list[str]] = defaultdict(list)
    for copy in graph.copies():
        reasons[copy.node or copy.value].append(f"copy: {copy.reason}")
    boxes: list[Box] = []
    places: dict[Any, int] = {}

    def add(kind: str, text: str, notes: list[str], reads: Any, gives: Any, owner: Any) -> None:
        copies = [why for key in (owner, *values_in(gives)) for why in reasons.pop(key, ())]
        sizes = [s for size in leaves(reads, Sym) for s in symbols_of(size)]
        needs = {places[key] for key in (*values_in(reads), *sizes) if key in places}
        note = ", ".join(notes + copies)
        boxes.append(Box("copy" if copies else kind, _line(text), _line(note), (*sorted(needs),)))
        places.update(dict.fromkeys(values_in(gives), len(boxes) - 1))
        for size in sizes_in(gives) if type(owner) is Node else ():
            for symbol in symbols_of(size):
                if symbol.from_data:
                    places.setdefault(symbol, len(boxes) - 1)

    info = {s.value: "input" if i < len(graph.inputs) else "parameter" for i, s in enumerate(specs)}
    for value, name in names.items():
        if value in info or value.constant is not None:
            add(
                "input",
                f"{name}: {describe(value)}",
                [info.get(value, "constant")],
                (),
                value,
                None,
            )
    for node in graph.nodes:
        marks = ["leaf"] * node.op.original._leaf + ["write"] * (node.op is not node.op.original)
        notes = [*marks, os.path.basename(node.source)]
        add((*marks, "op")[0], format_node(node, names), notes, node._values, node.outputs, node)
    for source, at in graph._output_spec.writes:
        value = graph._block.outputs[at]
        text = f"{names[specs[source].value]} <- {format_argument(value, names)}"
        add("write", text, ["write"], value, (), None)
    results = graph.outputs[: len(graph.outputs) - len(graph._output_spec.writes)]
    text = f"return {', '.join(format_argument(value, names) for value in results)}"
    add("output", text.rstrip(), [], results, (), None)
    return boxes


def _line(text: str) -> str:
    """One short line that DOT and XML can both hold."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: _LONGEST + 1])
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def to_dot(graph: Graph) -> str:
    def quoted(*lines: str) -> str:
        # Graphviz reads entities and backslash codes even inside quotes.
        safe = (
            s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in lines if s
        )
        return '"' + "\\n".join(safe) + '"'

    lines = [
        f"digraph {quoted(_line(graph._name))} {{",
        '  node [shape=box, style="rounded,filled", fontname="monospace", fontsize=10];',
    ]
    for i, box in enumerate(boxes_of(graph)):
        lines.append(
            f'  n{i} [label={quoted(box.text, box.note)}, fillcolor="{_FILLS[box.kind]}"];'
        )
        lines += [f"  n{need} -> n{i};" for need in box.needs]
    return "\n".join([*lines, "}", ""])


_ROW, _BOX, _LANE, _LETTER, _SMALL_LETTER, _MARGIN = 34, 26, 11, 7.3, 6.1, 10


def to_svg(graph: Graph, limit: int | None = None) -> str:
    """One row for each box, in the order that they run, with each value's uses on a lane."""
    boxes = boxes_of(graph)
    if limit is not None and len(boxes) > limit:
        rest = f"... and {len(boxes) - limit} more"
        boxes = [*boxes[:limit], Box("op", rest, "print(graph) shows all")]
    users = defaultdict(list)
    for i, box in enumerate(boxes):
        for need in box.needs:
            users[need].append(i)
    lanes = _lanes(users)
    left = _MARGIN + _LANE * (max(lanes.values(), default=0) + 2)
    inner = max(_width(b.text) * _LETTER + _width(b.note) * _SMALL_LETTER for b in boxes) + 44
    width, height = round(left + inner + _MARGIN), len(boxes) * _ROW + 2 * _MARGIN - _ROW + _BOX
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" role="img">',
        f"<title>{html.escape(_line(graph._name))}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for source, lane in lanes.items():
        parts += _wires(source, users[source], left, left - _LANE * (lane + 2))
    for i, box in enumerate(boxes):
        top = _MARGIN + i * _ROW
        parts += [
            f'<rect x="{left}" y="{top}" width="{inner:.0f}" height="{_BOX}" rx="5" '
            f'fill="{_FILLS[box.kind]}" stroke="#999"/>',
            f'<text x="{left + 10}" y="{top + 17}" fill="#111">{html.escape(box.text)}</text>',
            f'<text x="{left + inner - 10:.0f}" y="{top + 17}" text-anchor="end" font-size="10" '
            f'fill="#555">{html.escape(box.note)}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _lanes(users: dict[int, list[int]]) -> dict[int, int]:
    """For each box that is read, the nearest lane that is free until its last reader."""
    ends: list[int] = []
    lanes = {}
    for source in sorted(users):
        lane = next((i for i, end in enumerate(ends) if end <= source), len(ends))
        ends[lane : lane + 1] = [users[source][-1]]
        lanes[source] = lane
    return lanes


def _wires(source: int, readers: list[int], left: int, x: int) -> list[str]:
    start = _MARGIN + source * _ROW + _BOX - 7
    parts = []
    for reader in readers:
        end = _MARGIN + reader * _ROW + 7
        parts += [
            f'<path d="M{left} {start}H{x + 5}q-5 0 -5 5V{end - 5}q0 5 5 5H{left - 5}" fill="none" '
            'stroke="#667"/>',
            f'<path d="M{left} {end}l-7 -3v6z" fill="#667"/>',
        ]
    return parts
