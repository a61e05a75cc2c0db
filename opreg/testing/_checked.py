"""`checked`: a mode that holds each call of a real program against its schema and Abstract impl."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Final, Self

import numpy as np

from opreg._bits import arrays_overlap
from opreg._C import line_outside, take_alias
from opreg._context import context
from opreg._core import CPU, Array, Device, Op, Tensor, hooks
from opreg._core.dispatch import dispatch_to
from opreg._core.memory.overlap import tensors_overlap
from opreg._core.modes import Entry, Mode, open_entries
from opreg._core.results import wrap_bare
from opreg._core.schema_info import info_of, leaves
from opreg._core.stack import current_tracer
from opreg._errors import MissingExtraError
from opreg._symbolic import Sym
from opreg.testing._cases import Slot, argument_slots, is_torch_call, result_slots, show_arguments
from opreg.testing._contract import Call, infer_shapes, shapes_source
from opreg.testing._late_import import once_imported
from opreg.testing._memory import covered, same_elements, show_change
from opreg.testing._report import Findings

if TYPE_CHECKING:
    from opreg.testing._torch.watching import TorchCall

_LIBRARIES: Final = ("opreg", "numpy", "torch")  # The line of a call is in none of these.
_VERDICT: Final = "broke its word under opreg.checked()"


def checked() -> Mode:
    """A mode that raises `OpCheckError` at the first call that breaks its schema or Abstract impl.

    It finds an undeclared write or alias, a declared alias that is a copy, a reused result, and a
    wrong shape, dtype, count, bound or view. Each kernel runs once, on the program's own arrays.
    Once the program has imported PyTorch, the ops of `torch.library` are checked too.
    """
    return _CheckedWithTorch()


class _Checked(Mode):
    def __init__(self, earlier: dict[str, list[Callable[[], Array | None]]]) -> None:
        self._earlier = earlier  # By op, what gives each of its latest results while that lives.

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_tracer() is not None or _is_ours(op):
            return op(*args, **kwargs)
        info = info_of(op)
        values = info.join(args, kwargs)
        if is_torch_call(op, values):
            from opreg.testing._torch.watching import TorchCall

            given = TorchCall(op, values)
            return self._check_in_torch(op, given, given.run)
        tensors = [wrap_bare(slot.value) for slot in argument_slots(op, values)]
        if leaves(values, Sym) or any(t._buffer is None or t.dtype.hasobject for t in tensors):
            return op(*args, **kwargs)
        named = (values[i] for i in info.device_at if values[i] is not None)
        device = tensors[0].device if tensors else next(named, CPU)
        before = _snapshots(op, values)
        take_alias(op)
        result = self._run(op, device, args, kwargs)
        copied_from, results = take_alias(op), info.unpack(result)

        call = _call(op, values, _who(op.original, device))
        _check_writes(call, op, values, before)
        _check_results(call, op, values, results, device, copied_from)
        if op is call.op and device is CPU:
            fresh = _fresh(op, results)
            self._check_reuse(call, fresh, [weakref.ref(slot.value) for slot in fresh])
        call.found.raise_faults(_VERDICT)
        return result

    def _run(self, op: Op, device: Device, args: Any, kwargs: dict[str, Any]) -> Any:
        if context.get().stack is not None or op._impl(device._key) or not op._impl("Composite"):
            return op(*args, **kwargs)
        with _Checked(self._earlier):  # So that the calls which the Composite makes are too.
            return dispatch_to(hooks.tape, op, info_of(op), info_of(op).join(args, kwargs))

    def _check_in_torch(self, op: Op, given: TorchCall, run: Callable[[], Any]) -> Any:
        if (old := given.arrays(given.values)) is None:
            return run()
        before = _snapshots(op, old)
        take_alias(op)
        result = run()
        copied_from, tensors = take_alias(op), info_of(op).unpack(result)
        values, results = given.arrays(given.values), given.arrays(tensors)
        if values is None or results is None:
            return result

        call = _call(op, values, given.kernel())
        _check_writes(call, op, values, before)
        fits = _check_results(call, op, values, results, CPU, copied_from)
        _check_apart(call, argument_slots(op, values), _fresh(op, results))
        if fits and not call.found.truth.aliases:
            given.check_fake(call, values, result_slots(op, results), tensors)
        if not call.found.truth.aliases:
            self._check_reuse(call, _fresh(op, results), given.watch(tensors))
        call.found.raise_faults(_VERDICT)
        return result

    def _check_reuse(
        self, call: Call, fresh: list[Slot], watched: list[Callable[[], Array | None]]
    ) -> None:
        known = self._earlier.get(call.op.name, ())
        alive = [(give, array) for give in known if (array := give()) is not None]
        for slot in fresh:
            if any(arrays_overlap(slot.value, array) for _, array in alive):
                call.reused_buffer(slot.name)
        self._earlier[call.op.name] = [give for give, _ in alive[-8:]] + watched


class _CheckedWithTorch(_Checked):
    """Each `with` also watches PyTorch's dispatcher, from the time that the program loads it."""

    def __init__(self) -> None:
        super().__init__({})
        self._exits: dict[Entry, ExitStack] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        entry, thread, exits = next(open_entries()), threading.get_ident(), ExitStack()

        def watch_torch() -> None:
            with suppress(MissingExtraError):  # A release of PyTorch that opreg cannot work with.
                from opreg.testing._torch.watching import watching

                if threading.get_ident() == thread:
                    # A checker of its own, as an adopted op's call shows to both.
                    check = _Checked({})._check_in_torch
                    exits.enter_context(watching(check, lambda: entry.closed))

        self._exits[entry] = exits
        exits.enter_context(once_imported("torch", watch_torch))
        return self

    def __exit__(self, *exception: object) -> None:
        entry = next((each for each in open_entries() if each.mode is self), None)
        with self._exits.pop(entry) if entry else nullcontext():
            super().__exit__(*exception)


def _call(op: Op, values: list[Any], who: str) -> Call:
    loaded = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    where = line_outside(tuple(os.path.dirname(path) + os.sep for path in loaded if path))
    return Call(Findings(op.original), who, lambda: f"{where} ({show_arguments(op, values)})")


def _snapshots(op: Op, values: list[Any]) -> dict[int, Array]:
    """Of the tensors that are only read, by their positions among all."""
    slots, written_at = enumerate(argument_slots(op, values)), info_of(op).written_at
    return {k: _snapshot(_host(wrap_bare(s.value))) for k, s in slots if s.at not in written_at}


def _check_writes(call: Call, op: Op, values: list[Any], before: dict[int, Array]) -> None:
    slots = argument_slots(op, values)
    written = [wrap_bare(slot.value) for slot in slots if slot.at in info_of(op).written_at]
    for k, old in before.items():
        if change := _undeclared_change(old, wrap_bare(slots[k].value), written):
            call.undeclared_write(slots[k], change)


def _check_results(
    call: Call, op: Op, values: list[Any], results: list[Any], device: Device, alias: int
) -> bool:
    """Whether they are as an Abstract impl has them."""
    info = info_of(op)
    shapes = None
    if shapes_source(op) is not None:
        # An impl that refuses makes a capture fail, and never makes one wrong.
        with suppress(Exception):
            shapes = infer_shapes(op, values, device)
    if op is not call.op:  # A functional form has other returns than those the user wrote.
        count = len(results) - len(info_of(call.op).written_at)
        if shapes is None or count != len(call.op.schema.returns):
            return False
        return call.check_shapes(shapes._replace(results=shapes.results[:count]), results[:count])
    fits = shapes is not None and call.check_shapes(shapes, results)
    if device is not CPU:
        return fits
    arguments = _on_host(argument_slots(op, values))
    if alias >= 0 and not op._builtin:
        source = [slot for slot in arguments if slot.at == alias]
        call.undeclared_alias(_likeliest_copy(_fresh(op, results), source), source[0], False)
    views = shapes.views if shapes and fits else None
    for j, slot in enumerate(_on_host(result_slots(op, results))):
        if info.returns[slot.at].kind == "view" and slot.value.size:
            _check_view(call, slot, arguments, ... if views is None else views[j])
    return fits


def _fresh(op: Op, results: list[Any]) -> list[Slot]:
    returns = info_of(op).returns
    return _on_host([s for s in result_slots(op, results) if returns[s.at].kind == "fresh"])


def _check_apart(call: Call, arguments: list[Slot], fresh: list[Slot]) -> None:
    """opreg's own call would have copied such a result. PyTorch's does not."""
    for j, slot in enumerate(fresh):
        if shared := [each for each in arguments if arrays_overlap(slot.value, each.value)]:
            call.undeclared_alias(slot, shared[0], same_elements(slot.value, shared[0].value))
        elif shared := [each for each in fresh[:j] if arrays_overlap(slot.value, each.value)]:
            call.shared_results(slot, shared[0])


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
