"""Ends a `with` block whose `__exit__` an interrupt has skipped or cut short.

Python looks for signals as a function starts, so Ctrl-C can land before the first line of an
`__exit__`, or after the last of an `__enter__`. But a `with` holds the bound `__exit__` for just as
long as its block lasts. The end of that object marks the end of the block, however that came.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_latest = threading.local()


class watched_exit:
    """Decorates an `__exit__`, so that `__enter__` can call `when_abandoned`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._function
        # Unlike a bound method, a partial lives until its call has returned.
        bound = functools.partial(self._function, instance)
        _latest.exits = (
            *[ref for ref in getattr(_latest, "exits", ()) if ref()],
            weakref.ref(bound),
        )
        return bound


def when_abandoned(manager: object, leave: Callable[[], object]) -> object:
    """Calls `leave` at the end of the `with` that is entering `manager`, unless the token that
    this gives has been dropped by then. Where `__enter__` is called by hand, it does nothing."""
    exits = getattr(_latest, "exits", ())
    for ref in reversed(exits):
        if getattr(ref(), "args", (None,))[0] is manager:
            _latest.exits = tuple(other for other in exits if other is not ref)
            return weakref.ref(ref(), lambda _: leave())
    return None
