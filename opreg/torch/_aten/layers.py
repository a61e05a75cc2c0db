"""Rules for the layers of `opreg._nn`. A node that ATen's layer cannot take decomposes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from opreg._core import is_floating
from opreg._ir.nodes import Node
from opreg.torch._aten.attention import attention
from opreg.torch._aten.dtypes import accumulator, cast, stand_in
from opreg.torch._aten.gradients import fused
from opreg.torch._aten.table import RULES

Layer = Callable[..., Tensor]


def _layer(
    name: str, when: Callable[..., Any] | None = None, accumulates: bool = False
) -> Callable[[Layer], Layer]:
    """The function gets all floats in one dtype. `when` gets the node's arguments.

    ATen's CPU kernels of a layer that `accumulates` do so in a narrow float, in some step.
    """

    def accepts(node: Node) -> bool:
        is_mixed = any(x.dtype.kind == "b" for x in node.inputs) and name != "attention"
        return is_floating(node.inputs[0].dtype) and not is_mixed and (not when or when(*node.args))

    def register(fn: Layer) -> Layer:
        @RULES.rule(f"opreg::{name}", when=accepts)
        def rule(*values: Any) -> Tensor:
            x = values[0]
            floats = [isinstance(v, Tensor) and v.is_floating_point() for v in values]
            is_mixed = any(v.dtype is not x.dtype for v, f in zip(values, floats, strict=True) if f)
            widens = is_mixed or (accumulates and x.device.type == "cpu")
            working = accumulator(x.dtype) if widens else stand_in(x.dtype)
            result = fn(
                *[cast(v, working) if f else v for v, f in zip(values, floats, strict=True)]
            )
            return cast(result, x.dtype)

        return fn

    return register


def _is_empty(*tensors: Tensor) -> bool:
    return any(known(x.numel() == 0) for x in tensors)


_layer("relu")(torch.relu)
_layer("sigmoid")(torch.sigmoid)
_layer("softmax")(torch.softmax)
_layer("log_softmax")(torch.log_softmax)
_layer("linear")(F.linear)
_layer("attention", accumulates=True)(attention)


@_layer("gelu")
def _gelu(x: Tensor, approximate: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(values: Tensor | None, ndim: int) -> Any:
    return None if values is None else values[(..., *[None] * (ndim - 2))]


def _unit(x: Tensor, ndim: int, eps: Any, is_centred: bool) -> Tensor:
    wide, axes = cast(x, accumulator(x.dtype)), list(range(-ndim, 0))
    wide = wide - wide.mean(axes, True) if is_centred else wide
    return cast(wide * torch.rsqrt((wide * wide).mean(axes, True) + eps), x.dtype)


@_layer("layer_norm", accumulates=True)
def _layer_norm(x: Tensor, weight: Any, bias: Any, ndim: int, eps: Any) -> Tensor:
    def formula(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return _affine(_unit(x, ndim, eps, True), weight, bias)

    def kernel(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return F.layer_norm(x, x.shape[-ndim:], weight, bias, eps)

    return fused(kernel, formula, x, weight, bias)


@_layer("rms_norm", accumulates=True)
def _rms_norm(x: Tensor, weight: Any, ndim: int, eps: Any) -> Tensor:
    def formula(x: Tensor, weight: Any) -> Tensor:
        return _affine(_unit(x, ndim, eps, False), weight, None)

    return fused(lambda x, w: F.rms_norm(x, list(x.shape[-ndim:]), w, eps), formula, x, weight)


@_layer("group_norm", accumulates=True)
def _group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: Any) -> Tensor:
    def formula(x: Tensor, *vectors: Any) -> Tensor:
        grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
        unit = _unit(grouped, 1, eps, True).reshape(x.shape)
        return _affine(unit, *[_per_channel(each, x.ndim) for each in vectors])

    def kernel(x: Tensor, weight: Any, bias: Any) -> Tensor:
        if weight is None and bias is not None:  # ATen's backward fails on a bias alone.
            weight = torch.ones_like(bias)
        return torch.group_norm(x, groups, weight, bias, eps)

    return formula(x, weight, bias) if _is_empty(x) else fused(kernel, formula, x, weight, bias)


@_layer("batch_norm", accumulates=True)
def _batch_norm(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: Any) -> Any:
    def formula(x: Tensor, weight: Any, bias: Any) -> Tensor:
        scale = _affine(torch.rsqrt(variance + eps), weight, None)
        centre, scale, bias = (_per_channel(each, x.ndim) for each in (mean, scale, bias))
        return _affine(x - centre, scale, bias)

    def kernel(x: Tensor, weight: Any, bias: Any) -> Tensor:
        uses_cudnn = torch.backends.cudnn.enabled
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, uses_cudnn)

    # ATen gives the statistics no gradient.
    if _is_empty(x) or mean.requires_grad or variance.requires_grad:
        return formula(x, weight, bias)
    return fused(kernel, formula, x, weight, bias)


def _only_bias(x: Tensor, weight: Tensor, bias: Any, channels: Any, sizes: Any) -> Tensor:
    """A convolution that sums nothing, which ATen refuses. Its operands get a gradient of 0."""
    nothing = x.flatten()[:0].sum() + weight.flatten()[:0].sum()
    zeros = nothing.expand(x.shape[0], channels, *sizes).clone()
    return _affine(zeros, None, _per_channel(bias, x.ndim))


def _reaches(weight: Tensor, dilation: Any) -> list[Any]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]


@_layer("convolution", lambda x, *rest: x.ndim <= 5, accumulates=True)
def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    stride, padding, dilation, groups = options
    if _is_empty(x, weight):
        axes = zip(x.shape[2:], _reaches(weight, dilation), stride, padding, strict=True)
        sizes = [(size + 2 * pad - reach) // step + 1 for size, reach, step, pad in axes]
        return _only_bias(x, weight, bias, weight.shape[0], sizes)
    kernel = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return kernel(x, weight, bias, stride, padding, dilation, groups)


def _takes_transposed(x: Any, weight: Any, bias: Any, *options: Any) -> bool:
    stride, _, _, extras, _ = options
    return x.ndim <= 5 and all(
        type(extra) is type(step) is int and 0 <= extra < step
        for extra, step in zip(extras, stride, strict=True)
    )


@_layer("transposed_convolution", _takes_transposed, accumulates=True)
def _transposed_convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    stride, padding, dilation, extras, groups = options
    if _is_empty(x, weight):
        axes = zip(x.shape[2:], _reaches(weight, dilation), stride, padding, extras, strict=True)
        sizes = [(n - 1) * step - 2 * pad + reach + extra for n, reach, step, pad, extra in axes]
        return _only_bias(x, weight, bias, weight.shape[1] * groups, sizes)
    kernel = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
    return kernel(x, weight, bias, stride, padding, extras, groups, dilation)


def _takes_pool(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> bool:
    """ATen's needs an element of `x` in each window."""
    return len(kernel) <= 3 and all(
        type(taps) is type(step) is type(pad) is type(gap) is int
        and pad <= (taps // 2 if gap == 1 and len(kernel) < 3 else 0)
        for taps, step, pad, gap in zip(kernel, stride, padding, dilation, strict=True)
    )


@_layer("max_pool", _takes_pool, accumulates=True)
def _max_pool(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    rank = len(kernel)
    if rank == 1:  # ATen's own kernel for one axis has no forward mode.
        options = [1, *kernel], [1, *stride], [0, *padding], [1, *dilation]
        return _max_pool(x.unsqueeze(-2), *options, ceil).squeeze(-2)
    pool = F.max_pool2d if rank == 2 else F.max_pool3d
    run = partial(pool, kernel_size=kernel, stride=stride, padding=padding, dilation=dilation)
    if x.ndim == rank + 2 and not _is_empty(x):
        return run(x, ceil_mode=ceil)
    lead = x.shape[:-rank]
    pooled = run(x.reshape(math.prod(lead), 1, *x.shape[-rank:]), ceil_mode=ceil)
    return pooled.reshape(*lead, *pooled.shape[2:])
