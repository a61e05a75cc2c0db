"""Guards on Python state. C++ passes those whose addresses or bytes match."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opreg._bits import VALUES, same_elements
from opreg._C import first_doubt


class Absent(enum.Enum):
    ABSENT = "absent"


ABSENT = Absent.ABSENT  # The value of a key, a slot or a cell that is not set.


class Kind(enum.IntEnum):
    """What a guard holds of its `holder`. The numbers are those of csrc/state_guards.cpp."""

    ITEM = 0  # A dict has `value` at `key`.
    FIELD = 1  # The descriptor `key` gives `value`.
    OBJECT = 2  # Its class is `key`, and its `__dict__` is `value`.
    LIST = 3  # Its items are `value`.
    DICT = 4  # Its keys are `key`, and its values `value`.
    KEYS = 5  # A dict has no key among the names `value` that is not in `key`.
    ENTRIES = 6  # A dict begins with the keys `key` and the values `value`.
    ARRAY = 7  # It equals `value`, which is itself if it is read-only.
    READ = 8  # `key(holder)` gives `value`.


class Guard(NamedTuple):
    kind: Kind
    holder: Any
    key: Any
    value: Any
    name: str
    where: str
    owner: Any = None  # The object whose namespace `holder` is.

    def renewed(self) -> Guard | None:
        """The same with the present value, if it is on a single one."""
        if self.kind is Kind.ITEM:
            return self._replace(value=dict.get(self.holder, self.key, ABSENT))
        is_field = self.kind is Kind.FIELD
        return self._replace(value=get_field(self.holder, self.key)) if is_field else None

    def holds(self) -> bool:
        """For a guard that C++ did not pass."""
        kind, holder, key, value = self[:4]
        if kind is Kind.ITEM:
            return same(dict.get(holder, key, ABSENT), value)
        if kind is Kind.FIELD:
            return same(get_field(holder, key), value)
        if kind is Kind.LIST:
            return same(tuple(list.copy(holder)), value)
        if kind is Kind.DICT:
            return same((tuple(dict.keys(holder)), tuple(dict.values(holder))), (key, value))
        if kind is Kind.KEYS:
            return bool(value.isdisjoint(holder.keys() - key))
        if kind is Kind.ARRAY:
            return holder is not value and same_elements(holder, value)
        return kind is Kind.READ and same(key(holder), value)


class Guards(tuple[Guard, ...]):
    __slots__ = ()

    def failure(self) -> Guard | None:
        """The first guard that does not hold."""
        at = first_doubt(self, 0, ABSENT)
        while at is not None:
            if not self[at].holds():
                return self[at]
            at = first_doubt(self, at + 1, ABSENT)
        return None


def merged(guards: Iterable[Guard]) -> Guards:
    """Each guard once, as many calls of one impl give the same ones."""

    def identity(guard: Guard) -> Any:
        key = guard.key if guard.kind is Kind.ITEM else id(guard.key)
        if guard.kind is Kind.KEYS:
            return id(guard.holder), guard.value
        if guard.kind in (Kind.DICT, Kind.ENTRIES):
            return guard.kind, id(guard.holder)
        return guard.kind, id(guard.holder), key

    return Guards({identity(guard): guard for guard in guards}.values())


def get_field(holder: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(holder, type(holder))
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return ABSENT


def same(a: Any, b: Any) -> bool:
    """One object, or values equal in type and bits: 0.0 is not -0.0, and a NaN is itself."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if issubclass(kind, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if issubclass(kind, np.generic):
        return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())
    if kind is float or kind is complex:
        return struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    if kind is slice:
        return same((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    return issubclass(kind, VALUES) and bool(a == b)
