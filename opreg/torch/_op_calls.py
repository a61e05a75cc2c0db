"""A call of an op as a `Primitive`: its functional form, with the op's own derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg._core import Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import UnsupportedError
from opreg._transforms.autograd.bare_writes import ignored_gradients
from opreg._transforms.autograd.recompute import Seen, seen_now
from opreg.torch import _private
from opreg.torch._arrays import device_of, numpy_dtype
from opreg.torch._batching import call_op
from opreg.torch._derivatives import apply_rule, push
from opreg.torch._devices import main_device
from opreg.torch._eager import check_target
from opreg.torch._gradients import saved_by
from opreg.torch._kernels import chosen
from opreg.torch._primitives import Primitive, replaced
from opreg.torch._pullbacks import Pullback, TorchTensors
from opreg.torch._saved import numbered
from opreg.torch._storages import shares_storage, torch_tensors
from opreg.torch._tracing import has_no_memory
from opreg.torch._values import checked, in_numpy, in_torch
from opreg.torch._views import follow, reverses


def with_copies(op: Op, values: list[Any], names: Any = None) -> list[Any]:
    """With a copy of each written argument, or of those among `names`."""
    info, values = info_of(op), list(values)
    for i in info.written_at:
        if names is None or info.names[i] in names:
            values[i] = map_leaves(torch.clone, values[i], torch.Tensor)
    return values


def write_back(op: Op, values: list[Any], outputs: list[Any]) -> list[Any]:
    """Stores the new values among `outputs` in the written arguments."""
    written_at = info_of(op).written_at
    news = leaves(outputs[len(outputs) - len(written_at) :], torch.Tensor)
    for tensor, new in zip(torch_tensors(values, written_at), news, strict=True):
        if new is not tensor:
            _store(tensor, new)
    return outputs


def _store(tensor: torch.Tensor, new: torch.Tensor) -> None:
    stored = [_private.unwrapped(each, keeps_views=True) for each in (tensor, new)]
    if shares_storage(*stored):  # A merged call has written a view of it.
        if not has_no_memory(stored):
            return
        new = new.clone()
    if "functionalize" in _private.kinds_of_levels() and new.is_floating_point():
        tensor.fill_(-0.0).add_(new)  # The same bits. A functional `copy_` has no derivative.
    else:
        tensor.copy_(new)


class OpCall(Primitive):
    def __init__(self, op: Op, values: list[Any]) -> None:
        self.op, self.has_views = op, info_of(op).has_views
        self._place = main_device(info_of(op), values)
        self._seen: Seen | None = None

    def writing(self, values: list[Any], compute: Callable[[list[Any]], list[Any]]) -> list[Any]:
        """The outputs as `compute` gives them by this primitive, and the op's writes."""
        op = self.op
        for tensor in torch_tensors(values, info_of(op).written_at):
            if tensor.requires_grad and torch.is_grad_enabled():
                check_target(op, tensor)
        outputs = compute(with_copies(op, values, saved_by(op)))
        self._seen = seen_now(op, values)
        return write_back(op, values, outputs)

    def run(self, values: list[Any]) -> list[Any]:
        op = self.op
        return _views(op, values) if self.has_views else call_op(op, with_copies(op, values))

    def __call__(self, values: list[Any]) -> list[Any]:
        return self.run(values)  # The op's own call goes through the levels that are left.

    def saves(self, values: list[Any], outputs: list[Any]) -> list[bool]:
        saves = saved_by(self.op)
        labelled = [*zip(info_of(self.op).names, values, strict=False), *enumerate(outputs)]
        return [label in saves for label, nest in labelled for _ in leaves(nest, torch.Tensor)]

    def constants(self, outputs: list[Any]) -> list[torch.Tensor]:
        ignored = ignored_gradients(self.op) if self.op.schema.is_mutable else ()
        is_free = self.op._impl("JVP") is None
        return leaves([outputs[i] for i in ignored if is_free], torch.Tensor)

    def vjp(self, values: list[Any], outputs: list[Any], grads: Any, wanted: Any) -> TorchTensors:
        (values, outputs), saved = numbered([values, outputs])
        pullback = Pullback(self.op, values, outputs, wanted, self._seen)
        found = apply_rule(pullback, [*saved, *grads], self._place)
        return [gradient if want else None for gradient, want in zip(found, wanted, strict=True)]

    def jvp(self, values: list[Any], outputs: list[Any], tangents: Any) -> TorchTensors:
        (values, outputs), tensors = numbered([values, outputs])
        return push(self.op, values, outputs, tensors, tangents, self._place)


def _views(op: Op, values: list[Any]) -> list[Any]:
    """By PyTorch's own ops, as each level must know which memory its tensors share."""
    info = info_of(op)
    values, outputs = checked(op, values), None
    if not (info.written_at or op.effectful) and all(r.kind == "view" for r in info.returns):
        impl = chosen(op, info, values)
        if impl is not None and impl.takes_torch(op):
            args, kwargs = info.split(in_torch(op, values))
            outputs = info.unpack(impl.fn(*args, **kwargs))
        elif op._impl("Abstract") or op._impl("Composite"):
            outputs = _by_abstract_impl(op, values)
    if outputs is None:
        raise UnsupportedError(
            f"{op.name} returns a view. torch.func and forward mode take such an op only if it "
            "does nothing else, and has a kernel in torch or an Abstract impl that returns that "
            "view, with no reversed axis. Let it return a copy."
        )
    return outputs


def _by_abstract_impl(op: Op, values: list[Any]) -> list[Any] | None:
    device, tensors = device_of(main_device(info_of(op), values)), leaves(values, torch.Tensor)
    likes = [abstract_tensor([*map(int, x.shape)], numpy_dtype(x.dtype), device) for x in tensors]
    results, aliases = infer(op, info_of(op), in_numpy(replaced(values, likes)), device)
    if any(path is None or any(map(reverses, path)) for *_, path in aliases):
        return None
    bases = dict(zip(map(id, likes), tensors, strict=True))
    views = {id(view): follow(bases[id(base)], path or ())[...] for view, base, path in aliases}
    return map_leaves(lambda result: views[id(result)], results, Tensor)  # type: ignore[no-any-return]
