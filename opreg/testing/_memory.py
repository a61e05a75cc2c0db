"""Memory that shows what a kernel did to it: arguments between guard zones, and marked results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opreg._C import count_overruns, set_allocator
from opreg._core import Array
from opreg._core.memory.overlap import address

GUARD: Final = 0xA5
# What new memory holds in one run and in another: NaN and -1, then a float that a sum changes.
FILLS: Final = (0xFF, 0x3C)
LAYOUTS: Final = ("transposed", "strided", "offset", "reversed")


@contextmanager
def filled_allocations(fill: int) -> Iterator[None]:
    """All that NumPy allocates in the block starts as `fill`, and `count_overruns` watches it."""
    count_overruns()
    previous = set_allocator(fill)
    try:
        yield
    finally:
        set_allocator(previous)


def bits(array: Array) -> Array:
    size = array.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def changed_elements(old: Array, new: Array) -> Array:
    if old.dtype.names:  # Field by field, as a copy drops the padding between them.
        fields = (changed_elements(old[name], new[name]) for name in old.dtype.names)
        return np.asarray(np.any([f.any(tuple(range(old.ndim, f.ndim))) for f in fields], axis=0))
    differ = np.asarray(bits(old) != bits(new))
    # A long double has bytes that mean nothing.
    return np.asarray(differ & (old != new) & (old == old)) if old.dtype.char in "gG" else differ


def holds_fill(array: Array, fill: int) -> Array:
    pattern = np.frombuffer(bytes([fill]) * array.itemsize, bits(array).dtype)[0]
    return np.asarray(bits(array) == pattern)


def first_of(mask: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def show_elements(mask: Array) -> str:
    if not mask.ndim:
        return "its one element"
    return f"{np.count_nonzero(mask)} of {mask.size} elements, first at {list(first_of(mask))}"


def show_change(old: Array, new: Array) -> str | None:
    """How `new` differs from `old`, bit by bit."""
    mask = changed_elements(old, new)
    if not mask.any():
        return None
    at = first_of(mask)
    return f"{show_elements(mask)}, from {old[at]!s} to {new[at]!s}"


def padding(nbytes: int, itemsize: int) -> int:
    """The elements in a guard zone. A kernel that ignores strides stays inside it."""
    return 64 * (max(2 * nbytes, 2048) // (64 * itemsize) + 1)


def outer_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """The shape of the C-ordered array of which one in this layout is a view."""
    if layout == "transposed":
        return shape[::-1]
    if layout == "strided" and shape:
        return (*shape[:-1], 2 * shape[-1])
    if layout == "offset" and shape:
        return (*shape[:-1], shape[-1] + 3)
    return shape


def view_in(flat: Any, start: int, shape: tuple[int, ...], layout: str) -> Any:
    """The array in `layout` inside a flat one, of NumPy or of a device with views."""
    outer = outer_shape(shape, layout)
    array = flat[start : start + math.prod(outer)].reshape(outer)
    if layout == "C" or not shape:
        return array
    if layout == "transposed":
        return array.transpose(tuple(reversed(range(len(shape)))))
    if layout == "reversed":
        return array[(slice(None, None, -1),) * len(shape)]
    return array[..., slice(None, None, 2) if layout == "strided" else slice(1, -2)]


class Block:
    """Guarded memory with one argument in it, or several that overlap."""

    def __init__(self, nbytes: int) -> None:
        raw = np.full(nbytes + 64, GUARD, np.uint8)
        start = -address(raw) % 64
        self.memory: Array = raw[start : start + nbytes]
        self.members: dict[int, Array] = {}  # By position among the call's tensors.
        self.start = 0  # Of a lone argument, in elements.

    def seal(self) -> None:
        self._before = self.memory.copy()

    def inspect(self, written: Sequence[bool]) -> tuple[dict[int, str], bool]:
        """How each member has changed, and whether anything around them has.

        A change in memory that a written member covers counts for that one alone.
        """
        changes: dict[int, str] = {}
        if np.array_equal(self.memory, self._before):
            return changes, False
        original, expected = self._before, self._before.copy()
        for k in sorted(self.members, key=lambda k: not written[k]):
            new = self.members[k]
            old = self._same_in(original if written[k] else expected, new)
            if change := show_change(old, new):
                changes[k] = change
            bits(self._same_in(expected, new))[...] = bits(new)
        return changes, not np.array_equal(self.memory, expected)

    def _same_in(self, memory: Array, view: Array) -> Array:
        offset = address(view) - address(self.memory) if view.size else 0
        return np.ndarray(view.shape, view.dtype, memory.data, offset, view.strides)


def stage(arrays: Sequence[Array], layouts: Sequence[str]) -> list[Block]:
    """Copies of the arrays in these layouts, or with none in their own, overlap included."""
    if layouts:
        blocks = [_alone(k, *pair) for k, pair in enumerate(zip(arrays, layouts, strict=True))]
    else:
        blocks = [_together(arrays, group) for group in _overlapping(arrays)]
        blocks += [_alone(k, array, "C") for k, array in enumerate(arrays) if not array.size]
    for block in blocks:
        block.seal()
    return blocks


def _alone(k: int, array: Array, layout: str) -> Block:
    count = math.prod(outer_shape(array.shape, layout))
    pad = padding(array.nbytes, array.itemsize)
    block = Block((count + 2 * pad) * array.itemsize)
    block.start = pad
    block.members[k] = view_in(block.memory.view(array.dtype), pad, array.shape, layout)
    block.members[k][...] = array
    return block


def _overlapping(arrays: Sequence[Array]) -> list[list[int]]:
    groups: list[list[int]] = []
    reach = 0
    for (low, high), k in sorted((byte_bounds(a), k) for k, a in enumerate(arrays) if a.size):
        if low >= reach:
            groups.append([])
        groups[-1].append(k)
        reach = max(reach, high)
    return groups


def _together(arrays: Sequence[Array], group: list[int]) -> Block:
    lows, highs = zip(*(byte_bounds(arrays[k]) for k in group), strict=True)
    low = min(lows) - min(lows) % 64
    pad = padding(max(arrays[k].nbytes for k in group), 1)
    block = Block(max(highs) - low + 2 * pad)
    for k in group:
        array = arrays[k]
        offset = pad + address(array) - low
        view = np.ndarray(array.shape, array.dtype, block.memory.data, offset, array.strides)
        view[...] = array
        block.members[k] = view
    return block


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays show the same memory in the same order. A lone row has no stride."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return not a.size or (address(a) == address(b) and all(n == 1 or s == t for n, s, t in steps))


def covered(array: Array, others: Sequence[Array]) -> Array:
    """Which of its elements share a byte with one of the others."""
    lows, highs = zip(*map(byte_bounds, [array, *others]), strict=True)
    marks = np.zeros(max(highs) - min(lows), bool)

    def bytes_of(a: Array) -> Array:
        shape, offset = (*a.shape, a.itemsize), address(a) - min(lows)
        return np.ndarray(shape, bool, marks.data, offset, (*a.strides, 1))

    for other in others:
        bytes_of(other)[...] = True
    return np.asarray(bytes_of(array).any(-1))
