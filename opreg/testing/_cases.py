"""One input of an op, held as NumPy arrays that no kernel ever gets: each run has copies."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np

from opreg._context import context
from opreg._core import CPU, Array, Device, Op, Tensor, hooks, is_floating, needs_grad
from opreg._core.describe import describe
from opreg._core.results import wrap_bare, wrap_typed
from opreg._core.schema_info import info_of, leaves
from opreg._errors import CallError
from opreg._schema import Type
from opreg._symbolic import Sym
from opreg.testing._report import CHECKS

EVERYTHING: Final = frozenset(CHECKS)
# An input that may break a precondition which the kernel does not test can give any values. It
# still must not make the op break its schema.
CONTRACT: Final = frozenset({"results", "writes", "aliases", "abstract", "overrun"})


class Slot(NamedTuple):
    """One tensor of a call."""

    name: str  # Such as "xs[1]".
    at: int  # The position of its argument, or of its return.
    value: Any


def slots_in(name: str, at: int, type: Type, value: Any) -> Iterator[Slot]:
    """The tensors of a checked value, in the order of `wrap_typed`."""
    if value is None or not type.holds_tensor:
        return
    if type.kind == "Tensor":
        yield Slot(name, at, value)
    elif type.kind == "Optional":
        yield from slots_in(name, at, type.elements[0], value)
    else:
        for key, item in value.items() if type.kind == "Dict" else enumerate(value):
            inner = type.elements[key if type.kind == "Tuple" else -1]
            yield from slots_in(f"{name}[{key!r}]", at, inner, item)


def argument_slots(op: Op, values: Sequence[Any]) -> list[Slot]:
    info = info_of(op)
    return [s for i in info.tensor_at for s in slots_in(info.names[i], i, info.types[i], values[i])]


def result_name(op: Op, at: int) -> str:
    returns = op.schema.returns
    if len(returns) <= 1:
        return "the result"
    return f"result {returns[at].name!r}" if returns[at].name else f"result {at}"


def result_slots(op: Op, results: Sequence[Any]) -> list[Slot]:
    """The tensors among a call's results, given one entry for each return."""
    if op.schema.is_varret:
        found = leaves(list(results), (np.ndarray, np.generic, Tensor))
        return [Slot(f"result {i}", 0, value) for i, value in enumerate(found)]
    pairs = enumerate(zip(op.schema.returns, results, strict=True))
    return [s for i, (r, value) in pairs for s in slots_in(result_name(op, i), i, r.type, value)]


def map_slots(op: Op, values: Sequence[Any], fn: Callable[[Any], Any]) -> list[Any]:
    info, mapped = info_of(op), list(values)
    for i in info.tensor_at:
        mapped[i] = wrap_typed(values[i], info.types[i], fn)
    return mapped


@dataclass(frozen=True, eq=False)
class Case:
    op: Op
    label: str
    values: Sequence[Any]
    judged: frozenset[str] = EVERYTHING
    # For each tensor, a name from `LAYOUTS`. With none, the arrays' own strides and overlap.
    layouts: tuple[str, ...] = ()
    # Whether its values are so unlike the example's that a kernel may never return.
    wild: bool = False

    @cached_property
    def slots(self) -> list[Slot]:
        return argument_slots(self.op, self.values)

    @cached_property
    def arrays(self) -> list[Array]:
        return [slot.value for slot in self.slots]

    @property
    def is_derived(self) -> bool:
        return self.label != "the example"

    def holding(self, tensors: Sequence[Any]) -> list[Any]:
        """The values with these in place of the arrays."""
        feed = iter(tensors)
        return map_slots(self.op, self.values, lambda _: next(feed))

    def values_on(self, device: Device, tensors: Sequence[Any]) -> list[Any]:
        """The values for a call on a device's tensors, with private copies of all others."""
        info, values = info_of(self.op), self.holding(tensors)
        for i, value in enumerate(values):
            if i not in info.tensor_at:
                values[i] = device if i in info.device_at and value is not None else private(value)
        return values

    def derive(self, label: str, arrays: Sequence[Array] | None = None, **changes: Any) -> Case:
        if arrays is not None:
            changes["values"] = self.holding(arrays)
        changes["judged"] = self.judged & changes.get("judged", EVERYTHING)
        start = f"{self.label}, " if self.is_derived else ""
        return replace(self, label=start + label if label else self.label, **changes)

    def assign(self, at: int, value: Any, **changes: Any) -> Case:
        values = [*self.values[:at], value, *self.values[at + 1 :]]
        return self.derive(f"{info_of(self.op).names[at]}={show(value)}", values=values, **changes)

    def __str__(self) -> str:
        return f"{self.label} ({show_arguments(self.op, self.values)})"


def show_arguments(op: Op, values: Sequence[Any]) -> str:
    pairs = zip(info_of(op).names, values, strict=False)
    return ", ".join(f"{name}={show(value)}" for name, value in pairs) or "no arguments"


def show(value: Any) -> str:
    """A short text for a value. It never holds an array's data."""
    if isinstance(value, (list, tuple)):
        return f"[{', '.join([*map(show, value[:6]), *['...'] * (len(value) > 6)])}]"
    if isinstance(value, (np.dtype, Sym)):
        return str(value)
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return describe(value)
    if value is None or isinstance(value, (int, float, complex, str)):
        return repr(value)[:40]
    return str(value) if type(value) is type(CPU) else f"a {type(value).__name__}"


def example_of(op: Op, args: Any, kwargs: Any) -> tuple[Case, list[bool]]:
    """The user's call, and for each of its tensors whether to check that gradient."""
    values = info_of(op).join(*op._bind(*args, **(kwargs or {})))
    tensors = [wrap_bare(slot.value) for slot in argument_slots(op, values)]
    if leaves(values, Sym) or any(tensor._buffer is None for tensor in tensors):
        raise CallError(f"opcheck runs the kernels of {op.name}, so its example needs real data")
    if any(tensor.dtype.hasobject for tensor in tensors):
        raise CallError("opcheck compares bits, so its example cannot hold arrays of objects")
    asked = [needs_grad(tensor) for tensor in tensors]
    wanted = asked if any(asked) else [is_floating(tensor.dtype) for tensor in tensors]
    feed = (
        t._buffer if t._device is CPU else hooks.driver.transfer(t, CPU)._buffer for t in tensors
    )
    return Case(op, "the example", map_slots(op, values, lambda _: next(feed))), wanted


def has_torch_values(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(leaves(values, (torch.Tensor, torch.dtype, torch.device)))


def is_torch_call(op: Op, values: list[Any]) -> bool:
    """Whether a mode is seeing a call that gives torch tensors."""
    is_bare = op._arrays == "torch" and not argument_slots(op, values)
    return has_torch_values(values) or (is_bare and context.get().device is None)


def _is_torch_generator(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Generator", ()))


def private(value: Any) -> Any:
    """A copy of an argument that is no tensor, as far as it is plain data or a generator."""
    if type(value) in (list, tuple):
        return type(value)(map(private, value))
    if type(value) is dict:
        return {key: private(item) for key, item in value.items()}
    if _is_torch_generator(value):
        return value.clone_state()
    plain = (np.ndarray, set, bytearray, np.random.Generator, np.random.RandomState)
    return copy.deepcopy(value) if isinstance(value, plain) else value


def fingerprint(value: Any) -> Any:
    """A value that changes whenever a `private` one does."""
    if type(value) in (list, tuple):
        return list(map(fingerprint, value))
    if type(value) is dict:
        return {key: fingerprint(item) for key, item in value.items()}
    if isinstance(value, np.random.Generator):
        return fingerprint(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return fingerprint(value.get_state(legacy=False))
    if _is_torch_generator(value):
        return value.get_state().numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, (set, bytes, bytearray)):
        return copy.copy(value)
    return repr(value) if isinstance(value, (int, float, complex, str)) else id(value)
