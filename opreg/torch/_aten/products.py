"""Rules for products along an axis, and for matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.torch._aten.dtypes import accumulator, cast, doubled, kind, stand_in
from opreg.torch._aten.gradients import may_be_differentiated, with_gradient
from opreg.torch._aten.reductions import led_by, merged_last
from opreg.torch._aten.table import RULES, result_dtype


def _running(x: Tensor, axis: int) -> Tensor:
    """NumPy's products never come back from 0 or infinity. ATen's may, as it keeps them wider."""
    products = x.cumprod(axis)
    is_end = (products == 0) | products.isinf()
    ends = is_end.cumsum(axis)
    limit = torch.where(is_end & (ends == 1), products.abs(), 0).cumsum(axis)
    signs = torch.where((x == 0) | ~x.isfinite(), x, x.sign()).cumprod(axis)
    return torch.where(ends == 0, products, limit * signs)


def _differentiable(x: Tensor, axis: int) -> Tensor:
    """The running products again, by sums. ATen's backward loops over the axis when it is traced.

    The product of the zeros so far comes from Newton's identities. That of four or more is flat up
    to its third derivative.
    """
    is_zero = x == 0
    others, zeros = torch.where(is_zero, 1, x), torch.where(is_zero, x, 0)
    held = others.detach()
    of_others = held.cumprod(axis) * (others / held).log().cumsum(axis).exp()
    a, b, c = (power.cumsum(axis) for power in (zeros, zeros * zeros, zeros * zeros * zeros))
    count = is_zero.cumsum(axis)
    of_zeros = (count == 0).to(x.dtype)
    for n, product in enumerate((a, (a * a - b) / 2, (a * a * a - 3 * a * b + 2 * c) / 6), 1):
        of_zeros = torch.where(count == n, product, of_zeros)
    return of_others * of_zeros


def _cumprod(x: Tensor, axis: int) -> Tensor:
    if not x.is_floating_point():
        return x.cumprod(axis, dtype=x.dtype)
    result = _running(x.detach(), axis)
    if not may_be_differentiated(x):
        return result
    return cast(with_gradient(doubled(result), _differentiable(doubled(x), axis)), x.dtype)


@RULES.maker("opreg::cumprod")
def _accumulating(node: Node) -> Rule | None:
    dtype = result_dtype(node)
    working = accumulator(dtype)

    def cumprod(x: Tensor, axis: int, _: object) -> Tensor:
        factors = cast(x if dtype.is_floating_point else cast(x, dtype), working)
        return cast(_cumprod(factors, axis), dtype)

    return None if dtype is torch.bool else cumprod


@RULES.rule("prim::reduce_prod")
def _product(x: Tensor, axes: list[int]) -> Tensor:
    """From the first factor on, as NumPy. In ATen's order a part may overflow, and then meet 0."""
    factors = merged_last(cast(x, accumulator(x.dtype)), axes)
    return cast(_cumprod(led_by(1, factors, -1), -1)[..., -1].clone(), x.dtype)


@RULES.maker("prim::matmul", "opreg::matmul")
def _multiplying(node: Node) -> Rule | None:
    dtype = result_dtype(node)
    working, is_inexact = stand_in(dtype), kind(dtype) in "fc"

    def matmul(x: Tensor, y: Tensor) -> Tensor:
        x, y = cast(cast(x, dtype), working), cast(cast(y, dtype), working)
        if is_inexact or x.device.type in ("cpu", "meta"):
            return cast(torch.matmul(x, y), dtype)
        # Other devices have no kernel for integers.
        return cast((x[..., None] * y[..., None, :, :]).sum(-2, dtype=working), dtype)

    has_vector = min(x.ndim for x in node.inputs) == 1
    return matmul if is_inexact or not (dtype is torch.bool or has_vector) else None
