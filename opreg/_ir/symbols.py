"""The symbols of a finished graph, in a `ShapeEnv` again so that a pass can reason about them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from opreg._context import context, using
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._ir.nodes import Node, sizes_in, values_in
from opreg._ir.signature import check_registry
from opreg._symbolic import ShapeEnv, Sym, Symbol, evaluate, sym_of, symbols_of
from opreg._symbolic.facts import Facts
from opreg._symbolic.values import wrap

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


class GraphEnv(ShapeEnv):
    """Starts with a graph's symbols and guards. Its `guards` are those that the pass adds."""

    def __init__(self, graph: Graph) -> None:
        signature = graph._signature
        super().__init__(context.get().shape_env if signature.outer_symbols else None)
        for symbol in (*signature.symbols, *signature.outer_symbols):
            self._add_input(symbol)
        self.given = {s for node in graph.nodes for s in symbols_given(node)}
        self._names.update(symbol.name for symbol in self.given)
        self.learnt: list[Any] = []
        for guard in signature.guards:
            self.assume(guard.condition)

    def has_input(self, symbol: Symbol) -> bool:
        return symbol in self.given or super().has_input(symbol)

    def _made_by_data(self, symbol: Symbol) -> bool:
        return symbol.from_data and symbol not in self._inputs

    def assume(self, condition: Any) -> None:
        self.learnt.append(condition)
        super().assume(condition)

    def record_guard(self, condition: Any) -> None:
        self.learnt.append(wrap(condition))
        super().record_guard(condition)

    def _record(self, condition: Any) -> None:
        self.learnt.append(wrap(condition))
        super()._record(condition)

    def forget(self, learnt: int, guards: int) -> None:
        """Goes back to the time when it had this many facts and guards."""
        if len(self.learnt) > learnt:
            earlier, self.learnt = self.learnt[:learnt], []
            del self.guards[guards:]
            self.facts = Facts(self.parent.facts if self.parent else None)
            for condition in earlier:
                self.assume(condition)


@contextlib.contextmanager
def reopened(graph: Graph) -> Iterator[GraphEnv]:
    """Makes the sizes of a graph current, and hides the caller's modes and captures."""
    check_registry(graph._signature, {node.op for node in graph.nodes})
    env = GraphEnv(graph)
    try:
        with using(stack=None, shape_env=env, device=None):
            yield env
    finally:
        env.closed = True
        env.on_assertion = None


def symbols_in(terms: Iterable[Any]) -> list[Symbol]:
    return [symbol for term in terms for symbol in symbols_of(term)]


def symbols_given(node: Node) -> list[Symbol]:
    """The symbols of data in a node's results. The first node that shows one binds it."""
    return [symbol for symbol in symbols_in(sizes_in(node.outputs)) if symbol.from_data]


def symbols_read(node: Node) -> list[Symbol]:
    return symbols_in(leaves(node._values, Sym)) if info_of(node.op).has_others else []


class Substitution(dict[Symbol, Any]):
    """New values for some symbols. All others stand for themselves."""

    def __missing__(self, symbol: Symbol) -> Any:
        return sym_of(symbol)

    def apply(self, nest: Any) -> Any:
        return map_leaves(self._term, nest, Sym)

    def _term(self, term: Sym) -> Any:
        return term if self.keys().isdisjoint(symbols_of(term)) else evaluate(term, self)

    def update_node(self, node: Node) -> None:
        """Changes a node that no graph holds yet."""
        node._values = self.apply(list(node._values))
        node.outputs = self.apply(node.outputs)
        for value in values_in(node.outputs):
            value.shape = self.apply(value.shape)
