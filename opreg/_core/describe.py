"""Short text about values and places, for errors and printed graphs."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from opreg._C import line_outside

_HIDDEN = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))


# The innermost line on the stack that belongs neither to opreg nor to NumPy.
user_line = functools.partial(line_outside, _HIDDEN)


def describe(array: Any) -> str:
    """An array's dtype and shape, and its device unless that is the CPU: `float32[2, n] npu:0`."""
    text = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
    device = getattr(array, "device", "cpu")
    return text if str(device) == "cpu" else f"{text} {device}"
