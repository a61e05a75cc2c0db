"""Whether two arrays, Tensors or views share memory, and whether one shows an element twice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core.buffers import buffer_ops
from opreg._core.device import CPU
from opreg._core.memory.indices import interleave, ranges_of, same_structure
from opreg._core.memory.layout import follow_phantom, phantom, strides_of
from opreg._core.memory.views import Path, path_of, root_of, shape_at
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.tensor import Array, Tensor, abstract_tensor
from opreg._errors import CaptureError, OpregError
from opreg._symbolic import Sym, known


def stand_ins(tensors: Sequence[Tensor]) -> list[Array] | None:
    """Arrays that lie in memory as the Tensors do, and must not be read. This pins their sizes.

    None if nothing tells where they lie: traced or on a device, they need one root.
    """
    if all(tensor._buffer is not None and tensor._device is CPU for tensor in tensors):
        return [tensor._buffer for tensor in tensors]
    root = root_of(tensors[0])
    if any(root_of(tensor) is not root for tensor in tensors):
        return None
    try:
        base = phantom(root.shape, root.dtype, strides_of(root))
        return [follow_phantom(base, map_leaves(int, path_of(tensor), Sym)) for tensor in tensors]
    except (ValueError, CaptureError):
        return None


def overlaps_itself(array: Array) -> bool:
    """Whether two indices may name the same memory."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return False
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def same_memory(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same places."""
    return a is b or (
        (a.shape, a.strides, a.dtype, address(a)) == (b.shape, b.strides, b.dtype, address(b))
    )


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def tensors_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if the two share no element."""
    if type(a._buffer) is np.ndarray and type(b._buffer) is np.ndarray:
        return arrays_overlap(a._buffer, b._buffer)
    root = root_of(a)
    if root is not root_of(b):
        if a._buffer is None or b._buffer is None or a._device is not b._device:
            return False
        # A view on a device without views has no buffer of its own to compare.
        first, second = (
            t._buffer if hasattr(t._buffer, "shape") else root_of(t)._buffer for t in (a, b)
        )
        return buffer_ops(a._device._key).shares_memory(first, second)
    return paths_overlap(root.shape, root.dtype, path_of(a), path_of(b))


def share_memory(a: Tensor, b: Tensor) -> bool:
    """As `tensors_overlap`, but where that cannot tell, this pins sizes and layouts to find out."""
    if not tensors_overlap(a, b) or known(a.size == 0) or known(b.size == 0):
        return False
    if a is b or (a._buffer is not None and b._buffer is not None):
        return True
    arrays = None if same_structure(path_of(a), path_of(b)) else stand_ins([a, b])
    return arrays is None or arrays_overlap(*arrays)


def paths_overlap(shape: Any, dtype: np.dtype[Any], a: Path, b: Path) -> bool:
    """False only if two views of one array share no element, whatever its layout and sizes."""
    if not a or not b:
        return True
    if not leaves((shape, a, b), Sym):
        # Which elements a step picks does not depend on the layout, so any layout that lets
        # each step be a view gives the answer.
        try:
            base = phantom(shape, dtype)
            return arrays_overlap(follow_phantom(base, a), follow_phantom(base, b))
        except (ValueError, OpregError):
            pass
    return not _parted(shape, dtype, a, b)


def _parted(shape: Any, dtype: np.dtype[Any], a: Path, b: Path) -> bool:
    """Whether the first steps that differ index one axis in ranges that cannot meet."""
    for first, second in zip(a, b, strict=False):
        if not first.op._takes_key or second.op is not first.op:
            # A step that is one-to-one keeps apart what is apart after it.
            if not same_structure(first, second) or first.op._repeats_elements:
                return False
        elif not same_structure(first, second):
            if interleave(first.args[0], second.args[0], len(shape)):
                return True
            pairs = zip(ranges_of(shape, *first.args), ranges_of(shape, *second.args), strict=True)
            return any(known(p[1] <= q[0]) or known(q[1] <= p[0]) for p, q in pairs)
        view = shape_at(abstract_tensor(shape, dtype), (first,))
        shape, dtype = view.shape, view.dtype
    return False


def path_overlaps_itself(path: Path) -> bool:
    """Whether the view at `path` may show one element twice."""
    return any(op._repeats_elements and op._repeats_elements(*args) for op, args in path)


def view_overlaps_itself(base: Any, path: Path) -> bool:
    """As `path_overlaps_itself`, but it heeds later steps that leave each element once."""
    if not path_overlaps_itself(path):
        return False
    if leaves((base.shape, path), Sym):
        return True
    try:
        return overlaps_itself(follow_phantom(phantom(base.shape, base.dtype), path))
    except (ValueError, OpregError):
        return True
