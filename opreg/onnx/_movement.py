"""Rules for the ops that make, convert and move elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._ir.nodes import Value
from opreg._ops.gather import with_size
from opreg._symbolic import Sym, SymFloat, SymInt, bounds, known, same, same_shape, sym_where
from opreg.onnx._builder import Wire
from opreg.onnx._dtypes import INT64, UINT64, DType
from opreg.onnx._exact import reinterpret, unsigned
from opreg.onnx._rules import rule
from opreg.onnx._sizes import Scope

_BEFORE_ALL, _AFTER_ALL = -(2**63), 2**63 - 1


def reshape(b: Scope, x: Wire, shape: Sequence[Any]) -> Wire:
    if x.shape is not None and same_shape(x.shape, shape):
        return x
    return b.op("Reshape", x, b.vector(shape), allowzero=1)


def expand(b: Scope, x: Wire, shape: Sequence[Any]) -> Wire:
    """For an `x` that is 0-d, or has the rank of `shape`."""
    # onnxruntime's optimizer takes an Expand from size 1 to size 0 for one that does nothing.
    empty = [axis for axis, size in enumerate(shape) if known(size == 0)]
    if empty and x.shape != ():
        x = b.op("Slice", x, [0] * len(empty), [0] * len(empty), empty)
    return b.op("Expand", x, b.vector(shape))


def filled(b: Scope, value: Any, dtype: DType, shape: Sequence[Any]) -> Wire:
    return expand(b, b.constant(value, dtype), shape)


def iota(b: Scope, size: Any, start: Any = 0, step: int = 1) -> Wire:
    return b.op("Range", b.scalar(start), b.scalar(start + size * step), step)


@rule("prim::detach", "opreg::copy", "opreg::contiguous", "opreg::to")
def _as_it_is(b: Scope, result: Value, x: Wire, *options: Any) -> Wire:
    return x


@rule("opreg::require_c_order")
def _in_c_order(b: Scope, result: None, x: Wire, message: str) -> None:
    """ONNX has no other order."""


@rule("opreg::seterr")
def _seterr(b: Scope, result: None, *modes: Any) -> None:
    """A model has no floating-point modes to leave behind."""


@rule("prim::require")
def _require(b: Scope, result: None, condition: Any, message: str) -> None:
    b.require(condition, message)


@rule("prim::item")
def _item(b: Scope, result: Any, x: Wire) -> None:
    if x.dtype == UINT64:
        b.fail_if(b.op("Greater", x, _AFTER_ALL), f"the item at {b.source} fits no int64")
    number = b.cast(reshape(b, x, [1]), np.dtype(type(np.zeros((), x.dtype).item())))
    b.observe([(result, number, f"the item at {b.source}")])


@rule("prim::scalar")
def _scalar(b: Scope, result: Value, value: Any, dtype: DType, device: Any) -> Wire:
    if not isinstance(value, Sym):
        return b.constant(value, dtype)
    x = b.exact(value)
    if dtype.kind in "iu":  # NumPy refuses a Python number that does not fit.
        info = np.iinfo(dtype)
        message = f"the number {value} at {b.source} does not fit {dtype}"
        if isinstance(value, SymFloat):
            above = b.op("Greater", x, np.nextafter(info.min, -np.inf) - (dtype != INT64))
            b.fail_if(b.op("Not", b.op("And", above, b.op("Less", x, info.max + 1))), message)
        elif isinstance(value, SymInt):
            low, high = bounds(value)
            if info.min > (_BEFORE_ALL if low is None else low):
                b.fail_if(b.op("Less", x, info.min), message)
            if info.max < (_AFTER_ALL if high is None else high):
                b.fail_if(b.op("Greater", x, info.max), message)
    return b.cast(x, dtype)


@rule("prim::iota")
def _iota(b: Scope, result: Value, size: Any, dtype: DType, device: Any) -> Wire:
    return b.cast(iota(b, size), dtype)


@rule("prim::convert")
def _convert(b: Scope, result: Value, x: Wire, dtype: DType) -> Wire:
    return b.cast(x, dtype)


@rule("prim::bitcast")
def _bitcast(b: Scope, result: Value, x: Wire, dtype: DType) -> Wire:
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return reinterpret(b, x, dtype)
    bits = reinterpret(b, x, unsigned(x.dtype))
    places = list(range(0, 8 * max(old, new), 8 * min(old, new)))  # Little-endian, as ONNX is.
    if old > new:
        parts = b.op("BitShift", b.op("Unsqueeze", bits, [-1]), places, direction="RIGHT")
        return reinterpret(b, b.cast(reshape(b, parts, result.shape), unsigned(dtype)), dtype)
    parts = b.cast(reshape(b, bits, (*result.shape, len(places))), unsigned(dtype))
    parts = b.op("BitShift", parts, places, direction="LEFT")
    return reinterpret(b, b.op("Gather", b.op("CumSum", parts, -1), -1, axis=-1), dtype)


@rule("prim::reshape", "opreg::reshape_copy")
def _reshape(b: Scope, result: Value, x: Wire, shape: Any) -> Wire:
    if x.constant is not None and x.constant.size == 1 and same_shape(shape, [1] * len(shape)):
        return b.constant(x.constant.reshape([1] * len(shape)))
    return reshape(b, x, shape)


@rule("prim::transpose")
def _transpose(b: Scope, result: Value, x: Wire, axes: Any) -> Wire:
    return x if list(axes) == sorted(axes) else b.op("Transpose", x, perm=list(axes))


@rule("prim::broadcast")
def _broadcast(b: Scope, result: Value, x: Wire, shape: Any) -> Wire:
    if same_shape(x.shape, shape):
        return x
    x = x.unexpanded or x
    if x.constant is not None and x.constant.size == 1:
        x = b.constant(x.constant.reshape(()))
    return dataclasses.replace(expand(b, x, shape), unexpanded=x)


def _is_whole(limit: Any, size: Any, step: int) -> bool:
    return same(size, limit) and (step > 0 or bool(known(size <= 1)))


@rule("prim::slice")
def _slice(b: Scope, result: Value | None, x: Wire, starts: Any, sizes: Any, steps: Any) -> Wire:
    boxes = []
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        if _is_whole(x.shape[axis], size, step):
            continue
        stop = start + size * step
        if step < 0:  # ONNX counts a negative bound from the end.
            stop = sym_where(stop < 0, _BEFORE_ALL, stop)
            start, stop = sym_where(size > 0, start, 0), sym_where(size > 0, stop, 0)
        boxes.append((start, stop, axis, step))
    return b.op("Slice", x, *map(b.vector, zip(*boxes, strict=True))) if boxes else x


@rule("prim::update_slice")
def _update_slice(
    b: Scope, result: Value, x: Wire, update: Wire, starts: Any, steps: Any, axis: int = 0
) -> Wire:
    """Widens the update to the whole of `x`, one axis at a time."""
    if axis == len(starts):
        return update
    start, size, step, limit = starts[axis], update.shape[axis], steps[axis], x.shape[axis]
    shape, rank = with_size(x.shape, axis, size), len(starts)
    box = with_size([0] * rank, axis, start), shape, with_size([1] * rank, axis, step)
    part = dataclasses.replace(_slice(b, None, x, *box), shape=shape)
    part = _update_slice(b, result, part, update, starts, steps, axis + 1)
    if _is_whole(limit, size, step):
        return part
    if step != 1:
        return _replace_at(b, x, iota(b, size, start, step), size, part, axis)
    before = b.op("Slice", x, [0], b.number(start), [axis])
    after = b.op("Slice", x, b.number(start + size), [_AFTER_ALL], [axis])
    parts = [before] * (not same(start, 0)) + [part] + [after] * (not same(start + size, limit))
    return b.op("Concat", *parts, axis=axis)


def _replace_at(b: Scope, x: Wire, indices: Wire, count: Any, updates: Wire, axis: int) -> Wire:
    """ONNX leaves open which of equal indices wins, so each place looks up its last update."""
    limit = x.shape[axis]
    news = iota(b, count, limit)
    origins = b.op("ScatterElements", iota(b, limit), indices, news, reduction="max")
    return b.op("Gather", b.op("Concat", x, updates, axis=axis), origins, axis=axis)


def _not_from_the_end(b: Scope, indices: Wire, limit: Any) -> Wire:
    """A negative index is an error for a primitive, so it becomes one that ONNX refuses too."""
    return b.op("Where", b.op("Less", indices, 0), b.scalar(limit), indices)


@rule("prim::take")
def _take(b: Scope, result: Value, x: Wire, indices: Wire, axis: int) -> Wire:
    return b.op("Gather", x, _not_from_the_end(b, indices, x.shape[axis]), axis=axis)


@rule("opreg::take")
def _numpy_take(b: Scope, result: Value, x: Wire, indices: Wire, axis: int) -> Wire:
    return b.op("Gather", x, b.cast(indices, INT64), axis=axis)


@rule("opreg::index", when=lambda result, x, indices, axis: len(indices) == 1)
def _index(b: Scope, result: Value, x: Wire, indices: list[Wire], axis: int) -> Wire:
    return _numpy_take(b, result, x, indices[0], axis)


@rule("prim::scatter")
def _scatter(b: Scope, result: Value, x: Wire, indices: Wire, updates: Wire, axis: int) -> Wire:
    places = _not_from_the_end(b, indices, x.shape[axis])
    return _replace_at(b, x, places, indices.shape[0], updates, axis)


@rule("prim::scatter_add")
def _scatter_add(b: Scope, result: Value, x: Wire, indices: Wire, updates: Wire, axis: int) -> Wire:
    places = _not_from_the_end(b, indices, x.shape[axis])
    if len(x.shape) > 1:
        if not all(known(size > 0) for size in with_size(x.shape, axis, 1)):
            # With nothing to add, the scatter would never look at the indices.
            places = b.op("Gather", iota(b, x.shape[axis]), places)
        places = reshape(b, places, with_size([1] * len(x.shape), axis, indices.shape[0]))
        places = expand(b, places, updates.shape)
    if x.dtype.kind == "b":
        counts = b.cast(x, INT64), places, b.cast(updates, INT64)
        return b.cast(b.op("ScatterElements", *counts, axis=axis, reduction="add"), x.dtype)
    return b.op("ScatterElements", x, places, updates, axis=axis, reduction="add")


@rule("prim::nonzero")
def _nonzero(b: Scope, result: Value, mask: Wire) -> Wire:
    places = b.op("Squeeze", b.op("NonZero", mask), [0])
    b.observe([(result.shape[0], b.size_of(places, 0), f"the count at {b.source}")])
    return places


@rule("prim::concatenate")
def _concatenate(b: Scope, result: Value, arrays: list[Wire], axis: int) -> Wire:
    return b.op("Concat", *arrays, axis=axis) if len(arrays) > 1 else arrays[0]
