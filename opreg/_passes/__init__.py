"""Functions from a graph to a graph. None changes the graph that it is given."""

from opreg._passes.cse import merge_repeats
from opreg._passes.dce import remove_dead_code
from opreg._passes.decomposition import decompose, primitives
from opreg._passes.replacing import replace_nodes
from opreg._passes.rewriting import rewrite

__all__ = [
    "decompose",
    "merge_repeats",
    "primitives",
    "remove_dead_code",
    "replace_nodes",
    "rewrite",
]
