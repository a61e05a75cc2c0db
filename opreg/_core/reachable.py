"""All that an op's Composite may read through its closure, whatever the arguments."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from opreg._core import hooks, registry
from opreg._core.namespaces import Namespace, Ops, Overloads
from opreg._core.op import Op
from opreg._core.state import grad_enabled
from opreg._core.tensor import Tensor, needs_grad
from opreg._pystate.survey import Survey


class Reachable(Survey):
    """It takes in the Composites of the ops that it finds, and the opaque arguments `given`."""

    def __init__(self, op: Op, given: Sequence[Any] = ()) -> None:
        self.epoch = registry.changes.count
        super().__init__([op, *given], _inside)
        self.tensors = [value for value in self.objects if type(value) is Tensor]
        self.is_pure &= not any(isinstance(v, Op) and v.effectful for v in self.objects)


def _inside(value: Any, names: Collection[str]) -> list[Any]:
    if isinstance(value, Op):
        impl = None if value._builtin else value.original._impl("Composite")
        return [] if impl is None else [impl.fn]
    if type(value) in (Ops, Namespace, Overloads) or value is registry.lookup:
        ops = (op for op in registry.all_ops() if not op._builtin)
        return [op for op in ops if op.name in names or op.schema.name.split("::")[1] in names]
    if type(value).__module__.startswith("opreg.") and hasattr(type(value), "parameter_of"):
        return [*value.parameters, *{node.op for node in value.nodes}]  # Of a Graph.
    return []


def reachable_from(op: Op) -> Reachable:
    """This costs a few guards, unless what the Composite can reach has changed."""
    found: Reachable | None = op._cache.get(Reachable)
    if found is None or found.epoch != registry.changes.count or found.guards.failure():
        found = op._cache[Reachable] = Reachable(op)
    return found


def may_hide_gradient(op: Op) -> bool:
    """Whether the tape is on, and the Composite can reach a Tensor that needs a gradient."""
    if not grad_enabled.get():
        return False
    tensors = reachable_from(op).tensors
    return any(map(needs_grad, tensors)) if tensors else False


hooks.may_hide_gradient = may_hide_gradient
