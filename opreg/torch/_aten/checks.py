"""Rules for the ops that check, and for those that act on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg._errors import GradientError, RangeError, RequirementError, ShapeError
from opreg.torch import _private
from opreg.torch._arrays import torch_dtype
from opreg.torch._aten.asserting import check
from opreg.torch._aten.dtypes import accumulator, cast, stand_in
from opreg.torch._aten.table import RULES


@RULES.rule("prim::item")
def _item(x: Tensor) -> Any:
    return (x if x.dtype is torch.uint64 else cast(x.detach(), stand_in(x.dtype))).item()


@RULES.rule("prim::require")
def _require(condition: Any, message: str) -> None:
    if isinstance(condition, Tensor):
        check(condition, RequirementError, message)
    elif isinstance(condition, torch.SymBool):
        _private.check(condition, lambda: message)
    elif not condition:
        raise RequirementError(message)


@RULES.rule("opreg::require_zero")
def _require_zero(x: Tensor, message: str) -> None:
    x = cast(x, stand_in(x.dtype))
    check((x == 0) | (x != x), GradientError, message)


@RULES.rule("opreg::checked_cast")
def _checked_cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    bound = 2 ** (8 * dtype.itemsize - 1)
    problem = f"A scalar is out of bounds for {dtype}. Use a wider dtype, or astype() to wrap it."
    whole = x.real if x.is_complex() else x
    if whole.is_floating_point():
        whole = cast(whole, accumulator(whole.dtype)).trunc()
        check(whole == whole, ShapeError, problem)
        fits = (whole >= -float(bound)) & (whole < float(bound))
    else:
        whole = cast(whole, torch.int64)
        fits = (whole >= (0 if x.dtype is torch.uint64 else -bound)) & (whole <= bound - 1)
    check(fits, RangeError, problem)
    return whole.to(torch_dtype(dtype), copy=True)


@RULES.rule("opreg::seterr")
def _seterr(*modes: Any) -> None:
    np.seterr(None, *modes)


@RULES.rule("opreg::require_c_order")
def _require_c_order(x: Tensor, message: str) -> None:
    if not x.is_contiguous():
        raise RequirementError(message)
