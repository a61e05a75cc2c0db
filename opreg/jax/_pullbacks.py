"""A backward that is not traced runs in a callback, so it may be any NumPy code.

That callback is a pure function of Tensors, so opreg's own tape gives every higher derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from opreg._core import Tensor, abstract_tensor, is_floating, wrap
from opreg._core.device import device_of_buffer
from opreg._core.schema_info import map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._ops.basics import full
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.engine import op_vjp, propagate
from opreg._transforms.autograd.nodes import Junction, SavedTensor
from opreg._transforms.autograd.recompute import refuse_closed_over
from opreg._transforms.autograd.saved import keep_input, snapshot
from opreg.jax._callbacks import Results, call_host
from opreg.jax._calls import Call, struct_of
from opreg.jax._linear import merged
from opreg.jax._shards import varying_like

Function = Callable[[list[Tensor]], list[Tensor]]


def _with_blanks(likes: Results, saved: dict[int, Tensor], device: Any) -> list[Tensor]:
    return [
        saved[i] if i in saved else abstract_tensor(x.shape, x.dtype, device)
        for i, x in enumerate(likes)
    ]


def run_backward(
    call: Call,
    operands: dict[int, Tensor],
    results: dict[int, Tensor],
    seeds: dict[int, Tensor],
    wanted: list[int],
) -> list[Tensor]:
    """The gradients of the `wanted` operands. Each dict has the saved Tensors, by place."""
    places, device = call.tensor_operands, next(iter(seeds.values())).device
    xs, ys = (
        _with_blanks(call.operands, operands, device),
        _with_blanks(call.results, results, device),
    )

    # A saved output keeps its own edge too: JAX knows how that depends on the inputs.
    def kept(tensor: Tensor) -> SavedTensor:
        return SavedTensor(tensor) if tensor._buffer is None else keep_input(tensor)

    def number(tensor: Tensor) -> Any:
        return None if tensor._buffer is None else tensor.item()

    given = call.filled(xs)
    refuse_closed_over(call.op, given, device, "JAX")
    values = map_leaves(kept, given, Tensor)
    outputs = call.shaped(
        [kept(y) if i in call.tensor_results else number(y) for i, y in enumerate(ys)]
    )
    gradients = {call.tensor_results.index(i): seed for i, seed in seeds.items()}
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


def differentiable(fn: Function, results: Results) -> Callable[..., Any]:
    """A pure function of Tensors as a JAX function that can be differentiated again."""

    def host(arrays: list[Any]) -> list[Any]:
        with setting(grad_enabled, None):
            return [y._buffer for y in fn([wrap(x, device_of_buffer(x)) for x in arrays])]  # type: ignore[arg-type]

    def forward(*operands: Any) -> Any:
        return varying_like(call_host(host, operands, results, {}), operands)

    def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        wanted = [i for i, x in enumerate(operands) if is_floating(x.dtype)]
        pullback = _pullback_of(fn, len(operands), wanted)
        gradient = differentiable(pullback, [struct_of(operands[i]) for i in wanted])
        return tuple(merged([None] * len(operands), wanted, gradient(*operands, *cotangents)))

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
