"""Functions that repeat, rotate, drop or insert elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin, memo
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, IndexingError, ShapeError
from opreg._ops import basics, gather, views
from opreg._ops.pointwise import kind
from opreg._ops.shapes import as_shape, as_size, check_broadcast, check_sizes, normalize_axis
from opreg._symbolic import Size, Sym, data_symbol, expect, same, sym_max, sym_prod
from opreg.numpy import _reductions
from opreg.numpy._conversion import tensor_of
from opreg.numpy._creation import empty_like, ones_like, zeros
from opreg.numpy._cumulative import cumsum
from opreg.numpy._dtypes import cast
from opreg.numpy._elementwise import where
from opreg.numpy._index_keys import as_index_array
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import expand_dims, moveaxis, ravel
from opreg.numpy._operands import (
    INT64,
    as_arrays,
    beside,
    count_up,
    is_sequence,
    stored,
    translated,
)
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._sorting import argsort

__all__ = ["delete", "insert", "repeat", "resize", "roll", "tile"]


def _spread(x: Tensor, key: Sequence[Any], wide: Sequence[Size], shape: Sequence[Size]) -> Tensor:
    """`x` with the new axes of `key`, broadcast to `wide`, and laid out afresh as `shape`."""
    stretched = views.broadcast(views.getitem(x, tuple(key)), tuple(wide))
    return views.reshape(basics.copy(stretched, "C"), tuple(shape))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    x, counts = tensor_of(A), as_shape(reps)
    check_sizes(counts)
    x = expand_dims(x, tuple(range(len(counts) - x.ndim)))
    if all(same(count, 1) for count in counts):
        return basics.copy(x, "K")
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    wide = [size for pair in pairs for size in pair]
    return _spread(x, (None, slice(None)) * x.ndim, wide, [count * size for count, size in pairs])


def _repeat_abstract(x: Tensor, count: Size, axis: int) -> Tensor:
    return abstract_tensor(
        gather.with_size(x.shape, axis, x.shape[axis] * count), x.dtype, x.device
    )


def _repeat_composite(x: Tensor, count: Size, axis: int) -> Tensor:
    wide = (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])
    return _spread(x, gather.along(axis + 1, None), wide, _repeat_abstract(x, count, axis).shape)


REPEAT = define_builtin(
    "opreg::repeat(Tensor x, SymInt count, int axis) -> Tensor",
    cpu=lambda x, count, axis: x.repeat(count, axis),
    abstract=_repeat_abstract,
    composite=_repeat_composite,
)


def _sources_abstract(counts: Tensor) -> Tensor:
    facts = memo(counts)
    if "total" not in facts:
        facts["total"] = data_symbol(min=0)
    return abstract_tensor((facts["total"],), INT64, counts.device)


def _sources_composite(counts: Tensor) -> Tensor:
    total = sym_max(_reductions.sum(counts).item(), 0)
    # Each element's run ends at a mark. A negative count marks out of bounds, which is refused.
    ends = where(counts < 0, total + 1, cumsum(counts))
    marks = gather.scatter_add(zeros(total + 1, dtype=INT64), ends, ones_like(counts), 0)
    result: Tensor = cumsum(marks[:total])
    return result


# Position i, counts[i] times over: where each element of a repeat comes from.
REPEAT_SOURCES = define_builtin(
    "opreg::repeat_sources(Tensor counts) -> Tensor",
    cpu=lambda counts: np.arange(counts.size, dtype=INT64, like=counts).repeat(counts),
    abstract=_sources_abstract,
    composite=_sources_composite,
)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x = a if isinstance(a, Tensor) else as_arrays([a, repeats])[0]
    if axis is None or x.ndim == 0:
        x, axis = ravel(x), axis or 0
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if not is_sequence(repeats):
        count = as_size(repeats)
        check_sizes([count])
        result: Tensor = call(REPEAT, x, count, axis)
        return result
    counts = as_index_array(x, repeats)
    if kind(counts.dtype) not in "biu":
        raise CallError(f"repeat needs integer counts, but got {counts.dtype}.")
    check_broadcast(counts.shape, (size,))
    if same(counts.shape[0], 1) and counts.dtype != np.bool_:
        return repeat(x, counts[0], axis)
    if isinstance(counts, np.ndarray) and same(counts.size, size):
        sources = beside(x, translated(np.repeat)(np.arange(counts.size, dtype=INT64), counts))
    else:
        counts = cast(beside(x, counts), INT64)
        if not same(counts.shape[0], size):
            counts = views.broadcast(counts, (size,))
        sources = call(REPEAT_SOURCES, counts)
    return gather.take(x, sources, axis)


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Tensor:
    x, shape = ravel(a), as_shape(new_shape)
    check_sizes(shape)
    # An empty array gives zeros: the one that is appended here, which no other reaches.
    padded = gather.concatenate([x, basics.full_like(x, 0, shape=(1,))], 0)
    sources = count_up(x, sym_prod(shape)) % sym_max(x.size, 1)
    return views.reshape(gather.take(padded, sources, 0), shape)


def _roll_abstract(x: Tensor, shifts: Sequence[Size], axes: Sequence[int]) -> Tensor:
    if len(shifts) != len(axes):
        raise ShapeError(f"roll needs a shift for each axis, but got {shifts} for {axes}.")
    for axis in axes:
        normalize_axis(axis, x.ndim)
    return abstract_tensor(x.shape, x.dtype, x.device)


def _roll_composite(x: Tensor, shifts: Sequence[Size], axes: Sequence[int]) -> Tensor:
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        x = gather.take(x, (count_up(x, size) - shift) % sym_max(size, 1), axis)
    return x


def _roll_backward(ctx: Any, grad: Tensor) -> Any:
    return call(ROLL, grad, [-shift for shift in ctx.inputs.shifts], ctx.inputs.axes)


ROLL = define_builtin(
    "opreg::roll(Tensor x, SymInt[] shifts, int[] axes) -> Tensor",
    cpu=lambda x, shifts, axes: np.roll(x, tuple(shifts), tuple(axes)),
    abstract=_roll_abstract,
    autograd=_roll_backward,
    composite=_roll_composite,
    saves=[],
    linear=UNARY_LINEAR,
)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = tensor_of(a)
    if axis is None:
        return views.reshape(roll(ravel(x), shift, 0), x.shape)
    shifts = as_shape(shift)
    axes = [normalize_axis(each, x.ndim) for each in as_shape(axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    elif len(shifts) != len(axes):
        raise ShapeError(f"roll needs a shift for each axis, but got {shift!r} for {axis!r}.")
    result: Tensor = call(ROLL, x, shifts, axes) if axes else basics.copy(x, "K")
    return result


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    x = arr if isinstance(arr, Tensor) else as_arrays([arr, obj])[0]
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    size = x.shape[axis]
    dropped: Any = obj if isinstance(obj, slice | Sym) else as_index_array(x, obj)
    is_mask = getattr(dropped, "dtype", None) == np.bool_
    if is_mask:
        fits = dropped.ndim == 1 and dropped.shape[0] == size
        expect(fits, lambda: ShapeError(f"delete needs a 1-d mask of size {size}."))
    elif isinstance(dropped, Sym) or getattr(dropped, "shape", None) == ():
        counter = count_up(x, size)
        rest = counter[1:]
        return gather.take(x, rest - (rest <= counter[obj]), axis)
    bounds = (obj.start, obj.stop, obj.step) if isinstance(obj, slice) else (dropped,)
    if any(isinstance(value, Tensor | Sym) for value in (size, *bounds)):
        places = ravel(count_up(x, size)[dropped])
        keep = basics.full_like(places, True, bool, (size,))
        keep = gather.scatter(keep, places, basics.full_like(places, False, bool), 0)
        return gather.take(x, gather.nonzero(keep), axis)
    kept = translated(np.delete)(np.arange(size, dtype=INT64), dropped)
    return gather.take(x, beside(x, kept), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """`arr` with `values` put before the index `obj`, or before each of several."""
    first = next((each for each in (arr, obj, values) if isinstance(each, Tensor)), None)
    x = tensor_of(arr) if first is None else beside(first, arr)
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    size, new = x.shape[axis], stored(x, values)
    places = count_up(x, size)[obj] if isinstance(obj, slice) else beside(x, as_index_array(x, obj))
    if kind(places.dtype) not in "iu" or places.ndim > 1:
        raise unsupported("numpy.insert at anything but an integer, a vector of them or a slice")
    places = cast(places, INT64)
    inside = _reductions.all((-size <= places) & (places <= size)).item()
    expect(inside, lambda: IndexingError(f"insert: an index is out of bounds for size {size}."))
    places = where(places < 0, places + size, places)
    if places.size == 1:  # All the values go in at this one place.
        new = expand_dims(new, tuple(range(x.ndim - new.ndim)))
        new = new if places.ndim else moveaxis(new, 0, axis)
        places = views.broadcast(ravel(places), (new.shape[axis],))
    block = empty_like(x, shape=gather.with_size(x.shape, axis, places.size))
    block[...] = new
    # A stable sort puts each new item before the old one at its place.
    order = argsort(concat([places, count_up(x, size)]), stable=True)
    return gather.take(concat([block, x], axis), order, axis)
