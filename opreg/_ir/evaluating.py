"""`evaluate`: numbers in place of the symbolic sizes that a graph shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opreg import _symbolic
from opreg._core.schema_info import map_leaves
from opreg._errors import CallError, ShapeError
from opreg._symbolic import Sym, Symbol, symbols_of
from opreg._symbolic.env import AS_KIND


def evaluate(nest: Any, sizes: Mapping[str, Any]) -> Any:
    """`nest`, such as `node.args` or `value.shape`, with a Python number for each symbolic one.

    `sizes` has the value of each name that a printed graph shows. No guard is added or checked.
    """
    if not isinstance(sizes, Mapping):
        raise CallError(f"evaluate takes a dict from names to numbers, but got {sizes!r}")

    def number(term: Sym) -> Any:
        values = {symbol: _value_of(symbol, sizes) for symbol in symbols_of(term)}
        try:
            return _symbolic.evaluate(term, values)
        except (ArithmeticError, ValueError) as error:
            raise ShapeError(f"{term} has no value for the sizes {dict(sizes)}: {error}") from None

    return map_leaves(number, nest, Sym)


def _value_of(symbol: Symbol, sizes: Mapping[str, Any]) -> Any:
    name, kind = symbol.name, symbol.kind
    if name not in sizes:
        raise CallError(f"evaluate needs a value for {name!r}, but got only {list(sizes)}")
    try:
        return AS_KIND[kind](sizes[name])
    except (TypeError, ValueError):
        raise CallError(f"evaluate needs {name!r} as {kind}, but got {sizes[name]!r}") from None
