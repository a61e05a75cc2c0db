"""Calls on a device with no views: see "The model of views" in `_core/memory/views.py`.

A root holds its buffer in `_buffer`. A view costs nothing until it is read. Then the device's pure
kernels make its buffer, which it keeps in `_value` until the root is next written. Each Tensor also
carries the strides that NumPy would give it, which decide whether a `reshape` is a view.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.builtin_calls import run_builtin
from opreg._backends.discovery import get_backend
from opreg._backends.kernels import orders_of, run_pure, unheld_dtype
from opreg._backends.writes import run_assign, run_writing_kernel
from opreg._context import context
from opreg._core import Device, Op, Tensor, wrap
from opreg._core.abstract_eval import infer
from opreg._core.buffers import buffer_ops
from opreg._core.call_errors import as_opreg_error
from opreg._core.eval import run_on_buffers
from opreg._core.memory.layout import dense_strides, follow_phantom, phantom
from opreg._core.memory.order import keeps_strides
from opreg._core.memory.views import Step, link_step, root_of, stale_views
from opreg._core.results import wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, map_arguments, tensors_in
from opreg._errors import UnsupportedError
from opreg._ops.basics import EMPTY
from opreg._ops.views import BROADCAST, VIEW_DTYPE
from opreg._ops.writes import ASSIGN


class _InValue:
    """The `_buffer` of a view. It marks the Tensor as real, and is no buffer."""


def run(backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    if info.is_view_step:
        return _view(op, info, values, device)
    if op._builtin:
        result = run_builtin(backend, op, info, values, device, by_kernel)
        if not context.get().expanding:
            _lay_out(op, values, tensors_in(result))
        return result
    if info.has_views:
        if op._impl("Composite") is None:
            raise UnsupportedError(
                f"{op.name} returns a view, but the buffers of {device.type} have no views. Give "
                "the op a Composite that takes the view with NumPy's indexing and functions."
            )
        return NotImplemented
    if unheld_dtype(backend, values) is not None:
        return NotImplemented
    return by_kernel(backend, op, info, values, device)


def by_kernel(backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    if op is ASSIGN:
        return run_assign(backend, op, *values)
    if info.written_at:
        return run_writing_kernel(op, info, values, device)
    if info.is_view_step and device._key in op._impls:
        buffer = run_on_buffers(op, info, [buffer_of(values[0]), *values[1:]], device._key)
        result = buffer if buffer is NotImplemented else wrap(buffer, device)
    else:
        result = run_pure(op, info, values, device)
    if result is not NotImplemented:
        return result
    if op is EMPTY and backend._overrides("empty"):
        return wrap(backend.empty(tuple(values[0]), values[1], device.index), device)
    if op._builtin and (kernel := backend._kernel(op, values)) is not None:
        results = info.unpack(kernel(*map_arguments(buffer_of, info, values)))
        pairs = zip(results, op.schema.returns, strict=True)
        return info.pack([wrap_typed(r, to.type, lambda b: wrap(b, device)) for r, to in pairs])
    return NotImplemented


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor._strides or dense_strides(tensor.shape, tensor.dtype.itemsize, None)


def _lay_out(op: Op, values: list[Any], results: list[Tensor]) -> None:
    if keeps_strides(op, values):
        results[0]._strides = values[0]._strides
        return
    for result, order in zip(results, orders_of(op, values, results), strict=True):
        result._strides = order and dense_strides(result.shape, result.dtype.itemsize, order)


def _view(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Tensor:
    parent, step = values[0], Step(op, tuple(values[1:]))
    child: Tensor = infer(op, info, values, device)[0][0]
    if not context.get().expanding:
        try:
            child._strides = _strides_after(parent, step)
        except ValueError as error:
            if not op._may_copy:
                raise as_opreg_error(op, error) from None
            # The kernel may answer with the same memory, where NumPy gives a copy.
            shown = _take_step(buffer_of(parent), step, child)
            return wrap(buffer_ops(device._key).copy(shown), device)
    child._buffer = _InValue()
    link_step(child, parent, step)._stamp = -1
    return child


def _strides_after(parent: Tensor, step: Step) -> tuple[int, ...]:
    """Raises ValueError where NumPy gives no view."""
    array = phantom(parent.shape, parent.dtype, parent._strides)
    if step.op._may_copy and not step.args and not array.flags.c_contiguous:
        raise ValueError
    return follow_phantom(array, (step,)).strides


def buffer_of(tensor: Tensor) -> Any:
    if type(tensor._buffer) is not _InValue:
        return tensor._buffer
    root = root_of(tensor)
    version = root._version
    for view in stale_views(tensor, "_stamp", version):
        link = view._view
        assert link is not None
        parent = link.parent
        buffer = parent._buffer if parent is root else parent._value
        view._value, view._stamp = _take_step(buffer, link.steps[0], view), version
    return tensor._value


def _take_step(buffer: Any, step: Step, like: Tensor) -> Any:
    op, device = step.op, like._device
    keeps_order = op._may_copy or op._detaches or op is BROADCAST
    if keeps_order and tuple(buffer.shape) == like.shape:
        return buffer
    if op is VIEW_DTYPE and np.dtype(buffer.dtype) == like.dtype:
        return buffer
    values = [wrap(buffer, device), *step.args]
    return buffer_of(run_builtin(get_backend(device), op, info_of(op), values, device, by_kernel))
