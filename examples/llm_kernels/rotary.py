"""The rotary position embedding, in place."""

from typing import Any

import numba
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

import opreg

from .checks import check_apart, check_mixed_floats, check_shape, wide
from .launch import block, launch, triton_impl


@opreg.custom_op("llm_kernels::rotary_embedding", mutates_args=["query", "key"])
def rotary_embedding(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotates each pair of elements `i` and `i + half` of every head by its token's angle `i`.

    `query` and `key` are [tokens, heads, 2 * half], and `cos` and `sin` are [tokens, half].
    """
    _check(query, key, cos, sin)
    check_apart("rotary_embedding", [query, key], cos=cos, sin=sin)
    for x in (query, key):
        x.copy_(_rotated(x, cos, sin))


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    x, half = x.to(wide(x.dtype)), x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = _halves(x), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


@rotary_embedding.impl_abstract
def _check(query: Any, key: Any, cos: Any, sin: Any) -> None:
    check_mixed_floats("rotary_embedding", query=query, key=key, cos=cos, sin=sin)
    check_shape("rotary_embedding", ["tokens", "half"], cos=cos)
    check_shape("rotary_embedding", cos.shape, sin=sin)
    tokens, half = cos.shape
    check_shape("rotary_embedding", [tokens, "heads", 2 * half], query=query, key=key)


@rotary_embedding.impl("Autograd", saves=["query", "key", "cos", "sin"])
def _(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.inputs.cos, ctx.inputs.sin
    grad_cos = grad_sin = None
    if ctx.needs_grad.cos or ctx.needs_grad.sin:
        a, b = _halves(torch.cat([ctx.inputs.query, ctx.inputs.key], 1))
        grad_a, grad_b = _halves(torch.cat([grad_query, grad_key], 1))
        grad_cos = (grad_a * a + grad_b * b).sum(1).to(cos.dtype)
        grad_sin = (grad_b * a - grad_a * b).sum(1).to(sin.dtype)
    return _rotated(grad_query, cos, -sin), _rotated(grad_key, cos, -sin), grad_cos, grad_sin


@numba.njit(nogil=True)
def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    half = cos.shape[1]
    for token in range(x.shape[0]):
        for head in range(x.shape[1]):
            for i in range(half):
                a, b = x[token, head, i], x[token, head, i + half]
                x[token, head, i] = a * cos[token, i] - b * sin[token, i]
                x[token, head, i + half] = b * cos[token, i] + a * sin[token, i]


def _numba_has_the_dtypes(*arrays: np.ndarray) -> bool:
    return all(array.dtype in (np.float32, np.float64) for array in arrays)


@rotary_embedding.impl("CPU", when=_numba_has_the_dtypes, arrays="numpy")
def in_numba(query: np.ndarray, key: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    _check(query, key, cos, sin)
    check_apart("rotary_embedding", [query, key], cos=cos, sin=sin)
    for x in (query, key):
        _rotate(x, cos, sin)


@triton.jit
def rotate_token(
    x,
    x_strides,
    cos,
    sin,
    heads,
    half,
    WIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS).to(tl.int64)[:, None]
    i = tl.arange(0, HALF).to(tl.int64)[None, :]
    c = tl.load(cos + token * half + i, i < half, 0).to(WIDE)
    s = tl.load(sin + token * half + i, i < half, 0).to(WIDE)
    inside = (head < heads) & (i < half)
    start = x + token * x_strides[0] + head * x_strides[1]
    first, second = start + i * x_strides[2], start + (i + half) * x_strides[2]
    a, b = tl.load(first, inside, 0).to(WIDE), tl.load(second, inside, 0).to(WIDE)
    tl.debug_barrier()  # Where threads share an element, each must have read it before it changes.
    tl.store(first, a * c - b * s, inside)
    tl.store(second, b * c + a * s, inside)


# It follows strides, as the query and the key are often slices of one projection.
@triton_impl(rotary_embedding)
def in_triton(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
    _check(query, key, cos, sin)
    check_apart("rotary_embedding", [query, key], cos=cos, sin=sin)
    (tokens, half), angles = cos.shape, (cos.contiguous(), sin.contiguous())
    for x in (query, key):
        heads = x.shape[1]
        blocks = {"HEADS": block(heads), "HALF": block(half)}
        launch(rotate_token, tokens, x, x.stride(), *angles, heads, half, **blocks)
