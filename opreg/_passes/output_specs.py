"""The `OutputSpec` of a graph that a pass has changed.

The epilogue takes a result that is a view again from its root, by the steps in its alias. Where a
pass has given such a view another meaning, those steps are read anew from the nodes.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opreg._core.memory.views import Step
from opreg._core.schema_info import info_of
from opreg._ir.nodes import Node, Value, values_in
from opreg._ir.output_spec import OutputAlias, OutputSpec, Result

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def returned(graph: Graph) -> Iterator[tuple[int, Value]]:
    """The alias index and the Value of each array that the graph returns."""
    results = [result for result in graph._output_spec.results if result.kind != "constant"]
    for (kind, alias), output in zip(results, graph._block.outputs, strict=False):
        if kind == "array":
            yield alias, output


def viewed(node: Node | None) -> list[Value]:
    """The operands that a node's results may be views of."""
    if node is None or not (info := info_of(node.op)).has_views:
        return []
    return values_in([node._values[i] for role in info.returns for i in role.sources])


def roots_of(aliases: Sequence[OutputAlias]) -> list[int]:
    """For each alias, the index of the one that it is a view of in the end, or its own."""
    roots: list[int] = []
    for at, alias in enumerate(aliases):
        roots.append(roots[alias.at] if alias.kind == "view" else at)
    return roots


def changed_output_spec(
    graph: Graph,
    nodes: Sequence[Node],
    names: Mapping[Value, Value],
    replaced: Container[Value],
    written: Mapping[int, Value],
) -> tuple[OutputSpec, list[Any]]:
    """The output spec and the flat outputs. `written` has each new written source's last value."""
    old = graph._output_spec
    builder = _Builder(graph, names, list(written.values()))
    stale = _stale_views(graph, replaced) if replaced else set()
    aliases = {at: builder.carry(at) for at, _ in returned(graph) if at not in stale}
    if stale:
        builder.learn_roots(nodes, aliases)
        aliases |= {at: builder.derive(value) for at, value in returned(graph) if at in stale}
    results = tuple(Result(k, aliases[c] if k == "array" else c) for k, c in old.results)
    writes = old.writes + tuple((source, old.public + i) for i, source in enumerate(written))
    output_spec = OutputSpec(results, tuple(builder.aliases), writes, old.public + len(written))
    return output_spec, builder.flat_outputs


def _stale_views(graph: Graph, replaced: Container[Value]) -> set[int]:
    """The alias indices of the views that a replaced node had a part in."""
    changed: set[Value] = set()
    for node in graph.nodes:
        if bases := viewed(node):
            follows = not changed.isdisjoint(bases)
            changed.update(v for v in values_in(node.outputs) if follows or v in replaced)
    aliases, specs = graph._output_spec.aliases, graph._signature.sources
    # The nodes show inputs that overlap as views of one array, which the caller does not have.
    joined = {i for i, spec in enumerate(specs) if spec.placement is not None}
    roots = roots_of(aliases)
    return {
        at
        for at, value in returned(graph)
        if aliases[at].kind == "view" and value in changed
        if not (aliases[roots[at]].kind == "source" and aliases[roots[at]].at in joined)
    }


class _Builder:
    def __init__(self, graph: Graph, names: Mapping[Value, Value], written: list[Value]) -> None:
        self.graph, self.names, self.old = graph, names, graph._output_spec
        self.flat_outputs = [
            self._name(v) for v in (*graph._block.outputs[: self.old.public], *written)
        ]
        self.aliases: list[OutputAlias] = []
        self._carried: dict[int, int] = {}
        self._known: dict[Value, int] = {}  # The alias index of each value that has one.
        self._sources: dict[Value, int] = {}
        self._steps: dict[Value, Node] = {}
        self._loose: set[Value] = set()  # The results of custom views.

    def _name(self, output: Any) -> Any:
        return self.names.get(output, output) if type(output) is Value else output

    def _carry_output(self, at: Any) -> Any:
        if at is None or at < self.old.public:
            return at
        self.flat_outputs.append(self._name(self.graph._block.outputs[at]))
        return len(self.flat_outputs) - 1

    def _add(self, alias: OutputAlias) -> int:
        self.aliases.append(alias)
        return len(self.aliases) - 1

    def carry(self, at: int) -> int:
        """The new index of an old alias."""
        chain = [at]
        while chain[-1] not in self._carried and self.old.aliases[chain[-1]].kind == "view":
            chain.append(self.old.aliases[chain[-1]].at)
        for index in reversed(chain):
            if index not in self._carried:
                alias = self.old.aliases[index]
                if alias.kind == "view":
                    parent, custom = self._carried[alias.at], self._carry_output(alias.custom)
                    alias = alias._replace(at=parent, custom=custom)
                elif alias.kind != "source":
                    alias = alias._replace(at=self._carry_output(alias.at))
                self._carried[index] = self._add(alias)
        return self._carried[at]

    def learn_roots(self, nodes: Sequence[Node], aliases: Mapping[int, int]) -> None:
        for node in filter(viewed, nodes):
            if info_of(node.op).is_view_step:
                self._steps[node.outputs[0]] = node
            else:
                self._loose.update(values_in(node.outputs))
        last = dict(self.old.writes)
        for i, spec in enumerate(self.graph._signature.sources):
            self._sources[self.flat_outputs[last[i]] if i in last else spec.value] = i
        for i, alias in enumerate(self.aliases):
            if alias.kind in ("fresh", "loose"):
                self._known[self.flat_outputs[alias.at]] = i
        for at, value in returned(self.graph):
            if at in aliases and self.old.aliases[at].kind != "scalar":
                self._known.setdefault(self._name(value), aliases[at])

    def derive(self, value: Value) -> int:
        """The index of an alias for what the new nodes make of an old result."""
        value, chain = self._name(value), []
        while value not in self._known and value not in self._sources and value in self._steps:
            chain.append(self._steps[value])
            value = chain[-1]._values[0]
        if value not in self._known:
            if value not in self._sources:
                self.flat_outputs.append(value)
            self._known[value] = self._add(
                OutputAlias("source", self._sources[value])
                if value in self._sources
                else OutputAlias(
                    "loose" if value in self._loose else "fresh", len(self.flat_outputs) - 1
                )
            )
        at = self._known[value]
        for node in reversed(chain):
            steps = (Step(node.op, tuple(node._values[1:])),)
            at = self._known[node.outputs[0]] = self._add(
                OutputAlias("view", at, steps, node.no_grad)
            )
        return at
