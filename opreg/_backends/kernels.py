"""Runs a device's kernel on buffers, and holds its results against the op's Abstract impl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._core import Device, Op, Tensor, hooks, root_of, wrap
from opreg._core.accumulation import FLOAT32, is_narrow
from opreg._core.describe import describe
from opreg._core.eval import run_kernel
from opreg._core.memory.layout import Order
from opreg._core.memory.order import result_orders
from opreg._core.schema_info import SchemaInfo, leaves, map_arguments, map_tensors, tensors_in
from opreg._errors import ResultError, UnsupportedError


def unheld_dtype(backend: Backend, values: Any) -> np.dtype[Any] | None:
    """A dtype among a call's Tensors and dtype arguments that the device does not have."""
    if backend.dtypes is None:
        return None
    dtypes = (getattr(v, "dtype", v) for v in leaves(values, (Tensor, np.dtype)))
    return next((dtype for dtype in dtypes if not backend._holds(dtype)), None)


def needs_float32(backend: Backend, op: Op, results: Any) -> bool:
    """Whether this is a sum of narrow floats, which a vendor's kernel might add as NumPy does."""
    if op._float32_form is None or not backend._holds(FLOAT32):
        return False
    return any(is_narrow(result.dtype) for result in results)


def run_pure(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    """The registered kernel of an op that writes nothing. NotImplemented if none takes the call."""
    if device._key not in op._impls:
        return NotImplemented
    return run_kernel(op, info, map_arguments(as_root, info, values), device)


def as_root(tensor: Tensor) -> Tensor:
    """A Tensor whose `_buffer` is the present buffer of `tensor`."""
    return tensor if tensor._base is None else wrap(hooks.driver.buffer_of(tensor), tensor._device)


def is_borrowed(root: Tensor) -> bool:
    """Whether the caller holds the buffer itself, and would not see a new one."""
    return root._bare or root._borrowed


def check_storable(backend: Backend, targets: Sequence[Tensor]) -> None:
    """Refuses Tensors that opreg has no way to give new data."""
    if backend._has_views or backend._overrides("write_slice"):
        return
    for root in filter(is_borrowed, map(root_of, targets)):
        raise UnsupportedError(
            f"a bare {describe(root)} cannot be written, as the {backend.name} backend has no "
            "write_slice. Write to a Tensor: opreg.tensor(buffer) makes one."
        )


def detached_roots(result: Any) -> Any:
    """The results of a Composite, which may be views of its temporaries, as plain roots."""
    return map_tensors(lambda t: wrap(hooks.driver.buffer_of(t), t._device), result)


def check_results(op: Op, device: Device, result: Any, likes: Sequence[Any]) -> None:
    for have, want in zip(tensors_in(result), tensors_in(list(likes)), strict=True):
        fits = have.shape == want.shape if _is_static(want) else have.ndim == want.ndim
        if not fits or have.dtype != want.dtype:
            impl = op._impl(device._key)
            where = "" if impl is None else f" at {impl.location}"
            raise ResultError(
                f"{op.name}: the {device.type} kernel{where} must give {describe(want)}, but gave "
                f"{describe(have)}. opreg.testing.check_backend({device.type!r}) finds such faults."
            )


def _is_static(tensor: Tensor) -> bool:
    return all(type(size) is int for size in tensor.shape)


def orders_of(op: Op, values: list[Any], results: list[Tensor]) -> list[Order | None]:
    """The order that NumPy would give each result, of which a device's kernels know nothing."""
    return result_orders(op, values, [result.shape for result in results]) or [None] * len(results)
