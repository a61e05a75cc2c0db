"""Joining arrays into one, and splitting one into views."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor
from opreg._errors import CallError, ShapeError
from opreg._ops import gather, views
from opreg._ops.shapes import as_shape, as_size, normalize_axis
from opreg._symbolic import Size, Sym, expect, sym_min
from opreg.numpy._conversion import tensor_of
from opreg.numpy._creation import zeros_like
from opreg.numpy._dtypes import as_dtype, cast, check_cast, result_type
from opreg.numpy._manipulation import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    expand_dims,
    moveaxis,
    ravel,
)
from opreg.numpy._operands import as_arrays, beside, is_sequence, stored
from opreg.numpy._outputs import check_fits, write_out
from opreg.numpy._protocols import implements

__all__ = [
    "append",
    "apply_along_axis",
    "array_split",
    "block",
    "column_stack",
    "concat",
    "concatenate",
    "dsplit",
    "dstack",
    "hsplit",
    "hstack",
    "split",
    "stack",
    "unstack",
    "vsplit",
    "vstack",
]


def _parts(arrays: Any) -> list[Tensor]:
    if not hasattr(arrays, "__getitem__"):
        raise CallError(f"The arrays to join must be a sequence, not {type(arrays).__name__}.")
    parts = as_arrays(arrays)
    if not parts:
        raise ShapeError("There must be at least one array to join.")
    return parts


def _is_weak(value: Any) -> bool:
    return isinstance(value, Sym) or type(value) in (int, float, complex)


@implements(np.concatenate)
def concatenate(
    arrays: Any,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Tensor:
    parts = _parts(arrays)
    if out is not None and dtype is not None:
        raise CallError("concatenate takes `out` or `dtype`, not both.")
    if axis is None:
        if any(map(_is_weak, arrays)):
            pairs = list(zip(arrays, parts, strict=True))
            common = result_type(*(a if _is_weak(a) else part for a, part in pairs))
            parts = [stored(part, a, common) if _is_weak(a) else part for a, part in pairs]
        parts, axis = [ravel(part) for part in parts], 0
    if parts[0].ndim == 0:
        raise ShapeError("0-d arrays cannot be concatenated: use stack, or axis=None.")
    if out is not None:
        dtype = out.dtype
    dtypes = list(dict.fromkeys(part.dtype for part in parts))
    dtype = result_type(*dtypes) if dtype is None else as_dtype(dtype)
    for source in dtypes:
        check_cast(source, dtype, casting)
    axis = normalize_axis(axis, parts[0].ndim)
    if type(out) is Tensor and not out._scalar:
        return _join_into(out, parts, axis)
    result = gather.concatenate([cast(part, dtype) for part in parts], axis)
    written: Tensor = write_out(result, out)
    return written


def _join_into(out: Tensor, parts: list[Tensor], axis: int) -> Tensor:
    """Part by part, as NumPy does: one that overlaps `out` shows the writes before its own."""
    likes = [abstract_tensor(part.shape, out.dtype, part.device) for part in parts]
    check_fits(gather.CONCATENATE.kernel("Abstract")(likes, axis).shape, out, broadcast=False)
    start = 0
    for part in parts:
        out[gather.along(axis, slice(start, start + part.shape[axis]))] = part
        start = start + part.shape[axis]
    return out


concat = concatenate


@implements(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    parts = _parts(arrays)
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ShapeError(f"stack needs one shape, but got {[part.shape for part in parts]}.")
    axis = normalize_axis(axis, parts[0].ndim + 1)
    parts = [views.getitem(part, gather.along(axis, None)) for part in parts]
    return concatenate(parts, axis, out, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    parts = [atleast_1d(part) for part in _parts(tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    return concatenate([atleast_2d(part) for part in _parts(tup)], dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Tensor:
    return concatenate([atleast_3d(part) for part in _parts(tup)], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Tensor:
    parts = [atleast_1d(part) for part in _parts(tup)]
    return concatenate([part[:, None] if part.ndim == 1 else part for part in parts], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return concatenate(as_arrays([arr, values]), axis)


def _leaves(nest: Any, depth: int = 0) -> list[tuple[Any, int]]:
    if isinstance(nest, tuple):
        raise CallError("block arranges arrays in lists, not in tuples.")
    if not isinstance(nest, list):
        return [(nest, depth)]
    if not nest:
        raise ShapeError("block cannot arrange an empty list.")
    return [leaf for item in nest for leaf in _leaves(item, depth + 1)]


@implements(np.block)
def block(arrays: Any) -> Tensor:
    values, depths = zip(*_leaves(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ShapeError("block needs all of its arrays at the same depth of lists.")
    parts = as_arrays(values)
    ndim = max(depths[0], *(part.ndim for part in parts))
    remaining = iter(parts)

    def join(nest: Any, depth: int) -> Tensor:
        if depth:
            return concatenate([join(item, depth - 1) for item in nest], -depth)
        part = next(remaining)
        return expand_dims(part, tuple(range(ndim - part.ndim)))

    return join(arrays, depths[0]) if depths[0] else parts[0].copy("K")


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Tensor, ...]:
    array = tensor_of(x)
    axis = normalize_axis(axis, array.ndim)
    return tuple(array[gather.along(axis, k)] for k in range(array.shape[axis]))


def _split(ary: Any, sections: Any, axis: int, *, equal: bool) -> list[Tensor]:
    x = tensor_of(ary)
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if is_sequence(sections):
        cuts: Sequence[Size | None] = [None, *as_shape(sections), None]
    else:
        count = int(as_size(sections))
        if count <= 0:
            raise ShapeError(f"The number of sections must be positive, but is {count}.")
        if equal:
            expect(
                size % count == 0,
                lambda: ShapeError(f"An axis of size {size} does not split into {count} equally."),
            )
        longer = 0 if equal else size % count
        cuts = [k * (size // count) + sym_min(k, longer) for k in range(count + 1)]
    return [views.getitem(x, gather.along(axis, slice(*pair))) for pair in pairwise(cuts)]


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _split(ary, indices_or_sections, axis, equal=False)


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _split(ary, indices_or_sections, axis, equal=True)


def _with_axes(ary: Any, ndim: int, function: str) -> Tensor:
    x = tensor_of(ary)
    if x.ndim < ndim:
        raise ShapeError(f"{function} needs at least {ndim} axes, but got shape {x.shape}.")
    return x


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    x = _with_axes(ary, 1, "hsplit")
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(_with_axes(ary, 2, "vsplit"), indices_or_sections, 0)


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(_with_axes(ary, 3, "dsplit"), indices_or_sections, 2)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`func1d` of each vector along `axis`. It is a loop, so it pins the other sizes."""
    x = tensor_of(arr)
    axis = normalize_axis(axis, x.ndim)
    x = moveaxis(x, axis, -1)
    outer = tuple(map(int, x.shape[:-1]))
    if 0 in outer:
        raise ShapeError(f"apply_along_axis finds no vector in the shape {arr.shape}.")
    result = None
    for at in np.ndindex(outer):
        part = beside(x, func1d(x[at], *args, **kwargs))
        if result is None:
            result = zeros_like(x, part.dtype, "C", shape=(*outer, *part.shape))
        result[at] = part
    inner = range(len(outer), part.ndim + len(outer))
    return moveaxis(result, inner, range(axis, axis + part.ndim))
