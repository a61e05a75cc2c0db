"""Calls that change nothing, which `decompose` leaves out. Reinplacing copies where it must."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._core.memory.indices import same_structure
from opreg._core.schema_info import info_of
from opreg._ir.nodes import Node
from opreg._ops.basics import CONVERT, COPY
from opreg._ops.views import RESHAPE_COPY
from opreg._ops.writes import ASSIGN
from opreg._passes.editor import Editor

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def stores_own_view(graph: Graph, node: Node) -> bool:
    """Whether it assigns a view to the place that it was taken from, as `x[i] += y` ends with."""
    if node.op._original is not ASSIGN or node.no_grad:
        return False
    base, value, path, _ = node._values
    for op, args in reversed(path):
        view = graph.producer(value)
        if view is None or view.op is not op or view.no_grad:
            return False
        if not same_structure(tuple(view._values[1:]), args):
            return False
        value = view._values[0]
    return value is base


def is_spare_copy(editor: Editor, node: Node, top: Node) -> bool:
    """Whether a built-in op's expansion copies an array that has only just been made."""
    if node.op is not CONVERT or not editor.out:
        return False
    if not top.op.original._builtin or top.op in (CONVERT, COPY, RESHAPE_COPY):
        return False
    value, last = node._values[0], editor.out[-1]
    return (
        value.dtype == node.outputs[0].dtype
        and (last.no_grad or not node.no_grad)
        and info_of(last.op).returns_one_fresh
        and last.outputs[0] is editor.names.get(value, value)
    )
