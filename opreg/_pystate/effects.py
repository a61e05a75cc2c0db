"""What a function can do that no guard covers and no copy takes back."""

from __future__ import annotations

import itertools
import operator
import re
import types
from collections.abc import Container
from typing import Any, NamedTuple

from opreg._pystate.native import is_pure, maker_of

_NO_CLOCK = {"sleep", "mktime", "strptime", "get_clock_info"}
_CLOCKS = {"datetime": {"now", "utcnow", "today"}, "posix": {"times"}}
_FILES = {"fromfile", "tofile", "dump"}
_ENTROPY = {"urandom", "getrandom"}
_HARMLESS = re.compile(
    r"fspath|getpid|write|flush|isatty|fileno|putenv|unsetenv|cpu_count|_path_\w+"
)
_DRAWS = re.compile(r"rand|normal|uniform|bernoulli|multinomial|poisson|dropout")


class Effect(NamedTuple):
    action: str  # Follows "the function".
    where: str
    # Whether each call is meant to get something new from it, so that no snapshot can stand for it.
    varies: bool = False
    is_repeatable: bool = False  # Doing it once more leaves no trace.

    def __str__(self) -> str:
        return f"{self.action} at {self.where}"


def entropy(where: str) -> Effect:
    return Effect("draws from the system's random numbers", where, True, True)


def effect_of_call(function: Any, where: str) -> Effect | None:
    """For a call of a function in C."""
    package, name = maker_of(function), function.__name__
    label = function.__qualname__ if "." in function.__qualname__ else f"{package}.{name}"
    label = label.replace("posix.", "os.")
    if (package == "time" and name not in _NO_CLOCK) or name in _CLOCKS.get(package, ()):
        return Effect(f"reads the clock ({label})", where, True, True)
    if package == "posix" and name in _ENTROPY:
        return entropy(where)
    if package in ("io", "_io") and name != "open":
        return None  # What counts is the stream, if it outlives the call.
    if package == "posix" and _HARMLESS.fullmatch(name):
        return None
    if name in _FILES and package == "numpy":
        return Effect(f"calls {label} on a file", where)
    if package == "posix" or label == "builtins.input" or not is_pure(package):
        return Effect(
            f"calls {label}, which opreg cannot see into,", where, bool(_DRAWS.match(name))
        )
    return None


class Cursor:
    """An iterator that outlives the call."""

    def __init__(self, iterator: Any, name: str, where: str) -> None:
        self._iterator, self._name, self._where = iterator, name, where
        self._before = _position(iterator)

    def effect(self, ran: Container[int], called_next: bool) -> Effect | None:
        """`ran` has the ids of the code objects that ran."""
        iterator = self._iterator
        if type(iterator) is types.GeneratorType:
            moved = id(iterator.gi_code) in ran
        elif self._before is not None:
            moved = _position(iterator) != self._before
        elif not (moved := called_next):
            return Effect(f"uses the iterator {self._name}", self._where)
        return Effect(f"advances the iterator {self._name}", self._where, True) if moved else None


def _position(iterator: Any) -> Any:
    if type(iterator) is itertools.count:
        return repr(iterator)
    left = -1 if hasattr(iterator, "__len__") else operator.length_hint(iterator, -1)
    return None if left < 0 else left
