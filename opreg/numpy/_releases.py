"""Where the NumPy releases that opreg admits differ. A Tensor follows the installed one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# Until 2.4, `round` of integers gave its argument itself, and an element could be assigned an
# array of size 1.
BEFORE_2_4 = np.__version__.startswith("2.3.")


def _takes(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except ValueError:
        return False
    return True


@cache
def ranks_empty_matrices() -> bool:
    """Whether `matrix_rank` of a matrix with no elements is 0. Early in 2.4 it was an error."""
    return _takes(np.linalg.matrix_rank, np.empty((0, 0)))


@cache
def interpolates_nothing() -> bool:
    """Whether `interp` needs no points where it is asked for no values, as from 2.5."""
    return _takes(np.interp, [], [], [])


@cache
def is_own_conjugate(dtype: np.dtype[Any]) -> bool:
    """Whether the method `conj` gives the array itself. From 2.5 it does for ml_dtypes' too."""
    array = np.zeros(1, dtype)
    return array.conj() is array


@cache
def half_keeps_its_zero() -> bool:
    """Whether `nextafter(0.0, -0.0)` is 0.0 in float16, as until 2.5, unlike in other dtypes."""
    return not np.signbit(np.nextafter(np.float16(0.0), np.float16(-0.0)))


@cache
def at_takes_weak_numbers() -> bool:
    """Whether a Python number in `ufunc.at` takes the dtype of the array, as from 2.6."""
    try:
        np.add.at(np.zeros(1, np.int8), 0, 300)
    except OverflowError:
        return True
    return False
