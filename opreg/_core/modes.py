"""Modes: user code that sees every op call inside a `with`."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from opreg._core.stack import State, interpreter
from opreg._core.with_blocks import watched_exit, when_abandoned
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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if type(own := vars(cls).get("__exit__")) is FunctionType:
            cls.__exit__ = watched_exit(own)  # type: ignore[method-assign]

    def __enter__(self) -> Self:
        entry = Entry(self)
        entry.token = when_abandoned(self, entry.close)
        modes, transform = interpreter.get() or ((), None)
        interpreter.set(State((*modes, entry), transform))
        return self

    @watched_exit
    def __exit__(self, *exception: object) -> None:
        # No token is kept on the mode, so that one mode can be entered by many threads at once.
        modes, _ = interpreter.get() or ((), None)
        entry = next((e for e in reversed(modes) if e.mode is self and not e.closed), None)
        if entry is None:
            raise CallError(f"{type(self).__name__} exits in a context that it never entered")
        entry.close()


class Entry:
    """One `with` of a mode. Copies of the context share it, so they all see it close."""

    __slots__ = ("closed", "mode", "token")

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.closed = False
        self.token: object = None

    def close(self) -> None:
        self.closed = True
        modes, transform = interpreter.get() or ((), None)
        rest = tuple(e for e in modes if not e.closed)
        interpreter.set(State(rest, transform) if rest or transform is not None else None)
        self.token = None


def innermost_mode(state: State) -> tuple[Mode, State | None] | None:
    """The mode that sees a call first, and the state in which it runs."""
    modes, transform = state
    for i in reversed(range(len(modes))):
        if not modes[i].closed:
            outer = State(modes[:i], transform) if i or transform is not None else None
            return modes[i].mode, outer
    return None
