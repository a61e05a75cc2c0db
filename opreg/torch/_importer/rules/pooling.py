"""Pooling, and the passage between images and their windows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import opreg.numpy as xp
from opreg import _nn as nn
from opreg._core.accumulation import as_dtype
from opreg._nn.convolutions import lowest, pool_axes, taps_of
from opreg._nn.defining import held
from opreg._nn.windows import axes_of, fold, unfold
from opreg._ops import gather
from opreg._symbolic import same
from opreg.torch._importer.rules.layers import per_axis
from opreg.torch._importer.rules.table import Cast, rule


def along(values: Any, axis: int) -> Any:
    """`values`, whose last axis is then at the negative `axis`."""
    return values[(..., *[None] * (-axis - 1))]


def _window(rank: int, kernel: Any, stride: Any, *others: Any) -> list[Any]:
    return [per_axis(each, rank) for each in (kernel, stride or kernel, *others)]


def _max_pool(rank: int, x: Any, *options: Any) -> Any:
    return nn.MAX_POOL(x, *_window(rank, *options[:-1]), options[-1])


def _max_pool_with_indices(rank: int, x: Any, *options: Any) -> Any:
    axes = pool_axes(x, *_window(rank, *options[:-1]), options[-1])
    sizes = x.shape[-rank:]
    places = taps_of(xp.arange(math.prod(sizes)).reshape(sizes), axes, -1)
    result, taps = _max_pool(rank, x, *options), taps_of(held(x), axes, lowest(x.dtype))
    # PyTorch takes the first of equal elements, but the last of several NaNs.
    wins = (taps == xp.expand_dims(held(result), -rank - 1)) & (places >= 0)
    first = xp.min(xp.where(wins, places, math.prod(sizes)), -rank - 1)
    last_nan = xp.max(xp.where(taps != taps, places, -1), -rank - 1)
    return result, xp.where(last_nan >= 0, last_nan, first)


def _average_pool(rank: int, x: Any, *options: Any) -> Any:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = (*options, None)[:6]
    axes = pool_axes(x, *_window(rank, kernel, stride, padding, 1), ceil_mode)
    total = xp.sum(taps_of(x, axes, 0), -rank - 1)
    if divisor is None:
        divisor = 1
        for axis, a in enumerate(axes, -rank):
            starts = xp.arange(a.windows) * a.stride - a.padding
            edge = a.padding if counts_padding else 0
            count = xp.minimum(starts + a.kernel, a.size + edge) - xp.maximum(starts, -edge)
            divisor = divisor * along(as_dtype(count, x.dtype), axis)
    return total / divisor


def _adaptive_taps(x: Any, axis: int, count: Any, fill: Any) -> tuple[Any, Any]:
    """`x` with `axis` as (windows, taps), where `fill` lengthens the short; the taps of each."""
    size, windows = x.shape[axis], xp.arange(count)
    starts, ends = windows * size // count, ((windows + 1) * size + count - 1) // count
    places = starts[:, None] + xp.arange((size + count - 1) // count + 1)
    taps = xp.take(x, xp.minimum(places, size - 1), axis)
    return xp.where(along(places < ends[:, None], axis), taps, fill), ends - starts


def _adaptive_average(rank: int, x: Any, sizes: Any) -> Any:
    sizes = per_axis(sizes, rank)
    if all(same(count, 1) for count in sizes):
        return xp.mean(x, tuple(range(-rank, 0)), keepdims=True)
    for axis, count in enumerate(sizes, -rank):
        taps, counts = _adaptive_taps(x, axis, count, 0)
        x = xp.sum(taps, axis) / along(as_dtype(counts, x.dtype), axis)
    return x


@rule("adaptive_max_pool2d")
def _adaptive_max(x: Any, sizes: Any) -> Any:
    height, width = x.shape[-2:]
    places = xp.arange(height * width).reshape(height, width)
    places = xp.broadcast_to(places, x.shape)
    for axis, count in zip((-1, -2), per_axis(sizes, 2)[::-1], strict=True):
        taps = _adaptive_taps(x, axis, count, lowest(x.dtype))[0]
        best = xp.argmax(held(taps), axis, keepdims=True)
        pair = taps, _adaptive_taps(places, axis, count, 0)[0]
        x, places = (xp.squeeze(xp.take_along_axis(each, best, axis), axis) for each in pair)
    return x, places


def _image_axes(sizes: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    return axes_of(per_axis(sizes, 2), *_window(2, kernel, stride, padding, dilation))


@rule("im2col")
def _im2col(x: Any, *options: Any) -> Any:
    a, b = axes = _image_axes(x.shape[-2:], *options)
    depth = x.shape[-3] * a.kernel * b.kernel
    return unfold(x, axes).reshape(*x.shape[:-3], depth, a.windows * b.windows)


@rule("col2im", Cast.WORKING)
def _col2im(x: Any, *options: Any) -> Any:
    a, b = axes = _image_axes(*options)
    shape = gather.with_size(x.shape[:-1], x.ndim - 2, x.shape[-2] // (a.kernel * b.kernel))
    return fold(x.reshape(*shape, a.kernel, b.kernel, a.windows, b.windows), axes)


for _rank in (1, 2):
    rule(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    rule(f"avg_pool{_rank}d", Cast.WORKING)(partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d", Cast.WORKING)(partial(_adaptive_average, _rank))
rule("_adaptive_avg_pool2d", Cast.WORKING)(partial(_adaptive_average, 2))
