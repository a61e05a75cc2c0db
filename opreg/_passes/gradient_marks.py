"""Gradient marks in a graph: making one for a node, and doing without them."""

from __future__ import annotations

from typing import Any

from opreg._ir.nodes import Block, Node, Value, operands, renamed, renamed_outputs
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._transforms.autograd.edges import carries_grad


def gradient_of(node: Node, results: list[Value]) -> Node:
    """A mark that gives `results`, one for each Value that `node` gives, that node's gradient."""
    call = MarkedCall.of(node.op, node._values, node.outputs, Value)
    return _mark(results, operands(node), call.plain(), node)


def keep_history(olds: list[Value], news: list[Value], nodes: list[Node], at: Node) -> list[Value]:
    """`news`, given the autograd history of `olds` by a mark that is appended to `nodes`.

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
    return Node(
        WITH_GRADIENT,
        [outputs, inputs, call],
        [results],
        node.source,
        True if call is None else node._grad_mode,
    )


def without_marks(block: Block) -> Block:
    """The same values with no gradient marks, for a run that nothing will differentiate."""
    names: dict[Value, Value] = {}
    unmarked = []
    for node in block.nodes:
        if node.op is WITH_GRADIENT:
            for result, value in zip(node.outputs[0], node._values[0], strict=True):
                names[result] = names.get(value, value)
        else:
            unmarked.append(renamed(node, names))
    return Block(block.inputs, unmarked, renamed_outputs(block, names))
