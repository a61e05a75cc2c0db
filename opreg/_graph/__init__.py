"""Graphs: their form, their capture, and the way from one back to a program that runs."""

from opreg._graph.capture import capture
from opreg._graph.compiled import compile
from opreg._graph.evaluating import evaluate
from opreg._graph.graph import Graph
from opreg._graph.ir import Node, Value
from opreg._graph.leaves import leaf
from opreg._graph.passes import (
    decompose,
    merge_repeats,
    primitives,
    remove_dead_code,
    replace_nodes,
    rewrite,
)

__all__ = [
    "Graph",
    "Node",
    "Value",
    "capture",
    "compile",
    "decompose",
    "evaluate",
    "leaf",
    "merge_repeats",
    "primitives",
    "remove_dead_code",
    "replace_nodes",
    "rewrite",
]
