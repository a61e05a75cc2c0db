"""The residual add and the RMS norm after it, in one pass."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opreg

from .checks import check_apart, check_mixed_floats, check_shape, wide
from .launch import block, launch, triton_impl


@opreg.custom_op("llm_kernels::add_rms_norm", mutates_args=["x", "residual"])
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    """Adds `x` to `residual`, and overwrites `x` with the norm of that sum along the last axis."""
    _check(x, residual, weight, eps)
    _check_memory(x, residual, weight)
    unit, _ = _normalize(residual.add_(x), eps)
    x.copy_(unit * weight)


def _normalize(total: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = total.to(wide(total.dtype))
    scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    return total * scale, scale


@add_rms_norm.impl_abstract
def _check(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    check_mixed_floats("add_rms_norm", x=x, residual=residual, weight=weight)
    check_shape("add_rms_norm", ["width"], weight=weight)
    check_shape("add_rms_norm", [*x.shape[:-1], *weight.shape], x=x, residual=residual)


def _check_memory(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    check_apart("add_rms_norm", [x], residual=residual)
    check_apart("add_rms_norm", [x, residual], weight=weight)


# It saves the old values, not the new residual, which the next layer overwrites.
@add_rms_norm.impl("Autograd", saves=["x", "residual", "weight"])
def _(ctx: Any, grad_x: Tensor, grad_residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, residual, weight = ctx.inputs.x, ctx.inputs.residual, ctx.inputs.weight
    unit, scale = _normalize((x + residual).to(residual.dtype), ctx.inputs.eps)
    grad_unit = grad_x.to(unit.dtype) * weight
    through_norm = scale * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
    grad_total = through_norm + grad_residual
    grad_weight = (grad_x * unit).sum_to_size(weight.shape)
    return grad_total.to(x.dtype), grad_total.to(residual.dtype), grad_weight.to(weight.dtype)


@triton.jit
def add_rms_norm_row(x, residual, weight, width, eps, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x + at, inside, 0).to(WIDE) + tl.load(residual + at, inside, 0).to(WIDE)
    # The norm is that of the rounded sum, as it is without fusion.
    rounded = total.to(residual.dtype.element_ty)
    tl.store(residual + at, rounded, inside)
    total = rounded.to(WIDE)
    unit = total / tl.sqrt(tl.sum(total * total) / width + eps)
    tl.store(x + at, unit * tl.load(weight + columns, inside, 0).to(WIDE), inside)


@triton_impl(add_rms_norm, contiguous=True)
def in_triton(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check(x, residual, weight, eps)
    _check_memory(x, residual, weight)
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    launch(add_rms_norm_row, rows, x, residual, weight, width, eps, BLOCK=block(width))
