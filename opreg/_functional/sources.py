"""Sources: the arguments and closed-over Tensors of a traced function, and their overlaps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opreg._core import Array, Tensor, call, root_of
from opreg._core.indices import same_structure
from opreg._core.layout import address, overlaps_itself, same_memory, tensors_overlap
from opreg._core.state import grad_enabled, setting
from opreg._core.views import Path, Step, path_of
from opreg._errors import CaptureError
from opreg._functional.ties import absorb
from opreg._prims.basics import full
from opreg._prims.strided import RESTRIDE
from opreg._prims.views import GETITEM, VIEW_DTYPE
from opreg._prims.writes import ASSIGN
from opreg._symbolic import expect


class Placement(NamedTuple):
    """Where a source lies in the memory that it shares with others."""

    leader: int  # The index of the source from whose first element `offset` counts.
    offset: int
    strides: tuple[int, ...] | None  # None if it is the leader's very array.


@dataclass(eq=False)
class Source:
    index: int
    name: str
    outer: Tensor  # What the caller has.
    tensor: Tensor  # What the function gets.
    value: Any  # Its value on entry.
    written: bool = False
    settled: bool = False
    placement: Placement | None = None


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two Tensors are the same elements in the same places."""
    if type(a._data) is np.ndarray and type(b._data) is np.ndarray:
        return same_memory(a._data, b._data)
    if root_of(a) is not root_of(b):
        return a._data is not None and a._data is b._data
    return same_structure(path_of(a), path_of(b))


def settle(source: Source, sources: list[Source], by: str) -> None:
    """Before the first write to `source`, gives all that overlap it one root."""
    group = [source]
    for member in group:
        group += [s for s in sources if s not in group and tensors_overlap(member.outer, s.outer)]
    for member in group:
        member.settled = True
    data = source.outer._data
    plain = not (type(data) is np.ndarray and overlaps_itself(data))
    if plain and all(is_same(source.outer, member.outer) for member in group):
        for member in group[1:]:
            _merge(member, source, by)
    else:
        _join(group, by)


def admit_late(source: Source, sources: list[Source]) -> None:
    """For a closed-over Tensor that is first used after memory that it shares was written."""
    touched = [s for s in sources if s.settled and tensors_overlap(source.outer, s.outer)]
    if not touched:
        return
    source.settled = True
    twin = next((s for s in touched if is_same(source.outer, s.outer)), None)
    if twin is not None and (twin.placement is None or twin.placement.strides is None):
        _merge(
            source, twin if twin.placement is None else sources[twin.placement.leader], "a write"
        )
        return
    others = [s for s in sources if not s.settled and tensors_overlap(source.outer, s.outer)]
    shared = {s.placement.leader for s in sources if s.placement is not None}
    if others or any(s.placement is not None or s.index in shared for s in touched):
        raise CaptureError(
            f"a closed-over Tensor overlaps {touched[0].name}, which was written before its first "
            "use. Pass it as an argument."
        )
    _join([source, *touched], "a write")


def _merge(member: Source, leader: Source, by: str) -> None:
    for a, b in zip(member.tensor.shape, leader.tensor.shape, strict=True):
        expect(a == b, lambda: CaptureError(f"{member.name} and {leader.name} differ in shape"))
    member.placement = Placement(leader.index, 0, None)
    # A detached alias shares memory with its twin, but no gradient.
    detached = member.outer._view is not None and member.outer._view.detached
    absorb(member.tensor, leader.tensor, (), detached, by)
    member.tensor._stamp = member.tensor._edge_stamp = -1


def _join(group: list[Source], by: str) -> None:
    """Copies sources that overlap in part into one flat array, and makes them views of it."""
    arrays = [member.outer._data for member in group]
    if any(type(array) is not np.ndarray for array in arrays):
        names = " and ".join(member.name for member in group)
        raise CaptureError(
            f"{names} may overlap, and {by} writes one of them. That is supported only for real "
            "arrays on the CPU: pass their common base and slice it inside, or pass a copy."
        )
    spans = [np.lib.array_utils.byte_bounds(array) for array in arrays]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    dtype = arrays[0].dtype
    places = [n for a in arrays for n in (address(a) - low, *a.strides)]
    if any(a.dtype != dtype for a in arrays) or any(n % dtype.itemsize for n in places):
        dtype = np.dtype(np.uint8)
    paths = [_path_in_flat(array, low, dtype) for array in arrays]
    with setting(grad_enabled, True):
        flat = full([(high - low) // dtype.itemsize], 0, dtype, group[0].outer.device)
        for member, path in zip(group, paths, strict=True):
            for size in member.tensor.shape:
                int(size)  # The paths hold for these sizes alone.
            call(ASSIGN, flat, member.tensor, path)
    for member, array, path in zip(group, arrays, paths, strict=True):
        offset = address(array) - address(arrays[0])
        member.placement = Placement(group[0].index, offset, array.strides)
        absorb(member.tensor, flat, path, False, by)
        member.tensor._stamp = member.tensor._edge_stamp = -1


def _path_in_flat(array: Array, low: int, dtype: np.dtype[Any]) -> Path:
    unit = dtype.itemsize
    shape, moves = list(array.shape), [[stride // unit] for stride in array.strides]
    start = [(address(array) - low) // unit]
    if dtype == array.dtype:
        return (Step(RESTRIDE, (shape, moves, start, True)),)
    return (
        Step(RESTRIDE, ([*shape, array.itemsize], [*moves, [1]], start, True)),
        Step(VIEW_DTYPE, (array.dtype,)),
        Step(GETITEM, ((..., 0),)),
    )
