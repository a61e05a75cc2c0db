"""Gradient marks in a graph: making one for a node, and doing without them."""

from __future__ import annotations

import itertools
from typing import Any

from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, map_leaves
from opreg._ir.nodes import Block, Node, Value, operands, renamed, renamed_outputs
from opreg._ops.marks import WITH_GRADIENT
from opreg._transforms.autograd.edges import carries_grad


def gradient_of(node: Node, results: list[Value]) -> Node:
    """A mark that gives `results`, one for each Value that `node` gives, that node's gradient."""
    op = node.op.original
    info = info_of(op)
    values, positions = list(node._values), itertools.count()
    views = values.pop() if op is not node.op else None
    for i in info.tensor_at:
        values[i] = wrap_typed(values[i], info.types[i], lambda _: next(positions))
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
    return Node(WITH_GRADIENT, [outputs, inputs, call], [results], node.source)


def without_marks(block: Block) -> Block:
    """The same values with no gradient marks, for a run that nothing will differentiate."""
    names: dict[Value, Value] = {}
    kept = []
    for node in block.nodes:
        if node.op is WITH_GRADIENT:
            for result, value in zip(node.outputs[0], node._values[0], strict=True):
                names[result] = names.get(value, value)
        else:
            kept.append(renamed(node, names))
    return Block(block.inputs, kept, renamed_outputs(block, names))
