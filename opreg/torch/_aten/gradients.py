"""Ways to give a result opreg's gradient, where ATen's is another or is missing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from opreg._errors import GradientError
from opreg.torch import _private
from opreg.torch._aten.asserting import check

_PLAIN: Final = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is on."""
    return bool(_private.in_functorch()) or _private.in_dual_level()


def is_traced(*tensors: Tensor) -> bool:
    return (
        any(type(x) not in _PLAIN for x in tensors)
        or _private.has_proxy_mode()
        or _private.is_jit_tracing()
    )


def _needs_grad(tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def may_be_differentiated(*tensors: Tensor) -> bool:
    """False only where the steps that mend a gradient are sure to be in vain."""
    return _needs_grad(tensors) or is_transformed() or is_traced(*tensors)


def zero_with_gradient(x: Tensor) -> Tensor:
    """0.0, with the gradient of `x` where that is finite. Subtracting it changes no value."""
    finite = torch.where(x.isfinite(), x, 0)
    return finite - finite.detach()


def with_gradient(value: Tensor, carrier: Tensor) -> Tensor:
    """`value`, with the gradient of `carrier`: a less exact way to compute it."""
    return value - zero_with_gradient(-carrier)


class _Undetermined(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, source: Tensor, message: str) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.message = inputs[2]
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check(~(grad.abs() > 0), GradientError, ctx.message)
        return None, torch.zeros_like(ctx.saved_tensors[0]), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return torch.full_like(ctx.saved_tensors[0], torch.nan)


def with_refused_backward(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`value`, from which a backward to any of `sources` raises, also in an exported program.

    That keeps no trace of a Function, so this goes through an ATen op that has no derivative.
    """
    value = value.detach()
    empties = [x[None][:0].real.float().sum() for x in sources if is_inexact(x)]
    if not (empties and is_inexact(value)):
        return value
    zero = torch.floor_divide(torch.stack([x.to(value.device) for x in empties]).sum(), 1)
    return torch.where(zero == 0, value, zero.to(value.dtype))


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def refusing_gradient(value: Tensor, source: Tensor, message: str) -> Tensor:
    """A `value` that has no derivative by `source`. ATen would take that for zero."""
    if torch.compiler.is_exporting():
        return with_refused_backward(value, [source])
    if not may_be_differentiated(source):
        return value
    return _Undetermined.apply(value, source, message)  # type: ignore[no-any-return,no-untyped-call]


class _Recomputed(torch.autograd.Function):
    """Leaves a plain backward to the kernel, and takes a recorded one through the formula."""

    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Tensor], result: Tensor, *inputs: Any) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, grad, *[None] * len(needs)
        # Views, so that an input which is given twice, or made from another, counts once each time.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
        grads = iter(torch.autograd.grad(ctx.formula(*inputs), wanted, grad, create_graph=True))
        return None, None, *[next(grads) if need else None for need in needs]


def fused(kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`kernel(*inputs)`, with the further derivatives of `formula`, which computes the same.

    Those of ATen's fused layers are missing, or wrong: they take saved statistics for constants.
    """
    if is_transformed():
        return formula(*inputs)
    result, tensors = kernel(*inputs), [x for x in inputs if x is not None]
    if not _needs_grad(tensors) or is_traced(*tensors):
        return result
    return _Recomputed.apply(formula, result, *inputs)  # type: ignore[no-any-return,no-untyped-call]
