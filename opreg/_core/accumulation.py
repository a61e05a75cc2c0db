"""Floats narrower than float32 accumulate in it, and are rounded once at the end.

This departs from NumPy, whose sum of 4,096 bfloat16 ones is 256. The functions here take bare
arrays and Tensors alike, so a kernel and a Composite share them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core.tensor import is_floating

Function = Callable[..., Any]
FLOAT32 = np.dtype(np.float32)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize < 4 and is_floating(dtype)


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT32 if is_narrow(dtype) else dtype


def as_dtype(x: Any, dtype: np.dtype[Any]) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(value: Any) -> Any:
    """An array or a dtype, or a list of them, with float32 in place of any narrower float."""
    if isinstance(value, np.dtype):
        return working_dtype(value)
    if isinstance(value, (list, tuple)):
        return type(value)(map(widened, value))
    return as_dtype(value, working_dtype(value.dtype)) if hasattr(value, "dtype") else value


def in_float32(dtype: np.dtype[Any], fn: Function, *values: Any) -> Any:
    """`fn(*values)`, whose result has `dtype`. If that is narrow, `fn` gets widened values."""
    return as_dtype(fn(*widened(values)), dtype) if is_narrow(dtype) else fn(*values)
