"""Liveness analysis: which nodes a graph, or a part of one, cannot do without."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from opreg._ir.nodes import Node, operands, sizes_in, values_in
from opreg._ir.symbols import symbols_given, symbols_in, symbols_read
from opreg._symbolic import Symbol


def live_nodes(nodes: Sequence[Node], wanted: Any, bound: Container[Symbol] = ()) -> list[Node]:
    """The effects, and all that they or `wanted` need. `bound` are symbols that came before."""
    binders: dict[Symbol, Node] = {}
    for node in nodes:
        for symbol in symbols_given(node):
            if symbol not in bound:
                binders.setdefault(symbol, node)
    needed: set[Any] = set(values_in(wanted))
    needed.update(binders.get(symbol) for symbol in symbols_in(sizes_in(wanted)))
    live = []
    for node in reversed(nodes):
        if node._has_effect or node in needed or not needed.isdisjoint(values_in(node.outputs)):
            live.append(node)
            needed.update(operands(node))
            if binders:
                needed.update(map(binders.get, symbols_read(node) + symbols_given(node)))
    return live[::-1]
