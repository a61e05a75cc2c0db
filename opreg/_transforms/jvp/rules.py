"""The tangents of one call's outputs: by its JVP impl, by its facts, or from its backward."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from opreg._context import using
from opreg._core import Device, Op, Tensor
from opreg._core.abstract_eval import run_impl
from opreg._core.describe import user_line
from opreg._core.impls import Impl
from opreg._core.results import summarize
from opreg._core.schema_info import info_of, map_tensors, tensors_in
from opreg._core.stack import depend_on_impl
from opreg._errors import CallError, GradientError, ResultError, ShapeError
from opreg._ops import views
from opreg._ops.basics import cast, full
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._symbolic import same_shape
from opreg._transforms.autograd.context import by_argument, context_of, read_only
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.nodes import Call
from opreg._transforms.autograd.saved import saved_as_is
from opreg._transforms.jvp.transposition import transposed_backward
from opreg._transforms.running import derivative_for
from opreg._transforms.transform import call_pure
from opreg._transforms.vmap.derivatives import for_each_element

# One for each Tensor among some arguments or outputs, in order. None is zero.
Tangents = Sequence[Any]


def has_rule(op: Op) -> bool:
    """Whether `tangents_of` serves it. Otherwise only its Composite can."""
    has_impl = depend_on_impl(op, "JVP") or depend_on_impl(op, "Autograd")
    return bool(has_impl or op._linear)


def tangents_of(
    op: Op, values: list[Any], outputs: list[Any], tangents: Tangents, device: Device
) -> Tangents:
    """For a call of a pure op or a functional form. Raises `GradientError` if there is no way."""
    original = op.original
    if op is not original and values[-1] is not None:
        raise _no_tangent(
            original, "its written arguments overlap others. Pass copies that do not."
        )
    arguments = values if op is original else values[:-1]
    if (impl := original._impl("JVP")) is not None:
        return _by_impl(original, impl, arguments, outputs, tangents, device)
    backward = original._impl("Autograd")
    if original._builtin and (backward is None or not backward.site.location):
        is_complex = any(x.dtype.kind == "c" for x in tensors_in([arguments, outputs]))
        if original._elementwise and backward and len(outputs) == 1 and not is_complex:
            return [_elementwise(original, arguments, outputs[0], tangents, device)]
        if (total := _linear(op, values, tangents)) is not None:
            return [total]
        if is_complex:
            raise _no_tangent(original, "it has complex values. Use the real and imaginary parts.")
    if backward is None:
        raise _no_tangent(
            original,
            f'it has no derivative. Register one with @opreg.impl("{original.name}", "JVP"), or an '
            "Autograd impl or a Composite on Tensors, or detach() its arguments.",
        )
    return transposed_backward(original, arguments, outputs, tangents, device)


def tangents_of_mark(
    call: MarkedCall,
    inputs: list[Tensor],
    results: list[Tensor],
    tangents: Tangents,
    device: Device,
) -> Tangents:
    """Those of the call that a gradient mark stands for."""
    if (problem := call.problem("JVP", "Autograd")) is not None:
        raise _no_tangent(WITH_GRADIENT, problem)
    op, count = call.op, len(inputs)
    has_rule(op)  # A graph depends on these impls from now on.

    def of_element(given: list[Any], outputs: list[Tensor]) -> Tangents:
        values = call.values(given[:count]) + [None] * op.schema.is_mutable
        return tangents_of(op.functional, values, call.outputs(outputs), given[count:], device)

    levels = [flags * 2 for flags in call.batched]  # A tangent is batched as its input is.
    return for_each_element(of_element, levels, [*inputs, *tangents], results)


def _no_tangent(op: Op, problem: str) -> GradientError:
    return GradientError(f"no tangent passes {op.name} at {user_line()}: {problem}")


def _context(
    op: Op, values: list[Any], outputs: list[Any], wanted: Sequence[bool], device: Device
) -> Any:
    node = Call(op, saved_as_is(values), (), device, saved_as_is(outputs))
    node.owns_outputs = False
    return context_of(node, wanted)


def _or_zeros(tangent: Tensor | None, like: Tensor) -> Tensor:
    return full(like.shape, 0, like.dtype, like.device) if tangent is None else tangent


def _elementwise(
    op: Op, values: list[Any], result: Tensor, tangents: Tangents, device: Device
) -> Any:
    """Its Jacobian for each operand is diagonal, so the backward is its own transpose."""
    total = None
    for at, tangent in enumerate(tangents):
        if tangent is not None:
            ctx = _context(op, values, [result], [i == at for i in range(len(tangents))], device)
            gradients = ctx._node.impl.fn(ctx, cast(tangent, result.dtype))
            if (part := by_argument(ctx._node, gradients)[at]) is not None:
                total = part if total is None else total + part
    if total is not None and not same_shape(total.shape, result.shape):
        total = views.broadcast(total, result.shape)
    return None if total is None else cast(total, result.dtype)


def _linear(op: Op, values: list[Any], tangents: Tangents) -> Tensor | None:
    """The op on the tangents, once for each group. None unless it is linear in each."""
    info, feed = info_of(op.original), iter(tangents)
    by_name = {info.names[i]: [next(feed) for _ in tensors_in(values[i])] for i in info.tensor_at}
    active = {name for name, own in by_name.items() if any(each is not None for each in own)}
    if not active.issubset(itertools.chain(*op.original._linear)):
        return None
    total = None
    for group in (group for group in op.original._linear if not active.isdisjoint(group)):
        arguments = list(values)
        for name in group:
            own, at = iter(by_name[name]), info.names.index(name)
            arguments[at] = map_tensors(lambda x: _or_zeros(next(own), x), values[at])  # noqa: B023
        part = call_pure(op, arguments)
        total = part if total is None else total + part
    return total


def _by_impl(
    op: Op, impl: Impl, values: list[Any], outputs: list[Any], tangents: Tangents, device: Device
) -> Tangents:
    ctx, feed = (
        _context(op, values, outputs, [each is not None for each in tangents], device),
        iter(tangents),
    )

    def given(x: Tensor) -> Tensor | None:
        tangent = next(feed)
        return _or_zeros(tangent, x) if carries_grad(x.dtype) else None

    arguments = [map_tensors(given, values[i]) for i in info_of(op).tensor_at]
    with using(device=device), read_only(tensors_in([arguments, values, outputs])):
        result = run_impl(op, impl.fn, (ctx, *arguments), {})

    def misfit(problem: str) -> ResultError:
        return ResultError(f"the JVP impl of {op.name}, at {impl.location}, {problem}")

    def fitted(output: Any, tangent: Any) -> list[Any]:
        if tangent is None or not tensors_in(output):
            return [None] * len(tensors_in(output))
        if type(output) is Tensor:
            if not carries_grad(output.dtype):
                return [None]
            try:
                return [derivative_for("a tangent", tangent, output)]
            except (CallError, ShapeError) as error:
                raise misfit(f"returned what does not fit its output: {error}") from None
        keys = list(output) if isinstance(output, dict) else range(len(output))
        if not isinstance(tangent, (list, tuple, dict)) or len(tangent) != len(output):
            raise misfit(
                f"must return one tangent for each of {summarize(output)}, but gave "
                f"{summarize(tangent)}"
            )
        return [each for key in keys for each in fitted(output[key], tangent[key])]

    is_wrapped = type(result) is tuple and len(result) == 1 and type(outputs[0]) is Tensor
    if result is None:
        raise misfit(f"returned None. Return one tangent for each of {summarize(outputs)}.")
    return fitted(outputs, result if len(outputs) != 1 or is_wrapped else [result])
