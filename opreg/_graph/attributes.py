"""Guards on what the objects among a function's arguments, such as `self`, hold."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opreg._core import CPU, Op, Tensor, is_floating
from opreg._core.layout import arrays_overlap, is_frozen
from opreg._errors import CaptureError
from opreg._functional.outputs import PLAIN
from opreg._graph.graph import Graph
from opreg._graph.guards import same_constant
from opreg._graph.recorder import Recorder
from opreg._graph.signature import Attribute, Slot

_MAX_ATTRIBUTES = 5_000
_OPAQUE = (Tensor, Op, Graph, type, types.ModuleType, types.FunctionType, *PLAIN)
_CLASS_DATA = (types.MemberDescriptorType, Tensor, np.ndarray, *PLAIN)


def attributes_in(slots: Sequence[Slot], recorder: Recorder) -> list[Attribute]:
    """All that can be reached from the constant arguments, as it is now."""
    found: list[Attribute] = []
    seen = set(recorder.given_to_ops)
    stack = [(slot.name, slot.content) for slot in slots if slot.kind == "constant"]
    while stack and len(found) < _MAX_ATTRIBUTES:
        name, value = stack.pop()
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            if _may_go_stale(value, recorder):
                # The same copy as the graph's constant, and the same again while it is unchanged.
                frozen = recorder.freeze(np.asarray(value), CPU).constant
                found.append(Attribute(name, value, None, frozen, "data"))
        else:
            found += _contents(name, value, stack.append)
            found += _fields(name, value, stack.append)
    return found


def _may_go_stale(array: Any, recorder: Recorder) -> bool:
    if is_frozen(array) or not (array.dtype.kind in "biuc" or is_floating(array.dtype)):
        return False
    # Memory that the graph reads on each run is expected to change.
    live = (source.outer._data for source in recorder.sources)
    return not any(type(data) is np.ndarray and arrays_overlap(data, array) for data in live)


def _contents(name: str, value: Any, visit: Callable[[Any], None]) -> Iterator[Attribute]:
    if isinstance(value, (tuple, list, collections.deque)):
        for i, item in zip(range(_MAX_ATTRIBUTES), value, strict=False):
            visit((f"{name}[{i}]", item))
            if not isinstance(value, tuple):
                yield Attribute(f"{name}[{i}]", value, i, item, "position")
    elif isinstance(value, (dict, types.MappingProxyType)):
        for key, item in value.items():
            visit((f"{name}[{key!r}]", item))
            yield Attribute(f"{name}[{key!r}]", value, key, item, "item")
    elif isinstance(value, (set, bytearray)):
        yield Attribute(name, value, None, value.copy(), "equal")
    if isinstance(value, (list, collections.deque, dict, types.MappingProxyType)):
        yield Attribute(f"len({name})", value, None, len(value), "length")


def _fields(name: str, value: Any, visit: Callable[[Any], None]) -> Iterator[Attribute]:
    own = getattr(value, "__dict__", None)
    own = own if type(own) is dict else {}
    for key, item in own.items():
        if not (type(key) is str and key.startswith("_compiled_")):  # A compiled method's graphs.
            visit((f"{name}.{key}", item))
            yield Attribute(f"{name}.{key}", own, key, item, "item")
    # Slots, and the defaults that a class gives, which the object may come to override.
    for key in {k for cls in type(value).__mro__ for k, v in vars(cls).items() if _is_data(k, v)}:
        if key not in own and hasattr(value, key):
            visit((f"{name}.{key}", item := getattr(value, key)))
            yield Attribute(f"{name}.{key}", value, key, item, "field")


def _is_data(key: str, member: Any) -> bool:
    return isinstance(member, _CLASS_DATA) and not key.startswith("__")


def steady(before: list[Attribute], after: list[Attribute]) -> tuple[Attribute, ...]:
    """The attributes that the function left alone. One that it changes, a counter, is no input."""
    for a in after:
        if type(a.value) is Tensor and a.value._owner is not None and a.value._owner.closed:
            raise CaptureError(
                f"the function stores a traced Tensor in {a.name}, which a graph cannot do. "
                "Return it, or write into a Tensor that is there already: x[...] = new."
            )
    now = {(id(a.holder), a.key, a.kind): a.value for a in after}

    def is_steady(a: Attribute) -> bool:
        if (key := (id(a.holder), a.key, a.kind)) not in now:
            return False
        return bool(a.value == now[key]) if a.kind == "equal" else same_constant(a.value, now[key])

    resized = {id(a.holder) for a in before if a.kind == "length" and not is_steady(a)}
    return tuple(
        a for a in before if is_steady(a) and not (a.kind == "position" and id(a.holder) in resized)
    )
