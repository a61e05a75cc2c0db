"""Interval arithmetic: the range of an integer node, from the ranges of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any, TypeAlias

from .nodes import Node, Term
from .operators import ROUNDINGS

Interval: TypeAlias = tuple[Any, Any]  # inclusive ends: ints, or an infinity
EVERYTHING: Interval = (-inf, inf)
_NONNEGATIVE: Interval = (0, inf)
# Ends are widened to stay below this, so that mixing them with an infinity cannot overflow.
_HUGE = 1 << 256
_KEEP_SIGN = ("float", "add", "mul", "truediv", "floordiv", "mod", "pow", "min", "max", *ROUNDINGS)


def widened(low: Any, high: Any) -> Interval:
    return -inf if low < -_HUGE else min(low, _HUGE), inf if high > _HUGE else max(high, -_HUGE)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return widened(min(corners), max(corners))


def _polynomial(node: Node, ranges: Mapping[Node, Interval]) -> Interval:
    low = high = 0
    for monomial, factor in node.terms.items():
        part = widened(factor, factor)
        for atom in dict.fromkeys(monomial):
            start, end = ranges[atom]
            count = monomial.count(atom)
            if count % 2 == 0:
                start, end = max(start, -end, 0), max(-start, end)
            for _ in range(count):
                part = _product(part, (start, end))
        low, high = low + part[0], high + part[1]
    return widened(low, high)


def _floor_quotient(a: Any, b: Any) -> Any:
    if a in (inf, -inf):
        return a
    return (0 if a >= 0 else -1) if b == inf else a // b


def _quotient(a: Interval, b: Interval) -> Interval:
    """A divisor of 0 gives no result, so only the two sides of it count."""
    corners = []
    if b[1] >= 1:
        corners += [_floor_quotient(x, y) for x in a for y in (max(b[0], 1), b[1])]
    if b[0] <= -1:
        corners += [_floor_quotient(-x, -y) for x in a for y in (b[0], min(b[1], -1))]
    return (min(corners), max(corners)) if corners else EVERYTHING


def _remainder(a: Interval, b: Interval) -> Interval:
    low, high = min(b[0] + 1, 0), max(b[1] - 1, 0)
    return low, min(high, a[1]) if a[0] >= 0 and b[0] >= 0 else high


def interval_of(node: Node, ranges: Mapping[Node, Interval]) -> Interval:
    """For a float, it tells only whether that is never negative; it may still be NaN."""
    if node.op == "poly":
        return _polynomial(node, ranges)
    args = [_operand(arg, ranges) for arg in node.args]
    if node.kind == "float" or node.op in ROUNDINGS:
        if node.op == "abs" or (node.op in _KEEP_SIGN and all(low >= 0 for low, _ in args)):
            return _NONNEGATIVE
        return EVERYTHING
    if node.kind == "bool":
        return 0, 1
    a, b = args[-2:]
    match node.op:
        case "floordiv":
            return _quotient(a, b)
        case "mod":
            return _remainder(a, b)
        case "mul":
            return _product(a, b)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "where":
            return min(a[0], b[0]), max(a[1], b[1])
        case "pow" if a[0] >= 0:
            return min(a[0], 1), inf
        case "bitand" | "bitor" | "bitxor" | "round_to" if a[0] >= 0 and b[0] >= 0:
            return _NONNEGATIVE
    return EVERYTHING


def _operand(term: Term, ranges: Mapping[Node, Interval]) -> Interval:
    if isinstance(term, Node):
        return ranges[term]
    if isinstance(term, float):
        return _NONNEGATIVE if term >= 0 else EVERYTHING
    return widened(term, term)
