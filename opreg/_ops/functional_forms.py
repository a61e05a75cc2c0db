"""The generated functional form of an op that writes.

It takes the op's arguments and returns its fresh results and views, then the new value of each
written argument. Where written arguments overlap others, that alone would lose the overlap. Such
a call passes the shared base in each of their places, and `views`: for each, its position among
the call's tensors, a number for its base, and its path. It returns the base's new value for each.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opreg._core import Op, Tensor, hooks
from opreg._core.definitions import make_op
from opreg._core.memory.views import Path, follow_array, follow_tensor
from opreg._core.registry import lock
from opreg._core.results import wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of
from opreg._core.stack import grad_enabled, setting
from opreg._ops import inverses  # noqa: F401  It gives `assign` its pure form.
from opreg._ops.basics import copy, copy_with_strides
from opreg._schema import Argument, Schema, Type

VIEWS = "_views"
Views = Sequence[tuple[int, int, Path]] | None


def functional_form(op: Op) -> Op:
    if not op.schema.is_mutable:
        return op
    with lock:
        form: Op | None = vars(op).get("_functional")
        if form is None:
            form = vars(op)["_functional"] = _generate(op)
    return form


def _generate(op: Op) -> Op:
    schema, info = op.schema, info_of(op)
    arguments = [a._with_marks(()) if a.is_mutable else a for a in schema.arguments]
    arguments.append(Argument(VIEWS, Type("Optional", (Type("Any"),)), (), None, kwarg_only=True))
    returns = []
    for declared, role in zip(schema.returns, info.returns, strict=False):
        if role.kind != "written":
            # A view of a written argument is one of a copy now, so it aliases no argument.
            is_view = role.kind == "view" and not set(role.sources) & set(info.written_at)
            returns.append(Argument("", declared.type, declared._marks if is_view else ()))
    returns += [Argument("", schema.arguments[i].type) for i in info.written_at]
    overload = f"{schema.overload}__functional" if schema.overload else "functional"
    form_schema = Schema(schema.name, overload, tuple(arguments), tuple(returns), schema.is_vararg)
    impls: dict[str, Any] = {
        "CPU": partial(_kernel, op),
        "Abstract": lambda *args, **kwargs: _expand(op, args, kwargs, _copy_tensor, follow_tensor),
    }
    if (pure_form := op._pure_form) is not None:
        impls["Composite"] = lambda *args, _views: pure_form(*args)
    form = make_op(form_schema, effectful=op.effectful, impls=impls)
    form._original = op
    form._tensor_rule = lambda *values: expand_functional(form, list(values))
    form.__doc__ = f"The functional form of {op.name}."
    return form


def map_call(
    fn: Callable[[int, Any, bool], Any], info: SchemaInfo, values: Sequence[Any]
) -> list[Any]:
    """The values with `fn(flat position, tensor, is_written)` in place of each tensor."""
    positions = itertools.count()
    mapped = list(values)
    for i in info.tensor_at:
        written = i in info.written_at
        mapped[i] = wrap_typed(values[i], info.types[i], lambda t: fn(next(positions), t, written))  # noqa: B023
    return mapped


def apply_form(
    op: Op,
    values: Sequence[Any],
    views: Views,
    copy: Callable[[Any], Any],
    follow: Callable[[Any, Path], Any],
    call: Callable[..., Any] | None = None,
) -> list[Any]:
    """The outputs of the form, from a call of `op` on a `copy` of each written argument.

    `call` makes that call in place of the op.
    """
    info = info_of(op)
    shared = {position: (group, path) for position, group, path in views or ()}
    bases: dict[int, Any] = {}

    def own(position: int, tensor: Any, written: bool) -> Any:
        if position not in shared:
            return copy(tensor) if written else tensor
        group = shared[position][0]
        if group not in bases:
            bases[group] = copy(tensor)
        return bases[group]

    owned = map_call(own, info, values)
    if shared:
        given = map_call(lambda i, t, _: follow(t, shared[i][1]) if i in shared else t, info, owned)
    args, kwargs = info.split(given if shared else owned)
    pairs = zip(info.unpack((call or op)(*args, **kwargs)), info.returns, strict=True)
    results = [result for result, role in pairs if role.kind != "written"]
    return results + [owned[i] for i in info.written_at]


def _expand(op: Op, args: Any, kwargs: dict[str, Any], copy: Any, follow: Any) -> Any:
    views = kwargs.pop(VIEWS)
    outputs = apply_form(op, info_of(op).join(args, kwargs), views, copy, follow)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return _expand(op, args, kwargs, copy_with_strides, follow_array)


def _copy_tensor(tensor: Tensor) -> Tensor:
    if grad_enabled.get():
        return copy(tensor, "strides")
    # A write under no_grad leaves its target's place on the tape as it is. An enclosing graph
    # knows no edges, so there the copy must be a call that passes the gradient on.
    with setting(grad_enabled, tensor._owner is not None or grad_enabled.get()):
        result = copy(tensor, "strides")
    result._edge = hooks.edge_of(tensor)
    return result


def expand_functional(form: Op, values: list[Any]) -> Any:
    """A call of a form on Tensors, as copies and a call of the original op."""
    args, kwargs = info_of(form).split(values)
    return _expand(form.original, args, kwargs, _copy_tensor, follow_tensor)


hooks.functional_form = functional_form
