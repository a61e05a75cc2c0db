"""A call of an op under torch.func, or on the dual tensors of `torch.autograd.forward_ad`.

See "The levels of torch.func" in `_primitives.py`.
"""

from __future__ import annotations

import functools
import itertools
from functools import partial
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.stack import setting
from opreg._errors import UnsupportedError
from opreg.torch import _private
from opreg.torch._autocast import call_cast, rules_in_force
from opreg.torch._batching import call_op, torch_rule_of
from opreg.torch._caches import note_call
from opreg.torch._eager import open_composite
from opreg.torch._op_calls import OpCall
from opreg.torch._primitives import unbatched
from opreg.torch._private import Level
from opreg.torch._storages import torch_tensors, writes_overlap
from opreg.torch._sums import Sum, elements_of, summing
from opreg.torch._values import call_with, check_writable, packed_results
from opreg.torch._vmap import call_batched, call_summed, repeats


def has_other_rule(target: Any) -> bool:
    """Whether the call is one of `torch.vmap`, for which someone has a kernel on the torch op."""
    is_vmap = _private.in_functorch() and Level().kind == "vmap"
    return is_vmap and _private.has_kernel(
        target, "FuncTorchBatched", "FuncTorchBatchedDecomposition"
    )


def call_transformed(op: Op, values: list[Any]) -> Any:
    """What the op returns."""
    if rules := rules_in_force(op, values):  # The levels come before autocast's dispatch keys.
        return call_cast(op, values, rules, call_transformed)
    info, values = info_of(op), elements_of(values) if summing.get() else values
    level = Level() if _private.in_functorch() else None
    is_vmap = level is not None and level.kind == "vmap"
    if torch.compiler.is_compiling():  # The op's fake may never run.
        note_call(op, map_leaves(_private.unwrapped, values, torch.Tensor), [])
    if "Composite" in op._declared and _may_open(op, is_vmap):
        result = open_composite(op, values, torch_tensors(values, info.tensor_at))
        if result is not NotImplemented:
            return result
    if info.written_at:
        _check_writes(op, values)
    if level is None or not is_vmap:
        call = OpCall(op, values)
        return packed_results(op, values, call.writing(values, partial(call.at, level)))
    inner, batch = unbatched(level, values)
    if (rule := torch_rule_of(op)) is not None:
        if any(batch.flags):
            return rule.at(level, values)
    elif repeats(op, batch):
        if level.number in summing.get() and (sums := _with_sums(op, values, level)) is not None:
            return info.pack(sums)
        with level:
            outputs = call_batched(op, inner, batch)
        return packed_results(op, values, map_leaves(level.wrap, outputs, torch.Tensor))
    with level:
        return call_with(op, values)


def _with_sums(op: Op, values: list[Any], level: Level) -> list[Any] | None:
    inner, batch = unbatched(level, values)
    with level:
        if (found := call_summed(op, inner, batch)) is None:
            return None
    outputs, merge = found
    positions = itertools.count()

    @functools.cache
    def looped() -> list[torch.Tensor]:
        with setting(summing, ()):
            return leaves(call_op(op, values), torch.Tensor)

    def result(at: int, tensor: torch.Tensor) -> torch.Tensor:
        position = next(positions)
        return (
            Sum(tensor, lambda: looped()[position]) if merge.is_summed(at) else level.wrap(tensor)
        )

    return [map_leaves(partial(result, at), y, torch.Tensor) for at, y in enumerate(outputs)]


def _may_open(op: Op, is_vmap: bool) -> bool:
    """Whether the Composite's own ops would keep each rule that the op has."""
    repeats = op.effectful and "vmap" in _private.kinds_of_levels()
    return not ("JVP" in op._declared or (is_vmap and "Vmap" in op._declared) or repeats)


def _check_writes(op: Op, values: list[Any]) -> None:
    info = info_of(op)
    stored = map_leaves(partial(_private.unwrapped, keeps_views=True), values, torch.Tensor)
    check_writable(op, info, stored)
    if writes_overlap(info, stored):
        raise UnsupportedError(
            f"{op.name}: torch.func and forward mode cannot take a call whose written arguments "
            "overlap others. Pass a clone() of what is only read."
        )
    for role, declared in zip(info.returns, op.schema.returns, strict=False):
        is_list = [isinstance(values[i], list) for i in role.sources]
        if role.kind == "written" and is_list != [declared.type.kind == "List"]:
            raise UnsupportedError(
                f"torch.func and forward mode cannot take {op.name}, as its schema does not say "
                "which written tensor it returns. Let it return nothing."
            )
