"""More inputs from one example: other sizes, values, flags and layouts.

A kernel need not test its preconditions, so a derived input keeps those that it can guess. Where
it may not have, its `judged` leaves the values out. A native kernel can crash on such an input,
so with `careful` it gets none.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from opreg._core import Array
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg.testing._cases import CONTRACT, EVERYTHING, Case
from opreg.testing._memory import LAYOUTS
from opreg.testing._values import (
    Rng,
    drawn,
    is_constant,
    is_inexact,
    is_permutation,
    is_sorted,
    may_index,
    resampled,
    span,
)

_MOST_ELEMENTS: Final = 1 << 18  # Or four times the example's.
_MOST_TRIED: Final = 6  # Of the distinct sizes, of the flags, and of the tensors laid out alone.
_ODD_AND_LONG: Final = 67  # More than one block of a vectorised loop, and a remainder.
_AXES: Final = ("axis", "axes", "dim", "dims")


def sizes_of(case: Case) -> list[int]:
    return list(dict.fromkeys(size for array in case.arrays for size in array.shape))


def counts_at(case: Case) -> list[int]:
    """The positions of the arguments whose ints may be sizes."""
    info = info_of(case.op)
    return [
        i
        for i, name in enumerate(info.names)
        if i not in info.tensor_at and name not in _AXES and _ints_in(case.values[i])
    ]


def _ints_in(value: Any) -> list[int]:
    return [number for number in leaves([value], int) if type(number) is int]


def _numbers(case: Case) -> set[int]:
    return {abs(number) for i in counts_at(case) for number in _ints_in(case.values[i])}


def _is_counted(array: Array, numbers: set[int]) -> bool:
    """Whether an int argument seems to state the sum of this array, as in `output_size`."""
    return array.dtype.kind in "biu" and array.ndim > 0 and int(array.sum()) in numbers - {0}


def other_sizes(case: Case, rng: Rng, careful: bool) -> Iterator[Case]:
    """Equal sizes stay equal, so that nothing starts to broadcast."""
    sizes = sizes_of(case)
    changes = [{s: s + 1 for s in sizes if s != 1}, {s: 2 * s for s in sizes if s != 1}]
    for size in sizes[:_MOST_TRIED]:
        larger = next(n for n in itertools.count(size + 1, 2) if n not in sizes)
        targets = (larger, 2 * size, max(_ODD_AND_LONG, size), max(size - 1, 0), 1, 0)
        changes += [{size: n} for n in targets if n < 2 or n not in sizes]
    for change in {str(c): c for c in changes if any(a != b for a, b in c.items())}.values():
        if is_affordable(case, change):
            yield from resized(case, change, rng, careful)


def is_affordable(case: Case, change: Mapping[int, int]) -> bool:
    limit = max(_MOST_ELEMENTS, 4 * sum(array.size for array in case.arrays))
    return sum(math.prod(change.get(n, n) for n in a.shape) for a in case.arrays) <= limit


def resized(case: Case, change: Mapping[int, int], rng: Rng, careful: bool) -> Iterator[Case]:
    """The case with these sizes replaced, and then with the ints that equal them replaced too."""
    numbers = _numbers(case)
    shapes = [tuple(change.get(n, n) for n in array.shape) for array in case.arrays]
    moved = [a for a, shape in zip(case.arrays, shapes, strict=True) if a.shape != shape]
    indices = any(may_index(array, case.arrays) for array in case.arrays)
    shrinks = any(new < old for old, new in change.items())
    if any(_is_counted(a, numbers) for a in moved) or (
        careful and shrinks and (indices or numbers or _may_divide_by_zero(case, change))
    ):
        return
    made = [
        _resize(case, a, shape, change, rng) for a, shape in zip(case.arrays, shapes, strict=True)
    ]
    is_stated = bool(numbers & {*change, *(array.size for array in moved)})
    judged = EVERYTHING if all(safe for _, safe in made) and not is_stated else CONTRACT
    label = "size " + ", ".join(f"{old} as {new}" for old, new in change.items())
    derived = case.derive(label, [array for array, _ in made], judged=judged)
    # An int may have to stay within a size, as k in a top-k does. So may a start plus a length.
    given = [abs(n) for i in counts_at(case) for n in _ints_in(case.values[i])][:32]
    ends = numbers | set(map(sum, itertools.combinations(given, 2)))
    if not any(new < n <= old for n in ends for old, new in change.items()):
        yield derived
    if numbers & change.keys() and not careful:
        values = list(derived.values)
        for i in counts_at(case):
            values[i] = map_leaves(
                lambda n: change.get(n, n) if type(n) is int else n, [values[i]], int
            )[0]
        yield derived.derive("ints too", values=values)


def _may_divide_by_zero(case: Case, change: Mapping[int, int]) -> bool:
    """Native code divides by a size, or by half a row's, and the trap for 0 ends the process."""
    rows = {array.shape[-1] for array in case.arrays if array.ndim > 1}
    return any(new < min(old, 2 if old in rows else 1) for old, new in change.items())


def _resize(
    case: Case, array: Array, shape: tuple[int, ...], change: Mapping[int, int], rng: Rng
) -> tuple[Array, bool]:
    """The array in a new shape, and whether it surely still means what it did."""
    if is_permutation(array) and shape != array.shape:
        places = np.broadcast_to(np.arange(shape[-1]), shape).astype(array.dtype)
        return places if is_sorted(array) else rng.permuted(places, axis=-1), True
    if not may_index(array, case.arrays):
        is_known = bool(array.size) or array.dtype.kind not in "iu" or shape == array.shape
        return array if shape == array.shape else drawn(array, shape, rng), is_known
    top = int(array.max())
    result = resampled(array, shape)
    safe = shape == array.shape and not {top, top + 1, int(array.sum())} & change.keys()
    for old, new in change.items():
        if 0 < new <= top <= old:
            result, safe = np.asarray(np.minimum(result, new - (top < old)), array.dtype), False
    return result, safe


def unequal_sizes(case: Case, rng: Rng) -> Iterator[Case]:
    """Axes that only happen to be equal in the example, such as those of a square, grown apart."""
    fresh = max(sizes_of(case), default=0) + 1
    for size in sizes_of(case)[:_MOST_TRIED]:
        axes = [
            (k, i) for k, a in enumerate(case.arrays) for i, n in enumerate(a.shape) if n == size
        ]
        if size < 2 or _numbers(case) & {size}:
            continue
        subsets = (c for n in (1, 2, 3) for c in itertools.combinations(axes, n) if n < len(axes))
        for chosen in itertools.islice(subsets, 24):
            arrays = [
                resampled(a, tuple(fresh if (k, i) in chosen else n for i, n in enumerate(a.shape)))
                for k, a in enumerate(case.arrays)
            ]
            where = " and ".join(f"axis {i} of {case.slots[k].name!r}" for k, i in chosen)
            yield case.derive(f"{where} as {fresh}", arrays, judged=frozenset({"abstract"}))


def like_values(case: Case, rng: Rng) -> Case:
    """Random values in the ranges of the example's, which may be too regular to show a fault."""
    numbers = _numbers(case)
    arrays = [
        a if may_index(a, case.arrays) or _is_counted(a, numbers) else drawn(a, a.shape, rng)
        for a in case.arrays
    ]
    return case.derive("other values", arrays)


def other_indices(case: Case, rng: Rng) -> Case:
    """Other indices and masks, from the example's own. They may break a precondition."""

    def make(array: Array) -> Array:
        if is_constant(array):
            low, high = sorted((0, int(array.flat[0]) or 1))
            return np.asarray(rng.integers(low, high, array.shape, endpoint=True))
        if rng.random() < 0.5:
            return np.asarray(rng.choice(array.ravel(), array.shape))
        for axis, size in enumerate(array.shape):
            array = array.take(rng.permutation(size), axis)
        return array

    arrays = [
        np.asarray(make(a), a.dtype)
        if may_index(a, case.arrays) or (a.dtype.kind == "b" and a.size)
        else a
        for a in case.arrays
    ]
    return case.derive("other indices", arrays, wild=True)


def mixed_signs(case: Case, rng: Rng) -> Case:
    def make(array: Array) -> Array:
        return -array if array.size == 1 else _spread(array, rng, -2, 2)

    return _with_floats(case, "values of both signs", make, EVERYTHING)


def _spread(array: Array, rng: Rng, low: float, high: float) -> Array:
    top = min(max(map(abs, span(array))), 1e100)
    return drawn(array, array.shape, rng, (low * top, high * top))


def _with_floats(case: Case, label: str, make: Callable[[Array], Any], judged: Any) -> Case:
    arrays = [np.asarray(make(a), a.dtype) if is_inexact(a.dtype) else a for a in case.arrays]
    return case.derive(label, arrays, judged=judged, wild=True)


def extreme_values(case: Case, rng: Rng, careful: bool) -> Iterator[Case]:
    """Values that take the branches which the example's do not, and push sizes to their bounds."""
    judged = CONTRACT | {"unwritten"}
    if any(is_inexact(array.dtype) for array in case.arrays):
        yield _with_floats(case, "positive values", lambda a: _spread(a, rng, 0.1, 2), judged)
        yield _with_floats(case, "negative values", lambda a: _spread(a, rng, -2, -0.1), judged)
        yield _with_floats(case, "zeros", np.zeros_like, judged)
        if not careful:
            large = np.array([3e3, -3e3, 1.0, 40.0, -1e-3])
            yield _with_floats(case, "large values", lambda a: np.resize(large, a.shape), CONTRACT)
            # LAPACK can loop for ever on an infinity, unless it finds a NaN beside it.
            special = np.array([np.nan, np.inf, np.nan, -np.inf])
            label, judged_ = "NaN and infinities", frozenset({"writes", "aliases"})
            yield _with_floats(case, label, lambda a: np.resize(special, a.shape), judged_)

    numbers = _numbers(case)

    def replacing(kinds: str, label: str, make: Callable[[Array], Any], judged: Any) -> Any:
        def is_free(a: Array) -> bool:
            is_tied = _is_counted(a, numbers) or (careful and may_index(a, case.arrays))
            return a.dtype.kind in kinds and a.size > 0 and not is_tied

        if any(map(is_free, case.arrays)):
            arrays = [np.asarray(make(a), a.dtype) if is_free(a) else a for a in case.arrays]
            yield case.derive(label, arrays, judged=judged, wild=True)

    yield from replacing("b", "masks all true", np.ones_like, judged)
    yield from replacing("b", "masks all false", np.zeros_like, judged)
    yield from replacing("iu", "smallest integers", lambda a: np.full_like(a, a.min()), CONTRACT)
    yield from replacing("iu", "largest integers", lambda a: np.full_like(a, a.max()), CONTRACT)
    yield from replacing("iu", "distinct integers", _falling, CONTRACT)


def _falling(array: Array) -> Array:
    count = min(int(array.max()) - int(array.min()) + 1, array.size)
    return np.resize(array.max() - np.arange(count).astype(array.dtype), array.shape)


def flipped_flags(case: Case) -> Iterator[Case]:
    flags = [
        i
        for i, value in enumerate(case.values[: len(info_of(case.op).names)])
        if type(value) is bool
    ]
    for i in flags[:_MOST_TRIED]:
        yield case.assign(i, not case.values[i])


def other_floats(case: Case) -> Iterator[Case]:
    """A factor of 1 hides where it was forgotten. Whole numbers stay whole, and bounds in order."""
    given = enumerate(case.values[: len(info_of(case.op).names)])
    old = {i: v for i, v in given if type(v) is float and not math.isnan(v)}
    new = {i: v * (2 if v.is_integer() else 0.75) for i, v in old.items()}
    if new != old and sorted(new, key=new.__getitem__) == sorted(old, key=old.__getitem__):
        for i, value in new.items():
            case = case.assign(i, value, wild=True)
        yield case


def other_axes(case: Case) -> Iterator[Case]:
    """The op along other axes, unless indices or a sorted table belong to the example's."""
    arrays = case.arrays
    ranks = {array.ndim for array in arrays} - {0}
    if len(ranks) != 1 or (
        len(arrays) > 1 and any(may_index(a, arrays) or is_sorted(a) for a in arrays)
    ):
        return
    (rank,) = ranks
    for i, name in enumerate(info_of(case.op).names):
        value = case.values[i]
        if name in _AXES and type(value) is int and -rank <= value < rank:
            others = [axis for axis in range(rank) if axis != value % rank]
            yield from (case.assign(i, axis, wild=True) for axis in others[:2])


def axes_from_other_end(case: Case) -> Iterator[Case]:
    """Each axis argument with the other sign, which a batch in front shifts differently."""
    rank = next((array.ndim for array in case.arrays if array.ndim), 0)
    for i, name in enumerate(info_of(case.op).names):
        axes = _ints_in(case.values[i]) if name in _AXES else []
        if axes and all(-rank <= axis < rank for axis in axes):
            other = map_leaves(lambda n: n + rank if n < 0 else n - rank, [case.values[i]], int)
            yield case.assign(i, other[0], wild=True)


def without_optionals(case: Case) -> Iterator[Case]:
    info = info_of(case.op)
    for i in info.tensor_at[:_MOST_TRIED]:
        if info.types[i].kind == "Optional" and case.values[i] is not None:
            changed = case.assign(i, None, judged=CONTRACT)
            kept = zip(case.slots, case.layouts, strict=True)
            yield changed.derive("", layouts=tuple(way for slot, way in kept if slot.at != i))


def repeated_indices(case: Case) -> Iterator[tuple[Case, Case]]:
    """Each array of distinct indices reversed, and with its first one throughout."""
    arrays, numbers = case.arrays, _numbers(case)
    for k, array in enumerate(arrays[:_MOST_TRIED]):
        if not may_index(array, arrays) or not 1 < array.size == np.unique(array).size:
            continue
        sizes = {n for other in arrays if other is not array for n in other.shape}
        if (is_permutation(array) and array.shape[-1] in sizes) or _is_counted(array, numbers):
            continue
        before, after = arrays[:k], arrays[k + 1 :]
        label = f"one index repeated in {case.slots[k].name!r}"
        yield (
            case.derive("", [*before, np.flip(array), *after], wild=True),
            case.derive(label, [*before, np.full_like(array, array.flat[0]), *after], wild=True),
        )


def other_layouts(case: Case) -> Iterator[Case]:
    """All tensors in each layout, and then each alone, as the others may have to stay."""
    arrays = case.arrays
    for layout in LAYOUTS:
        shows = [k for k, a in enumerate(arrays) if a.ndim > (layout == "transposed") and a.size]
        if layout in ("transposed", "reversed"):
            shows = [k for k in shows if not _repeats_an_index(arrays[k], arrays)]
        choices: list[Sequence[int]] = [shows] if shows else []
        if len(shows) > 1 and layout in ("transposed", "strided"):
            choices += [[k] for k in shows[:_MOST_TRIED]]
        for chosen in choices:
            layouts = tuple(layout if k in chosen else old for k, old in enumerate(case.layouts))
            who = "" if chosen is shows else f"{case.slots[chosen[0]].name!r} "
            if layouts != case.layouts:
                yield case.derive(who + layout, layouts=layouts)


def _repeats_an_index(array: Array, arrays: Sequence[Array]) -> bool:
    """In `x[i] = v`, NumPy lets the last in memory win among equal indices."""
    is_alone = all((a.shape, a.dtype) == (array.shape, array.dtype) for a in arrays)
    return not is_alone and may_index(array, arrays) and np.unique(array).size < array.size
