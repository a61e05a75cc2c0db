"""State that code reads or changes through a library, by no path that a watch follows."""

from __future__ import annotations

import abc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from opreg._pystate.effects import Effect
from opreg._pystate.guards import ABSENT, Guard, Kind
from opreg._pystate.native import is_library

ARRAY_PRINTING = "numpy._core.arrayprint"
_CLASS_TESTS = {"isinstance", "issubclass"}
_CONFIGURE_LOGGING = {"setLevel", "disable", "addHandler", "removeHandler", "addFilter"}


def print_guard() -> Guard:
    return Guard(Kind.READ, np, _print_options, _print_options(np), "np.printoptions", "")


def module_guards(ran: Iterable[CodeType]) -> list[Guard]:
    """For code that may look a module up by a constant name, as in `"torch" in sys.modules`."""
    constants = (each for code in ran if "modules" in code.co_names for each in code.co_consts)
    names = {each for each in constants if type(each) is str and _is_dotted(each)}
    modules = sys.modules
    return [
        Guard(Kind.ITEM, modules, name, modules.get(name, ABSENT), f"sys.modules[{name!r}]", "")
        for name in sorted(names)
    ]


def effects_in(code: CodeType, where: str) -> Iterator[Effect]:
    """NumPy reads the clock inside a class, and the hook sees no call of a class."""
    constants = {each for each in code.co_consts if type(each) is str}
    if "datetime64" in code.co_names and not constants.isdisjoint(("now", "today")):
        yield Effect("reads the clock (np.datetime64)", where, True, True)


def level_guard(logger: Any, name: str, where: str) -> Guard:
    return Guard(Kind.READ, logger, _level, _level(logger), f"the level of {name}", where)


def configures_logging(package: str, code: CodeType) -> bool:
    return package == "logging" and code.co_name in _CONFIGURE_LOGGING


def decimal_guards(reached: Iterable[Any]) -> list[Guard]:
    """Arithmetic on a `Decimal` rounds as the thread's context says."""
    decimal = sys.modules.get("decimal")
    cls = getattr(decimal, "Decimal", None)
    if cls is None or not any(each is cls or type(each) is cls for each in reached):
        return []
    return [Guard(Kind.READ, decimal, _rounding, _rounding(decimal), "the decimal context", "")]


def registration_guards(reached: Iterable[Any], ran: Iterable[CodeType]) -> list[Guard]:
    """`register` can give an abstract class of the user's another subclass at any time."""
    bases = (each for each in reached if type(each) is abc.ABCMeta and not is_library(each))
    if next(bases, None) is None or all(_CLASS_TESTS.isdisjoint(code.co_names) for code in ran):
        return []
    return [Guard(Kind.READ, abc, _registrations, _registrations(abc), "an abstract class", "")]


def _registrations(module: Any) -> object:
    return module.get_cache_token()


def _level(logger: Any) -> tuple[Any, ...]:
    return logger.getEffectiveLevel(), getattr(logger, "disabled", False), logger.manager.disable


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _print_options(numpy: Any) -> tuple[Any, ...]:
    return tuple(numpy.get_printoptions().values())


def _rounding(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax
