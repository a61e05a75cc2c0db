"""The write into a paged key-value cache. Its CPU kernel is in cache.cpp."""

from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opreg

from .checks import FLOATS, check_apart, check_dtype, check_shape, check_values
from .launch import block, launch, triton_impl

PADDING = -1


@opreg.custom_op("llm_kernels::write_cache", mutates_args=["key_cache", "value_cache"])
def write_cache(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor
) -> None:
    """Copies each token's key and value to its slot, which is `page * page_size + offset`.

    The caches are [pages, page_size, heads, head_size], and `key` and `value` are
    [tokens, heads, head_size]. A token whose slot is -1 is padding, and is not written.
    """
    _check(key_cache, value_cache, key, value, slots)
    check_apart("write_cache", [key_cache, value_cache], key=key, value=value, slots=slots)
    _check_slots(key_cache, slots)
    real, page_size = slots != PADDING, key_cache.shape[1]
    at = slots[real] // page_size, slots[real] % page_size
    key_cache[at], value_cache[at] = key[real], value[real]


@write_cache.impl_abstract
def _check(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor
) -> None:
    op = "write_cache"
    check_dtype(op, FLOATS, key_cache=key_cache, value_cache=value_cache, key=key, value=value)
    check_dtype(op, ["int64"], slots=slots)
    check_shape(op, ["pages", "page_size", "heads", "head_size"], key_cache=key_cache)
    check_shape(op, key_cache.shape, value_cache=value_cache)
    check_shape(op, ["tokens"], slots=slots)
    check_shape(op, [*slots.shape, *key_cache.shape[2:]], key=key, value=value)


def _check_slots(cache: Tensor, slots: Tensor) -> None:
    check_values(
        (slots >= PADDING) & (slots < cache.shape[0] * cache.shape[1]),
        "write_cache: a slot is outside the cache. Add pages, or mark padding with -1.",
    )
    # On a GPU, two writes to one slot would race.
    ordered = slots.sort().values
    check_values(
        (ordered[1:] != ordered[:-1]) | (ordered[1:] == PADDING),
        "write_cache: two tokens have the same slot. Give each its own, or mark padding with -1.",
    )


@write_cache.impl("Autograd", saves=["slots"])
def _(ctx: Any, grad_key_cache: Tensor, grad_value_cache: Tensor) -> tuple[Tensor | None, ...]:
    slots, grads = ctx.inputs.slots, (grad_key_cache, grad_value_cache)
    # Padding reads the row of zeros at the end.
    rows = [torch.nn.functional.pad(g.flatten(0, 1), (0, 0, 0, 0, 0, 1))[slots] for g in grads]
    caches, zeros = [g.clone() for g in grads], torch.zeros_like(rows[0])
    write_cache(*caches, zeros, zeros, slots)  # What was overwritten has no gradient.
    return *caches, *rows, None


opreg.load_inline("llm_kernels", Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8"))


@triton.jit
def write_token(
    rows,
    row_strides,
    cache,
    cache_strides,
    slots,
    page_size,
    heads,
    head_size,
    WIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    head = tl.arange(0, HEADS).to(tl.int64)[:, None]
    i = tl.arange(0, HEAD_SIZE).to(tl.int64)[None, :]
    inside = (head < heads) & (i < head_size)
    source = rows + token * row_strides[0] + head * row_strides[1] + i * row_strides[2]
    if slot >= 0:
        start = cache + slot // page_size * cache_strides[0] + slot % page_size * cache_strides[1]
        target = start + head * cache_strides[2] + i * cache_strides[3]
        tl.store(target, tl.load(source, inside), inside)


# It follows strides, so that a cache which is a slice of a larger pool is never copied.
@triton_impl(write_cache)
def in_triton(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor
) -> None:
    _check(key_cache, value_cache, key, value, slots)
    check_apart("write_cache", [key_cache, value_cache], key=key, value=value, slots=slots)
    _check_slots(key_cache, slots)
    slots, (_, page_size, heads, head_size) = slots.contiguous(), key_cache.shape
    sizes = page_size, heads, head_size
    blocks = {"HEADS": block(heads), "HEAD_SIZE": block(head_size)}
    for rows, cache in ((key, key_cache), (value, value_cache)):
        tensors = rows, rows.stride(), cache, cache.stride(), slots
        launch(write_token, len(slots), *tensors, *sizes, **blocks)
