"""Steps: functions of arrays that JAX cannot see into, as a kernel's call or a batch of those."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opreg._context import using
from opreg._core import CPU, Tensor, wrap
from opreg._core.axes import Labels, Merge, bind_axes, merge_for
from opreg._core.device import device_of_buffer
from opreg._core.results import summarize
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._errors import ResultError
from opreg._lowering.batching import call_vmap_impl
from opreg._transforms.autograd.recompute import opaque_arguments
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.vmap import vmap
from opreg.jax import _native
from opreg.jax._callbacks import Host, Results
from opreg.jax._calls import Call
from opreg.jax._linear import merged
from opreg.jax._numbers import narrowed
from opreg.jax._sums import Summed


class FreeAxes(NamedTuple):
    """A label for each axis along which a step may be split. A result that lacks one is a sum."""

    operands: list[Labels]
    results: list[Labels]


class Step:
    """Unless a subclass says more, it needs each operand whole."""

    key: Any = None  # If it has one, steps with the same compute the same.
    sums: frozenset[int] = frozenset()  # The results whose term in `axes` has a `+`.
    unused: frozenset[int] = frozenset()  # Those of them that nothing reads.

    def __init__(
        self, name: str, host: Host, operands: Results, results: Results, aliases: Mapping[int, int]
    ) -> None:
        self.name, self.host = name, host
        self.operands, self.results, self.aliases = operands, results, aliases

    def __repr__(self) -> str:
        return f"callback({self.name})"

    def free_axes(self) -> FreeAxes:
        return FreeAxes(*[[(None,) * x.ndim for x in xs] for xs in (self.operands, self.results)])

    def fitted(self, arrays: Sequence[Any]) -> tuple[Step, Sequence[Any]]:
        """The step for operands with other sizes along its free axes, and what that takes."""
        return self, arrays

    def sparing(self, unused: frozenset[int], summed: Sequence[Summed]) -> Step:
        """The step for a caller that reads less of its `sums`, of which a merge may make use."""
        return self


class OpStep(Step):
    """One call of an op."""

    def __init__(self, call: Call) -> None:
        op = call.op
        super().__init__(op.name, partial(run_op, call), call.operands, call.results, call.aliases)
        self.call = call
        if not opaque_arguments(op, call.values) and not leaves(call.values, np.ndarray):
            self.key = op, call.key
        self.sums = sums_of(call)

    def __repr__(self) -> str:
        return super().__repr__() if _native.plan_of(self.call) is None else self.name

    def free_axes(self) -> FreeAxes:
        call, whole = self.call, super().free_axes()
        if not call.follows_axes:
            return whole
        bound = bind_axes(call.op, call.shapes())
        pairs = zip(call.output_places(), self.results, strict=True)
        results = [bound.output(at, y.ndim) for at, y in pairs]
        for labels, y in zip(results, self.results, strict=True):
            for label, size in zip(labels, y.shape, strict=True):
                if label is not None and size != bound.sizes[label]:
                    raise ResultError(
                        f"{self.name}: the axis {label} has size {bound.sizes[label]}, but the "
                        f'Abstract impl gives it {size}. Mend that, or axes="{bound.axes}".'
                    )
        return FreeAxes(merged(whole.operands, call.tensor_operands, bound.operands), results)

    def fitted(self, arrays: Sequence[Any]) -> tuple[Step, Sequence[Any]]:
        if [np.shape(x) for x in arrays] == [x.shape for x in self.operands]:
            return self, arrays
        values = self.call.with_arrays([jnp.asarray(x, x.dtype) for x in arrays])
        call = Call(self.call.op, *self.call.info.split(values))
        operands = call.take_operands()
        step = OpStep(call)
        step.free_axes()  # It refuses results that do not follow the operands.
        return step, operands

    def sparing(self, unused: frozenset[int], summed: Sequence[Summed]) -> Step:
        step = copy.copy(self)
        step.unused = self.unused | unused & self.sums
        step.key = self.key and (self.call.op, self.call.key, step.unused)
        return step

    def tensor_flags(self, flags: Sequence[bool]) -> list[bool] | None:
        """None where a number may differ between elements, which no one call allows."""
        call = self.call
        own = [flags[i] for i in call.tensor_operands]
        is_fit = sum(own) == sum(flags) and len(call.tensor_results) == len(call.results)
        return own if is_fit else None

    def merge(
        self, flags: Sequence[bool], size: int, summed: frozenset[int] = frozenset()
    ) -> Merge | None:
        """The sum over the batch will do for the results at `summed`."""
        call, own = self.call, self.tensor_flags(flags)
        if own is None:
            return None
        plan = partial(merge_for, call.op, call.shapes(), own, size)
        if (merge := plan()) is not None or not summed or (merge := plan(sums=True)) is None:
            return merge
        lost = {i for i, at in enumerate(call.output_places()) if merge.is_summed(at)}
        return merge if lost <= summed else None

    def has_vmap_impl(self, flags: Sequence[bool]) -> bool:
        return self.call.op._impl("Vmap") is not None and self.tensor_flags(flags) is not None


class Mapped(Step):
    """A batch of a step. The operands that `flags` names, and all results, have the batch first.

    A result at `summed` is added up over the batch, whose axis then has size 1.
    """

    def __init__(
        self, inner: Step, flags: Sequence[bool], size: int, summed: frozenset[int] = frozenset()
    ) -> None:
        pairs = zip(inner.operands, flags, strict=True)
        operands = [with_batch(x, size) if flag else x for x, flag in pairs]
        if type(self) is Mapped:  # A Vmap impl gives each element, whatever is read.
            self.sums, self.unused = inner.sums, inner.unused
        self.summed = summed = summed | self.unused
        results = [with_batch(y, 1 if i in summed else size) for i, y in enumerate(inner.results)]
        super().__init__(inner.name, self._run, operands, results, inner.aliases)
        self.inner, self.flags, self.size = inner, tuple(flags), size
        if inner.key is not None:
            self.key = type(self), inner.key, self.flags, size, self.summed

    def __repr__(self) -> str:
        return f"vmap({self.inner!r})"

    def _run(self, arrays: list[Any]) -> Sequence[Any]:
        pairs = list(zip(arrays, self.flags, strict=True))
        rows = [
            # A kernel may return the same memory each time.
            [y.copy() for y in self.inner.host([x[i, ...] if flag else x for x, flag in pairs])]
            for i in range(self.size)
        ]
        stacks = enumerate(map(np.stack, zip(*rows, strict=True)))
        return [y.sum(0, y.dtype, keepdims=True) if i in self.summed else y for i, y in stacks]

    def sparing(self, unused: frozenset[int], summed: Sequence[Summed]) -> Step:
        inner = self.inner.sparing(unused, [frozenset(a - 1 for a in s if a) for s in summed])
        own = {i for i, axes in enumerate(summed) if 0 in axes} & self.sums
        return type(self)(inner, self.flags, self.size, self.summed | own)

    def _element_axes(self) -> FreeAxes:
        return self.inner.free_axes()

    def free_axes(self) -> FreeAxes:
        operands, results = self._element_axes()
        label = repr(self)  # That of no other level, and no name in `axes`.
        pairs = zip(operands, self.flags, strict=True)
        return FreeAxes(
            [(label, *labels) if flag else labels for labels, flag in pairs],
            [(None if i in self.summed else label, *labels) for i, labels in enumerate(results)],
        )


class ByVmapImpl(Mapped):
    """A batch of an op's calls, as one call of a Vmap impl that is not traced."""

    inner: OpStep

    def __repr__(self) -> str:
        return f"callback(the Vmap impl of {self.name})"

    def _element_axes(self) -> FreeAxes:
        return Step.free_axes(self.inner)

    def fitted(self, arrays: Sequence[Any]) -> tuple[Step, Sequence[Any]]:
        return ByVmapImpl(self.inner, self.flags, len(arrays[self.flags.index(True)])), arrays

    def _run(self, arrays: list[Any]) -> Sequence[Any]:
        call, flags = self.inner.call, self.inner.tensor_flags(self.flags) or []
        tensors = [wrap(x, device_of_buffer(x)) for x in arrays]  # type: ignore[arg-type]
        values, places = call.filled(tensors), call.tensor_operands

        def element(*own: Tensor) -> list[Any]:
            given = call.filled(merged(tensors, places, own))
            args, kwargs = call.info.split(given)
            return functional_outputs(call.info, given, call.op(*args, **kwargs))

        with setting(grad_enabled, None):
            device = tensors[places[0]].device
            outputs = call_vmap_impl(call.op, values, flags, self.size, device)
            if outputs is NotImplemented:
                in_axes = tuple(0 if flag else None for flag in flags)
                outputs = vmap(element, in_axes)(*[tensors[i] for i in places])
        buffers = map_leaves(lambda y: y._buffer, outputs, Tensor)
        return _checked(call, call.shaped(self.results), buffers, "the Vmap impl")


def sums_of(call: Call) -> frozenset[int]:
    """The results whose term has a `+`."""
    if (axes := call.op._axes) is None or not call.follows_axes:
        return frozenset()
    terms = (axes.outputs[at] for at in call.output_places())
    return frozenset(i for i, term in enumerate(terms) if term and term.is_sum)


def with_batch(like: Any, size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, *like.shape), like.dtype)


def run_op(call: Call, arrays: list[Any]) -> list[Any]:
    """The `Host` of a call. Like any, it runs in a new context."""
    values = call.filled(arrays)
    args, kwargs = call.info.split(values)
    grad_enabled.set(None)  # JAX takes the gradients.
    if arrays:
        result = call.op(*args, **kwargs)
    else:
        with using(device=CPU):  # Only the device says that this is not torch's call.
            result = call.op(*args, **kwargs)
    return _checked(call, call.outputs, functional_outputs(call.info, values, result), "the kernel")


def _checked(call: Call, likes: list[Any], outputs: list[Any], source: str) -> list[Any]:
    found: list[Any] = []
    for i, (like, output) in enumerate(zip(likes, outputs, strict=True)):
        if not _collect(call.op.name, like, output, call.is_number[i], found):
            raise ResultError(
                f"{call.op.name}: for output {i}, the Abstract impl gives {summarize(like)}, but "
                f"{source} returned {summarize(output)}. Mend one of them."
            )
    return found


def _collect(name: str, like: Any, output: Any, is_number: bool, found: list[Any]) -> bool:
    """Adds an output's arrays to `found`. False if it is not what JAX was told."""
    if like is None or output is None:
        return like is output
    if isinstance(like, dict):
        pairs = [(like[key], output.get(key)) for key in like]
    elif isinstance(like, (list, tuple)):
        pairs = list(zip(like, output, strict=False))
    else:
        found.append(narrowed(name, output, like.dtype) if is_number else output)
        return is_number or (output.shape, output.dtype) == (like.shape, like.dtype)
    return len(like) == len(output) and all(
        _collect(name, *pair, is_number, found) for pair in pairs
    )
