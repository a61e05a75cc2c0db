"""The one model of how the result of a built-in op lies in memory.

That decides whether a `reshape` aliases, and what a custom kernel sees. An op's `layout` fact says
it where a simple rule holds. Otherwise the op's CPU kernel runs on miniatures: zeros that have the
order of the operands, and at most two elements along each axis. Devices, captures, passes and
`vmap` all ask here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import hooks
from opreg._core.device import CPU, Device
from opreg._core.facts import LayoutRule
from opreg._core.memory.layout import Order, empty_in, order_of, phantom, zeros_with
from opreg._core.memory.overlap import overlaps_itself
from opreg._core.op import Op
from opreg._core.quiet import quiet
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.tensor import Array, Shape, Tensor

# An operand is a real Tensor of any device, or a phantom.
_OPERANDS = (Tensor, np.ndarray)
_MAX_KNOWN = 4096
_known: dict[Any, list[Order | None] | None] = {}


def layout_rule(op: Op, values: Sequence[Any]) -> LayoutRule:
    rule = op._layout
    return rule(*values) if callable(rule) else rule


def keeps_strides(op: Op, values: Sequence[Any]) -> bool:
    """Whether this is a copy that a kernel must not be able to tell from its source."""
    if layout_rule(op, values) != "same" or not values[0].size:
        return False
    x = values[0]
    return not overlaps_itself(phantom(x.shape, x.dtype, _strides(x)))


def result_orders(
    op: Op, values: Sequence[Any], shapes: Sequence[Shape], insists: bool = False
) -> list[Order | None] | None:
    """The order of each result, given their shapes. None if the kernel rejects miniatures.

    With `insists` the kernel then gets full-size zeros, as it must where an argument names a size.
    """
    rule = layout_rule(op, values)
    if rule == "C" or all(sum(size > 1 for size in shape) < 2 for shape in shapes):
        return [None] * len(shapes)
    if rule in ("first", "same"):
        like, (shape,) = values[0], shapes
        return [order_of(like.shape, _strides(like)) if like.ndim == len(shape) else None]
    key = (op, repr(map_leaves(_pattern, list(values), _OPERANDS)))
    orders = _known.get(key)
    if key not in _known:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        orders = _known[key] = _run_kernel(op, values, _miniature)
    if orders is None and insists:
        orders = _run_kernel(op, values, lambda x: zeros_with(x.shape, x.dtype, _strides(x)))
    if orders is None or len(orders) != len(shapes):
        return None
    pairs = zip(orders, shapes, strict=True)
    return [order if order and len(order) == len(shape) else None for order, shape in pairs]


def _strides(x: Any) -> tuple[int, ...]:
    return x.strides if type(x) is not Tensor else hooks.driver.strides(x)


def _pattern(x: Any) -> tuple[Any, ...]:
    shape, strides = x.shape, _strides(x)
    signs = tuple((stride > 0) - (stride < 0) for stride in strides)
    return tuple(min(size, 2) for size in shape), x.dtype.name, order_of(shape, strides), signs


def _miniature(x: Any) -> Array:
    shape, _, order, signs = _pattern(x)
    array = empty_in(shape, x.dtype, order)
    array[...] = x.dtype == np.bool_  # An index of 0 is in bounds, and a true mask picks all.
    key = [slice(None, None, sign) if sign else slice(0, 1) for sign in signs]
    return np.broadcast_to(array[(*key, ...)], shape)


def _run_kernel(
    op: Op, values: Sequence[Any], stand_in: Callable[[Any], Array]
) -> list[Order | None] | None:
    arguments = map_leaves(
        lambda v: CPU if type(v) is Device else stand_in(v), list(values), (*_OPERANDS, Device)
    )
    try:
        with quiet():
            result = op.kernel("CPU")(*arguments)
    except Exception:
        return None
    return [order_of(a.shape, a.strides) for a in leaves(result, (np.ndarray, np.generic))]
