"""Puts a call on PyTorch's tape as its functional form, eagerly and under tracing alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError
from opreg._transforms.autograd.bare_writes import ignored_gradients
from opreg._transforms.autograd.recompute import seen_now
from opreg._transforms.autograd.tape import saves_of as saves_of
from opreg.torch import _private
from opreg.torch._backwards import backward_in_torch
from opreg.torch._baked import foresees_backward
from opreg.torch._derivatives import apply_rule
from opreg.torch._devices import main_device
from opreg.torch._formula import Formula
from opreg.torch._lowered import foresee_backward
from opreg.torch._pullbacks import Pullback
from opreg.torch._saved import Slot, outline, save, saved_in
from opreg.torch._storages import shares_storage, torch_tensors, writes_overlap
from opreg.torch._values import in_torch


def saved_by(op: Op) -> frozenset[str | int]:
    return saves_of(op, info_of(op), op._impl("Autograd"))


def refuse_overlap(op: Op, values: list[Any]) -> None:
    if writes_overlap(info_of(op), values):
        raise GradientError(
            f"no backward can pass through {op.name}: its written arguments overlap others. Pass "
            "copies that do not, or call it under torch.no_grad()."
        )


def protected(op: Op, values: list[Any], copy: Callable[..., torch.Tensor]) -> list[Any]:
    """The values with a copy of each tensor that the backward reads and the call overwrites."""
    info = info_of(op)
    written = torch_tensors(values, info.written_at)
    refuse_overlap(op, values)

    def protect(tensor: torch.Tensor) -> torch.Tensor:
        return copy(tensor) if any(shares_storage(tensor, t) for t in written) else tensor

    saves, values = saved_by(op), list(values)
    for i in info.tensor_at:
        if info.names[i] in saves:
            values[i] = map_leaves(protect, values[i], torch.Tensor)
    return values


def formula_of(op: Op) -> Formula | None:
    impl = backward_in_torch(op)
    return impl.fn if impl is not None and isinstance(impl.fn, Formula) else None


def differentiate(op: Op, values: list[Any], compute: Callable[[], list[Any]]) -> list[Any]:
    """The outputs of the functional form, as `compute` gives them, with the op's backward."""
    info = info_of(op)
    if (formula := formula_of(op)) is not None:
        return info.unpack(formula.attach(in_torch(op, values), lambda: info.pack(compute())))
    if "_torch_apply" not in vars(op):
        function = _private.function_named(OpregCall, op.name, {})
        vars(op)["_torch_apply"] = _private.quick_apply(function)
    outputs: list[Any] = []
    tensors = torch_tensors(values, info.tensor_at)
    attached = iter(vars(op)["_torch_apply"]((op, values, compute, outputs), *tensors))
    return map_leaves(lambda _: next(attached), outputs, torch.Tensor)  # type: ignore[no-any-return]


class OpregCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        op, values, compute, outputs = call
        outputs += compute()
        kept, saved = [*values, *outputs], []

        def keep(tensor: torch.Tensor) -> Slot:
            saved.append(tensor.data if keeps == "unwatched" else tensor)
            return Slot(tensor.shape, tensor.dtype, len(saved) - 1)

        for i, keeps in _what_to_keep(op):
            kept[i] = map_leaves(keep if keeps else outline, kept[i], torch.Tensor)
        ctx.call = op, kept, len(values), main_device(info_of(op), values)
        ctx.seen = seen_now(op, values)
        ctx.set_materialize_grads(False)
        if _private.dynamo_output() is not None and foresees_backward(op):
            foresee_backward(_pullback_of(ctx), saved, ctx.call[3])
        if saved:
            save(ctx, saved)
        if op.schema.is_mutable:
            ignored = [outputs[i] for i in ignored_gradients(op)]
            ctx.mark_non_differentiable(*leaves(ignored, torch.Tensor))
        return tuple(leaves(outputs, torch.Tensor))

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, *apply_rule(_pullback_of(ctx), [*saved_in(ctx), *grads], ctx.call[3])


def _pullback_of(ctx: Any) -> Pullback:
    op, kept, count, _ = ctx.call
    return Pullback(op, kept[:count], kept[count:], ctx.needs_input_grad[1:], ctx.seen)


def _what_to_keep(op: Op) -> list[tuple[int, str]]:
    """By position among the arguments and then the outputs, which are counted from the end."""
    if "torch saves" not in op._derived:
        info, saves = info_of(op), saved_by(op)
        plan = {i: "data" * (info.names[i] in saves) for i in info.tensor_at}
        count = sum(role.kind != "written" for role in info.returns) + len(info.written_at)
        plan |= {i - count: "data" * (i in saves) for i in range(count)}
        # The gradient of a Composite of nothing but views does not depend on what they show.
        only_views = not info.written_at and all(role.kind == "view" for role in info.returns)
        if only_views and op._impl("Autograd") is None:
            plan |= {i: "unwatched" for role in info.returns for i in role.sources}
        op._derived["torch saves"] = list(plan.items())
    return op._derived["torch saves"]  # type: ignore[no-any-return]
