"""Sizes, other Python numbers, and assertions."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from opreg._ops.basics import require
from opreg._symbolic import SymBool, sym_max, sym_min, sym_not, sym_where
from opreg.torch._importer.rules.table import Cast, Function, rule, rules

_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor lshift rshift"
)
_AS_THEY_ARE = (
    *[getattr(operator, name) for name in _OPERATORS.split()],
    *(math.floor, math.ceil, math.trunc, round, abs),
)

# The Python functions that a program calls on numbers, with what keeps a number symbolic.
FUNCTIONS: dict[Any, Function] = {
    **{fn: fn for fn in _AS_THEY_ARE},
    **dict.fromkeys((torch.sym_max, max), sym_max),
    **dict.fromkeys((torch.sym_min, min), sym_min),
    **dict.fromkeys((torch.sym_not, operator.not_), sym_not),
    **dict.fromkeys((torch.sym_sqrt, math.sqrt), lambda x: x**0.5),
    math.pow: lambda x, y: (x * 1.0) ** y,
    torch.sym_float: lambda x: x * 1.0,
    torch.sym_int: math.trunc,
    torch.sym_ite: sym_where,
    torch.sym_sum: sum,
}


@rule("sym_constrain_range")
def _in_range(size: Any, low: Any, high: Any) -> None:
    if low is not None:
        require(size >= low)
    if high is not None:
        require(size <= high)


@rule("_assert_scalar")
def _assert(condition: Any, message: str = "") -> None:
    require(condition if isinstance(condition, SymBool) else condition != 0)


rules(
    Cast.NONE,
    {
        "sym_size.int size.int": lambda x, dim: x.shape[dim],
        "sym_numel numel": lambda x: x.size,
        "item _local_scalar_dense": lambda x: x.item(),
        "is_nonzero": lambda x: (x != 0).item(),
        "sym_constrain_range_for_size": lambda n, low, high: _in_range(n, low or 0, high),
        "_assert_async.|msg": lambda x, message="": require(x != 0),
        # It restates the dtype that export saw, which is the graph's too.
        "_assert_tensor_metadata": lambda *facts: None,
    },
)
