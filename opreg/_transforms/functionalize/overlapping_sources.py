"""Gives overlapping sources one root: see "Resolving aliasing late" in may_alias.py."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Array, Tensor, call, root_of
from opreg._core.memory.indices import same_structure
from opreg._core.memory.overlap import (
    address,
    overlaps_itself,
    path_overlaps_itself,
    same_memory,
    share_memory,
    stand_ins,
)
from opreg._core.memory.views import Path, Step, is_writeable, path_of
from opreg._core.stack import grad_enabled, setting
from opreg._errors import CaptureError
from opreg._ir.sources import Placement, Source, seen_from_outside
from opreg._ops.basics import JOINT_MEMORY
from opreg._ops.strided import RESTRIDE
from opreg._ops.views import GETITEM, VIEW_DTYPE
from opreg._ops.writes import ASSIGN
from opreg._symbolic import expect
from opreg._transforms.functionalize.may_alias import make_view_of


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two Tensors are the same elements in the same places."""
    if type(a._buffer) is not np.ndarray or type(b._buffer) is not np.ndarray:
        if root_of(a) is not root_of(b):
            return a._buffer is not None and a._buffer is b._buffer
        if same_structure(path_of(a), path_of(b)):
            return True
    arrays = stand_ins([a, b])
    return arrays is not None and same_memory(*arrays)


def repeats_elements(tensor: Tensor) -> bool:
    if type(tensor._buffer) is not np.ndarray and not path_overlaps_itself(path_of(tensor)):
        return False
    arrays = stand_ins([tensor])
    return arrays is None or overlaps_itself(arrays[0])


def resolve_aliasing(source: Source, sources: list[Source], by: str) -> None:
    """Before the first write to `source`, gives all that overlap it one root."""
    with seen_from_outside(sources) as outers:
        written = outers[source.index]
        if written._owner is not None and not written._bare and is_writeable(written):
            # The enclosing capture, too, has yet to resolve what shares this memory.
            written._owner.prepare_write(written, ASSIGN)
        group = _overlap_group(source, sources, outers)
        twins = not repeats_elements(written) and all(
            is_same(written, outers[member.index]) for member in group[1:]
        )
        arrays = None if twins else stand_ins([outers[member.index] for member in group])
    if twins:
        for member in group[1:]:
            _merge(member, source, by)
    else:
        _join(group, arrays, by)
    for member in group:
        member.is_resolved = True


def admit_late(source: Source, sources: list[Source]) -> None:
    """For a closed-over Tensor that is first used after memory that it shares was written."""
    if not any(s.is_resolved for s in sources):
        return
    with seen_from_outside(sources) as outers:
        own = outers[source.index]
        overlapped = [s for s in sources if s.is_resolved and share_memory(own, outers[s.index])]
        if not overlapped:
            return
        group = _overlap_group(source, sources, outers)
        leader = next((s for s in overlapped if s.tensor._base is None), None)
        twins = leader is not None and is_same(own, outers[leader.index])
        arrays = None if twins else stand_ins([outers[member.index] for member in group])
    if leader is not None and twins:
        _merge(source, leader, "a write")
    else:
        _join(group, arrays, "a write")
    for member in group:
        member.is_resolved = True


def _overlap_group(source: Source, sources: list[Source], outers: list[Tensor]) -> list[Source]:
    """`source`, those that overlap it, those that overlap one of these, and so on."""
    group = [source]
    for member in group:
        own = outers[member.index]
        group += [s for s in sources if s not in group and share_memory(own, outers[s.index])]
    return group


def _merge(member: Source, leader: Source, by: str) -> None:
    for a, b in zip(member.tensor.shape, leader.tensor.shape, strict=True):
        expect(a == b, lambda: CaptureError(f"{member.name} and {leader.name} differ in shape"))
    member.placement = Placement(leader.index, 0, None)
    # A detached alias shares memory with its twin, but no gradient.
    detached = member.outer._view is not None and member.outer._view.detached
    make_view_of(member.tensor, leader.tensor, (), detached, by)
    member.tensor._stamp = member.tensor._edge_stamp = -1


def _join(group: list[Source], arrays: list[Array] | None, by: str) -> None:
    """Copies sources that overlap in part into one flat array, and makes them views of it."""
    if arrays is None:
        names = " and ".join(member.name for member in group)
        raise CaptureError(
            f"{names} may overlap in a way that capture cannot know, and {by} writes one of them. "
            "Pass their common base and slice it inside, or pass a copy."
        )
    low, high = _bounds(arrays)
    dtype = arrays[0].dtype
    places = [n for a in arrays for n in (address(a) - low, *a.strides)]
    if any(a.dtype != dtype for a in arrays) or any(n % dtype.itemsize for n in places):
        dtype = np.dtype(np.uint8)
    paths = [_path_in_flat(address(a) - low, a.shape, a.strides, a.dtype, dtype) for a in arrays]
    with setting(grad_enabled, True):
        flat = call(JOINT_MEMORY, (high - low) // dtype.itemsize, dtype, group[0].outer.device)
        # Those that were written already hold the newer data, so they come last.
        for member, path in sorted(zip(group, paths, strict=True), key=lambda p: p[0].is_resolved):
            for size in member.tensor.shape:
                int(size)  # The paths hold for these sizes alone.
            call(ASSIGN, flat, member.tensor, path)
    roots = [root_of(member.tensor) for member in group]
    for member, array, path, root in zip(group, arrays, paths, roots, strict=True):
        offset = address(array) - address(arrays[0])
        member.placement = Placement(group[0].index, offset, array.strides)
        if root is member.tensor:
            _move(root, flat, path, by)
        elif root._base is None and not any(root is other.tensor for other in group):
            # The flat array of an earlier join becomes a stretch of this one.
            start, _ = _bounds([a for a, r in zip(arrays, roots, strict=True) if r is root])
            strides = (root.dtype.itemsize,)
            _move(
                root, flat, _path_in_flat(start - low, root.shape, strides, root.dtype, dtype), by
            )


def _move(root: Tensor, flat: Tensor, path: Path, by: str) -> None:
    make_view_of(root, flat, path, False, by)
    root._stamp = root._edge_stamp = -1


def _bounds(arrays: list[Array]) -> tuple[int, int]:
    spans = [np.lib.array_utils.byte_bounds(array) for array in arrays]
    return min(span[0] for span in spans), max(span[1] for span in spans)


def _path_in_flat(offset: int, shape: Any, strides: Any, dtype: Any, flat_dtype: Any) -> Path:
    unit = flat_dtype.itemsize
    moves, start = [[stride // unit] for stride in strides], [offset // unit]
    if dtype == flat_dtype:
        return (Step(RESTRIDE, (list(shape), moves, start, True)),)
    return (
        Step(RESTRIDE, ([*shape, dtype.itemsize], [*moves, [1]], start, True)),
        Step(VIEW_DTYPE, (dtype,)),
        Step(GETITEM, ((..., 0),)),
    )
