"""The value of an expression, given values for its symbols: numbers, or other expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from .nodes import Node, Symbol
from .operators import COMPUTE
from .programs import Step, fold_term, to_steps
from .values import Sym, apply, unwrap

T = TypeVar("T")
Evaluator: TypeAlias = Callable[[Mapping[Symbol, Any]], Any]

# Longer programs run in a loop: nested closures would repeat shared parts, and recurse deeply.
_MAX_NESTED_STEPS = 16
_OVERLOADED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "lt", "le", "neg", "abs")


def _function(op: str) -> Callable[..., Any]:
    """The operator, for operands that may be Syms."""
    compute = COMPUTE[op]
    if op in _OVERLOADED:
        return compute

    def function(*operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Sym):
                return apply(op, *map(unwrap, operands))
        return compute(*operands)

    return function


_FUNCTIONS = {op: _function(op) for op in COMPUTE}


def _leaf(value: Any) -> Evaluator:
    return operator.itemgetter(value) if isinstance(value, Symbol) else lambda values: value


def _nested(op: str, *operands: Evaluator) -> Evaluator:
    function = _FUNCTIONS[op]
    if len(operands) == 2:
        left, right = operands
        return lambda values: function(left(values), right(values))
    return lambda values: function(*[operand(values) for operand in operands])


def _looped(steps: list[Step]) -> Evaluator:
    program = [
        (_leaf(args[0]), None) if op == "leaf" else (_FUNCTIONS[op], args) for op, *args in steps
    ]

    def run(values: Mapping[Symbol, Any]) -> Any:
        results: list[Any] = []
        for function, args in program:
            results.append(
                function(values) if args is None else function(*[results[i] for i in args])
            )
        return results[-1]

    return run


@lru_cache(maxsize=1024)
def _compiled(node: Node) -> Evaluator:
    steps = to_steps(node)
    return _looped(steps) if len(steps) > _MAX_NESTED_STEPS else fold_term(node, _leaf, _nested)


def evaluator(value: Any) -> Evaluator:
    """A function that evaluates `value`. It raises KeyError for a symbol that has no value."""
    return _compiled(value.node) if isinstance(value, Sym) else lambda values: value


def evaluate(value: Any, values: Mapping[Symbol, Any]) -> Any:
    return _compiled(value.node)(values) if isinstance(value, Sym) else value


def solve(size: Any, actual: Any, values: dict[Symbol, Any]) -> bool:
    """Binds the one unbound symbol of a linear size so that the size is `actual`.

    False, with nothing bound, if no single integer does that. With all symbols bound already, it
    tells whether the size is `actual`. The symbol's bounds are the caller's to check.
    """
    unbound = [s for s in size.node.symbols if s not in values] if isinstance(size, Sym) else []
    if not unbound:
        return bool(evaluate(size, values) == actual)
    symbol = unbound[0]
    if size.node is symbol:
        values[symbol] = actual
        return True
    if len(unbound) > 1 or not _is_linear(size.node, symbol):
        return False
    offset = evaluate(size, {**values, symbol: 0})
    slope = evaluate(size, {**values, symbol: 1}) - offset
    if slope == 0 or (actual - offset) % slope != 0:
        return False
    values[symbol] = (actual - offset) // slope
    return True


def is_solvable(size: Any, symbol: Symbol) -> bool:
    """Whether `solve` can find `symbol` from a value of `size`."""
    return size.node is symbol or _is_linear(size.node, symbol)


def _is_linear(node: Node, symbol: Symbol) -> bool:
    return all(
        [atom for atom in monomial if symbol in atom.symbols] in ([], [symbol])
        for monomial in node.terms
    )


def fold(value: Any, leaf: Callable[[Any], T], apply: Callable[..., T]) -> T:
    """Walks bottom-up, shared parts once: `leaf(Symbol or number)`, `apply(op, *operands)`.

    Operators mean what Python's do. Binary: add, sub, mul, truediv, floordiv, mod, pow, min, max,
    bitand, bitor, bitxor, eq, lt, le, identical (floats with the same bits, or both NaN), and, or,
    round_to. Unary: not, neg, abs, float, floor, ceil, trunc, round. Ternary: where. Operands are
    of one kind, except that a comparison may mix int and float; truediv may take two ints.
    """
    return fold_term(unwrap(value), leaf, apply)
