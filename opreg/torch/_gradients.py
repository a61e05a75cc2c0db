"""Puts a call on PyTorch's tape as its functional form, eagerly and under tracing alike."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch.autograd import forward_ad

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError
from opreg._transforms.autograd.bare_writes import ignored_gradients
from opreg._transforms.autograd.recompute import seen_now
from opreg._transforms.autograd.tape import saves_of as saves_of
from opreg.torch import _private
from opreg.torch._backwards import backward_in_torch, not_differentiable
from opreg.torch._devices import main_device
from opreg.torch._formula import Formula
from opreg.torch._lowered import (
    composite_problem,
    foresee_backward,
    has_numpy_composite,
    run_backward,
)
from opreg.torch._opaque import as_one_node, refuse_missing_backward, saved_among, trial_of
from opreg.torch._pullbacks import (
    Derivative,
    Function,
    Pullback,
    Slot,
    evaluate,
)
from opreg.torch._reading import may_trace
from opreg.torch._storages import shares_storage, torch_tensors, writes_overlap
from opreg.torch._tracing import is_recording, is_traced, is_watched
from opreg.torch._values import in_torch

_OVERWRITTEN: Final = "modified by an inplace operation"


def needs_tape(op: Op, tensors: list[torch.Tensor]) -> bool:
    if _private.in_dual_level() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise GradientError(
            f"{op.name} has a backward but no forward-mode derivative, so its tangent would be "
            "lost. Use reverse mode, or detach() the argument."
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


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


def no_func_gradient(op: Op, values: list[Any]) -> GradientError:
    problem = has_numpy_composite(op) and composite_problem(op, values)
    why = f", whose Composite {problem}" if problem else ""
    return GradientError(
        f"torch.func cannot differentiate {op.name}{why}. Use backward() or torch.autograd.grad."
    )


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
            kept[i] = map_leaves(keep if keeps else _outline, kept[i], torch.Tensor)
        ctx.call = op, kept, len(values), main_device(info_of(op), values)
        ctx.seen = seen_now(op, values)
        ctx.set_materialize_grads(False)
        if _private.dynamo_output() is not None and backward_in_torch(op) is None:
            foresee_backward(_pullback_of(ctx), saved, ctx.call[3])
        if saved:
            _save(ctx, saved)
        if op.schema.is_mutable:
            ignored = [outputs[i] for i in ignored_gradients(op)]
            ctx.mark_non_differentiable(*leaves(ignored, torch.Tensor))
        return tuple(leaves(outputs, torch.Tensor))

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, *pull(_pullback_of(ctx), [*saved_in(ctx), *grads], ctx.call[3])


def _pullback_of(ctx: Any) -> Pullback:
    op, kept, count, _ = ctx.call
    return Pullback(op, kept[:count], kept[count:], ctx.needs_input_grad[1:], ctx.seen)


def _outline(tensor: torch.Tensor) -> Slot:
    return Slot(tensor.shape, tensor.dtype, None)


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


def saved_in(ctx: Any) -> Sequence[torch.Tensor | None]:
    """With None for one that has been overwritten: that is an error only if it is read."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if _OVERWRITTEN not in str(error):
            raise
    return list(map(_unless_overwritten, _private.raw_saved_tensors(ctx), ctx.versions))


def _unless_overwritten(raw: Any, version: int | None) -> torch.Tensor | None:
    if raw.data is None or _private.version_of(raw.data) != version:
        return None
    # By itself an output has no history, which only a second derivative needs.
    with contextlib.suppress(RuntimeError):
        return raw.unpack()  # type: ignore[no-any-return]
    return None if torch.is_grad_enabled() else raw.data


def _save(ctx: Any, tensors: Sequence[torch.Tensor | None]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.versions = [
        None if t is None or t.is_inference() else _private.version_of(t) for t in tensors
    ]


def pull(
    function: Function, tensors: list[torch.Tensor | None], place: torch.device
) -> Sequence[torch.Tensor | None]:
    op, present = function.op, [tensor for tensor in tensors if tensor is not None]
    if isinstance(function, Pullback):
        if backward_in_torch(op) is not None:
            return _pull_in_torch(function, tensors, present, place)
        if (found := run_backward(function, tensors, place)) is not NotImplemented:
            return found  # type: ignore[no-any-return]
    if any(map(_private.is_legacy_batched, present)):
        raise GradientError(
            f"the backward of {op.name} takes one gradient at a time. Leave out vectorize=True and "
            "is_grads_batched=True."
        )
    if needs_tape(op, present):
        if is_traced(present):
            raise GradientError(
                f"PyTorch cannot trace a second derivative of {op.name}. Take it eagerly."
            )
        refuse_missing_backward(op)
        return OpregBackward.apply(function, place, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    if not isinstance(function, Pullback):
        return evaluate(function, tensors, place)
    if is_watched() or is_traced(present):
        return as_one_node(function, tensors, place)
    refuse_missing_backward(op)
    return evaluate(function, tensors, place, saved_among(function, tensors))


def _pull_in_torch(
    pullback: Pullback, tensors: Any, present: list[torch.Tensor], place: torch.device
) -> Sequence[torch.Tensor | None]:
    """It runs as PyTorch's own ops, unless a graph is wanted and it is more than those."""
    op = pullback.op
    impl: Any = backward_in_torch(op)
    if is_recording() or any(t.is_meta or _private.is_fake(t) for t in present):
        if may_trace(op, impl.key) and trial_of(pullback, tensors, place).traces:
            with contextlib.suppress(TypeError):  # It takes a symbolic size for an `int`.
                return pullback.run_in_torch(tensors, place)
        return as_one_node(pullback, tensors, place)
    if needs_tape(op, present) and not trial_of(pullback, tensors, place).traces:
        with torch.no_grad():
            found = pullback.run_in_torch(tensors, place)
        varied = [tensor for tensor in present if tensor.requires_grad]
        return [y if y is None else _Once.apply(op, y, *varied) for y in found]  # type: ignore[no-untyped-call]
    return pullback.run_in_torch(tensors, place)


class _Once(torch.autograd.Function):
    """A gradient from a kernel, of which PyTorch would take the derivative to be zero."""

    @staticmethod
    def forward(ctx: Any, op: Op, gradient: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.op = op
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise not_differentiable(ctx.op, "Autograd")


class OpregBackward(torch.autograd.Function):
    """A backward under `create_graph`. Its own backward is of the same kind, to any order."""

    @staticmethod
    def forward(ctx: Any, function: Function, place: torch.device, *tensors: Any) -> Any:
        ctx.function, ctx.place = Derivative(function, len(tensors)), place
        _save(ctx, tensors)
        ctx.set_materialize_grads(False)
        return tuple(evaluate(function, tensors, place))

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *pull(ctx.function, [*saved_in(ctx), *grads], ctx.place)
