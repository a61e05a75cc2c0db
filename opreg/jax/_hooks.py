"""What the core calls."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from opreg._core import Op
from opreg._core.explain import first_of, named
from opreg._core.schema_info import leaves
from opreg.jax import _native, _traces
from opreg.jax._calls import Call
from opreg.jax._gradients import Derivative
from opreg.jax._linear import is_inexact


class Hooks:
    follow = staticmethod(_traces.follow)

    def explain(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What the call does under `jax.jit`. Nothing for a call that has no JAX array."""
        if not leaves((args, kwargs), jax.Array):
            return ""
        lines = [str(op.schema), f"defined at {op._location}"]
        if op._retired:
            return "\n  ".join([*lines, f"runs nothing: it {op._retired}"])
        call = Call(op.original, args, kwargs)
        lines.append(f"device: {call.device}, that of JAX's default backend")
        jax.eval_shape(lambda xs: lines.extend(_lines(call, xs)), call.take_operands())
        return "\n  ".join(lines)


def _lines(call: Call, operands: list[Any]) -> list[str]:
    op = call.op
    lines, is_traced = _forward(call, operands)
    wanted = [i for i in call.tensor_operands if is_inexact(operands[i].dtype)]
    derivative = Derivative(call, wanted)
    if not wanted or not derivative.seeded:
        return lines
    if is_traced and op._impl("Autograd") is None:
        return [*lines, "gradient: JAX's own, of the traced Composite"]
    gradient = f"gradient: {first_of(op, 'Autograd', 'Composite')}"
    if op._impl("Autograd") is None and op._impl("Composite") is None:
        return [*lines, gradient]
    results = [jnp.zeros(y.shape, y.dtype) for y in call.results]
    seeds = [results[i] for i in derivative.seeded]
    staged = derivative.traced(derivative.saved(operands, results), seeds)
    return [*lines, gradient, _verdict("backward", staged)]


def _forward(call: Call, operands: list[Any]) -> tuple[list[str], bool]:
    op = call.op
    if (kernel := call.kernel()) is not None:
        is_native = not op.effectful and _native.plan_of(call) is not None
        how = "through XLA's FFI" if is_native else "in a callback"
        return [f"runs {named(kernel)}, {how}"], False
    lack = f"no {call.device._key} kernel takes this call"
    if (composite := op._impl("Composite")) is None:
        return [f"runs nothing: {lack}, and there is no Composite"], False
    staged = _traces.composite(call, operands)
    return [f"runs {named(composite)}: {lack}", _verdict("Composite", staged)], callable(staged)


def _verdict(what: str, staged: _traces.Staged) -> str:
    if isinstance(staged, str):
        return f"the {what} is not traced, and runs in a callback: it {staged}"
    return f"the {what} is traced, and runs as JAX's own ops"
