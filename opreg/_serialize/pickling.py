"""Pickles hold the manifest of a file, and beside it the objects that a file cannot hold.

Those, a user's ops, and parameters go the ordinary way of pickle. So a worker imports the modules
that it needs, and a Tensor that is pickled along with the graph is still the graph's parameter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import CPU, Array, Op, Tensor
from opreg._core.memory.overlap import overlaps_itself
from opreg._core.memory.views import is_writeable
from opreg._core.pytree import Tree
from opreg._pystate.guards import ABSENT, Guard, Guards, Kind, same
from opreg._pystate.native import namespace_of
from opreg._serialize import buffers, classes
from opreg._serialize.parameters import link_of, with_specs
from opreg._serialize.reader import Reader
from opreg._serialize.writer import Writer

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


class PickleWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.objects: list[Any] = []
        self._ordinary: set[int] = set()  # The parameters that pickle on their own without loss.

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
        hosted = [p for p in roots if p.device is CPU and p._buffer is not None]
        # A pickle closes gaps, which matters only to a guard or to the steps of a view.
        bound = {id(p) for spec, p in with_specs(graph) if spec.layout or not is_writeable(p)}
        bound |= {id(link[0]) for p in graph.parameters if (link := link_of(p, held))}
        special = {id(p) for p in hosted if not p._buffer.flags.forc and id(p) in bound}
        special |= {id(p) for p in hosted if overlaps_itself(p._buffer)}
        for group in buffers.overlapping([p._buffer for p in hosted]):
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


def state_guards_of(graph: Graph) -> Any:
    """Pickle keeps an object's identity, but not that of its dict, and takes no descriptor."""

    def saved(guard: Guard) -> Guard:
        if guard.owner is not None:
            return guard._replace(holder=None)
        if guard.kind is Kind.FIELD:
            return guard._replace(key=getattr(guard.key, "fget", guard.key).__name__)
        return guard._replace(value=None) if guard.kind is Kind.OBJECT else guard

    return [tuple(saved(guard)) for guard in graph._signature.state], graph._signature.call


def restore_state_guards(graph: Graph, saved: Any) -> None:
    def restored(guard: Guard) -> Guard:
        if guard.owner is not None:
            return guard._replace(holder=namespace_of(guard.owner))
        if guard.kind is Kind.FIELD:
            return guard._replace(key=getattr(type(guard.holder), guard.key))
        return (
            guard._replace(value=namespace_of(guard.holder)) if guard.kind is Kind.OBJECT else guard
        )

    if type(saved) is list:
        guards, call = Guards(_from_format_1(*each) for each in saved), None
    else:
        guards, call = Guards(restored(Guard(*each)) for each in saved[0]), saved[1]
    graph._signature = dataclasses.replace(graph._signature, state=guards, call=call)


def _from_format_1(
    name: str, holder: Any, is_owner: bool, key: Any, value: Any, kind: str
) -> Guard:
    """A guard as release 0.1 pickled it."""
    if kind == "data":
        return Guard(Kind.ARRAY, holder, None, value, name, "")
    read = {"item": _item, "position": _item, "field": _field, "length": _length, "equal": _equal}
    holder, owner = (vars(holder), holder) if is_owner else (holder, None)
    return Guard(Kind.READ, holder, partial(read[kind], key, value), True, name, "", owner)


def _item(key: Any, value: Any, holder: Any) -> bool:
    is_there = key < len(holder) if isinstance(holder, Sequence) else key in holder
    return is_there and same(holder[key], value)


def _field(key: Any, value: Any, holder: Any) -> bool:
    return same(getattr(holder, key, ABSENT), value)


def _length(key: Any, value: Any, holder: Any) -> bool:
    return bool(len(holder) == value)


def _equal(key: Any, value: Any, holder: Any) -> bool:
    return bool(holder == value)
