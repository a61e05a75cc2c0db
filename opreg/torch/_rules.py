"""An Autograd, JVP or Vmap impl in torch, for opreg's own Tensors.

Those may be traced, batched or on the tape, so the impl runs as the kernel of one opaque op. Its
argument `call` is the impl's arguments, with a number for each tensor. `_seen_through.py` spares
some backwards that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np
import torch

from opreg._core import Op, Tensor, abstract_like, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT
from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, leaves, map_leaves, map_tensors, tensors_in
from opreg._core.sites import Site
from opreg._core.stack import current_tracer
from opreg._errors import MissingKernelError
from opreg._ops.basics import full
from opreg._ops.writes import assign
from opreg._schema import parse_schema
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.recompute import changed_since_forward
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch._arrays import torch_dtype
from opreg.torch._backwards import (
    Context,
    by_tape,
    gradients,
    not_differentiable,
    pull_back,
)
from opreg.torch._batching import call_op, run_vmap_impl
from opreg.torch._linearity import nonlinearity
from opreg.torch._packing import op_of, token_of
from opreg.torch._primitives import Batch, elements, stacked
from opreg.torch._pushforwards import tangents_by_impl
from opreg.torch._reading import effectful_op_in, has_effects, hides_derivative
from opreg.torch._seen_through import seen_through
from opreg.torch._tracing import try_on_fakes
from opreg.torch._unsaved import Unsaved
from opreg.torch._values import in_torch

# `derivatives` has, for each time that the rule is differentiated, how many tensors it took.
_SCHEMA: Final = "(str op, str key, Any call, Any likes, int[] derivatives, Tensor[] x) -> Tensor[]"
_LINEARITY: Final = "linearity"  # In place of a key, it asks `is_nonlinear`.
_ops: dict[bool, Op] = {}  # By whether the rule has effects.


def define_ops() -> None:
    for has_effect, name in ((False, "torch_rule"), (True, "torch_rule_in_order")):
        schema = parse_schema(f"opreg::{name}{_SCHEMA}")
        op = _ops[has_effect] = add_definition(schema, Site(""), effectful=has_effect)
        op._is_ours = op._is_rule = True
        kernel = Impl(DEFAULT, _kernel)
        kernel.arrays = "torch"
        backward = Impl("Autograd", partial(_backward, op), ("x", 0))
        op._install([kernel, Impl("Abstract", _abstract), backward])


class _Call:
    """Collects the tensors of one call of a rule."""

    def __init__(self, op: Op, key: str) -> None:
        self.op, self.key = op, key
        self.tensors: list[Tensor] = []

    def numbered(self, values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        def number(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            if tensor._unsaved is not None:
                return tensor.shape, tensor.dtype, tensor._unsaved
            self.tensors.append(tensor)
            return len(self.tensors) - 1

        return [
            None if value is None else wrap_typed(value, type, number)
            for value, type in zip(values, types, strict=True)
        ]

    def context(self, ctx: Any) -> list[Any]:
        info = info_of(self.op)
        values = self.numbered([getattr(ctx.inputs, name) for name in info.names], info.types)
        outputs = self.numbered(ctx.outputs[:], _output_types(self.op))
        return [values, outputs, [bool(want) for want in ctx._wanted]]

    def run(self, call: list[Any], likes: Sequence[Any] | None) -> list[Tensor]:
        impl: Any = self.op._impl(self.key)
        rule = _ops[has_effects(self.op, impl.declared.key)]
        shapes = likes and [(like.shape, like.dtype) for like in likes]
        return rule(token_of(self.op), self.key, call, shapes, [], self.tensors)  # type: ignore[no-any-return]


def _output_types(op: Op) -> list[Any]:
    return [result.type for result in op.functional.schema.returns]


def _as_backward(op: Op, impl: Impl) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: Any) -> dict[str, Any]:
        if (seen := ctx._node.seen) is not None and (what := seen.change()) is not None:
            raise changed_since_forward(op, what)
        info, call = info_of(op), _Call(op, "Autograd")
        values = {info.names[i]: getattr(ctx.inputs, info.names[i]) for i in info.tensor_at}
        pairs = zip(tensors_in([*values.values()]), ctx._wanted, strict=False)
        likes = [tensor for tensor, want in pairs if want]
        arguments = [*call.context(ctx), call.numbered(grads, _output_types(op))]
        found, wanted = iter(_gradients(call, arguments, likes)), iter(ctx._wanted)
        return map_leaves(lambda _: next(found) if next(wanted) else None, values, Tensor)  # type: ignore[no-any-return]

    return backward


def _gradients(call: _Call, arguments: list[Any], likes: list[Tensor]) -> list[Tensor]:
    op, impl = call.op, call.op._impl("Autograd")
    if current_tracer() is not None and impl is not None and impl.declared.key == "Autograd":
        found = seen_through(op, partial(_wanted_gradients, op), arguments, call.tensors)
        if found is not None:
            return [
                full(x.shape, 0, x.dtype, x.device) if gradient is None else gradient
                for gradient, x in zip(found, likes, strict=True)
            ]
    return call.run(arguments, likes)


def _as_jvp(op: Op, impl: Impl) -> Callable[..., Any]:
    def jvp(ctx: Any, *tangents: Any) -> Any:
        info, call, outputs = info_of(op), _Call(op, "JVP"), ctx.outputs[:]
        types = [info.types[i] for i in info.tensor_at]
        arguments = [*call.context(ctx), call.numbered(tangents, types)]
        found = iter(call.run(arguments, [y for y in tensors_in(outputs) if carries_grad(y.dtype)]))
        results = [
            map_tensors(lambda y: next(found) if carries_grad(y.dtype) else None, output)
            for output in outputs
        ]
        return results[0] if len(results) == 1 else tuple(results)

    return jvp


def _as_vmap(op: Op, impl: Impl) -> Callable[..., Any]:
    def vmap(ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        info, call = info_of(op), _Call(op, "Vmap")
        if any(result.type.kind != "Tensor" for result in op.schema.returns) or info.has_views:
            return NotImplemented  # The op's results cannot be told apart in one list.
        values = info.join(args, kwargs)
        flags = [getattr(ctx.batched, name, False) for name in info.names]
        arguments = [call.numbered(values, info.types), ctx.size, flags]
        found = iter(call.run(arguments, _batch_like(op, values, flags, ctx.size)))
        results = [
            values[role.sources[0]] if role.kind == "written" else next(found)
            for role in info.returns
        ]
        for tensor in tensors_in([values[i] for i in info.written_at]):
            assign(tensor, next(found))
        return info.pack(results)

    return vmap


def _batch_like(op: Op, values: list[Any], flags: list[Any], size: Any) -> list[Tensor] | None:
    """The outputs of a batched call, by those of one element. None if the op does not tell."""
    info = info_of(op)
    is_batched = iter(
        [f for i in info.tensor_at if values[i] is not None for f in leaves(flags[i], bool)]
    )
    element = map_tensors(
        lambda t: abstract_tensor(t.shape[1:], t.dtype) if next(is_batched) else abstract_like(t),
        values,
    )
    try:
        results, _ = infer(op, info, element, tensors_in(values)[0]._device)
    except MissingKernelError:
        return None
    outputs = tensors_in(functional_outputs(info, element, info.pack(results)))
    return [abstract_tensor((size, *y.shape), y.dtype) for y in outputs]


RULES: Final = {"Autograd": _as_backward, "JVP": _as_jvp, "Vmap": _as_vmap}


def effect_in(values: list[Any]) -> str:
    """Of a call of the op, the name of an effectful op that its rule may call, or nothing."""
    op = op_of(values[0])
    impl: Any = op._impl(values[1])
    return effectful_op_in(op, impl.key)


def is_nonlinear(values: list[Any], flags: list[bool]) -> Tensor:
    """Of a call of the op, as a function of the tensors that `flags` marks. It is 0-d."""
    op, key, call, likes, derivatives, x = values
    question = [key, call, likes, derivatives, flags]
    return _ops[False](op, _LINEARITY, question, [((), np.dtype(bool))], [], x)[0]  # type: ignore[no-any-return]


# The op's own impls.


def _abstract(op: str, key: str, call: Any, likes: Any, derivatives: Any, x: Any) -> Any:
    if derivatives:
        return [abstract_like(tensor) for tensor in x[: derivatives[-1]]]
    if likes is None:
        raise MissingKernelError(f"{op_of(op).name} has no Abstract impl, so no graph can hold it.")
    return [abstract_tensor(shape, dtype) for shape, dtype in likes]


def _backward(rule: Op, ctx: Any, grads: list[Any]) -> list[Tensor]:
    given = ctx.inputs
    present = [
        y if grad is None else grad
        for y, grad in zip(ctx.outputs[0], grads, strict=True)
        if carries_grad(y.dtype)
    ]
    derivatives = [*given.derivatives, len(given.x)]
    return rule(given.op, given.key, given.call, given.likes, derivatives, [*given.x, *present])  # type: ignore[no-any-return]


def _kernel(op: str, key: str, call: Any, likes: Any, derivatives: Any, x: Any) -> Any:
    target = op_of(op)
    if key == _LINEARITY:
        return [torch.tensor(_is_nonlinear(target, x, *call), device=x[0].device)]
    impl: Any = target._impl(key)
    function = partial(_RUN[key], target, call, likes)
    if derivatives and (
        hides_derivative(target, impl.key)
        or not try_on_fakes(target, impl.key, function, x[: derivatives[0]]).traces
    ):
        raise not_differentiable(target, key)
    for count in derivatives:
        function = partial(_derivative, function, count)
    # A rule in torch may work in place, as on PyTorch's tape, and opreg's arrays are not its own.
    return function([tensor.clone() for tensor in x])


def _is_nonlinear(
    op: Op, x: list[Any], key: str, call: Any, likes: Any, derivatives: Any, flags: list[bool]
) -> bool:
    if derivatives and not any(flags[: derivatives[-1]]):
        return False  # PyTorch's own gradients are linear in those that it is given.
    function, found = partial(_RUN[key], op, call, likes), []
    for count in derivatives:
        function = partial(_derivative, function, count)
    impl: Any = op._impl(key)
    try_on_fakes(op, impl.key, lambda fakes: found.append(nonlinearity(function, fakes, flags)), x)
    return found != [""] and impl.key != "Composite"


def _derivative(function: Callable[..., Any], count: int, tensors: list[torch.Tensor]) -> Any:
    floating = [tensor.is_floating_point() for tensor in tensors[:count]]
    with by_tape(tensors[:count], floating) as (inputs, varied, create_graph):
        outputs = [y for y in function(inputs) if y.is_floating_point()]
        found = pull_back(zip(outputs, tensors[count:], strict=True), varied, create_graph)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def _restored(values: Any, types: Sequence[Any], tensors: list[torch.Tensor]) -> list[Any]:
    def find(entry: Any) -> Any:
        if entry is None or isinstance(entry, int):
            return entry if entry is None else tensors[entry]
        shape, dtype, why = entry
        return Unsaved(torch.Size(shape), torch_dtype(dtype), tensors[0].device, why)

    return [
        None if value is None else wrap_typed(value, type, find)
        for value, type in zip(values, types, strict=True)
    ]


def _context(op: Op, call: Any, tensors: list[torch.Tensor]) -> Context:
    values = in_torch(op, _restored(call[0], info_of(op).types, tensors))
    return Context(op, values, _restored(call[1], _output_types(op), tensors), call[2])


def _or_zeros(found: Any, like: Any) -> torch.Tensor:
    return like.new_zeros(like.shape) if found is None else found.to(like.dtype)  # type: ignore[no-any-return]


def _run_backward(op: Op, call: Any, likes: Any, tensors: list[torch.Tensor]) -> Any:
    ctx = _context(op, call, tensors)
    found = gradients(ctx, _restored(call[3], _output_types(op), tensors))
    trios = zip(found, leaves(ctx._values, torch.Tensor), ctx._wanted, strict=False)
    return [_or_zeros(gradient, like) for gradient, like, want in trios if want]


def _wanted_gradients(op: Op, call: Any, tensors: list[torch.Tensor]) -> list[Any]:
    ctx = _context(op, call, tensors)
    found = gradients(ctx, _restored(call[3], _output_types(op), tensors))
    return [*itertools.compress(found, ctx._wanted)]


def _run_jvp(op: Op, call: Any, likes: Any, tensors: list[torch.Tensor]) -> Any:
    info, ctx = info_of(op), _context(op, call, tensors)
    return tangents_by_impl(
        ctx, _restored(call[3], [info.types[i] for i in info.tensor_at], tensors)
    )


def _run_vmap(op: Op, call: Any, likes: Any, tensors: list[torch.Tensor]) -> Any:
    info, (numbered, size, flags) = info_of(op), call
    values = list(in_torch(op, _restored(numbered, info.types, tensors)))
    for i in info.written_at:
        values[i] = map_leaves(torch.clone, values[i], torch.Tensor)
    own = [flags[i] for i in info.tensor_at if values[i] is not None]
    batch = Batch(size, leaves(own, bool), "different")
    outputs = run_vmap_impl(op, values, size, batch.flags)
    if outputs is NotImplemented:
        outputs = stacked(op, [call_op(op, row) for row in elements(values, batch)])
    return leaves(outputs, torch.Tensor)


_RUN: Final = {"Autograd": _run_backward, "JVP": _run_jvp, "Vmap": _run_vmap}
