"""Common-subexpression elimination (CSE): one node for each set of equal pure calls."""

from __future__ import annotations

import enum
import itertools
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import Device, Op
from opreg._core.schema_info import info_of
from opreg._ir.nodes import Node, Value, renamed, renamed_outputs, values_in
from opreg._ir.symbols import symbols_given
from opreg._ops.basics import EMPTY, EMPTY_LIKE
from opreg._ops.marks import WITH_GRADIENT
from opreg._passes.editor import check_graph
from opreg._passes.output_specs import viewed
from opreg._symbolic import Sym, structure_key

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

_UNIQUE = itertools.count()
_SMALL = 64  # Bytes. Constants up to this size are compared by content, others by identity.
_IMMUTABLE = (type(None), type(...), int, str, bytes, np.dtype, Device, Op, enum.Enum)


def merge_repeats(graph: Graph) -> Graph:
    """The graph with one node for each set of equal calls.

    Effectful calls stay apart, and so do those whose results are written later, as sharing one of
    these would cost a copy.
    """
    check_graph(graph, "merge_repeats")
    private = _private_values(graph)
    names: dict[Value, Value] = {}
    first: list[Node | None] = [None] * (4 * len(graph.nodes) + 1)
    nodes = []
    for old in graph.nodes:
        node = renamed(old, names)
        results = values_in(node.outputs)
        if not (node.op.effectful or node.op in (EMPTY, EMPTY_LIKE)) and private.isdisjoint(
            results
        ):
            twin = _first_like(node, first)
            if twin is not node:
                names.update(zip(results, values_in(twin.outputs), strict=True))
                continue
        nodes.append(node)
    return graph._with(nodes, renamed_outputs(graph._block, names))


def _first_like(node: Node, first: list[Node | None]) -> Node:
    """The table holds no keys, as one for each node would keep the garbage collector busy."""

    def call_of(node: Node) -> Hashable:
        return (
            node.op,
            node._grad_mode,
            node.errstate,
            *map(key_of, node._values),
            *symbols_given(node),
        )

    call = call_of(node)
    at = hash(call) % len(first)
    while (twin := first[at]) is not None:
        if twin.op is node.op and call_of(twin) == call:
            return twin
        at = (at + 1) % len(first)
    first[at] = node
    return node


def _private_values(graph: Graph) -> set[Value]:
    """The values whose memory is written later, or is returned as a "loose" `OutputAlias`."""
    private = {graph._block.outputs[a.at] for a in graph._output_spec.aliases if a.kind == "loose"}
    for node in reversed(graph.nodes):
        if node.op._original is not None:
            written_at = info_of(node.op._original).written_at
            private.update(values_in([node._values[i] for i in written_at]))
        if private and not private.isdisjoint(values_in(node.outputs)):
            private.update(node._values[0] if node.op is WITH_GRADIENT else viewed(node))
    return private


def key_of(item: Any, opaque: Callable[[Any], Hashable] = lambda item: next(_UNIQUE)) -> Hashable:
    """Equal for two arguments that no kernel can tell apart: 1 is not 1.0, nor 0.0 -0.0.

    An unknown object may change between two calls, so by default it does not even equal itself.
    """
    kind: Any = type(item)
    if kind is Value:
        known = item.constant is not None and item.constant.nbytes <= _SMALL
        return (key_of(item.constant), item.device) if known else item
    if isinstance(item, (list, tuple)):
        return kind, *[key_of(each, opaque) for each in item]
    if isinstance(item, _IMMUTABLE):
        return kind, item
    if isinstance(item, Sym):
        return structure_key(item)
    if kind is float or kind is complex:
        return kind, struct.pack("dd", item.real, item.imag)
    if kind is slice:
        return kind, key_of((item.start, item.stop, item.step))
    if kind is dict:
        return kind, key_of(list(item.items()), opaque)
    if isinstance(item, (np.ndarray, np.generic)) and not item.dtype.hasobject:
        return kind, item.dtype, item.shape, item.tobytes()
    return opaque(item)
