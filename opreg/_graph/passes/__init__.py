"""Functions from a graph to a graph. None changes the graph that it is given."""

from opreg._graph.passes.decomposition import decompose, primitives

__all__ = ["decompose", "primitives"]
