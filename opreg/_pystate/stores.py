"""Finds the traced values that a function has stored, and puts others in their places."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np

from opreg._bits import VALUES
from opreg._pystate import native
from opreg._pystate.guards import ABSENT, get_field
from opreg._pystate.native import CELL, is_closed, namespace_of
from opreg._pystate.places import refill

_ENDS = (*VALUES, type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType)


class Substitution:
    """Goes through a value and the objects under it, other than those whose ids are `known`.

    `replace` gives what is to stand in an object's place, or ABSENT to go on into that object.
    Mutable objects change in place, and tuples are made anew.
    """

    def __init__(self, replace: Callable[[Any], Any], known: Container[int]) -> None:
        self._replace, self._known = replace, known
        self.seen: dict[int, Any] = {}
        self._waiting: list[Any] = []
        self.count = 0
        self.obstacle: Any = None  # An object that holds one to be replaced, and cannot change.

    def __call__(self, value: Any) -> Any:
        result = self._of(value)
        while self._waiting:
            self._enter(self._waiting.pop())
        return result

    def within(self, container: Any) -> None:
        """The same for the items of one of the known objects."""
        self._enter(container)
        self(None)

    def _of(self, value: Any) -> Any:
        if (new := self._replace(value)) is not ABSENT:
            self.count += 1
            return new
        cls = type(value)
        if issubclass(cls, tuple):
            items = self._all(tuple.__iter__(value))
            return value if items is None else tuple.__new__(cls, items)
        if cls is slice:
            items = self._all((value.start, value.stop, value.step))
            return value if items is None else slice(*items)
        if (
            not issubclass(cls, _ENDS)
            and id(value) not in self._known
            and id(value) not in self.seen
        ):
            self.seen[id(value)] = value
            self._waiting.append(value)
        return value

    def _all(self, items: Any) -> list[Any] | None:
        """None if they all stay."""
        old = list(items)
        new = [self._of(item) for item in old]
        return new if any(a is not b for a, b in zip(old, new, strict=True)) else None

    def _enter(self, value: Any) -> None:
        cls = type(value)
        base: Any = native.native_base(cls)
        if issubclass(cls, np.ndarray):
            if value.dtype == object and (items := self._all(value.flat)) is not None:
                for i, item in enumerate(items):
                    value.flat[i] = item
        elif is_closed(value):
            return
        elif issubclass(cls, dict):
            ordered: Any = (
                collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
            )
            pairs = list(ordered.items(value))
            if self._all(key for key, _ in pairs) is not None:
                refill(ordered, value, self._all(pairs))
            else:
                self._replace_items(partial(ordered.__setitem__, value), pairs)
        elif base in (list, collections.deque):
            self._replace_items(
                partial(base.__setitem__, value), list(enumerate(base.__iter__(value)))
            )
        elif base is set:
            if (items := self._all(set.__iter__(value))) is not None:
                refill(set, value, items)
        elif cls is types.CellType:
            self._field(value, CELL)
        elif cls is types.FunctionType:
            self._all((*(value.__closure__ or ()), value.__kwdefaults__))
            value.__defaults__ = self._of(value.__defaults__)
        elif base not in (object, types.SimpleNamespace):
            count = self.count
            self._all(part for part in gc.get_referents(value) if part is not namespace_of(value))
            self.obstacle = value if self.count > count else self.obstacle
        if not issubclass(cls, np.ndarray):
            self._of(namespace_of(value))
            for slot in _slots(cls):
                self._field(value, slot)

    def _replace_items(self, put: Callable[[Any, Any], None], pairs: Any) -> None:
        for key, old in pairs:
            if (new := self._of(old)) is not old:
                put(key, new)

    def _field(self, holder: Any, descriptor: Any) -> None:
        old = get_field(holder, descriptor)
        if old is not ABSENT and (new := self._of(old)) is not old:
            descriptor.__set__(holder, new)


def holds(value: Any, is_wanted: Callable[[Any], bool], known: Container[int]) -> bool:
    search = Substitution(lambda item: item if is_wanted(item) else ABSENT, known)
    search(value)
    return search.count > 0


def _slots(cls: type) -> list[Any]:
    fields = [
        f for base in cls.__mro__ if native.is_python_class(base) for f in vars(base).values()
    ]
    return [field for field in fields if type(field) is types.MemberDescriptorType]
