"""Lets a profiler or a test see transfers and fallbacks, which are not op calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, NamedTuple

from opreg._core import Device
from opreg._core.state import setting


class Event(NamedTuple):
    kind: Literal["upload", "download", "fallback"]
    device: Device
    nbytes: int = 0  # Of a transfer.
    op: str = ""  # Of a fallback.


Observer = Callable[[Event], object]
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("opreg.observers", default=())


def observing(observer: Observer) -> setting:
    """A `with` block whose events, in its own context, go to `observer`."""
    return setting(_observers, (*_observers.get(), observer))


def report(event: Event) -> None:
    for observer in _observers.get():
        observer(event)
