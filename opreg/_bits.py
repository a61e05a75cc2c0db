"""Whether a value's bits can change, and whether two arrays have the same."""

from __future__ import annotations

from typing import Any

import numpy as np

# Types whose objects never change, and are told apart by value.
VALUES = (type(None), bool, int, float, complex, str, bytes, range, frozenset, np.generic, np.dtype)


def is_frozen(array: Any) -> bool:
    """Whether nothing can write this array's memory: it and all its bases are read-only."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(memoryview(array).obj).readonly
    except TypeError:
        return False


def same_bits(a: Any, b: Any) -> bool:
    """Equal in shape, dtype and bits, so that NaNs are equal and zeros of two signs are not."""
    bits = f"u{a.itemsize}" if a.itemsize in (1, 2, 4, 8) else f"V{a.itemsize}"
    return a.dtype == b.dtype and bool(np.array_equal(a.view(bits), b.view(bits)))


def same_elements(a: Any, b: Any) -> bool:
    a, b = np.ndarray.view(a, np.ndarray), np.ndarray.view(b, np.ndarray)
    if a.dtype.hasobject:
        return bool(a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes())
    return same_bits(a, b)


# NumPy's exact test can take exponential time. Past this much work, it counts as an overlap.
_MAX_WORK = 100_000


def arrays_overlap(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    if not np.may_share_memory(a, b):
        return False
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
