"""Saves Tensors for a backward, so that it reads what the forward saw or else raises.

A write through opreg tells the root's `Watch`, and the backward then raises. A write through a
bare array tells nobody. So memory that a bare array reaches is copied: when it is saved, or, if it
was saved first, when it is lent.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opreg._bits import is_frozen, same_bits
from opreg._C import SavedTensor
from opreg._core import CPU, Array, Op, Tensor, abstract_like, hooks, root_of, wrap
from opreg._core.memory.overlap import address
from opreg._core.memory.views import Watch, watch
from opreg._core.schema_info import map_tensors

_SMALL = 4096  # Bytes. Up to here a new copy is cheaper than the search for an old one.
# The copies that some tape holds, so that a weight which a loop uses is there once.
_copies: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


def keep_input(tensor: Tensor) -> SavedTensor:
    if not is_exposed(tensor):
        return SavedTensor(tensor, tensor, watch(tensor))
    own = _private(tensor)
    own._edge = hooks.edge_of(tensor)
    return SavedTensor(tensor, own, watch(own))


def keep_output(tensor: Tensor) -> SavedTensor:
    # Not the Tensor itself, whose edge leads back here: that would be a reference cycle.
    own = snapshot(_private(tensor) if is_exposed(tensor) else tensor)
    return SavedTensor(tensor, own, watch(own))


def recall(saved: SavedTensor) -> Tensor | None:
    """A saved Tensor with the data that it had. None if that is gone, or was never saved."""
    tensor = saved.tensor
    if tensor is None or saved.watch is None or saved.watch.overwritten_by is None:
        return tensor
    backup = saved.watch.backup
    if backup is None or root_of(tensor)._version > backup.version:
        return None
    old = _like(tensor, wrap(backup.memory.view(tensor._buffer)))
    old._edge = hooks.edge_of(tensor)
    return old


def loss_of(saved: SavedTensor, op: Op, what: str) -> str:
    """Why a saved Tensor can no longer be read."""
    assert saved.watch is not None
    return (
        f"the backward of {op.name} reads {what}, which {saved.watch.overwritten_by} has "
        "overwritten since. Write to a copy instead, or pass the op a copy."
    )


def snapshot(tensor: Tensor) -> Tensor:
    """A read-only root with the present data of `tensor` and no edge. It is no view of `tensor`."""
    if tensor._owner is not None:
        result = tensor._owner.snapshot(tensor)
    elif tensor._buffer is None:
        result = abstract_like(tensor)
    elif tensor._device is CPU:
        result = wrap(tensor._buffer)
    else:
        result = wrap(hooks.driver.buffer_of(tensor), tensor._device)
    result._readonly = True
    result._watch = watch(tensor)
    return result


def lend(tensor: Tensor) -> None:
    """Notes that the caller is about to get the memory of a CPU Tensor as a writeable array."""
    root = root_of(tensor)
    root._borrowed = True
    if root._watch is None or root.dtype.hasobject:
        return
    # The watch outlives this only if a tape holds it.
    reference, root._watch = weakref.ref(root._watch), None
    if (held := reference()) is not None and held.overwritten_by is None:
        held.backup = _Backup(_Memory(root._buffer), root._version)
        held.overwritten_by = "an in-place operation"


def is_exposed(tensor: Tensor) -> bool:
    """Whether its data can change with no new version."""
    root = tensor if tensor._base is None else root_of(tensor)
    if root._owner is not None:
        return root._value is None  # It still shows the bare array that `asarray` wrapped.
    if not (root._bare or root._borrowed) or root._buffer is None:
        return False
    if root._device is not CPU:
        return True
    if root._borrowed and _is_sole_holder(root, tensor):
        root._borrowed = False
    return (root._bare or root._borrowed) and not is_frozen(tensor._buffer)


def _is_sole_holder(root: Tensor, tensor: Tensor) -> bool:
    """Whether no lent array is left. Each NumPy view would hold a reference to its owner."""
    alone = 2  # The Tensor's reference, and the argument of `getrefcount`.
    views = 0
    while tensor._view is not None:
        if sys.getrefcount(tensor._buffer) > alone:
            return False
        views += tensor._buffer.base is root._buffer
        tensor = tensor._view.parent
    return root._buffer.flags.owndata and sys.getrefcount(root._buffer) <= alone + views


def _private(tensor: Tensor) -> Tensor:
    """A root with the present data of `tensor`, which nothing else can write."""
    if tensor._owner is not None:
        return _like(tensor, tensor._owner.snapshot(tensor))
    if tensor._device is not CPU:
        return hooks.copy(snapshot(tensor))
    return _like(tensor, wrap(frozen_copy(tensor._buffer)))


def _like(tensor: Tensor, twin: Tensor) -> Tensor:
    twin._bare, twin._scalar = tensor._bare, tensor._scalar
    return twin


def frozen_copy(array: Array) -> Array:
    """A read-only array with the present elements of `array`."""
    if array.nbytes <= _SMALL or array.dtype.hasobject:
        return _sealed(array.copy("K"))
    key = (address(array), array.shape, array.strides, array.dtype)
    copy = _copies.get(key)
    if copy is None or not same_bits(array, copy):
        low, high = byte_bounds(array)
        repeats = high - low < array.nbytes  # A broadcast, or windows that overlap.
        copy = _copies[key] = _Memory(array).view(array) if repeats else _sealed(array.copy("K"))
    return copy


def _sealed(array: Array) -> Array:
    array.flags.writeable = False
    return array


class _Memory:
    """A copy of the memory that an array spans."""

    def __init__(self, array: Array) -> None:
        self._start, end = byte_bounds(array)
        self._bytes = np.empty(max(end - self._start, 0), np.uint8)
        self.view(array)[...] = array
        _sealed(self._bytes)

    def view(self, array: Array) -> Array:
        """What an array within that span showed when the copy was made."""
        if not array.size:
            return array
        offset = address(array) - self._start
        return np.ndarray(array.shape, array.dtype, self._bytes, offset, array.strides)


class _Backup(NamedTuple):
    memory: _Memory
    version: int  # Of the root. A later write through opreg changes its history too.


hooks.lend = lend


def saved_as_is(nest: Any) -> Any:
    """A nest with a `SavedTensor` for each Tensor, where nothing will write those."""
    return map_tensors(lambda tensor: SavedTensor(tensor, tensor, Watch()), nest)
