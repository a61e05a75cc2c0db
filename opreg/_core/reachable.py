"""All that an op's impl may read through its closure, whatever the arguments."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

from opreg._C import OpBase
from opreg._core import registry
from opreg._core.namespaces import Namespace, Ops, Overloads
from opreg._core.stack import grad_enabled
from opreg._core.tensor import Tensor, needs_grad

if TYPE_CHECKING:
    from opreg._core.op import Op
    from opreg._pystate.reach import IsEnd
    from opreg._pystate.survey import Survey


def survey(
    op: Op, key: str = "Composite", given: Sequence[Any] = (), is_end: IsEnd | None = None
) -> Survey:
    """What the impl, the Composites of the ops that it reaches, and the objects `given` read."""
    from opreg._pystate.guards import Guards

    # The kernel of an op that a rule calls runs on each call, whether the rule is traced or not.
    is_opaque = _is_op if key in ("Autograd", "JVP", "Vmap") else None
    found = survey_of([op.original._python_of(key), *given], is_end, is_opaque)
    found.is_pure &= not any(_is_op(v) and v.effectful for v in (op, *found.objects))
    if op._leaf and key == "Composite":  # Its Tensors are lifted into the node's inputs.
        found.tensors = []
        found.guards = Guards(g for g in found.guards if type(g.value) is not Tensor)
    return found


def survey_of(
    roots: Sequence[Any], is_end: IsEnd | None = None, is_opaque: IsEnd | None = None
) -> Survey:
    from opreg._pystate.survey import Survey

    return Survey(roots, _inside, is_end, is_opaque)


def _is_op(value: Any) -> TypeGuard[Op]:
    return isinstance(value, OpBase)  # `op.py` imports this module, so `Op` is out of reach.


def _inside(value: Any, names: Collection[str]) -> list[Any]:
    if _is_op(value):
        return [] if value._builtin else [value.original._python_of("Composite")]
    if type(value) in (Ops, Namespace, Overloads) or value is registry.lookup:
        ops = (op for op in registry.all_ops() if not op._builtin)
        return [op for op in ops if op.name in names or op.schema.name.split("::")[1] in names]
    if type(value).__module__.startswith("opreg.") and hasattr(type(value), "user_functions"):
        return list(value.user_functions())  # Of an impl that stands for those.
    if type(value).__module__.startswith("opreg.") and hasattr(type(value), "parameter_of"):
        return [*value.parameters, *{node.op for node in value.nodes}]  # Of a Graph.
    return []


def reachable_from(op: Op, key: str = "Composite", is_end: IsEnd | None = None) -> Survey:
    """This costs a few guards, unless what the impl can reach has changed."""
    found: Survey | None
    epoch, found = op._cache.get((survey, key, is_end), (None, None))
    if found is None or epoch != registry.changes.count or found.guards.failure():
        found = survey(op, key, is_end=is_end)
        op._cache[survey, key, is_end] = registry.changes.count, found
    return found


def may_hide_gradient(op: Op) -> bool:
    """Whether the tape is on, and the Composite can reach a Tensor that needs a gradient."""
    if not grad_enabled.get():
        return False
    tensors = reachable_from(op).tensors
    return any(map(needs_grad, tensors)) if tensors else False
