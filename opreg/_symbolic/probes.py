"""Counterexamples. A failing proof is slow, and one point that obeys the facts shows it will fail.

A probe only ever saves work: no answer but "open" follows from one.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, prod
from typing import Any

from .intervals import Interval
from .nodes import Node, Symbol, Term, walk
from .operators import COMPUTE

_MAX_CONDITIONS = 64
_MAX_BITS = 512
# How far above its lower bound each probe puts a symbol. None takes the example.
OFFSETS = (None, 0, 1009, 1, 46)


class Probe:
    """A value for every symbol. It holds answers, so it is dropped when a fact is learnt."""

    def __init__(
        self,
        offset: int | None,
        interval: Callable[[Term], Interval],
        conditions: Callable[[Symbol], list[Term]],
    ) -> None:
        self._offset = offset
        self._interval = interval
        self._conditions = conditions
        self._values: dict[Node, Any] = {}

    def refutes(self, term: Node, goal: int) -> bool:
        """Whether the facts allow this point, and `term < goal` there."""
        value = self._value(term)
        return value is not None and value < goal and self._allowed(term)

    def _allowed(self, term: Node) -> bool:
        pending, seen, checked = list(term.symbols), set(term.symbols), 0
        while pending:
            for condition in self._conditions(pending.pop()):
                checked += 1
                if checked > _MAX_CONDITIONS or not self._value(condition):
                    return False
                if isinstance(condition, Node):
                    pending += condition.symbols - seen
                    seen |= condition.symbols
        return True

    def _value(self, term: Term) -> Any:
        if not isinstance(term, Node):
            return term
        for node in walk(term, self._values):
            value = self._choose(node) if isinstance(node, Symbol) else self._compute(node)
            huge = isinstance(value, int) and value.bit_length() > _MAX_BITS
            self._values[node] = None if huge else value
        return self._values[term]

    def _choose(self, symbol: Symbol) -> Any:
        if symbol.kind != "int" or (self._offset is None and symbol.example is not None):
            return symbol.example
        low, high = self._interval(symbol)
        step = 2 if self._offset is None else self._offset
        if step > 1:
            step += step * (symbol.serial % 5)  # so that two sizes seldom coincide
        return min((-3 if low == -inf else low) + step, high)

    def _compute(self, node: Node) -> Any:
        values = self._values
        args = [values[arg] if isinstance(arg, Node) else arg for arg in node.args]
        if None in args:
            return None
        if node.op == "poly":
            return sum(c * prod(values[atom] for atom in m) for m, c in node.terms.items())
        try:
            return COMPUTE[node.op](*args)
        except (ArithmeticError, ValueError):
            return None
