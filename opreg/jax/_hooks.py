"""What the core calls."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from opreg._core import Op
from opreg._core.explain import first_of, named
from opreg._core.schema_info import leaves
from opreg._lowering.tracing import DECLINES
from opreg.jax import _native, _traces
from opreg.jax._calls import Call, Operand
from opreg.jax._gradients import Derivative
from opreg.jax._linear import is_inexact
from opreg.jax._steps import OpStep

_JAX_OWN = "JAX's own, of the traced Composite"
_OPAQUE = " is not traced, and runs in a callback"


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
    lines, is_traced = _forward(call, operands)
    derivatives = _derivatives(call, operands, is_traced)
    opaque = [line.partition(_OPAQUE)[0] for line in derivatives if _OPAQUE in line]
    gathered = f". In {' and '.join(opaque)}, a callback, every axis is gathered" * bool(opaque)
    if is_traced:
        return [*lines, *derivatives, f"batching: {_JAX_OWN}", f"sharding: {_JAX_OWN}{gathered}"]
    return [*lines, *derivatives, *_batching(call, operands), _sharding(call, gathered)]


def _derivatives(call: Call, operands: list[Any], is_traced: bool) -> list[str]:
    op = call.op
    wanted = [i for i in call.tensor_operands if is_inexact(operands[i].dtype)]
    derivative = Derivative(call, wanted)
    if not wanted or not derivative.seeded:
        return []
    results = [jnp.zeros(y.shape, y.dtype) for y in call.results]
    seeds = [results[i] for i in derivative.seeded]
    saved, lines = derivative.saved(operands, results), []
    if is_traced and op._impl("Autograd") is None:
        lines.append(f"gradient: {_JAX_OWN}")
    else:
        lines.append(f"gradient: {first_of(op, 'Autograd', 'Composite')}")
        if op._impl("Autograd") or op._impl("Composite"):
            lines.append(_verdict("backward", derivative.traced(saved, seeds)))
    if op._impl("JVP") is not None:
        staged = derivative.traced_forward(saved, [operands[i] for i in wanted])
        lines += [f"tangents: {first_of(op, 'JVP')}", _verdict("JVP impl", staged)]
    return lines


def _batching(call: Call, operands: list[Any]) -> list[str]:
    step, places = OpStep(call), range(len(operands))
    tensors = [i in call.tensor_operands for i in places]
    if any(tensors) and step.has_vmap_impl(tensors):
        batch = [
            jnp.stack([x, x]) if flag else x for x, flag in zip(operands, tensors, strict=True)
        ]
        staged = "has an effect" if call.op.effectful else _traces.vmap(call, batch, tensors, 2)
        if staged != DECLINES:
            return [f"batching: {first_of(call.op, 'Vmap')}", _verdict("Vmap impl", staged)]
    rest = "a call for each element"
    if callable(_traces.composite(call, operands)):
        rest = "by the traced Composite"
    merges = {
        call.info.names[at]: step.merge([i in own or i in call.aliases for i in places], 2)
        for at in call.info.tensor_at
        if (own := [operand.index for operand in leaves(call.values[at], Operand)])
    }
    names = ", ".join(repr(name) for name, merge in merges.items() if merge is not None)
    if not names:
        return [f"batching: {rest}"]
    return [f"batching: one call, by its axes, for a batch of {names}. Otherwise {rest}"]


def _sharding(call: Call, gathered: str) -> str:
    labels = (label for each in OpStep(call).free_axes().operands for label in each if label)
    names = ", ".join(dict.fromkeys("..." if x.startswith("...") else x for x in labels))
    if not names:
        why = "it is effectful" if call.op.effectful else "this call has no free axis in `axes`"
        return f"sharding: every axis is gathered, as {why}"
    split = f"the forward is split along {names}" if gathered else f"split along {names}"
    return f"sharding: {split} with no gather. Any other axis is gathered{gathered}"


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
        return f"the {what}{_OPAQUE}: it {staged}"
    return f"the {what} is traced, and runs as JAX's own ops"
