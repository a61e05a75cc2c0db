"""Built-in ops for which NumPy leaves an order open, with the form that all right results share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from opreg._core import Array


def _parts_sorted(result: Array, x: Array, kth: Sequence[int], axis: int) -> Array:
    size = max(x.shape[axis], 1)
    cuts = sorted({k % size + side for k in kth for side in (0, 1)})
    return np.concatenate([np.sort(part, axis) for part in np.split(result, cuts, axis)], axis)


def _chosen_parts_sorted(result: Array, x: Array, kth: Sequence[int], axis: int) -> Array:
    return _parts_sorted(np.take_along_axis(x, result, axis), x, kth, axis)


def _chosen(result: Array, x: Array, axis: int, kind: str | None) -> Array:
    return result if kind in ("stable", "mergesort") else np.take_along_axis(x, result, axis)


# Each takes the result and the arguments.
OPEN_ORDERS: Final[dict[str, Callable[..., Array]]] = {
    "opreg::partition": _parts_sorted,
    "opreg::argpartition": _chosen_parts_sorted,
    "opreg::argsort": _chosen,
    "opreg::unique": lambda result, x, equal_nan, sorted: result if sorted else np.sort(result),
}
