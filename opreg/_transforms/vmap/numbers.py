"""Sizes and Python numbers that differ among the elements of a batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor
from opreg._core.describe import user_line
from opreg._core.schema_info import leaves
from opreg._core.tensor import host_array
from opreg._errors import ConversionError, UnsupportedError
from opreg._ir.symbols import Substitution
from opreg._ops.basics import item, kind_of_item
from opreg._symbolic import (
    Sym,
    Symbol,
    as_symbol,
    bounds,
    expect,
    known,
    structure_key,
    sym_of,
    symbols_of,
)
from opreg._symbolic.context import decide
from opreg._symbolic.nodes import Kind, Node, kind_of
from opreg._symbolic.values import unwrap, wrap

_serials = itertools.count()


class ElementNumbers:
    """The function sees each as a symbol. No such symbol reaches the parent interpreter."""

    def __init__(
        self,
        size: Any,
        outside: Callable[[], AbstractContextManager[None]],
        errors: list[Exception],
    ) -> None:
        """It adds to `errors` each that an element raises."""
        self.serial = next(_serials)  # An inner batch begins later.
        self._size, self._outside, self._errors = size, outside, errors
        # Each is computed when first needed, as that pins the size of the batch.
        self._values: dict[Symbol, Callable[[], Sequence[Any]]] = {}
        self._conditions: dict[Symbol, Tensor] = {}
        self._by_values: dict[Hashable, Any] = {}

    def close(self) -> None:
        """Caches hold symbols, which must not hold the batch. One that was stored is now a leak."""
        for symbol in self._values:
            symbol.batch, symbol.owner = None, lambda: None
        del self._outside, self._values, self._conditions

    def varies(self, nest: Any) -> bool:
        return bool(self._values) and any(s.batch is self for s in _symbols_in(nest))

    def for_element(self, nest: Any, at: int) -> Any:
        if not self._values:
            return nest
        own = {s: self._values[s]()[at] for s in _symbols_in(nest) if s.batch is self}
        return Substitution(own).apply(nest)

    def number_for(self, values: Sequence[Any]) -> Any:
        """One number for those of all elements. Equal sequences get the same symbol."""
        keys = structure_key(values)
        if len(set(keys)) == 1:  # type: ignore[call-overload]
            return values[0]
        if keys not in self._by_values:
            is_real = all(isinstance(value, (int, float, Sym)) for value in values)
            if not is_real or len(kinds := {kind_of(unwrap(value)) for value in values}) > 1:
                raise UnsupportedError(
                    f"under vmap, a number at {user_line()} differs among the elements, but they "
                    "are not all ints, all floats or all bools. Use a 0-d Tensor for it."
                )
            (kind,) = kinds
            ends = [bounds(value) for value in values] if kind == "int" else [(None, None)]
            lows, highs = zip(*ends, strict=True)
            low, high = None if None in lows else min(lows), None if None in highs else max(highs)
            self._by_values[keys] = sym_of(self._symbol(kind, lambda: values, low, high))
        return self._by_values[keys]

    def item(self, batch: Tensor) -> Any:
        """`item()` of each element."""
        with self._outside():
            like = abstract_tensor(batch.shape[1:], batch.dtype)
            if known(self._size == 0):
                return np.ones(like.shape, like.dtype).item()
            if (real := batch._real()) is not None and like.size == 1:
                return self.number_for(host_array(real).reshape(-1).tolist())
            kind = kind_of_item(like)

        @functools.cache
        def values() -> list[Any]:
            with self._outside():
                return [item(batch[at]) for at in range(int(self._size))]

        symbol = self._symbol(kind, values, 0 if batch.dtype.kind == "u" else None, None)
        self._conditions[symbol] = batch
        return sym_of(symbol)

    def _symbol(
        self, kind: Kind, values: Callable[[], Sequence[Any]], low: int | None, high: int | None
    ) -> Symbol:
        symbol = Symbol(f"e{len(self._values)}", kind, True, low, high, None, user_line())
        symbol.batch, self._values[symbol] = self, values
        return symbol

    def expect(self, condition: Any, error: Callable[[], Exception]) -> None:
        def noted() -> Exception:
            self._errors.append(error())
            return self._errors[-1]

        batch = self._conditions.get(as_symbol(condition))  # type: ignore[arg-type]
        if batch is not None:  # As NumPy's functions check their arguments: this needs no loop.
            with self._outside():
                expect(batch.all().item(), noted)
            return
        for at in range(int(self._size)):
            expect(self.for_element(condition, at), noted)

    def decide(self, term: Node) -> Any:
        found = [decide(unwrap(self.for_element(wrap(term), at))) for at in range(int(self._size))]
        if len(set(map(structure_key, found))) == 1:
            return found[0]
        origin = next(symbol.origin for symbol in term.symbols if symbol.batch is self)
        raise ConversionError(
            f"under vmap, Python at {user_line()} needs the value of a number from {origin}, which "
            "differs among the elements. Use x.shape[0] for len(x), and np.where for a branch."
        )


def _symbols_in(nest: Any) -> list[Symbol]:
    return [symbol for term in leaves(nest, Sym) for symbol in symbols_of(term)]
