"""`checked`: a mode that holds each call of a real program against its schema and Abstract impl."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._C import take_alias
from opreg._context import context
from opreg._core import CPU, Array, Device, Op, Tensor, hooks
from opreg._core.describe import user_line
from opreg._core.dispatch import dispatch_to
from opreg._core.memory.overlap import tensors_overlap
from opreg._core.modes import Mode
from opreg._core.results import wrap_bare
from opreg._core.schema_info import info_of, leaves
from opreg._core.stack import current_tracer
from opreg._symbolic import Sym
from opreg.testing._cases import Slot, argument_slots, result_slots, show_arguments
from opreg.testing._contract import Call, infer_shapes, shapes_source
from opreg.testing._memory import covered, show_change
from opreg.testing._report import Findings


def checked() -> Mode:
    """A mode that raises `OpCheckError` at the first call that breaks its schema or Abstract impl.

    It finds an undeclared write or alias, a declared alias that is a copy, a reused result, and a
    wrong shape, dtype, count, bound or view. Each kernel runs once, on the program's own arrays.
    """
    return _Checked()


class _Checked(Mode):
    def __init__(self) -> None:
        self._earlier: dict[str, list[weakref.ref[Array]]] = {}

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_tracer() is not None or _is_ours(op):
            return op(*args, **kwargs)
        info = info_of(op)
        values = info.join(args, kwargs)
        slots = argument_slots(op, values)
        tensors = [wrap_bare(slot.value) for slot in slots]
        if leaves(values, Sym) or any(t._buffer is None or t.dtype.hasobject for t in tensors):
            return op(*args, **kwargs)
        named = (values[i] for i in info.device_at if values[i] is not None)
        device = tensors[0].device if tensors else next(named, CPU)
        written = [t for s, t in zip(slots, tensors, strict=True) if s.at in info.written_at]
        read = (k for k, slot in enumerate(slots) if slot.at not in info.written_at)
        before = {k: _snapshot(_host(tensors[k])) for k in read}
        take_alias(op)
        result = self._run(op, device, args, kwargs)
        copied_from = take_alias(op)

        found = Findings(op.original)
        where = user_line()
        call = Call(
            found, _who(op.original, device), lambda: f"{where} ({show_arguments(op, values)})"
        )
        for k, old in before.items():
            if change := _undeclared_change(old, tensors[k], written):
                call.undeclared_write(slots[k], change)
        self._check_results(call, op, values, info.unpack(result), device, copied_from)
        found.raise_faults("broke its word under opreg.checked()")
        return result

    def _run(self, op: Op, device: Device, args: Any, kwargs: dict[str, Any]) -> Any:
        if context.get().stack is not None or op._impl(device._key) or not op._impl("Composite"):
            return op(*args, **kwargs)
        with self:  # So that the calls which the Composite makes are checked too.
            return dispatch_to(hooks.tape, op, info_of(op), info_of(op).join(args, kwargs))

    def _check_results(
        self, call: Call, op: Op, values: list[Any], results: list[Any], device: Device, alias: int
    ) -> None:
        info = info_of(op)
        shapes = None
        if shapes_source(op) is not None:
            # An impl that refuses makes a capture fail, and never makes one wrong.
            with suppress(Exception):
                shapes = infer_shapes(op, values, device)
        if op is not call.op:  # A functional form has other returns than those the user wrote.
            count = len(results) - len(info_of(call.op).written_at)
            if shapes is not None and count == len(call.op.schema.returns):
                call.check_shapes(shapes._replace(results=shapes.results[:count]), results[:count])
            return
        fits = shapes is not None and call.check_shapes(shapes, results)
        if device is not CPU:
            return
        arguments, returned = (
            _on_host(argument_slots(op, values)),
            _on_host(result_slots(op, results)),
        )
        fresh = [slot for slot in returned if info.returns[slot.at].kind == "fresh"]
        if alias >= 0 and not op._builtin:
            source = [slot for slot in arguments if slot.at == alias]
            call.undeclared_alias(_likeliest_copy(fresh, source), source[0], False)
        for j, slot in enumerate(returned):
            if info.returns[slot.at].kind == "view" and slot.value.size:
                _check_view(call, slot, arguments, shapes.views[j] if shapes and fits else ...)
        earlier = [array for ref in self._earlier.get(op.name, ()) if (array := ref()) is not None]
        for slot in fresh:
            if any(arrays_overlap(slot.value, array) for array in earlier):
                call.reused_buffer(slot.name)
        self._earlier[op.name] = [weakref.ref(a) for a in earlier[-8:] + [s.value for s in fresh]]


def _check_view(call: Call, result: Slot, arguments: list[Slot], view: Any) -> None:
    sources = info_of(call.op).returns[result.at].sources
    shared = [slot for slot in arguments if arrays_overlap(slot.value, result.value)]
    if shared and not any(slot.at in sources for slot in shared):
        call.undeclared_alias(result, shared[0], False)
    elif view is not ... and (shared or view is not None):
        call.check_view(result, arguments, view)
    elif not shared and all(slot.value.flags.c_contiguous for slot in arguments):
        call.copied_alias(result, always=False)  # In any other layout, a reshape may have to copy.


def _is_ours(op: Op) -> bool:
    """Whether it is a built-in op for which nobody has registered a kernel."""
    impls = (impl for row in op.original._impls.values() for impl in row)
    return op.original._builtin and not any(impl.site.location for impl in impls)


def _who(op: Op, device: Device) -> str:
    if kernels := op._impls.get(device._key):
        return f"the {device._key} kernel at {' or '.join(impl.location for impl in kernels)}"
    impl = op._impl("Composite") or op._impl("CPU")
    return "the op" if impl is None else f"the {impl.key} impl at {impl.location}"


def _host(tensor: Tensor) -> Array:
    return (tensor if tensor._device is CPU else hooks.driver.transfer(tensor, CPU))._buffer  # type: ignore[no-any-return]


def _unrepeated(array: Array) -> Array:
    """One element along each axis that is broadcast."""
    return array[(*[slice(None if stride else 1) for stride in array.strides], ...)]


def _snapshot(array: Array) -> Array:
    return np.broadcast_to(_unrepeated(array).copy(), array.shape)


def _on_host(slots: list[Slot]) -> list[Slot]:
    return [slot._replace(value=_host(wrap_bare(slot.value))) for slot in slots]


def _undeclared_change(old: Array, tensor: Tensor, written: list[Tensor]) -> str | None:
    """How a tensor has changed, outside the memory that it shares with written ones."""
    new = _host(tensor)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return "its shape or dtype"
    if show_change(_unrepeated(old), _unrepeated(new)) is None:
        return None
    overlapping = [_host(t) for t in written if t is tensor or tensors_overlap(tensor, t)]
    if overlapping and tensor._device is not CPU:
        return None
    return show_change(np.where(covered(new, overlapping), new, old), new)


def _likeliest_copy(fresh: list[Slot], source: list[Slot]) -> Slot:
    """The call path has copied one of these results out of `source`, and does not say which."""
    for slot in fresh if len(fresh) > 1 else ():
        if any(slot.value.size and np.isin(slot.value, s.value).all() for s in source):
            return slot
    return fresh[0]
