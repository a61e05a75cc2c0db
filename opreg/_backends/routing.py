"""Sends a call on a device to the code for its kind of backend, and says what that would do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opreg._backends import opaque, strided, writes
from opreg._backends.backend import Backend
from opreg._backends.discovery import check_index, usable_backend
from opreg._backends.fallback import falls_back
from opreg._backends.fallback import run_without_kernel as run_without_kernel
from opreg._backends.kernels import needs_float32, unheld_dtype
from opreg._backends.opaque import buffer_of as buffer_of
from opreg._backends.transfers import download_into as download_into
from opreg._backends.transfers import transfer as transfer
from opreg._core import CPU, Device, Op, Tensor
from opreg._core.eval import run_kernel
from opreg._core.explain import Route
from opreg._core.memory.views import bump_version
from opreg._core.results import wrap_bare, wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, leaves
from opreg._ops.writes import assign
from opreg._symbolic import Sym


def run(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    backend = usable_backend(device)
    if backend is None:
        return run_kernel(op, info, values, device)
    if op._original is not None or (op._tensor_rule is not None and not info.is_view_step):
        return NotImplemented
    if info.device_at:
        check_index(backend, device)
    return (strided if backend._has_views else opaque).run(backend, op, info, values, device)


def run_own_kernel(backend: Backend, op: Op, values: list[Any], device: Device) -> Any:
    """A primitive by the device's kernel alone. NotImplemented if none takes the call."""
    with backend._on(device):
        kind = strided if backend._has_views else opaque
        return kind.by_kernel(backend, op, info_of(op), values, device)


def _is_opaque(device: Device) -> bool:
    backend = None if device is CPU else usable_backend(device)
    return backend is not None and not backend._has_views


def strides(tensor: Tensor) -> tuple[int, ...]:
    if hasattr(tensor._buffer, "strides") and not _is_opaque(tensor._device):
        return tuple(tensor._buffer.strides)
    return opaque.strides_of(tensor)


def store(tensor: Tensor, new: Tensor, by: str) -> None:
    if _is_opaque(tensor._device):
        writes.store(tensor, new, by)
    else:
        bump_version(tensor, by)
        assign(tensor, new)


def has_kernel(op: Op, values: Sequence[Any], results: Any, device: Device) -> bool:
    """Whether a call, given by abstract Tensors, is one that the device runs with no Composite."""
    op, backend = op.original, None if device is CPU else usable_backend(device)
    info = info_of(op)
    if backend is not None and unheld_dtype(backend, [list(values), results]) is not None:
        return False
    if backend is not None and needs_float32(backend, op, results):
        return False
    if op._tensor_rule is not None:
        return True
    if backend is not None and info.has_views and not op._builtin and not backend._has_views:
        return False
    args, kwargs = info.split(values)
    # A `when` that looks at a symbolic size may answer otherwise in another run.
    static = not leaves([list(values), [t.shape for t in leaves(list(values), Tensor)]], Sym)
    for impl in op._impls.get(device._key, ()):
        if impl.when is None or (static and impl.when(*args, **kwargs)):
            return True
    return backend is not None and op._builtin and backend._has_kernel(op, values, results)


def route_of(op: Op, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Route:
    backend = usable_backend(device)
    if backend is None:
        return Route()
    info = info_of(op)
    values = info.join(args, kwargs)
    for i in info.tensor_at:
        values[i] = wrap_typed(values[i], info.types[i], wrap_bare)
    barred = None
    if (dtype := unheld_dtype(backend, values)) is not None:
        barred = f"the {backend.name} backend has no {dtype}"
    elif info.has_views and not op._builtin and not backend._has_views:
        return Route(f"the buffers of {backend.name} have no views")
    return Route(barred, _own_kernel(backend, op, values), falls_back(backend, op))


def _own_kernel(backend: Backend, op: Op, values: list[Any]) -> bool:
    return op._builtin and backend._kernel(op, values) is not None
