"""`Executable`: a graph as JAX's own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from opreg._compile.graph import Graph
from opreg._lowering.program import PLACE, HostProgram, lower
from opreg.jax._host import JaxHost


class Executable:
    """Lowers a graph, or raises `UnsupportedError` with the op and its line.

    `graph` is the lowered one, which may have more guards and parameters.
    """

    def __init__(self, graph: Graph) -> None:
        host = JaxHost()
        self.graph = graph = lower(graph, host)
        block = graph._block._replace(outputs=list(graph.outputs))
        self._program = HostProgram(block, graph._signature.symbols, host)

    def __call__(self, sources: Sequence[Any], bindings: dict[Any, Any]) -> list[Any]:
        """`graph.outputs`, given a JAX array for each source and a number for each symbol."""
        with jax.enable_x64(True):
            return list(self._program({**bindings, PLACE: None}, sources))
