"""Gradients under JAX. An op's backward runs in a callback, so it may be any NumPy code.

That callback is a pure function of Tensors, so opreg's own tape gives every higher derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opreg._core import Op, Tensor, abstract_tensor, is_floating, wrap
from opreg._core.device import device_of_buffer
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._errors import GradientError
from opreg._ops.basics import full
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.engine import op_vjp, propagate
from opreg._transforms.autograd.nodes import Junction, SavedTensor
from opreg._transforms.autograd.recompute import (
    changed_since_forward,
    recomputes,
    refuse_closed_over,
    seen_now,
)
from opreg._transforms.autograd.saved import keep_input, snapshot
from opreg._transforms.autograd.tape import saves_of
from opreg.jax._callbacks import Results, call_host
from opreg.jax._calls import Call, Operand
from opreg.jax._shards import varying_like

Function = Callable[[list[Tensor]], list[Tensor]]


def struct_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _floating(arrays: Sequence[Any]) -> list[int]:
    return [i for i, array in enumerate(arrays) if is_floating(array.dtype)]


def _spread(count: int, places: list[int], values: Sequence[Any]) -> tuple[Any, ...]:
    found = dict(zip(places, values, strict=True))
    return tuple(found.get(i) for i in range(count))


def guarded_operands(call: Call) -> list[Any]:
    """The operands. A backward gives nothing for a number, which JAX would take for a zero."""

    def refuse(*_: Any) -> Any:
        raise GradientError(
            f"a gradient must pass through a number that {call.op.name} takes, and only its "
            "tensors have one. Make that argument a Tensor, or use jax.lax.stop_gradient."
        )

    constant: Any = jax.custom_jvp(lambda x: x)
    constant.defjvp(refuse)
    pairs = zip(call.operands, leaves(call.values, Operand), strict=True)
    return [
        constant(x) if place.is_number and is_floating(x.dtype) and call.results else x
        for x, place in pairs
    ]


def with_gradient(call: Call, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` with the op's backward as its gradient.

    It takes the call's operands and, if the op is effectful and so has run already, its results.
    """
    op, info = call.op, call.info
    impl = op._impl("Autograd")
    saves = saves_of(op, info, impl)
    places = leaves(call.values, Operand)
    named = leaves(
        [v for name, v in zip(info.names, call.values, strict=False) if name in saves], Operand
    )
    inputs = [p.index for p in places if p.is_number or p in named]
    positions = call.shaped(range(len(call.results)))
    outputs = leaves([p for i, p in enumerate(positions) if i in saves], int)
    likes = [struct_of(x) for x in call.operands]
    wanted = [i for i in _floating(likes) if not places[i].is_number]
    seeded = _floating(call.results)
    is_recomputed = recomputes(op) and bool(seeded)

    def pullback(tensors: list[Tensor]) -> list[Tensor]:
        feed = iter(tensors)
        xs = _with_blanks(likes, {i: next(feed) for i in inputs}, tensors[0].device)
        ys = _with_blanks(call.results, {i: next(feed) for i in outputs}, tensors[0].device)
        if is_recomputed and next(feed).item() != _serial(op):
            raise changed_since_forward(op, "Python state or an array through its closure")
        return _run_backward(call, impl, xs, ys, dict(zip(seeded, feed, strict=True)), wanted)

    def backward(saved: list[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        _check_differentiable(call, impl)
        operands = [*saved, *[cotangents[i] for i in seeded]]
        results = [likes[i] for i in wanted] if seeded else []
        gradients = _differentiable(pullback, results)(*operands) if results else []
        count = len(likes) + len(call.results) * op.effectful
        return _spread(count, wanted if results else [], gradients)

    def forward_and_save(*operands: Any) -> tuple[Any, list[Any]]:
        results: Any = function(*operands)  # Not `forward`, or second derivatives would fail.
        saved = [*[operands[i] for i in inputs], *[results[i] for i in outputs]]
        return results, [*saved, _serial_after(op, results[0])] if is_recomputed else saved

    function: Any = jax.custom_vjp(forward)
    function.defvjp(forward_and_save, backward)
    return function  # type: ignore[no-any-return]


def _serial(op: Op) -> int:
    """A number for the present state of all that the Composite can read."""
    seen = seen_now(op)
    return 0 if seen is None else seen.serial % 2**31


def _serial_after(op: Op, result: Any) -> Any:
    """`_serial` in each run of the forward. Reading a result makes it wait for that."""
    operands = [jax.lax.stop_gradient(result).ravel()[:1]]
    like = jax.ShapeDtypeStruct((), np.int32)
    found = call_host(lambda _: [np.int32(_serial(op))], operands, [like], {})
    return varying_like(found, operands)[0]


def _check_differentiable(call: Call, impl: Any) -> None:
    op = call.op
    if any(x.dtype.kind == "c" for x in (*call.operands, *call.results)):
        raise GradientError(f"under JAX, no backward can pass through {op.name} on complex values")
    if impl is None and (op._impl("Composite") is None or op.effectful):
        raise GradientError(
            f"a backward must pass through {op.name}, which has no Autograd impl. Register one "
            f'with @opreg.impl("{op.name}", "Autograd"), or use jax.lax.stop_gradient.'
        )


def _with_blanks(likes: Results, saved: dict[int, Tensor], device: Any) -> list[Tensor]:
    return [
        saved[i] if i in saved else abstract_tensor(x.shape, x.dtype, device)
        for i, x in enumerate(likes)
    ]


def _run_backward(
    call: Call,
    impl: Any,
    xs: list[Tensor],
    ys: list[Tensor],
    seeds: dict[int, Tensor],
    wanted: list[int],
) -> list[Tensor]:
    """The gradients of the `wanted` operands, by the Autograd impl."""
    places = [p.index for p in leaves(call.values, Operand) if not p.is_number]
    device = next(iter(seeds.values())).device

    # A saved output keeps its own edge too: JAX knows how that depends on the inputs.
    def kept(tensor: Tensor) -> SavedTensor:
        return SavedTensor(tensor) if tensor._buffer is None else keep_input(tensor)

    def number(tensor: Tensor) -> Any:
        return None if tensor._buffer is None else tensor.item()

    given = call.filled(xs)
    refuse_closed_over(call.op, given, device, "JAX")
    values = map_leaves(kept, given, Tensor)
    outputs = []
    flat: dict[int, int] = {}
    for output, is_number in zip(call.shaped(ys), call.is_number, strict=True):
        for tensor in () if is_number else leaves(output, Tensor):
            flat[id(tensor)] = len(flat)
        outputs.append(map_leaves(number if is_number else kept, output, Tensor))
    gradients = {flat[id(ys[i])]: seed for i, seed in seeds.items() if id(ys[i]) in flat}
    found = op_vjp(call.op, values, outputs, gradients, [i in wanted for i in places], device)
    pairs = dict(zip(places, found, strict=True))
    return [
        full(xs[i].shape, 0, xs[i].dtype, device) if (g := pairs.get(i)) is None else g
        for i in wanted
    ]


def _gradients(seeds: Any, targets: list[Any], likes: list[Tensor]) -> list[Tensor]:
    found = propagate(seeds, set(targets))
    return [
        found[edge] if edge in found else full(x.shape, 0, x.dtype, x.device)
        for edge, x in zip(targets, likes, strict=True)
    ]


def _differentiable(fn: Function, results: Results) -> Callable[..., Any]:
    """A pure function of Tensors as a JAX function that can be differentiated again."""

    def host(arrays: list[Any]) -> list[Any]:
        with setting(grad_enabled, None):
            return [y._buffer for y in fn([wrap(x, device_of_buffer(x)) for x in arrays])]  # type: ignore[arg-type]

    def forward(*operands: Any) -> Any:
        return varying_like(call_host(host, operands, results, {}), operands)

    def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        wanted = _floating(operands)
        pullback = _pullback_of(fn, len(operands), wanted)
        gradient = _differentiable(pullback, [struct_of(operands[i]) for i in wanted])
        return _spread(len(operands), wanted, gradient(*operands, *cotangents))

    function: Any = jax.custom_vjp(forward)
    function.defvjp(lambda *operands: (function(*operands), operands), backward)
    return function  # type: ignore[no-any-return]


def _pullback_of(fn: Function, count: int, wanted: list[int]) -> Function:
    def pullback(tensors: list[Tensor]) -> list[Tensor]:
        xs = tensors[:count]
        for i in wanted:
            edge, xs[i] = edge_of(xs[i]), snapshot(xs[i])
            xs[i]._edge = (Junction([edge]), 0)
        with setting(grad_enabled, True):
            ys = fn(xs)
        pairs = zip(map(edge_of, ys), tensors[count:], strict=True)
        seeds = [(edge, seed) for edge, seed in pairs if edge is not None]
        return _gradients(seeds, [xs[i]._edge for i in wanted], [xs[i] for i in wanted])

    return pullback
