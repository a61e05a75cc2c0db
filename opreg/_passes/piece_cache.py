"""Copies the piece of an earlier, equal call, as an unrolled loop or a stack of layers has many.

A built-in Composite sees only its arguments' types and what it asks the recorder. So a piece that
asked nothing stands for every call with those types. Symbolic sizes are left out, since what is
known of them changes along the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Device, Op
from opreg._core.schema_info import map_leaves
from opreg._ir.nodes import Node, Value, operands, renamed
from opreg._passes.editor import Editor, Piece


class _NoKey(Exception):
    pass


def record_once(editor: Editor, node: Node, record: Callable[[], Piece | None]) -> Piece | None:
    """`record()`, which traces the Composite of a built-in node, or a copy of what it gave."""
    inputs = operands(node)
    try:
        arguments = _key(node._values, {value: at for at, value in enumerate(inputs)})
    except _NoKey:
        return record()
    key = node.op, node.source, node._grad_mode, node.errstate, arguments
    if (found := editor.pieces.get(key)) is not None:
        copy = _copy(found[1], dict(zip(found[0], inputs, strict=True)))
        editor.history += copy.nodes
        return copy
    before = editor.queries, len(editor.env.data_symbols)
    piece = record()
    if piece is not None and before == (editor.queries, len(editor.env.data_symbols)):
        editor.pieces[key] = inputs, piece._replace(nodes=list(piece.nodes))
    return piece


def _key(item: Any, places: dict[Value, int]) -> object:
    """Equal only for what a Composite cannot tell apart: 1 is not True, and 0.0 is not -0.0."""
    cls = type(item)
    if cls is Value:
        return places[item], _key(item.shape, places), _key(item.dtype, places), item.device
    if cls is list or isinstance(item, tuple):
        return cls, *[_key(each, places) for each in item]
    if cls is slice:
        return cls, _key((item.start, item.stop, item.step), places)
    if item is None or item is Ellipsis or cls in (int, str, Device, Op):
        return item
    if cls in (bool, float, complex):
        return cls, np.array(item).tobytes()
    if isinstance(item, np.dtype):
        return cls, item
    raise _NoKey


def _copy(piece: Piece, names: dict[Value, Value]) -> Piece:
    def fresh(value: Value) -> Value:
        names[value] = Value(value.shape, value.dtype, value.device)
        return names[value]

    nodes = [
        node._with(node.op, renamed(node, names)._values, map_leaves(fresh, node.outputs, Value))
        for node in piece.nodes
    ]
    return Piece(nodes, map_leaves(lambda value: names.get(value, value), piece.results, Value))
