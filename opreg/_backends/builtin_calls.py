"""A built-in op on a device: by its kernel, else by its Composite, else on the CPU.

A Composite is tried whole. If any op in it lacks a kernel, the outermost op is the one that falls
back, which takes two transfers and lets the steps between use dtypes that the device lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg._backends.backend import Backend
from opreg._backends.fallback import falls_back, missing, run_on_host
from opreg._backends.kernels import check_results, detached_roots, needs_float32, unheld_dtype
from opreg._context import context, using
from opreg._core import Device, Op
from opreg._core.abstract_eval import infer
from opreg._core.eval import run_composite
from opreg._core.schema_info import SchemaInfo
from opreg._core.stack import grad_enabled, setting
from opreg._errors import MissingKernelError

Runner = Callable[[Backend, Op, SchemaInfo, list[Any], Device], Any]


def run_builtin(
    backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device, by_kernel: Runner
) -> Any:
    """`by_kernel` gives NotImplemented if the device has no kernel for the call."""
    if context.get().expanding:
        return _on_device(backend, op, info, values, device, by_kernel)
    try:
        with using(expanding=True, stack=None), setting(grad_enabled, None):
            return detached_roots(_on_device(backend, op, info, values, device, by_kernel))
    except MissingKernelError as error:
        if not falls_back(backend, op):
            if str(error).startswith((f"{op.name} ", f"{op.name}:")):
                raise
            raise MissingKernelError(f"{op.name} cannot run on {device.type}: {error}") from None
    return run_on_host(backend, op, info, values, device)


def _on_device(
    backend: Backend, op: Op, info: SchemaInfo, values: list[Any], device: Device, by_kernel: Runner
) -> Any:
    # A vendor's kernel sees only calls that are sound, and users get NumPy's errors.
    likes = infer(op, info, values, device)[0]
    if unheld_dtype(backend, [values, likes]) is None:
        if op._float32_form is not None and needs_float32(backend, op, likes):
            return op._float32_form(*values)
        result = by_kernel(backend, op, info, values, device)
        if result is not NotImplemented:
            check_results(op, device, result, likes)
            return result
    result = run_composite(op, info, values, device)
    if result is NotImplemented:
        raise missing(op, info, [*values, likes], device)
    return result
