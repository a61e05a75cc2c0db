"""An op's JVP, and the JVP of any of its rules, as functions of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg._core import Device, Op, Tensor, is_floating
from opreg._core.impls import Impl
from opreg._core.results import summarize
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import ResultError
from opreg._lowering.tangents import op_jvp
from opreg._lowering.tracing import Trace, trace_jvp
from opreg._transforms.jvp import jvp
from opreg.torch._backwards import Context, by_tape, pull_back
from opreg.torch._pullbacks import Function, Rule, Tensors, TorchTensors
from opreg.torch._reading import works_in_place
from opreg.torch._saved import Slot, carries_grad
from opreg.torch._values import checked, in_numpy, in_torch


class Pushforward(Rule):
    """From all tensors of a call and then its arguments' tangents, to those of its outputs."""

    key = "JVP"

    @property
    def impl_in_torch(self) -> Impl | None:
        impl = self.op._impl("JVP")
        return impl and impl.origin

    @property
    def vector_count(self) -> int:
        return len(self.flags)

    def results(self, tensors: Any) -> list[Slot | None]:
        return [y if carries_grad(y) else None for y in leaves(self.outputs, Slot)]

    def trace(self, values: Any, outputs: Any, tangents: Any, device: Device) -> Trace:
        return trace_jvp(self.op, values, outputs, tangents, device)

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        values, outputs, tangents = self.filled(tensors)
        values = checked(self.op, in_numpy(values), Tensor)
        return op_jvp(self.op, values, outputs, tangents, device)

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors:
        op, (values, outputs, tangents) = self.op, self.filled(tensors)
        feed, copies = iter(tangents), works_in_place(op, "JVP")

        def given(x: torch.Tensor) -> Any:
            if (tangent := next(feed)) is None:
                return torch.zeros_like(x) if carries_grad(x) else None
            return tangent.clone() if copies else tangent

        arguments = [map_leaves(given, values[i], torch.Tensor) for i in info_of(op).tensor_at]
        ctx = Context(op, in_torch(op, values), outputs, self.flags)
        found = iter(tangents_by_impl(ctx, arguments))
        return [next(found) if carries_grad(y) else None for y in leaves(outputs, torch.Tensor)]


def tangents_by_impl(ctx: Context, tangents: Sequence[Any]) -> list[torch.Tensor]:
    """Runs a JVP impl in torch. There is one for each floating tensor among the outputs."""
    op = ctx._op
    impl: Any = op._impl("JVP")
    result = impl.declared.fn(ctx, *tangents)

    def fitted(output: Any, tangent: Any) -> list[torch.Tensor]:
        floating = [y for y in leaves(output, torch.Tensor) if carries_grad(y)]
        if tangent is None or not floating:
            return [y.new_zeros(y.shape) for y in floating]
        if isinstance(tangent, torch.Tensor) and tangent.shape == getattr(output, "shape", None):
            return [tangent.to(output.dtype)]
        if (
            isinstance(output, list)
            and isinstance(tangent, (list, tuple))
            and len(tangent) == len(output)
        ):
            return [each for pair in zip(output, tangent, strict=True) for each in fitted(*pair)]
        raise misfit()

    def misfit() -> ResultError:
        return ResultError(
            f"the JVP impl of {op.name}, at {impl.location}, must return one torch tensor for each "
            f"of {summarize(ctx.outputs)}, but gave {summarize(result)}."
        )

    if result is None:
        raise misfit()
    is_wrapped = type(result) is tuple and isinstance(ctx.outputs[0], torch.Tensor)
    return fitted(ctx.outputs, result if len(ctx.outputs) != 1 or is_wrapped else [result])


class Tangent(NamedTuple):
    """The JVP of `function`: from its arguments, and then a tangent for each that `flags` marks."""

    function: Function
    flags: Sequence[bool]

    @property
    def op(self) -> Op:
        return self.function.op

    def results(self, tensors: Any) -> list[Slot | None]:
        return self.function.results(tensors[: len(self.flags)])

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        inputs, tangents = tensors[: len(self.flags)], tensors[len(self.flags) :]
        moving = [at for at, flag in enumerate(self.flags) if flag]

        def function(*moved: Tensor) -> Any:
            given = dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))
            found = self.function.run([*given.values()], device)
            return [y if y is not None and is_floating(y.dtype) else None for y in found]

        return jvp(function, [inputs[at] for at in moving], tangents)[1]  # type: ignore[no-any-return]

    def run_in_torch(self, tensors: TorchTensors, place: torch.device) -> TorchTensors:
        """As the transpose of the VJP, since PyTorch's forward mode does not nest."""
        inputs, feed = tensors[: len(self.flags)], iter(tensors[len(self.flags) :])
        tangents = [next(feed) if flag else None for flag in self.flags]
        with by_tape(inputs, self.flags) as (inputs, varied, create_graph):
            outputs = self.function.run_in_torch(inputs, place)
            seeds = [y if y is None else torch.zeros_like(y).requires_grad_() for y in outputs]
            gradients = pull_back(zip(outputs, seeds, strict=True), varied, True)
            return pull_back(zip(gradients, tangents, strict=True), seeds, create_graph)
