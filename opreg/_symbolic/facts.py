"""What is known about symbols, and the simplest form of a term given that."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from . import integers
from .integers import add, mul, neg, sub
from .intervals import EVERYTHING, Interval, interval_of, widened
from .nodes import Node, Symbol, Term, kind_of, walk
from .operators import integer_gap, negate, rebuild, substitute
from .probes import OFFSETS, Probe
from .prover import lower_bound

# The prover tries only the newest relations of an atom, so that a question stays cheap.
_MAX_RELATIONS = 32
_MAX_RESTATEMENTS = 2


def _bound_term(bound: object) -> Term:
    return getattr(bound, "node", bound)


class Facts:
    """Facts only grow, so an answer once given stays true."""

    def __init__(self, parent: Facts | None = None, cache_limit: float = inf) -> None:
        self._cache_limit = cache_limit
        self._definitions: dict[Node, Term] = dict(parent._definitions) if parent else {}
        self._truths: dict[Node, bool] = dict(parent._truths) if parent else {}
        self._ranges: dict[Node, Interval] = dict(parent._ranges) if parent else {}
        self._nonnegatives: dict[Node, tuple[Node, ...]] = (
            dict(parent._nonnegatives) if parent else {}
        )
        # For each symbol, the true conditions and the defined symbols to restate if it is removed.
        self._mentions: dict[Node, list[Node]] = (
            {symbol: list(nodes) for symbol, nodes in parent._mentions.items()} if parent else {}
        )
        self._forget_answers()

    def _mention(self, user: Node, term: Term) -> None:
        for symbol in term.symbols if isinstance(term, Node) else ():
            self._mentions.setdefault(symbol, []).append(user)

    def _forget_answers(self) -> None:
        # New dicts, not cleared ones: another thread may be filling the old.
        self.results: dict[object, object] = {}  # for callers' own answers that rest on the facts
        self._simplified: dict[Node, Term] = {}
        self._intervals: dict[Node, Interval] = {}
        self._probes = [Probe(offset, self.interval, self._conditions) for offset in OFFSETS]

    def _conditions(self, symbol: Symbol) -> list[Term]:
        """All that is known of a symbol, but for its constant bounds."""
        learnt = [user for user in self._mentions.get(symbol, ()) if user.kind == "bool"]
        return learnt + [integers.nonnegative(gap) for gap in self.nonnegatives(symbol)]

    def interval(self, term: Term) -> Interval:
        if not isinstance(term, Node):
            return term, term
        cache = self._intervals
        if term not in cache:
            for node in walk(term, cache):
                low, high = (
                    self._declared(node) if isinstance(node, Symbol) else interval_of(node, cache)
                )
                learnt = self._ranges.get(node, EVERYTHING)
                cache[node] = widened(max(low, learnt[0]), min(high, learnt[1]))
        return cache[term]

    @staticmethod
    def _declared(symbol: Symbol) -> Interval:
        """Symbolic bounds are left to the prover, which gets them from `nonnegatives`."""
        low = symbol.min if type(symbol.min) is int else -inf
        return low, symbol.max if type(symbol.max) is int else inf

    def nonnegatives(self, atom: Node) -> list[Term]:
        found: list[Term] = list(self._nonnegatives.get(atom, ()))
        if isinstance(atom, Symbol):
            for bound, sign in ((atom.min, 1), (atom.max, -1)):
                if isinstance(term := _bound_term(bound), Node):
                    found.append(substitute(mul(sub(atom, term), sign), self._definitions))
        return found

    def bounds(self, term: Term) -> Interval:
        low, high = self.interval(term)
        if low == -inf or self._at_least(term, low + 1):
            low = lower_bound(term, self)
        if high == inf or self._at_least(neg(term), 1 - high):
            high = -lower_bound(neg(term), self)
        return low, high

    def _at_least(self, term: Term, goal: int) -> bool:
        low, high = self.interval(term)
        if low >= goal or high < goal:
            return bool(low >= goal)
        if any(probe.refutes(term, goal) for probe in self._probes):
            return False
        return bool(lower_bound(term, self, goal) >= goal)

    def simplify(self, term: Term) -> Term:
        if not isinstance(term, Node):
            return term
        cache = self._simplified
        if term not in cache:
            if len(cache) + len(self._intervals) > self._cache_limit:
                self._forget_answers()
            for node in walk(term, cache):
                if node in self._truths:
                    cache[node] = self._truths[node]
                elif node in self._definitions:
                    cache[node] = self.simplify(self._definitions[node])
                else:
                    cache[node] = self._resolve(rebuild(node, cache))
        return cache[term]

    def _resolve(self, node: Term) -> Term:
        """Simplifies the top of a term whose operands are simple already."""
        if not isinstance(node, Node) or node.kind == "float":
            return node
        if node.kind == "bool":
            return self._truths[node] if node in self._truths else self._compare(node)
        low, high = self.interval(node)
        if low == high:
            return low
        if node.op in ("min", "max"):
            a, b = node.args
            if self._at_least(sub(b, a), 0):
                return a if node.op == "min" else b
            if self._at_least(sub(a, b), 0):
                return b if node.op == "min" else a
        elif node.op in ("floordiv", "mod"):
            return self._resolve_division(node)
        elif node.op == "poly" and sum(atom.op in ("min", "max") for atom in node.args) > 1:
            return _cancel_extrema(node)
        return node

    def _resolve_division(self, node: Node) -> Term:
        a, b = node.args
        if self._at_least(a, 0) and self._at_least(sub(b, a), 1):
            return a if node.op == "mod" else 0
        if node.op == "mod" and self._at_least(add(a, b), 0) and self._at_least(neg(a), 1):
            return add(a, b)
        return node

    def _compare(self, node: Node) -> Term:
        gap = integer_gap(node)
        if gap is None:
            return node
        if self._at_least(neg(gap), 1):
            return False
        if node.op == "le":
            return self._at_least(gap, 0) or node
        if self._at_least(gap, 1):
            return False
        return (self._at_least(gap, 0) and self._at_least(neg(gap), 0)) or node

    def learn(self, condition: Term, may_define: Callable[[Symbol, Term], bool]) -> None:
        """Takes `condition` as true. `may_define` says which symbols an equality may remove."""
        learnt = self._learn_all([condition], may_define)
        # A fact can simplify its own operands, and the same question then comes in a new form.
        for _ in range(_MAX_RESTATEMENTS):
            learnt += self._learn_all([self._restated(fact) for fact in learnt], may_define)

    def _restated(self, fact: Node) -> Term:
        if fact.op == "not":
            return negate(self._restated(fact.args[0]))
        operands = {arg: self.simplify(arg) for arg in fact.args if isinstance(arg, Node)}
        return rebuild(fact, operands)

    def _learn_all(
        self, pending: list[Term], may_define: Callable[[Symbol, Term], bool]
    ) -> list[Node]:
        learnt = []
        while pending:
            stated = pending.pop()
            simple = self.simplify(stated)
            if not isinstance(simple, Node):
                continue
            for form in (stated, simple):
                self._truths[form] = True
                self._truths[negate(form)] = False
            self._mention(simple, simple)
            pending += self._consequences(simple, may_define)
            self._forget_answers()
            learnt.append(simple)
        return learnt

    def _consequences(self, node: Node, may_define: Callable[[Symbol, Term], bool]) -> list[Term]:
        if node.op == "and":
            return list(node.args)
        if node.op == "not":
            inner = node.args[0]
            if inner.op == "or":
                return [negate(arg) for arg in inner.args]
            if (gap := integer_gap(inner)) is not None:
                sides = [side for side in (gap, neg(gap)) if self._at_least(side, 0)]
                return [integers.nonnegative(sub(side, 1)) for side in sides]
        elif node.op == "identical":
            symbol, value = node.args
            if isinstance(symbol, Symbol) and type(value) is float and symbol.kind == "float":
                return self._define(symbol, value)
        elif (gap := integer_gap(node)) is not None:
            if node.op == "le":
                return self._learn_nonnegative(gap)
            return self._learn_zero(gap, may_define)
        return []

    def _learn_zero(self, gap: Node, may_define: Callable[[Symbol, Term], bool]) -> list[Term]:
        shared, _ = integers.common_factor(gap)
        nonzero = tuple(atom for atom in shared if self.interval(atom)[0] > 0)
        if nonzero:
            return [integers.zero(integers.without(gap, nonzero, 1))]
        # A symbol with no example goes first, so that the other's example serves both.
        for symbol in sorted(gap.symbols, key=lambda s: (s.example is not None, -s.serial)):
            factor = gap.terms.get((symbol,))
            if factor in (1, -1):
                value = sub(symbol, mul(gap, factor))
                circular = isinstance(value, Node) and symbol in value.symbols
                if not circular and may_define(symbol, value):
                    return self._define(symbol, value)
        return self._learn_nonnegative(gap) + self._learn_nonnegative(neg(gap))

    def _define(self, symbol: Symbol, value: Term) -> list[Term]:
        """Removes a symbol, and returns what was known of it, to be learnt of its value."""
        change: dict[Node, Term] = {symbol: value}
        users = dict.fromkeys(self._mentions.pop(symbol, ()))
        restated = [user for user in users if user.kind == "bool"]
        if kind_of(value) == "int":
            low, high = self.interval(symbol)
            gaps = self.nonnegatives(symbol)
            gaps += [sub(symbol, low)] if low != -inf else []
            gaps += [sub(high, symbol)] if high != inf else []
            restated += map(integers.nonnegative, gaps)
        self._definitions[symbol] = symbol
        for user in (symbol, *(user for user in users if user.kind != "bool")):
            self._definitions[user] = substitute(self._definitions[user], change)
            self._mention(user, value)
        return [substitute(fact, change) for fact in restated]

    def _learn_nonnegative(self, gap: Node) -> list[Term]:
        constant = gap.terms.get((), 0)
        varying = sub(gap, constant)
        # Conditions are in lowest terms, so a lone atom has the factor 1 or -1.
        for part, start, end in ((varying, -constant, inf), (neg(varying), -inf, constant)):
            low, high = self._ranges.get(part, EVERYTHING)
            self._ranges[part] = max(low, start), min(high, end)
        atoms = varying.args if varying.op == "poly" else (varying,)
        if len(varying.terms) > 1 or len(next(iter(varying.terms))) > 1:
            for atom in atoms:
                self._nonnegatives[atom] = (gap, *self._nonnegatives.get(atom, ())[:_MAX_RELATIONS])
        return [integers.nonnegative(term) for atom in atoms for term in _implied(gap, atom)]


def _implied(gap: Node, atom: Node) -> list[Term]:
    """What `gap >= 0` says of the operands of one of its atoms: terms that are not negative."""
    factor = gap.terms.get((atom,), 0)
    if not factor or sum(atom in monomial for monomial in gap.terms) > 1:
        return []
    rest = sub(gap, mul(atom, factor))
    if isinstance(rest, Node):
        return []
    if atom.op == ("min" if factor > 0 else "max"):
        return [add(mul(arg, factor), rest) for arg in atom.args]
    if atom.op == "floordiv" and abs(factor) == 1 and not isinstance(atom.args[1], Node):
        a, b = atom.args
        return [add(a, rest * b) if factor > 0 else sub(rest * b + b - 1, a)]
    return []


def _cancel_extrema(node: Node) -> Term:
    """Joins the parts of a split size: `min(n, 3) + max(n - 3, 0)` is `n`.

    Each min and max is its operands plus or minus `max(gap, 0)`, and equal gaps may cancel.
    """
    plain: dict[Node, Term] = {}
    for atom in node.args:
        if atom.op in ("min", "max"):
            a, b = atom.args
            if next(iter(sub(a, b).terms.values())) < 0:
                a, b = b, a
            excess = integers.extremum("max", sub(a, b), 0)
            plain[atom] = sub(a, excess) if atom.op == "min" else add(b, excess)
    joined = integers.replace_atoms(node, plain)
    if not isinstance(joined, Node):
        return joined
    atoms = joined.args if joined.op == "poly" else (joined,)
    return node if any(atom.op in ("min", "max") for atom in atoms) else joined
