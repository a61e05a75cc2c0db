"""The arithmetic of basic indexing, for sizes that may be symbolic."""

from __future__ import annotations

from typing import Any

from opreg._core.schema_info import map_leaves
from opreg._errors import IndexingError, ShapeError
from opreg._symbolic import Sym, expect, known, structure_key, sym_max, sym_min


def expand_key(key: tuple[Any, ...], ndim: int) -> list[Any]:
    """A basic key with no Ellipsis, and an int or a slice for every axis."""
    used = sum(item is not None and item is not Ellipsis for item in key)
    if used > ndim:
        raise IndexingError(f"too many indices: the array has {ndim} axes, but {used} are indexed")
    dots = [i for i, item in enumerate(key) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexingError("an index can have only one ellipsis (...)")
    at = dots[0] if dots else len(key)
    return [*key[:at], *[slice(None)] * (ndim - used), *key[at + 1 :]]


def position(index: Any, size: Any) -> Any:
    """An integer index as a position from the start."""
    for holds in (index < size, index >= -size):
        expect(holds, lambda: IndexingError(f"index {index} is out of bounds for size {size}"))
    if known(index >= 0):
        return index
    return index + size if known(index < 0) else index % size


def extent(part: slice, size: Any) -> tuple[Any, Any, Any]:
    """The first position, the number of elements and the step of a slice of one axis."""
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if start is None and stop is None and type(step) is int and step == 1:
        return 0, size, 1
    if type(step) is int and step == 0:
        raise ShapeError("a slice's step cannot be zero")
    if not any(isinstance(v, Sym) for v in (start, stop, step, size)):
        picked = range(size)[part]
        return (picked.start if picked else 0), len(picked), step
    if step > 0:
        first = 0 if start is None else _clamp(start, size, 0, size)
        end = size if stop is None else _clamp(stop, size, 0, size)
        return first, (sym_max(end - first, 0) + step - 1) // step, step
    expect(step < 0, lambda: ShapeError("a slice's step cannot be zero"))
    first = size - 1 if start is None else _clamp(start, size, -1, size - 1)
    end = -1 if stop is None else _clamp(stop, size, -1, size - 1)
    return first, (sym_max(first - end, 0) - step - 1) // -step, step


def _clamp(index: Any, size: Any, low: Any, high: Any) -> Any:
    if known(index >= 0):
        return sym_min(index, high)
    if known(index < 0):
        return sym_max(index + size, low)
    negative = sym_min(sym_max(-index, 0), 1)  # 1 or 0, with no branch on the sign.
    return sym_max(sym_min(index + negative * size, high), low)


def ranges_of(shape: Any, key: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """For each axis, a half-open range that holds every position that `key` picks."""
    ranges = []
    items = [item for item in expand_key(key, len(shape)) if item is not None]
    for item, size in zip(items, shape, strict=True):
        if isinstance(item, slice):
            first, count, step = extent(item, size)
            last = first + (count - 1) * step
            ranges.append((first, last + 1) if step > 0 else (last, first + 1))
        elif known(item >= 0) or known(item < 0):
            at = item if known(item >= 0) else item + size
            ranges.append((at, at + 1))
        else:
            ranges.append((0, size))
    return ranges


def interleave(a: tuple[Any, ...], b: tuple[Any, ...], ndim: int) -> bool:
    """Whether two keys take turns along some axis of any size, as `::2` and `1::2` do."""

    def turn(item: Any) -> tuple[int, int] | None:
        if type(item) is not slice or type(item.step) is not int or item.step < 2:
            return None
        start = 0 if item.start is None else item.start
        return (item.step, start % item.step) if type(start) is int and start >= 0 else None

    turns = ([turn(item) for item in expand_key(key, ndim) if item is not None] for key in (a, b))
    return any(p and q and p[0] == q[0] and p != q for p, q in zip(*turns, strict=True))


def same_structure(a: Any, b: Any) -> bool:
    """Whether two nests of non-tensor arguments are the same. Unlike `==`, it makes no guard."""
    return bool(map_leaves(structure_key, a, Sym) == map_leaves(structure_key, b, Sym))
