"""Convolutions and max pooling, over any number of spatial axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core import is_floating
from opreg._nn.defining import held, layer, need, need_shape
from opreg._nn.norms import per_channel
from opreg._nn.windows import Axis, axes_of, fold, unfold

_OPTIONS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"


def _check_groups(x: Any, weight: Any, groups: Any) -> None:
    need(x.ndim == weight.ndim >= 3, "x must be (batch, channels, ...), and weight of that rank")
    need(groups > 0, "groups must be positive")
    need(weight.shape[0] % groups == 0, f"the first axis of weight must make {groups} groups")


def _convolution_shape(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *window, groups = options
    _check_groups(x, weight, groups)
    need(x.shape[1] == weight.shape[1] * groups, "weight must be (outputs, channels / groups, ...)")
    need_shape("bias", bias, weight.shape[:1])
    axes = axes_of(x.shape[2:], weight.shape[2:], *window)
    return (x.shape[0], weight.shape[0], *[a.windows for a in axes])


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """The cross-correlation of x[batch, channels, ...], padded with zeros at both ends, and
    weight[outputs, channels / groups, ...], plus bias[outputs]."""
    *window, groups = options
    axes = axes_of(x.shape[2:], weight.shape[2:], *window)
    sizes, depth = [a.windows for a in axes], math.prod(weight.shape[1:])
    columns = unfold(x, axes).reshape(x.shape[0], groups, depth, math.prod(sizes))
    result = weight.reshape(groups, weight.shape[0] // groups, depth) @ columns
    result = result.reshape(x.shape[0], weight.shape[0], *sizes)
    return result if bias is None else result + per_channel(bias, x.ndim)


def _transposed_axes(x: Any, weight: Any, *options: Any) -> list[Axis]:
    """Those of the convolution from the result back to `x`."""
    need(all(len(each) == x.ndim - 2 for each in options), "each option needs one size an axis")
    axes = []
    for count, taps, *rest in zip(x.shape[2:], weight.shape[2:], *options, strict=True):
        stride, padding, dilation, extra = rest
        size = (count - 1) * stride - 2 * padding + (taps - 1) * dilation + extra + 1
        for holds in (count > 0, taps > 0, stride > 0, dilation > 0, padding >= 0, size > 0):
            need(holds, "all sizes and options must be positive, and padding not negative")
        axes.append(Axis(size, taps, stride, padding, dilation, count))
    return axes


def _transposed_shape(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *window, groups = options
    _check_groups(x, weight, groups)
    need(x.shape[1] == weight.shape[0], "weight must be (channels, outputs / groups, ...)")
    outputs = weight.shape[1] * groups
    need_shape("bias", bias, (outputs,))
    return (x.shape[0], outputs, *[a.size for a in _transposed_axes(x, weight, *window)])


def _transposed(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """The adjoint of `convolution` with weight[channels, outputs / groups, ...], plus
    bias[outputs]. `output_padding` lengthens each axis of the result at its end."""
    *window, groups = options
    batch, channels, *sizes = x.shape
    taps = weight.reshape(groups, channels // groups, math.prod(weight.shape[1:]))
    columns = np.swapaxes(taps, 1, 2) @ x.reshape(batch, groups, taps.shape[1], math.prod(sizes))
    columns = columns.reshape(batch, weight.shape[1] * groups, *weight.shape[2:], *sizes)
    result = fold(columns, _transposed_axes(x, weight, *window))
    return result if bias is None else result + per_channel(bias, x.ndim)


def pool_axes(x: Any, kernel: Any, *options: Any) -> list[Axis]:
    """The options are the strides, paddings, dilations and `ceil_mode`."""
    need(len(kernel) > 0, "the kernel must have an axis")
    return axes_of(x.shape[-len(kernel) :], kernel, *options[:-1], ceil_mode=options[-1])


def _pool_shape(x: Any, kernel: Any, *options: Any) -> Any:
    return (*x.shape[: -len(kernel)], *[a.windows for a in pool_axes(x, kernel, *options)])


def lowest(dtype: np.dtype[Any]) -> Any:
    return -np.inf if is_floating(dtype) else np.iinfo(dtype).min


def _max_pool_kernel(x: Any, kernel: Any, *options: Any) -> Any:
    windows = unfold(x, pool_axes(x, kernel, *options), lowest(x.dtype))
    lead = [slice(None)] * (x.ndim - len(kernel))
    first, *others = (windows[(*lead, *tap)] for tap in np.ndindex(*kernel))
    result = first.copy()
    for tap in others:
        np.maximum(result, tap, out=result)
    return result


def taps_of(x: Any, axes: list[Axis], fill: Any) -> Any:
    """(..., taps, *windows): the taps of each window along one axis."""
    taps = math.prod(a.kernel for a in axes)
    return unfold(x, axes, fill).reshape(*x.shape[: -len(axes)], taps, *[a.windows for a in axes])


def _max_pool(x: Any, kernel: Any, *options: Any) -> Any:
    """The largest element of each window over the last axes, which takes the gradient: of equal
    ones, the first. With `ceil_mode` a last window may reach past the padding."""
    taps, axis = taps_of(x, pool_axes(x, kernel, *options), lowest(x.dtype)), x.ndim - len(kernel)
    best = np.argmax(held(taps), axis, keepdims=True)
    return np.squeeze(np.take_along_axis(taps, best, axis), axis)


CONVOLUTION = layer(
    f"convolution(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}, SymInt groups)",
    _convolution_shape,
    integers=True,
)(_convolution)
TRANSPOSED_CONVOLUTION = layer(
    f"transposed_convolution(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}, "
    "SymInt[] output_padding, SymInt groups)",
    _transposed_shape,
    integers=True,
)(_transposed)
MAX_POOL = layer(
    f"max_pool(Tensor x, SymInt[] kernel, {_OPTIONS}, bool ceil_mode)",
    _pool_shape,
    kernel=_max_pool_kernel,
    integers=True,
)(_max_pool)
