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
from opreg.torch._devices import shares_storage
from opreg.torch._forwards import seen_by_forward
from opreg.torch._kernels import torch_tensors, writes_overlap
from opreg.torch._packing import pack, unpack
from opreg.torch._pullbacks import (
    Derivative,
    Function,
    Pullback,
    Slot,
    evaluate,
)
from opreg.torch._tracing import LIBRARY, fresh, is_traced, untraced

_OVERWRITTEN: Final = "modified by an inplace operation"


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


def differentiate(op: Op, values: list[Any], compute: Callable[[], list[Any]]) -> list[Any]:
    """The outputs of the functional form, as `compute` gives them, with the op's backward."""
    outputs: list[Any] = []
    tensors = torch_tensors(values, info_of(op).tensor_at)
    attached = iter(_apply((op, values, compute, outputs), *tensors))
    return map_leaves(lambda _: next(attached), outputs, torch.Tensor)  # type: ignore[no-any-return]


class OpregCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        op, values, compute, outputs = call
        outputs += compute()
        kept, saved = [*values, *outputs], []

        def save(tensor: torch.Tensor) -> Slot:
            saved.append(tensor.data if keeps == "unwatched" else tensor)
            return Slot(tensor.shape, tensor.dtype, len(saved) - 1)

        for i, keeps in _what_to_keep(op):
            kept[i] = map_leaves(save if keeps else _outline, kept[i], torch.Tensor)
        ctx.call = op, kept, len(values), tensors[0].device
        ctx.seen = seen_now(op, values)
        ctx.set_materialize_grads(False)
        if saved:
            _save(ctx, saved)
        if op.schema.is_mutable:
            ignored = [outputs[i] for i in ignored_gradients(op)]
            ctx.mark_non_differentiable(*leaves(ignored, torch.Tensor))
        return tuple(leaves(outputs, torch.Tensor))

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        op, kept, count, place = ctx.call
        pullback = Pullback(op, kept[:count], kept[count:], ctx.needs_input_grad[1:], ctx.seen)
        return None, *pull(pullback, [*_saved(ctx), *grads], place)


# The wrapper in Python serves only torch.func, and takes as long as a kernel.
_apply: Final[Any] = super(torch.autograd.Function, OpregCall).apply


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


def _saved(ctx: Any) -> Sequence[torch.Tensor | None]:
    """With None for one that has been overwritten: that is an error only if it is read."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if _OVERWRITTEN not in str(error):
            raise
    return list(map(_unless_overwritten, ctx._raw_saved_tensors, ctx.versions))


def _unless_overwritten(raw: Any, version: int | None) -> torch.Tensor | None:
    if raw.data is None or raw.data._version != version:
        return None
    # By itself an output has no history, which only a second derivative needs.
    with contextlib.suppress(RuntimeError):
        return raw.unpack()  # type: ignore[no-any-return]
    return None if torch.is_grad_enabled() else raw.data


def _save(ctx: Any, tensors: Sequence[torch.Tensor | None]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.versions = [None if t is None or t.is_inference() else t._version for t in tensors]


def pull(
    function: Function, tensors: list[torch.Tensor | None], place: torch.device
) -> Sequence[torch.Tensor | None]:
    present = [tensor for tensor in tensors if tensor is not None]
    if any(map(torch._C._functorch.is_legacy_batchedtensor, present)):
        raise GradientError(
            f"the backward of {function.op.name} takes one gradient at a time. Leave out "
            "vectorize=True and is_grads_batched=True."
        )
    if needs_tape(function.op, present):
        if is_traced(present, by_any_mode=False):
            raise GradientError(
                f"PyTorch cannot trace a second derivative of {function.op.name}. Take it eagerly."
            )
        return OpregBackward.apply(function, place, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    if isinstance(function, Pullback) and is_traced(present):
        found = iter(_BACKWARD(*pack([_flat(function), tensors, place])))
        return [next(found) if want else None for want in function.wanted]
    return evaluate(function, tensors, place)


class OpregBackward(torch.autograd.Function):
    """A backward under `create_graph`. Its own backward is of the same kind, to any order."""

    @staticmethod
    def forward(ctx: Any, function: Function, place: torch.device, *tensors: Any) -> Any:
        ctx.function, ctx.place = Derivative(function, len(tensors)), place
        _save(ctx, tensors)
        ctx.set_materialize_grads(False)
        return tuple(evaluate(function, tensors, place))

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *pull(ctx.function, [*_saved(ctx), *grads], ctx.place)


# Under tracing, a backward is one opaque node.


def _flat(pullback: Pullback) -> list[Any]:
    def record(slot: Slot) -> dict[str, Any]:
        return {"slot": [[*slot.shape], slot.dtype, slot.index]}

    op, values, outputs, wanted, _ = pullback
    return [op, *map_leaves(record, [values, outputs], Slot), [*wanted]]


def _restored(text: str, tensors: Any, sizes: Any) -> tuple[Pullback, Any, list[Slot], Any]:
    (op, values, outputs, wanted), tensors, place = unpack(text, tensors, sizes)

    def slots(value: Any) -> Any:
        return map_leaves(lambda record: Slot(*record["slot"]), value, dict)

    for i in info_of(op).tensor_at:
        values[i] = slots(values[i])
    inputs = [slot for slot, want in zip(leaves(values, Slot), wanted, strict=True) if want]
    return Pullback(op, values, slots(outputs), wanted, None), tensors, inputs, place


@untraced
def _backward_kernel(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    pullback, tensors, inputs, place = _restored(text, tensors, sizes)
    pullback = pullback._replace(seen=seen_by_forward(pullback.op, pullback.values))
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
