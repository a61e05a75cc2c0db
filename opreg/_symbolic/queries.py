"""Functions on numbers that may be symbolic. None of them decides a value or adds a guard."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import Any

from opreg._context import context

from .context import current_facts, without_old_keys
from .nodes import Node, Symbol, key_of
from .operators import as_condition, as_number, build
from .programs import example_of
from .values import Size, Sym, SymInt, apply, unwrap, wrap

_SIZES = (int, SymInt)


def sym_min(a: Any, b: Any) -> Any:
    """As `min`, but a symbolic choice between an int and a float is a float."""
    if isinstance(a, Sym) or isinstance(b, Sym):
        return apply("min", unwrap(a), unwrap(b))
    return b if b < a else a


def sym_max(a: Any, b: Any) -> Any:
    """As `max`, but a symbolic choice between an int and a float is a float."""
    if isinstance(a, Sym) or isinstance(b, Sym):
        return apply("max", unwrap(a), unwrap(b))
    return b if b > a else a


def sym_not(condition: Any) -> Any:
    return apply("not", condition.node) if isinstance(condition, Sym) else not condition


def _connect(op: str, neutral: bool, conditions: tuple[Any, ...]) -> Any:
    result: Any = neutral
    for condition in conditions:
        if isinstance(condition, Sym):
            result = build(op, result, condition.node)
        elif bool(condition) is not neutral:
            return not neutral
    return result if result is neutral else wrap(current_facts().simplify(result))


def sym_and(*conditions: Any) -> Any:
    return _connect("and", True, conditions)


def sym_or(*conditions: Any) -> Any:
    return _connect("or", False, conditions)


def sym_where(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, Sym):
        return apply("where", condition.node, unwrap(a), unwrap(b))
    return a if condition else b


def sym_prod(sizes: Iterable[Size]) -> Size:
    product: Size = 1
    for size in sizes:
        product = product * (size if type(size) in _SIZES else wrap(unwrap(size)))
    return product


def known(condition: Any) -> bool | None:
    """True or False if the facts settle it, else None."""
    if not isinstance(condition, Sym):
        return bool(condition)
    answer = current_facts().simplify(as_condition(condition.node))
    return None if isinstance(answer, Node) else bool(answer)


def same(a: Any, b: Any) -> bool:
    """Whether two values are provably equal. False means only that it cannot be shown."""
    if a is b:
        return True
    if isinstance(a, Sym) or isinstance(b, Sym):
        if type(a) not in _SIZES or type(b) not in _SIZES:
            a, b = wrap(unwrap(a)), wrap(unwrap(b))
        return (a == b) is True
    return bool(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def bounds(size: Size) -> tuple[int | None, int | None]:
    """Inclusive bounds, with None for an open end."""
    if not isinstance(size, Sym):
        return size, size
    if size.node.kind == "float":
        return None, None
    facts = current_facts()
    low, high = facts.bounds(facts.simplify(as_number(size.node)))
    return None if low == -inf else low, None if high == inf else high


def example(value: Any) -> Any:
    """The value in the call that is being captured, or None if that is not known."""
    return example_of(current_facts().simplify(value.node)) if isinstance(value, Sym) else value


def simplify(value: Any) -> Any:
    """The value in the light of what the current capture has learnt."""
    return wrap(current_facts().simplify(value.node)) if isinstance(value, Sym) else value


def settled(value: Sym) -> Any:
    """The value, or its number if a cache has kept it from a capture that has ended."""
    return wrap(without_old_keys(value.node, context.get().shape_env))


def symbols_of(value: Any) -> frozenset[Symbol]:
    return value.node.symbols if isinstance(value, Sym) else frozenset()


def as_symbol(value: Any) -> Symbol | None:
    return value.node if isinstance(value, Sym) and isinstance(value.node, Symbol) else None


def sym_of(symbol: Symbol) -> Any:
    """The Sym that is just this symbol: the inverse of `as_symbol`."""
    return wrap(symbol)


def structure_key(value: Any) -> Hashable:
    """Equal for the same expression, or tuple of them, and for no other."""
    if isinstance(value, Sym):
        return value.node
    if isinstance(value, (tuple, list)):
        return tuple(map(structure_key, value))
    key: Hashable = key_of(value) if isinstance(value, (bool, float)) else value
    return key
