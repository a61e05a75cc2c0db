"""The activation of a gated MLP."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opreg

from .checks import FLOATS, check_dtype, check_shape, wide
from .launch import launch, triton_impl

BLOCK = 2048


@opreg.custom_op("llm_kernels::silu_mul")
def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, rounded once."""
    out = _empty_result(gate, up)
    return out.copy_(torch.nn.functional.silu(gate.to(wide(gate.dtype))) * up)


@silu_mul.impl_abstract
def _empty_result(gate: Tensor, up: Tensor) -> Tensor:
    check_dtype("silu_mul", FLOATS, gate=gate, up=up)
    check_shape("silu_mul", gate.shape, up=up)
    return gate.new_empty(gate.shape)


@silu_mul.impl("Autograd", saves=["gate", "up"])
def _(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    gate = ctx.inputs.gate.to(wide(grad.dtype))
    sigmoid = torch.sigmoid(gate)
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    return (slope * grad * ctx.inputs.up).to(grad.dtype), (gate * sigmoid * grad).to(grad.dtype)


@triton.jit
def silu_mul_block(gate, up, out, count, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    g = tl.load(gate + at, inside, 0).to(WIDE)
    tl.store(out + at, g / (1 + tl.exp(-g)) * tl.load(up + at, inside, 0).to(WIDE), inside)


@triton_impl(silu_mul, contiguous=True)
def in_triton(gate: Tensor, up: Tensor) -> Tensor:
    out = _empty_result(gate, up)
    launch(silu_mul_block, triton.cdiv(out.numel(), BLOCK), gate, up, out, out.numel(), BLOCK=BLOCK)
    return out
