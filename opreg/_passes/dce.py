"""Dead-code elimination (DCE)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._ir.liveness import live_nodes
from opreg._passes.editor import check_graph

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """The graph without the nodes that no result, written input or effect needs."""
    check_graph(graph, "remove_dead_code")
    wanted = [graph._block.outputs, [alias.steps for alias in graph._output_spec.aliases]]
    nodes = live_nodes(graph.nodes, wanted, set(graph._signature.outer_symbols))
    return graph._with(nodes, graph._block.outputs)
