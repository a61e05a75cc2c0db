"""Functions that read or write the elements that indices or masks select."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, as_scalar, call, define_builtin
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, IndexingError, ShapeError
from opreg._ops import gather, views
from opreg._ops.pointwise import kind
from opreg._ops.shapes import as_shape, as_size, normalize_axis
from opreg._ops.writes import assign
from opreg._symbolic import Sym, data_symbol, expect, same, sym_max, sym_min, sym_prod
from opreg.numpy import _elementwise, _reductions
from opreg.numpy._arithmetic import maximum, minimum
from opreg.numpy._conversion import tensor_of
from opreg.numpy._creation import ones_like, zeros
from opreg.numpy._dtypes import NUMBERS, cast, check_cast, result_type
from opreg.numpy._elementwise import clip
from opreg.numpy._index_keys import as_index_array
from opreg.numpy._index_ops import (
    COPYTO,
    INDEX,
    checked,
    flat_indices,
    grid_indices,
    index_abstract,
    index_composite,
    index_gradient,
    index_put,
    key_of,
    mask_indices,
    unravel,
)
from opreg.numpy._indexing import setitem, without_leading_ones
from opreg.numpy._manipulation import ravel
from opreg.numpy._operands import (
    INT64,
    as_arrays,
    beside,
    check_target,
    count_up,
    stored,
    write_bare,
)
from opreg.numpy._outputs import write_out
from opreg.numpy._protocols import implements

__all__ = [
    "argwhere",
    "bincount",
    "choose",
    "compress",
    "copyto",
    "extract",
    "flatnonzero",
    "nonzero",
    "put",
    "put_along_axis",
    "putmask",
    "ravel_multi_index",
    "take",
    "take_along_axis",
    "unravel_index",
]

_BOOL = np.dtype(bool)
_FLOAT64 = np.dtype(np.float64)


def _take_cpu(x: Any, indices: Any, axis: int) -> Any:
    key_of(x, [indices], axis)
    return x.take(indices, axis)


def _take_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    return {"x": index_gradient(ctx.inputs.x, [ctx.inputs.indices], ctx.inputs.axis, grad)}


# As opreg::index with one array, but its result is in C order.
TAKE = define_builtin(
    "opreg::take(Tensor x, Tensor indices, int axis) -> Tensor",
    cpu=_take_cpu,
    abstract=lambda x, indices, axis: index_abstract(x, [indices], axis),
    autograd=_take_backward,
    composite=lambda x, indices, axis: index_composite(x, [indices], axis),
    saves=["indices"],
    linear=UNARY_LINEAR,
)


def _positions(x: Tensor, indices: Any, size: Any, mode: str) -> Tensor:
    """`indices` as int64, brought into an axis of `size` as `mode` says."""
    places = beside(x, as_index_array(x, indices))
    if kind(places.dtype) not in "biu":
        raise CallError(f"Indices must be integers, but got {places.dtype}.")
    places = cast(places, INT64)
    # An empty axis leaves 0, which is then refused as out of bounds.
    if mode == "wrap":
        places = places % sym_max(size, 1)
    elif mode == "clip":
        places = maximum(minimum(places, size - 1), 0)
    elif mode != "raise":
        raise ShapeError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    return places


def _along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    x = tensor_of(a)
    if axis is None or x.ndim == 0:
        return ravel(x), normalize_axis(axis or 0, 1)
    return x, normalize_axis(axis, x.ndim)


@implements(np.take)
def take(
    a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Tensor:
    x, axis = _along(a if isinstance(a, Tensor) else as_arrays([a, indices])[0], axis)
    result = as_scalar(call(TAKE, x, _positions(x, indices, x.shape[axis], mode), axis))
    written: Tensor = write_out(result, out)
    return written


def _along_indices(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if kind(indices.dtype) not in "iu":
        raise IndexingError(f"Indices must be integers, but got {indices.dtype}.")
    if indices.ndim != x.ndim:
        raise ShapeError(f"The indices need {x.ndim} axes, as the array has, not {indices.ndim}.")
    grid = grid_indices(x, gather.with_size(x.shape, axis, 1))
    grid[axis] = indices
    return grid


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, places = as_arrays([arr, indices])
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    result: Tensor = call(INDEX, x, _along_indices(x, places, axis), 0)
    return result


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if isinstance(arr, np.ndarray):
        return write_bare(np.put_along_axis, arr, indices, values, axis)
    check_target(arr, "put_along_axis")
    places = beside(arr, indices)
    if axis is None:
        (places,) = _along_indices(ravel(arr), places, 0)
        return _put_flat(arr, places, without_leading_ones(stored(arr, values), 1))
    return setitem(arr, tuple(_along_indices(arr, places, normalize_axis(axis, arr.ndim))), values)


def _put_flat(x: Tensor, places: Tensor, values: Tensor) -> None:
    """Write at positions in C order. A reshape of `x` could be a copy, so index each axis."""
    if x.ndim == 0:
        x = views.getitem(x, (None,))
    index_put(x, unravel(places, x.shape), 0, values)


def cycled(values: Tensor, count: Any) -> tuple[Tensor, Any]:
    """`values`, repeated or cut to broadcast to `count`, and that count: 0 if there are none."""
    if values.ndim == 0:
        return values, count
    values = ravel(values)
    if same(values.size, count):
        return values, count
    count = count * sym_min(values.size, 1)
    return gather.take(values, count_up(values, count) % sym_max(values.size, 1), 0), count


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    if isinstance(a, np.ndarray):
        return write_bare(np.put, a, ind, v, mode)
    check_target(a, "put")
    places, values = ravel(_positions(a, ind, a.size, mode)), stored(a, v)
    expect(
        (a.size > 0) | (places.size == 0),
        lambda: IndexingError("put cannot replace elements of an empty array."),
    )
    values, count = cycled(values, places.size)
    return _put_flat(a, places[:count], values)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    if isinstance(a, np.ndarray):
        return write_bare(np.putmask, a, mask, values)
    check_target(a, "putmask")
    chosen = cast(beside(a, mask), _BOOL)
    expect(
        chosen.size == a.size,
        lambda: ShapeError(f"putmask needs a mask of {a.size} elements, not {chosen.size}."),
    )
    if isinstance(values, Tensor | np.ndarray):
        check_cast(values.dtype, a.dtype, "safe")
    new = stored(a, values)
    if new.ndim:
        if not new.size:
            return None
        new = views.reshape(cycled(new, a.size)[0], a.shape)
    call(COPYTO, a, new, views.reshape(chosen, a.shape))
    return None


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if isinstance(dst, np.ndarray):
        return write_bare(np.copyto, dst, src, casting, where)
    check_target(dst, "copyto")
    if isinstance(src, Sym) or type(src) in (bool, int, float, complex):
        # A Python number takes the dtype of `dst` if it is of that kind.
        value = stored(dst, src, result_type(dst.dtype, src))
    else:
        value = beside(dst, src)
    check_cast(value.dtype, dst.dtype, casting)
    value = without_leading_ones(value, dst.ndim)
    if where is True:
        assign(dst, value)
        return None
    mask = beside(dst, where)
    if isinstance(where, Tensor | np.ndarray):
        check_cast(mask.dtype, _BOOL, "safe")
    call(COPYTO, dst, value, cast(mask, _BOOL))
    return None


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Tensor, ...]:
    x = tensor_of(a)
    if x.ndim == 0:
        raise ShapeError("nonzero needs at least one axis: use nonzero(atleast_1d(x)).")
    return tuple(mask_indices(x))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Tensor:
    return flat_indices(tensor_of(a))


@implements(np.argwhere)
def argwhere(a: Any) -> Tensor:
    x = tensor_of(a)
    rows = [places[None] for places in mask_indices(x if x.ndim else x[None])]
    result: Tensor = gather.concatenate(rows, 0).T
    return result if x.ndim else result[:, :0]


def _unravel_composite(places: Tensor, shape: Sequence[Any]) -> list[Tensor]:
    return unravel(checked(places, (places >= 0) & (places < sym_prod(shape))), shape)


UNRAVEL_INDEX = define_builtin(
    "opreg::unravel_index(Tensor places, SymInt[] shape) -> Tensor[]",
    cpu=lambda places, shape: [each.copy() for each in np.unravel_index(places, shape)],
    abstract=lambda places, shape: [
        abstract_tensor(places.shape, INT64, places.device) for _ in shape
    ],
    composite=_unravel_composite,
    layout="C",
)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    places, sizes = tensor_of(indices), as_shape(shape)
    if kind(places.dtype) not in "biu":
        raise CallError(f"Indices must be integers, but got {places.dtype}.")
    if order not in ("C", "F") or not sizes:
        raise ShapeError(f"unravel_index needs an axis and order C or F: got {shape}, {order!r}.")
    step = 1 if order == "C" else -1
    return tuple(map(as_scalar, call(UNRAVEL_INDEX, cast(places, INT64), sizes[::step])))[::step]


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Tensor:
    if np.ndim(condition) != 1:
        raise ShapeError(f"compress needs a 1-d condition, not {np.ndim(condition)}-d.")
    return take(a, _true_places(condition), axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Tensor:
    return take(arr, _true_places(condition))


def _true_places(condition: Any) -> Any:
    """A constant condition gives constant places, and so a size that is known."""
    mask = as_index_array(None, condition)
    return flatnonzero(mask) if isinstance(mask, Tensor) else np.flatnonzero(mask)


def _bincount_cpu(x: Any, weights: Any, minlength: int) -> Any:
    counts = np.bincount(x, weights, minlength)
    # NumPy forgets the weights of an empty array, but a dtype cannot depend on a size.
    return counts if weights is None else counts.astype(_FLOAT64, copy=False)


def _bincount_abstract(x: Tensor, weights: Tensor | None, minlength: Any) -> Tensor:
    return abstract_tensor(
        (data_symbol(min=minlength),), INT64 if weights is None else _FLOAT64, x.device
    )


def _bincount_composite(x: Tensor, weights: Tensor | None, minlength: Any) -> Tensor:
    # A negative value is refused by the scatter.
    length = sym_max(_reductions.max(x + 1, initial=0).item(), minlength)
    updates = ones_like(x) if weights is None else weights
    return gather.scatter_add(zeros(length, dtype=updates.dtype), x, updates, 0)


BINCOUNT = define_builtin(
    "opreg::bincount(Tensor x, Tensor? weights, SymInt minlength) -> Tensor",
    cpu=_bincount_cpu,
    abstract=_bincount_abstract,
    autograd=lambda ctx, grad: {"weights": gather.take(grad, ctx.inputs.x, 0)},
    composite=_bincount_composite,
    saves=["x"],
    linear=(("weights",),),
)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Tensor:
    values = tensor_of(as_index_array(None, x))
    if kind(values.dtype) not in "biu":
        raise CallError(f"bincount counts integers, but got {values.dtype}.")
    if values.ndim != 1:
        raise ShapeError(f"bincount needs a 1-d array, not shape {values.shape}.")
    length = as_size(minlength)
    expect(length >= 0, lambda: ShapeError(f"minlength cannot be negative, but is {length}."))
    if weights is not None:
        weights = _weights(beside(values, weights), values.shape)
    result: Tensor = call(BINCOUNT, cast(values, INT64), weights, length)
    return result


def _weights(weights: Tensor, shape: Sequence[Any]) -> Tensor:
    def error() -> Exception:
        return ShapeError(f"bincount needs weights of shape {shape}, not {weights.shape}.")

    check_cast(weights.dtype, _FLOAT64, "safe")
    expect(weights.ndim == 1 and weights.shape[0] == shape[0], error)
    return cast(weights, _FLOAT64)


def _in_range(index: Tensor, size: Any, mode: str, function: str) -> Tensor:
    if kind(index.dtype) not in "biu":
        raise CallError(f"{function} needs integer indices, but got {index.dtype}.")
    index = cast(index, INT64)
    if mode in ("wrap", "clip"):
        return index % size if mode == "wrap" else clip(index, 0, size - 1)  # type: ignore[no-any-return]
    if mode != "raise":
        raise ShapeError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    inside = _reductions.all((index >= 0) & (index < size)).item()
    expect(inside, lambda: ShapeError(f"{function}: an index is not in range({size})."))
    return index


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    """At each place, the element of the choice that `a` names there."""
    given = list(choices)
    if not given:
        raise ShapeError("choose needs at least one choice.")
    index, *held = as_arrays([a, *given])
    dtype = result_type(*(c if type(c) in NUMBERS else h for c, h in zip(given, held, strict=True)))
    index = _in_range(index, len(given), mode, "choose")
    result = stored(index, given[0], dtype)
    for i, choice in enumerate(given):
        result = _elementwise.where(index == i, stored(index, choice, dtype), result)
    return write_out(as_scalar(result), out)  # type: ignore[no-any-return]


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tensor:
    indices, sizes = as_arrays(multi_index), as_shape(dims)
    modes = [mode] * len(sizes) if isinstance(mode, str) else list(mode)
    if order not in ("C", "F") or not len(indices) == len(sizes) == len(modes) > 0:
        raise ShapeError(
            "ravel_multi_index needs an index and a mode for each size, in order C or F."
        )
    result: Any = 0
    for index, size, each in list(zip(indices, sizes, modes, strict=True))[
        :: 1 if order == "C" else -1
    ]:
        result = result * size + _in_range(index, size, each, "ravel_multi_index")
    return result  # type: ignore[no-any-return]
