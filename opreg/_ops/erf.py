"""The error function, which NumPy lacks, to within two units in the last place of float64."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

_STEPS = 128  # Tabulated points per unit: a Taylor series then spans at most 1/256.
_LIMIT = 6  # From here on the float64 value is 1.
_ORDER = 7
_ORDER_FOR_FLOAT32 = 3


@cache
def _series() -> Any:
    """Row n holds the n-th Taylor coefficient at each tabulated point."""
    points = np.arange(_LIMIT * _STEPS + 1) / _STEPS
    rows = [np.array([math.erf(point) for point in points])]
    rows.append(2 / math.sqrt(math.pi) * np.exp(-points * points))
    for n in range(2, _ORDER + 1):  # From the equation f'' = -2 x f'.
        rows.append(-2 * (points * rows[-1] + rows[-2] * (n - 2) / (n - 1)) / n)
    return np.stack(rows)


def erf(x: Any) -> Any:
    """erf of a floating array, in its dtype and layout."""
    series = np.asarray(_series(), like=x)
    wide = x.astype(np.float64)
    offset = np.minimum(np.abs(wide), _LIMIT)  # Keeps a NaN, which the index must not.
    index = np.rint(np.fmin(offset, _LIMIT) * _STEPS).astype(np.intp)
    offset -= index / _STEPS
    order = _ORDER if x.dtype.itemsize > 4 else _ORDER_FOR_FLOAT32
    total = series[order].take(index)
    for n in reversed(range(order)):
        total *= offset
        total += series[n].take(index)
    result = np.empty_like(x)
    result[...] = np.copysign(total, wide)
    return result
