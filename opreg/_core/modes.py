"""Modes: user code that sees every op call inside a `with`."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from opreg._C import TensorBase, leaves
from opreg._context import context, using
from opreg._core.device import Device
from opreg._core.interpreter import Hint, Interpreter
from opreg._core.schema_info import SchemaInfo
from opreg._core.stack import current_stack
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
        interpreter = ModeInterpreter(current_stack(), Entry(self))
        interpreter.entry.token = when_abandoned(self, interpreter.entry.close)
        context.set(context.get()._replace(stack=interpreter))
        return self

    @watched_exit
    def __exit__(self, *exception: object) -> None:
        # No token is kept on the mode, so that one mode can be entered by many threads at once.
        entry = next((each for each in open_entries() if each.mode is self), None)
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
        context.set(context.get()._replace(stack=current_stack()))
        self.token = None


class ModeInterpreter(Interpreter):
    """A mode's place on the stack."""

    takes_arrays = True

    def __init__(self, parent: Interpreter | None, entry: Entry) -> None:
        super().__init__(parent)
        self.entry = entry

    closed = property(attrgetter("entry.closed"))

    def over(self, parent: Interpreter | None) -> Interpreter:
        return ModeInterpreter(parent, self.entry)

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        if op._arrays != "torch" or leaves(values, TensorBase):
            return self.dispatch(op, *info.split(values))
        with using(device=device):  # With no array, only this says that the call is not torch's.
            return self.dispatch(op, *info.split(values))

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with using(stack=self.parent):
            return self.entry.mode.dispatch(op, args, kwargs)


def open_entries() -> Iterator[Entry]:
    """Those of all the modes on the stack, innermost first."""
    top = context.get().stack
    while top is not None:
        if type(top) is ModeInterpreter and not top.closed:
            yield top.entry
        top = top.parent
