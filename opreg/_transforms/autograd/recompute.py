"""Recomputes a Composite in backward, and checks that its closure is as the forward saw it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._bits import VALUES, same_bits, same_elements
from opreg._core import CPU, Device, Op, Tensor, hooks, needs_grad
from opreg._core.closures import Closure
from opreg._core.describe import describe
from opreg._core.eval import run_composite
from opreg._core.memory.overlap import share_memory
from opreg._core.memory.views import root_of
from opreg._core.reachable import reachable_from, survey
from opreg._core.schema_info import SchemaInfo, info_of
from opreg._core.stack import current_tracer
from opreg._errors import GradientError
from opreg._transforms.autograd.saved import frozen_copy, keep_input, recall

if TYPE_CHECKING:
    from opreg._pystate.survey import Survey

_CURE = "Make that an argument of the op, or give the op an Autograd impl."
_serials = itertools.count(1)


class Seen:
    """What the Composite of an op could read at one time. Equal serials mean equal states."""

    def __init__(self, op: Op, reachable: Survey) -> None:
        self.reachable, self.serial = reachable, next(_serials)
        ops = [op, *(each for each in reachable.objects if isinstance(each, Op))]
        self._composites = [(each, each.original._python_of("Composite")) for each in ops]
        self._arrays = [(place, frozen_copy(place.holder)) for place in reachable.arrays]
        real = [tensor for tensor in reachable.tensors if tensor._buffer is not None]
        self._tensors = [_SeenTensor(tensor) for tensor in real]
        self._versions = [] if hooks.torch is None else hooks.torch.versions(reachable.objects)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        if (guard := self.reachable.guards.failure()) is not None:
            return guard.name
        for op, composite in self._composites:
            if op.original._python_of("Composite") is not composite:
                return f"the registration of {op.name}"
        for place, copy in self._arrays:
            if not same_elements(place.holder, copy):
                return place.name
        if self._versions and self._versions != hooks.torch.versions(self.reachable.objects):  # type: ignore[union-attr]
            return "a torch tensor"
        return next((f"a {describe(t.tensor)}" for t in self._tensors if t.has_changed()), None)


class _SeenTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, root_of(tensor)._version
        self._saved = keep_input(tensor) if tensor._device is CPU else None

    def has_changed(self) -> bool:
        if root_of(self.tensor)._version != self._version:
            return True
        old = self.tensor if self._saved is None else recall(self._saved)
        return old is None or not (
            old is self.tensor or same_bits(self.tensor._buffer, old._buffer)
        )


def recomputes(op: Op) -> bool:
    """Whether a backward may run a user's Composite again."""
    impl = op._impl("Autograd")
    return (op._has_closure or op._leaf) if impl is None else impl.key == "Composite"


def seen_now(op: Op, values: Any = ()) -> Seen | None:
    """For a call that has just run. `values` are its arguments, of which opaque ones count too."""
    if not recomputes(op):
        return None
    if opaque := opaque_arguments(op, values):
        return Seen(op, survey(op, given=opaque))
    reachable = reachable_from(op)
    last: Seen | None = op._derived.get("seen")
    if last is not None and last.change() is not None:
        last = None
    if last is not None and last.reachable is reachable:
        return last
    seen = op._derived["seen"] = Seen(op, reachable)
    if last is not None:
        seen.serial = last.serial  # Only the registry has changed.
    return seen


def opaque_arguments(op: Op, values: Any) -> list[Any]:
    tensor_at = info_of(op).tensor_at
    return list(_opaque([value for i, value in enumerate(values) if i not in tensor_at]))


def _opaque(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _opaque(item)
    elif not isinstance(value, (*VALUES, np.ndarray)) and not _is_ours(value):
        yield value


def _is_ours(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("opreg", "torch", "jax", "jaxlib")


def changed_since_forward(op: Op, what: str) -> GradientError:
    return GradientError(
        f"the backward of {op.name} runs its Composite again, which reads {what}, and that has "
        f"changed since the forward. {_CURE}"
    )


def closed_over(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> list[Tensor]:
    """The Tensors that need a gradient, and reach the results of this call through the closure."""
    # A Generator holds no Tensor, and a survey on each call is slow.
    opaque = [v for v in opaque_arguments(op, values) if type(v) is not np.random.Generator]
    reachable = survey(op, given=opaque) if opaque else reachable_from(op)
    candidates = [t for t in reachable.tensors if t._owner is None and needs_grad(t)]
    if not candidates:
        return []
    closure = Closure(op, info, values, device)
    found = [tensor for tensor, passes in closure.tensors() if passes and needs_grad(tensor)]
    return found if closure.is_complete else candidates


def refuse_closed_over(op: Op, values: list[Any], device: Device, host: str) -> None:
    """For a backward of another framework, whose tape cannot hold opreg's Tensors."""
    for tensor in closed_over(op, info_of(op), values, device) if op._has_closure else ():
        raise GradientError(
            f"the Composite of {op.name} closes over a {describe(tensor)} that needs a gradient, "
            f"which {host} cannot give it. Make it an argument of the op, or detach() it."
        )


def run_again(
    op: Op, info: SchemaInfo, values: list[Any], device: Device, seen: Seen | None
) -> Any:
    """`run_composite`, if that does what it did in the forward. It leaves no trace but in a log."""
    if not (op._has_closure or op._leaf):
        return run_composite(op, info, values, device)
    if seen is not None and (what := seen.change()) is not None:
        raise changed_since_forward(op, what)
    reachable = reachable_from(op) if seen is None else seen.reachable
    if reachable.tensors:
        _refuse_writes(op, Closure(op, info, values, device))
    if reachable.is_pure:
        return run_composite(op, info, values, device)
    from opreg._pystate.watch import Watch

    watch = Watch()
    for value in reachable.roots:
        watch.add(value, "self")
    try:
        result = watch.run(run_composite, op, info, values, device)
    finally:
        changes = [c for c in watch.changes if c.kind != "append" or c.is_read]
        for change in reversed(changes):
            change.put(change.before)
    moved = [c for c in changes if c.kind == "draw" or (c.is_read and c.kind != "fill")]
    for action in (*moved, *[effect for effect in watch.effects if effect.varies]):
        raise GradientError(
            f"the backward of {op.name} runs its Composite again, which {action}, and so would "
            "not do what the forward did. Pass the op what it draws or counts, such as the mask, "
            "or give it an Autograd impl."
        )
    return result


def _refuse_writes(op: Op, closure: Closure) -> None:
    sources = getattr(current_tracer(), "sources", ())
    written = [source.outer for source in sources if source.written]
    for tensor, _ in closure.tensors():
        if any(other._buffer is not None and share_memory(tensor, other) for other in written):
            raise changed_since_forward(op, f"a {describe(tensor)}")
    for tensor in closure.written:
        raise GradientError(
            f"the backward of {op.name} runs its Composite again, which would write a "
            f"{describe(tensor)} that it closes over once more. {_CURE}"
        )
