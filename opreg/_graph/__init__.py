"""Graphs: their form, their capture, and the way from one back to a program that runs."""

from opreg._graph.capture import capture
from opreg._graph.compiled import compile
from opreg._graph.graph import Graph
from opreg._graph.ir import Node, Value
from opreg._graph.passes import decompose, primitives

__all__ = ["Graph", "Node", "Value", "capture", "compile", "decompose", "primitives"]
