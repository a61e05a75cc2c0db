"""Writes on a device whose buffers have no views.

A write gives the root a new buffer, made by pure kernels. Only `Backend.write_slice` and a vendor's
kernel for an op that writes change a buffer in place, and then only a root's, which no other
Tensor shares: a view's buffer may be any alias of it, so such a kernel gets a copy of that.
"""

from __future__ import annotations

from typing import Any

from opreg._backends.backend import Backend
from opreg._backends.discovery import get_backend
from opreg._backends.fallback import refuse_overlap
from opreg._backends.kernels import as_root, check_storable, is_borrowed
from opreg._context import using
from opreg._core import Device, Op, Tensor, hooks, wrap
from opreg._core.buffers import buffer_ops
from opreg._core.eval import run_kernel
from opreg._core.memory.indices import expand_key
from opreg._core.memory.views import Path, Step, bump_version, follow_tensor, path_of, root_of
from opreg._core.schema_info import SchemaInfo, map_arguments, map_tensors, tensors_at
from opreg._core.stack import grad_enabled, setting
from opreg._ops.inverses import assigned
from opreg._ops.views import RESHAPE, SLICE
from opreg._ops.writes import assign


def run_assign(backend: Backend, op: Op, x: Tensor, value: Tensor, path: Path) -> None:
    root, path = root_of(x), path_of(x) + tuple(path)
    box, shape, rest = _leading_box(root.shape, path)
    sizes = [len(span) for span in box]
    starts, steps = [span.start if span else 0 for span in box], [span.step for span in box]
    if 0 in sizes:
        bump_version(root, "an assignment")
        return
    is_whole = sizes == list(root.shape) and all(step == 1 for step in steps)
    part = () if is_whole else (Step(SLICE, (starts, sizes, steps)),)
    shown = (Step(RESHAPE, (shape,)), *rest) if shape != sizes else rest
    if not part or not backend._overrides("write_slice"):
        store(root, assigned(root, value, (*part, *shown)), "an assignment")
        return
    update = assigned(follow_tensor(root, part), value, shown)._buffer
    bump_version(root, "an assignment")
    backend.write_slice(root._buffer, update, starts, steps)


def _leading_box(shape: tuple[int, ...], path: Path) -> tuple[list[range], list[int], Path]:
    """The indexing at the start of a path as one slice, with its result's shape, and the rest."""
    box = [range(size) for size in shape]
    axes: list[int | None] = list(range(len(shape)))  # Of the root. None is a new axis.
    for depth, (op, args) in enumerate(path):
        if not op._takes_key:
            return box, _shape(box, axes), path[depth:]
        narrowed, kept, given = list(box), [], iter(axes)
        for item in expand_key(args[0], len(axes)):
            axis = None if item is None else next(given)
            span = range(1) if axis is None else box[axis]
            if type(item) is slice:
                span = span[item]
            elif item is not None:
                span = range(span[item], span[item] + 1)
            if axis is not None:
                narrowed[axis] = span
            elif not span:
                return box, _shape(box, axes), path[depth:]
            if item is None or type(item) is slice:
                kept.append(axis)
        box, axes = narrowed, kept
    return box, _shape(box, axes), ()


def _shape(box: list[range], axes: list[int | None]) -> list[int]:
    return [1 if axis is None else len(box[axis]) for axis in axes]


def store(tensor: Tensor, new: Tensor, by: str) -> None:
    """Gives `tensor` the data of a root that nothing else holds."""
    backend = get_backend(tensor._device)
    check_storable(backend, [tensor])
    bump_version(tensor, by)
    if tensor._base is not None:
        with using(stack=None), setting(grad_enabled, None):
            assign(tensor, new)
    elif is_borrowed(tensor):
        backend.write_slice(tensor._buffer, new._buffer, [0] * new.ndim, [1] * new.ndim)
    else:
        tensor._buffer = new._buffer


def run_writing_kernel(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    """The vendor's kernel for an op that writes. NotImplemented if none takes the call."""
    if device._key not in op._impls:
        return NotImplemented
    if not op._builtin:
        refuse_overlap(op, info, values, device)
    written = tensors_at(values, info.written_at)
    check_storable(get_backend(device), [tensor for tensor in written if tensor._base is not None])
    roots = {id(root_of(tensor)) for tensor in written if tensor._base is None}
    originals: dict[int, Tensor] = {}

    def own(tensor: Tensor) -> Tensor:
        copy = wrap(buffer_ops(device._key).copy(hooks.driver.buffer_of(tensor)), device)
        originals[id(copy)] = tensor
        return copy

    staged = list(values)
    for i in info.tensor_at:
        if i in info.written_at:
            staged[i] = map_tensors(lambda t: t if t._base is None else own(t), values[i])
        else:  # A built-in write must act as if it had read these first.
            staged[i] = map_tensors(lambda t: own(t) if id(root_of(t)) in roots else t, values[i])
    result = run_kernel(op, info, map_arguments(as_root, info, staged), device)
    if result is NotImplemented:
        return result
    for copy in tensors_at(staged, info.written_at):
        if id(copy) in originals:
            store(originals[id(copy)], copy, op.name)
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
