"""Short text about values and places, for errors and printed graphs."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

_HIDDEN = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))


def user_line() -> str:
    """The innermost line on the stack that belongs neither to opreg nor to NumPy."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_HIDDEN):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def describe(array: Any) -> str:
    """An array's dtype and shape, and its device unless that is the CPU: `float32[2, n] npu:0`."""
    text = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
    device = getattr(array, "device", "cpu")
    return text if str(device) == "cpu" else f"{text} {device}"
