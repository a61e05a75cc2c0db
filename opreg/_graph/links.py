"""Who gives and who reads each value of a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._graph.ir import Node, Value, operands, values_in

if TYPE_CHECKING:
    from opreg._graph.graph import Graph


class Links:
    """Kept on the graph and not on its values, which other graphs may share."""

    def __init__(self, graph: Graph) -> None:
        sources = [spec.value for spec in graph._signature.sources]
        self.parameters = dict(zip(sources[len(graph.inputs) :], graph.parameters, strict=True))
        self.producers: dict[Value, Node] = {}
        self.users: dict[Value, list[Node]] = {v: [] for v in values_in([sources, graph._finals])}
        for node in graph.nodes:
            for value in dict.fromkeys(operands(node)):
                self.users.setdefault(value, []).append(node)
            for value in values_in(node.outputs):
                self.producers[value] = node
                self.users.setdefault(value, [])
