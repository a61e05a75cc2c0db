"""The JVP of one call, for a host that has its outputs already."""

from __future__ import annotations

from typing import Any

from opreg._core import Device, Op, Tensor
from opreg._core.schema_info import info_of, map_arguments, map_tensors, tensors_at, tensors_in
from opreg._errors import GradientError
from opreg._ops.basics import copy
from opreg._transforms.autograd.recompute import run_again
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.jvp import jvp
from opreg._transforms.jvp.rules import has_rule, tangents_of
from opreg._transforms.jvp.transposition import Undefined


def op_jvp(
    op: Op, values: list[Any], outputs: list[Any], tangents: list[Any], device: Device
) -> list[Tensor | None]:
    """The tangent of each Tensor among the functional form's `outputs`. None stands for zero."""
    if not has_rule(op) and op._impl("Composite") is not None:
        return _through_composite(op, values, tangents, device)
    values = values + [None] * op.schema.is_mutable
    found = list(tangents_of(op.functional, values, outputs, tangents, device))
    for undefined in (tangent for tangent in found if type(tangent) is Undefined):
        raise GradientError(undefined.reason)
    return found


def _through_composite(
    op: Op, values: list[Any], tangents: list[Any], device: Device
) -> list[Tensor | None]:
    info = info_of(op)
    tensors = dict(enumerate(tensors_at(values, info.tensor_at)))
    moving = [at for at, tangent in enumerate(tangents) if tangent is not None]

    def outputs(*moved: Tensor) -> list[Tensor]:
        feed = iter((tensors | dict(zip(moving, moved, strict=True))).values())
        given = map_arguments(lambda _: next(feed), info, values)
        for i in info.written_at:
            given[i] = map_tensors(lambda x: copy(x, "K"), given[i])
        result = NotImplemented if op.effectful else run_again(op, info, given, device, None)
        if result is NotImplemented:
            problem = "would repeat its effect" if op.effectful else "declines this call"
            raise GradientError(
                f"a tangent must pass through {op.name}, whose Composite {problem}. "
                f'Register @opreg.impl("{op.name}", "JVP").'
            )
        return tensors_in(functional_outputs(info, given, result))

    return jvp(outputs, [tensors[at] for at in moving], [tangents[at] for at in moving])[1]  # type: ignore[no-any-return]
