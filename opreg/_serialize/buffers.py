"""Arrays as places in flat buffers, so that layouts, and memory that they share, survive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opreg._core import Array
from opreg._core.memory.overlap import address
from opreg._serialize.container import damaged

_ALIGNMENT = 16  # Enough for any dtype.
_SLACK = 4096  # Bytes of gaps that are never worth closing.


class Place(NamedTuple):
    buffer: int
    offset: int  # Of the first element, in bytes.
    strides: tuple[int, ...]


def pack(arrays: Sequence[Array], pinned: set[int]) -> tuple[list[Array], list[Place]]:
    """Buffers of bytes, and each array's place. Those whose id is `pinned` keep their gaps."""
    buffers: list[Array] = []
    places: dict[int, Place] = {}
    for group in overlapping(arrays):
        members = [arrays[i] for i in group]
        if len(group) == 1 and id(members[0]) not in pinned and _is_sparse(members[0]):
            members = [members[0].copy(order="K")]
        buffer, start = _buffer_of(members)
        for i, array in zip(group, members, strict=True):
            offset = address(array) - start if array.nbytes else 0
            places[i] = Place(len(buffers), offset, array.strides)
        buffers.append(buffer)
    return buffers, [places[i] for i in range(len(arrays))]


def overlapping(arrays: Sequence[Array]) -> list[list[int]]:
    """The arrays in groups whose ranges of addresses meet, in an order that no address decides."""
    groups: list[list[int]] = []
    end = 0
    for (low, high), i in sorted((byte_bounds(a), i) for i, a in enumerate(arrays) if a.nbytes):
        if low >= end:
            groups.append([])
        groups[-1].append(i)
        end = max(end, high)
    groups += [[i] for i, array in enumerate(arrays) if not array.nbytes]
    return sorted(groups, key=min)


def _is_sparse(array: Array) -> bool:
    low, high = byte_bounds(array)
    return high - low > 4 * array.nbytes + _SLACK


def _buffer_of(arrays: list[Array]) -> tuple[Array, int]:
    """The bytes that some overlapping arrays span, and the address of the first."""
    if not arrays[0].nbytes:
        return np.empty(0, np.uint8), 0
    spans = [byte_bounds(array) for array in arrays]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    parts = [_in_memory_order(array) for array in arrays]
    skew = low % _ALIGNMENT if len({array.itemsize for array in arrays}) > 1 else 0
    for part in parts:
        if part.flags.c_contiguous and part.nbytes == high - low and not skew:
            return part.reshape(-1).view(np.uint8), low
    # The gaps are zeros: what lies there is no part of the graph, and may be private.
    low -= skew
    buffer = np.zeros(high - low, np.uint8)
    for part in parts:
        np.ndarray(part.shape, part.dtype, buffer, address(part) - low, part.strides)[...] = part
    return buffer, low


def _in_memory_order(array: Array) -> Array:
    """The same bytes, with addresses that rise along each axis, and no broadcast axis."""
    key = [slice(None, None, 1 if s > 0 else -1) if s else slice(1) for s in array.strides]
    upright = array.view(f"V{array.itemsize}")[(*key, ...)]
    return upright.transpose(sorted(range(array.ndim), key=lambda axis: -upright.strides[axis]))


def view(buffer: Array, offset: int, shape: Any, strides: Any, dtype: np.dtype[Any]) -> Array:
    """An array in `buffer`. The bounds are checked here, as NumPy's own check can overflow."""
    if len(shape) != len(strides) or dtype.subdtype is not None or min(shape, default=0) < 0:
        raise damaged("an array's shape, strides and dtype do not fit each other")
    if math.prod(shape) == 0 or dtype.itemsize == 0:
        return np.ndarray(shape, dtype, b"" if dtype.itemsize == 0 else bytearray())
    spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    low = offset + sum(span for span in spans if span < 0)
    high = offset + sum(span for span in spans if span > 0) + dtype.itemsize
    if low < 0 or high > len(buffer):
        raise damaged("an array reaches outside its buffer")
    return np.ndarray(shape, dtype, buffer, offset, strides)
