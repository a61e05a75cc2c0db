"""Puts a call on PyTorch's tape as its functional form, eagerly and under tracing alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opreg._autograd.tape import _saves as saves_of
from opreg._core import Op
from opreg._core.roles import Roles, leaves, map_leaves, roles_of
from opreg._errors import GradientError
from opreg.torch._devices import overlap, shares_storage
from opreg.torch._kernels import torch_tensors
from opreg.torch._packing import pack, unpack
from opreg.torch._pullbacks import (
    Derivative,
    Function,
    Pullback,
    Slot,
    evaluate,
    ignored_gradients,
)
from opreg.torch._tracing import LIBRARY, fresh, is_traced, untraced


def needs_tape(op: Op, tensors: list[torch.Tensor]) -> bool:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise GradientError(
            f"{op.name} has a backward but no forward-mode derivative, so its tangent would be "
            "lost. Use reverse mode, or detach() the argument."
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def saved_by(op: Op) -> frozenset[str | int]:
    return saves_of(op, roles_of(op), op._impl("Autograd"))


def protected(op: Op, roles: Roles, values: list[Any]) -> list[Any]:
    """The values with a copy of each tensor that the backward reads and the call overwrites."""
    written, tensors = (torch_tensors(values, at) for at in (roles.written_at, roles.tensor_at))
    if any(sum(t is target or overlap(target, t) for t in tensors) > 1 for target in written):
        raise GradientError(
            f"no backward can pass through {op.name}: its written arguments overlap others. Pass "
            "copies that do not, or call it under torch.no_grad()."
        )

    def protect(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if any(shares_storage(tensor, t) for t in written) else tensor

    saves, values = saved_by(op), list(values)
    for i in roles.tensor_at:
        if roles.names[i] in saves:
            values[i] = map_leaves(protect, values[i], torch.Tensor)
    return values


def differentiate(op: Op, values: list[Any], compute: Callable[[], list[Any]]) -> list[Any]:
    """The outputs of the functional form, as `compute` gives them, with the op's backward."""
    outputs: list[Any] = []
    tensors = torch_tensors(values, roles_of(op).tensor_at)
    attached = iter(OpregCall.apply((op, values, compute, outputs), *tensors))
    return map_leaves(lambda _: next(attached), outputs, torch.Tensor)  # type: ignore[no-any-return]


class OpregCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        op, values, compute, outputs = call
        outputs += compute()
        roles, saves = roles_of(op), saved_by(op)
        saved: list[torch.Tensor] = []

        def slots(value: Any, label: str | int, unwatched: bool = False) -> Any:
            def slot(tensor: torch.Tensor) -> Slot:
                if label in saves:
                    saved.append(tensor.data if unwatched else tensor)
                index = len(saved) - 1 if label in saves else None
                return Slot(tuple(tensor.shape), tensor.dtype, index)

            return map_leaves(slot, value, torch.Tensor)

        viewed = _only_viewed(op, roles) if roles.has_views else ()
        kept = list(values)
        for i in roles.tensor_at:
            kept[i] = slots(values[i], roles.names[i], i in viewed)
        results = [slots(output, i) for i, output in enumerate(outputs)]
        ctx.pullback = Pullback(op, kept, results, ctx.needs_input_grad[1:])
        ctx.place = tensors[0].device
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if roles.written_at:
            ignored = [outputs[i] for i in ignored_gradients(op)]
            ctx.mark_non_differentiable(*leaves(ignored, torch.Tensor))
        return tuple(leaves(outputs, torch.Tensor))

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, *pull(ctx.pullback, [*_saved(ctx), *grads], ctx.place)


def _only_viewed(op: Op, roles: Roles) -> set[int]:
    """The arguments whose data a Composite of nothing but views has no use for."""
    if op._impl("Autograd") or roles.written_at or any(r.kind != "view" for r in roles.returns):
        return set()
    return {i for role in roles.returns for i in role.sources}


def _saved(ctx: Any) -> Sequence[torch.Tensor | None]:
    """With None for one that has been overwritten: that is an error only if it is read."""

    def unless_overwritten(unpack: Callable[[], Any]) -> Any:
        try:
            return unpack()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            return None

    saved = unless_overwritten(lambda: ctx.saved_tensors)
    if saved is None:
        saved = [unless_overwritten(raw.unpack) for raw in ctx._raw_saved_tensors]
    return saved  # type: ignore[no-any-return]


def pull(
    function: Function, tensors: list[torch.Tensor | None], place: torch.device
) -> Sequence[torch.Tensor | None]:
    present = [tensor for tensor in tensors if tensor is not None]
    if needs_tape(function.op, present):
        if is_traced(present, by_any_mode=False):
            raise GradientError(
                f"PyTorch cannot trace a second derivative of {function.op.name}. Take it eagerly."
            )
        return OpregBackward.apply(function, place, *tensors)  # type: ignore[no-any-return]
    if isinstance(function, Pullback) and is_traced(present):
        found = iter(_BACKWARD(*pack([_flat(function), tensors, place])))
        return [next(found) if want else None for want in function.wanted]
    return evaluate(function, tensors, place)


class OpregBackward(torch.autograd.Function):
    """A backward under `create_graph`. Its own backward is of the same kind, to any order."""

    @staticmethod
    def forward(ctx: Any, function: Function, place: torch.device, *tensors: Any) -> Any:
        ctx.function, ctx.place = Derivative(function, len(tensors)), place
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(evaluate(function, tensors, place))

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *pull(ctx.function, [*_saved(ctx), *grads], ctx.place)


# Under tracing, a backward is one opaque node.


def _flat(pullback: Pullback) -> list[Any]:
    op, values, outputs, wanted = pullback
    return [op, *map_leaves(lambda slot: {"slot": [*slot]}, [values, outputs], Slot), [*wanted]]


def _restored(text: str, tensors: Any, sizes: Any) -> tuple[Pullback, Any, list[Slot], Any]:
    (op, values, outputs, wanted), tensors, place = unpack(text, tensors, sizes)

    def slots(value: Any) -> Any:
        return map_leaves(lambda record: Slot(*record["slot"]), value, dict)

    for i in roles_of(op).tensor_at:
        values[i] = slots(values[i])
    inputs = [slot for slot, want in zip(leaves(values, Slot), wanted, strict=True) if want]
    return Pullback(op, values, slots(outputs), wanted), tensors, inputs, place


@untraced
def _backward_kernel(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    pullback, tensors, inputs, place = _restored(text, tensors, sizes)
    pairs = zip(evaluate(pullback, tensors, place), pullback.wanted, strict=True)
    found = [gradient for gradient, want in pairs if want]
    return [
        torch.zeros(slot.shape, dtype=slot.dtype, device=place) if grad is None else fresh(grad)
        for slot, grad in zip(inputs, found, strict=True)
    ]


def _backward_fake(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    _, _, inputs, place = _restored(text, tensors, sizes)
    return [torch.empty(slot.shape, dtype=slot.dtype, device=place) for slot in inputs]


LIBRARY.define("backward(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
LIBRARY.impl("backward", _backward_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("opreg::backward", _backward_fake, lib=LIBRARY)
_BACKWARD = torch.ops.opreg.backward.default
