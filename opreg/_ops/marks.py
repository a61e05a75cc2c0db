"""`with_gradient`: what is left of a custom gradient once its op has been expanded."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg._core import Op, Tensor, abstract_like, call, define_builtin, needs_grad
from opreg._core.registry import find, lookup
from opreg._core.schema_info import info_of, map_leaves
from opreg._core.values import wrap_typed
from opreg._ops.basics import copy, copy_with_strides
from opreg._ops.views import with_batch


class MarkedCall(NamedTuple):
    """The `call` of a mark, which holds it as a plain tuple.

    The op goes by name, so that a saved graph runs without it. The arguments, and the outputs of
    the functional form, have a position in the mark's `inputs` or `outputs` for each tensor.
    """

    name: str
    arguments: list[Any] | None  # None if they overlapped, which no derivative may pass.
    results: list[Any]
    # For each `vmap` around the call, outermost first, which inputs have its axis. All outputs do.
    batched: tuple[tuple[bool, ...], ...] = ()

    @classmethod
    def of(cls, op: Op, values: Sequence[Any], outputs: Sequence[Any], kinds: Any) -> MarkedCall:
        """For a call of a pure op or a functional form, whose tensors are instances of `kinds`."""
        arguments, positions = list(values), itertools.count()
        overlaps = arguments.pop() if op._original is not None else None
        for i in info_of(op.original).tensor_at:
            arguments[i] = map_leaves(lambda _: next(positions), arguments[i], kinds)
        positions = itertools.count()
        results = map_leaves(lambda _: next(positions), list(outputs), kinds)
        return cls(op.original.name, None if overlaps else arguments, results)

    def plain(self) -> tuple[Any, ...]:
        return tuple(self) if self.batched else self[:3]

    @property
    def op(self) -> Op:
        return lookup(self.name)

    def has_only(self, key: str) -> bool:
        """Whether the op has an impl for `key`, and none for the other mode of differentiation."""
        op = find(self.name)
        return op is not None and op._impls.keys() & {"Autograd", "JVP"} == {key}

    def problem(self, *keys: str) -> str | None:
        """Why no derivative can pass, where an impl for any of `keys` would give one."""
        op = find(self.name)
        if op is None:
            why = "it is not defined. Import the module that defines it."
        elif self.arguments is None:
            why = "its written arguments overlap others. Pass copies that do not."
        elif op._impls.keys().isdisjoint(keys):
            why = f"that has no {keys[0]} impl here. Import the module that registers it."
        elif len(self.results) != len(op.functional.schema.returns) or (
            len(self.arguments) != len(op.schema.arguments) and not op.schema.is_vararg
        ):
            why = "its schema has changed. Capture and decompose again."
        else:
            return None
        return f"it stands for {self.name}, but {why}"

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """The op's arguments, with `inputs` in their places."""
        info, values = info_of(self.op), list(self.arguments or ())
        for i in info.tensor_at:
            values[i] = wrap_typed(values[i], info.types[i], inputs.__getitem__)
        return values

    def outputs(self, flat: Sequence[Any]) -> list[Any]:
        pairs = zip(self.results, self.op.functional.schema.returns, strict=True)
        return [wrap_typed(result, declared.type, flat.__getitem__) for result, declared in pairs]


def _vmap(ctx: Any, outputs: list[Tensor], inputs: list[Tensor], data: Any) -> Any:
    outputs = list(map(with_batch, outputs, ctx.batched.outputs, itertools.repeat(ctx.size)))
    if data is None:
        inputs = list(map(with_batch, inputs, ctx.batched.inputs, itertools.repeat(ctx.size)))
    else:
        marked = MarkedCall(*data)
        data = marked._replace(batched=(tuple(ctx.batched.inputs), *marked.batched)).plain()
    # The mark costs a copy, which is in vain where nothing can ask for a derivative.
    if any(tensor._owner is not None or needs_grad(tensor) for tensor in inputs):
        return call(WITH_GRADIENT, outputs, inputs, data)
    return outputs


WITH_GRADIENT = define_builtin(
    "prim::with_gradient(Tensor[] outputs, Tensor[] inputs, Any call) -> Tensor[]",
    cpu=lambda outputs, inputs, call: [copy_with_strides(x) for x in outputs],
    abstract=lambda outputs, inputs, call: [abstract_like(x) for x in outputs],
    tensor_rule=lambda outputs, inputs, call: [copy(x, "K") for x in outputs],
    vmap=_vmap,
)
WITH_GRADIENT.__doc__ = (
    "`outputs` as they are, marked with the gradient of `call` on `inputs`. With no `call`, each "
    "has the gradient of the input in its place. A device needs no kernel for it."
)
