"""The order in memory that a NumPy impl gives its results, found without data.

Eagerly that order decides whether a `reshape` is a view, so the fake must have it too.
"""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Final

import numpy as np

from opreg._context import using
from opreg._core import CPU, Device, Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import AbstractEval, run_impl
from opreg._core.impls import Impl
from opreg._core.interpreter import Hint
from opreg._core.memory.layout import Order, inverse_order, order_of, phantom, strides_of
from opreg._core.memory.order import result_orders
from opreg._core.quiet import quiet
from opreg._core.reachable import reachable_from
from opreg._core.results import conform
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_tensors, tensors_in
from opreg._core.shape_runs import run_for_shapes
from opreg._core.stack import grad_enabled, setting
from opreg._native.kernel import NativeKernel
from opreg._ops.views import CONTIGUOUS
from opreg._symbolic import Sym

_MAX_CALLS: Final = 1000  # A kernel may loop over its elements.


def laid_out(shape: Any, dtype: np.dtype[Any], order: Order | None) -> Tensor:
    """An abstract Tensor has strides only as a view."""
    if order is None:
        return abstract_tensor(shape, dtype)
    return abstract_tensor([shape[axis] for axis in order], dtype).transpose(inverse_order(order))


def orders_of(op: Op, values: list[Any], key: str, count: int) -> list[Order | None]:
    """For the `count` fresh results of a call on `laid_out` Tensors, by the kernel for `key`."""
    return contextvars.Context().run(_orders, op, values, key, count)


def _orders(op: Op, values: list[Any], key: str, count: int) -> list[Order | None]:
    # Compiled code outlives a change of kernels, and its results are held to this answer.
    kernel, is_pure = op._derived.setdefault(f"torch order {key}", _kernel(op, key))
    if kernel is not None and isinstance(kernel.fn, NativeKernel):
        return [None] * count
    if kernel is not None and kernel.contiguous:
        values = map_tensors(lambda t: abstract_tensor(t.shape, t.dtype), values)
    # An Abstract impl need not state the order, so the kernel is asked if that leaves no trace.
    for impl in (kernel if is_pure else None, op._impl("Abstract") or op._impl("Composite")):
        with contextlib.suppress(Exception):
            if impl is not None and len(orders := _by_impl(op, impl, values)) == count:
                return orders
    return [None] * count


def _kernel(op: Op, key: str) -> tuple[Impl | None, bool]:
    kernel = op._impl(key) or op._impl("Composite")
    if kernel is None or kernel.origin is not None or kernel.key not in ("CPU", "Composite"):
        return kernel, False
    return kernel, kernel.key == "Composite" or reachable_from(op, "CPU").is_pure


def _by_impl(op: Op, impl: Impl, values: list[Any]) -> list[Order | None]:
    info = info_of(op)
    args, kwargs = info.split(values)

    def call() -> Any:
        return run_impl(op, impl.fn, args, kwargs)

    others = [value for i, value in enumerate(values) if i not in info.tensor_at]
    with using(stack=_Ordered().stack, device=CPU), setting(grad_enabled, None), quiet():
        result = call() if impl.key == "CPU" else run_for_shapes(op, impl.key, others, call)
        fresh = _fresh(info, conform(op, info, impl.key, result))
        return [None if _is_open(t) else order_of(t.shape, strides_of(t)) for t in fresh]


def _fresh(info: SchemaInfo, results: list[Any]) -> list[Tensor]:
    pairs = zip(results, info.returns, strict=True)
    return tensors_in([result for result, role in pairs if role.kind == "fresh"])


def _is_open(value: Any) -> bool:
    return bool(leaves([value, [tensor.shape for tensor in tensors_in(value)]], Sym))


class _Ordered(AbstractEval):
    """Gives each new result the order that it has eagerly."""

    calls = 0

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        self.calls += 1
        if self.calls > _MAX_CALLS:
            raise TimeoutError
        result = super().process(op, info, values, device)
        if _is_open([values, result]):
            return result
        if op is CONTIGUOUS:
            return abstract_tensor(result.shape, result.dtype)
        if op._may_copy:
            try:
                strides_of(result)
            except ValueError:
                return abstract_tensor(result.shape, result.dtype)
        fresh = _fresh(info, info.unpack(result))
        if not any(tensor.ndim > 1 for tensor in fresh):
            return result
        if op._builtin:
            operands = map_tensors(lambda t: phantom(t.shape, t.dtype, strides_of(t)), values)
            orders = result_orders(op, operands, [t.shape for t in fresh]) or [None] * len(fresh)
        else:
            orders = _orders(op, values, "CPU", len(fresh))
        new = {
            id(t): laid_out(t.shape, t.dtype, o) for t, o in zip(fresh, orders, strict=True) if o
        }
        return map_tensors(lambda tensor: new.get(id(tensor), tensor), result)
