"""The strides of Tensors, and phantoms: arrays that have a layout and no memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opreg._core import hooks
from opreg._core.describe import describe
from opreg._core.device import CPU
from opreg._core.memory.views import Path, Step, follow_array, path_of, root_of
from opreg._core.stack import current_tracer
from opreg._core.tensor import Array, Tensor, leaked
from opreg._errors import CaptureError

Order = tuple[int, ...]  # The axes, from the longest stride to the shortest.


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    tracer = current_tracer()
    if tracer is not None and tensor._owner is not tracer:
        tensor = tracer.lift(tensor, tensor._device)
    if tensor._owner is not None:
        if tensor._owner is not tracer:
            raise leaked(tensor)
        strides = tensor._owner.strides(tensor)
        if strides is None:
            raise CaptureError(
                f"the layout of this {describe(tensor)} cannot be known in a trace, as a custom "
                "kernel or the data decides it. Use its .copy(), which is in C order."
            )
        return strides
    if tensor._buffer is not None:
        return tensor._buffer.strides if tensor._device is CPU else hooks.driver.strides(tensor)
    root = root_of(tensor)
    return follow_phantom(phantom(root.shape, root.dtype), path_of(tensor)).strides


def is_contiguous(tensor: Tensor) -> bool:
    """Whether it is in C order. Under capture this pins no size, where structure decides it."""
    return is_surely_contiguous(tensor) or bool(
        phantom(tensor.shape, tensor.dtype, strides_of(tensor)).flags.c_contiguous
    )


def is_surely_contiguous(tensor: Tensor) -> bool:
    """True only if it is in C order. This pins no size."""
    tracer = current_tracer()
    if tracer is not None:
        tensor = tracer.lift(tensor, tensor._device)
        if tensor._owner is tracer:
            return bool(tracer.is_contiguous(tensor))
    if type(tensor._buffer) is np.ndarray:
        return bool(tensor._buffer.flags.c_contiguous)
    return tensor._buffer is None and tensor._owner is None and tensor._base is None


def phantom(shape: Any, dtype: np.dtype[Any], strides: Any = None) -> Array:
    """An array with a layout but no memory, C-ordered by default. Its data must not be read."""
    shape = [int(size) for size in shape]
    if strides is None:
        strides = dense_strides(shape, dtype.itemsize, None)
    # Through bytes, since as_strided cannot carry the dtypes of ml_dtypes.
    return as_strided(np.empty(1, f"V{dtype.itemsize}"), shape, strides).view(dtype)


def gives_view(array: Array, step: Step) -> bool:
    """Whether a step that may copy gives a view of this phantom."""
    if not step.args:
        return bool(array.flags.c_contiguous)
    try:
        follow_phantom(array, (step,))
    except ValueError:
        return False
    return True


def follow_phantom(array: Array, path: Path) -> Array:
    """The view of `array` at `path`, without reading it. A step that would copy is an error."""
    for op, args in path:
        if op._may_copy and args:
            array = np.reshape(array, [int(size) for size in args[0]], copy=False)
        elif not op._may_copy:
            array = follow_array(array, (Step(op, args),))
    return array


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order | None:
    """None for C order. An axis of one element may stand anywhere, so it stays in its place."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    by_stride = sorted(long, key=lambda axis: -abs(strides[axis]))
    if by_stride == long or 0 in shape:
        return None
    feed = iter(by_stride)
    return tuple(next(feed) if axis in long else axis for axis in range(len(shape)))


def is_dense(array: Array) -> bool:
    """Whether it is in C order once its axes are sorted by stride."""
    order = order_of(array.shape, array.strides)
    return bool(array.transpose(order or range(array.ndim)).flags.c_contiguous)


def dense_strides(shape: Sequence[int], itemsize: int, order: Order | None) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def empty_in(shape: Sequence[int], dtype: np.dtype[Any], order: Order | None) -> Array:
    if order is None:
        return np.empty(shape, dtype)
    return np.empty([shape[axis] for axis in order], dtype).transpose(inverse_order(order))


def inverse_order(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def span_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array with elements reaches over, and where in them its first one is."""
    spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    return sum(map(abs, spans)) + itemsize, -sum(span for span in spans if span < 0)


def zeros_with(shape: list[int], dtype: np.dtype[Any], strides: tuple[int, ...]) -> Array:
    if 0 in shape:
        return phantom(shape, dtype, strides)
    size, offset = span_of(shape, strides, dtype.itemsize)
    return np.ndarray(shape, dtype, np.zeros(size, np.uint8).data, offset, strides)
