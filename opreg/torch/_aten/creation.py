"""Rules that make, copy and convert arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg._errors import RangeError
from opreg.torch._arrays import torch_dtype
from opreg.torch._aten.asserting import check
from opreg.torch._aten.dtypes import cast, filled, stand_in
from opreg.torch._aten.gradients import refusing_gradient
from opreg.torch._aten.table import RULES

DType = np.dtype[Any]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _filled(shape: Any, value: Any, place: torch.device) -> Tensor:
    """`value` is a 0-d array. ATen would refuse a number that overflows, and round one twice."""
    dtype = torch_dtype(value.dtype)
    number = (value.view(np.int64) if dtype is torch.uint64 else value).item()
    return cast(filled(shape, number, stand_in(dtype), place), dtype)


def _symbolic(value: Any, dtype: torch.dtype, place: torch.device) -> Tensor:
    if isinstance(value, torch.SymFloat):
        held = torch.float32 if place.type == "mps" else torch.float64
    else:
        held = torch.int64
        value = torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value
    exact = torch.scalar_tensor(value, dtype=held, device=place)
    if not (dtype.is_floating_point or dtype.is_complex or dtype in (torch.bool, held)):
        limits, whole = torch.iinfo(dtype), exact.to(torch.int64)
        fits = (whole >= limits.min) & (whole <= min(limits.max, 2**63 - 1))
        check(fits, RangeError, f"A number is out of bounds for {dtype}. Use a wider dtype.")
    return cast(exact, dtype)


@RULES.rule("prim::scalar")
def _scalar(value: Any, dtype: DType, place: torch.device) -> Tensor:
    if isinstance(value, _SYMBOLIC):
        return _symbolic(value, torch_dtype(dtype), place)
    with np.errstate(all="ignore"):
        return _filled((), np.array(value, dtype), place)


@RULES.rule("opreg::full")
def _full(shape: Any, value: Any, dtype: DType, place: torch.device) -> Tensor:
    if isinstance(value, _SYMBOLIC):
        return _copy(_symbolic(value, torch_dtype(dtype), place).expand(shape), "C")
    with np.errstate(all="ignore"):
        return _filled(shape, np.full((), value, dtype), place)


@RULES.rule("prim::iota")
def _iota(size: Any, dtype: DType, place: torch.device) -> Tensor:
    return cast(torch.arange(size, device=place), torch_dtype(dtype))


@RULES.rule("prim::convert")
def _convert(x: Tensor, dtype: DType) -> Tensor:
    result = cast(x, torch_dtype(dtype))
    return x.clone() if result is x else result


@RULES.rule("opreg::copy", when=lambda node: node.args[1] != "F")
def _copy(x: Tensor, order: str) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if order == "C" else x.clone()


@RULES.rule("opreg::to")
def _to(x: Tensor, place: torch.device) -> Tensor:
    return x.to(place, copy=True)


@RULES.rule("prim::bitcast")
def _bitcast(x: Tensor, dtype: DType) -> Tensor:
    wanted, shape = torch_dtype(dtype), list(x.shape)
    if wanted is x.dtype:
        return x.clone()
    if wanted.itemsize != x.itemsize:
        shape[-1] = shape[-1] * x.itemsize // wanted.itemsize
    if x.is_complex() and wanted is x.dtype.to_real():
        return torch.stack([x.real, x.imag], -1).reshape(shape)
    if wanted.is_complex and x.dtype is wanted.to_real():
        return torch.complex(*x.reshape(*shape, 2).unbind(-1))
    if wanted.itemsize == x.itemsize:
        result = x.detach().clone().view(wanted)
    else:
        # Flat, since ATen looks at the strides of axes that have one element or none.
        flat = x.detach().reshape(-1)
        result = flat.new_empty(flat.shape).copy_(flat).view(wanted).reshape(shape)
    if not all(each.is_floating_point or each.is_complex for each in (x.dtype, wanted)):
        return result
    problem = f"no gradient passes from the bits of {x.dtype} read as {wanted}"
    return refusing_gradient(result, x, f"{problem}: use astype, or detach() first")
