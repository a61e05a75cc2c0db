"""The layers of `opreg._nn`. As there, each computes in float32 or wider and rounds once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._core.accumulation import working_dtype
from opreg._errors import RequirementError
from opreg._nn.convolutions import pool_axes
from opreg._nn.norms import per_channel
from opreg._nn.products import _shared_by
from opreg._ops.pointwise import kind
from opreg._ops.reductions import lowest
from opreg.jax._lax.checks import insist
from opreg.jax._lax.numerics import Function, cast, divide, fence, slopes, where, with_jvp
from opreg.jax._lax.products import dot, wide_dot
from opreg.jax._lax.ranges import known
from opreg.jax._lax.table import RULES


def _layer(name: str) -> Callable[[Function], Function]:
    def register(fn: Function) -> Function:
        def rule(x: Any, *rest: Any) -> Any:
            def prepared(each: Any) -> Any:
                is_float = hasattr(each, "shape") and kind(each.dtype) == "f"
                return fence(cast(each, working_dtype(x.dtype))) if is_float else each

            return cast(fn(*map(prepared, (x, *rest))), x.dtype)

        RULES.rule(f"opreg::{name}")(rule)
        return fn

    return register


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


_layer("relu")(lambda x: where(x <= 0, 0, x))
_layer("sigmoid")(
    # JAX's slope has `1 - out` in it, which is 0 long before the true one is.
    slopes(lambda t, out, x: t * (out * lax.logistic(-x)))(lambda x: lax.logistic(x))
)


@_layer("gelu")
def _gelu(x: Any, approximate: bool) -> Any:
    if approximate:
        bend = lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        bend = lax.erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + bend)


def _largest(x: Any, axis: int) -> Any:
    return jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=-math.inf)


@_layer("softmax")
def _softmax(x: Any, axis: int) -> Any:
    weights = lax.exp(x - _largest(x, axis))
    return weights / jnp.sum(weights, axis, keepdims=True)


@_layer("log_softmax")
def _log_softmax(x: Any, axis: int) -> Any:
    shifted = x - _largest(x, axis)
    return shifted - lax.log(jnp.sum(lax.exp(shifted), axis, keepdims=True))


def _mean(x: Any, ndim: int) -> Any:
    # An exact quotient, so that equal elements have no deviation for a tiny `eps` to magnify.
    total = jnp.sum(x, tuple(range(-ndim, 0)), keepdims=True)
    return divide(total, math.prod(x.shape[-ndim:]))


@_layer("rms_norm")
def _rms_norm(x: Any, weight: Any, ndim: int, eps: Any) -> Any:
    return _affine(x * lax.rsqrt(_mean(x * x, ndim) + jnp.asarray(eps, x.dtype)), weight, None)


@_layer("layer_norm")
def _layer_norm(x: Any, weight: Any, bias: Any, ndim: int, eps: Any) -> Any:
    return _affine(_rms_norm(x - _mean(x, ndim), None, ndim, eps), weight, bias)


@_layer("group_norm")
def _group_norm(x: Any, weight: Any, bias: Any, groups: int, eps: Any) -> Any:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    unit = _layer_norm(grouped, None, None, 1, eps).reshape(x.shape)
    return _affine(unit, per_channel(weight, x.ndim), per_channel(bias, x.ndim))


@_layer("batch_norm")
def _batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: Any) -> Any:
    scale = _affine(lax.rsqrt(variance + jnp.asarray(eps, x.dtype)), weight, None)
    centred = x - per_channel(mean, x.ndim)
    return _affine(centred, per_channel(scale, x.ndim), per_channel(bias, x.ndim))


@RULES.rule("opreg::linear")
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    contract = partial(lax.dot_general, dimension_numbers=(((x.ndim - 1,), (1,)), ((), ())))
    rows = wide_dot(
        x, weight, contract, x.dtype if x.dtype == weight.dtype else working_dtype(x.dtype)
    )
    return cast(rows if bias is None else rows + cast(bias, rows.dtype), x.dtype)


@RULES.rule("opreg::grouped_linear")
def _grouped_linear(x: Any, weight: Any, ends: Any) -> Any:
    """No shape may depend on `ends`, so each group takes all rows, with zeros for the others'."""
    data, size = known(ends), x.shape[0]
    ends = cast(ends, np.dtype(np.int64))
    read = ends if data is None else data
    is_valid = (read[:-1] <= read[1:]).all() & ((read >= 0) & (read <= size)).all()
    insist(is_valid, RequirementError, f"`ends` must not fall, and must lie from 0 to {size}.")
    rows, dtype = jnp.arange(size)[:, None], working_dtype(x.dtype)
    own = ((rows >= jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])) & (rows < ends)).T
    parts = where(own[..., None], cast(x, dtype), 0)
    products = dot(parts, jnp.swapaxes(weight, 1, 2), jnp.matmul, dtype)
    return cast(jnp.sum(where(own[..., None], products, 0), 0), x.dtype)


def _for_each_head(query: Any, x: Any) -> Any:
    count = _shared_by(query, x)
    return x if count == 1 else jnp.repeat(x, count, -3)


@_layer("attention")
def _attention(query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: Any) -> Any:
    matmul = partial(dot, contract=jnp.matmul, dtype=query.dtype)
    keys = jnp.swapaxes(_for_each_head(query, key), -1, -2)
    scores = matmul(query * jnp.asarray(scale, query.dtype), keys)
    if causal:
        scores = where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -math.inf)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    top = _largest(scores, -1)
    blind = top == -math.inf
    weights = lax.exp(scores - where(blind, 0, top))
    total = where(blind, 1, jnp.sum(weights, -1, keepdims=True))
    return matmul(weights, _for_each_head(query, value)) / total


def _convolve(x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    result = dot(x, weight, partial(lax.conv_general_dilated, **options), x.dtype)
    return _affine(result, None, per_channel(bias, x.ndim))


@_layer("convolution")
def _convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    return _convolve(
        x,
        weight,
        bias,
        window_strides=stride,
        padding=[(each, each) for each in padding],
        rhs_dilation=dilation,
        feature_group_count=groups,
    )


@_layer("transposed_convolution")
def _transposed_convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, extra, groups = options
    channels, outputs, *taps = weight.shape
    grouped = weight.reshape(groups, channels // groups, outputs, *taps)
    turned = jnp.swapaxes(grouped, 1, 2).reshape(groups * outputs, channels // groups, *taps)
    margins = [(k - 1) * d - p for k, d, p in zip(taps, dilation, padding, strict=True)]
    return _convolve(
        x,
        jnp.flip(turned, tuple(range(2, x.ndim))),
        bias,
        window_strides=[1] * len(taps),
        padding=[(margin, margin + more) for margin, more in zip(margins, extra, strict=True)],
        lhs_dilation=stride,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )


def _better(one: Any, other: Any) -> Any:
    """Of two pairs of a value and its place: the first NaN, or else the first of the largest."""
    (x, i), (y, j) = one, other
    ties = (x == y) | ((x != x) & (y != y))
    wins = where(ties, i < j, (x > y) | (x != x))
    return where(wins, x, y), where(wins, i, j)


@_layer("max_pool")
def _max_pool(x: Any, kernel: Any, *options: Any) -> Any:
    axes, least = pool_axes(x, kernel, *options), lowest(x.dtype)
    lead, ones = x.shape[: -len(axes)], [1] * (x.ndim - len(axes))
    padding = [(0, 0, 0)] * len(lead) + [(a.padding, a.padding_after, 0) for a in axes]
    slide = partial(
        lax.reduce_window,
        window_dimensions=[*ones, *kernel],
        window_strides=[*ones, *[a.stride for a in axes]],
        padding="VALID",
        window_dilation=[*ones, *[a.dilation for a in axes]],
    )
    windows = (..., *[slice(a.windows) for a in axes])

    def pool(x: Any) -> Any:
        best = slide(fence(x), least, lax.max)
        if kind(x.dtype) == "f":  # Over a large array, XLA's maximum skips a NaN.
            best = where(jnp.isnan(slide(abs(x), np.zeros((), x.dtype), lax.add)), math.nan, best)
        return best[windows]

    def jvp(result: Any, arrays: Any, tangents: Any) -> Any:
        """JAX's own has no dilation, and no derivative of higher order."""
        x = lax.stop_gradient(arrays[0])
        area = math.prod(x.shape[len(lead) :])
        places = jnp.broadcast_to(lax.iota(np.int32, area).reshape(x.shape[len(lead) :]), x.shape)
        best = slide((x, places), (least, np.int32(area)), _better)[1][windows]
        flat = best.reshape(*lead, math.prod(a.windows for a in axes))
        rows = tangents[0].reshape(*lead, area)
        return jnp.take_along_axis(rows, flat, -1, mode="clip").reshape(result.shape)

    return with_jvp(pool, jvp)(lax.pad(x, least, padding))
