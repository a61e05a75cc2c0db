"""Every operator by name: what it does to numbers, and the term that it makes of other terms.

Floats are never rearranged, since that would change their rounding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._errors import RequirementError
from . import integers
from .nodes import Node, Term, key_of, kind_of, make, walk

_MAX_POWER_BITS = 1 << 20


def _power(base: Any, exponent: Any) -> Any:
    whole = type(base) is type(exponent) is int
    if whole and exponent < 0:
        raise RequirementError(f"{base} ** {exponent} is not the integer that capture assumed.")
    if whole and (abs(base).bit_length() - 1) * exponent > _MAX_POWER_BITS:
        raise OverflowError("a symbolic integer power is too large to compute")
    result = base**exponent
    if isinstance(result, complex):
        raise RequirementError(
            f"({base}) ** {exponent} is complex, but a symbolic number is real. "
            "Convert the base with complex() first."
        )
    return result


COMPUTE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": _power,
    "min": min,
    "max": max,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "identical": lambda a, b: key_of(a) == key_of(b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "neg": operator.neg,
    "abs": abs,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "round_to": round,
    "where": lambda condition, a, b: a if condition else b,
}
ROUNDINGS = ("floor", "ceil", "trunc", "round")
ARITY = (
    dict.fromkeys(COMPUTE, 2)
    | dict.fromkeys(("not", "neg", "abs", "float", *ROUNDINGS), 1)
    | {"where": 3}
)

_ON_INTEGERS: dict[str, Callable[..., Term]] = {
    "add": integers.add,
    "sub": integers.sub,
    "mul": integers.mul,
    "floordiv": integers.floordiv,
    "mod": integers.mod,
    "pow": integers.power,
    "min": partial(integers.extremum, "min"),
    "max": partial(integers.extremum, "max"),
    "neg": integers.neg,
    "abs": lambda a: integers.extremum("max", a, integers.neg(a)),
    "eq": lambda a, b: integers.zero(integers.sub(a, b)),
    "identical": lambda a, b: integers.zero(integers.sub(a, b)),
    "le": lambda a, b: integers.nonnegative(integers.sub(b, a)),
    "lt": lambda a, b: integers.nonnegative(integers.sub(integers.sub(b, a), 1)),
    "truediv": partial(make, "truediv", "float"),
    "float": partial(make, "float", "float"),
    "round_to": partial(make, "round_to", "int"),
    **{op: partial(make, op, "int") for op in ("bitand", "bitor", "bitxor")},
    **dict.fromkeys(ROUNDINGS, lambda a: a),
}


def as_number(term: Term) -> Term:
    """A condition as 0 or 1, as Python's arithmetic takes it."""
    if isinstance(term, Node):
        return make("where", "int", term, 1, 0) if term.kind == "bool" else term
    return int(term) if type(term) is bool else term


def as_condition(term: Term) -> Term:
    """Python's truth of a term."""
    return term if kind_of(term) == "bool" else negate(build("eq", term, 0))


def integer_gap(condition: Node) -> Term:
    """`right - left` if the node compares two integers, else None."""
    if condition.op in ("eq", "le") and all(kind_of(arg) == "int" for arg in condition.args):
        return integers.sub(condition.args[1], condition.args[0])
    return None


def negate(condition: Term) -> Term:
    if not isinstance(condition, Node):
        return not condition
    if condition.op == "not":
        return condition.args[0]
    if condition.op == "le" and (gap := integer_gap(condition)) is not None:
        return integers.nonnegative(integers.sub(-1, gap))
    return make("not", "bool", condition)


def _connect(op: str, a: Term, b: Term) -> Term:
    neutral = op == "and"
    if a is neutral or a is b:
        return b
    if b is neutral:
        return a
    if not isinstance(a, Node) or not isinstance(b, Node) or a is negate(b):
        return not neutral
    return make(op, "bool", *((a, b) if a.serial < b.serial else (b, a)))


def _where(condition: Term, a: Term, b: Term) -> Term:
    if not isinstance(condition, Node):
        return a if condition else b
    if kind_of(a) == kind_of(b) == "bool":
        return _connect("or", _connect("and", condition, a), _connect("and", negate(condition), b))
    a, b = as_number(a), as_number(b)
    if kind_of(a) != kind_of(b):
        a, b = build("float", a), build("float", b)
    return a if key_of(a) == key_of(b) else make("where", kind_of(a), condition, a, b)


def _on_floats(op: str, args: list[Term]) -> Term:
    if op in ("eq", "lt", "le", "identical"):
        return make(op, "bool", *args)  # Python compares an int with a float without rounding it
    if op in ROUNDINGS:
        return make(op, "int", *args)
    if op == "float":
        return args[0]
    if op == "round_to" and kind_of(args[1]) == "int":
        return make(op, "float", *args)
    if op in ("bitand", "bitor", "bitxor", "round_to"):
        raise TypeError(f"{op} takes integers, not a float")
    return make(op, "float", *(build("float", arg) for arg in args))


def build(op: str, *args: Term) -> Term:
    """The normal form of an operator on terms of any kind, which promote as Python's do."""
    if op == "where":
        return _where(as_condition(args[0]), args[1], args[2])
    if op == "not":
        return negate(as_condition(args[0]))
    if op in ("and", "or"):
        return _connect(op, as_condition(args[0]), as_condition(args[1]))
    if not isinstance(args[0], Node) and not isinstance(args[-1], Node):
        return COMPUTE[op](*args)
    if op in ("truediv", "floordiv", "mod") and args[1] == 0:
        raise ZeroDivisionError("division by zero")
    kinds = kind_of(args[0]), kind_of(args[-1])
    if kinds == ("int", "int"):
        return _ON_INTEGERS[op](*args)
    if kinds == ("bool", "bool"):
        if op in ("bitand", "min", "bitor", "max"):
            return _connect("and" if op in ("bitand", "min") else "or", *args)
        if op == "bitxor":
            return _where(args[0], negate(args[1]), args[1])
        if op == "eq":
            return _where(args[0], args[1], negate(args[1]))
    numbers = [as_number(arg) for arg in args]
    return _on_floats(op, numbers) if "float" in kinds else _ON_INTEGERS[op](*numbers)


def rebuild(node: Node, new: Mapping[Node, Term]) -> Term:
    """`node` with each operand replaced by its entry in `new`."""
    args = [new[arg] if isinstance(arg, Node) else arg for arg in node.args]
    if all(map(operator.is_, args, node.args)):
        return node
    if node.op == "poly":
        return integers.replace_atoms(node, dict(zip(node.args, args, strict=True)))
    return build(node.op, *args)


def substitute(term: Term, replacements: Mapping[Node, Term]) -> Term:
    """`term` with symbols replaced at any depth."""
    if not isinstance(term, Node) or not any(symbol in replacements for symbol in term.symbols):
        return term
    new: dict[Node, Term] = {}
    for node in walk(term, new):
        new[node] = replacements[node] if node in replacements else rebuild(node, new)
    return new[term]
