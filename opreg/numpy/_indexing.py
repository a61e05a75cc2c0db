"""`x[key]`, `x[key] = value` and `ufunc.at(x, key, value)`."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar, call, needs_grad
from opreg._errors import CallError, ShapeError
from opreg._prims import basics, views
from opreg._prims.pointwise import kind
from opreg._prims.writes import assign
from opreg._symbolic import expect, same
from opreg.numpy._index_keys import Key, is_plain, read_key
from opreg.numpy._index_ops import COPYTO, INDEX, INDEX_PUT
from opreg.numpy._operands import (
    INT64,
    beside,
    check_target,
    stored,
    write_bare,
)
from opreg.numpy._protocols import unsupported
from opreg.numpy._ufunc_at import UFUNC_AT


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def getitem(x: Tensor, key: Any) -> Tensor:
    items = _items(key)
    if is_plain(items):
        view = views.getitem(x, items)
        if view.ndim == 0 and not any(item is ... for item in items):
            return as_scalar(basics.copy(view, "K"))
        return view
    found = read_key(x, items, needs_view=True)
    if found.arrays:
        result: Tensor = call(INDEX, found.view, found.integer_indices(), found.axis)
    elif found.is_element or found.has_bare_integer:
        result = basics.copy(found.view, "K")
    else:
        result = found.view
    return as_scalar(result) if found.is_element else result


def setitem(x: Tensor, key: Any, value: Any) -> None:
    check_target(x, "Assignment")
    items = _items(key)
    if is_plain(items):
        view = views.getitem(x, items)
        found = Key(view, [], 0, view.ndim == 0 and not any(item is ... for item in items), False)
    else:
        found = read_key(x, items, needs_view=False)
    new = value if isinstance(value, Tensor) and not found.arrays else stored(x, value)
    is_basic = all(array.ndim == 0 for array in found.arrays)
    ndim = _selected_ndim(found)
    if new.ndim > ndim and (found.is_element or (is_basic and isinstance(value, list | tuple))):
        raise ShapeError(f"A sequence of shape {new.shape} does not fit into {ndim} axes.")
    is_one_mask = len(found.arrays) == 1 and found.arrays[0].dtype == np.bool_
    if is_one_mask and len(items) == 1 and new.ndim > 1 and np.ndim(items[0]) == x.ndim:
        raise CallError(f"A mask over all axes takes a 0-d or 1-d value, not shape {new.shape}.")
    new = without_leading_ones(new, ndim)
    if not found.arrays:
        assign(found.view, new)
    elif not (is_one_mask and _fill_under_mask(found, new)):
        call(INDEX_PUT, found.view, found.integer_indices(), found.axis, new)


def _selected_ndim(key: Key) -> int:
    masks = [array.ndim for array in key.arrays if array.dtype == np.bool_]
    others = [array.ndim for array in key.arrays if array.dtype != np.bool_]
    picks: int = max([1 if masks else 0, *others])
    return key.view.ndim - sum(masks) - len(others) + picks


def without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    """An assigned value may have more axes than its target, if those are of size 1."""
    extra = value.ndim - ndim
    if extra <= 0:
        return value
    for size in value.shape[:extra]:
        expect(
            size == 1,
            lambda: ShapeError(f"A value of shape {value.shape} does not fit into {ndim} axes."),
        )
    return views.getitem(value, (0,) * extra)


def _fill_under_mask(key: Key, value: Tensor) -> bool:
    """Write `value` if it is the same for all that the mask picks, which needs no count."""
    x, (mask,) = key.view, key.arrays
    after = x.ndim - key.axis - mask.ndim
    if any(same(size, 0) for size in mask.shape):
        return False
    if value.ndim > after:
        if not same(value.shape[-after - 1], 1):
            return False
        value = views.getitem(
            value, (..., *(None,) * (mask.ndim - 1), *(slice(None),) * (after + 1))
        )
    mask = beside(x, mask)
    call(COPYTO, x, value, views.getitem(mask, (..., *(None,) * after)) if after else mask)
    return True


def ufunc_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """NumPy has checked by now that `ufunc` is elementwise, has one output and takes `b`."""
    name = ufunc.__name__
    if isinstance(a, np.ndarray):
        return write_bare(ufunc.at, a, indices, *(() if b is None else (b,)))
    check_target(a, f"{name}.at")
    if getattr(np, name, None) is not ufunc:
        raise unsupported(f"{name}.at, for a ufunc that is not NumPy's,")
    found = read_key(a, _items(indices), needs_view=False)
    view, arrays = found.view, found.integer_indices()
    if not arrays:
        view, arrays = views.getitem(view, (None,)), [beside(a, np.zeros((), INT64))]
    value = None if b is None else _operand(a, b)
    if value is not None and value.ndim > (ndim := _selected_ndim(found)):
        raise ShapeError(f"A value of shape {value.shape} does not fit into {ndim} axes.")
    if value is not None and (needs_grad(a) or needs_grad(value)):
        value = basics.copy(value, "K")  # A backward may read it, and it may be a view of `a`.
    call(UFUNC_AT, view, arrays, found.axis, value, name)
    return None


def _operand(a: Tensor, b: Any) -> Tensor:
    """Here NumPy makes a Python int an int64. One that fits `a` gives the same in its dtype."""
    if type(b) is int and kind(a.dtype) in "iu" and a.dtype != np.uint64:
        info = np.iinfo(a.dtype)
        if info.min <= b <= info.max:
            return stored(a, b)
    return beside(a, b)
