"""Sliding windows over the last axes of an array, and their adjoint.

Bare arrays take them by strides. Tensors take them by index, one axis at a time, so that a graph
has the same few nodes for any kernel and every size may be symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor
from opreg._core.memory.layout import inverse_order
from opreg._nn.defining import need
from opreg._ops import gather, views
from opreg._symbolic import same, sym_max, sym_min


class Axis(NamedTuple):
    """Tap k of window i is element `i * stride + k * dilation - padding` of an axis of `size`."""

    size: Any
    kernel: Any
    stride: Any
    padding: Any
    dilation: Any
    windows: Any

    @property
    def padding_after(self) -> Any:
        reach = (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return sym_max(reach - self.size - self.padding, 0)

    @property
    def padded(self) -> Any:
        return self.padding + self.size + self.padding_after

    def places(self, device: Any) -> Tensor:
        """Where each tap of each window lies on the padded axis, as (kernel, windows)."""
        taps = xp.arange(self.kernel, device=device)[:, None] * self.dilation
        places: Tensor = taps + xp.arange(self.windows, device=device) * self.stride
        return places


def axes_of(sizes: Any, kernel: Any, *options: Any, ceil_mode: bool = False) -> list[Axis]:
    """The options are the strides, paddings and dilations."""
    rank = len(kernel)
    need(
        all(len(each) == rank for each in (sizes, *options)),
        f"x, stride, padding and dilation must each have the kernel's {rank} axes",
    )
    axes = []
    for size, taps, stride, padding, dilation in zip(sizes, kernel, *options, strict=True):
        for holds in (taps > 0, stride > 0, dilation > 0, padding >= 0):
            need(holds, "kernel, stride and dilation must be positive, and padding not negative")
        room = size + 2 * padding - (taps - 1) * dilation - 1 + (stride - 1 if ceil_mode else 0)
        need(room >= 0, "the kernel must fit in the padded input")
        count = room // stride + 1
        if ceil_mode:  # No window starts in the padding at the end.
            count = sym_min(count, (size + padding - 1) // stride + 1)
        axes.append(Axis(size, taps, stride, padding, dilation, count))
    return axes


def _inside(axes: Sequence[Axis]) -> tuple[Any, ...]:
    return (..., *[slice(a.padding, a.padding + a.size) for a in axes])


def _tap(axes: Sequence[Axis], tap: Sequence[int]) -> tuple[Any, ...]:
    starts = [k * a.dilation for k, a in zip(tap, axes, strict=True)]
    pairs = zip(starts, axes, strict=True)
    return (..., *[slice(first, first + a.windows * a.stride, a.stride) for first, a in pairs])


def _padded(x: Any, axes: Sequence[Axis], fill: Any) -> Any:
    lead = x.ndim - len(axes)
    if all(same(a.padded, a.size) for a in axes):
        return x
    if type(x) is Tensor:
        widths = [(0, 0)] * lead + [(a.padding, a.padding_after) for a in axes]
        return xp.pad(x, widths, constant_values=fill)
    result = np.full_like(x, fill, order="C", shape=(*x.shape[:lead], *[a.padded for a in axes]))
    result[_inside(axes)] = x
    return result


def _taps_first(lead: int, rank: int) -> list[int]:
    """The order that takes the axes (..., k0, w0, k1, w1) to (..., k0, k1, w0, w1)."""
    end = lead + 2 * rank
    return [*range(lead), *range(lead, end, 2), *range(lead + 1, end, 2)]


def unfold(x: Any, axes: Sequence[Axis], fill: Any = 0) -> Any:
    """From (..., *sizes) to (..., *kernel, *windows), with `fill` in the padding."""
    lead, x = x.ndim - len(axes), _padded(x, axes, fill)
    if type(x) is not Tensor:
        steps = [
            (a.dilation * n, a.stride * n) for a, n in zip(axes, x.strides[lead:], strict=True)
        ]
        shape = (*x.shape[:lead], *[a.kernel for a in axes], *[a.windows for a in axes])
        strides = (*x.strides[:lead], *[s[0] for s in steps], *[s[1] for s in steps])
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)
    for axis, a in enumerate(axes, lead):
        if not (same(a.kernel, 1) and same(a.stride, 1)):
            x = gather.take(x, a.places(x.device).reshape(a.kernel * a.windows), axis)
    x = x.reshape(*x.shape[:lead], *[size for a in axes for size in (a.kernel, a.windows)])
    return x.transpose(_taps_first(lead, len(axes)))


def fold(columns: Any, axes: Sequence[Axis]) -> Any:
    """From (..., *kernel, *windows) to (..., *sizes): each tap is added to its place."""
    lead = columns.ndim - 2 * len(axes)
    batch = columns.shape[:lead]
    if type(columns) is not Tensor:
        total = np.zeros_like(columns, order="C", shape=(*batch, *[a.padded for a in axes]))
        for tap in np.ndindex(*[a.kernel for a in axes]):
            total[_tap(axes, tap)] += columns[(*[slice(None)] * lead, *tap)]
        return total[_inside(axes)].copy()
    x = columns.transpose(inverse_order(_taps_first(lead, len(axes))))
    x = x.reshape(*batch, *[a.kernel * a.windows for a in axes])
    for axis, a in enumerate(axes, lead):
        zeros = xp.zeros(gather.with_size(x.shape, axis, a.padded), x.dtype, device=x.device)
        x = gather.scatter_add(zeros, a.places(x.device).reshape(x.shape[axis]), x, axis)
    starts = [0] * lead + [a.padding for a in axes]
    return views.SLICE(x, starts, [*batch, *[a.size for a in axes]], [1] * x.ndim)
