"""Keeps bare arrays from showing old elements after a traced write, which never reaches them."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core import Array, Tensor, abstract_tensor
from opreg._core.describe import describe
from opreg._core.memory.overlap import same_memory
from opreg._errors import CaptureError
from opreg._transforms.functionalize.may_alias import alias_state, make_view_of
from opreg.numpy._ordinary import memory
from opreg.numpy._ordinary.holders import local_arrays, stamp


class BareWrites:
    def __init__(self) -> None:
        self.memory: list[weakref.ref[Any]] = []  # Of written sources and wrapped arrays.
        self.arrays: list[weakref.ref[Any]] = []  # Arrays that must not outlive the function.
        self.tensors: dict[int, tuple[weakref.ref[Any], Tensor]] = {}  # By the id of such an array.
        self._began = stamp()

    def take_over(self, wrapped: Array, root: Tensor) -> None:
        """`root`, which `asarray` made of `wrapped`, is about to be written."""
        owner = wrapped
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self.arrays.append(weakref.ref(owner))
        self.memory.append(weakref.ref(owner))
        if wrapped.size:
            memory.refuse_foreign_views(owner, self._began)
        views = [owner, wrapped, *(a for a in local_arrays() if arrays_overlap(a, wrapped))]
        for view, is_same in [(view, same_memory(view, wrapped)) for view in views]:
            tensor = root
            if not is_same:
                tensor = abstract_tensor(view.shape, view.dtype)
                tensor._owner, alias_state(tensor).poison = root._owner, _stale(view)
            memory.redirect(view, tensor)

    def refuse_stale(self, array: Any) -> None:
        for ref in self.memory:
            written = ref()
            if written is None or type(array) not in (np.ndarray, memory.TracedArray):
                continue
            if (
                type(array) is memory.TracedArray
                or array.base is written
                or (type(written) is np.ndarray and arrays_overlap(written, array))
            ):
                raise CaptureError(_stale(array))

    def refuse_escaped(self) -> None:
        if any(ref() is not None for ref in self.arrays):
            gc.collect()
        for ref in self.arrays:
            if (array := ref()) is not None:
                raise CaptureError(
                    f"traced data is written into a bare {describe(array)} that outlives the "
                    "function. Hold it in a Tensor that is made outside the function, or pass it "
                    "as an argument."
                )


def _stale(array: Any) -> str:
    return (
        f"a bare {describe(array)} is used after its memory was written through a Tensor, which "
        "the bare array does not show. Use that Tensor in its place."
    )


def follow_open(tensor: Tensor, array: Array) -> None:
    """If `asarray` made `tensor` of an open array, it turns into a view when that is traced."""
    ref = weakref.ref(tensor)

    def become_view(traced: Tensor) -> None:
        if (root := ref()) is not None and root._owner is traced._owner:
            root._aliasing.wrapped = root._aliasing.frozen = None
            make_view_of(root, traced, (), False, "a write")
            root._stamp = root._edge_stamp = -1

    if memory.is_open(array):
        memory.watch(array, become_view)


def hold_open_memory(tensors: list[Tensor]) -> None:
    """A view of a constant would miss a traced write, which is refused while its memory is held."""
    for tensor in tensors:
        if tensor._bare and tensor._aliasing is not None and tensor._aliasing.owner is not None:
            tensor._aliasing.held = tensor._aliasing.owner()
