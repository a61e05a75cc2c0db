"""A call at the level of autograd: a Composite opened, or a kernel put on PyTorch's tape."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from opreg._core import Op, Tensor
from opreg._core.impls import Impl
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.stack import current_stack
from opreg._errors import GradientError
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch import _private
from opreg.torch._autocast import is_paused
from opreg.torch._backwards import backward_in_torch, closed_over
from opreg.torch._devices import place_of
from opreg.torch._dtensors import mesh_of
from opreg.torch._gradients import differentiate, protected, refuse_overlap, saved_by
from opreg.torch._kernels import chosen
from opreg.torch._lowered import needs_backward, run_composite, traces_gradients
from opreg.torch._primitives import needs_tape
from opreg.torch._pullbacks import Recording, evaluate, runs_only_once
from opreg.torch._reading import may_draw, may_trace
from opreg.torch._results import checked_results
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import is_recording, is_traced, try_on_fakes
from opreg.torch._values import (
    check_writable,
    checked,
    in_numpy,
    in_torch,
    packed_results,
    refuse_numpy_generators,
)

Run = Callable[[Op, list[Any]], Any]  # Runs the kernel, or passes the call on below autograd.


def call(op: Op, values: list[Any], tensors: list[torch.Tensor], run: Run) -> Any:
    if (result := open_composite(op, values, tensors)) is not NotImplemented:
        return result
    return on_tape(op, values, tensors, run) if needs_tape(tensors) else run(op, values)


def open_composite(op: Op, values: list[Any], tensors: Any) -> Any:
    """The result of the Composite as PyTorch's own ops, on its tape. Else NotImplemented."""
    composite = op._declared.get("Composite", [None])[0]
    if composite is not None and composite.takes_torch(op):
        return _open_in_torch(op, composite, values, tensors)
    if composite is None or needs_backward(op, tensors):
        return NotImplemented
    if torch.is_grad_enabled():  # PyTorch would say so only once the others were written.
        for tensor in torch_tensors(values, info_of(op).written_at):
            if tensor.requires_grad:
                check_target(op, tensor)
    return run_composite(op, values)


def _open_in_torch(op: Op, composite: Impl, values: list[Any], tensors: Any) -> Any:
    impl = backward_in_torch(op)
    has_grad = torch.is_grad_enabled()
    hides_gradient = has_grad and any(tensor.requires_grad for tensor in closed_over(op))
    info, values = info_of(op), in_torch(op, values)
    if mesh_of(tensors) is not None and not (hides_gradient or info.has_views):
        return NotImplemented  # DTensor may lose a write to a slice, and takes no plain constant.

    def run(values: list[Any] = values) -> Any:
        args, kwargs = info.split(values)
        return checked_results(op, composite, values, composite.fn(*args, **kwargs))

    is_opaque = is_recording() or any(t.is_meta or _private.is_fake(t) for t in tensors)
    if is_opaque:
        is_opaque = not (
            may_trace(op, "Composite")
            and not op.effectful
            and not closed_over(op)
            and try_on_fakes(op, "Composite", run, values).traces
        )
    if hides_gradient and (is_opaque or impl is not composite):
        raise GradientError(
            f"the Composite of {op.name} closes over a tensor that needs a gradient, which it "
            "cannot get from a graph or from an Autograd impl. Make it an argument, or detach() it."
        )
    if impl is not composite or is_opaque:
        return NotImplemented
    # A backward could not run these again, to the same result.
    runs_once = op.effectful and has_grad and any(tensor.requires_grad for tensor in tensors)
    if hides_gradient or runs_once or chosen(op, info, values) is composite:
        refuse_numpy_generators(op, values)
        top: Any = current_stack()
        if top is not None and top.tracer is None and not is_traced(tensors):
            # One of opreg's modes, whose own call of the op comes here again.
            return top.dispatch(op, *info.split(values))
        is_cast = is_paused.get() and traces_gradients() and needs_tape(tensors)
        if is_cast and not (runs_once or info.written_at or may_draw(op, "Composite")):
            return on_tape(op, values, tensors, lambda *_: run())
        return run()
    return NotImplemented


def writes_on_tape(op: Op, values: list[Any]) -> bool:
    written = torch_tensors(values, info_of(op).written_at)
    if _keeps_histories(op):
        return any(map(_has_history, written))
    return bool(info_of(op).written_at)


def _keeps_histories(op: Op) -> bool:
    """For an op of `opreg.torch.custom_op`, as in PyTorch, a write starts no history.

    But a history that the tensor has would give a wrong gradient, so a backward there is an error.
    """
    is_returned = any(role.kind == "written" for role in info_of(op).returns)
    return isinstance(op, _private.CustomOpDef) and not (is_returned or op._impl("Autograd"))


def _has_history(tensor: torch.Tensor) -> bool:
    base = _private.view_base(tensor)
    return not (tensor if base is None else base).is_leaf


def on_tape(op: Op, values: list[Any], tensors: list[torch.Tensor], run: Run) -> Any:
    info = info_of(op)
    if isinstance(op, _private.CustomOpDef) and torch.Tag.out in op._tags:
        raise GradientError(
            f"{op.name}: functions with out=... arguments don't support automatic "
            "differentiation. Call it under torch.no_grad(), or detach() its arguments."
        )
    if runs_only_once(op) and not is_traced(tensors):
        return _once_on_tape(op, info, values, tensors)
    if writes_on_tape(op, values):
        return _write_on_tape(op, info, values, run)
    results: list[Any] = []

    def compute() -> list[Any]:
        results.extend(info.unpack(run(op, values)))
        pairs = zip(results, info.returns, strict=True)
        return [y for y, role in pairs if role.kind != "written"] + [None] * len(info.written_at)

    outputs = differentiate(op, values, compute)
    if info.has_views:
        _allow_writes(op, outputs, tensors)
    return _returned(info, results, outputs)


def _returned(info: SchemaInfo, results: list[Any], outputs: list[Any]) -> Any:
    own = iter(outputs)
    pairs = zip(results, info.returns, strict=True)
    return info.pack([result if role.kind == "written" else next(own) for result, role in pairs])


def _write_on_tape(op: Op, info: SchemaInfo, values: list[Any], run: Run) -> Any:
    """The kernel writes in place. Then each written tensor takes its new value's history."""
    written = torch_tensors(values, info.written_at)
    taped = [not _keeps_histories(op) or _has_history(tensor) for tensor in written]
    for tensor in itertools.compress(written, taped):
        check_target(op, tensor)
    results: list[Any] = []

    def compute() -> list[Any]:
        result = run(op, values)
        results.extend(info.unpack(result))
        outputs = functional_outputs(info, values, result)
        for i in range(len(outputs) - len(info.written_at), len(outputs)):
            new_value = torch.Tensor.clone if i in saved_by(op) else torch.Tensor.detach
            outputs[i] = map_leaves(new_value, outputs[i], torch.Tensor)
        return outputs

    outputs = differentiate(op, protected(op, values, torch.clone), compute)
    count = len(outputs) - len(info.written_at)
    _allow_writes(op, outputs[:count], torch_tensors(values, info.tensor_at))
    pairs = zip(written, leaves(outputs[count:], torch.Tensor), strict=True)
    for tensor, new in itertools.compress(pairs, taped):
        if new.requires_grad or tensor.requires_grad:
            OpregWrite.apply(tensor, new)  # type: ignore[no-untyped-call]
    return _returned(info, results, outputs)


def _once_on_tape(op: Op, info: SchemaInfo, values: list[Any], tensors: list[torch.Tensor]) -> Any:
    """Runs the Composite on opreg's own tape, which the backward then follows."""
    written = torch_tensors(values, info.written_at)
    for tensor in written:
        check_target(op, tensor)
    check_writable(op, info, values)
    refuse_overlap(op, values)
    recording = Recording(op, in_numpy(checked(op, values)))
    place = place_of(op, info, values, tensors)
    found = iter(OpregRecorded.apply(recording, place, *tensors))  # type: ignore[no-untyped-call]
    outputs = map_leaves(lambda _: next(found), recording.outputs, Tensor)
    new = leaves(outputs[len(outputs) - len(info.written_at) :], torch.Tensor)
    for tensor, value in zip(written, new, strict=True):
        tensor.copy_(value)
    return packed_results(op, values, outputs)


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
    @_private.untraced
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


def check_target(op: Op, tensor: torch.Tensor) -> None:
    """PyTorch would say the same, but only once the kernel had written."""
    base = _private.view_base(tensor)
    root = tensor if base is None else base
    if any(t.requires_grad and t.is_leaf for t in (root, tensor)):
        what = "a leaf that requires a gradient, or a view of one"
    elif root is not tensor and not _private.is_ordinary_view(tensor):
        what = "a view that was made under no_grad, or by a function with several results"
    else:
        return
    raise GradientError(f"{op.name} writes {what}. Write under torch.no_grad(), or to a clone().")


def _allow_writes(op: Op, outputs: list[Any], tensors: list[torch.Tensor]) -> None:
    """PyTorch forbids a write to a Function's view. Here, as on opreg's tape, it may be written,
    and is an ordinary view of its base from then on. That would skip a backward in torch."""
    if getattr(backward_in_torch(op), "key", None) == "Autograd":
        return
    for view in leaves(outputs, torch.Tensor):
        if (base := _private.view_base(view)) is not None:
            parents = [tensor for tensor in tensors if _private.view_base(tensor) is base]
            if all(map(_private.is_ordinary_view, parents)):
                _private.make_ordinary_view(view)
