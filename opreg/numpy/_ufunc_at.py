"""The op behind `ufunc.at`, which applies a ufunc once for each time that an index occurs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, define_builtin
from opreg._core.accumulation import FLOAT32, as_dtype, is_narrow, widened
from opreg._core.memory.layout import span_of
from opreg._errors import CallError
from opreg._ops import gather, views
from opreg._ops.pointwise import kind
from opreg._ops.protocol import np_protocol
from opreg._ops.scaling import balanced, normalized, scaled
from opreg._ops.shapes import check_broadcast
from opreg._ops.writes import assign
from opreg._symbolic import bounds, example
from opreg.numpy._arithmetic import maximum
from opreg.numpy._cumulative import ACCUMULATING
from opreg.numpy._dtypes import cast
from opreg.numpy._elementwise import where
from opreg.numpy._index_ops import Selection, apart_from, key_of
from opreg.numpy._operands import count_up, translated

# These give the same low bits whatever the width of the integers that they compute in.
_WRAPPING = {"add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"}
_ASSOCIATIVE = _WRAPPING - {"subtract"} | {
    *("maximum", "minimum", "fmax", "fmin", "gcd", "hypot", "logaddexp", "logaddexp2"),
    *("logical_and", "logical_or", "logical_xor"),
}
# Any other ufunc takes a step for each update. Past this many the op is better left whole.
_MOST_STEPS = 1024
# No array has more indices than this, which bounds the steps of a scan of symbolic length.
_MOST_UPDATES = 2**40


def _named(name: str) -> np.ufunc:
    ufunc = vars(np).get(name)  # The name may come from a file, and getattr imports submodules.
    if not isinstance(ufunc, np.ufunc):
        raise CallError(f"{name!r} is not a ufunc of NumPy.")
    return ufunc


def _cpu(x: Any, indices: Sequence[Any], axis: int, value: Any, ufunc: str) -> None:
    key = key_of(x, [apart_from(x, index) for index in indices], axis)
    if value is None or not _accumulates(ufunc, x):
        _named(ufunc).at(x, key, *(() if value is None else (apart_from(x, value),)))
        return
    totals = _wide_twin(x)
    totals[key] = x[key]
    _named(ufunc).at(totals, key, widened(value))
    x[key] = totals[key]


def _accumulates(ufunc: str, x: Any) -> bool:
    return is_narrow(x.dtype) and _named(ufunc) in ACCUMULATING


def _wide_twin(x: Any) -> Any:
    """An unset float32 array whose elements overlap as those of x do. Unused pages are free."""
    strides = [stride * 4 // x.itemsize if x.size else 0 for stride in x.strides]
    nbytes, first = span_of(x.shape, strides, 4)
    return np.ndarray(x.shape, FLOAT32, np.empty(nbytes, np.uint8).data, first, strides)


def _result_dtype(ufunc: str, x: Tensor, value: Tensor | None) -> np.dtype[Any]:
    dtypes = (x.dtype, None) if value is None else (x.dtype, value.dtype, None)
    dtype: np.dtype[Any] = translated(_named(ufunc).resolve_dtypes)(dtypes)[-1]
    return dtype


def _abstract(
    x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor | None, ufunc: str
) -> None:
    _result_dtype(ufunc, x, value)
    shape = Selection(x.shape, indices, axis).shape
    if value is not None:
        check_broadcast(value.shape, shape)


def _can_combine(ufunc: str, x: Tensor, value: Tensor) -> bool:
    """Whether updates may be cast to the dtype of `x` and combined before they are applied."""
    ours, loop = kind(x.dtype), kind(_result_dtype(ufunc, x, value))
    if ufunc not in _ASSOCIATIVE and ufunc != "subtract":
        return False
    if ufunc.startswith("logical_"):
        return value.dtype in (x.dtype, np.bool_)
    if ours in "iu":
        return loop in "iu" and (ufunc in _WRAPPING or np.can_cast(value.dtype, x.dtype))
    return ours == loop


def _by_scan(ufunc: np.ufunc, x: Tensor, places: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Sort by place, then double the reach of each update until the last of a run holds all."""
    order = np_protocol.argsort(places, stable=True)
    places, updates = gather.take(places, order, 0), gather.take(updates, order, axis)
    counter = count_up(x, places.shape[0])
    exponents = None
    if ufunc is np.multiply and kind(x.dtype) in "fc":
        updates, exponents = balanced(updates, axis)
    most = bounds(places.shape[0])[1]
    reach = 1
    while reach < (_MOST_UPDATES if most is None else most):
        earlier = maximum(counter - reach, 0)
        in_run = (counter >= reach) & (gather.take(places, earlier, 0) == places)
        in_run = in_run[(..., *(None,) * (x.ndim - axis - 1))]
        combined = cast(ufunc(gather.take(updates, earlier, axis), updates), x.dtype)
        updates = where(in_run, combined, updates)
        if exponents is not None:
            exponents = exponents + where(in_run, gather.take(exponents, earlier, axis), 0)
        reach *= 2
    old = gather.take(x, places, axis)
    if exponents is None:
        new = ufunc(old, updates)
    else:
        old, own = normalized(old)
        new = scaled(old * updates, own + exponents)
    return gather.scatter(x, places, cast(new, x.dtype), axis)


def _one_by_one(
    ufunc: np.ufunc, x: Tensor, places: Tensor, updates: Tensor | None, axis: int
) -> Tensor:
    for step in range(places.shape[0]):
        one = slice(step, step + 1)
        operands = () if updates is None else (updates[gather.along(axis, one)],)
        new = ufunc(gather.take(x, places[one], axis), *operands)
        x = gather.scatter(x, places[one], cast(new, x.dtype), axis)
    return x


def _updated(
    x: Tensor, picked: Selection, axis: int, value: Tensor | None, ufunc: str
) -> Tensor | None:
    old, places = views.reshape(x, picked.merged), picked.positions()
    if value is None or not _can_combine(ufunc, x, value):
        steps = example(places.shape[0])
        if steps is None or steps > _MOST_STEPS:
            return None
        updates = None if value is None else picked.updates(value)
        return _one_by_one(_named(ufunc), old, places, updates, axis)
    updates = picked.updates(cast(value, x.dtype))
    if ufunc in ("add", "subtract") and x.dtype != np.bool_:
        updates = updates if ufunc == "add" else cast(-updates, x.dtype)  # In its byte order.
        return gather.scatter_add(old, places, updates, axis)
    return _by_scan(_named(ufunc), old, places, updates, axis)


def _composite(
    x: Tensor, indices: Sequence[Tensor], axis: int, value: Tensor | None, ufunc: str
) -> Any:
    old, value = widened((x, value)) if _accumulates(ufunc, x) else (x, value)
    new = _updated(old, Selection(x.shape, indices, axis), axis, value, ufunc)
    if new is None:
        return NotImplemented
    assign(x, views.reshape(as_dtype(new, x.dtype), x.shape))
    return None


UFUNC_AT = define_builtin(
    "opreg::ufunc_at(Tensor(a!) x, Tensor[] indices, int axis, Tensor? value, str ufunc) -> ()",
    cpu=_cpu,
    abstract=_abstract,
    composite=_composite,
)
