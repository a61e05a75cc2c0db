"""Integer arithmetic in normal form. These rules hold for all values, whatever their bounds.

A quotient is taken to be defined: `(n*m) // m` is `n`, though Python would raise at `m == 0`.
"""

from __future__ import annotations

from functools import lru_cache
from math import gcd

from .nodes import Monomial, Node, Term, Terms, make, polynomial, rank, terms_of

# Past these a product stays unexpanded, so that no expression grows exponentially.
MAX_DEGREE = 32
_MAX_TERMS = 256

_cached = lru_cache(maxsize=1024)


def combine(a: Term, a_factor: int, b: Term, b_factor: int) -> Term:
    """`a*a_factor + b*b_factor`."""
    terms = {monomial: factor * a_factor for monomial, factor in terms_of(a).items()}
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor * b_factor
    return polynomial(terms)


@_cached
def add(a: Term, b: Term) -> Term:
    return combine(a, 1, b, 1)


@_cached
def sub(a: Term, b: Term) -> Term:
    return combine(a, 1, b, -1)


def neg(a: Term) -> Term:
    return sub(0, a)


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: -atom.serial)) if a and b else a or b


@_cached
def mul(a: Term, b: Term) -> Term:
    left, right = terms_of(a), terms_of(b)
    if isinstance(a, Node) and isinstance(b, Node):
        degree = len(next(iter(left))) + len(next(iter(right)))
        if degree > MAX_DEGREE or len(left) * len(right) > _MAX_TERMS:
            return make("mul", "int", a, b)
    terms: Terms = {}
    for first, x in left.items():
        for second, y in right.items():
            monomial = _times(first, second)
            terms[monomial] = terms.get(monomial, 0) + x * y
    return polynomial(terms)


def power(base: Term, exponent: Term) -> Term:
    """For an exponent that is not negative."""
    if isinstance(exponent, Node) or not 0 <= exponent <= MAX_DEGREE:
        return make("pow", "int", base, exponent)
    result = 1
    for _ in range(exponent):
        result = mul(result, base)
    return result


def cofactor(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """What is left of `monomial` without `divisor`, if that divides it."""
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def common_factor(*values: Term) -> tuple[Monomial, int]:
    """The largest monomial and number that divide every term of every value."""
    items = [item for value in values for item in terms_of(value).items()]
    shared = items[0][0]
    for monomial, _ in items[1:]:
        shared = tuple(
            atom
            for i, atom in enumerate(shared)
            if shared[: i + 1].count(atom) <= monomial.count(atom)
        )
    return shared, gcd(*(factor for _, factor in items))


def without(value: Term, monomial: Monomial, number: int) -> Term:
    """`value` divided by a common factor of its terms."""
    return polynomial(
        {cofactor(m, monomial) or (): c // number for m, c in terms_of(value).items()}
    )


def _divide(a: Term, b: Term) -> tuple[Term, Term]:
    """Some `q` and `r` with `a == q*b + r`, where `r` is no more complex than `a`."""
    divisor = terms_of(b)
    lead, lead_factor = next(iter(divisor.items()))
    pending = dict(terms_of(a))
    quotient: Terms = {}
    rest: Terms = {}
    for _ in range(_MAX_TERMS):
        if not pending:
            break
        monomial = max(pending, key=rank)
        factor = pending.pop(monomial)
        left = cofactor(monomial, lead)
        if left is None or (monomial and factor % lead_factor):
            rest[monomial] = factor
        elif factor:
            quotient[left], rest[monomial] = divmod(factor, lead_factor)
            for other, other_factor in list(divisor.items())[1:]:
                product = _times(left, other)
                pending[product] = pending.get(product, 0) - quotient[left] * other_factor
    remainder = polynomial(rest)
    if pending or (len(divisor) > 1 and len(terms_of(remainder)) >= len(terms_of(a))):
        return 0, a
    return polynomial(quotient), remainder


def _reduce(a: Term, b: Term) -> tuple[Term, Term, Term, Term]:
    """`q`, `r`, `d` and `g` such that `a // b == q + r // d` and `a % b == g * (r % d)`."""
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    shared, number = common_factor(b, a)
    if next(iter(terms_of(b).values())) < 0:
        number = -number
    a, b = without(a, shared, number), without(b, shared, number)
    quotient, rest = _divide(a, b)
    return quotient, rest, b, polynomial({shared: number})


@_cached
def floordiv(a: Term, b: Term) -> Term:
    quotient, rest, divisor, _ = _reduce(a, b)
    if not isinstance(rest, Node):
        open_ = rest and isinstance(divisor, Node)
        return add(quotient, make("floordiv", "int", rest, divisor)) if open_ else quotient
    if not isinstance(divisor, Node):
        constant = rest.terms.get((), 0)
        inner = sub(rest, constant)
        shared = gcd(divisor, *inner.terms.values())
        if shared > 1:
            smaller = add(without(inner, (), shared), constant // shared)
            return add(quotient, floordiv(smaller, divisor // shared))
        if inner.op == "floordiv" and not isinstance(inner.args[1], Node):
            top, bottom = inner.args
            return add(quotient, floordiv(add(top, constant * bottom), bottom * divisor))
    return add(quotient, make("floordiv", "int", rest, divisor))


@_cached
def mod(a: Term, b: Term) -> Term:
    _, rest, divisor, scale = _reduce(a, b)
    if not isinstance(rest, Node) and not (rest and isinstance(divisor, Node)):
        return mul(scale, rest)
    if isinstance(rest, Node) and rest.op == "mod" and _divide(rest.args[1], divisor)[1] == 0:
        return mul(scale, mod(rest.args[0], divisor))
    return mul(scale, make("mod", "int", rest, divisor))


def extremum(op: str, a: Term, b: Term) -> Term:
    """The "min" or "max" of two integers."""
    gap = sub(a, b)
    if not isinstance(gap, Node):
        return a if (gap <= 0) == (op == "min") else b
    if not isinstance(a, Node) or (isinstance(b, Node) and b.serial < a.serial):
        a, b = b, a
    if a.op == op and not isinstance(b, Node) and not isinstance(a.args[1], Node):
        a, b = a.args[0], extremum(op, a.args[1], b)
    return make(op, "int", a, b)


def _comparison(op: str, terms: Terms) -> Node:
    """`0 <op> terms`, with each term on the side where it is positive."""
    left = polynomial({m: -c for m, c in terms.items() if c < 0})
    right = polynomial({m: c for m, c in terms.items() if c > 0})
    return make(op, "bool", left, right)


@_cached
def nonnegative(value: Term) -> Term:
    """The condition `value >= 0`."""
    if not isinstance(value, Node):
        return value >= 0
    shared = gcd(*(factor for monomial, factor in value.terms.items() if monomial))
    return _comparison("le", {m: c // shared for m, c in value.terms.items()})


@_cached
def zero(value: Term) -> Term:
    """The condition `value == 0`."""
    if not isinstance(value, Node):
        return value == 0
    shared = gcd(*(factor for monomial, factor in value.terms.items() if monomial))
    if value.terms.get((), 0) % shared:
        return False
    if next(iter(value.terms.values())) > 0:
        shared = -shared
    return _comparison("eq", {m: c // shared for m, c in value.terms.items()})


def replace_atoms(value: Node, new: dict[Node, Term]) -> Term:
    """`value` with some of its own atoms replaced. It does not look inside atoms."""
    total: Terms = {}
    for monomial, product in value.terms.items():
        for atom in monomial:
            product = mul(product, new.get(atom, atom))
        for part, factor in terms_of(product).items():
            total[part] = total.get(part, 0) + factor
    return polynomial(total)
