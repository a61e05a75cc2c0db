"""Layer, RMS, group and batch normalization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._nn.defining import layer, need, need_shape


def _mean(x: Any, axes: tuple[int, ...]) -> Any:
    # np.mean warns of an empty axis, though the result of a norm is then empty too.
    return np.sum(x, axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _unit(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return x * (1 / np.sqrt(_mean(x * x, axes) + eps))


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def per_channel(values: Any, ndim: int) -> Any:
    """A vector, shaped to broadcast along axis 1 of an array of `ndim` axes."""
    return None if values is None else values.reshape(values.shape[0], *[1] * (ndim - 2))


def _layer_shape(x: Any, weight: Any, bias: Any, ndim: int, eps: float) -> Any:
    need(1 <= ndim <= x.ndim, f"x must have the {ndim} axes to normalize, one or more")
    need_shape("weight", weight, x.shape[-ndim:])
    need_shape("bias", bias, x.shape[-ndim:])
    return x.shape


def _layer_norm(x: Any, weight: Any, bias: Any, ndim: int, eps: float) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last `ndim` axes."""
    axes = tuple(range(-ndim, 0))
    return _affine(_unit(x - _mean(x, axes), axes, eps), weight, bias)


def _rms_norm(x: Any, weight: Any, ndim: int, eps: float) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight, over the last `ndim` axes."""
    return _affine(_unit(x, tuple(range(-ndim, 0)), eps), weight, None)


def _channel_shape(x: Any, **vectors: Any) -> Any:
    need(x.ndim >= 2, "x must have the axes (batch, channels, ...)")
    for name, vector in vectors.items():
        need_shape(name, vector, x.shape[1:2])
    return x.shape


def _group_shape(x: Any, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    shape = _channel_shape(x, weight=weight, bias=bias)
    need(groups > 0 and shape[1] % groups == 0, f"the channels must make {groups} equal groups")
    return shape


def _group_norm(x: Any, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    """Layer norm of each group of channels of x[batch, channels, ...], then an affine map of each
    channel."""
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    unit = _layer_norm(grouped, None, None, 1, eps).reshape(x.shape)
    return _affine(unit, per_channel(weight, x.ndim), per_channel(bias, x.ndim))


def _batch_shape(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Any:
    return _channel_shape(x, mean=mean, variance=variance, weight=weight, bias=bias)


def _batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with one of each for each channel of
    x[batch, channels, ...]."""
    scale = _affine(1 / np.sqrt(variance + eps), weight, None)
    centred = x - per_channel(mean, x.ndim)
    return _affine(centred, per_channel(scale, x.ndim), per_channel(bias, x.ndim))


LAYER_NORM = layer(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, int ndim, float eps)", _layer_shape
)(_layer_norm)
RMS_NORM = layer(
    "rms_norm(Tensor x, Tensor? weight, int ndim, float eps)",
    lambda x, weight, ndim, eps: _layer_shape(x, weight, None, ndim, eps),
)(_rms_norm)
GROUP_NORM = layer(
    "group_norm(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps)", _group_shape
)(_group_norm)
BATCH_NORM = layer(
    "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, float eps)",
    _batch_shape,
)(_batch_norm)
