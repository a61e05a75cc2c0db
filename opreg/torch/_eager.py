"""A call on real tensors that nothing traces. It goes around PyTorch's dispatcher."""

from __future__ import annotations

from typing import Any, Final

import torch

from opreg._core import Op, Tensor
from opreg._core.schema_info import SchemaInfo, leaves, map_leaves
from opreg._errors import GradientError
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch._devices import place_of
from opreg.torch._gradients import differentiate, needs_tape, protected, refuse_overlap, saved_by
from opreg.torch._kernels import bound, check_writable, run, torch_tensors
from opreg.torch._pullbacks import Recording, evaluate, runs_only_once
from opreg.torch._tracing import untraced

_autograd: Final = torch._C._autograd
_ORDINARY_VIEW: Final = _autograd.CreationMeta.DEFAULT


def call(op: Op, info: SchemaInfo, values: list[Any], tensors: list[torch.Tensor]) -> Any:
    if not needs_tape(op, tensors):
        return run(op, info, values)
    if runs_only_once(op):
        return _once_on_tape(op, info, values, tensors)
    if info.written_at:
        return _write_on_tape(op, info, values)
    outputs = differentiate(op, values, lambda: info.unpack(run(op, info, values)))
    if info.has_views:
        _allow_writes(outputs, tensors)
    return info.pack(outputs)


def _write_on_tape(op: Op, info: SchemaInfo, values: list[Any]) -> Any:
    """The kernel writes in place. Then each written tensor takes its new value's history."""
    written = torch_tensors(values, info.written_at)
    for tensor in written:
        _check_target(op, tensor)
    results: list[Any] = []

    def compute() -> list[Any]:
        result = run(op, info, values)
        results.extend(info.unpack(result))
        outputs = functional_outputs(info, values, result)
        for i in range(len(outputs) - len(info.written_at), len(outputs)):
            new_value = torch.Tensor.clone if i in saved_by(op) else torch.Tensor.detach
            outputs[i] = map_leaves(new_value, outputs[i], torch.Tensor)
        return outputs

    outputs = differentiate(op, protected(op, values, torch.clone), compute)
    count = len(outputs) - len(info.written_at)
    _allow_writes(outputs[:count], torch_tensors(values, info.tensor_at))
    for tensor, new in zip(written, leaves(outputs[count:], torch.Tensor), strict=True):
        if new.requires_grad or tensor.requires_grad:
            OpregWrite.apply(tensor, new)  # type: ignore[no-untyped-call]
    own = iter(outputs)
    pairs = zip(results, info.returns, strict=True)
    return info.pack([result if role.kind == "written" else next(own) for result, role in pairs])


def _once_on_tape(op: Op, info: SchemaInfo, values: list[Any], tensors: list[torch.Tensor]) -> Any:
    """Runs the Composite on opreg's own tape, which the backward then follows."""
    written = torch_tensors(values, info.written_at)
    for tensor in written:
        _check_target(op, tensor)
    check_writable(op, info, values)
    refuse_overlap(op, values)
    recording = Recording(op, bound(op, values, torch.Tensor))
    place = place_of(op, info, values, tensors)
    found = iter(OpregRecorded.apply(recording, place, *tensors))  # type: ignore[no-untyped-call]
    outputs = map_leaves(lambda _: next(found), recording.outputs, Tensor)
    new = leaves(outputs[len(outputs) - len(info.written_at) :], torch.Tensor)
    for tensor, value in zip(written, new, strict=True):
        tensor.copy_(value)
    own = iter(outputs)
    return info.pack(
        [values[r.sources[0]] if r.kind == "written" else next(own) for r in info.returns]
    )


class OpregRecorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, place: torch.device, *tensors: Any) -> Any:
        ctx.recording, ctx.place = recording, place
        ctx.set_materialize_grads(False)
        outputs = recording.record(place)
        pairs = zip(outputs, leaves(recording.outputs, Tensor), strict=True)
        ctx.mark_non_differentiable(*[y for y, ours in pairs if not ours.requires_grad])
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise GradientError(
                f"PyTorch has no second derivative of {ctx.recording.op.name}, whose Composite has "
                "an effect. Give it an Autograd impl."
            )
        return None, None, *evaluate(ctx.recording, grads, ctx.place)


class OpregWrite(torch.autograd.Function):
    """`target.copy_(new)`, where the data is there already."""

    @staticmethod
    def forward(ctx: Any, target: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # For a view, None would leave its part of the base's gradient as it is.
        return torch.zeros_like(grad) if ctx.needs_input_grad[0] else None, grad


def _check_target(op: Op, tensor: torch.Tensor) -> None:
    """PyTorch would say the same, but only once the kernel had written."""
    root = tensor if tensor._base is None else tensor._base
    if any(t.requires_grad and t.is_leaf for t in (root, tensor)):
        what = "a leaf that requires a gradient, or a view of one"
    elif root is not tensor and _autograd._get_creation_meta(tensor) != _ORDINARY_VIEW:
        what = "a view that was made under no_grad, or by a function with several results"
    else:
        return
    raise GradientError(f"{op.name} writes {what}. Write under torch.no_grad(), or to a clone().")


def _allow_writes(outputs: list[Any], tensors: list[torch.Tensor]) -> None:
    """PyTorch forbids a write to a Function's view. Here, as on opreg's tape, it may be written,
    and is an ordinary view of its base from then on."""
    for view in leaves(outputs, torch.Tensor):
        parents = [t for t in tensors if t._base is not None and t._base is view._base]
        if view._base is not None and all(
            _autograd._get_creation_meta(t) == _ORDINARY_VIEW for t in parents
        ):
            _autograd._set_creation_meta(view, _ORDINARY_VIEW)
