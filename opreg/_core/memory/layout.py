"""Questions about memory: strides, and whether two Tensors overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opreg._core import hooks
from opreg._core.buffers import buffer_ops
from opreg._core.describe import describe
from opreg._core.device import CPU
from opreg._core.memory.indices import interleave, ranges_of, same_structure
from opreg._core.memory.views import MAY_COPY, Path, path_of, root_of
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import current_transform
from opreg._core.tensor import Array, Tensor, abstract_tensor, leaked
from opreg._errors import CaptureError, OpregError
from opreg._symbolic import Sym, known

# NumPy's exact test can take exponential time. Past this much work, it counts as an overlap.
_MAX_WORK = 100_000


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    transform = current_transform()
    if transform is not None and tensor._owner is not transform:
        tensor = transform.lift(tensor, tensor._device)
    if tensor._owner is not None:
        if tensor._owner is not transform:
            raise leaked(tensor)
        strides = tensor._owner.strides(tensor)
        if strides is None:
            raise CaptureError(
                f"the layout of this {describe(tensor)} cannot be known at capture, as a custom "
                "kernel or the data decides it. Use its .copy(), which is in C order."
            )
        return strides
    if tensor._buffer is not None:
        return tensor._buffer.strides if tensor._device is CPU else hooks.strides_on_device(tensor)
    root = root_of(tensor)
    return follow(phantom(root.shape, root.dtype), path_of(tensor)).strides


def is_contiguous(tensor: Tensor) -> bool:
    """Whether it is in C order. Under capture this pins no size, where the answer is plain."""
    transform = current_transform()
    if transform is not None:
        tensor = transform.lift(tensor, tensor._device)
        if tensor._owner is transform and transform.is_contiguous(tensor):
            return True
    if tensor._buffer is None and tensor._owner is None and tensor._base is None:
        return True
    return bool(phantom(tensor.shape, tensor.dtype, strides_of(tensor)).flags.c_contiguous)


def phantom(shape: Any, dtype: np.dtype[Any], strides: Any = None) -> Array:
    """An array with a layout but no memory, C-ordered by default. Its data must not be read."""
    shape = [int(size) for size in shape]
    if strides is None:
        strides, step = [], dtype.itemsize
        for size in reversed(shape):
            strides.insert(0, step)
            step *= max(size, 1)
    # Through bytes, since as_strided cannot carry the dtypes of ml_dtypes.
    return as_strided(np.empty(1, f"V{dtype.itemsize}"), shape, strides).view(dtype)


def follow(array: Array, path: Path) -> Array:
    """The view of `array` at `path`, without reading it. A step that would copy is an error."""
    for op, args in path:
        if op in MAY_COPY and args:
            array = np.reshape(array, [int(size) for size in args[0]], copy=False)
        elif op not in MAY_COPY:
            array = op._impl("CPU").fn(array, *args)  # type: ignore[union-attr]
    return array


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
        return [follow(base, map_leaves(int, path_of(tensor), Sym)) for tensor in tensors]
    except (ValueError, CaptureError):
        return None


def arrays_overlap(a: Array, b: Array) -> bool:
    if not np.may_share_memory(a, b):
        return False
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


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
            return arrays_overlap(follow(base, a), follow(base, b))
        except (ValueError, OpregError):
            pass
    return not _parted(shape, dtype, a, b)


def _parted(shape: Any, dtype: np.dtype[Any], a: Path, b: Path) -> bool:
    """Whether the first steps that differ index one axis in ranges that cannot meet."""
    for first, second in zip(a, b, strict=False):
        if first.op.name != "opreg::getitem" or second.op is not first.op:
            # A step that is one-to-one keeps apart what is apart after it.
            if not same_structure(first, second) or first.op.name == "opreg::restride":
                return False
        elif not same_structure(first, second):
            if interleave(first.args[0], second.args[0], len(shape)):
                return True
            pairs = zip(ranges_of(shape, *first.args), ranges_of(shape, *second.args), strict=True)
            return any(known(p[1] <= q[0]) or known(q[1] <= p[0]) for p, q in pairs)
        view = first.op._impl("Abstract").fn(abstract_tensor(shape, dtype), *first.args)  # type: ignore[union-attr]
        shape, dtype = view.shape, view.dtype
    return False


def path_overlaps_itself(path: Path) -> bool:
    """Whether the view at `path` may show one element twice. Only `restride` can."""
    return any(op.name == "opreg::restride" and not _one_to_one(*args[:2]) for op, args in path)


def view_overlaps_itself(base: Any, path: Path) -> bool:
    """As `path_overlaps_itself`, but it heeds later steps that leave each element once."""
    if not path_overlaps_itself(path):
        return False
    if leaves((base.shape, path), Sym):
        return True
    try:
        return overlaps_itself(follow(phantom(base.shape, base.dtype), path))
    except (ValueError, OpregError):
        return True


def _one_to_one(shape: Any, moves: Any) -> bool:
    # Along each axis of the parent, the moves must nest like the strides of a plain array.
    steps = [(size, move) for size, move in zip(shape, moves, strict=True) if not known(size <= 1)]
    if any(not any(not known(m == 0) for m in move) for _, move in steps):
        return False
    for axis in range(len(moves[0]) if moves else 0):
        along = [(move[axis], size) for size, move in steps if not known(move[axis] == 0)]
        if len(along) > 1:
            if any(isinstance(v, Sym) for pair in along for v in pair):
                return False
            reach = 1
            for move, size in sorted((abs(move), size) for move, size in along):
                if move < reach:
                    return False
                reach += move * (size - 1)
    return True
