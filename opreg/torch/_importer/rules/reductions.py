"""Reductions and distances.

PyTorch lets a 0-d tensor have dim 0. A rule may give such a result one axis, of size 1.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg import _nn as nn
from opreg._core.accumulation import widened
from opreg._nn.activations import largest
from opreg._ops.basics import require
from opreg._symbolic import sym_max
from opreg.torch._importer.rules.table import Cast, Function, rule, rules


def _axes(x: Any, dims: Any) -> tuple[int, ...]:
    """No dims at all mean every one."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in dims or range(x.ndim)) if x.ndim else ()


def _over(fn: Function) -> Function:
    return lambda x, dims=None, keepdim=False: fn(x, _axes(x, dims), keepdims=keepdim)


def _logical(fn: Function) -> Function:
    """Unlike the others, `any` and `all` reduce nothing for an empty list."""
    return lambda x, dims=None, keepdim=False: x != 0 if dims == [] else _over(fn)(x, dims, keepdim)


def _position(fn: Function) -> Function:
    return lambda x, dim, keepdim: fn(x, dim if x.ndim else None, keepdims=keepdim)


def _with_position(fn: Function) -> Function:
    """The value is taken from that position, so it alone gets the gradient."""

    def find(x: Any, dim: int, keepdim: bool) -> Any:
        places = fn(x := xp.atleast_1d(x), dim, keepdims=True)
        found = xp.take_along_axis(x, places, dim), places
        return found if keepdim else [xp.squeeze(each, dim) for each in found]

    return find


def _mean(x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    return xp.mean(x, axes, keepdims=keepdims)


def variance(x: Any, dims: Any, correction: Any = None, keepdim: bool = False) -> Any:
    axes = _axes(x, dims)
    spread = abs(x - _mean(x, axes, True)) if x.dtype.kind == "c" else x - _mean(x, axes, True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return xp.sum(spread * spread, axes, keepdims=keepdim) / sym_max(count, 0)


def _moments(root: bool, with_mean: bool) -> Function:
    def moments(x: Any, *options: Any) -> Any:
        # The overload with no dims has only `unbiased`, which is a correction of 0 or 1.
        options = options if len(options) > 1 else (None, *options, False)
        dims, correction, keepdim = options
        spread = variance(x := widened(x), dims, correction, keepdim)
        spread = xp.sqrt(spread) if root else spread
        return (spread, _mean(x, _axes(x, dims), keepdim)) if with_mean else spread

    return moments


for _name in ("var", "std", "var_mean", "std_mean"):
    rule(f"{_name}.|dim|correction")(_moments("std" in _name, "mean" in _name))


@rule("logsumexp", Cast.WORKING)
def _logsumexp(x: Any, dims: Any, keepdim: bool) -> Any:
    # An imaginary part in the shift would move the result off the logarithm's principal branch.
    top = largest(x.real if x.dtype.kind == "c" else x, axes := _axes(x, dims))
    top = xp.where(xp.isinf(top), 0, top)
    result = xp.log(xp.sum(xp.exp(x - top), axes, keepdims=True)) + top
    return result if keepdim else xp.squeeze(result, axes)


def _norm(x: Any, order: Any, dims: Any = -1, keepdim: bool = False) -> Any:
    return xp.linalg.vector_norm(widened(x), axis=_axes(x, dims), keepdims=keepdim, ord=order)


@rule("_pdist_forward pdist")
def _pdist(x: Any, p: float) -> Any:
    rows = xp.arange(count := x.shape[0])
    first, second = xp.nonzero(rows[:, None] < rows)
    require(first.shape[0] == count * (count - 1) // 2)
    return _norm(widened(x)[first] - widened(x)[second], p)


rules(
    Cast.WORKING,
    {
        "sum.|dim_IntList": _over(xp.sum),
        "prod.|dim_int": _over(xp.prod),
        "mean.|dim": _over(_mean),
        "cumsum": lambda x, dim: xp.cumsum(xp.atleast_1d(x), dim),
        "cumprod": lambda x, dim: xp.cumprod(xp.atleast_1d(x), dim),
        "logcumsumexp": lambda x, dim: np.logaddexp.accumulate(xp.atleast_1d(x), dim),
        "_cdist_forward cdist": lambda x, y, p: _norm(x[..., None, :] - y[..., None, :, :], p),
    },
)
rules(
    Cast.RESULT,
    {
        "_softmax softmax.int": lambda x, dim: nn.SOFTMAX(xp.atleast_1d(x), dim),
        "_log_softmax log_softmax.int": lambda x, dim: nn.LOG_SOFTMAX(xp.atleast_1d(x), dim),
    },
)
rules(
    Cast.NONE,
    {
        "amax max": _over(xp.max),
        "amin min": _over(xp.min),
        "any.|dim|dims": _logical(xp.any),
        "all.|dim|dims": _logical(xp.all),
        "argmax": _position(xp.argmax),
        "argmin": _position(xp.argmin),
        "max.dim": _with_position(xp.argmax),
        "min.dim": _with_position(xp.argmin),
        "linalg_vector_norm": _norm,
    },
)
