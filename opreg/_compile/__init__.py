"""Captures functions as graphs, guards them, and runs them."""

from opreg._compile.capture import capture
from opreg._compile.compiled import compile
from opreg._compile.graph import Graph
from opreg._ir.evaluating import evaluate
from opreg._ir.nodes import Node, Value
from opreg._leaves import leaf
from opreg._passes import (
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
