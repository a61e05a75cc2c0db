"""Finds the objects that show an array's memory, and so would miss a traced write into it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opreg._bits import VALUES
from opreg._core import Array
from opreg._core.memory.overlap import address
from opreg._symbolic.callers import is_users

Stamp = tuple[int, ...]

# When the whole heap was last searched, and what was found there.
_census: tuple[Stamp, list[tuple[int, weakref.ref[Any]]]] = (), []


def stamp() -> Stamp:
    """How often each generation has been collected, which tells where a newer object can be."""
    return tuple(generation["collections"] for generation in gc.get_stats())


def foreign_view(owner: Array, since: Stamp) -> Any:
    """A memoryview, or an array of a subclass, PyTorch or ctypes, made of `owner` after `since`."""
    global _census
    now, since = stamp(), max(since, _census[0])
    young: list[Any] = []
    if now[1:] == since[1:]:
        young = gc.get_objects(0) + (gc.get_objects(1) if now != since else [])
    else:
        _census = now, list(_foreign(gc.get_objects()))
    start = address(owner)
    for at, ref in (*_census[1], *_foreign(young)):
        if start <= at < start + owner.nbytes and _address_of(view := ref()) == at:
            return view
    return None


def _foreign(objects: list[Any]) -> Iterator[tuple[int, weakref.ref[Any]]]:
    torch = sys.modules.get("torch")
    bases = (memoryview, np.ndarray, ctypes.Array, getattr(torch, "Tensor", memoryview))
    classes = {cls for cls in set(map(type, objects)) if issubclass(cls, bases)}
    for each in objects if classes else ():
        if type(each) in classes and (at := _address_of(each)) is not None:
            yield at, weakref.ref(each)


def _address_of(view: Any) -> int | None:
    """None for what has no memory, such as a released memoryview or a fake tensor."""
    with contextlib.suppress(ValueError, RuntimeError):
        view = view.obj if type(view) is memoryview else view
        if issubclass(type(view), np.ndarray):
            return address(np.ndarray.view(view, np.ndarray))
        if issubclass(type(view), ctypes.Array):
            return ctypes.addressof(view)
        if (torch := sys.modules.get("torch")) and type(view) in (torch.Tensor, torch.nn.Parameter):
            return int(view.data_ptr())
    return None


def local_arrays() -> Iterator[Any]:
    """The plain arrays that the variables of the running traced code lead to.

    The collector lists no plain array. One that only a global leads to outlives the function.
    """
    frame: FrameType | None = sys._getframe(1)
    waiting: list[Any] = []
    while frame is not None and frame.f_code.co_name != "_run_in":
        if is_users(frame) and frame.f_locals is not frame.f_globals:
            waiting += frame.f_locals.values()
        frame = frame.f_back
    seen: dict[int, Any] = {}
    while waiting:
        classes = set(filter(_may_lead_on, set(map(type, waiting))))
        new = {id(v): v for v in waiting if type(v) in classes and id(v) not in seen}
        seen.update(new)
        yield from (value for value in new.values() if type(value) is np.ndarray)
        waiting = [part for value in new.values() for part in _parts(value)]


def _may_lead_on(cls: type) -> bool:
    is_ours = str(cls.__module__).partition(".")[0] == "opreg"
    return not (is_ours or issubclass(cls, (*VALUES, type, ModuleType, FrameType)))


def _parts(value: Any) -> Iterable[Any]:
    is_function = type(value) is FunctionType  # Its globals lead to the whole program.
    return (value.__closure__, value.__defaults__) if is_function else gc.get_referents(value)
