"""Settings that library code reads by no path that a watch follows."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from opreg._pystate.guards import Guard, Kind

ARRAY_PRINTING = "numpy._core.arrayprint"


def print_guard() -> Guard:
    return Guard(Kind.READ, np, _print_options, _print_options(np), "np.printoptions", "")


def decimal_guards(reached: Iterable[Any]) -> list[Guard]:
    """Arithmetic on a `Decimal` rounds as the thread's context says."""
    decimal = sys.modules.get("decimal")
    cls = getattr(decimal, "Decimal", None)
    if cls is None or not any(each is cls or type(each) is cls for each in reached):
        return []
    return [Guard(Kind.READ, decimal, _rounding, _rounding(decimal), "the decimal context", "")]


def _print_options(numpy: Any) -> tuple[Any, ...]:
    return tuple(numpy.get_printoptions().values())


def _rounding(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax
