"""Pattern matching: finds the replaceable subgraphs that compute what a pattern does."""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._core.schema_info import map_leaves
from opreg._core.stack import GradMode
from opreg._ir.errstate import nested
from opreg._ir.nodes import Errstate, Node, Value, operands, sizes_in, values_in
from opreg._ir.symbols import Substitution, symbols_given, symbols_in, symbols_read
from opreg._ops.basics import REQUIRE
from opreg._passes.cse import key_of
from opreg._passes.patterns import Pattern, Trace
from opreg._symbolic import Sym, Symbol, as_symbol, simplify

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

Pairs = dict[Any, Any]  # The graph's node or Value for each of the pattern's.


class Match(NamedTuple):
    nodes: list[Node]
    inputs: list[Value]
    returned: Any
    written: dict[int, Value]
    grad_mode: GradMode
    errstate: Errstate  # That around the whole match.


class Matcher:
    """Claims matches one by one. No node is part of two."""

    def __init__(self, graph: Graph, pattern: Pattern, outlines: list[Trace]) -> None:
        self.graph, self.pattern = graph, pattern
        self.outlines = [outline for outline in outlines if outline.nodes]
        self.claimed: set[Node] = set()
        # A claimed node has the place of its replacement.
        self._place = {node: at for at, node in enumerate(graph.nodes)}
        self._effects = [at for at, node in enumerate(graph.nodes) if _is_effect(node)]
        self._outputs = set(values_in(graph.outputs))
        self._readers: dict[Symbol, list[Node | None]] = {}  # The first is the one that binds it.
        for node in graph.nodes:
            for symbol in dict.fromkeys(symbols_given(node) + symbols_read(node)):
                self._readers.setdefault(symbol, []).append(node)
        for symbol in symbols_in(sizes_in(graph._block.outputs)):
            self._readers.setdefault(symbol, []).append(None)
        self._producers: dict[int, dict[Value, Node]] = {}

    def claim(self, last: Node) -> tuple[Node, Match] | None:
        """The match that ends with this node, and the node in whose place its replacement goes."""
        for outline in self.outlines:
            if (rough := self._pair(outline, last)) is None:
                continue
            trace = self.pattern.trace([rough[value] for value in outline.inputs])
            pairs = None if trace is None else self._pair(trace, last)
            match = None if trace is None or pairs is None else _exact(trace, pairs)
            if match is not None and (at := self._where(match)) is not None:
                self.claimed.update(match.nodes)
                self._place.update(dict.fromkeys(match.nodes, at))
                return self.graph.nodes[at], match
        return None

    def _pair(self, trace: Trace, last: Node) -> Pairs | None:
        """Pairs nodes by their ops and their connections alone."""
        if not trace.nodes or trace.nodes[-1].op is not last.op:
            return None
        pairs = self._extend(trace, {}, trace.nodes[-1], last)
        # A node that the last one does not need is found among the users of a value that it reads.
        for node in trace.nodes:
            if pairs is not None and node not in pairs:
                read = next((pairs[value] for value in operands(node) if value in pairs), None)
                users = () if read is None else self.graph.users(read)
                tries = (
                    self._extend(trace, dict(pairs), node, u) for u in users if u.op is node.op
                )
                pairs = next((found for found in tries if found is not None), None)
        return pairs if pairs is not None and all(v in pairs for v in trace.inputs) else None

    def _extend(self, trace: Trace, pairs: Pairs, first: Node, other: Node) -> Pairs | None:
        if id(trace) not in self._producers:
            self._producers[id(trace)] = {v: n for n in trace.nodes for v in values_in(n.outputs)}
        producers = self._producers[id(trace)]
        stack: list[tuple[Node, Node | None]] = [(first, other)]
        while stack:
            node, found = stack.pop()
            if found is None or found.op is not node.op or found in self.claimed:
                return None
            if node in pairs:
                continue
            pairs[node] = found
            for get in (lambda n: values_in(n.outputs), operands):
                if len(mine := get(node)) != len(theirs := get(found)):
                    return None
                for value, twin in zip(mine, theirs, strict=True):
                    if value in producers or value in trace.inputs:
                        if pairs.setdefault(value, twin) is not twin:
                            return None
                        if value in producers:
                            stack.append((producers[value], self.graph.producer(twin)))
        return pairs

    def _where(self, match: Match) -> int | None:
        """The place for the replacement, or None if the rest of the graph needs these nodes."""
        graph, inside = self.graph, set(match.nodes)
        producers = [node for node in map(graph.producer, match.inputs) if node is not None]
        users = self._users_outside(match, inside)
        if users is None or not inside.isdisjoint(producers):
            return None
        after = max(map(self._place.__getitem__, producers), default=-1)
        before = min(map(self._place.__getitem__, users), default=len(graph.nodes))
        effects = [self._place[node] for node in match.nodes if _is_effect(node)]
        if effects:  # They stay in their order, and pass no other effect.
            first = bisect.bisect_left(self._effects, effects[0])
            if self._effects[first : first + len(effects)] != effects:
                return None
            after = max(after, effects[0] - 1)
            before = min([before, *self._effects[first + len(effects) : first + len(effects) + 1]])
        places = (self._place[node] for node in inside)
        return max((at for at in places if after < at < before), default=None)

    def _users_outside(self, match: Match, inside: set[Node]) -> list[Node] | None:
        """The nodes that need the match's results. None if any needs something else of it."""
        results = [match.returned, match.written]
        given = {*values_in(results), *symbols_in(sizes_in(results))}
        users: list[Node] = []
        for node in inside:
            made: dict[Any, Any] = {
                value: [*self.graph.users(value), *[None] * (value in self._outputs)]
                for value in values_in(node.outputs)
            }
            made |= {
                s: self._readers[s] for s in symbols_given(node) if self._readers[s][0] is node
            }
            for item, readers in made.items():
                outside = [reader for reader in readers if reader not in inside]
                if outside and item not in given:
                    return None
                users += filter(None, outside)
        return users


def _is_effect(node: Node) -> bool:
    return node.op.effectful and node.op is not REQUIRE


def _key(arguments: Any) -> Hashable:
    inlined = map_leaves(lambda v: v if v.constant is None else v.constant, arguments, Value)
    return key_of(map_leaves(simplify, inlined, Sym), id)


def _exact(trace: Trace, pairs: Pairs) -> Match | None:
    """The match, if each pair of nodes also has the same constants, numbers and settings."""
    found = [pairs[node] for node in trace.nodes]
    sizes = Substitution()
    for node, twin in zip(trace.nodes, found, strict=True):
        for mine, theirs in zip(sizes_in(node.outputs), sizes_in(twin.outputs), strict=False):
            if (symbol := as_symbol(mine)) is not None and symbol.from_data:
                sizes.setdefault(symbol, theirs)

    def in_graph(nest: Any) -> Any:
        return sizes.apply(map_leaves(lambda value: pairs.get(value, value), nest, Value))

    no_grad = all(node.no_grad for node in found) and not all(n.no_grad for n in trace.nodes)
    errstate = next((pairs[node].errstate for node in trace.nodes if not node.errstate), ())
    for node, twin in zip(trace.nodes, found, strict=True):
        arguments = [in_graph(list(node._values)), list(twin._values)]
        mine, theirs = map(_key, arguments)
        if mine != theirs or twin.no_grad != (node.no_grad or no_grad):
            return None
        if twin.errstate != nested(errstate, node.errstate):
            return None
    if any(value not in pairs or value in trace.inputs for value in trace.outputs):
        return None
    nodes = list(dict.fromkeys(found))
    inputs, returned, written = in_graph([trace.inputs, trace.returned, trace.written])
    return Match(
        nodes, inputs, returned, written, found[0]._grad_mode if no_grad else True, errstate
    )
