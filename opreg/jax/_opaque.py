"""An op as one call that JAX cannot see into."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np

from opreg._context import using
from opreg._core import CPU
from opreg._core.results import summarize
from opreg._core.schema_info import map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._errors import ResultError
from opreg._transforms.autograd.tape import functional_outputs
from opreg.jax import _native
from opreg.jax._callbacks import call_host, call_in_order, is_eager
from opreg.jax._calls import Call
from opreg.jax._gradients import guarded_operands, with_gradient
from opreg.jax._numbers import narrowed, without_gradient
from opreg.jax._shards import varying_like


def call_opaque(call: Call) -> list[Any]:
    """The outputs of the op's functional form."""
    op = call.op
    operands = varying_like(guarded_operands(call), call.operands)
    if call.results and not op.effectful:
        results = with_gradient(call, partial(_forward, call))(*operands)
    else:
        # JAX drops a custom_vjp whose results are unused, so an effect stays outside it.
        results = _forward(call, *jax.lax.stop_gradient(operands))
        if results:
            attach = with_gradient(call, lambda *arrays: list(arrays[len(operands) :]))
            results = attach(*operands, *results)
    guard = partial(without_gradient, op.name)
    return [
        map_leaves(guard, output, jax.Array) if is_number else output
        for output, is_number in zip(call.shaped(results), call.is_number, strict=True)
    ]


def _forward(call: Call, *operands: Any) -> list[Any]:
    if call.op.effectful:
        results = call_in_order(partial(_host, call), operands, call.results, call.aliases)
    elif not is_eager(operands) and (native := _native.function_for(call)) is not None:
        results = native(*operands)
    else:
        results = call_host(partial(_host, call), operands, call.results, call.aliases)
    return varying_like(results, operands)


def _host(call: Call, arrays: list[Any]) -> list[Any]:
    values = call.filled(arrays)
    args, kwargs = call.info.split(values)
    # JAX takes the gradients. With no array, only the device says that this is not torch's call.
    with setting(grad_enabled, None), using(device=None if arrays else CPU):
        outputs = functional_outputs(call.info, values, call.op(*args, **kwargs))
    found: list[Any] = []
    for i, (like, output) in enumerate(zip(call.outputs, outputs, strict=True)):
        if call.is_number[i]:
            output = map_leaves(partial(narrowed, call.op.name), output, (int, float, complex))
        if not _collect(like, output, call.is_number[i], found):
            raise ResultError(
                f"{call.op.name}: for output {i}, the Abstract impl gives {summarize(like)}, but "
                f"the kernel returned {summarize(output)}. Mend one of them."
            )
    return found


def _collect(like: Any, output: Any, is_number: bool, found: list[Any]) -> bool:
    """Adds an output's arrays to `found`. False if it is not what JAX was told."""
    if like is None or output is None:
        return like is output
    if isinstance(like, dict):
        pairs = [(like[key], output.get(key)) for key in like]
    elif isinstance(like, (list, tuple)):
        pairs = list(zip(like, output, strict=False))
    else:
        found.append(np.array(output, like.dtype) if is_number else output)
        return is_number or (output.shape, output.dtype) == (like.shape, like.dtype)
    return len(like) == len(output) and all(_collect(*pair, is_number, found) for pair in pairs)
