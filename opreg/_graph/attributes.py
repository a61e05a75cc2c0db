"""Guards on what the objects among a function's arguments, such as `self`, hold.

`compile` can capture again, so its guards are *strict*: they also cover new attributes, a class's
containers, and the object of a function that is a method or a callable object.
"""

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
from opreg._graph.guards import is_cache, names_in, same_constant
from opreg._graph.recorder import Recorder
from opreg._graph.signature import Attribute, Slot, unwrapped

_MAX_ATTRIBUTES = 5_000
_LONG = 100
_OPAQUE = (Tensor, Op, Graph, type, types.ModuleType, types.FunctionType, *PLAIN)
_CLASS_DATA = (types.MemberDescriptorType, Tensor, np.ndarray, *PLAIN)
_STRICT_CLASS_DATA = (*_CLASS_DATA, np.ufunc, tuple, list, dict)

Named = tuple[str, Any]


class Watched:
    """The attributes as they are before the function runs."""

    def __init__(self, fn: Any, slots: Sequence[Slot], recorder: Recorder, strict: bool) -> None:
        self._arguments = [(slot.name, slot.content) for slot in slots if slot.kind == "constant"]
        self._owners = [("self", fn)] if strict else []
        self._recorder, self._strict = recorder, strict
        given, own = self._now()
        self._before = given + own

    def finish(self) -> tuple[tuple[Attribute, ...], bool]:
        """The guards, and whether the function readied an object, so its next call may differ."""
        given, own = self._now()
        arrays = {_place(a) for a in self._before if isinstance(a.value, (Tensor, np.ndarray))}
        _refuse_traced(given + [a for a in own if _place(a) in arrays])
        after = {_place(a): a.value for a in given + own}
        sets_up = any(_is_set_up(a, after.get(_place(a), a.value)) for a in self._before)
        return _steady(self._before, after), sets_up

    def _now(self) -> tuple[list[Attribute], list[Attribute]]:
        recorder = self._recorder
        seen = set(recorder.given_to_ops)
        given, arrays = _reachable(self._arguments, seen, self._strict)
        for name, array in arrays:
            if _may_go_stale(array, recorder):
                # The same copy as the graph's constant, and the same again while it is unchanged.
                frozen = recorder.freeze(np.asarray(array), CPU).constant
                given.append(Attribute(name, array, None, frozen, "data"))
        # The function's own bare arrays are closed over, so their elements are constants.
        return given, _reachable(self._owners, seen, self._strict)[0]


def _reachable(
    roots: list[Named], seen: set[int], strict: bool
) -> tuple[list[Attribute], list[Named]]:
    """The attributes under `roots`, nearest first, and the bare arrays among their values."""
    found: list[Attribute] = []
    arrays = []
    # Long containers wait, or one vocabulary would use up the limit ahead of all the layers.
    short, long = collections.deque(roots), collections.deque[Named]()

    def visit(entry: Named) -> None:
        is_long = isinstance(entry[1], (tuple, list, dict)) and len(entry[1]) > _LONG
        (long if is_long else short).append(entry)

    while (short or long) and len(found) < _MAX_ATTRIBUTES:
        name, value = (short or long).popleft()
        value = unwrapped(value)
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            arrays.append((name, value))
        else:
            found += _contents(name, value, visit)
            found += _fields(name, value, visit, strict)
    return found, arrays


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


def _fields(
    name: str, value: Any, visit: Callable[[Any], None], strict: bool
) -> Iterator[Attribute]:
    own = getattr(value, "__dict__", None)
    if type(own) is not dict:
        own = {}
    elif strict:
        yield Attribute(f"the set of attributes of {name}", own, None, names_in(own), "names")
    for key, item in own.items():
        if not is_cache(key):
            visit((f"{name}.{key}", item))
            yield Attribute(f"{name}.{key}", own, key, item, "item")
    # Slots, and the defaults that a class gives, which the object may come to override.
    data = _STRICT_CLASS_DATA if strict else _CLASS_DATA
    keys = {k for cls in type(value).__mro__ for k, v in vars(cls).items() if isinstance(v, data)}
    for key in keys:
        if key not in own and not key.startswith("__") and hasattr(value, key):
            visit((f"{name}.{key}", item := getattr(value, key)))
            yield Attribute(f"{name}.{key}", value, key, item, "field")


def _place(attribute: Attribute) -> tuple[Any, ...]:
    return id(attribute.holder), attribute.key, attribute.kind


def _is_set_up(before: Attribute, now: Any) -> bool:
    if before.kind == "names":  # A new int is only a counter that has begun.
        return any(type(before.holder[key]) is not int for key in now - before.value)
    return type(before.value) in (type(None), bool) and now is not before.value


def _refuse_traced(attributes: list[Attribute]) -> None:
    for a in attributes:
        if type(a.value) is Tensor and a.value._owner is not None and a.value._owner.closed:
            raise CaptureError(
                f"the function stores a traced Tensor in {a.name}, which a graph cannot do. "
                "Return it, or write into a Tensor that is there already: x[...] = new."
            )


def _steady(before: list[Attribute], after: dict[Any, Any]) -> tuple[Attribute, ...]:
    """The attributes that the function left alone. One that it changes, a counter, is no input."""

    def is_steady(a: Attribute) -> bool:
        if (place := _place(a)) not in after:
            return False
        now = after[place]
        return bool(a.value == now) if a.kind == "equal" else same_constant(a.value, now)

    resized = {id(a.holder) for a in before if a.kind == "length" and not is_steady(a)}
    return tuple(
        a for a in before if is_steady(a) and not (a.kind == "position" and id(a.holder) in resized)
    )
