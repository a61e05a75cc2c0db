"""An op's derivative on DTensors. `axes` says nothing of it: it may clip by a norm of the whole.

So it runs as PyTorch's ops, which DTensor shards, with each custom op in it split by its own
`axes`. One that cannot run so gets whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg._core.schema_info import leaves
from opreg._errors import GradientError
from opreg.torch._dtensors import as_dtensor_ops, gathered, mesh_of, replicated
from opreg.torch._lowered import run_traced
from opreg.torch._opaque import trial_of
from opreg.torch._primitives import needs_tape
from opreg.torch._pullbacks import Rule, TorchTensors
from opreg.torch._reading import has_effects, may_trace
from opreg.torch._tracing import is_recording


def apply_on_mesh(
    apply: Callable[..., TorchTensors], rule: Rule, tensors: TorchTensors, place: torch.device
) -> TorchTensors:
    """`apply(rule, tensors, place)` runs it on plain tensors."""
    if (found := _sharded(rule, tensors, place)) is NotImplemented:
        found = replicated(apply(rule, gathered(tensors), place), mesh_of(tensors))
    return found  # type: ignore[no-any-return]


def _sharded(rule: Rule, tensors: TorchTensors, place: torch.device) -> Any:
    op, impl = rule.op, rule.impl_in_torch
    if impl is None:
        # DTensor may fail on the gradients of its ATen ops, when it is too late to gather.
        is_taped = needs_tape(leaves(tensors, torch.Tensor))
        return NotImplemented if is_taped else run_traced(rule, tensors, place)
    if is_recording() and not may_trace(op, impl.key):
        return NotImplemented
    trial = trial_of(rule, tensors, place)
    if not trial.traces or trial.writes:
        return NotImplemented
    try:
        mesh = mesh_of(tensors)
        return as_dtensor_ops(mesh, rule.run_in_torch, tensors, place, watches_views=True)
    except NotImplementedError as error:
        if has_effects(op, impl.key):
            raise GradientError(
                f"the {impl.key} impl of {op.name} cannot run on DTensors ({error}), and a second "
                "run on whole tensors would repeat its effects. Move its work into an op with "
                "`axes`."
            ) from error
    return NotImplemented
