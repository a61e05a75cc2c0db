"""Moves data between the host and a device. A copy keeps the memory order of its source."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.discovery import check_index, get_backend
from opreg._backends.events import Event, report
from opreg._context import using
from opreg._core import CPU, Array, Device, Tensor, hooks, wrap
from opreg._core.describe import describe
from opreg._core.memory.layout import Order, dense_strides, empty_in, inverse_order, order_of
from opreg._core.results import native, summarize
from opreg._errors import MissingKernelError, ResultError
from opreg._ops.writes import assign


def transfer(tensor: Tensor, device: Device) -> Tensor:
    """A new root on `device` with the data of a real Tensor."""
    with using(stack=None):
        array = tensor._buffer if tensor._device is CPU else download(tensor)
        return wrap(array) if device is CPU else upload(array, device)


def upload(array: Array, device: Device) -> Tensor:
    backend = get_backend(device)
    check_index(backend, device)
    dtype = native(array.dtype)
    if not backend._holds(dtype):
        raise unheld(backend, dtype)
    order = order_of(array.shape, array.strides)
    if backend._has_views:
        axes = order or range(array.ndim)
        buffer = backend.upload(np.asarray(array.transpose(axes), dtype, "C"), device.index)
        buffer = buffer if order is None else buffer.transpose(inverse_order(order))
    else:  # A vendor may keep the array, or read it later, so it gets one that nobody else has.
        buffer = backend.upload(np.array(array, dtype, order="C"), device.index)
    _check(backend, "upload", buffer, array.shape, dtype)
    report(Event("upload", device, array.nbytes))
    result = wrap(buffer, device)
    if order is not None and not backend._has_views:
        result._strides = dense_strides(array.shape, dtype.itemsize, order)
    return result


def download(tensor: Tensor) -> Array:
    array = _shown(tensor)
    order = order_of(tensor.shape, hooks.driver.strides(tensor))
    if get_backend(tensor._device)._has_views and order is None:
        return array
    return _copied(array, order)


def download_into(target: Tensor, tensor: Tensor) -> None:
    """Assigns the data of a device's Tensor to one on the CPU, with no copy in between."""
    with using(stack=None):
        array = _shown(tensor)
    assign(target, wrap(array))


def borrow(backend: Backend, array: Array, device: Device) -> Any:
    """A buffer for one call of a part, which may show the array's own memory."""
    dtype = native(array.dtype)
    buffer = backend.borrow(np.asarray(array, dtype, "C"), device.index)
    _check(backend, "borrow", buffer, array.shape, dtype)
    report(Event("upload", device, array.nbytes))
    return buffer


def lend(array: Array, device: Device) -> Tensor:
    """As `upload`, by `borrow`."""
    backend, order = get_backend(device), order_of(array.shape, array.strides)
    return wrap_in_order(backend, borrow(backend, array, device), order, device)


def donate(backend: Backend, buffer: Any, order: Order | None, device: Device) -> Array:
    """The data of a dead buffer, in an array that nobody else has."""
    array = _arrived(backend, "donate", backend.donate(buffer), buffer, device)
    return array if order is None and array.flags.writeable else _copied(array, order)


def wrap_in_order(backend: Backend, buffer: Any, order: Order | None, device: Device) -> Tensor:
    """A root for a buffer in C order, which lies in `order` or counts as doing so."""
    if order is not None and backend._has_views:
        buffer = buffer.transpose(order).copy().transpose(inverse_order(order))
    result = wrap(buffer, device)
    if order is not None and not backend._has_views:
        result._strides = dense_strides(result.shape, result.dtype.itemsize, order)
    return result


def _copied(array: Array, order: Order | None) -> Array:
    own = empty_in(array.shape, array.dtype, order)
    own[...] = array
    return own


def _shown(tensor: Tensor) -> Array:
    """The data as the vendor gives it, which may be the buffer's own memory."""
    backend = get_backend(tensor._device)
    array = backend.download(hooks.driver.buffer_of(tensor))
    return _arrived(backend, "download", array, tensor, tensor._device)


def _arrived(backend: Backend, hook: str, array: Any, like: Any, device: Device) -> Array:
    if not isinstance(array, (np.ndarray, np.generic)):
        raise ResultError(
            f"the {backend.name} backend's {hook} must give a NumPy array, but gave "
            f"{summarize(array)}"
        )
    _check(backend, hook, array, tuple(like.shape), like.dtype)
    report(Event("download", device, array.nbytes))
    return np.asarray(array)


def unheld(backend: Backend, dtype: np.dtype[Any]) -> MissingKernelError:
    held = ", ".join(str(np.dtype(each)) for each in backend.dtypes or ())
    return MissingKernelError(
        f"the {backend.name} backend has no {dtype}, and opreg never narrows a dtype. Convert "
        f"with astype to one that it has: {held}."
    )


def _check(backend: Backend, hook: str, got: Any, shape: Any, dtype: np.dtype[Any]) -> None:
    is_array = hasattr(got, "shape") and hasattr(got, "dtype")
    if not is_array or tuple(got.shape) != shape or got.dtype != dtype:
        wanted = f"{dtype}[{', '.join(map(str, shape))}]"
        raise ResultError(
            f"the {backend.name} backend's {hook} must keep .shape and .dtype, but made "
            f"{describe(got) if is_array else summarize(got)} of {wanted}. If the device lacks "
            "that dtype, leave it out of the backend's `dtypes`."
        )
