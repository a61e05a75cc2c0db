"""Modes: user code that sees every op call inside a `with`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from opreg._core.state import State, interpreter
from opreg._errors import CallError

if TYPE_CHECKING:
    from opreg._core.op import Op


class Mode:
    """Subclass this and override `dispatch` to see every op call inside a `with`.

    A mode is seen in the context that entered it and in copies of that context, until it exits.
    """

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handles one call. `op(*args, **kwargs)` goes on to the modes outside this one."""
        return op(*args, **kwargs)

    def __enter__(self) -> Self:
        modes, transform = interpreter.get() or ((), None)
        interpreter.set(State((*modes, Entry(self)), transform))
        return self

    def __exit__(self, *exception: object) -> None:
        # No token is kept on the mode, so that one mode can be entered by many threads at once.
        modes, transform = interpreter.get() or ((), None)
        entry = next((e for e in reversed(modes) if e.mode is self and not e.closed), None)
        if entry is None:
            raise CallError(f"{type(self).__name__} exits in a context that it never entered")
        entry.closed = True
        rest = tuple(e for e in modes if not e.closed)
        interpreter.set(State(rest, transform) if rest or transform is not None else None)


class Entry:
    """One `with` of a mode. Copies of the context share it, so they all see it close."""

    __slots__ = ("closed", "mode")

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.closed = False


def innermost_mode(state: State) -> tuple[Mode, State | None] | None:
    """The mode that sees a call first, and the state in which it runs."""
    modes, transform = state
    for i in reversed(range(len(modes))):
        if not modes[i].closed:
            outer = State(modes[:i], transform) if i or transform is not None else None
            return modes[i].mode, outer
    return None
