"""A term as a flat list of steps: the form in which it is folded, evaluated, saved and pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .nodes import Node, Symbol, Term, walk
from .operators import COMPUTE, build

T = TypeVar("T")
# ("leaf", a Symbol or a number), or an operator and the positions of earlier steps.
Step = tuple[Any, ...]


def fold_term(term: Term, leaf: Callable[[Any], T], apply: Callable[..., T]) -> T:
    if not isinstance(term, Node):
        return leaf(term)
    done: dict[Node, T] = {}
    for node in walk(term, done):
        if isinstance(node, Symbol):
            done[node] = leaf(node)
        elif node.op == "poly":
            parts = []
            for monomial, factor in node.terms.items():
                factors = [done[atom] for atom in monomial]
                factors += [leaf(factor)] if factor != 1 or not monomial else []
                parts.append(_chain("mul", factors, apply))
            done[node] = _chain("add", parts, apply)
        else:
            operands = [done[arg] if isinstance(arg, Node) else leaf(arg) for arg in node.args]
            done[node] = apply(node.op, *operands)
    return done[term]


def _chain(op: str, operands: list[T], apply: Callable[..., T]) -> T:
    # In pairs, since a sum that is built again one term at a time takes quadratic time.
    while len(operands) > 1:
        pairs = zip(operands[::2], operands[1::2], strict=False)
        operands = [apply(op, a, b) for a, b in pairs] + operands[len(operands) // 2 * 2 :]
    return operands[0]


def to_steps(term: Term) -> list[Step]:
    steps: list[Step] = []

    def emit(*step: Any) -> int:
        steps.append(step)
        return len(steps) - 1

    fold_term(term, lambda value: emit("leaf", value), emit)
    return steps


def from_steps(steps: list[Step]) -> Term:
    terms: list[Term] = []
    for op, *args in steps:
        terms.append(args[0] if op == "leaf" else build(op, *(terms[i] for i in args)))
    return terms[-1]


def example_of(term: Term) -> Any:
    """The value on the symbols' examples, or None if one has none."""
    if not isinstance(term, Node):
        return term
    if isinstance(term, Symbol):
        return term.example
    if any(symbol.example is None for symbol in term.symbols):
        return None
    return fold_term(
        term,
        lambda value: value.example if isinstance(value, Symbol) else value,
        lambda op, *operands: COMPUTE[op](*operands),
    )
