"""What C code keeps in an escaped object: the items of a container, the elements of an array."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._bits import VALUES, is_frozen
from opreg._pystate import native
from opreg._pystate.ambient import level_guard
from opreg._pystate.effects import Cursor, Effect, effect_of_call
from opreg._pystate.native import CELL, LEAVES, is_closed, is_module, namespace_of
from opreg._pystate.places import Elements, Field, Memo, Use

if TYPE_CHECKING:
    from opreg._pystate.reach import Reach

_MEMOIZED = type(functools.cache(len))
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)


def parts_of(reach: Reach, value: Any, name: str, where: str) -> Iterator[tuple[str, Any]]:
    """Gives `reach` the place of these contents, and yields the objects among them by name."""
    cls, use = type(value), Use(where, True)
    if value is sys.modules:
        reach.reads_modules = True
    elif native.uses_global_generator(value):
        yield "np.random", np.random.mtrand._rand
    elif issubclass(cls, np.ndarray):
        before = value if is_frozen(value) else reach.copy_array(value)
        reach.place((id(value), "elements"), lambda: Elements(value, name, before)).note(use)
        if before.dtype == object:
            yield from _named(name, enumerate(before.flat))
        if cls not in (np.ndarray, np.memmap):  # A mask, or the like.
            yield name, namespace_of(value)
    elif (contents := reach.contents(value, name)) is not None:
        contents.note(use)
        if issubclass(cls, dict):
            yield from _named(name, contents.before)
        elif contents.kind != "draw" and type(contents.before) is tuple:
            yield from _named(name, enumerate(contents.before))
    elif issubclass(cls, dict):
        mapping = reach.mapping(value, name, None, False)
        mapping.note(use)
        yield from _named(name, mapping.before.items())
        if issubclass(cls, collections.defaultdict):
            yield name, value.default_factory
    elif issubclass(cls, (tuple, frozenset)):
        base: Any = native.native_base(cls)
        yield from _named(name, enumerate(base.__iter__(value)))
    elif issubclass(cls, np.void):  # A record is a view of its array.
        yield name, value.base
    elif not issubclass(cls, (*VALUES, type, types.ModuleType, types.FunctionType)):
        inside = _of_closed if is_closed(value) else _of_other
        yield from ((name, part) for part in inside(reach, value, name, where))
    elif cls is types.FunctionType and is_closed(value):
        yield name, vars(value).get("__wrapped__")


def _named(name: str, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for key, item in items:
        if type(item) not in LEAVES:
            yield f"{name}[{repr(key) if type(key) in (int, str) else '...'}]", item
        if type(key) not in LEAVES:
            yield f"a key of {name}", key


def _of_closed(reach: Reach, value: Any, name: str, where: str) -> Iterable[Any]:
    """The code of such an object is not watched."""
    own = namespace_of(value) or {}
    package = native.package_of(type(value).__module__)
    if package == "multiprocessing":  # Another process can write it.
        reach.effects.append(Effect(f"uses {name} of multiprocessing", where))
    if package == "logging" and hasattr(type(value), "getEffectiveLevel"):
        reach.levels.append(level_guard(value, name, where))
    if reach.is_opaque and reach.is_opaque(value):
        return ()
    if package != "numpy":
        return [own.get("__wrapped__")]  # A leaf or a compiled function only calls that.
    if hasattr(type(value), "__next__"):
        reach.cursors.append(Cursor(value, name, where))
    return [own] if own and not isinstance(value, np.vectorize) else [own.get("pyfunc")]


def _of_other(reach: Reach, value: Any, name: str, where: str) -> Iterable[Any]:
    cls = type(value)
    base = native.native_base(cls)
    if base in (object, types.SimpleNamespace, threading.local):
        return ()
    if base is weakref.ref:
        return [weakref.ref.__call__(value)]
    if cls in _PROXIES:
        with contextlib.suppress(ReferenceError, AttributeError):
            return [value.__reduce_ex__.__self__]  # A proxy shows its object only in a method.
    if cls is types.CellType:
        field = reach.place(id(value), lambda: Field(value, CELL, name))
        return [field.take(None, Use(where, True))[0]]
    if issubclass(cls, types.BuiltinFunctionType):
        is_method = value.__module__ is None  # Else pybind11 may have a record of its own there.
        return [value.__self__] if is_method and not is_module(value.__self__) else ()
    if cls in (operator.attrgetter, operator.methodcaller) or (
        base is functools.partial and any(value.func is each for each in (getattr, setattr, vars))
    ):
        reach.reflect(where)
    parts = [part for part in gc.get_referents(value) if part is not namespace_of(value)]
    if cls is _MEMOIZED:
        return _of_memoized(reach, value, parts, name, where)
    if base is functools.partial and issubclass(type(value.func), types.BuiltinFunctionType):
        reach.effects += filter(None, [effect_of_call(value.func, where)])
    if cls in _PROXIES or not native.is_pure(native.maker_of(value)):
        consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        if not any(value is console for console in consoles):
            action = f"uses {name}, a {cls.__name__} that opreg cannot see into,"
            reach.effects.append(Effect(action, where))
            reach.opaque.append((name, value))
        return ()
    if hasattr(base, "__next__"):
        reach.cursors.append(Cursor(value, name, where))
    return () if hasattr(base, "__globals__") else parts  # A Cython function holds its module.


def _of_memoized(reach: Reach, value: Any, parts: list[Any], name: str, where: str) -> list[Any]:
    if (code := getattr(value.__wrapped__, "__code__", None)) is not None:
        reach.memoized[id(code)] = value
    cache = [part for part in parts if type(part) is dict][-1]
    memo = reach.place((id(value), "memo"), lambda: Memo(cache, f"the cache of {name}"))
    memo.note(Use(where, True))
    left_out = {id(cache), *map(id, cache), id(type(value.cache_info()))}
    return [part for part in (*parts, *cache.values()) if id(part) not in left_out]
