"""Casts an op's arguments under `torch.autocast`: by `register_autocast`, or else by `autocast=`.

An argument that is written or viewed is never cast, as writes would go to the copy. Once the
others are, the op runs with that autocast off.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg.torch import _private

Rule = str | torch.dtype

# Whether an op is running whose rule has turned the caller's autocast off.
is_paused: Final = contextvars.ContextVar("opreg autocast is paused", default=False)


def rules_of(op: Op) -> dict[str, Rule]:
    """By device type."""
    casts = getattr(vars(op).get("_bridge"), "casts", {})
    return dict.fromkeys(_private.AUTOCAST_DEVICES, op._autocast) | casts if op._autocast else casts


def rules_in_force(op: Op, values: list[Any]) -> dict[str, Rule]:
    """Those for the call's devices on which autocast is on."""
    if not (rules := rules_of(op)):
        return rules
    types = {tensor.device.type for tensor in leaves(values, torch.Tensor)}
    return {t: rules[t] for t in types if t in rules and torch.is_autocast_enabled(t)}


def autocast_values(op: Op, values: list[Any]) -> list[Any]:
    """The values of a call, cast as autocast now demands. The same list if none is."""
    return _cast(op, values, rules_in_force(op, values))


def _cast(op: Op, values: list[Any], rules: dict[str, Rule]) -> list[Any]:
    if not rules:
        return values
    info = info_of(op)
    aliased = {*info.written_at, *(i for role in info.returns for i in role.sources)}
    places = [i for i in info.tensor_at if i not in aliased]
    eligible = {
        id(tensor): tensor
        for tensor in leaves([values[i] for i in places], torch.Tensor)
        if tensor.is_floating_point()
        and tensor.dtype is not torch.float64
        and tensor.device.type in rules
    }
    cast = {}
    for key, tensor in eligible.items():
        dtype = _dtype_for(rules[tensor.device.type], tensor, list(eligible.values()))
        if dtype is not tensor.dtype:
            cast[key] = tensor.to(dtype)
    if not cast:
        return values
    return [
        map_leaves(lambda t: cast.get(id(t), t), value, torch.Tensor) if i in places else value
        for i, value in enumerate(values)
    ]


def _dtype_for(rule: Rule, tensor: torch.Tensor, eligible: list[torch.Tensor]) -> torch.dtype:
    if isinstance(rule, torch.dtype):
        return rule
    if rule == "low":
        return torch.get_autocast_dtype(tensor.device.type)
    if rule == "widest":
        size = max(each.itemsize for each in eligible)
        widest = {each.dtype for each in eligible if each.itemsize == size}
        if len(widest) == 1:  # Neither of float16 and bfloat16 holds the other.
            return widest.pop()
    return torch.float32


@contextlib.contextmanager
def casting(op: Op, values: list[Any], rules: dict[str, Rule]) -> Iterator[list[Any]]:
    """Gives the values as cast. The block runs the op on them."""
    token = is_paused.set(True)
    try:
        with _private.without_autocast_on(rules):
            yield _cast(op, values, rules)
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
    names = info_of(op).names[len(args) :]
    values = [*args, *map(kwargs.get, names)]
    rules = rules_in_force(op, values)  # There may be none, as a packed form outlives its op.
    with _private.without_autocast_on([device_type]), casting(op, values, rules) as values:
        by_name = dict(zip(names, values[len(args) :], strict=True))
        return target(*values[: len(args)], **{k: by_name.get(k, v) for k, v in kwargs.items()})
