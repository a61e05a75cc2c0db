"""Lets a profiler or a test see transfers and fallbacks, which are not op calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from opreg._context import context, using
from opreg._core import Device
from opreg._core.modes import Entry, open_entries
from opreg._core.stack import setting


class Event(NamedTuple):
    kind: Literal["upload", "download", "fallback"]
    device: Device
    nbytes: int = 0  # Of a transfer.
    op: str = ""  # Of a fallback.


Observer = Callable[[Event], object]


def observing(observer: Observer) -> setting:
    """A `with` block whose events, in its own context, go to `observer`."""
    return using(observers=(*context.get().observers, (None, observer)))


def observe_mode(observer: Observer) -> None:
    """Sends events to `observer` until the mode that was entered last exits.

    Modes are not current during the calls that they pass on, so their stack cannot serve.
    """
    observers = (*_open_observers(), (next(open_entries()), observer))
    context.set(context.get()._replace(observers=observers))


def _open_observers() -> list[tuple[Entry | None, Observer]]:
    return [pair for pair in context.get().observers if pair[0] is None or not pair[0].closed]


def report(event: Event) -> None:
    for _, observer in _open_observers():
        observer(event)
