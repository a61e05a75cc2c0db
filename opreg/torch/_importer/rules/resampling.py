"""Interpolation and grid sampling. Each is a weighted sum of taps along each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core.accumulation import as_dtype
from opreg._nn.defining import held
from opreg._ops import gather
from opreg._symbolic import sym_and, sym_max, sym_or, sym_where
from opreg.torch._importer.rules.pooling import along
from opreg.torch._importer.rules.table import Cast, Function, rule

_INDEX = np.dtype(np.int64)
_CUBIC = -0.75  # PyTorch's constant of the cubic convolution kernel.
_SOFT_CUBIC = -0.5  # The same, with `antialias`.
# Up to this height plus width, its `nearest` ignores a factor that rounds to 1 or 2 times the size.
_SMALL_IMAGE = 128

Taps = list[tuple[Any, Any]]  # Whole positions, as floats, with their weights.


def _linear_taps(at: Any) -> Taps:
    low = xp.floor(held(at))
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def _near(t: Any, a: float = _CUBIC) -> Any:
    """The cubic kernel at a distance of up to 1."""
    return ((a + 2) * t - (a + 3)) * t * t + 1


def _far(t: Any, a: float = _CUBIC) -> Any:
    return ((a * t - 5 * a) * t + 8 * a) * t - 4 * a


def _cubic_taps(at: Any) -> Taps:
    low = xp.floor(held(at))
    t = at - low
    weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
    return list(zip((low - 1, low, low + 1, low + 2), weights, strict=True))


def _axes(x: Any, sizes: Any, factors: Any) -> list[tuple[int, Any, Any, Any]]:
    """For each spatial axis: its number, its size, its new size, and the old length of a step."""
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        count = math.trunc(size * factors[axis]) if sizes is None else sizes[axis]
        axes.append((axis + 2, size, count, 1 / factors[axis] if factors else size / count))
    return axes[::-1]


def _take(x: Any, at: Any, axis: int) -> Any:
    return gather.take(x, xp.clip(as_dtype(at, _INDEX), 0, x.shape[axis] - 1), axis)


def _nearest(shift: float, x: Any, sizes: Any, factors: Any) -> Any:
    # Which pixel wins at a boundary rests on rounding, so this computes in PyTorch's dtype.
    axes = _axes(x, sizes, factors)
    is_small = len(axes) == 2 and not shift and axes[0][2] + axes[1][2] <= _SMALL_IMAGE
    for axis, size, count, step in axes:
        if factors:
            is_plain = sym_and(is_small, sym_or(count == size, count == 2 * size))
            step = sym_where(is_plain, size / count, step)
        x = _take(x, xp.floor((xp.arange(count, dtype=np.float32) + shift) * step), axis)
    return x


def _smooth(taps: Callable[[Any], Taps], x: Any, sizes: Any, corners: bool, factors: Any) -> Any:
    for axis, size, count, step in _axes(x, sizes, factors):
        counts = xp.arange(count, dtype=x.dtype)
        if corners:
            at = counts * ((size - 1) / xp.maximum(xp.full((), count - 1, x.dtype), 1))
        else:
            at = (counts + 0.5) * step - 0.5
        if taps is _linear_taps:
            at = xp.where(count == size, counts, xp.maximum(at, 0))
        terms = [_take(x, i, axis) * along(weight, axis - x.ndim) for i, weight in taps(at)]
        x = sum(terms[1:], terms[0])
    return x


def _tent(t: Any) -> Any:
    return 1 - t


def _soft_cubic(t: Any) -> Any:
    return xp.where(t < 1, _near(t, _SOFT_CUBIC), _far(t, _SOFT_CUBIC))


def _antialiased(
    kernel: Function, reach: int, x: Any, sizes: Any, corners: bool, factors: Any
) -> Any:
    """Where the image shrinks, `kernel` widens to cover every pixel. It is 0 from `reach` on."""
    for axis, size, count, step in _axes(x, sizes, factors):
        if corners:
            step = sym_where(count > 1, (size - 1) / sym_max(count - 1, 1), 0.0)
        width = sym_max(step, 1.0)
        counts = xp.arange(count, dtype=x.dtype)[:, None]
        centres = (counts + 0.5) * step
        taps = xp.arange(2 * math.ceil(reach * width) + 1, dtype=x.dtype)
        at = xp.floor(centres - reach * width + 0.5) + taps
        distance = abs(at + 0.5 - centres) / width
        weights = xp.where((distance < reach) & (at >= 0) & (at < size), kernel(distance), 0)
        # An axis that keeps its size is left alone, whatever the factor.
        at = xp.where(count == size, counts, at)
        weights = xp.where(count == size, taps == 0, weights / xp.sum(weights, 1, keepdims=True))
        pixels = xp.take(x, xp.clip(as_dtype(at, _INDEX), 0, size - 1), axis)
        weights = along(weights, axis - x.ndim)
        x = xp.sum(xp.where(weights != 0, pixels, 0) * weights, axis + 1)
    return x


def _of_integers(given: dict[str, Any]) -> str | None:
    return None if given["input"].like.is_floating_point() else "an integer image"


rule("upsample_nearest1d.vec upsample_nearest2d.vec")(partial(_nearest, 0.0))
rule("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec")(partial(_nearest, 0.5))
for _names, _taps in {
    "upsample_linear1d.vec upsample_bilinear2d.vec": _linear_taps,
    "upsample_bicubic2d.vec": _cubic_taps,
}.items():
    rule(_names, Cast.WORKING, unless=_of_integers)(partial(_smooth, _taps))
for _names, _filter in {
    "_upsample_bilinear2d_aa.vec": partial(_antialiased, _tent, 1),
    "_upsample_bicubic2d_aa.vec": partial(_antialiased, _soft_cubic, 2),
}.items():
    rule(_names, Cast.WORKING, unless=_of_integers)(_filter)

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(at: Any, size: Any, padding: int, corners: bool) -> Any:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if corners else (-0.5, size)
        period = xp.maximum(xp.full((), 2 * span, at.dtype), 1)
        at = span - abs(xp.fmod(abs(at - low), period) - span) + low
    return at if padding == _ZEROS else xp.clip(at, 0, size - 1)


def _grid_taps(at: Any, size: Any, mode: int, padding: int, corners: bool) -> Taps:
    """Here the positions are integers inside the axis, and -1 for a tap that reads a zero."""
    at = (at + 1) * ((size - 1) / 2) if corners else (at + 1) * (size / 2) - 0.5
    if mode == _BICUBIC:
        taps = [(_brought_inside(i, size, padding, corners), w) for i, w in _cubic_taps(at)]
    else:
        at = _brought_inside(at, size, padding, corners)
        taps = _linear_taps(at) if mode == _BILINEAR else [(xp.rint(held(at)), xp.ones_like(at))]
    return [(as_dtype(xp.where((i >= 0) & (i < size), i, -1), _INDEX), w) for i, w in taps]


@rule(
    "grid_sampler_2d grid_sampler",
    Cast.WORKING,
    unless=lambda given: "volumes" if given["input"].like.ndim != 4 else None,
)
def _grid_sample(x: Any, grid: Any, *options: Any) -> Any:
    pixels = xp.pad(xp.moveaxis(x, 1, -1), [(0, 0), (0, 1), (0, 1), (0, 0)])  # Where -1 leads.
    images = xp.arange(x.shape[0])[:, None, None]
    columns = _grid_taps(grid[..., 0], x.shape[3], *options)
    terms = [
        pixels[images, row, column] * (row_weight * column_weight)[..., None]
        for row, row_weight in _grid_taps(grid[..., 1], x.shape[2], *options)
        for column, column_weight in columns
    ]
    return xp.moveaxis(sum(terms[1:], terms[0]), -1, 1)
