"""Functions from a graph to a graph. None changes the graph that it is given."""

from opreg._graph.passes.cleanup import merge_repeats, remove_dead_code
from opreg._graph.passes.decomposition import decompose, primitives
from opreg._graph.passes.replacing import replace_nodes
from opreg._graph.passes.rewriting import rewrite

__all__ = [
    "decompose",
    "merge_repeats",
    "primitives",
    "remove_dead_code",
    "replace_nodes",
    "rewrite",
]
