"""Rules for sums, extremes and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.reductions import lowest
from opreg.torch import _private
from opreg.torch._arrays import numpy_dtype
from opreg.torch._aten.dtypes import (
    accumulator,
    cast,
    filled,
    moving,
    ordered,
    unordered,
)
from opreg.torch._aten.gradients import may_be_differentiated
from opreg.torch._aten.table import RULES, result_dtype

Axes = list[int]


def _is_real(node: Node) -> bool:
    return node.inputs[0].dtype.kind != "c"


def _has_axes(node: Node) -> bool:
    return bool(node.args[1])


# No axes means all of them to ATen.
RULES.rule("prim::reduce_max", when=lambda node: not _has_axes(node))(lambda x, axes: x.clone())


def _sum(x: Tensor, axes: Axes, keepdims: bool, dtype: torch.dtype) -> Tensor:
    """In the accumulator of `dtype`."""
    working = accumulator(dtype)
    terms = cast(x, working) if working.is_floating_point else cast(cast(x, dtype), working)
    return terms.sum(axes, keepdims, dtype=working) if axes else terms + 0


@RULES.maker("prim::reduce_sum", "opreg::sum")
def _summing(node: Node) -> Rule | None:
    dtype = result_dtype(node)
    if dtype is torch.bool:
        return None
    return lambda x, axes, keepdims=False, _=None: cast(_sum(x, axes, keepdims, dtype), dtype)


@RULES.maker("opreg::mean")
def _averaging(node: Node) -> Rule | None:
    dtype = result_dtype(node)

    # The backward of ATen's own divides each element, where this divides each sum.
    def mean(x: Tensor, axes: Axes, keepdims: bool, _: Any) -> Tensor:
        return cast(_sum(x, axes, keepdims, dtype) / math.prod(x.shape[a] for a in axes), dtype)

    return mean if dtype.is_floating_point else None


def merged_last(x: Tensor, axes: Axes) -> Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.permute([*kept, *axes]).flatten(len(kept)) if axes else x.unsqueeze(-1)


def led_by(value: Any, x: Tensor, axis: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = 1
    return torch.cat([filled(shape, value, x.dtype, x.device), x], axis)


def _extreme(pick: Callable[..., Tensor], x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    values = terms = ordered(x)
    for axis in axes:
        if not known(x.shape[axis] > 0):  # Only `prim::reduce_max` is ever given nothing.
            least = -(2**63) if x.dtype is torch.uint64 else lowest(numpy_dtype(x.dtype)).item()
            terms = led_by(least, terms, axis) if pick is torch.amax else terms
    if not (x.is_floating_point() and may_be_differentiated(x)):
        return unordered(pick(terms, axes, keepdims), x.dtype)
    # Ties share the gradient, and so do NaNs. ATen's backward would give all the others NaN then.
    values = cast(values, accumulator(x.dtype))
    best = cast(pick(terms.detach(), axes, True), values.dtype)
    chosen = (values == best) | (values != values)
    ties = chosen.sum(axes, True)
    anchor = torch.where(best.isfinite() | (ties == 0), best, 0)
    gaps = torch.where(chosen, anchor - values, 0).sum(axes, True)
    result = anchor - gaps / ties.clamp(min=1)
    return cast(result if keepdims else result.squeeze(axes), x.dtype)


@RULES.rule("prim::reduce_max", "opreg::max", when=lambda n: _is_real(n) and _has_axes(n))
def _max(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return _extreme(torch.amax, x, axes, keepdims)


@RULES.rule("opreg::min", when=lambda node: _is_real(node) and _has_axes(node))
def _min(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return _extreme(torch.amin, x, axes, keepdims)


@RULES.rule("prim::reduce_max")
def _complex_max(x: Tensor, axes: Axes) -> Tensor:
    """The first with a NaN, or else the greatest by real and then imaginary parts."""
    terms = led_by(complex(-math.inf, -math.inf), merged_last(x, axes), -1)
    best = terms.real == terms.real.amax(-1, True)
    best = best & (terms.imag == torch.where(best, terms.imag, -math.inf).amax(-1, True))
    ranks = torch.where(terms.isnan(), 2, best.int())
    return terms.gather(-1, ranks.argmax(-1, True)).squeeze(-1)


def _searchable(x: Tensor) -> Tensor:
    """Inductor finds the wrong place for the extreme of bytes."""
    values = ordered(x)
    return values.int() if values.itemsize == 1 and _private.has_proxy_mode() else values


RULES.rule("opreg::any", when=_has_axes)(lambda x, *how: cast(x, torch.bool).any(*how))
RULES.rule("opreg::all", when=_has_axes)(lambda x, *how: cast(x, torch.bool).all(*how))
RULES.rule("opreg::argmax", when=_is_real)(lambda x, *how: _searchable(x).argmax(*how))
RULES.rule("opreg::argmin", when=_is_real)(lambda x, *how: _searchable(x).argmin(*how))


@RULES.rule("prim::cumsum")
def _cumsum(x: Tensor, axis: int) -> Tensor:
    terms = cast(x, accumulator(x.dtype))
    sums = terms.cumsum(axis, dtype=terms.dtype)
    if x.is_floating_point():  # ATen starts from 0.0, and NumPy from the first term: maybe -0.0.
        others = ((terms != 0) | ~terms.signbit()).cumsum(axis)
        sums = torch.where(others == 0, -(sums.detach() - sums), sums)
    return cast(sums, x.dtype)


@RULES.rule("prim::argsort")
def _argsort(x: Tensor, axis: int) -> Tensor:
    if not x.is_complex():
        return ordered(x.detach()).argsort(dim=axis, stable=True)
    order = _argsort(x.imag, axis)
    for key in (x.real, 2 * x.real.isnan() + x.imag.isnan()):  # Any with a NaN come last.
        order = order.gather(axis, _argsort(key.gather(axis, order), axis))
    return order


@RULES.rule("opreg::sort")
def _sort(x: Tensor, axis: int, algorithm: str | None) -> Tensor:
    order = _argsort(x, axis)
    return moving(lambda x: x.gather(axis, order), x)
