"""A search for a lower bound of an integer term, where intervals alone are too coarse.

It subtracts multiples of terms known not to be negative, and splits a min, max or where into its
cases. Every bound that it gives is true; its effort is limited, so that may not be the best one.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any, Protocol

from . import integers
from .integers import add, mul, sub
from .intervals import Interval
from .nodes import Monomial, Node, Term, polynomial
from .operators import integer_gap

_DEPTH = 5
_STEPS = 120


class Knowledge(Protocol):
    def interval(self, term: Term) -> Interval: ...

    def nonnegatives(self, atom: Node) -> list[Term]: ...


def lower_bound(term: Term, knowledge: Knowledge, goal: Any = inf) -> Any:
    """An int or -inf. The search stops once it reaches `goal`."""
    return _Search(knowledge).lower(term, goal, (), (), _DEPTH)


def _cases(atom: Node) -> list[tuple[Term, Term]]:
    """The values that an atom can take, each with a term that is then not negative."""
    if atom.op in ("min", "max"):
        a, b = atom.args
        gap = sub(b, a) if atom.op == "min" else sub(a, b)
        return [(a, gap), (b, sub(-1, gap))]
    if atom.op == "where":
        condition, a, b = atom.args
        gap = integer_gap(condition) if condition.op == "le" else None
        return [(a, 0), (b, 0)] if gap is None else [(a, gap), (b, sub(-1, gap))]
    return []


class _Search:
    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self.steps = _STEPS

    def lower(
        self, term: Term, goal: Any, assumed: tuple[Node, ...], used: tuple[Node, ...], depth: int
    ) -> Any:
        if not isinstance(term, Node):
            return term
        best, high = self.knowledge.interval(term)
        if not assumed and goal != inf and high < goal:
            return best
        goal = min(goal, high) if not assumed else goal
        if best >= goal or depth == 0 or self.steps <= 0:
            return best
        self.steps -= 1
        best = max(best, self._by_cases(term, goal, assumed, used, depth))
        for fact, scale, multiple in self._eliminations(term, assumed, used):
            if best >= goal or self.steps <= 0:
                break
            rest = integers.combine(term, scale, multiple, -1)
            rest_goal = goal if goal == inf else (goal - 1) * scale + 1
            found = self.lower(rest, rest_goal, assumed, (*used, fact), depth - 1)
            if found != -inf:
                best = max(best, -(-found // scale))
        return best

    def _by_cases(
        self, term: Node, goal: Any, assumed: tuple[Node, ...], used: tuple[Node, ...], depth: int
    ) -> Any:
        atoms = term.args if term.op == "poly" else (term,)
        choices = [atom for atom in atoms if atom.op in ("min", "max", "where")]
        if not choices:
            return -inf
        atom = max(choices, key=lambda atom: atom.serial)
        worst = inf
        for value, fact in _cases(atom):
            facts = (*assumed, fact) if isinstance(fact, Node) else assumed
            case = integers.replace_atoms(term, {atom: value})
            worst = min(worst, self.lower(case, min(goal, worst), facts, used, depth))
            if worst == -inf or (goal != inf and worst < goal):
                return -inf
        return worst

    def _eliminations(
        self, term: Node, assumed: tuple[Node, ...], used: tuple[Node, ...]
    ) -> Iterator[tuple[Node, int, Term]]:
        """Facts, each with a multiple of it that cancels a monomial of `scale * term`."""
        seen = set()
        for monomial, factor in term.terms.items():
            for atom in dict.fromkeys(monomial):
                for fact in (*assumed, *self._facts(atom, len(monomial) > 1)):
                    if not isinstance(fact, Node) or fact in used:
                        continue
                    for part, scale in fact.terms.items():
                        if atom not in part or (scale > 0) != (factor > 0):
                            continue
                        rest = integers.cofactor(monomial, part)
                        if rest is None or not self._nonnegative(rest):
                            continue
                        multiple = mul(fact, polynomial({rest: abs(factor)}))
                        if (multiple, abs(scale)) not in seen:
                            seen.add((multiple, abs(scale)))
                            yield fact, abs(scale), multiple

    def _nonnegative(self, monomial: Monomial) -> bool:
        return all(self.knowledge.interval(atom)[0] >= 0 for atom in monomial)

    def _facts(self, atom: Node, in_product: bool) -> list[Term]:
        """Terms about `atom` that are not negative."""
        interval = self.knowledge.interval
        facts = list(self.knowledge.nonnegatives(atom))
        if in_product:
            low, high = interval(atom)
            facts += [sub(atom, low)] if low != -inf else []
            facts += [sub(high, atom)] if high != inf else []
        if atom.op == "min":
            facts += [sub(arg, atom) for arg in atom.args]
        elif atom.op == "max":
            facts += [sub(atom, arg) for arg in atom.args]
        elif atom.op in ("floordiv", "mod") and interval(atom.args[1])[0] >= 0:
            a, b = atom.args
            quotient, remainder = integers.floordiv(a, b), integers.mod(a, b)
            rest = sub(a, mul(quotient, b))
            if atom.op == "floordiv":
                low, high = interval(remainder)
                facts += [sub(rest, max(low, 0)), sub(sub(b, 1) if high == inf else high, rest)]
            else:
                facts += [sub(b, add(atom, 1)), sub(rest, atom), sub(atom, rest)]
            if isinstance(b, Node) and interval(a)[0] >= 0:
                facts.append(sub(a, atom))
        return facts
