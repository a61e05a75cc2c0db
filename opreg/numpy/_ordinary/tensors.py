"""Tensors with the elements and the layout of an allocation of NumPy's, and of its views."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._bits import same_bits
from opreg._core import Array, Device, Tensor, constant
from opreg._core.describe import describe
from opreg._core.memory.overlap import address
from opreg._errors import CaptureError
from opreg._ops import basics, views
from opreg._ops.strided import restride


def root_for(owner: Array, device: Device, may_fill: bool) -> tuple[Tensor, Array]:
    """A new Tensor in C order, and the transpose of `owner` that it copies."""
    dense = owner if owner.flags.c_contiguous else owner.transpose(_by_stride(owner))
    flat = dense.reshape(-1)
    value = flat[0].item() if flat.view(np.uint8).any() else 0
    if may_fill and type(value) in (bool, int, float) and same_bits(flat[1:], flat[:-1]):
        return basics.full(dense.shape, value, dense.dtype, device), dense
    return basics.copy(constant(dense, device)), dense


def _by_stride(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def view_for(array: Array, root: Tensor, dense: Array) -> Tensor:
    """The view of `root` that `array` is of `dense`."""
    view = _view(array, root, dense)
    if not array.flags.writeable:
        view = views.getitem(view, (...,))
        view._readonly = True
    return view


def _view(array: Array, root: Tensor, dense: Array) -> Tensor:
    if array.size == 0:
        return basics.empty(array.shape, array.dtype, root.device)
    offset, unit = address(array) - address(dense), array.itemsize
    if any(n % unit for n in (offset, dense.nbytes, *array.strides)):
        raise CaptureError(
            f"traced data is written into a {describe(dense)} while a view of it as "
            f"{array.dtype} is in use, which lies between its elements. Take a .copy() of that."
        )
    start = offset // unit
    if array.dtype == dense.dtype and (view := _indexed(array, root, dense, start)) is not None:
        return view
    flat = views.reshape(root, [dense.size])
    flat = flat if array.dtype == dense.dtype else views.view_dtype(flat, array.dtype)
    if array.flags.c_contiguous:
        return views.reshape(views.getitem(flat, (slice(start, start + array.size),)), array.shape)
    return restride(flat, array.shape, [[stride // unit] for stride in array.strides], [start])


def _indexed(array: Array, root: Tensor, dense: Array, start: int) -> Tensor | None:
    """The view as a basic index and a transpose, if it is one."""
    if (array.shape, array.strides) == (dense.shape, dense.strides):
        return root
    key: list[Any] = [int(i) for i in np.unravel_index(start, dense.shape)]
    axes = []
    for size, stride in zip(array.shape, array.strides, strict=True):
        if size == 1:
            continue
        steps = [(axis, stride // each) for axis, each in enumerate(dense.strides)]
        for axis, step in steps:
            if axis not in axes and step and step * dense.strides[axis] == stride:
                last = key[axis] + step * (size - 1)
                if 0 <= last < dense.shape[axis]:
                    stop = last + (1 if step > 0 else -1)
                    key[axis] = slice(key[axis], stop if stop >= 0 else None, step)
                    axes.append(axis)
                    break
        else:
            return None
    view = views.getitem(root, (*key, ...))
    if axes != sorted(axes):
        view = views.transpose(view, [sorted(axes).index(axis) for axis in axes])
    ones = tuple(None if size == 1 else slice(None) for size in array.shape)
    return views.getitem(view, ones) if None in ones else view
