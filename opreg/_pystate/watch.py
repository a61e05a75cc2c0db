"""Runs a function under the profile hook, and hands each piece of code that runs to `Reach`."""

from __future__ import annotations

import builtins
import collections
import enum
import gc
import io
import operator
import random
import re
import sys
import types
from collections.abc import Callable, Collection, Container
from typing import Any

import numpy as np

from opreg._C import note_collection, profiled
from opreg._context import context, using
from opreg._pystate import ambient, native
from opreg._pystate.bytecode import BY_NAME, UNKNOWN, Access, argument, summary_of
from opreg._pystate.effects import Effect, effect_of_call, entropy
from opreg._pystate.guards import Guard, Guards, Kind, merged
from opreg._pystate.native import is_module
from opreg._pystate.places import Change
from opreg._pystate.reach import Reach

_REFLECTIVE = {"builtins": {"dir"}, "_pickle": {"dumps", "dump"}}
_QUERIES = {"get_ident", "getpid", "__subclasses__"}  # A guard can call these again.
_SEED = random.Random.seed.__code__
_SYSTEM_BITS = random.SystemRandom.getrandbits.__code__


gc.callbacks.append(note_collection)


class Interest(enum.IntEnum):
    """What the hook reports of one code object. The numbers are those of csrc/profile.cpp."""

    NONE = 0  # The hook knows opreg's own code by itself.
    CALLS = 1  # Its calls of functions in C.
    FRAMES = 2  # Those, and each time that it starts and returns.
    MUTED = 3  # Only its return, and nothing of all that it calls.
    IDLE = 4  # Nothing, but it asks again when watched code calls it.


class Watch:
    """One run of a function. One inside another hides its code from that, and hands over guards.

    `copy_array` keeps the elements of a bare array. `answer(where, function, *args)` may give the
    result of a call of `type`, `isinstance` or `id`. With `operator.is_` it gets each variable that
    is asked `is True`. Nothing under the code in `muted` is watched.
    """

    def __init__(
        self,
        copy_array: Callable[[Any], Any] = lambda array: np.array(array, order="K"),
        answer: Callable[..., Any] = lambda *question: None,
        muted: Collection[Any] = (),
    ) -> None:
        self.reach = Reach(copy_array)
        self.guards = Guards()
        self.changes: list[Change] = []
        self.effects: list[Effect] = []
        self.inner_guards: list[Guard] = []  # Of the watches inside this one.
        self.identity_tests: list[str] = []  # The files in which `is` may have met a stand-in.
        self.numpy_bool_tests: list[str] = []  # The lines that ask `is np.True_` or `is np.False_`.
        self.memoized: list[tuple[Any, Any]] = []  # Each `lru_cache` that filled, and its result.
        self.appends: collections.Counter[int] = collections.Counter()  # By the id of a list.
        self._answer = answer
        # The collector runs these at any time, and for no part of the function.
        self._muted = {*muted, *(getattr(each, "__code__", None) for each in gc.callbacks)}
        self._called_next = self._opens = self._prints_arrays = False
        self._made: set[int] = set()  # The ids of the code of functions that the run can make.

    def add(self, value: Any, name: str) -> None:
        """Takes in an object that the function will get by no path of its own."""
        self.reach.escape(value, name, _where(sys._getframe(1)))

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fn(*args, **kwargs)`. What the arguments hold counts only after `add`."""
        enclosing, where = context.get().state_guards, _where(sys._getframe(1))
        self.add(fn, "self")
        callbacks = self._on_code, self._on_frame, self._on_call, self._on_question
        try:
            with using(state_guards=self.inner_guards, watch=self):
                result, saw_all = profiled(lambda: fn(*args, **kwargs), (), *callbacks)
            if not saw_all:
                self.effects.append(Effect("sets a profile hook", where))
            return result
        finally:
            self._settle()
            if enclosing is not None:
                enclosing += self.guards

    def undo(self) -> None:
        for change in reversed(self.changes):
            change.put(change.before)

    @property
    def known(self) -> Container[int]:
        """The ids of the objects that were there before the run, as far as it could reach them."""
        return collections.ChainMap(self.reach.escaped, self.reach.places)

    @property
    def can_run_again(self) -> bool:
        """Whether after `undo` nothing shows that the function has run, but what it printed."""
        return all(effect.is_repeatable for effect in self.effects)

    @property
    def has_files(self) -> bool:
        """Whether its output may have gone anywhere but to the console or a logger."""
        streams = (value for _, value in self.reach.opaque if isinstance(value, io.IOBase))
        return self._opens or "getvalue" in self.reach.loose or any(streams)

    def _settle(self) -> None:
        reach, guards = self.reach, []
        for found in reach.settle():
            if isinstance(found, Change):
                self.changes.append(found)
            else:
                guards.append(found)
        guards += ambient.module_guards(reach.ran.values()) if reach.reads_modules else []
        guards += ambient.registration_guards(reach.escaped.values(), reach.ran.values())
        guards += ambient.decimal_guards(reach.escaped.values())
        guards += [ambient.print_guard()] if self._prints_arrays else []
        moved = [cursor.effect(reach.ran, self._called_next) for cursor in reach.cursors]
        self.effects += [*reach.effects, *filter(None, moved)]
        self.guards = merged([*self.inner_guards, *guards]) if self.inner_guards else Guards(guards)

    def _on_code(self, frame: types.FrameType) -> Interest:
        code, package = frame.f_code, _package(frame)
        if package in native.UNWATCHED:
            self._prints_arrays |= frame.f_globals["__name__"] == ambient.ARRAY_PRINTING
            return Interest.CALLS
        if package.startswith("namedtuple_"):
            return Interest.NONE
        if code in self._muted:
            return Interest.MUTED
        if native.is_standard(package) or package in native.IMPORTS:
            is_local = code.co_name in ("RLock", "current_thread", "main_thread")
            is_concurrent = package in native.CONCURRENT and not is_local
            if ambient.configures_logging(package, code) and self._is_under_user(frame):
                self.effects.append(
                    Effect(f"calls {code.co_name} of logging", _where(frame), False, True)
                )
            if is_concurrent and self._is_under_user(frame):
                self.effects.append(Effect(f"uses {package}", _where(frame)))
            if package in native.CONCURRENT | native.OUTPUT | native.IMPORTS:
                return Interest.MUTED
            if not self._is_users(frame):
                return Interest.IDLE
        self._enter(frame)
        is_followed = id(code) in self.reach.memoized or code is _SEED
        is_followed |= bool(summary_of(code).bool_tests) and not native.is_pure(package)
        return Interest.FRAMES if is_followed else Interest.CALLS

    def _is_users(self, frame: types.FrameType) -> bool:
        """Whether code of Python's own library works for the user here, and not for opreg."""
        is_called = frame.f_back is not None and id(frame.f_back.f_code) in self.reach.ran
        is_operand = frame.f_code.co_qualname.startswith(("UserList.", "UserDict.", "ChainMap."))
        return is_called or is_operand or self.reach.knows(frame.f_code)

    def _is_under_user(self, frame: types.FrameType) -> bool:
        """Whether watched code is nearer on the stack than opreg's."""
        for each in _outer_frames(frame):
            if id(each.f_code) in self.reach.ran or _package(each) == "opreg":
                return _package(each) != "opreg"
        return False

    def _enter(self, frame: types.FrameType) -> None:
        code, reach = frame.f_code, self.reach
        summary, where = summary_of(code), f"{code.co_filename}:{code.co_firstlineno}"
        self._made.update(id(inner) for inner in code.co_consts if type(inner) is types.CodeType)
        is_found = (
            id(code) in self._made or reach.knows(code) or native.is_standard(_package(frame))
        )
        if set(code.co_freevars) - {"__class__"} and not is_found:
            # A frame does not show its function, and no path has led to this one.
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType:
                    reach.escape(function, code.co_name, where)
        reach.enter(code, frame)
        if summary.reflects:
            reach.reflect(where)
        if reach.reads_modules and "modules" in code.co_names:
            reach.escape(sys.modules.get(frame.f_globals.get("__name__", "")), "", where)
        self.effects += ambient.effects_in(code, where)
        for test in () if native.is_standard(_package(frame)) else summary.identity_tests:
            value = UNKNOWN if test is None else _value_of(test, frame)
            if test is not None and type(value) is np.bool_:
                self.numpy_bool_tests.append(test.where)
            if value is UNKNOWN or _may_have_stand_in(value):
                self.identity_tests.append(code.co_filename)

    def _on_frame(self, frame: types.FrameType, result: Any) -> None:
        code, package = frame.f_code, _package(frame)
        if package in native.IMPORTS:
            self.reach.imported()
            if is_module(result) and code.co_name == "import_module":
                self.reach.escape(result, result.__name__, _where(frame))
            return
        if code in self._muted or package in native.CONCURRENT | native.OUTPUT:
            return
        if code is _SEED and frame.f_lasti <= 2 and frame.f_locals["a"] is None:
            self.effects.append(entropy(_where(frame)))
        if id(code) in self.reach.memoized and result is not None:
            # From now on it outlives the call.
            self.memoized.append((self.reach.memoized[id(code)], result))
            self.reach.escape(result, f"{code.co_name}()", _where(frame))
        for name in summary_of(code).bool_tests:
            self._on_question(frame, operator.is_, frame.f_locals.get(name))

    def _on_question(self, frame: types.FrameType, *question: Any) -> Any:
        package = _package(frame)
        if native.is_pure(package) or native.is_standard(package):
            return None  # These copy a value by its type, or pass it on to compiled code.
        return self._answer(_where(frame), *question)

    def _on_call(self, frame: types.FrameType, function: Any) -> bool:
        """True if it wants the next call of this function too."""
        name, holder, package = function.__name__, function.__self__, _package(frame)
        if name == "append" and type(holder) is list:
            self.appends[id(holder)] += 1
            return True
        if name in _QUERIES and id(frame.f_code) in self.reach.ran:
            answer, where = _ask(function), _where(frame)
            self.inner_guards.append(Guard(Kind.READ, function, _ask, answer, f"{name}()", where))
            self.reach.escape(answer, f"{name}()", where)
            return True
        if (effect := effect_of_call(function, "")) is not None:
            if _is_wasted_seed(frame) or not self._is_under_user(frame):
                return True
            self.effects.append(effect._replace(where=_where(frame)))
            self._opens |= name == "open"
            return False
        self._called_next |= name in ("next", "__next__", "send")
        is_reflective = name in _REFLECTIVE.get(function.__module__, ())
        if not is_reflective and not (
            name in ("vars", "globals", *BY_NAME)
            if holder is builtins
            else name in ("format", "format_map", "__reduce_ex__", "__getstate__")
        ):
            return False
        if package not in native.UNWATCHED and id(frame.f_code) in self.reach.ran:
            self._reflect(frame, name, holder)
        return True

    def _reflect(self, frame: types.FrameType, name: str, holder: Any) -> None:
        """For a call that reaches state by no path that the bytecode shows."""
        reach, where = self.reach, _where(frame)
        if name in BY_NAME and type(key := argument(frame, 1)) is str:
            reach.read_name(key, where, BY_NAME[name])
        elif name == "globals":
            reach.expose_globals(frame.f_globals, where)
        elif name in ("format", "format_map"):
            for field in re.findall(r"\{[^{}:!]*", holder) if type(holder) is str else ():
                for key in re.findall(r"\.(\w+)", field):
                    reach.read_name(key, where)
        elif name.startswith("__"):
            if id(holder) in reach.escaped:
                reach.expose(holder, where)
        elif name == "vars" and (value := argument(frame, 0)) is not UNKNOWN:
            if id(value) in reach.escaped:
                reach.expose(value, where)
        else:
            reach.reflect(where)


def _value_of(path: Access, frame: types.FrameType) -> Any:
    """Of a global or a cell, or of what a module has."""
    name = str(path.steps[0])
    value = frame.f_locals.get(name, UNKNOWN) if path.scope == "cell" else frame.f_globals.get(name)
    for step in path.steps[1:]:
        if isinstance(value, enum.EnumType):
            return None
        if not is_module(value):
            return UNKNOWN
        value = vars(value).get(str(step))
    return value


def _may_have_stand_in(value: Any) -> bool:
    """Whether it is an array, a container or a function of NumPy's, which a trace may replace."""
    cls = type(value)
    if issubclass(cls, (type, np.ufunc)):
        return False
    if issubclass(cls, (list, tuple, dict, collections.deque, types.SimpleNamespace)):
        return True
    is_numpys = callable(value) and getattr(value, "__module__", "") == "numpy"
    return is_numpys or hasattr(cls, "__array__") or hasattr(cls, "__dataclass_fields__")


def _ask(query: Callable[[], Any]) -> Any:
    answer = query()
    return tuple(answer) if type(answer) is list else answer


def _package(frame: types.FrameType) -> str:
    return native.package_of(frame.f_globals.get("__name__"))


def _outer_frames(frame: types.FrameType | None) -> Any:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_wasted_seed(frame: types.FrameType) -> bool:
    """`RandomState(0)` seeds itself from the system before it takes its argument."""
    caller = frame.f_back
    if frame.f_code is not _SYSTEM_BITS or caller is None:
        return False
    seed = argument(caller, 0)
    is_given = seed is not UNKNOWN and hasattr(type(seed), "__index__")
    return is_given and "RandomState" in caller.f_code.co_names


def _where(frame: types.FrameType) -> str:
    """The innermost line that is the user's."""
    for each in _outer_frames(frame):
        package = _package(each)
        if package not in native.UNWATCHED and not native.is_standard(package):
            return f"{each.f_code.co_filename}:{each.f_lineno}"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
