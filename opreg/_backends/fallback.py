"""What happens to a call that no kernel of its device takes: an error, or a run on the CPU."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.discovery import find_backend, usable_backend
from opreg._backends.events import Event, report
from opreg._backends.kernels import check_storable, unheld_dtype
from opreg._backends.transfers import download, unheld, upload
from opreg._context import using
from opreg._core import CPU, Array, Device, Op, Tensor, hooks, wrap
from opreg._core.call_errors import missing_kernel_error
from opreg._core.describe import user_line
from opreg._core.eval import run_kernel
from opreg._core.memory.layout import span_of
from opreg._core.memory.overlap import path_overlaps_itself, tensors_overlap
from opreg._core.memory.views import path_of, root_of
from opreg._core.registry import lock
from opreg._core.schema_info import SchemaInfo, map_arguments, map_tensors, tensors_at
from opreg._core.stack import grad_enabled, setting
from opreg._errors import BackendError, MissingKernelError, UnsupportedError
from opreg._ops.writes import ASSIGN


def run_without_kernel(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    backend = None if device is CPU else usable_backend(device)
    if backend is None or not falls_back(backend, op) or info.has_views:
        raise missing(op, info, values, device)
    refuse_overlap(op, info, values, device)
    return run_on_host(backend, op, info, values, device)


def falls_back(backend: Backend, op: Op) -> bool:
    return backend.cpu_fallback and op._impl("CPU") is not None


def missing(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> MissingKernelError:
    error = missing_kernel_error(op, device._key)
    try:
        backend = None if device is CPU else find_backend(device.type)
    except BackendError as failure:
        return MissingKernelError(f"{error} Note that {failure}")
    if backend is not None and (dtype := unheld_dtype(backend, values)) is not None:
        return MissingKernelError(f"{op.name}: {unheld(backend, dtype)}")
    if backend is None and device is not CPU and op._builtin:
        return MissingKernelError(
            f"{error} No backend serves {device.type}: install its vendor's package, or call "
            "opreg.register_backend."
        )
    return error


def refuse_overlap(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> None:
    """For a custom op that gets copies of its arguments, which would hide an overlap from it."""
    given = [(info.names[i], i, t) for i in info.tensor_at for t in tensors_at(values, (i,))]
    for at, (name, i, tensor) in enumerate(given):
        if i not in info.written_at or not tensor.size:
            continue
        others = [n for k, (n, _, t) in enumerate(given) if k != at and _overlap(tensor, t)]
        if others or (tensor._base is not None and path_overlaps_itself(path_of(tensor))):
            raise UnsupportedError(
                f"{op.name}: {name!r} is written and overlaps "
                f"{repr(others[0]) if others else 'itself'}, but on {device} the kernel gets "
                "buffers with no views, which cannot show that. Pass a .copy() of one, or give "
                "the op a Composite in place of its kernel."
            )


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(b.size) and tensors_overlap(a, b)


def run_on_host(
    backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device
) -> Any:
    """The CPU kernel on downloaded arguments, with its results and writes brought back."""
    check_storable(backend, tensors_at(values, info.written_at))
    _count(backend, op, device)
    if op is ASSIGN:  # An assignment is how a view is stored, so it must go to the root.
        values = [root_of(values[0]), values[1], path_of(values[0]) + tuple(values[2])]
    with using(stack=None, device=None), setting(grad_enabled, None):
        on_host: dict[int, Tensor] = {}
        originals: dict[int, Tensor] = {}

        def down(tensor: Tensor) -> Tensor:
            # A built-in write reads its other arguments first, so those need copies of their own.
            if id(tensor) not in on_host or info.written_at:
                on_host[id(tensor)] = wrap(_as_on_cpu(tensor))
                originals[id(on_host[id(tensor)])] = tensor
            return on_host[id(tensor)]

        def up(tensor: Tensor) -> Tensor:
            original = originals.get(id(tensor))
            return upload(tensor._buffer, device) if original is None else original

        staged = map_arguments(down, info, values)
        for i in info.device_at if op._builtin else ():
            staged[i] = CPU
        result = run_kernel(op, info, staged, CPU)
        if result is NotImplemented:
            raise missing_kernel_error(op, "CPU")
        # All is uploaded before anything is stored, so that a failure changes nothing.
        result = map_tensors(up, result)
        written = tensors_at(staged, info.written_at)
        news = [upload(tensor._buffer, device) for tensor in written]
        for tensor, new in zip(written, news, strict=True):
            hooks.driver.store(originals[id(tensor)], new, op.name)
    return result


def _as_on_cpu(tensor: Tensor) -> Array:
    """The data with the very strides that a CPU kernel would see, gaps and reversals included."""
    array, strides = download(tensor), hooks.driver.strides(tensor)
    if array.strides == strides or not array.size:
        return array
    nbytes, first = span_of(array.shape, strides, array.itemsize)
    own = np.ndarray(array.shape, array.dtype, np.empty(nbytes, np.uint8).data, first, strides)
    own[...] = array
    return own


def _count(backend: Backend, op: Op, device: Device) -> None:
    warned = vars(backend).setdefault("_warned", set())
    if op.name not in warned:
        file, _, line = user_line().rpartition(":")
        message = (
            f"{op.name} has no kernel for {device.type}, so it runs on the CPU, with a transfer "
            f"each way. opreg.get_backend({device.type!r}).fallbacks counts such calls."
        )
        warnings.warn_explicit(message, RuntimeWarning, file, int(line))
        warned.add(op.name)
    with lock:
        backend.fallbacks[op.name] += 1
    report(Event("fallback", device, op=op.name))
