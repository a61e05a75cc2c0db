"""An op's backward, and the VJP of any of its rules, as functions of flat lists of tensors.

Each runs on opreg's Tensors, or if its impl is written in torch, on torch tensors.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from opreg._context import using
from opreg._core import Device, Op, Tensor, abstract_tensor, hooks, root_of, wrap
from opreg._core.eval import fresh_result
from opreg._core.impls import Impl
from opreg._core.memory.views import Watch, watch
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._lowering.tracing import Trace, trace_vjp
from opreg._transforms.autograd.engine import grad, op_vjp
from opreg._transforms.autograd.nodes import SavedTensor
from opreg._transforms.autograd.recompute import Seen, changed_since_forward, refuse_closed_over
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch._arrays import numpy_dtype
from opreg.torch._backwards import Context, backward_in_torch, by_tape, gradients, pull_back
from opreg.torch._devices import host_of
from opreg.torch._saved import Slot, outline
from opreg.torch._unsaved import Unsaved
from opreg.torch._values import checked, in_numpy, in_torch

Tensors = Sequence[Tensor | None]
TorchTensors = Sequence[torch.Tensor | None]


class Function(Protocol):
    @property
    def op(self) -> Op: ...

    def results(self, tensors: Any) -> list[Slot | None]:
        """The type of each result, or None for one that it never gives."""

    def run(self, tensors: Tensors, device: Device) -> Tensors: ...

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors: ...


@dataclass(slots=True)
class Rule(ABC):
    """An op's rule for one call. It takes the call's saved tensors, and then some vectors.

    None stands for a saved tensor that has been overwritten, or a vector that is zero.
    """

    key: ClassVar[str]
    op: Op
    values: list[Any]  # These two have a Slot for each tensor.
    outputs: list[Any]
    flags: Sequence[bool]  # For each tensor argument, whether the transform follows it.
    seen: Seen | None = None  # What the forward saw, if the backward runs the Composite again.

    @property
    @abstractmethod
    def impl_in_torch(self) -> Impl | None: ...

    @property
    @abstractmethod
    def vector_count(self) -> int: ...

    @abstractmethod
    def trace(self, values: Any, outputs: Any, vectors: Any, device: Device) -> Trace:
        """Given what `filled` does, with a `Like` for each tensor or Slot."""

    @abstractmethod
    def results(self, tensors: Any) -> list[Slot | None]: ...

    @abstractmethod
    def run(self, tensors: Tensors, device: Device) -> Tensors: ...

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors:
        raise NotImplementedError

    def saved_among(self, tensors: Sequence[Any]) -> Sequence[Any]:
        slots = leaves([self.values, self.outputs], Slot)
        return tensors[: sum(slot.index is not None for slot in slots)]

    def filled(self, tensors: Sequence[Any]) -> list[Any]:
        """The values and the outputs, with the tensors that there are, and the vectors."""

        def saved(slot: Slot) -> Any:
            tensor = None if slot.index is None else tensors[slot.index]
            return slot if tensor is None else tensor

        vectors = [*tensors[len(tensors) - self.vector_count :]]
        return [*map_leaves(saved, [self.values, self.outputs], Slot), vectors]


class Pullback(Rule):
    """Its vectors are the outputs' gradients, and it gives those of the arguments."""

    key = "Autograd"

    @property
    def impl_in_torch(self) -> Impl | None:
        return backward_in_torch(self.op)

    @property
    def vector_count(self) -> int:
        return len(leaves(self.outputs, Slot))

    def results(self, tensors: Any) -> list[Slot | None]:
        pairs = zip(leaves(self.values, Slot), self.flags, strict=True)
        return [slot if is_wanted else None for slot, is_wanted in pairs]

    def trace(self, values: Any, outputs: Any, grads: Any, device: Device) -> Trace:
        seeds = {at: grad for at, grad in enumerate(grads) if grad is not None}
        return trace_vjp(self.op, values, outputs, seeds, self.flags, device)

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        op = self.op

        def keep(slot: Slot) -> SavedTensor:
            tensor = None if slot.index is None else tensors[slot.index]
            if tensor is not None:
                return SavedTensor(tensor, tensor, watch(tensor))
            like = abstract_tensor(slot.shape, numpy_dtype(slot.dtype), device)
            if slot.index is None:
                return SavedTensor(like)
            lost = Watch()
            lost.overwritten_by = "an in-place operation of PyTorch"
            return SavedTensor(like, like, lost)

        values = checked(op, in_numpy(map_leaves(keep, self.values, Slot)), SavedTensor)
        if op._has_closure:
            likes = map_leaves(
                lambda kept: abstract_tensor(kept.shape, kept.dtype, device), values, SavedTensor
            )
            refuse_closed_over(op, likes, device, "PyTorch")
        outputs = map_leaves(keep, self.outputs, Slot)
        given = enumerate(tensors[len(tensors) - len(leaves(outputs, SavedTensor)) :])
        present = {at: gradient for at, gradient in given if gradient is not None}
        return op_vjp(op, values, outputs, present, self.flags, device, self.seen)

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors:
        op, names = self.op, info_of(self.op).names
        if self.seen is not None and (what := self.seen.change()) is not None:
            raise changed_since_forward(op, what)

        def show(label: str | int, slot: Slot) -> Any:
            tensor = None if slot.index is None else tensors[slot.index]
            if tensor is None:
                why = unsaved(op, label, slot.index is not None)
                return Unsaved(torch.Size(slot.shape), slot.dtype, place, why)
            return tensor

        def gradient(slot: Slot) -> torch.Tensor | None:
            found = next(given)
            if found is None and (slot.dtype.is_floating_point or slot.dtype.is_complex):
                return torch.zeros(slot.shape, dtype=slot.dtype, device=place)
            return found

        values = [
            map_leaves(partial(show, n), v, Slot) for n, v in zip(names, self.values, strict=True)
        ]
        outputs = [map_leaves(partial(show, i), y, Slot) for i, y in enumerate(self.outputs)]
        given = iter(tensors[len(tensors) - len(leaves(self.outputs, Slot)) :])
        grads = [
            map_leaves(gradient, y, Slot) if leaves(y, Slot) or y == [] else None
            for y in self.outputs
        ]
        return gradients(Context(op, in_torch(op, values), outputs, self.flags), grads)


def unsaved(op: Op, label: str | int, was_saved: bool) -> str:
    what = f"output {label}" if isinstance(label, int) else f"argument {label!r}"
    if was_saved:
        return (
            f"the backward of {op.name} reads {what}, which an in-place operation has overwritten "
            "since the forward. Write to a clone() of it."
        )
    return (
        f"the backward of {op.name} reads the data of {what}, which was not saved. Add {label!r} "
        "to `saves`."
    )


class Derivative(NamedTuple):
    """The VJP of `function`: from its arguments and then its results' gradients, to the gradients
    of the arguments that `flags` marks."""

    function: Function
    flags: Sequence[bool]

    @property
    def op(self) -> Op:
        return self.function.op

    def results(self, tensors: Any) -> list[Slot | None]:
        return [outline(x) if flag else None for x, flag in zip(tensors, self.flags, strict=False)]

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        inputs, weights = tensors[: len(self.flags)], tensors[len(self.flags) :]
        for x in itertools.compress(inputs, self.flags):
            x.requires_grad = True  # type: ignore[union-attr]
        create_graph = bool(grad_enabled.get())
        with setting(grad_enabled, True):
            return _gradients(self.function.run(inputs, device), inputs, weights, create_graph)

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors:
        inputs, weights = tensors[: len(self.flags)], tensors[len(self.flags) :]
        with by_tape(inputs, self.flags) as (inputs, varied, create_graph):
            outputs = self.function.run_in_torch(inputs, place)
            return pull_back(zip(outputs, weights, strict=True), varied, create_graph)


def runs_only_once(op: Op) -> bool:
    """Whether its gradient is that of a Composite which a backward cannot run again."""
    info = info_of(op)
    is_plain = not info.has_views and all(len(role.sources) < 2 for role in info.returns)
    return op.effectful and is_plain and bool(op._impl("Composite")) and not op._impl("Autograd")


class Recording:
    """One call on opreg's tape. As a Function, it takes the gradients of the outputs."""

    def __init__(self, op: Op, values: list[Any]) -> None:
        self.op = op
        self.outputs: list[Any] = []
        self._values = values
        self._inputs: list[Tensor] = []

    def record(self, place: torch.device) -> list[torch.Tensor]:
        """Runs on copies, as opreg's tape hears nothing of PyTorch's writes."""
        host, info = host_of(self.op, place), info_of(self.op)

        def lend(tensor: torch.Tensor) -> Tensor:
            leaf = hooks.copy(wrap(host.to_buffer(tensor), host.device))
            leaf.requires_grad = tensor.requires_grad
            self._inputs.append(leaf)
            return leaf

        with host.current(), setting(grad_enabled, True):
            values, self._values = map_leaves(lend, self._values, torch.Tensor), []
            refuse_closed_over(self.op, values, host.device, "PyTorch")
            for i in info.written_at:
                values[i] = map_leaves(hooks.copy, values[i], Tensor)
            args, kwargs = info.split(values)
            self.outputs = functional_outputs(info, values, self.op(*args, **kwargs))
            return [host.from_buffer(y._buffer.copy()) for y in leaves(self.outputs, Tensor)]

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        return _gradients(leaves(self.outputs, Tensor), self._inputs, tensors, False)


def _gradients(outputs: Tensors, inputs: Tensors, weights: Tensors, create_graph: bool) -> Tensors:
    pairs = zip(outputs, weights, strict=True)
    live = [(y, w) for y, w in pairs if y is not None and w is not None and y.requires_grad]
    varied = [x for x in inputs if live and x is not None and x.requires_grad]
    found = grad([y for y, _ in live], varied, [w for _, w in live], create_graph)
    by_input = dict(zip(map(id, varied), found, strict=True))
    return [by_input.get(id(x)) for x in inputs]


def evaluate(
    function: Any, tensors: TorchTensors, place: torch.device, writable: TorchTensors = ()
) -> list[torch.Tensor | None]:
    """Runs a function on real torch tensors. No result shares memory with them or another."""
    host = host_of(function.op, place)

    def lend(tensor: torch.Tensor) -> Tensor:
        lent = wrap(host.to_buffer(tensor), host.device)
        lent._readonly = not any(tensor is each for each in writable)
        return lent

    with host.current(), setting(grad_enabled, None), using(device=host.device):
        given = [None if tensor is None else lend(tensor) for tensor in tensors]
        taken = {id(root_of(tensor)) for tensor in given if tensor is not None}
        try:
            results = function.run(given, host.device)
        finally:
            pairs = zip(tensors, given, strict=True)
            written = [theirs for theirs, ours in pairs if ours is not None and ours._version]
            torch.autograd.graph.increment_version(written)  # type: ignore[arg-type]
        found = [y if y is None else fresh_result(y, taken) for y in results]
        return [None if y is None else host.from_buffer(y._buffer) for y in found]
