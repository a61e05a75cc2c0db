"""The host of a module, which reaches into the bridge for custom gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves
from opreg._errors import GradientError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.functional_forms import apply_form
from opreg._ops.marks import MarkedCall
from opreg.torch import _entry
from opreg.torch._aten.gradients import with_refused_backward
from opreg.torch._caches import note_call
from opreg.torch._forwards import follow_forwards
from opreg.torch._gradients import differentiate
from opreg.torch._grafts import graft, may_differentiate
from opreg.torch._host import TorchHost
from opreg.torch._primitives import is_transformed
from opreg.torch._reading import draws
from opreg.torch._views import follow


class ModuleHost(TorchHost):
    def marked(self, node: Node) -> Rule:
        return _marked

    def caller(self, node: Node) -> Rule:
        op = node.op.original
        if node.inputs or info_of(op).device_at or op._arrays == "torch":
            return op
        return lambda *args, **kwargs: _entry.call(op, args, kwargs)


def _marked(outputs: list[torch.Tensor], inputs: list[torch.Tensor], data: Any) -> Any:
    call = MarkedCall(*data)
    if call.has_only("JVP") and call.op._impl("Composite") is not None:
        return outputs
    is_exporting = torch.compiler.is_exporting()
    if not (is_exporting or may_differentiate(inputs)):
        return [y.detach() for y in outputs]
    problem = call.problem("Autograd")
    if is_exporting and (problem is not None or not torch.is_grad_enabled()):
        return [with_refused_backward(y, inputs) for y in outputs]
    if problem is not None:
        return _Blocked.apply(problem, len(outputs), *outputs, *inputs)  # type: ignore[no-untyped-call]
    if not (is_exporting or is_transformed(inputs)):
        return _on_tape(call, call.batched, outputs, inputs)
    # Export keeps no trace of a Function, and that of the bridge serves only the plain tape. So
    # the op itself is called for its gradient.
    if call.op.effectful or draws(call.op):
        raise GradientError(
            f"the custom gradient of {call.op.name} needs another call of it here, which would "
            "repeat its effect. Use the graph from before decompose, or torch.no_grad()."
        )
    carry: Any = partial(_call_op, call)
    for flags in reversed(call.batched):
        carry = torch.vmap(carry, in_dims=tuple(0 if flag else None for flag in flags))
    return [*map(graft, outputs, carry(*inputs))]


def _call_op(call: MarkedCall, *inputs: torch.Tensor) -> list[torch.Tensor]:
    outputs = apply_form(call.op, call.values(inputs), None, torch.clone, follow)
    return leaves(outputs, torch.Tensor)


def _on_tape(
    call: MarkedCall, levels: Sequence[Any], outputs: list[Any], inputs: list[Any]
) -> list[torch.Tensor]:
    """`levels` has, for each `vmap` around the call, which inputs have its axis."""
    if not levels:
        op: Op = call.op
        values = call.values(inputs)
        note_call(op, values, [])
        follow_forwards(op)
        made = differentiate(
            op, values, lambda: call.outputs([y.detach().clone() for y in outputs])
        )
        return leaves(made, torch.Tensor)
    count = outputs[0].shape[0]
    parts = [x.unbind() if flag else [x] * count for x, flag in zip(inputs, levels[0], strict=True)]
    rows = [
        _on_tape(call, levels[1:], [y[i] for y in outputs], [part[i] for part in parts])
        for i in range(count)
    ]
    return [torch.stack(column) for column in zip(*rows, strict=True)] if rows else outputs


class _Blocked(torch.autograd.Function):
    """The outputs of a mark whose op is not there to give their gradient."""

    @staticmethod
    def forward(ctx: Any, problem: str, count: int, *tensors: torch.Tensor) -> Any:
        ctx.problem = problem
        return tuple(y.clone() for y in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise GradientError(f"no backward can pass through prim::with_gradient: {ctx.problem}")
