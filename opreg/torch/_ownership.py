"""Which of a program's fresh results need a copy before the caller may write to them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Final

import torch

from opreg._core.schema_info import info_of
from opreg._ir.nodes import Block, Node, Value, operands, values_in
from opreg._ir.output_spec import OutputSpec
from opreg._ops.basics import COPY
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.strided import RESTRIDE
from opreg._ops.views import BROADCAST
from opreg._passes.output_specs import viewed
from opreg.torch import _private
from opreg.torch._storages import shares_storage

_SAVE_NOTHING: Final = frozenset(
    [f"prim::{name}" for name in ("add", "subtract", "convert", "reduce_sum", "concatenate")]
    + ["prim::update_slice", "opreg::add", "opreg::subtract", "opreg::copy", "opreg::sum"]
)


def copied_results(block: Block, output_spec: OutputSpec) -> tuple[list[int], list[int], list[int]]:
    """Places among the flat outputs: of those that always need a copy, of those that need one on
    the tape, since another node may save them, and of the rest, which `is_saved` decides."""
    roots, repeated = _roots(block.nodes)
    taken, read = set(block.inputs), saved_arrays(block)
    always: list[int] = []
    on_tape: list[int] = []
    rest: list[int] = []
    for at in dict.fromkeys(a.at for a in output_spec.aliases if a.kind in ("fresh", "scalar")):
        value = block.outputs[at]
        own = roots.get(value, [value])
        if value in repeated or any(root in taken or root.constant is not None for root in own):
            always.append(at)
        else:
            taken.update(own)
            (rest if read.isdisjoint(own) else on_tape).append(at)
    return always, on_tape, rest


def saved_arrays(block: Block) -> set[Value]:
    """The arrays that a backward may read, but for a lone result that its own op saves."""
    roots, saved = _roots(block.nodes)[0], set[Value]()
    for node in block.nodes:
        if _may_save(node):
            saved.update(root for value in operands(node) for root in roots.get(value, [value]))
        if len(results := values_in(node.outputs)) > 1 and node.op._builtin:
            saved.update(results)
    return saved


def recomputed_from(block: Block, output_spec: OutputSpec) -> set[Value]:
    """The arrays that a compiled backward may read. A compiler may compute a saved array again,
    and it drops the copy that makes a result fresh, which the caller may then save."""
    read = saved_arrays(block)
    returned = {block.outputs[a.at] for a in output_spec.aliases if a.kind in ("fresh", "scalar")}
    for node in reversed(block.nodes):
        results = values_in(node.outputs)
        if not read.isdisjoint(results):
            read.update(operands(node))
        elif not returned.isdisjoint(results):
            returned.update(operands(node) if node.op is COPY else viewed(node))
    return read | returned


def _roots(nodes: Sequence[Node]) -> tuple[dict[Value, list[Value]], set[Value]]:
    """What each view may be a view of in the end, and the views that may repeat elements."""
    roots: dict[Value, list[Value]] = {}
    repeated: set[Value] = set()
    for node in nodes:
        for at, value in enumerate(values_in(node.outputs)):
            bases = [node._values[0][at]] if node.op is WITH_GRADIENT else viewed(node)
            if bases:
                roots[value] = [*{root: None for base in bases for root in roots.get(base, [base])}]
                is_custom = not node.op._builtin
                if is_custom or node.op in (BROADCAST, RESTRIDE) or not repeated.isdisjoint(bases):
                    repeated.add(value)
    return roots, repeated


def _may_save(node: Node) -> bool:
    if node.no_grad or node.op.name in _SAVE_NOTHING:
        return False
    if node.op._builtin and info_of(node.op).is_view_step:
        return False
    return any(value.dtype.kind not in "biu" for value in values_in(node.outputs))


def is_saved(result: torch.Tensor) -> bool:
    """Whether the call that gave it, or gave its base, keeps it for the backward."""
    base = _private.view_base(result)
    node: Any = (result if base is None else base).grad_fn
    if node is None:
        return False
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        kind: Any = type(node)
        return _saves_result(kind)
    kept = [raw.data for raw in _private.raw_saved_tensors(node) if raw.data is not None]
    # A hook may have packed one as anything.
    return any(not isinstance(t, torch.Tensor) or shares_storage(t, result) for t in kept)


@functools.cache
def _saves_result(kind: type) -> bool:
    return any(name.startswith(_private.SAVED_RESULT) for name in dir(kind))
