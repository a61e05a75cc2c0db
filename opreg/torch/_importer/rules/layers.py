"""Products, convolutions, attention, norms and dropout: mostly calls of the ops of `opreg._nn`."""

from __future__ import annotations

import math
from typing import Any

import opreg.numpy as xp
from opreg import _nn as nn
from opreg._core.accumulation import as_dtype, working_dtype
from opreg._nn.defining import held
from opreg._ops.writes import assign
from opreg._symbolic import same
from opreg.torch._importer.rules.pointwise import scaled
from opreg.torch._importer.rules.reductions import variance
from opreg.torch._importer.rules.shapes import pad_constant
from opreg.torch._importer.rules.table import Cast, is_one, rule, rules


def per_axis(values: Any, rank: int) -> list[Any]:
    """PyTorch takes one number for all the axes."""
    listed = list(values) if isinstance(values, (list, tuple)) else [values]
    return listed * rank if len(listed) == 1 else listed


def _wide(x: Any) -> Any:
    return as_dtype(x, working_dtype(x.dtype))


@rule("linear", Cast.RESULT)
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    if weight.ndim == 2 and (bias is None or (bias.ndim == 1 and same(bias.size, weight.shape[0]))):
        return nn.LINEAR(x, weight, bias)
    product = _wide(x) @ _wide(weight).T
    return product if bias is None else product + _wide(bias)


@rule("addmm baddbmm addmv", Cast.RESULT)
def _add_product(bias: Any, x: Any, y: Any, beta: Any, alpha: Any) -> Any:
    if y.ndim == 2 and is_one(beta) and is_one(alpha):
        return _linear(x, y.T, bias)
    return _blend(bias, _wide(x) @ _wide(y), beta, alpha)


def _blend(bias: Any, product: Any, beta: Any, alpha: Any) -> Any:
    product = scaled(product, alpha)
    # With beta 0, not even a NaN of the bias gets through.
    return product if same(beta, 0) else product + scaled(_wide(bias), beta)


@rule("addbmm", Cast.WORKING)
def _add_products(bias: Any, x: Any, y: Any, beta: Any, alpha: Any) -> Any:
    return _blend(bias, xp.sum(x @ y, 0), beta, alpha)


@rule("bilinear", Cast.WORKING)
def _bilinear(x: Any, y: Any, weight: Any, bias: Any) -> Any:
    product = xp.sum(xp.tensordot(x, weight, ([-1], [1])) * y[..., None, :], -1)
    return product if bias is None else product + bias


@rule("einsum", Cast.WORKING)
def _einsum(equation: str, operands: Any, path: Any) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "..." in output or "..." not in inputs:
        return xp.einsum(equation, *operands, optimize=True)
    # PyTorch sums the axes of an ellipsis that the result leaves out, where NumPy refuses.
    result = xp.einsum(f"{inputs}->...{output}", *operands, optimize=True)
    return xp.sum(result, tuple(range(result.ndim - len(output))))


def _groups_other_axes(given: dict[str, Any]) -> str | None:
    ranks = given["self"].like.ndim, given["mat2"].like.ndim
    return (
        None
        if ranks == (2, 3) and given["bias"] is None
        else "a bias, or groups along another axis than the rows"
    )


@rule("_grouped_mm", unless=_groups_other_axes)
@rule("transformers::grouped_mm_fallback")
def _grouped_product(x: Any, weights: Any, ends: Any, *unused: Any) -> Any:
    return nn.GROUPED_LINEAR(x, weights.mT, ends)


@rule("convolution", Cast.RESULT)
def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *window, transposed, extra, groups = options
    if x.ndim < weight.ndim:
        return _convolution(x[None], weight, bias, *options)[0]
    window = [per_axis(each, x.ndim - 2) for each in (*window, extra)]
    if transposed:
        return nn.TRANSPOSED_CONVOLUTION(x, weight, bias, *window, groups)
    return nn.CONVOLUTION(x, weight, bias, *window[:3], groups)


@rule("conv1d.|padding conv2d.|padding conv3d.|padding", Cast.RESULT)
def _conv(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, *options: Any) -> Any:
    dilation, groups = per_axis(options[0], weight.ndim - 2), options[1]
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        if any(total % 2 for total in totals):
            x = pad_constant(x, [width for total in totals[::-1] for width in (0, total % 2)])
        padding = [total // 2 for total in totals]
    padding = 0 if padding == "valid" else padding
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", Cast.RESULT)
def _conv_transpose(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, extra, groups, dilation = options
    return _convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule(
    "scaled_dot_product_attention",
    Cast.RESULT,
    unless=lambda given: "dropout: export the model in eval mode" if given["dropout_p"] else None,
)
def _attention(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    _, causal, scale, _ = options
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return nn.ATTENTION(query, key, value, mask, causal, scale)


def _drops(given: dict[str, Any]) -> str | None:
    random = given["p"] and given["train"] is not False
    return "train=True: export the model in eval mode" if random else None


rule("native_dropout", unless=_drops)(lambda x, p, train: (x, xp.ones(x.shape, bool)))
rule(
    "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout feature_alpha_dropout",
    unless=_drops,
    undo=lambda result, x: result,
)(lambda x, p, train: x)
rule(
    "rrelu",
    Cast.WORKING,
    unless=lambda given: "training=True: export in eval mode" if given["training"] else None,
)(lambda x, low, high, *unused: xp.where(x > 0, x, x * ((low + high) / 2)))


def _statistics(x: Any, axes: Any, eps: float, keepdims: bool = False) -> tuple[Any, Any]:
    """The further results of a native norm: the mean, and 1 over the standard deviation."""
    x = _wide(x)
    spread = variance(x, axes, 0, keepdims)
    return xp.mean(x, tuple(axes), keepdims=keepdims), 1 / xp.sqrt(spread + eps)


@rule("native_layer_norm")
def _native_layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    result = nn.LAYER_NORM(x, weight, bias, len(shape), eps)
    return result, *_statistics(held(x), range(-len(shape), 0), eps, keepdims=True)


@rule("native_group_norm")
def _native_group_norm(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    batch, channels, positions, groups, eps = options
    grouped = x.reshape(batch, groups, channels // groups * positions)
    return nn.GROUP_NORM(x, weight, bias, groups, eps), *_statistics(grouped, [2], eps)


@rule("rms_norm")
def _rms_norm(x: Any, shape: Any, weight: Any, eps: float | None) -> Any:
    eps = float(xp.finfo(working_dtype(x.dtype)).eps) if eps is None else eps
    return nn.RMS_NORM(x, weight, len(shape), eps)


def _running(given: dict[str, Any]) -> list[Any]:
    return [given["running_mean"], given["running_var"]] if given["training"] else []


@rule("_native_batch_norm_legit native_batch_norm", writes=_running)
def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Any:
    training, momentum, eps = options
    if not training:
        nothing = xp.zeros(0, x.dtype)
        return nn.BATCH_NORM(x, mean, var, weight, bias, eps), nothing, nothing
    axes = [0, *range(2, x.ndim)]
    centre, spread = xp.mean(wide := _wide(x), tuple(axes)), variance(wide, axes, 0)
    count = math.prod(x.shape[axis] for axis in axes)
    for running, new in ((mean, held(centre)), (var, held(spread) * count / (count - 1))):
        if running is not None:
            assign(running, (1 - momentum) * _wide(running) + momentum * new)
    result = nn.BATCH_NORM(x, centre, spread, weight, bias, eps)
    return result, held(centre), 1 / xp.sqrt(held(spread) + eps)


@rule("_native_batch_norm_legit_functional")
def _batch_norm_functional(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    running = mean.copy(), var.copy()
    return *_batch_norm(x, weight, bias, *running, *rest), *running


rule("batch_norm", writes=_running)(lambda *given: _batch_norm(*given)[0])
rule(
    "instance_norm",
    unless=lambda given: "running statistics" if given["running_mean"] is not None else None,
)(lambda x, weight, bias, *rest: nn.GROUP_NORM(x, weight, bias, int(x.shape[1]), rest[-1]))
rules(
    Cast.NONE,
    {
        "layer_norm": lambda x, shape, weight, bias, eps: nn.LAYER_NORM(
            x, weight, bias, len(shape), eps
        ),
        "group_norm": lambda x, groups, weight, bias, eps: nn.GROUP_NORM(
            x, weight, bias, groups, eps
        ),
        "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *options: _batch_norm(
            x, weight, bias, None, None, *options
        ),
        "_native_batch_norm_legit_no_training": lambda *given: _batch_norm(
            *given[:5], False, *given[5:]
        ),
    },
)
rules(
    Cast.WORKING,
    {
        "matmul mm bmm mv dot": xp.matmul,
        "outer": xp.outer,
    },
)
