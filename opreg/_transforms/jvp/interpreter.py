"""`JVP`: the interpreter that carries a tangent beside each value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opreg._core import Device, Op, Tensor
from opreg._core.describe import user_line
from opreg._core.schema_info import info_of, leaves, map_tensors, tensors_in
from opreg._core.stack import grad_enabled
from opreg._errors import GradientError
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._ops.views import BITCAST, VIEW_DTYPE
from opreg._ops.writes import ASSIGN
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.decompose import Decompose
from opreg._transforms.jvp.rules import has_rule, tangents_of, tangents_of_mark
from opreg._transforms.jvp.transposition import Undefined


class Dual:
    """A Tensor of the parent, with its tangent."""

    __slots__ = ("data", "device", "dtype", "shape", "tangent")

    def __init__(self, data: Tensor, tangent: Tensor | Undefined) -> None:
        self.data, self.tangent = data, tangent
        self.shape, self.dtype, self.device = data.shape, data.dtype, data.device


class JVP(Decompose):
    """A value whose tangent is zero is a plain Tensor of the parent, and costs nothing."""

    value_types = (Tensor, Dual)

    def apply_rule(self, op: Op, values: list[Any], device: Device) -> Any:
        original = op.original
        if op is WITH_GRADIENT:
            return self._through_mark(values, device)
        if not has_rule(original) and self.closes_over_values(op):
            return NotImplemented
        if not leaves(values, Dual) or op._nondifferentiable or op._detaches:
            return self.pass_on(op, values)
        if grad_enabled.get() is False:
            return self._without_tangents(op, values)
        if _reads_bits(op, values) or has_rule(original):
            return self.fall_back(op, values, device)
        return NotImplemented

    def fall_back(self, op: Op, values: list[Any], device: Device) -> Any:
        outputs = self.pass_on(op, values)
        operands, results = leaves(values, self.value_types), tensors_in(outputs)
        if _reads_bits(op, values):
            reason = (
                f"no tangent passes {op.original.name} at {user_line()}, which shows the bits of "
                "one dtype as another. Use astype, or detach() first."
            )
            return map_tensors(lambda result: Dual(result, Undefined(reason)), outputs)
        tangents = [self._tangent_of(op, operand) for operand in operands]
        undefined = next((each for each in tangents if type(each) is Undefined), None)
        if undefined is not None and _moves(op):
            return map_tensors(lambda result: Dual(result, undefined), outputs)
        if all(each is None for each in tangents) or not any(
            carries_grad(r.dtype) for r in results
        ):
            return outputs
        compute = partial(tangents_of, op, self.unwrapped(values), outputs, tangents, device)
        return self._with_tangents(outputs, undefined, compute)

    @staticmethod
    def _tangent_of(op: Op, operand: Any) -> Any:
        """An integer has one only as the bits of a float, which last just while they are moved."""
        if type(operand) is not Dual:
            return None
        return operand.tangent if _moves(op) or carries_grad(operand.dtype) else None

    def _with_tangents(
        self, outputs: list[Any], undefined: Undefined | None, compute: Callable[[], Sequence[Any]]
    ) -> Any:
        found: Iterator[Any] = itertools.repeat(undefined)
        if undefined is None:
            try:
                with self.outside():
                    found = iter(compute())
            except GradientError as error:
                found = itertools.repeat(Undefined(str(error)))

        def paired(result: Tensor) -> Any:
            tangent = next(found)
            return (
                Dual(result, tangent)
                if tangent is not None and carries_grad(result.dtype)
                else result
            )

        return map_tensors(paired, outputs)

    def _without_tangents(self, op: Op, values: list[Any]) -> list[Any]:
        """Under `no_grad`, where a write leaves its target's tangent as it is."""
        outputs = self.pass_on(op, values)
        written_at = info_of(op.original).written_at
        if written_at:
            olds = iter(leaves([values[i] for i in written_at], self.value_types))
            first = len(outputs) - len(written_at)
            outputs[first:] = map_tensors(
                lambda new: _with_tangent_of(next(olds), new), outputs[first:]
            )
        return outputs

    def _through_mark(self, values: list[Any], device: Device) -> list[Any]:
        _, inputs, data = values
        (results,) = outputs = self.pass_on(WITH_GRADIENT, values)
        if grad_enabled.get() is False or not leaves(inputs, Dual):
            return outputs
        if data is None:
            return [list(map(_with_tangent_of, inputs, results))]
        tangents = [self._tangent_of(WITH_GRADIENT, value) for value in inputs]
        undefined = next((each for each in tangents if type(each) is Undefined), None)
        given = MarkedCall(*data), self.unwrapped(inputs), results, tangents, device
        return self._with_tangents(outputs, undefined, partial(tangents_of_mark, *given))  # type: ignore[no-any-return]

    def carries_derivative(self, value: Any) -> bool:
        if type(value) is Dual and carries_grad(value.dtype) and grad_enabled.get() is not False:
            return True
        return super().carries_derivative(value)


def _moves(op: Op) -> bool:
    return op.original._moves_data or info_of(op).is_view_step


def _with_tangent_of(old: Any, new: Tensor) -> Any:
    return Dual(new, old.tangent) if type(old) is Dual else new


def _reads_bits(op: Op, values: list[Any]) -> bool:
    """Whether the call shows or writes the bits of one dtype as another."""
    if op._original is ASSIGN:
        return any(step.op is VIEW_DTYPE and step.args[0] != values[0].dtype for step in values[2])
    return op in (VIEW_DTYPE, BITCAST) and values[1] != values[0].dtype
