"""`Eval`, which runs a call on real Tensors: by its device's kernel, or else by its Composite."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._context import context, using
from opreg._core import hooks
from opreg._core.abstract_eval import call_abstract, run_impl, steps_of_view
from opreg._core.call_errors import as_opreg_error
from opreg._core.device import CPU, Device, device_of_buffer
from opreg._core.interpreter import Hint, Interpreter
from opreg._core.memory.views import Step, bump_version, is_writeable, link, link_step, root_of
from opreg._core.results import conform, wrap_typed
from opreg._core.schema_info import (
    SchemaInfo,
    leaves,
    map_arguments,
    map_leaves,
    map_tensors,
    tensors_at,
    tensors_in,
)
from opreg._core.stack import depend_on_impl, grad_enabled
from opreg._core.tensor import Tensor, abstract_like, borrow, wrap
from opreg._errors import (
    ResultError,
)
from opreg._symbolic import Sym

if TYPE_CHECKING:
    from opreg._core.op import Op


_buffer_of = attrgetter("_buffer")


class Eval(Interpreter):
    """The bottom of the eager stack. A call with any abstract argument gives shapes alone."""

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        for tensor in leaves(values, Tensor):
            if tensor._buffer is None:
                return call_abstract(op, info, values, device)
        if info.has_others and leaves(values, Sym):
            return call_abstract(op, info, values, device)
        if device is CPU:
            result = run_kernel(op, info, values, device)
        else:
            result = hooks.driver.run(op, info, values, device)
        return _without_kernel(op, info, values, device) if result is NotImplemented else result


def _without_kernel(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    if op._tensor_rule is not None:
        return op._tensor_rule(*values)
    result = run_composite(op, info, values, device)
    if result is NotImplemented:
        result = hooks.driver.run_without_kernel(op, info, values, device)
    return result


def run_kernel(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    """Calls the kernel on the Tensors' own buffers. NotImplemented if none takes the call."""
    buffers = map_leaves(_buffer_of, values, Tensor)
    if info.written_at:
        # Before the call, as a kernel that fails may have written.
        for tensor in tensors_at(values, info.written_at):
            bump_version(tensor, op.name)
    result = run_on_buffers(op, info, buffers, device._key)
    if result is NotImplemented:
        return result
    if info.returns_one_fresh:
        return wrap(result, device)
    if info.is_view_step:
        child, parent = wrap(result, device), values[0]
        if op._may_copy and not _shares(child, parent):
            return child
        return link_step(child, parent, Step(op, tuple(values[1:])))
    return _wrap_all(op, info, values, result, device) if info.returns else None


def run_on_buffers(op: Op, info: SchemaInfo, buffers: list[Any], key: str) -> Any:
    """Device kernels run with no interpreter current."""
    if context.get().stack is not None:
        with using(stack=None):
            return run_on_buffers(op, info, buffers, key)
    try:
        return op._run(key, *info.split(buffers))
    except (ValueError, IndexError, TypeError) as error:
        raise as_opreg_error(op, error) from error.__cause__


def _wrap_all(op: Op, info: SchemaInfo, values: list[Any], result: Any, device: Device) -> Any:
    if op.schema.is_varret:
        return _wrap_untyped(result)
    results = info.unpack(result)
    for i, (kind, sources) in enumerate(info.returns):
        type = op.schema.returns[i].type
        if kind == "written":
            written = {id(t._buffer): t for t in tensors_at(values, sources)}
            results[i] = wrap_typed(results[i], type, lambda b, known=written: known[id(b)])  # type: ignore[misc]
        elif kind != "value":
            results[i] = wrap_typed(results[i], type, lambda buffer: wrap(buffer, device))
    if info.has_views:
        _link_custom_views(op, info, values, results, device)
    return info.pack(results)


def _wrap_untyped(result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(map(_wrap_untyped, result))
    device = device_of_buffer(result)
    return result if device is None else wrap(result, device)


def _link_custom_views(
    op: Op, info: SchemaInfo, values: list[Any], results: list[Any], device: Device
) -> None:
    shapes = map_arguments(abstract_like, info, values)
    for i, (kind, sources) in enumerate(info.returns):
        if kind != "view":
            continue
        candidates = tensors_at(values, sources)
        for k, child in enumerate(tensors_in(results[i])):
            for j, parent in enumerate(candidates):
                if _shares(child, parent):
                    steps = partial(steps_of_view, op, shapes, device, i, k, j)
                    link(child, parent, steps, grad_enabled.get() is False)
                    break


def _shares(child: Tensor, parent: Tensor) -> bool:
    if getattr(child._buffer, "base", None) is parent._buffer:
        return True
    if not hasattr(child._buffer, "__array_function__"):
        return True
    if child._buffer.size == 0:
        return not parent._buffer.size
    return bool(np.may_share_memory(child._buffer, parent._buffer))


def run_composite(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
    """Expands a call into its Composite, under whatever is current. NotImplemented if it can't."""
    impl = depend_on_impl(op, "Composite")
    if impl is None:
        return NotImplemented
    args, kwargs = info.split(map_arguments(_non_bare, info, values))
    with using(device=device):
        result = run_impl(op, impl.fn, args, kwargs)
        if result is NotImplemented:
            return result
        results = conform(op, info, "Composite", result)
        given = info.join(args, kwargs)
        taken = {id(root_of(t)) for t in tensors_at(given, info.tensor_at)}
        for i, (kind, sources) in enumerate(info.returns):
            if kind == "fresh":
                results[i] = map_tensors(partial(fresh_result, taken=taken), results[i])
            elif kind == "written":
                _check_written(op, results[i], tensors_at(given, sources))
    return info.pack(results)


def _non_bare(tensor: Tensor) -> Tensor:
    """A Composite always gets Tensors proper, whatever the caller passed."""
    if tensor._bare and tensor._buffer is not None:
        return borrow(tensor._buffer, tensor._device)
    return tensor


def fresh_result(tensor: Tensor, taken: set[int]) -> Tensor:
    """A result that shares no memory with an argument or an earlier result, and can be written."""
    root = root_of(tensor)
    if id(root) in taken or root._bare or not is_writeable(tensor):
        return hooks.copy(tensor)
    taken.add(id(root))
    return tensor


def _check_written(op: Op, result: Any, arguments: list[Tensor]) -> None:
    if not all(any(t is a for a in arguments) for t in tensors_in(result)):
        raise ResultError(
            f"{op.name}: the schema returns a written argument, but the Composite impl at "
            f"{op._impl('Composite').location} returned another Tensor"  # type: ignore[union-attr]
        )
