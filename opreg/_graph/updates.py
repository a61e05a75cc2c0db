"""Lets a decomposed graph write a part of an input without copying the whole."""

from __future__ import annotations

from collections.abc import Sequence

from opreg._core.views import Step
from opreg._graph.ir import Node, values_in
from opreg._graph.layouts import old_value
from opreg._graph.signature import SourceSpec
from opreg._prims.views import SLICE
from opreg._prims.writes import ASSIGN, UPDATE_SLICE


def as_assignments(nodes: Sequence[Node], sources: Sequence[SourceSpec]) -> list[Node]:
    """The nodes with each `update_slice` of a written source in the form that the planner knows."""
    states = {spec.value for spec in sources if spec.written}
    changed = []
    for node in nodes:
        if node.op is UPDATE_SLICE and node._values[0] in states:
            x, update, starts, steps = node._values
            path = (Step(SLICE, (starts, list(update.shape), steps)),)
            node = node._with(ASSIGN.functional, [x, update, path, None], node.outputs)
        if node.op._original is not None:
            states.update(
                [new for new in values_in(node.outputs) if old_value(node, new) in states]
            )
        changed.append(node)
    return changed
