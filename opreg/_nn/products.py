"""Linear layers and attention."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor
from opreg._nn.activations import largest
from opreg._nn.defining import layer, need, need_shape
from opreg._ops.basics import require
from opreg._ops.shapes import broadcast_shapes, check_broadcast


def _linear_shape(x: Any, weight: Any, bias: Any) -> Any:
    need(x.ndim >= 1 and weight.ndim == 2, "x must be (..., inputs) and weight (outputs, inputs)")
    need_shape("weight", weight, (weight.shape[0], x.shape[-1]))
    need_shape("bias", bias, weight.shape[:1])
    return (*x.shape[:-1], weight.shape[0])


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    """x @ weight.T + bias."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weight.T
    if bias is not None:
        rows = rows + bias
    return rows.reshape(*x.shape[:-1], weight.shape[0])


def _grouped_shape(x: Any, weight: Any, ends: Any) -> Any:
    need(x.ndim == 2, "x must be (rows, inputs)")
    need(weight.ndim == 3, "weight must be (groups, outputs, inputs)")
    need_shape("weight", weight, (*weight.shape[:2], x.shape[1]))
    need_shape("ends", ends, weight.shape[:1])
    return x.shape[0], weight.shape[1]


def _check_ends(ends: Any, rows: Any) -> None:
    require(np.all(ends[:-1] <= ends[1:]) & np.all((ends >= 0) & (ends <= rows)))


def _grouped_kernel(x: Any, weight: Any, ends: Any) -> Any:
    _check_ends(ends, len(x))
    result = np.zeros_like(x, order="C", shape=(len(x), weight.shape[1]))
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        result[start:end] = x[start:end] @ weight[group].T
    return result


def _grouped_linear(x: Any, weight: Any, ends: Any) -> Any:
    """x[ends[g - 1] : ends[g]] @ weight[g].T for each group g, as for the experts of a mixture.

    The first group starts at row 0, and `ends` must not fall. Rows after the last give zeros.
    """
    _check_ends(ends, x.shape[0])
    rows = _count(x.shape[0], x)
    groups = np.sum(ends <= rows[:, None], 1)
    # By masks, the sizes of the groups are unrelated. Slices would chain them, which is slow.
    parts = [x[groups == group] @ weight[group].T for group in range(weight.shape[0])]
    zeros = np.zeros_like(x, shape=(x.shape[0], weight.shape[1]))
    return np.take(np.concatenate([*parts, zeros]), rows, 0)


def _shared_by(query: Any, x: Any) -> int:
    """How many heads of the query read each head of `x`, where broadcasting does not serve."""
    if min(query.ndim, x.ndim) < 3 or type(heads := x.shape[-3]) is not int or heads < 2:
        return 1
    wanted = query.shape[-3]
    return wanted // heads if type(wanted) is int and wanted > heads and not wanted % heads else 1


def _batch_of(query: Any, x: Any) -> Any:
    return x.shape[:-2] if _shared_by(query, x) == 1 else (*x.shape[:-3], query.shape[-3])


def _attention_shape(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    need(min(query.ndim, key.ndim, value.ndim) >= 2, "each must be (..., length, features)")
    need(query.shape[-1] == key.shape[-1], "query and key must have the same features")
    need(key.shape[-2] == value.shape[-2], "key and value must have the same length")
    batch = broadcast_shapes(query.shape[:-2], _batch_of(query, key))
    if mask is not None:
        check_broadcast(mask.shape, (*batch, query.shape[-2], key.shape[-2]))
    return (*broadcast_shapes(batch, _batch_of(query, value)), query.shape[-2], value.shape[-1])


def _for_each_head(query: Any, x: Any) -> Any:
    if (count := _shared_by(query, x)) == 1:
        return x
    spread = np.broadcast_to(x[..., None, :, :], (*x.shape[:-2], count, *x.shape[-2:]))
    return spread.reshape(*_batch_of(query, x), *x.shape[-2:])


def _count(size: Any, like: Any) -> Any:
    return xp.arange(size, device=like.device) if type(like) is Tensor else np.arange(size)


def _attention(query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float) -> Any:
    """softmax(query @ key.mT * scale) @ value, for arrays of shape (..., heads, length, features).

    A bool `mask` is true where a query may read a key, and a floating one is added to the scores.
    With `causal`, query i reads the keys up to i. A query that may read none gives zeros. Keys and
    values may have fewer heads, each of which then serves a run of the query's.
    """
    scores = (query * scale) @ np.swapaxes(_for_each_head(query, key), -1, -2)
    if causal:
        visible = _count(query.shape[-2], query)[:, None] >= _count(key.shape[-2], query)
        scores = np.where(visible, scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    top = largest(scores, -1)
    blind = top == -np.inf
    weights = np.exp(scores - np.where(blind, 0, top))
    total = np.where(blind, 1, np.sum(weights, -1, keepdims=True))
    return weights @ _for_each_head(query, value) / total


LINEAR = layer("linear(Tensor x, Tensor weight, Tensor? bias)", _linear_shape, integers=True)(
    _linear
)
GROUPED_LINEAR = layer(
    "grouped_linear(Tensor x, Tensor weight, Tensor ends)",
    _grouped_shape,
    kernel=_grouped_kernel,
    indexed=True,
)(_grouped_linear)
ATTENTION = layer(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale)",
    _attention_shape,
)(_attention)
