"""The JVP of one call, for a host that has its outputs already."""

from __future__ import annotations

from functools import partial
from typing import Any

from opreg._core import Device, Op, Tensor, call
from opreg._core.schema_info import info_of, map_arguments, tensors_in
from opreg._errors import GradientError
from opreg._transforms.jvp import jvp
from opreg._transforms.jvp.rules import has_rule, tangents_of
from opreg._transforms.jvp.transposition import Undefined
from opreg._transforms.vmap.batch import unless_stateful


def op_jvp(
    op: Op, values: list[Any], outputs: list[Any], tangents: list[Any], device: Device
) -> list[Tensor | None]:
    """The tangent of each Tensor among the functional form's `outputs`. None stands for zero."""
    values = values + [None] * op.schema.is_mutable
    if not has_rule(op) and op._impl("Composite") is not None:
        return _through_composite(op, values, tangents)
    found = list(tangents_of(op.functional, values, outputs, tangents, device))
    for undefined in (tangent for tangent in found if type(tangent) is Undefined):
        raise GradientError(undefined.reason)
    return found


def _through_composite(op: Op, values: list[Any], tangents: list[Any]) -> list[Tensor | None]:
    info = info_of(op)
    tensors = tensors_in([values[i] for i in info.tensor_at])
    moving = [at for at, tangent in enumerate(tangents) if tangent is not None]

    def outputs(*moved: Tensor) -> list[Tensor]:
        feed = iter((dict(enumerate(tensors)) | dict(zip(moving, moved, strict=True))).values())
        return tensors_in(call(op.functional, *map_arguments(lambda _: next(feed), info, values)))

    run = partial(jvp, outputs, [tensors[at] for at in moving], [tangents[at] for at in moving])
    found = NotImplemented if op.effectful else unless_stateful(op, run)
    if found is NotImplemented:
        raise GradientError(
            f"forward mode runs the Composite of {op.name} again, which draws or has an effect, "
            "and so would not do what the forward did. Give it a JVP or an Autograd impl."
        )
    return found[1]  # type: ignore[no-any-return]
