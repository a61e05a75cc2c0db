"""Cross-entropy that never stores the softmax: its backward is a kernel that recomputes it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opreg

from .checks import FLOATS, check_dtype, check_shape, check_values, wide
from .launch import block, launch, triton_impl

MAX_BLOCK = 4096


@opreg.custom_op("llm_kernels::cross_entropy")
def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    """The loss and the log-sum-exp of each row of `logits`, in float32 or wider.

    `logits` is [tokens, vocabulary]. A token whose target is `ignore_index` has a loss of 0.
    """
    loss, lse = _empty_results(logits, target, ignore_index)
    _check_targets(logits, target, ignore_index)
    counted = target != ignore_index
    chosen = logits.gather(1, target.where(counted, 0)[:, None])[:, 0]
    lse.copy_(logits.to(lse.dtype).logsumexp(1))
    return loss.copy_((lse - chosen).where(counted, 0)), lse


# An op, so that the backward too finds the kernel for its device.
@opreg.custom_op("llm_kernels::cross_entropy_backward")
def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    grad_loss: Tensor,
    grad_lse: Tensor,
    ignore_index: int,
) -> Tensor:
    """The gradient of `logits`, from those of both results of `cross_entropy`."""
    out = _empty_gradient(logits, target, lse, grad_loss, grad_lse, ignore_index)
    grad_loss = grad_loss.where(target != ignore_index, 0)[:, None]
    is_target = torch.arange(logits.shape[1], device=logits.device) == target[:, None]
    softmax = torch.exp(logits - lse[:, None])
    return out.copy_(softmax * (grad_loss + grad_lse[:, None]) - grad_loss.where(is_target, 0))


@cross_entropy.impl("Autograd", saves=["logits", "target", 1])
def _(ctx: Any, grad_loss: Tensor, grad_lse: Tensor) -> tuple[Tensor, None]:
    saved = ctx.inputs.logits, ctx.inputs.target, ctx.outputs[1]
    return cross_entropy_backward(*saved, grad_loss, grad_lse, ctx.inputs.ignore_index), None


def _check(op: str, logits: Tensor, target: Tensor) -> None:
    check_dtype(op, FLOATS, logits=logits)
    check_dtype(op, ["int64"], target=target)
    check_shape(op, ["tokens", "vocabulary"], logits=logits)
    check_shape(op, logits.shape[:1], target=target)
    if logits.shape[1] == 0:
        raise ValueError(f"{op}: logits must have at least one column.")


def _check_targets(logits: Tensor, target: Tensor, ignore_index: int) -> None:
    check_values(
        ((target >= 0) & (target < logits.shape[1])) | (target == ignore_index),
        "cross_entropy: a target is outside the vocabulary. Mark padding with ignore_index.",
    )


@cross_entropy.impl_abstract
def _empty_results(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    _check("cross_entropy", logits, target)
    loss = logits.new_empty(target.shape, dtype=wide(logits.dtype))
    return loss, torch.empty_like(loss)


@cross_entropy_backward.impl_abstract
def _empty_gradient(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    grad_loss: Tensor,
    grad_lse: Tensor,
    ignore_index: int,
) -> Tensor:
    op, rows = "cross_entropy_backward", {"lse": lse, "grad_loss": grad_loss, "grad_lse": grad_lse}
    _check(op, logits, target)
    check_dtype(op, ["float64" if logits.dtype == torch.float64 else "float32"], **rows)
    check_shape(op, target.shape, **rows)
    return logits.new_empty(logits.shape)


@triton.jit
def cross_entropy_row(
    logits,
    target,
    loss,
    lse,
    ignore_index,
    WIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row, columns = logits + token * VOCABULARY, tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], float("-inf"), WIDE)
    for start in range(0, VOCABULARY, BLOCK):
        inside = start + columns < VOCABULARY
        values = tl.load(row + start + columns, inside, 0).to(WIDE)
        peaks = tl.where(inside & (values > peaks), values, peaks)
    peak = tl.max(peaks)
    shift = tl.where(tl.abs(peak) == float("inf"), 0, peak)  # Infinity less itself would be NaN.
    sums = tl.zeros([BLOCK], WIDE)
    for start in range(0, VOCABULARY, BLOCK):
        inside = start + columns < VOCABULARY
        values = tl.load(row + start + columns, inside, 0).to(WIDE)
        sums += tl.exp(tl.where(inside, values - shift, float("-inf")))
    total = shift + tl.log(tl.sum(sums))
    wanted = tl.load(target + token)
    counted = wanted != ignore_index
    chosen = tl.load(row + wanted, counted, 0).to(WIDE)
    tl.store(lse + token, total)
    tl.store(loss + token, tl.where(counted, total - chosen, 0))


@triton_impl(cross_entropy, contiguous=True)
def in_triton(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    loss, lse = _empty_results(logits, target, ignore_index)
    _check_targets(logits, target, ignore_index)
    tensors = logits, target, loss, lse
    launch(cross_entropy_row, len(logits), *tensors, ignore_index, **_constants(logits))
    return loss, lse


@triton.jit
def cross_entropy_backward_row(
    logits,
    target,
    lse,
    grad_loss,
    grad_lse,
    out,
    ignore_index,
    WIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    wanted, total = tl.load(target + token), tl.load(lse + token)
    of_loss = tl.where(wanted != ignore_index, tl.load(grad_loss + token), 0)
    of_total = of_loss + tl.load(grad_lse + token)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at, inside = token * VOCABULARY + columns, columns < VOCABULARY
        values = tl.load(logits + at, inside, 0).to(WIDE)
        softmax = tl.exp(tl.where(inside, values - total, 0))
        tl.store(out + at, softmax * of_total - tl.where(columns == wanted, of_loss, 0), inside)


@triton_impl(cross_entropy_backward, contiguous=True)
def backward_in_triton(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    grad_loss: Tensor,
    grad_lse: Tensor,
    ignore_index: int,
) -> Tensor:
    tensors = logits, target, lse, grad_loss, grad_lse
    out, constants = _empty_gradient(*tensors, ignore_index), _constants(logits)
    launch(cross_entropy_backward_row, len(logits), *tensors, out, ignore_index, **constants)
    return out


def _constants(logits: Tensor) -> dict[str, int]:
    return {"VOCABULARY": logits.shape[1], "BLOCK": min(block(logits.shape[1]), MAX_BLOCK)}
