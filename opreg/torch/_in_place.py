"""A graph's writes as in-place calls of PyTorch, for a run that needs no gradient."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from opreg._compile.graph import Graph
from opreg._core.memory.views import Step
from opreg._core.schema_info import info_of
from opreg._core.stack import isolated
from opreg._ir.nodes import Node, Value
from opreg._lowering.rules import Rule, Rules
from opreg._ops.basics import COPY
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.views import COMPLEX_PART, SLICE
from opreg._ops.writes import ASSIGN, UPDATE_SLICE
from opreg._passes.gradient_marks import without_marks
from opreg._passes.reinplace import Plan, reinplace
from opreg.numpy._index_ops import INDEX_PUT
from opreg.torch._aten.indexing import checked
from opreg.torch._forms import holds_overlaps
from opreg.torch._host import TorchHost
from opreg.torch._views import STEPS, assign, can_write_through

_FLOATS = ("float16", "float32", "float64")


def has_plan(nodes: Sequence[Node]) -> bool:
    """Whether a run that needs no gradient can do with less than these nodes say."""
    writes = [node for node in nodes if node.op._original is not None]
    if not all(map(holds_overlaps, writes)):
        return False
    return bool(writes) or any(node.op in (UPDATE_SLICE, WITH_GRADIENT) for node in nodes)


def keeps_gradients(nodes: Sequence[Node]) -> bool:
    """Whether PyTorch's tape of the plan gives the graph's gradients, where it gives any."""
    return not any(node.no_grad or node.op is WITH_GRADIENT for node in nodes)


def writing(host: TorchHost) -> TorchHost:
    """The host with rules for the writes that it can make in place, and for their views."""
    other = copy.copy(host)
    other.rules = _WritingRules(host.rules)
    other.without_gradient = lambda node, rule: rule  # type: ignore[method-assign]
    return other


def plan_of(graph: Graph) -> Plan:
    """For a graph that is lowered to a `writing` host. Its results may share any memory."""
    block, spec = without_marks(graph._block), graph._output_spec
    block = block._replace(nodes=[*map(_as_assignment, block.nodes)])
    aliases = [
        a._replace(kind="loose") if a.kind in ("fresh", "scalar") else a for a in spec.aliases
    ]
    with isolated():
        return reinplace(
            block, graph._signature.sources, spec._replace(aliases=tuple(aliases)), _is_writable
        )


def _is_writable(view: Node) -> bool:
    # The bridge copies the result of a custom view if PyTorch cannot hold it.
    is_step = view.op._builtin and info_of(view.op).is_view_step
    return is_step and can_write_through(Step(view.op, tuple(view._values[1:])))


def _as_assignment(node: Node) -> Node:
    if node.op is not UPDATE_SLICE:
        return node
    x, update, starts, steps = node._values
    step = Step(SLICE, (starts, list(update.shape), steps))
    if not can_write_through(step):
        return node
    return node._with(ASSIGN.functional, [x, update, (step,), None], node.outputs)


class _WritingRules(Rules):
    def __init__(self, pure: Rules) -> None:
        self._pure = pure

    def find(self, node: Node) -> Rule | None:
        op = node.op
        if op.original is ASSIGN:
            return assign if _can_assign(*node._values[:3]) else None
        if op.original is INDEX_PUT:
            return _index_put if _can_index(node._values[0]) else None
        if op in STEPS and _is_writable(node):
            return STEPS[op]
        if op is COPY and node._values[1] in ("strides", "K"):
            return lambda x, order: x.clone()
        return None if op._original is not None else self._pure.find(node)


def _can_assign(x: Value, value: Value, path: Any) -> bool:
    is_plain = all(can_write_through(step) and step.op is not COMPLEX_PART for step in path)
    return is_plain and value.dtype == x.dtype


def _can_index(x: Value) -> bool:
    """PyTorch indexes neither the wider unsigned integers nor the floats of one byte."""
    return x.dtype.kind in "bic" or x.dtype.name in ("uint8", "bfloat16", *_FLOATS)


def _index_put(x: torch.Tensor, indices: Any, axis: int, value: torch.Tensor) -> None:
    indices = torch.broadcast_tensors(*[index.long() for index in indices])
    picks, before, after = indices[0].shape, x.shape[:axis], x.shape[axis + len(indices) :]
    key: list[Any] = []
    places: Any = 0
    for index, size in zip(indices, x.shape[axis:], strict=False):
        index = checked(index.flatten(), size, may_wrap=True)
        key.append(torch.where(index < 0, index + size, index))
        places = places * size + key[-1]
    # PyTorch leaves open which of equal indices wins, so each gets the value of the last.
    ordered, order = torch.sort(places, stable=True)
    last = order[torch.searchsorted(ordered, places, right=True) - 1]
    updates = value.expand(*before, *picks, *after).reshape(*before, last.shape[0], *after)
    winners = updates.index_select(axis, last)
    if torch.compiler.is_exporting():  # A backward would count the last once for each.
        is_last = last == torch.arange(last.shape[0], device=last.device)
        winners = torch.where(is_last.view(-1, *[1] * len(after)), winners, winners.detach())
    x[(*[slice(None)] * axis, *key)] = winners
