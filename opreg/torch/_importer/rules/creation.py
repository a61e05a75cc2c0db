"""Factories. A graph's tensors are all on the CPU, whatever device the program names."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor, is_floating
from opreg._core.accumulation import as_dtype
from opreg._symbolic import SymFloat, same, sym_max
from opreg.torch._importer.rules.table import Cast, rule, rules


def _full(shape: Any, value: Any, dtype: Any) -> Any:
    if type(value) is Tensor:
        return xp.broadcast_to(as_dtype(value, dtype), tuple(shape))
    return xp.full(tuple(shape), value, dtype)


@rule("arange.start|start_step")
def _arange(start: Any, end: Any, step: Any = 1, *, dtype: Any) -> Any:
    if not any(isinstance(each, (float, SymFloat)) for each in (start, end, step)):
        return xp.arange(start, end, step)
    # Each element is rounded on its own, where NumPy goes on from the rounded first two.
    counts = xp.arange(sym_max(math.ceil((end - start) / step), 0), dtype=np.float64)
    if not is_floating(dtype):
        start, step = math.trunc(start), math.trunc(step)
    return counts if same(start, 0) and same(step, 1) else start + counts * step


@rule("linspace")
def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any) -> Any:
    if dtype.kind in "iu":
        start, end = math.trunc(start), math.trunc(end)
    counts, step = xp.arange(steps, dtype=np.float64), (end - start) / sym_max(steps - 1, 1)
    # Each half counts from its own end, so both ends are exact.
    from_end = end - step * (steps - 1 - counts)
    return xp.where(counts < sym_max(steps // 2, 1), start + step * counts, from_end)


rules(
    Cast.NONE,
    {
        "arange": lambda end, dtype: _arange(0, end, dtype=dtype),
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
        "eye.|m": lambda rows, columns=None, *, dtype: xp.eye(rows, columns, dtype=dtype),
        "full": _full,
        "scalar_tensor": lambda value, dtype: _full((), value, dtype),
        "full_like fill.Scalar|Tensor": lambda x, value, dtype: _full(x.shape, value, dtype),
        "new_full": lambda x, shape, value, dtype: _full(shape, value, dtype),
    },
)
