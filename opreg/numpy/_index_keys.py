"""Reads a NumPy index: what is basic in it becomes a view, and the rest index arrays for that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from opreg._core import Tensor
from opreg._errors import IndexingError
from opreg._ops import views
from opreg._ops.shapes import as_size
from opreg._symbolic import SymBool, SymInt, expect, same
from opreg.numpy._conversion import tensor_of
from opreg.numpy._dtypes import cast
from opreg.numpy._index_ops import mask_indices
from opreg.numpy._operands import INT64, beside, is_traced, translated

_ALL = slice(None)
_PLAIN = frozenset({int, SymInt, type(None), type(...)})
_BOUNDS = frozenset({int, SymInt, type(None)})


class Key(NamedTuple):
    """`view[(slice(None),) * axis + arrays]` picks what the key does."""

    view: Tensor
    arrays: list[Any]  # integer Tensors, masks (Tensors or bare), or none for a basic key
    axis: int
    is_element: bool  # an integer for each axis and nothing else, so NumPy gives a scalar
    has_bare_integer: bool  # a bare 0-d array, with which NumPy copies what would be a view

    def integer_indices(self) -> list[Tensor]:
        indices: list[Tensor] = []
        for array in self.arrays:
            if array.dtype != np.bool_:
                indices.append(beside(self.view, array))
            elif isinstance(array, Tensor):
                indices += mask_indices(array)
            else:
                indices += [beside(self.view, places) for places in array.nonzero()]
        return indices


def _is_plain(items: tuple[Any, ...]) -> bool:
    """Whether these are a basic key already, as `views.getitem` takes it."""
    for item in items:
        if type(item) is slice:
            if not {type(item.start), type(item.stop), type(item.step)} <= _BOUNDS:
                return False
        elif type(item) not in _PLAIN:
            return False
    return True


def as_index_array(x: Tensor | None, item: Any) -> Any:
    """A Tensor, or a bare array where `item` is all constant. An empty list is of integers."""
    if isinstance(item, Tensor | np.ndarray):
        return item
    if is_traced(item):
        return tensor_of(item) if x is None else beside(x, item)
    array = translated(np.asarray)(item)
    return array if array.size else array.astype(INT64)


def _read(x: Tensor, item: Any) -> Any:
    """One item of a key as None, an ellipsis, a slice of sizes, a size or an array."""
    if type(item) in _PLAIN:
        return item
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return slice(*(None if b is None else as_size(b) for b in bounds))
    is_number = not isinstance(item, bool | np.bool_ | SymBool | Tensor | np.ndarray)
    if is_number and hasattr(type(item), "__index__"):
        return as_size(item)
    array = as_index_array(x, item)
    if array.dtype.kind not in "biu":
        raise IndexingError(
            "An index is an integer, a slice, an ellipsis, None, or an array of integers or "
            f"booleans, but got {type(item).__name__} of dtype {array.dtype}."
        )
    return array


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _is_integer(item: Any) -> bool:
    if _is_array(item):
        return bool(item.ndim == 0 and item.dtype != np.bool_)
    return isinstance(item, int | SymInt)


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if _is_array(item) and item.dtype == np.bool_ else 1


def _check_mask(mask: Any, shape: tuple[Any, ...]) -> None:
    def error() -> Exception:
        return IndexingError(f"A mask of shape {mask.shape} does not fit axes of shape {shape}.")

    for have, want in zip(mask.shape, shape, strict=True):
        if not same(have, 0):  # NumPy lets an empty mask pass.
            expect(have == want, error)


def read_key(x: Tensor, key: tuple[Any, ...], *, needs_view: bool) -> Key:
    """Split `key`. A traced integer becomes a size only if the caller `needs_view` from it."""
    if _is_plain(key):
        view = views.getitem(x, key)
        return Key(view, [], 0, view.ndim == 0 and not any(item is ... for item in key), False)
    items = [_read(x, item) for item in key]
    used = sum(map(_axes_used, items))
    if sum(item is ... for item in items) > 1:
        raise IndexingError("An index can hold only one ellipsis.")
    if used > x.ndim:
        raise IndexingError(f"Too many indices: the array has {x.ndim} axes, but {used} are used.")
    is_element = len(items) == x.ndim and all(map(_is_integer, items))
    tensors = [item for item in items if _is_array(item)]
    only_integers = all(map(_is_integer, tensors))
    only_scalars = only_integers and all(getattr(t, "_scalar", False) for t in tensors)
    has_bare_integer = False
    for place, item in enumerate(items):
        if isinstance(item, np.ndarray) and _is_integer(item):
            items[place], has_bare_integer = int(item), True
        elif isinstance(item, Tensor) and only_scalars and needs_view and not is_element:
            items[place] = cast(item, INT64).item()
    view, arrays, axis = _split(x, items, x.ndim - used)
    return Key(view, arrays, axis, is_element, has_bare_integer)


def _split(x: Tensor, items: list[Any], skipped: int) -> tuple[Tensor, list[Any], int]:
    basic: list[Any] = []
    arrays: list[Any] = []
    indexed: list[int] = []  # the axes of the view that the arrays use
    source = target = 0  # the next axis of `x`, and of the view
    for item in items:
        width = skipped if item is ... else _axes_used(item)
        if not _is_array(item):
            basic.append(item)
            target += 1 if item is None else 0 if _is_integer(item) else width
        else:
            if item.dtype == np.bool_:
                _check_mask(item, x.shape[source : source + width])
            # A 0-d mask is one of length 1 for a new axis.
            arrays.append(item if width else item[None])
            basic += [_ALL] * width if width else [None]
            indexed += range(target, target + (width or 1))
            target += width or 1
        source += width
    if not arrays:
        return views.getitem(x, tuple(basic)), [], 0
    if not all(item is _ALL or item is ... for item in basic):
        x = views.getitem(x, tuple(basic))
    # The picked axes stay in place only if arrays and integers stand side by side in the key.
    places = [k for k, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    if places[-1] - places[0] + 1 == len(places):
        return x, arrays, indexed[0]
    order = [*indexed, *(axis for axis in range(x.ndim) if axis not in indexed)]
    return (x if order == sorted(order) else views.transpose(x, order)), arrays, 0
