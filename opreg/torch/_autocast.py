"""Casts an op's arguments under `torch.autocast`: by `register_autocast`, or else by `autocast=`.

An argument that is written or viewed is never cast, as writes would go to the copy. Once the
others are, the op runs with that autocast off.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg.torch import _private
from opreg.torch._values import call_as_given, values_as_given

Rule = str | torch.dtype

_POLICIES: Final[dict[str | None, dict[str, Rule]]] = {
    policy: dict.fromkeys(_private.AUTOCAST_DEVICES, policy) if policy else {}
    for policy in ("low", "float32", "widest", None)
}
# Whether an op is running whose rule has turned the caller's autocast off.
is_paused: Final = contextvars.ContextVar("opreg autocast is paused", default=False)


def rules_of(op: Op) -> dict[str, Rule]:
    """By device type."""
    casts = getattr(vars(op).get("_bridge"), "casts", {})
    policy = _POLICIES[op._autocast]
    return policy | casts if casts else policy


def rules_in_force(op: Op, values: list[Any]) -> dict[str, Rule]:
    """Those for the call's devices on which autocast is on."""
    if not (rules := rules_of(op)):
        return rules
    types = {*map(_device_type, leaves(values, torch.Tensor))}
    return {t: rules[t] for t in types if t in rules and torch.is_autocast_enabled(t)}


def _device_type(tensor: torch.Tensor) -> str:
    """To ask the device is slow."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def autocast_values(op: Op, values: list[Any], rules: dict[str, Rule] | None = None) -> list[Any]:
    """The values of a call, cast by the rules in force. The same list if none is cast."""
    if not (rules := rules_in_force(op, values) if rules is None else rules):
        return values
    places = _places_of(op)
    eligible = {
        id(tensor): tensor
        for tensor in leaves([values[i] for i in places], torch.Tensor)
        if tensor.is_floating_point()
        and tensor.dtype is not torch.float64
        and _device_type(tensor) in rules
    }
    cast = {}
    for key, tensor in eligible.items():
        dtype = _dtype_for(rules, _device_type(tensor), eligible.values())
        if dtype is not tensor.dtype:
            cast[key] = tensor.to(dtype=dtype)
    if not cast:
        return values
    values = list(values)
    for i in places:
        values[i] = map_leaves(lambda t: cast.get(id(t), t), values[i], torch.Tensor)
    return values


def _places_of(op: Op) -> list[int]:
    if "torch casts" not in op._derived:
        info = info_of(op)
        aliased = {*info.written_at, *(i for role in info.returns for i in role.sources)}
        op._derived["torch casts"] = [i for i in info.tensor_at if i not in aliased]
    return op._derived["torch casts"]  # type: ignore[no-any-return]


def _dtype_for(
    rules: dict[str, Rule], device_type: str, eligible: Collection[torch.Tensor]
) -> torch.dtype:
    rule = rules[device_type]
    if isinstance(rule, torch.dtype):
        return rule
    if rule == "low":
        return torch.get_autocast_dtype(device_type)
    if rule == "widest":
        size = max(each.itemsize for each in eligible)
        widest = {each.dtype for each in eligible if each.itemsize == size}
        if len(widest) == 1:  # Neither of float16 and bfloat16 holds the other.
            return widest.pop()
    return torch.float32


def call_cast(
    op: Op, values: list[Any], rules: dict[str, Rule], run: Callable[[Op, list[Any]], Any]
) -> Any:
    """`run(op, values)` on the values as cast, with no autocast on the rules' devices."""
    values, token = autocast_values(op, values, rules), is_paused.set(True)
    try:
        with _private.without_autocast_on(rules):
            return run(op, values)
    finally:
        is_paused.reset(token)


def register_casts(
    library: Any, target: Any, device_type: str, current_op: Callable[[], Op]
) -> None:
    """For a torch op whose arguments begin as the op's do."""
    kernel = partial(_kernel, target, device_type, current_op)
    library.impl(target, kernel, _private.autocast_key(device_type))


@_private.untraced
def _kernel(target: Any, device_type: str, current_op: Any, /, *args: Any, **kwargs: Any) -> Any:
    op = current_op()
    values = values_as_given(op, args, kwargs)
    # A packed form outlives its op, so the op of today may have no rule.
    rules = rules_in_force(op, values)
    with _private.without_autocast_on([device_type]):
        return call_cast(op, values, rules, partial(call_as_given, target, args, kwargs))
