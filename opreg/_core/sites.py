"""Where a registration was made, and whether it repeats one from an earlier run of that code."""

from __future__ import annotations

import dis
import itertools
import sys
from types import FrameType
from typing import Any, NamedTuple

_numbers = itertools.count()


class Run:
    """One execution of the top level of a module, or of a notebook cell.

    Holding its frame would tell runs apart exactly, but keep the locals of all its callers alive.
    """

    def __init__(self, origin: object, frame: FrameType) -> None:
        self.origin = origin  # The same for every run of one module, or of one notebook.
        self.number = next(_numbers)
        self.is_cell = not isinstance(origin, tuple)
        self._namespace = frame.f_globals if self.is_cell else None  # So its id is not reused.
        self._loops: list[range] | None = None
        self._code = frame.f_code
        self.advance(frame)

    def advance(self, frame: FrameType) -> None:
        if self._code is not frame.f_code:
            self._loops = None
        self._code = frame.f_code
        self._frame_id = id(frame)
        self._offset = frame.f_lasti
        self._line = frame.f_lineno
        self._cells = _cells_run(frame.f_globals)

    def goes_on_in(self, frame: FrameType, direct: bool) -> bool:
        """`direct` says that the top level itself registers, and not a function that it calls."""
        if frame.f_code is not self._code:
            # IPython compiles each statement of a cell on its own.
            return (
                0 < self._cells == _cells_run(frame.f_globals)
                and frame.f_code.co_filename == self._code.co_filename
                and frame.f_lineno > self._line
            )
        if id(frame) != self._frame_id:
            return False
        # A new frame may have the address of the last. Only a loop goes back within one.
        if frame.f_lasti > self._offset or (frame.f_lasti == self._offset and not direct):
            return True
        if self._loops is None:
            jumps = [i for i in dis.get_instructions(self._code) if i.opcode in dis.hasjrel]
            self._loops = [range(i.argval, i.offset) for i in jumps if i.argval < i.offset]
        return any(frame.f_lasti in loop for loop in self._loops)


class Site(NamedTuple):
    location: str  # "file:line"
    module: str | None = None
    run: Run | None = None  # None unless it is at a top level.

    def reruns(self, earlier: Site) -> bool:
        """Whether this is a later run of the module or notebook that `earlier` is in."""
        new, old = self.run, earlier.run
        return bool(new and old and new.number > old.number and new.origin == old.origin)


_runs: dict[object, Run] = {}


def _cells_run(namespace: dict[str, Any]) -> int:
    history = namespace.get("_ih")
    return len(history) if isinstance(history, list) else 0


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "opreg"


def caller_site() -> Site:
    """The innermost line outside opreg, or the top level of one of opreg's own modules."""
    frame = sys._getframe(1)
    while frame.f_back and _is_ours(frame) and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return Site(location, frame.f_globals.get("__name__"), _run_of(frame))


def _run_of(site: FrameType) -> Run | None:
    """A module's own functions count as its top level, while the top level is what calls them."""
    namespace = site.f_globals
    frame: FrameType | None = site
    while frame and frame.f_globals is namespace and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals is not namespace:
        return None
    file = frame.f_code.co_filename
    origin = (
        (namespace.get("__name__"), file) if file == namespace.get("__file__") else id(namespace)
    )
    run = _runs.get(origin)
    if run is not None and run.goes_on_in(frame, direct=frame is site):
        run.advance(frame)
    else:
        run = _runs[origin] = Run(origin, frame)
    return run


def location_of(fn: object) -> str:
    """Where a function was written."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)  # `func` is functools.partial's.
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "opreg's built-in ops"
