"""Factories. A graph's tensors are all on the CPU, whatever device the program names."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor
from opreg._nn.defining import as_dtype
from opreg._symbolic import SymFloat, same, sym_max
from opreg.torch._importer.rules.table import Cast, rule, rules


def _full(shape: Any, value: Any, dtype: Any) -> Any:
    if type(value) is Tensor:
        return xp.broadcast_to(as_dtype(value, dtype), tuple(shape))
    return xp.full(tuple(shape), value, dtype)


@rule("arange.start|start_step")
def _arange(start: Any, end: Any, step: Any = 1) -> Any:
    if not any(isinstance(each, (float, SymFloat)) for each in (start, end, step)):
        return xp.arange(start, end, step)
    # Each element is rounded on its own, where NumPy goes on from the rounded first two.
    counts = xp.arange(sym_max(math.ceil((end - start) / step), 0), dtype=np.float64)
    return counts if same(start, 0) and same(step, 1) else start + counts * step


rules(
    Cast.NONE,
    {
        "arange": lambda end: _arange(0, end),
        "empty.memory_format empty_strided empty_permuted": lambda shape, *layout, dtype: xp.empty(
            tuple(shape), dtype
        ),
        "empty_like": lambda x, dtype: xp.empty(x.shape, dtype),
        "new_empty new_empty_strided": lambda x, shape, *layout, dtype: xp.empty(
            tuple(shape), dtype
        ),
        "zeros": lambda shape, dtype: _full(shape, 0, dtype),
        "ones": lambda shape, dtype: _full(shape, 1, dtype),
        "zeros_like zero": lambda x, dtype: _full(x.shape, 0, dtype),
        "ones_like": lambda x, dtype: _full(x.shape, 1, dtype),
        "new_zeros": lambda x, shape, dtype: _full(shape, 0, dtype),
        "new_ones": lambda x, shape, dtype: _full(shape, 1, dtype),
        "eye.|m": lambda *sizes, dtype: xp.eye(*sizes, dtype=dtype),
    },
)
rules(
    Cast.NONE,
    {
        "full": _full,
        "scalar_tensor": lambda value, dtype: _full((), value, dtype),
        "full_like fill.Scalar|Tensor": lambda x, value, dtype: _full(x.shape, value, dtype),
        "new_full": lambda x, shape, value, dtype: _full(shape, value, dtype),
    },
)
