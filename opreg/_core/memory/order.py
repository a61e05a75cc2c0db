"""The memory order that NumPy would give a result, which decides whether a `reshape` aliases.

A device's kernels know nothing of that order, so it is found on the host: the op's CPU kernel runs
on arrays that have the arguments' order and at most two elements along each axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import CPU, Array, Device, Op, Tensor, hooks
from opreg._core.memory.layout import overlaps_itself, phantom
from opreg._core.quiet import quiet
from opreg._core.schema_info import leaves, map_leaves

Order = tuple[int, ...]  # The axes, from the longest stride to the shortest.

_MAX_KNOWN = 4096
_known: dict[Any, list[Order | None]] = {}
# Their results have the order of their first argument.
_LIKE_FIRST = {"prim::update_slice", "opreg::full_like", "opreg::empty_like"}
# Their results are in C order, and their arguments are sizes that must not be run.
_ALWAYS_C = {"opreg::reshape_copy", "opreg::full", "opreg::empty", "opreg::unravel_index"}


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order | None:
    """None for C order. An axis of one element may stand anywhere, so it stays in its place."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    by_stride = sorted(long, key=lambda axis: -abs(strides[axis]))
    if by_stride == long or 0 in shape:
        return None
    feed = iter(by_stride)
    return tuple(next(feed) if axis in long else axis for axis in range(len(shape)))


def dense_strides(shape: Sequence[int], itemsize: int, order: Order | None) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def empty_in(shape: Sequence[int], dtype: np.dtype[Any], order: Order | None) -> Array:
    if order is None:
        return np.empty(shape, dtype)
    return np.empty([shape[axis] for axis in order], dtype).transpose(inverse(order))


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def span_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array with elements reaches over, and where in them its first one is."""
    spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    return sum(map(abs, spans)) + itemsize, -sum(span for span in spans if span < 0)


def keeps_strides(op: Op, values: Sequence[Any]) -> bool:
    """Whether this is a copy that a kernel must not be able to tell from its source."""
    if op.name != "opreg::copy" or values[1] != "strides" or not values[0].size:
        return False
    x = values[0]
    return not overlaps_itself(phantom(x.shape, x.dtype, hooks.strides_on_device(x)))


def result_orders(op: Op, values: Sequence[Any], results: Sequence[Tensor]) -> list[Order | None]:
    """The order of each result of a built-in op."""
    if op.name in _ALWAYS_C or all(sum(n > 1 for n in r.shape) < 2 for r in results):
        return [None] * len(results)
    if op.name in _LIKE_FIRST:
        like, (result,) = values[0], results
        same_rank = like.ndim == result.ndim
        return [order_of(like.shape, hooks.strides_on_device(like)) if same_rank else None]
    key = (op, repr(map_leaves(_pattern, list(values), Tensor)))
    if key not in _known:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[key] = orders = _simulate(op, values)
    else:
        orders = _known.get(key, [])
    if len(orders) != len(results):
        return [None] * len(results)
    pairs = zip(orders, results, strict=True)
    return [order if order and len(order) == r.ndim else None for order, r in pairs]


def _pattern(tensor: Tensor) -> tuple[Any, ...]:
    shape, strides = tensor.shape, hooks.strides_on_device(tensor)
    signs = tuple((stride > 0) - (stride < 0) for stride in strides)
    return tuple(min(n, 2) for n in shape), tensor.dtype.name, order_of(shape, strides), signs


def _miniature(tensor: Tensor) -> Array:
    shape, _, order, signs = _pattern(tensor)
    array = empty_in(shape, tensor.dtype, order)
    array[...] = tensor.dtype == np.bool_  # An index of 0 is in bounds, and a true mask picks all.
    key = [slice(None, None, sign) if sign else slice(0, 1) for sign in signs]
    return np.broadcast_to(array[(*key, ...)], shape)


def _simulate(op: Op, values: Sequence[Any]) -> list[Order | None]:
    arguments = map_leaves(
        lambda v: CPU if type(v) is Device else _miniature(v), list(values), (Tensor, Device)
    )
    try:
        with quiet():
            result = op.kernel("CPU")(*arguments)
    except Exception:  # It rejects zeros, or has an argument that names a size.
        return []
    return [order_of(a.shape, a.strides) for a in leaves(result, (np.ndarray, np.generic))]
