"""Lets a profiler or a test see transfers and fallbacks, which are not op calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, NamedTuple

from opreg._core import Device
from opreg._core.modes import Entry
from opreg._core.stack import interpreter, setting


class Event(NamedTuple):
    kind: Literal["upload", "download", "fallback"]
    device: Device
    nbytes: int = 0  # Of a transfer.
    op: str = ""  # Of a fallback.


Observer = Callable[[Event], object]
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("opreg.observers", default=())
_of_modes: ContextVar[tuple[tuple[Entry, Observer], ...]] = ContextVar("opreg.modes", default=())


def observing(observer: Observer) -> setting:
    """A `with` block whose events, in its own context, go to `observer`."""
    return setting(_observers, (*_observers.get(), observer))


def observe_mode(observer: Observer) -> None:
    """Sends events to `observer` until the mode that was entered last exits.

    Modes are not current during the calls that they pass on, so their stack cannot serve.
    """
    state = interpreter.get()
    assert state is not None
    live = [pair for pair in _of_modes.get() if not pair[0].closed]
    _of_modes.set((*live, (state.modes[-1], observer)))


def report(event: Event) -> None:
    for entry, observer in _of_modes.get():
        if not entry.closed:
            observer(event)
    for observer in _observers.get():
        observer(event)
