"""`Graph`: a captured function."""

from __future__ import annotations

import os
from typing import Any, final

from opreg._compile.runtime import Runtime
from opreg._core.registry import changes
from opreg._errors import CallError
from opreg._ir.graph import GraphBase
from opreg._ir.printing import format_graph
from opreg._ir.verification import verify
from opreg._passes.reinplace import Copy


@final
class Graph(GraphBase):
    """A function as a list of op calls that write nothing. `capture` makes one.

    Calling it does what the function does, or raises `GuardError` before anything is written.
    A graph never changes: passes give new ones.
    """

    _runtime: Runtime | None = None

    def __init__(self) -> None:
        raise CallError("Graph is not called: use opreg.capture(fn)(*examples) or Graph.load(path)")

    def verify(self) -> None:
        """Raises `GraphError` for a node that writes, is out of order, or has wrong outputs."""
        verify(self)

    def _ready(self) -> Runtime:
        runtime = self._runtime
        if runtime is None or runtime.epoch != changes.count:
            runtime = self._runtime = Runtime(self)
        return runtime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._ready().accept(args, kwargs)()

    def copies(self) -> list[Copy]:
        """Each copy that a run makes and eager NumPy would not, with its `reason`."""
        return list(self._ready().plan.copies)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph, with its parameters, to a file. A failure leaves `path` as it was."""
        from opreg import _serialize

        _serialize.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Graph:
        """Reads and verifies a saved graph. It imports nothing: register the graph's ops first."""
        from opreg import _serialize

        return _serialize.load(Graph, path)

    def to_dot(self) -> str:
        """A picture in Graphviz's language, with `leaf` nodes, writes and copies marked."""
        from opreg._compile import visualize

        return visualize.to_dot(self)

    def to_svg(self) -> str:
        """The same as an SVG, with a row for each node. It needs no other program."""
        from opreg._compile import visualize

        return visualize.to_svg(self)

    def _repr_svg_(self) -> str:
        from opreg._compile import visualize

        return visualize.to_svg(self, limit=300)  # A notebook stores what it shows.

    def __reduce__(self) -> tuple[Any, ...]:
        from opreg import _serialize

        return unpickle, _serialize.pickle_state(self)

    def __copy__(self) -> Graph:
        return self

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        return f"<Graph {self._name} with {len(self.nodes)} nodes>"


def unpickle(*state: Any) -> Graph:
    from opreg import _serialize

    return _serialize.from_pickle_state(Graph, *state)
