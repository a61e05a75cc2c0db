"""Assembles nodes into a flat list of calls on numbered slots, which the C++ loop runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from opreg._core.schema_info import leaves
from opreg._ir.nodes import Passed, Value, sizes_in
from opreg._symbolic import Sym, Symbol, evaluator, structure_key, symbols_of

BINDINGS: Final = 0  # The slot of the run's bindings. The sources follow it.
_VARYING: Final = (Value, Sym, Passed)


class Assembler:
    """A subclass says what a constant is, and adds the steps of each node."""

    def __init__(self, sources: Sequence[Value], symbols: Sequence[Symbol]) -> None:
        self.slots: list[Any] = [None] * (1 + len(sources))
        # Each is a function, its arguments' slots, its result's slot, and whether it is a ufunc
        # that may put its result in an argument of the same shape and dtype (a mask of those).
        self.steps: list[tuple[Callable[..., Any], tuple[int, ...], int, int]] = []
        self.places: dict[Any, int] = {value: i + 1 for i, value in enumerate(sources)}
        self._bound = set(symbols)

    def constant(self, value: Value) -> int:
        raise NotImplementedError

    def number(self, term: Sym) -> Callable[[Any], Any]:
        """The function from a run's bindings to the value of a symbolic number."""
        return evaluator(term)

    def step(self, fn: Callable[..., Any], arguments: Sequence[int], reuse: int = 0) -> int:
        self.slots.append(None)
        self.steps.append((fn, tuple(arguments), len(self.slots) - 1, reuse))
        return len(self.slots) - 1

    def fixed(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def operand(self, value: Any) -> int:
        """The slot that holds `value` at run time, with steps to build it if it varies."""
        kind = type(value)
        if kind is Value:
            if value not in self.places:
                self.places[value] = self.constant(value)
            return self.places[value]
        if isinstance(value, Sym):
            key = (kind, structure_key(value))
            if key not in self.places:
                self.places[key] = self.step(self.number(value), [BINDINGS])
            return self.places[key]
        if kind is Passed:
            return self.step(operator.itemgetter(value), [BINDINGS])
        if not leaves(value, _VARYING):
            return self.fixed(value)
        if kind is slice:
            return self.step(
                slice, [self.operand(v) for v in (value.start, value.stop, value.step)]
            )
        items = [self.operand(item) for item in (value.values() if kind is dict else value)]
        if kind is dict:
            return self.step(partial(_make_dict, tuple(value)), items)
        return self.step(
            _make_list if kind is list else _make_tuple if kind is tuple else kind, items
        )

    def new_symbols(self, outputs: Any) -> list[Symbol]:
        """The sizes that only this node's results give."""
        found = {s: None for size in sizes_in(outputs) for s in symbols_of(size)}
        new = [symbol for symbol in found if symbol not in self._bound]
        self._bound.update(new)
        return new

    def unpack(self, output: Any, slot: int) -> None:
        """Gives a place to each Value of `output`, whose counterpart is in `slot`."""
        if type(output) is Value:
            self.places[output] = slot
        elif isinstance(output, (list, tuple, dict)):
            for key, item in output.items() if isinstance(output, dict) else enumerate(output):
                if leaves(item, Value):
                    self.unpack(item, self.step(operator.itemgetter(key), [slot]))


def _make_list(*items: Any) -> list[Any]:
    return list(items)


def _make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _make_dict(keys: tuple[Any, ...], *items: Any) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))
