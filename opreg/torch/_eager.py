"""A call on real tensors that nothing traces. It goes around PyTorch's dispatcher."""

from __future__ import annotations

from typing import Any, Final

import torch

from opreg._autograd.tape import functional_outputs
from opreg._core import Op
from opreg._core.roles import Roles, leaves, map_leaves
from opreg._errors import GradientError
from opreg.torch._gradients import differentiate, needs_tape, protected, saved_by
from opreg.torch._kernels import run, torch_tensors

_autograd: Final = torch._C._autograd
_ORDINARY_VIEW: Final = _autograd.CreationMeta.DEFAULT


def call(op: Op, roles: Roles, values: list[Any], tensors: list[torch.Tensor]) -> Any:
    if not needs_tape(op, tensors):
        return run(op, roles, values)
    if roles.written_at:
        return _write_on_tape(op, roles, values)
    outputs = differentiate(op, values, lambda: roles.unpack(run(op, roles, values)))
    if roles.has_views:
        _allow_writes(outputs, tensors)
    return roles.pack(outputs)


def _write_on_tape(op: Op, roles: Roles, values: list[Any]) -> Any:
    """The kernel writes in place. Then each written tensor takes its new value's history."""
    written = torch_tensors(values, roles.written_at)
    for tensor in written:
        _check_target(op, tensor)
    results: list[Any] = []

    def compute() -> list[Any]:
        result = run(op, roles, values)
        results.extend(roles.unpack(result))
        outputs = functional_outputs(roles, values, result)
        for i in range(len(outputs) - len(roles.written_at), len(outputs)):
            new_value = torch.Tensor.clone if i in saved_by(op) else torch.Tensor.detach
            outputs[i] = map_leaves(new_value, outputs[i], torch.Tensor)
        return outputs

    outputs = differentiate(op, protected(op, roles, values), compute)
    count = len(outputs) - len(roles.written_at)
    _allow_writes(outputs[:count], torch_tensors(values, roles.tensor_at))
    for tensor, new in zip(written, leaves(outputs[count:], torch.Tensor), strict=True):
        if new.requires_grad or tensor.requires_grad:
            OpregWrite.apply(tensor, new)
    own = iter(outputs)
    pairs = zip(results, roles.returns, strict=True)
    return roles.pack([result if role.kind == "written" else next(own) for result, role in pairs])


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
