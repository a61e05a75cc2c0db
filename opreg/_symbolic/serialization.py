"""Expressions as JSON.

An int or a bool is itself. All else is a list of steps, the last of which is the result:
`["symbol", index]`, `["const", int or bool]`, `["hex", text of a float]`, or an operator of `fold`
with the positions of earlier steps. `2*n` is `[["symbol", 0], ["const", 2], ["mul", 0, 1]]`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .nodes import Node, Symbol, Term, terms_of
from .operators import ARITY, build
from .programs import to_steps
from .values import unwrap, wrap

_MAX_STEPS = 20_000
_MAX_BITS = 4096
_MAX_DEGREE = 4096
_ALLOWANCE = 16  # For each step: enough for a sum of as many symbols as there may be steps.


def to_json(value: Any, index_of_symbol: Mapping[Symbol, int] | Callable[[Symbol], int]) -> Any:
    term = unwrap(value)
    if isinstance(term, int):
        return term
    index = index_of_symbol if callable(index_of_symbol) else index_of_symbol.__getitem__
    data: list[list[Any]] = []
    for op, *args in to_steps(term):
        if op != "leaf":
            data.append([op, *args])
        elif isinstance(args[0], Symbol):
            data.append(["symbol", index(args[0])])
        else:
            data.append(["hex", args[0].hex()] if type(args[0]) is float else ["const", args[0]])
    if len(data) > _MAX_STEPS:
        raise ValueError(f"a symbolic expression of over {_MAX_STEPS} steps cannot be saved")
    return data


class Budget:
    """Keeps the memory of the expressions that are read with it linear in their steps."""

    left = 100_000

    def spend(self, term: Term) -> None:
        self.left += _ALLOWANCE
        if isinstance(term, Node):
            self.left -= len(term.terms) + len(term.symbols)
        if self.left < 0:
            raise ValueError("it expands too far")


def from_json(
    data: Any, symbols: Sequence[Symbol] | Mapping[int, Symbol], budget: Budget | None = None
) -> Any:
    """The inverse of `to_json`. Raises ValueError for malformed or unreasonably large data."""
    if type(data) in (int, bool):
        return data
    if type(data) is not list or not 0 < len(data) <= _MAX_STEPS:
        raise ValueError(
            f"a symbolic expression must be an int, a bool or a list of 1 to {_MAX_STEPS} steps"
        )
    terms: list[Term] = []
    degrees: list[int] = []
    budget = budget or Budget()
    for position, step in enumerate(data):
        try:
            term, degree = _read(step, symbols, terms, degrees)
            budget.spend(term)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ValueError(f"step {position} of a symbolic expression: {error}") from None
        terms.append(term)
        degrees.append(degree)
    return wrap(terms[-1])


def _read(step: Any, symbols: Any, terms: list[Term], degrees: list[int]) -> tuple[Term, int]:
    """A step's term, and its degree: by what factor it can multiply the digits of its leaves."""
    if type(step) is not list or not step or type(step[0]) is not str:
        raise ValueError("it must be a list that starts with a name")
    op, *args = step
    if op not in ARITY:
        return _checked(_read_leaf(op, args, symbols)), 1
    if len(args) != ARITY[op] or not all(type(i) is int and 0 <= i < len(terms) for i in args):
        raise ValueError(f"{op} takes the positions of {ARITY[op]} earlier steps")
    operands = [terms[i] for i in args]
    degree = max(degrees[i] for i in args)
    if op == "pow" and not any(map(_is_float, operands)) and build("lt", operands[1], 0) is True:
        raise ValueError("an integer power takes no negative exponent")
    if op == "mul":
        degree = sum(degrees[i] for i in args)
    elif op in ("pow", "round_to") and type(operands[1]) is int:
        degree *= max(abs(operands[1]), 1)
    elif op == "round_to":
        raise ValueError("round_to takes a constant number of digits")
    if op in ("truediv", "float") or any(map(_is_float, operands)):
        degree = 1
    if degree > _MAX_DEGREE:
        raise ValueError("its exponent is too large")
    return _checked(build(op, *operands)), degree


def _read_leaf(op: str, args: list[Any], symbols: Any) -> Term:
    match op, args:
        case "const", [int(value)]:
            return value
        case "hex", [str(text)]:
            return float.fromhex(text)
        case "symbol", [index] if type(index) is int:
            if index not in (symbols if isinstance(symbols, Mapping) else range(len(symbols))):
                raise ValueError(f"there is no symbol {index}")
            return (
                unwrap(symbols[index]) if not isinstance(symbols[index], Node) else symbols[index]
            )
    raise ValueError(f"{op[:40]!r} is unknown, or has the wrong operands")


def _is_float(term: Term) -> bool:
    return term.kind == "float" if isinstance(term, Node) else type(term) is float


def _checked(term: Term) -> Term:
    if not _is_float(term) and any(c.bit_length() > _MAX_BITS for c in terms_of(term).values()):
        raise ValueError("it holds a number that is too large")
    return term
