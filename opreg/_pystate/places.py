"""The mutable things that a function can reach, each with a copy from before it was touched."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from opreg._bits import same_elements
from opreg._pystate.guards import ABSENT, Guard, Kind, get_field, same

ChangeKind = Literal["store", "fill", "append", "draw"]


class Use(NamedTuple):
    where: str
    is_read: bool
    is_store: bool = False

    def joined(self, other: Use | None) -> Use:
        """Both uses. A message should name the line of a store."""
        if other is None:
            return self
        where = self.where if self.is_store and not other.is_store else other.where
        return Use(where, self.is_read or other.is_read, self.is_store or other.is_store)


@dataclasses.dataclass(eq=False)
class Change:
    """A "fill" sets what was absent or None, and a "draw" moves a random generator."""

    kind: ChangeKind
    name: str
    where: str
    is_read: bool
    holder: Any
    before: Any
    after: Any
    put: Callable[[Any], None]  # Takes a value of the form of `before` and `after`.
    is_whole: bool = False  # These are all the contents of `holder`, and not one value in it.

    def __str__(self) -> str:
        verb = {"draw": "draws from", "append": "appends to"}.get(self.kind, "changes")
        return f"{verb} {self.name} at {self.where}"


class Place:
    """`use` is None until some code that runs has a path to it."""

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name
        self.use: Use | None = None

    def note(self, use: Use) -> None:
        self.use = use.joined(self.use)

    def settle(self) -> Iterator[Change | Guard]:
        """Once the function has ended: what it changed here, and guards on the rest."""
        raise NotImplementedError

    def _change(self, kind: ChangeKind, before: Any, after: Any, put: Any) -> Change:
        assert self.use is not None
        where, is_read = self.use[:2]
        return Change(kind, self.name, where, is_read, self.holder, before, after, put, True)

    def _guard(self, kind: Kind, key: Any, value: Any) -> Guard:
        assert self.use is not None
        return Guard(kind, self.holder, key, value, self.name, self.use.where)


def _kind_of_store(before: Any) -> ChangeKind:
    return "fill" if before is ABSENT or before is None else "store"


class Field(Place):
    """A slot, a cell, or a Tensor's `grad`."""

    def __init__(self, holder: Any, descriptor: Any, name: str) -> None:
        super().__init__(holder, name)
        self.descriptor, self.before = descriptor, get_field(holder, descriptor)

    def take(self, key: Any, use: Use) -> tuple[Any, str]:
        self.note(use)
        return self.before, self.name

    def put(self, value: Any) -> None:
        if value is not ABSENT:
            self.descriptor.__set__(self.holder, value)
        elif get_field(self.holder, self.descriptor) is not ABSENT:
            self.descriptor.__delete__(self.holder)

    def settle(self) -> Iterator[Change | Guard]:
        if self.use is None:
            return
        if same(after := get_field(self.holder, self.descriptor), self.before):
            yield self._guard(Kind.FIELD, self.descriptor, self.before)
        else:
            change = self._change(_kind_of_store(self.before), self.before, after, self.put)
            yield dataclasses.replace(change, is_whole=False)


class Mapping(Place):
    """A dict, or the namespace of `owner`. Until it has a use, only its `keys` count."""

    def __init__(
        self, holder: dict[Any, Any], name: str, owner: Any, is_namespace: bool, is_opregs: bool
    ) -> None:
        super().__init__(holder, name)
        self._is_opregs = is_opregs
        self.owner, self.is_namespace = owner, is_namespace
        self.before = holder.copy() if type(holder) is dict else dict(dict.items(holder))
        self.keys: dict[Any, Use] = {}
        self.loose: dict[str, Use] | None = None  # If its owner has escaped: all attribute names.
        self.names: frozenset[str] | None = None  # The same, if a new one needs a guard.

    def hides(self, key: Any) -> bool:
        """Whether opreg keeps something of its own in this attribute."""
        return self._is_opregs and key.startswith("_")

    def label(self, key: Any) -> str:
        if not self.is_namespace:
            return f"{self.name}[{key!r}]"
        return f"{self.name}.{key}" if self.name else str(key)

    def take(self, key: Any, use: Use) -> tuple[Any, str]:
        self.keys[key] = use.joined(self.keys.get(key))
        return self.before.get(key, ABSENT), self.label(key)

    def put(self, key: Any, value: Any) -> None:
        is_class = issubclass(type(self.owner), type)  # It caches its look-ups.
        target = self.owner if is_class else self.holder
        store: Any = type.__setattr__ if is_class else dict.__setitem__
        delete: Any = type.__delattr__ if is_class else dict.__delitem__
        if value is not ABSENT:
            store(target, key, value)
        elif dict.__contains__(self.holder, key):
            delete(target, key)

    def settle(self) -> Iterator[Change | Guard]:
        if self.use is not None and not self.is_namespace:
            yield self._settle_whole()
            return
        uses, holder = dict(self.keys), self.holder
        if self.use is not None:
            names = [k for k in (*self.before, *holder) if not self.hides(k)]
            uses |= {key: self.use.joined(uses.get(key)) for key in names}
        elif self.loose is not None:
            new = (holder.keys() - self.before.keys()) & self.loose.keys()
            uses |= {key: self.loose[key] for key in new}
        # One pass over a small namespace is quicker than a look-up of each name that it lacks.
        absent = {key for key in uses if key not in self.before and key not in holder}
        if not self.is_namespace or len(holder) > 4 * len(absent):
            absent = set()
        for key, (where, is_read, is_store) in uses.items():
            if key in absent:
                continue
            before, after = self.before.get(key, ABSENT), dict.get(holder, key, ABSENT)
            name = self.label(key)
            # What no code of the function's stores, another thread has changed.
            if same(before, after) or not (is_store or self.use):
                yield Guard(Kind.ITEM, holder, key, before, name, where, self.owner)
            else:
                put, kind = partial(self.put, key), _kind_of_store(before)
                yield Change(kind, name, where, is_read, holder, before, after, put)
        name = f"the set of attributes of {self.name}" if self.name else "the set of globals"
        if self.use is not None:
            yield Guard(Kind.READ, holder, tuple, tuple(holder), name, "", self.owner)
        elif self.names or absent:
            watched = (
                self.names
                if self.names and self.names >= absent
                else {*(self.names or ()), *absent}
            )
            yield Guard(Kind.KEYS, holder, tuple(holder), frozenset(watched), name, "", self.owner)

    def _settle_whole(self) -> Change | Guard:
        before, after = tuple(self.before.items()), tuple(dict.items(self.holder))
        if same(before, after):
            return self._guard(Kind.DICT, tuple(self.before), tuple(self.before.values()))
        kind: ChangeKind = "fill" if same(before, after[: len(before)]) else "store"
        return self._change(kind, before, after, partial(refill, dict, self.holder))


def refill(base: Any, holder: Any, items: Any) -> None:
    """Gives a container other items, by the methods of its built-in base."""
    base.clear(holder)
    (base.update if hasattr(base, "update") else base.extend)(holder, items)


class Contents(Place):
    """Anything else, by a function that copies what it holds and one that puts a copy back."""

    def __init__(
        self,
        holder: Any,
        name: str,
        read: Callable[[Any], Any],
        put: Callable[[Any, Any], None],
        kind: ChangeKind = "store",
    ) -> None:
        super().__init__(holder, name)
        self.read, self.put, self.kind, self.before = read, put, kind, read(holder)
        self.is_guarded = kind != "draw"

    def settle(self) -> Iterator[Change | Guard]:
        assert self.use is not None
        before, after = self.before, self.read(self.holder)
        if not same(before, after):
            grew = self.kind == "append" and same(before, after[: len(before)])
            kind = "store" if self.kind == "append" and not grew else self.kind
            yield self._change(kind, before, after, partial(self.put, self.holder))
        elif self.is_guarded and self.use.is_read:
            is_list = issubclass(type(self.holder), list)
            yield self._guard(Kind.LIST if is_list else Kind.READ, self.read, before)


class Elements(Place):
    """A bare array. Its copy is the array itself if nothing can write it."""

    def __init__(self, holder: Any, name: str, before: Any) -> None:
        super().__init__(holder, name)
        self.before = before

    def settle(self) -> Iterator[Change | Guard]:
        holder = self.holder
        if self.before is holder or same_elements(holder, self.before):
            yield self._guard(Kind.ARRAY, None, self.before)
        else:
            put = partial(operator.setitem, np.ndarray.view(holder, np.ndarray), ...)
            yield self._change("store", self.before, holder, put)


class Fixed(Place):
    """What a guard covers, and no function is expected to change: an object's class."""

    def __init__(self, holder: Any, name: str, kind: Kind, key: Any, value: Any) -> None:
        super().__init__(holder, name)
        self._fields = kind, key, value

    def settle(self) -> Iterator[Change | Guard]:
        if self.use is not None:
            yield self._guard(*self._fields)


class Memo(Place):
    """The dict inside `functools.lru_cache`. It may grow, as a miss runs code that is watched."""

    def settle(self) -> Iterator[Change | Guard]:
        yield self._guard(Kind.ENTRIES, tuple(self.holder), tuple(self.holder.values()))
