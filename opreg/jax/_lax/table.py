"""The table of rules, and the dtypes that JAX has."""

from __future__ import annotations

from functools import cache
from typing import Any, Final

import jax
import numpy as np

from opreg._lowering.rules import Rules

RULES: Final = Rules()


@cache
def holds(dtype: np.dtype[Any]) -> bool:
    """Whether JAX has arrays of this dtype, when `jax_enable_x64` is on."""
    if dtype.kind in "biufc":
        return dtype.isnative and dtype.itemsize <= (16 if dtype.kind == "c" else 8)
    return bool(jax.dtypes.issubdtype(dtype, np.floating)) and "float6" not in dtype.name
