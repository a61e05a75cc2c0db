"""`prim::with_gradient` under JAX: an op's expansion keeps that op's derivative."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError
from opreg._ops.marks import MarkedCall
from opreg.jax._calls import Call, Operand
from opreg.jax._gradients import number_gradient_error, tangents_of
from opreg.jax._linear import TangentRule, batched_rule, merged, with_tangents, with_tangents_of


def marked(outputs: list[Any], inputs: list[Any], data: Any) -> list[Any]:
    if data is None:
        return with_tangents_of(inputs, outputs)
    operands = list(inputs)

    def place_of(number: Any) -> Operand:
        operands.append(number)
        return Operand(len(operands) - 1, "number")

    mark = MarkedCall(*map_leaves(place_of, data, jax.Array))
    rule: TangentRule = partial(_tangents, mark, len(inputs))
    for flags in reversed(mark.batched):
        dims = [0 if flag else None for flag in flags]
        rule = batched_rule(rule, dims + [None] * (len(operands) - len(inputs)))
    return with_tangents(mark.name, rule, operands, outputs)


def _tangents(
    mark: MarkedCall, count: int, operands: list[Any], results: list[Any], tangents: list[Any]
) -> list[Any]:
    if (problem := mark.problem("Autograd", "JVP")) is not None:
        raise GradientError(f"no derivative passes prim::with_gradient: {problem}")
    if any(tangent is not None for tangent in tangents[count:]):
        raise number_gradient_error(mark.op)
    operands = [jnp.asarray(x, x.dtype) for x in operands]
    results = [jnp.asarray(y, y.dtype) for y in results]
    values, outputs = map_leaves(
        lambda place: operands[place.index], [mark.values(operands), mark.outputs(results)], Operand
    )
    call = Call(mark.op, *info_of(mark.op).split(values))
    arrays = call.take_operands()
    flat = leaves(outputs, (jax.Array, int, float, complex))
    flat = [jnp.asarray(y, like.dtype) for y, like in zip(flat, call.results, strict=True)]
    given = merged([None] * len(arrays), call.tensor_operands, tangents[:count])
    found = tangents_of(call, arrays, flat, given)
    return [found[i] for i in call.tensor_results]
