"""Gradient marks in a graph: making one for a node, and doing without them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from opreg._autograd.tape import carries_grad
from opreg._core.results import wrap_typed
from opreg._core.roles import map_leaves, roles_of
from opreg._graph.ir import Node, Value, operands, renamed
from opreg._prims.marks import WITH_GRADIENT


def gradient_of(node: Node, results: list[Value]) -> Node:
    """A mark that gives `results`, one for each Value that `node` gives, that node's gradient."""
    op = node.op.original
    roles = roles_of(op)
    values, positions = list(node._values), itertools.count()
    views = values.pop() if op is not node.op else None
    for i in roles.tensor_at:
        values[i] = wrap_typed(values[i], roles.types[i], lambda _: next(positions))
    positions = itertools.count()
    outputs = map_leaves(lambda _: next(positions), list(node.outputs), Value)
    return _mark(results, operands(node), (op.name, None if views else values, outputs), node)


def keep_places(olds: list[Value], news: list[Value], nodes: list[Node], at: Node) -> list[Value]:
    """`news`, marked at the end of `nodes` with the places that `olds` have on the tape.

    That is what a write under `no_grad` does: it leaves its target's gradient as it is.
    """
    floats = [i for i, old in enumerate(olds) if carries_grad(old.dtype)]
    if not floats:
        return news
    nodes.append(_mark([news[i] for i in floats], [olds[i] for i in floats], None, at))
    marked = dict(zip(floats, nodes[-1].outputs[0], strict=True))
    return [marked.get(i, new) for i, new in enumerate(news)]


def _mark(outputs: list[Value], inputs: list[Value], call: Any, node: Node) -> Node:
    results = [Value(value.shape, value.dtype, value.device) for value in outputs]
    return Node(WITH_GRADIENT, [outputs, inputs, call], [results], node.source, False)


def without_marks(nodes: Sequence[Node], finals: Sequence[Any]) -> tuple[list[Node], list[Any]]:
    """The same values with no gradient marks, for a run that nothing will differentiate."""
    names: dict[Value, Value] = {}
    kept = []
    for node in nodes:
        if node.op is WITH_GRADIENT:
            for result, value in zip(node.outputs[0], node._values[0], strict=True):
                names[result] = names.get(value, value)
        else:
            kept.append(renamed(node, names))
    return kept, [names.get(final, final) if type(final) is Value else final for final in finals]
