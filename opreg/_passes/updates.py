"""Lets a decomposed graph write a part of an input without copying the whole."""

from __future__ import annotations

from collections.abc import Sequence

from opreg._core.memory.views import Step
from opreg._ir.layouts import old_value
from opreg._ir.nodes import Block, values_in
from opreg._ir.signature import SourceSpec
from opreg._ops.views import SLICE
from opreg._ops.writes import ASSIGN, UPDATE_SLICE


def as_assignments(block: Block, sources: Sequence[SourceSpec]) -> Block:
    """The block with each `update_slice` of a written source in the form that `reinplace` knows."""
    states = {spec.value for spec in sources if spec.written}
    changed = []
    for node in block.nodes:
        if node.op is UPDATE_SLICE and node._values[0] in states:
            x, update, starts, steps = node._values
            path = (Step(SLICE, (starts, list(update.shape), steps)),)
            node = node._with(ASSIGN.functional, [x, update, path, None], node.outputs)
        if node.op._original is not None:
            states.update(
                [new for new in values_in(node.outputs) if old_value(node, new) in states]
            )
        changed.append(node)
    return block._replace(nodes=changed)
