"""Lets a kernel whose result is only assigned write straight into the target, as `out=` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg._core import Array, Op, abstract_tensor
from opreg._core.memory.overlap import same_memory
from opreg._core.memory.views import follow_array, shape_at
from opreg._core.schema_info import leaves
from opreg._ir.nodes import Node, Value, operands
from opreg._ops.writes import ASSIGN, assign_arrays
from opreg._symbolic import same_shape

Kernel = Callable[..., Any]


def own_kernel(op: Op) -> Kernel | None:
    """A built-in op's CPU kernel, unless a user has put another above it."""
    row = op._impls.get("CPU", ())
    return row[0].fn if op._builtin and len(row) == 1 and not row[0].site.location else None


def _sort(x: Array, axis: int, kind: Any, out: Array) -> None:
    if not same_memory(x, out):
        out[...] = x.copy() if np.may_share_memory(x, out) else x
    out.sort(axis, kind)


def _concatenate(arrays: list[Array], axis: int, out: Array) -> None:
    if any(np.may_share_memory(array, out) for array in arrays):
        out[...] = np.concatenate(arrays, axis)
    else:
        np.concatenate(arrays, axis, out)


def _dot(x: Array, y: Array, out: Array) -> None:
    if out.flags.carray and x.ndim and y.ndim:
        np.dot(x, y, out)
    else:
        out[...] = np.dot(x, y)


def _reduction(name: str) -> Kernel:
    return lambda x, axes, keep, dtype, out: getattr(x, name)(tuple(axes), dtype, out, keep)


# Each takes the op's arguments and then `out`, which has the result's dtype and may overlap them.
_WITH_OUT: dict[str, Kernel] = {
    "opreg::clip": np.clip,
    "opreg::cumprod": np.ndarray.cumprod,
    "opreg::cumsum": np.ndarray.cumsum,
    "opreg::dot": _dot,
    "opreg::max": lambda x, axes, keep, out: x.max(tuple(axes), out, keep),
    "opreg::mean": _reduction("mean"),
    "opreg::min": lambda x, axes, keep, out: x.min(tuple(axes), out, keep),
    "opreg::prod": _reduction("prod"),
    "opreg::sort": _sort,
    "opreg::sum": _reduction("sum"),
    "prim::concatenate": _concatenate,
}


def fused_pairs(nodes: Sequence[Node], wanted: Any) -> dict[int, Kernel]:
    """For each node whose one use is the assignment after it, by index, a kernel for the two.

    It takes the assignment's target and path, and then the node's arguments.
    """
    found = {}
    for at, store in enumerate(nodes):
        if store.op is ASSIGN and at and (kernel := _kernel_with_out(nodes[at - 1], store)):
            found[store._values[1]] = (at - 1, partial(_write_into, kernel))
    if found:
        for at, node in enumerate(nodes):
            for value in operands(node):
                is_target = node.op is ASSIGN and value is node._values[0]
                if value in found and (found[value][0] != at - 1 or is_target):
                    del found[value]
        for value in leaves(wanted, Value):
            found.pop(value, None)
    return dict(found.values())


def _kernel_with_out(compute: Node, store: Node) -> Kernel | None:
    target, value, path = store._values
    kernel = own_kernel(compute.op)
    if kernel is None or compute.outputs != (value,) or own_kernel(ASSIGN) is None:
        return None
    if compute.errstate != store.errstate:
        return None
    if type(kernel) is not np.ufunc and compute.op.name not in _WITH_OUT:
        return None
    view = shape_at(abstract_tensor(target.shape, target.dtype), path)
    if not same_shape(view.shape, value.shape):
        return None
    if type(kernel) is np.ufunc:
        return kernel if np.can_cast(value.dtype, view.dtype, "same_kind") else None
    # Sums of narrower floats would be rounded on the way, and a scalar saves nothing.
    is_wide = view.dtype.kind in "biu" or (view.dtype.kind in "fc" and view.dtype.itemsize > 2)
    fits = is_wide and view.shape and view.dtype == value.dtype
    return _WITH_OUT[compute.op.name] if fits else None


def _write_into(kernel: Kernel, target: Array, path: Any, *inputs: Any) -> None:
    view = follow_array(target, path) if path else target
    kernel(*inputs, out=view)
    if path and any(step.op._may_copy for step in path):
        assign_arrays(target, view, path)
