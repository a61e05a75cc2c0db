"""`x[key]`, `x[key] = value` and `ufunc.at(x, key, value)`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from opreg._core import Tensor, as_scalar, call, needs_grad, wrap
from opreg._core.memory.views import Step, bump_version, is_writeable, link_step
from opreg._core.results import native
from opreg._errors import CallError, ShapeError
from opreg._ops import basics, views
from opreg._ops.pointwise import kind
from opreg._ops.writes import ASSIGN, assign
from opreg._symbolic import example, expect, same
from opreg.numpy._direct import is_open, plain
from opreg.numpy._dtypes import NUMBERS
from opreg.numpy._index_keys import Key, read_key
from opreg.numpy._index_ops import COPYTO, INDEX, index_put
from opreg.numpy._mask_ops import MASK_PUT, MASK_SELECT
from opreg.numpy._operands import (
    INT64,
    beside,
    check_target,
    stored,
    translated,
    write_bare,
)
from opreg.numpy._pointwise import COMPARISONS, loop_of
from opreg.numpy._protocols import unsupported
from opreg.numpy._releases import BEFORE_2_4, at_takes_weak_numbers
from opreg.numpy._scalar_casts import checked
from opreg.numpy._ufunc_at import UFUNC_AT

_CONSTANT = frozenset({int, type(None)})
_VIEW, _GATHER, _WRITE = ((op, op.kernel("CPU")) for op in (views.GETITEM, INDEX, ASSIGN))
_assign = translated(operator.setitem)


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _bare_data(x: Tensor) -> Any:
    """The array of `x`, if it may take the short way that `_direct` describes."""
    return None if x._scalar or x._bare else plain(x)


def _bare_key(items: tuple[Any, ...]) -> tuple[Any, bool]:
    """The key for NumPy, or None if some item needs reading, and whether the key is basic."""
    is_basic = True
    for item in items:
        cls = type(item)
        if cls is slice:
            if not {type(item.start), type(item.stop), type(item.step)} <= _CONSTANT:
                return None, False
        elif cls not in _CONSTANT and item is not ...:
            if cls is not np.ndarray and (cls is not Tensor or _bare_data(item) is None):
                return None, False
            is_basic = False
    if is_basic:
        return items, True
    return tuple([item._buffer if type(item) is Tensor else item for item in items]), False


def getitem(x: Tensor, key: Any) -> Tensor:
    items = _items(key)
    if is_open(*_VIEW) and (data := _bare_data(x)) is not None:
        bare, is_basic = _bare_key(items)
        if is_basic or (bare is not None and is_open(*_GATHER)):
            try:
                result = data[bare]
            except (IndexError, ValueError):
                return _getitem(x, items)  # Which raises the error as ours.
            if type(result) is not np.ndarray:
                return as_scalar(wrap(np.asarray(result)))
            if not is_basic:
                return wrap(result)
            step = Step(views.GETITEM, (bare if ... in bare else (*bare, ...),))
            return link_step(wrap(result), x, step)
    return _getitem(x, items)


def _getitem(x: Tensor, items: tuple[Any, ...]) -> Tensor:
    found = read_key(x, items, needs_view=True)
    if (mask := _lone_mask(found)) is not None:
        result: Tensor = call(MASK_SELECT, found.view, mask, found.axis)
    elif found.arrays:
        result = call(INDEX, found.view, found.integer_indices(), found.axis)
    elif found.is_element or found.has_bare_integer:
        result = basics.copy(found.view, "K")
    else:
        result = found.view
    return as_scalar(basics.cast(result, native(result.dtype))) if found.is_element else result


def _lone_mask(key: Key) -> Tensor | None:
    """The one array of a key, if it is a mask whose count only the data tells."""
    if len(key.arrays) != 1 or type(key.arrays[0]) is not Tensor:
        return None
    return beside(key.view, key.arrays[0]) if key.arrays[0].dtype == np.bool_ else None


def setitem(x: Tensor, key: Any, value: Any) -> None:
    items = _items(key)
    if is_open(*_WRITE) and (data := _bare_data(x)) is not None and is_writeable(x):
        bare, is_basic = _bare_key(items)
        # With arrays in the key, it takes the op to read all of them before the write.
        new = _bare_data(value) if type(value) is Tensor else value
        if is_basic and type(new) in (np.ndarray, float, int, bool):
            bump_version(x, "an assignment")
            _assign(data, bare, new)
            return
    _setitem(x, items, value)


def _setitem(x: Tensor, items: tuple[Any, ...], value: Any) -> None:
    check_target(x, "Assignment")
    found = read_key(x, items, needs_view=False)
    if all(array.ndim == 0 and array.dtype != np.bool_ for array in found.arrays):
        value = checked(value, x.dtype)
    # With no array in the key, or only a mask, NumPy casts as it stores and makes no copy.
    mask = _lone_mask(found)
    as_it_is = isinstance(value, Tensor) and (not found.arrays or mask is not None)
    new = value if as_it_is else stored(x, value)
    is_basic = all(array.ndim == 0 for array in found.arrays)
    ndim = _selected_ndim(found)
    is_strict = (found.is_element and not BEFORE_2_4) or isinstance(value, list | tuple)
    if new.ndim > ndim and is_basic and is_strict:
        raise ShapeError(f"A sequence of shape {new.shape} does not fit into {ndim} axes.")
    is_one_mask = len(found.arrays) == 1 and found.arrays[0].dtype == np.bool_
    if is_one_mask and len(items) == 1 and new.ndim > 1 and np.ndim(items[0]) == x.ndim:
        raise CallError(f"A mask over all axes takes a 0-d or 1-d value, not shape {new.shape}.")
    new = without_leading_ones(new, ndim)
    if not found.arrays:
        assign(found.view, new)
    elif is_one_mask and _fill_under_mask(found, new):
        return
    elif mask is not None:
        call(MASK_PUT, found.view, mask, found.axis, beside(x, new))
    else:
        index_put(found.view, found.integer_indices(), found.axis, new)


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
        # As in any broadcast, a size whose example is 1 stretches, and is guarded.
        size = value.shape[-after - 1]
        if example(size) != 1 or size != 1:
            return False
        value = views.getitem(
            value, (..., *(None,) * (mask.ndim - 1), *(slice(None),) * (after + 1))
        )
    mask, value = beside(x, mask), stored(x, value)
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
    value = None if b is None else _operand(ufunc, a, b)
    if value is not None and value.ndim > (ndim := _selected_ndim(found)):
        raise ShapeError(f"A value of shape {value.shape} does not fit into {ndim} axes.")
    if value is not None and (needs_grad(a) or needs_grad(value)):
        value = basics.copy(value, "K")  # A backward may read it, and it may be a view of `a`.
    call(UFUNC_AT, view, arrays, found.axis, value, name)
    return None


def _operand(ufunc: np.ufunc, a: Tensor, b: Any) -> Tensor:
    if type(b) in NUMBERS and at_takes_weak_numbers():
        loop = loop_of((ufunc, a.dtype, NUMBERS[type(b)]))
        if ufunc not in COMPARISONS or loop[0].kind not in "iu":  # These take any integer.
            return stored(a, b, loop[1])
    # Before, a Python int was an int64. One that fits `a` gives the same in its dtype.
    if type(b) is int and kind(a.dtype) in "iu" and a.dtype != np.uint64:
        info = np.iinfo(a.dtype)
        if info.min <= b <= info.max:
            return stored(a, b)
    return beside(a, b)
