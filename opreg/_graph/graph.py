"""`Graph`: a captured function."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, final

from opreg._core import Tensor
from opreg._core.registry import changes
from opreg._errors import CallError
from opreg._functional.outputs import Ending
from opreg._functional.trees import Tree
from opreg._graph.ir import Node, Value
from opreg._graph.links import Links
from opreg._graph.planner import Copy
from opreg._graph.printing import format_graph
from opreg._graph.runtime import Runtime
from opreg._graph.signature import Signature


@final
class Graph:
    """A function as a list of op calls that write nothing. `capture` makes one.

    Calling it does what the function does, or raises `GuardError` before anything is written.
    A graph never changes: passes give new ones.
    """

    nodes: tuple[Node, ...]
    parameters: tuple[Tensor, ...]
    _name: str
    _signature: Signature
    _finals: tuple[Any, ...]  # The outputs, then the bases of those that are views.
    _ending: Ending
    _tree: Tree | None  # Of the function's result.
    _runtime: Runtime | None = None
    _links: Links | None = None

    def __init__(self) -> None:
        raise CallError("Graph is not called: use opreg.capture(fn)(*examples) or Graph.load(path)")

    @classmethod
    def _make(
        cls,
        name: str,
        signature: Signature,
        parameters: Sequence[Tensor],
        nodes: Sequence[Node],
        finals: Sequence[Any],
        ending: Ending,
        tree: Tree | None,
    ) -> Graph:
        graph = object.__new__(cls)
        graph._name, graph._signature, graph._ending, graph._tree = name, signature, ending, tree
        graph.parameters, graph.nodes, graph._finals = (
            tuple(parameters),
            tuple(nodes),
            tuple(finals),
        )
        return graph

    def _with(self, nodes: Sequence[Node], finals: Sequence[Any], **changed: Any) -> Graph:
        """The same function by other nodes. `changed` are fields of the signature."""
        signature = dataclasses.replace(self._signature, **changed)
        return Graph._make(
            self._name, signature, self.parameters, nodes, finals, self._ending, self._tree
        )

    @property
    def inputs(self) -> tuple[Value, ...]:
        """A value for each array among the arguments, in order."""
        specs = self._signature.sources
        return tuple(spec.value for spec in specs[: len(specs) - len(self.parameters)])

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The arrays and symbolic numbers returned, then the new value of each written source."""
        return self._finals[: self._ending.public]

    def producer(self, value: Value) -> Node | None:
        """The node that gives `value`. None for an input, a parameter or a constant."""
        return self._linked(value).producers.get(value)

    def users(self, value: Value) -> tuple[Node, ...]:
        """The nodes that read `value`, in order, each once. It may be among `outputs` too."""
        return tuple(self._linked(value).users[value])

    def parameter_of(self, value: Value) -> Tensor | None:
        """The Tensor among `parameters` that `value` stands for, if it is one."""
        return self._linked(value).parameters.get(value)

    def _linked(self, value: Value) -> Links:
        links = self._links = self._links or Links(self)
        if type(value) is not Value or value not in links.users:
            raise CallError(f"expected a Value of the graph {self._name}, but got {value!r}")
        return links

    def verify(self) -> None:
        """Raises `GraphError` for a node that writes, is out of order, or has wrong outputs."""
        from opreg._graph.passes.verification import verify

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
        from opreg._graph import files

        files.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Graph:
        """Reads and verifies a saved graph. It imports nothing: register the graph's ops first."""
        from opreg._graph import files

        return files.load(path)

    def to_dot(self) -> str:
        """A picture in Graphviz's language, with leaves, writes and copies marked."""
        from opreg._graph import pictures

        return pictures.to_dot(self)

    def to_svg(self) -> str:
        """The same as an SVG, with a row for each node. It needs no other program."""
        from opreg._graph import pictures

        return pictures.to_svg(self)

    def _repr_svg_(self) -> str:
        from opreg._graph import pictures

        return pictures.to_svg(self, limit=300)  # A notebook stores what it shows.

    def __reduce__(self) -> tuple[Any, ...]:
        from opreg._graph import files

        return files.reduce(self)

    def __copy__(self) -> Graph:
        return self

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        return f"<Graph {self._name} with {len(self.nodes)} nodes>"
