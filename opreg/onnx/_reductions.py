"""Rules for the ops that combine elements: reductions, sorting and products of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg._core.accumulation import widened
from opreg._ir.nodes import Value
from opreg._ops.gather import with_size
from opreg._ops.pointwise import kind
from opreg._ops.reductions import lowest
from opreg._symbolic import known
from opreg.onnx._builder import Wire
from opreg.onnx._dtypes import BOOL, INT64, UINT8, UINT64, DType, working_dtype
from opreg.onnx._movement import filled
from opreg.onnx._rules import rule
from opreg.onnx._sizes import Scope

Axes = Sequence[int]


def _reduce(b: Scope, operator: str, x: Wire, axes: Axes, keepdims: bool) -> Wire:
    # To ONNX, no axes mean all of them.
    return b.op(operator, x, list(axes), keepdims=int(keepdims)) if axes else x


def _has_elements(x: Any, axes: Axes) -> bool:
    return all(known(x.shape[axis] > 0) for axis in axes)


def _total(name: str, b: Scope, result: Value, x: Wire, axes: Axes, keepdims: bool = False) -> Wire:
    """A sum or a product, in the dtype of the result."""
    terms = b.cast(x, widened(result.dtype))
    if not axes and name == "Sum" and kind(terms.dtype) == "f":  # NumPy adds each term to 0.0.
        return b.cast(b.op("Where", b.op("Equal", terms, 0), 0, terms), result.dtype)
    # onnxruntime reduces integers in float64, which is exact only for a sum of small ones.
    small = name == "Sum" and x.dtype.kind != "f" and x.dtype.itemsize <= 2 and terms.dtype == INT64
    if kind(terms.dtype) == "f" or small:
        return b.cast(_reduce(b, f"Reduce{name}", terms, axes, keepdims), result.dtype)
    shape = x.shape
    for axis in reversed(axes):
        shape = with_size(shape, axis, 1)
        if not _has_elements(x, [axis]):
            identity = filled(b, name == "Prod", terms.dtype, shape)
            terms = b.op("Concat", identity, terms, axis=axis)
        terms = b.op("Gather", b.op(f"Cum{name}", terms, axis), [-1] if keepdims else -1, axis=axis)
        shape = shape if keepdims else shape[:axis] + shape[axis + 1 :]
    return terms


def _numpy_total(name: str, b: Scope, result: Value, x: Wire, *options: Any) -> Wire:
    return _total(name, b, result, x, *options[:2])


for _name in ("Sum", "Prod"):
    rule(f"prim::reduce_{_name.lower()}")(partial(_total, _name))
    rule(f"opreg::{_name.lower()}", when=lambda result, *_: result.dtype != BOOL)(
        partial(_numpy_total, _name)
    )


def _is_plain_mean(result: Value, x: Value, axes: Axes, keepdims: bool, dtype: Any) -> bool:
    # The mean of nothing is NaN, which ONNX leaves open. A narrower float sums in float32.
    return result.dtype.name in ("float32", "float64") and _has_elements(x, axes)


@rule("opreg::mean", when=_is_plain_mean)
def _mean(b: Scope, result: Value, x: Wire, axes: Axes, keepdims: bool, dtype: Any) -> Wire:
    return _reduce(b, "ReduceMean", b.cast(x, result.dtype), axes, keepdims)


def _comparable(b: Scope, operator: str, x: Wire) -> Wire:
    """`x` in a dtype that the operator takes, with its order kept."""
    if x.dtype == UINT64:
        return b.cast(b.op("BitwiseXor", x, 2**63), INT64)
    return b.cast(x, working_dtype(operator, x.dtype))


def _extreme(
    operator: str, b: Scope, result: Value, x: Wire, axes: Axes, keepdims: bool = False
) -> Wire:
    if not axes:
        return x
    keys = _comparable(b, operator, x)
    best = _reduce(b, operator, keys, axes, keepdims)
    if x.dtype == UINT64:
        return b.op("BitwiseXor", b.cast(best, UINT64), 2**63)
    if operator == "ReduceMax" and keys.dtype != x.dtype != BOOL and not _has_elements(x, axes):
        best = b.op("Max", best, b.cast(b.constant(lowest(x.dtype)), keys.dtype))
    if kind(x.dtype) == "f":  # onnxruntime skips a NaN.
        has_nan = _reduce(b, "ReduceMax", b.op("IsNaN", keys), axes, keepdims)
        best = b.op("Where", has_nan, np.nan, best)
    return b.cast(best, x.dtype)


rule("prim::reduce_max", "opreg::max")(partial(_extreme, "ReduceMax"))
rule("opreg::min")(partial(_extreme, "ReduceMin"))


def _place_of_extreme(
    operator: str, b: Scope, result: Value, x: Wire, axis: int, keepdims: bool
) -> Wire:
    options = {"axis": axis, "keepdims": int(keepdims)}
    place = b.op(operator, _comparable(b, operator, x), **options)
    if kind(x.dtype) != "f":
        return place
    nans = b.op("IsNaN", x)  # The first NaN wins, where onnxruntime skips it.
    has_nan = _reduce(b, "ReduceMax", nans, [axis], keepdims)
    return b.op("Where", has_nan, b.op("ArgMax", nans, **options), place)


rule("opreg::argmax")(partial(_place_of_extreme, "ArgMax"))
rule("opreg::argmin")(partial(_place_of_extreme, "ArgMin"))


@rule("prim::cumsum")
def _cumsum(b: Scope, result: Value, x: Wire, axis: int) -> Wire:
    return b.cast(b.op("CumSum", b.cast(x, widened(x.dtype)), axis), x.dtype)


@rule("opreg::cumprod", when=lambda result, *_: result.dtype != BOOL)
def _cumprod(b: Scope, result: Value, x: Wire, axis: int, dtype: DType) -> Wire:
    return b.cast(b.op("CumProd", b.cast(x, widened(dtype)), axis), dtype)


def _order(b: Scope, keys: Wire, shape: Any, axis: int) -> Wire:
    """A stable argsort of keys that hold no NaN."""
    size, options = shape[axis], {"axis": axis, "largest": 0}
    if known(size > 0):
        return b.op("TopK", keys, b.number(size), **options)
    # TopK takes at least one element, so it gets a further one that stays last.
    highest = np.inf if kind(keys.dtype) == "f" else np.iinfo(keys.dtype).max
    last = filled(b, highest, keys.dtype, with_size(shape, axis, 1))
    order = b.op("TopK", b.op("Concat", keys, last, axis=axis), b.number(size + 1), **options)
    return b.op("Slice", order, [0], [-1], [axis])


@rule("prim::argsort")
def _argsort(b: Scope, result: Value, x: Wire, axis: int) -> Wire:
    keys = _comparable(b, "TopK", x)
    if kind(x.dtype) != "f":
        return _order(b, keys, x.shape, axis)
    # ONNX gives NaN no place, so a second pass moves the NaNs behind the infinities.
    nans = b.op("IsNaN", keys)
    order = _order(b, b.op("Where", nans, np.inf, keys), x.shape, axis)
    flags = b.op("GatherElements", b.cast(nans, UINT8), order, axis=axis)
    return b.op("GatherElements", order, _order(b, flags, x.shape, axis), axis=axis)


@rule("prim::matmul")
@rule("opreg::matmul", when=lambda result, x, y: result.dtype != BOOL)
def _matmul(b: Scope, result: Value, x: Wire, y: Wire) -> Wire:
    return b.op("MatMul", b.cast(x, result.dtype), b.cast(y, result.dtype))


@rule("opreg::det")
def _det(b: Scope, result: Value, x: Wire) -> Wire:
    return b.op("Det", b.cast(x, result.dtype))
