"""Pickles hold the manifest of a file, and beside it the objects that a file cannot hold.

Those, a user's ops, and parameters go the ordinary way of pickle. So a worker imports the modules
that it needs, and a Tensor that is pickled along with the graph is still the graph's parameter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import CPU, Array, Op, Tensor
from opreg._functional.trees import Tree
from opreg._graph.files import buffers, classes
from opreg._graph.files.parameters import link_of
from opreg._graph.files.reader import Reader
from opreg._graph.files.writer import Writer
from opreg._graph.graph import Graph
from opreg._graph.signature import Attribute, unwrapped


class PickleWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.objects: list[Any] = []
        self._ordinary: set[int] = set()  # The parameters of which their own pickle loses nothing.

    def opaque(self, item: Any) -> list[Any]:
        self.objects.append(item)
        return ["object", len(self.objects) - 1]

    def op(self, op: Op) -> list[Any]:
        entry = super().op(op)
        if entry[0] == "op" and not op._builtin:
            self.objects.append(op)
        elif op.name.startswith("ufunc::"):
            self.objects.append(op.kernel("CPU"))
        return entry

    def leaf(self, op: Op) -> Any:
        return self.opaque(op)[1]

    def gradient(self, op: Op) -> list[Any]:
        self.op(op)
        return super().gradient(op)

    def cls(self, cls: type) -> list[Any]:
        return super().cls(cls) if isinstance(cls, classes.StandIn) else self.opaque(cls)

    def check_result(self, tree: Tree) -> None:
        pass

    def parameters(self, graph: Graph) -> list[int]:
        held = set(map(id, graph.parameters))
        roots = [p for p in graph.parameters if link_of(p, held) is None]
        hosted = [p for p in roots if p.device is CPU and p._data is not None]
        special = {id(p) for p in hosted if not p._data.flags.forc}
        for group in buffers.overlapping([p._data for p in hosted]):
            special.update(id(hosted[i]) for i in group if len(group) > 1)
        self._ordinary.update(id(p) for p in graph.parameters if id(p) not in special)
        return super().parameters(graph)

    def unlinked(self, tensor: Tensor) -> list[Any]:
        return self.opaque(tensor) if id(tensor) in self._ordinary else super().unlinked(tensor)


class PickleReader(Reader):
    readers = Reader.readers | dict.fromkeys(("object", "leaf"), lambda r, data: r.objects[data[0]])

    def __init__(self, memory: Sequence[Array], objects: Sequence[Any]) -> None:
        super().__init__([np.require(buffer, requirements="W") for buffer in memory])
        self.objects = objects


def attributes_of(graph: Graph) -> list[tuple[Any, ...]]:
    """The guards on fields of objects. Pickle keeps an object's identity, but not its dict's."""
    signature = graph._signature
    found = [slot.content for slot in signature.slots] + [a.value for a in signature.attributes]
    owners = {id(vars(item)): item for item in _inside(found) if hasattr(item, "__dict__")}
    return [
        (name, owners.get(id(holder), holder), id(holder) in owners, *rest)
        for name, holder, *rest in signature.attributes
    ]


def _inside(items: Any) -> list[Any]:
    found = []
    for item in items:
        found += _inside(item) if type(item) in (tuple, list) else [unwrapped(item)]
    return found


def guard_attributes(graph: Graph, saved: list[tuple[Any, ...]]) -> None:
    attributes = [
        Attribute(name, vars(holder) if is_owner else holder, *rest)
        for name, holder, is_owner, *rest in saved
    ]
    graph._signature = dataclasses.replace(graph._signature, attributes=tuple(attributes))
