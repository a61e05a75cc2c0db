"""A tensor with the values of one tensor and the derivatives of another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from opreg.torch import _private
from opreg.torch._aten.gradients import is_inexact


def may_differentiate(tensors: Iterable[torch.Tensor]) -> bool:
    """A batch of torch.func hides whether its elements need a gradient."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return bool(_private.in_functorch() or _private.in_dual_level())


def graft(value: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
    """`value` itself if there is no derivative to give it, and else a new tensor."""
    value = value.detach()
    if not is_inexact(carrier):
        return value
    if torch.compiler.is_exporting():
        # A program may be trained, whatever the examples and the grad mode of its export, and it
        # keeps no trace of a Function. Subtracting 0.0 changes no bit.
        shifted = value - (carrier.detach() - carrier)
        others = torch.where(carrier == value, carrier, value)
        return torch.where(carrier.isfinite(), shifted, others)
    if not may_differentiate([carrier]):
        return value
    return _Graft.apply(value, carrier)  # type: ignore[no-any-return, no-untyped-call]


def graft_view(view: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
    """It keeps the memory of `view`, and PyTorch refuses a write to it on the tape."""
    if torch.compiler.is_exporting() or _private.in_functorch() or _private.in_dual_level():
        return graft(view, carrier)
    return _GraftView.apply(view, carrier)  # type: ignore[no-any-return, no-untyped-call]


class _Graft(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: torch.Tensor) -> torch.Tensor:
        return tangent.clone()


class _GraftView(_Graft):
    @staticmethod
    def forward(value: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
        return value.view_as(value)
