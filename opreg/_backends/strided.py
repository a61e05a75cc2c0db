"""Calls on a device whose buffers alias and are written as NumPy's arrays are, such as CUDA."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.builtin_calls import run_builtin
from opreg._backends.kernels import orders_of
from opreg._context import context
from opreg._core import Device, Op, Tensor, wrap
from opreg._core.abstract_eval import infer
from opreg._core.call_errors import as_opreg_error
from opreg._core.eval import run_kernel
from opreg._core.memory.layout import inverse_order, order_of
from opreg._core.memory.order import keeps_strides
from opreg._core.memory.views import Step, bump_version, link_step
from opreg._core.schema_info import SchemaInfo, map_arguments, map_leaves, tensors_at, tensors_in


def run(backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    with backend._on(device):
        if not op._builtin:
            return run_kernel(op, info, values, device)
        if info.is_view_step:
            infer(op, info, values, device)  # For NumPy's errors, which CuPy words otherwise.
            return by_kernel(backend, op, info, values, device)
        result = run_builtin(backend, op, info, values, device, by_kernel)
        if not context.get().expanding and not keeps_strides(op, values):
            _lay_out(op, values, tensors_in(result))
        return result


def by_kernel(backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    if device._key in op._impls:
        result = run_kernel(op, info, values, device)
        if result is not NotImplemented:
            return result
    buffers = map_arguments(lambda tensor: tensor._buffer, info, values)
    kernel = backend._kernel(op, buffers)
    if kernel is None:
        return NotImplemented
    for tensor in tensors_at(values, info.written_at):
        bump_version(tensor, op.name)
    try:
        result = kernel(*buffers)
    except (ValueError, IndexError, TypeError) as error:
        raise as_opreg_error(op, error) from error.__cause__
    if not info.is_view_step:
        return map_leaves(lambda buffer: wrap(buffer, device), result, backend.buffer_type)
    child = wrap(result, device)
    if op._may_copy and result.size and not np.may_share_memory(result, buffers[0]):
        return child
    return link_step(child, values[0], Step(op, tuple(values[1:])))


def _lay_out(op: Op, values: list[Any], results: list[Tensor]) -> None:
    """Puts each result in NumPy's order, where the device's library has chosen another."""
    for result, order in zip(results, orders_of(op, values, results), strict=True):
        buffer = result._buffer
        if order is None and not buffer.flags.c_contiguous:
            result._buffer = buffer.copy()
        elif order is not None and order_of(buffer.shape, buffer.strides) != order:
            result._buffer = buffer.transpose(order).copy().transpose(inverse_order(order))
