"""The table of rules."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from opreg._errors import UnsupportedError
from opreg._lowering.rules import Rules
from opreg.torch._arrays import torch_dtype

RULES: Final = Rules()


def holds(dtype: np.dtype[Any]) -> bool:
    try:
        torch_dtype(dtype)
    except UnsupportedError:
        return False
    return True
