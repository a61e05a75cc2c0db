"""Who asks a traced value a question, and in what expression.

A traced value answers the user's code as the plain value would. It tells the truth to opreg, and to
libraries that pass arrays on to compiled code.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

from opreg._context import context

_LIBRARIES = frozenset({"opreg", "numpy", "scipy"})
_CALLS = ("CALL", "PRECALL", "KW_NAMES")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_PASS_ON = ("PRECALL", "COPY", "EXTENDED_ARG", "NOP")
_TEXT = ("__str__", "__format__", "text_of", "method")  # They pass a request for text on.
_SHOW = ("print", "write", "warn", "log", "debug", "info", "warning", "error")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in _LIBRARIES


def asks_class_for_user(frame: FrameType) -> bool:
    """As `is_users`, for the frame that reads `__class__`, which may do so for its own caller."""
    while frame.f_back is not None and (
        frame.f_code.co_name in ("__instancecheck__", "isscalar")
        or package_of(frame) == "functools"
    ):
        frame = frame.f_back
    return is_users(frame)


def _is_in_mode(frame: FrameType | None) -> bool:
    """Whether the code in `frame` runs for a mode, which must leave nothing in the graph."""
    while frame is not None and package_of(frame) != "opreg":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname == "ModeInterpreter.dispatch"


class _Instruction(NamedTuple):
    name: str
    argument: object
    start: tuple[int, int]  # The line and column of the source that it stands for.
    end: tuple[int, int]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> dict[int, _Instruction]:
    found = {}
    for each in dis.get_instructions(code):
        line, last_line, column, last_column = (n or 0 for n in each.positions or (0, 0, 0, 0))
        span = (line, column), (last_line, last_column)
        name = "BINARY_SUBSCR" if each.argrepr == "[]" else each.opname  # A BINARY_OP since 3.14.
        found[each.offset] = _Instruction(name, each.argval, *span)
    return found


def _running(code: CodeType, offset: int) -> _Instruction | None:
    found = _instructions(code)
    return found.get(max((at for at in found if at <= offset), default=None))  # type: ignore[arg-type]


def _callee(code: CodeType, call: _Instruction) -> object:
    """The last name in what the instruction calls, or "raise"."""
    if call.name == "RAISE_VARARGS":
        return "raise"
    names = [
        each.argument
        for each in (_instructions(code).values() if call.name.startswith(_CALLS) else ())
        if each.name in _LOADS and each.start == call.start and each.end < call.end
    ]
    return names[-1] if names else None


@functools.lru_cache(maxsize=1024)
def loads(code: CodeType, offset: int, name: str) -> bool:
    """False where compiled code, which has no frame of its own, looks the attribute up."""
    running = _running(code, offset)
    is_load = running is not None and running.name in _LOADS and running.argument == name
    return is_load or is_probe(code, offset)


@functools.lru_cache(maxsize=1024)
def is_probe(code: CodeType, offset: int) -> bool:
    """Whether the instruction calls `hasattr` or `getattr`."""
    running = _running(code, offset)
    return running is not None and _callee(code, running) in ("hasattr", "getattr")


def tests_identity(frame: FrameType | None) -> bool:
    """Whether the user's code applies `is True` or `is False` to what `frame` is computing."""
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    while frame is not None and is_users(frame):
        if "is" in (uses := _uses(frame.f_code, frame.f_lasti)) or "return" not in uses:
            return "is" in uses
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType, offset: int) -> frozenset[str]:
    """Which of "is" and "return" take the instruction's result, at once or from a variable."""
    found = _instructions(code)
    steps = [each for each in found.values() if each.name not in _PASS_ON]
    waiting = [sum(at <= offset and each.name not in _PASS_ON for at, each in found.items())]
    if (running := _running(code, offset)) and running.name == "PRECALL":
        waiting[0] += 1  # Python 3.11 may make the call here, and skip the CALL that follows.
    uses, names = set(), set()
    while waiting:
        at = waiting.pop()
        step, then = [*steps[at : at + 2], steps[-1], steps[-1]][:2]
        if type(step.argument) is bool and "LOAD_" in step.name and then.name == "IS_OP":
            uses.add("is")
        elif step.name == "RETURN_VALUE":
            uses.add("return")
        elif step.name.startswith("STORE_") and (name := _variable(step, 0)) not in names:
            names.add(name)
            reads = (i for i, each in enumerate(steps) if "LOAD_" in each.name)
            waiting += [i + 1 for i in reads if _variable(steps[i], -1) == name]
            waiting.append(at + 1)  # After `:=` the value is still on the stack.
    return frozenset(uses)


def _variable(step: _Instruction, which: int) -> object:
    """Since Python 3.13 one instruction may name two."""
    return step.argument[which] if type(step.argument) is tuple and step.argument else step.argument


def is_traced_code(frame: FrameType) -> bool:
    """Whether `frame` is of the user's traced function, and not of a mode that watches it."""
    return context.get().user_scope is not None and is_users(frame) and not _is_in_mode(frame)


def asker_of_text(frame: FrameType) -> FrameType:
    while (
        frame.f_back is not None and package_of(frame) == "opreg" and frame.f_code.co_name in _TEXT
    ):
        frame = frame.f_back
    return frame


def use_of_text(frame: FrameType) -> str:
    """What becomes of the text that `frame` is making: "shown" or logged, "raised", or "kept"."""
    return "shown" if package_of(frame) == "logging" else _use_of_text(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _use_of_text(code: CodeType, offset: int) -> str:
    running = _running(code, offset)
    takers = {
        _callee(code, each)
        for each in _instructions(code).values()
        if running and each.start <= running.start and running.end <= each.end
    }
    return "raised" if "raise" in takers else "kept" if takers.isdisjoint(_SHOW) else "shown"


@functools.lru_cache(maxsize=1024)
def is_called(code: CodeType, offset: int) -> bool:
    """Whether the attribute that the instruction loads is called at once."""
    return any(each.name.startswith(_CALLS) for each in _takers(code, offset))


@functools.lru_cache(maxsize=1024)
def is_indexed(code: CodeType, offset: int) -> bool:
    """Whether the attribute that the instruction loads is indexed at once."""
    return any(each.name.endswith(("_SUBSCR", "_SLICE")) for each in _takers(code, offset))


@functools.lru_cache(maxsize=1024)
def is_compared(code: CodeType, offset: int) -> bool:
    """Whether the attribute that the instruction loads is part of a comparison, and not called."""
    running = _running(code, offset)
    return not is_called(code, offset) and any(
        running and each.start <= running.start and running.end <= each.end
        for each in _instructions(code).values()
        if each.name in ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
    )


def _takers(code: CodeType, offset: int) -> list[_Instruction]:
    """The instructions of the smallest expression that begins with the running one."""
    running = _running(code, offset)
    wider = (
        each
        for at, each in _instructions(code).items()
        if running and at > offset and each.start <= running.start and each.end > running.end
    )
    around = next(wider, None)
    if around is None or running is None or around.start != running.start:
        return []
    span = around.start, around.end
    return [each for each in _instructions(code).values() if (each.start, each.end) == span]
