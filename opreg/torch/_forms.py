"""The functional form of a custom op, on torch tensors. See `_ops/functional_forms.py`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch

from opreg._core import Op, abstract_tensor
from opreg._core.memory.overlap import paths_overlap, view_overlaps_itself
from opreg._core.memory.views import Step
from opreg._core.schema_info import info_of, map_leaves
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.functional_forms import apply_form, map_call
from opreg._ops.views import COMPLEX_PART, VIEW_DTYPE
from opreg.torch._arrays import numpy_dtype
from opreg.torch._grafts import graft, may_differentiate
from opreg.torch._storages import torch_tensors
from opreg.torch._views import can_write_through, follow


def form_rule(node: Node, call: Rule) -> Rule:
    """`call` calls the op that writes."""
    return partial(_on_views if holds_overlaps(node) else _on_bases, node.op, call)


def holds_overlaps(node: Node) -> bool:
    """Whether the arguments that overlap are sure to be torch views of their bases."""
    steps = _steps(node._values[-1] or ())
    return all(can_write_through(step) and not step.op._may_copy for step in steps)


def _steps(views: Any) -> list[Step]:
    return [step for *_, path in views for step in path]


def _on_views(form: Op, call: Rule, /, *values: Any) -> Any:
    outputs = apply_form(form.original, values[:-1], values[-1], torch.clone, follow, call)
    return info_of(form).pack(outputs)


def _on_bases(form: Op, call: Rule, /, *values: Any) -> Any:
    """The form's own kernel takes the views in NumPy. But that has no gradient, which arguments
    that turn out to be apart do have."""
    tensors = torch_tensors(values, info_of(form).tensor_at)
    views = map_leaves(int, values[-1], torch.SymInt)  # A torch op holds them as constants.
    if may_differentiate(tensors) and _are_apart(tensors, views):
        return _on_copies(form, call, values[:-1], views)
    args, kwargs = info_of(form).split([*values[:-1], views])
    return form(*args, **kwargs)


def _are_apart(tensors: list[torch.Tensor], views: Any) -> bool:
    if any(step.op in (VIEW_DTYPE, COMPLEX_PART) for step in _steps(views)):
        return False
    likes = {
        group: abstract_tensor([*map(int, tensors[at].shape)], numpy_dtype(tensors[at].dtype))
        for at, group, _ in views
    }
    return not any(
        view_overlaps_itself(likes[group], path) for _, group, path in views
    ) and not any(
        group == other and paths_overlap(likes[group].shape, likes[group].dtype, a, b)
        for (_, group, a), (_, other, b) in itertools.combinations(views, 2)
    )


def _on_copies(form: Op, call: Rule, values: Any, views: Any) -> Any:
    info, shared = info_of(form.original), {at: (group, path) for at, group, path in views}
    written: list[tuple[int, torch.Tensor]] = []

    def take(at: int, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        written.extend([(at, tensor)] * is_written)
        return follow(tensor, shared[at][1]) if at in shared else tensor

    outputs = apply_form(
        form.original, map_call(take, info, values), None, torch.clone, follow, call
    )
    first, bases = len(outputs) - len(info.written_at), dict[int, torch.Tensor]()
    news = torch_tensors(outputs, tuple(range(first, len(outputs))))
    for (at, old), new in zip(written, news, strict=True):
        if at in shared:
            group, path = shared[at]
            places = follow(torch.arange(old.numel(), device=old.device).view(old.shape), path)
            flat = bases.get(group, old).flatten().index_put([places.flatten()], new.flatten())
            bases[group] = flat.view(old.shape)
    pairs = zip(written, news, strict=True)
    finals = iter([bases[shared[at][0]] if at in shared else new for (at, _), new in pairs])
    outputs[first:] = map_leaves(lambda _: next(finals), outputs[first:], torch.Tensor)
    return info_of(form).pack(outputs)


def keeping_history(form: Op, rule: Rule, /, *values: Any) -> Any:
    """A write under `no_grad` leaves its target's gradient as it is."""
    written_at = info_of(form.original).written_at
    outputs = list(info_of(form).unpack(rule(*values)))
    olds, first = iter(torch_tensors(values, written_at)), len(outputs) - len(written_at)
    outputs[first:] = map_leaves(lambda new: graft(new, next(olds)), outputs[first:], torch.Tensor)
    return info_of(form).pack(outputs)
