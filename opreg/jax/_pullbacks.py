"""An op's derivatives on real Tensors, for a callback. So an impl may be any NumPy code.

That callback is a pure function of Tensors, so opreg's own tape and `jvp` give every higher
derivative, in any mix of modes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg._core import CPU, Device, Tensor, abstract_tensor, hooks, wrap
from opreg._core.device import device_of_buffer
from opreg._core.schema_info import map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._lowering.tangents import op_jvp
from opreg._ops.basics import full
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.engine import op_vjp, propagate
from opreg._transforms.autograd.nodes import Junction, SavedTensor
from opreg._transforms.autograd.recompute import refuse_closed_over
from opreg._transforms.autograd.saved import keep_input, snapshot
from opreg._transforms.jvp import jvp
from opreg._transforms.jvp.rules import has_rule
from opreg.jax import _x64
from opreg.jax._callbacks import Results, is_eager
from opreg.jax._calls import Call, default_device, struct_of
from opreg.jax._effects import Effect
from opreg.jax._linear import linear_map, merged, with_tangents
from opreg.jax._opaque import call_in_order, call_opaque
from opreg.jax._ordering import in_order
from opreg.jax._steps import Step
from opreg.jax._transposes import refuse_effect

Function = Callable[[list[Tensor]], list[Tensor]]
Saved = dict[int, Tensor]  # By the place among a call's operands, or among its results.


def _with_blanks(likes: Results, saved: Saved, device: Device) -> list[Tensor]:
    return [
        saved[i] if i in saved else abstract_tensor(x.shape, x.dtype, device)
        for i, x in enumerate(likes)
    ]


def _outputs(call: Call, tensors: list[Any], results: Saved) -> list[Any]:
    """Those of the functional form, with the number that each saved one is."""
    numbers = {i: y.item() for i, y in results.items() if i not in call.tensor_results}
    return call.shaped(
        [y if i in call.tensor_results else numbers.get(i) for i, y in enumerate(tensors)]
    )


def _or_zeros(found: Tensor | None, like: Any, device: Device) -> Tensor:
    return full(like.shape, 0, like.dtype, device) if found is None else found


def run_backward(
    call: Call, operands: Saved, results: Saved, seeds: Saved, wanted: list[int]
) -> list[Tensor]:
    """The gradients of the `wanted` operands."""
    places, device = call.tensor_operands, next(iter(seeds.values())).device
    xs = _with_blanks(call.operands, operands, device)
    ys = _with_blanks(call.results, results, device)
    has_data = set(map(id, [*operands.values(), *results.values()]))

    # A saved output keeps its own edge too: JAX knows how that depends on the inputs.
    def kept(tensor: Tensor) -> SavedTensor:
        return keep_input(tensor) if id(tensor) in has_data else SavedTensor(tensor)

    given = call.filled(xs)
    refuse_closed_over(call.op, given, device, "JAX")
    values, outputs = map_leaves(kept, [given, _outputs(call, ys, results)], Tensor)
    gradients = {call.tensor_results.index(i): seed for i, seed in seeds.items()}
    found = op_vjp(call.op, values, outputs, gradients, [i in wanted for i in places], device)
    return [_or_zeros(found[places.index(i)], xs[i], device) for i in wanted]


def run_forward(
    call: Call, operands: Saved, results: Saved, tangents: Saved, wanted: list[int]
) -> list[Tensor]:
    """The tangents of the `wanted` results."""
    op, device = call.op, next(iter(tangents.values())).device
    xs = _with_blanks(call.operands, operands, device)
    if not has_rule(op):
        refuse_closed_over(op, call.filled(xs), device, "JAX")
    # Only what transposes a backward meets a blank, and it shows that one as not saved.
    values = call.filled([x if i in operands else SavedTensor(x) for i, x in enumerate(xs)])
    ys = [
        results[i] if i in results else _unsaved(call, i, device) for i in range(len(call.results))
    ]
    given = [tangents.get(i) for i in call.tensor_operands]
    found = op_jvp(op, values, _outputs(call, ys, results), given, device)
    return [_or_zeros(found[call.tensor_results.index(i)], call.results[i], device) for i in wanted]


def _unsaved(call: Call, at: int, device: Device) -> Tensor:
    like, impl = call.results[at], call.op._impl("Autograd")
    if impl is not None and impl.origin is not None:  # A backward in torch is handed them all.
        return full(like.shape, np.nan if like.dtype.kind == "f" else 0, like.dtype, device)
    tensor, output = abstract_tensor(like.shape, like.dtype, device), call.output_places()[at]
    tensor._unsaved = (
        f"the backward of {call.op.name} reads the data of output {output}, which was not saved. "
        f"Add {output} to `saves`."
    )
    return tensor


def call_differentiable(
    name: str,
    fn: Function,
    likes: Results,
    *operands: Any,
    effect: Effect = Effect.NONE,
    is_jvp: bool = False,
) -> list[Any]:
    """A function of Tensors, with floating results, on JAX's arrays."""
    is_ordered = effect is not Effect.NONE and not is_eager(operands)
    home = default_device() if is_ordered else CPU  # Such a callback gets NumPy arrays anywhere.

    def host(arrays: list[Any]) -> list[Any]:
        with setting(grad_enabled, None):
            tensors = [wrap(x, device_of_buffer(x)) for x in arrays]  # type: ignore[arg-type]
            if home is CPU:
                return [y._buffer for y in fn(tensors)]
            found = fn([hooks.driver.transfer(x, home) for x in tensors])
            return [hooks.driver.transfer(y, CPU)._buffer for y in found]

    step = Step(name, host, [*map(struct_of, operands)], likes, {})
    with _x64.once():
        if is_ordered:
            anywhere = effect is Effect.MAYBE
            results = in_order(lambda *xs: call_in_order(step, xs), operands, anywhere)
        else:
            results = call_opaque(step, operands)
    again: Any = partial(call_differentiable, name, fn, likes)
    if effect is not Effect.NONE:  # Reverse mode passes over a JVP, and takes the backward.
        again = None if is_jvp else partial(refuse_effect, name)
    return with_tangents(name, partial(_tangents, name, fn, likes), operands, results, again)


def _tangents(
    name: str, fn: Function, likes: Results, operands: Any, results: Any, tangents: list[Any]
) -> Sequence[Any]:
    count, wanted = len(operands), [i for i, each in enumerate(tangents) if each is not None]
    inputs = [struct_of(operands[i]) for i in wanted]

    def forward(residuals: list[Any], vectors: list[Any]) -> list[Any]:
        pushforward = partial(_pushforward, fn, count, wanted)
        return call_differentiable(name, pushforward, likes, *residuals, *vectors)

    def backward(residuals: list[Any], vectors: list[Any]) -> list[Any]:
        seeds = {i: vector for i, vector in enumerate(vectors) if vector is not None}
        pullback = partial(_pullback, fn, count, wanted, [*seeds])
        return call_differentiable(name, pullback, inputs, *residuals, *seeds.values())

    if not wanted:
        return [None] * len(results)
    return linear_map(name, forward, backward, operands, [tangents[i] for i in wanted], results)


def _pushforward(fn: Function, count: int, wanted: list[int], tensors: list[Tensor]) -> Any:
    xs = tensors[:count]
    primals = [xs[i] for i in wanted]
    return jvp(lambda *moved: fn(merged(xs, wanted, moved)), primals, tensors[count:])[1]


def _pullback(
    fn: Function, count: int, wanted: list[int], seeded: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    xs = tensors[:count]
    for i in wanted:
        edge, xs[i] = edge_of(xs[i]), snapshot(xs[i])
        xs[i]._edge = (Junction([edge]), 0)
    with setting(grad_enabled, True):
        ys = fn(xs)
    pairs = zip([edge_of(ys[i]) for i in seeded], tensors[count:], strict=True)
    seeds = [(edge, seed) for edge, seed in pairs if edge is not None]
    found = propagate(seeds, {xs[i]._edge for i in wanted})
    return [_or_zeros(found.get(xs[i]._edge), xs[i], xs[i].device) for i in wanted]
