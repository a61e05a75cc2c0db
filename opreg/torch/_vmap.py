"""An op under `torch.vmap`: by its Vmap impl, its `axes`, its Composite, or else a loop.

Each function gives the outputs of the functional form, batch first, and makes the op's writes. One
that cannot serve gives NotImplemented.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.axes import Merge, merge_for
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import UnsupportedError
from opreg._lowering.tracing import DECLINES
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch import _private
from opreg.torch._batching import Vmapped, call_op, run_vmap_impl, vmap_in_torch
from opreg.torch._devices import main_device
from opreg.torch._fakes import fake_results
from opreg.torch._lowered import find_trace, run_composite, run_traced
from opreg.torch._mapped import Mapped
from opreg.torch._op_calls import OpCall, with_copies, write_back
from opreg.torch._opaque import Opaque
from opreg.torch._primitives import (
    Batch,
    each,
    elements,
    is_differentiated,
    replaced,
    stacked,
)
from opreg.torch._reading import draws, may_trace, reads_memory, works_in_place
from opreg.torch._results import checked_results
from opreg.torch._saved import numbered, outline
from opreg.torch._tracing import is_traced, try_on_fakes
from opreg.torch._values import checked, in_torch

# An outer vmap has no rule for `torch.moveaxis`.
_XP: Final = SimpleNamespace(
    moveaxis=torch.movedim, reshape=torch.reshape, broadcast_to=torch.Tensor.expand
)


def repeats(op: Op, batch: Batch) -> bool:
    """Whether the op must run for each element. It refuses a `randomness` that it cannot give."""
    info, is_batched = info_of(op), any(batch.flags)
    if op._arrays == "numpy" and op._impls is op._declared and not op.effectful:
        return is_batched
    if "torch draws" not in op._cache:
        is_seen = not isinstance(op, _private.CustomOpDef)  # PyTorch's rules hold for it.
        op._cache["torch draws"] = is_seen and draws(op, surely=True)
    if not (op.effectful or op._cache["torch draws"]) or not (info.returns or info.written_at):
        return is_batched
    if batch.randomness == "different" or (batch.randomness == "same" and not is_batched):
        return batch.randomness == "different"
    choices = '"different"' if is_batched else '"different" or "same"'
    raise UnsupportedError(
        f"{op.name} draws random numbers or has another effect, and in this call torch.vmap can "
        f"only give it randomness={choices}. Pass that, or call it outside the vmap."
    )


def call_batched(op: Op, values: list[Any], batch: Batch) -> list[Any]:
    info = info_of(op)
    if info.written_at:
        _check_written(op, values, batch)
    if not any(batch.flags):
        return _looped(op, values, batch)
    if not is_differentiated(leaves(values, torch.Tensor)):
        return _by_rules(op, values, batch)
    has_rule = info.has_views or "Vmap" in op._declared or "Composite" in op._declared
    if not (has_rule or _merge(op, values, batch)):
        return _looped(op, values, batch)
    call = OpCall(op, values)
    mapped = Mapped(call, batch, lambda given: _by_rules(op, with_copies(op, given), batch))
    return call.writing(values, mapped)


def _check_written(op: Op, values: list[Any], batch: Batch) -> None:
    info, flags = info_of(op), replaced(values, batch.flags)
    for i in info.written_at:
        if not all(leaves(flags[i], bool)):
            raise UnsupportedError(
                f"torch.vmap cannot map {op.name}: it writes {info.names[i]!r}, which is one "
                "tensor for the whole batch. Map over that too."
            )


def _by_rules(op: Op, values: list[Any], batch: Batch) -> list[Any]:
    if info_of(op).has_views:
        return each(OpCall(op, values).run, values, batch)  # type: ignore[no-any-return]
    outputs = _by_impl(op, values, batch) if "Vmap" in op._declared else NotImplemented
    if outputs is NotImplemented and (merge := _merge(op, values, batch)) is not None:
        return _merged(op, values, merge)
    if outputs is NotImplemented and "Composite" in op._declared and not op.effectful:
        outputs = each(partial(_by_composite, op), values, batch)
    if outputs is NotImplemented:
        return _looped(op, values, batch)
    count, taken = len(outputs) - len(info_of(op).written_at), leaves(values, torch.Tensor)

    def own(y: torch.Tensor) -> torch.Tensor:
        is_shared = _private.view_base(y) is not None or any(y is x for x in taken)
        taken.append(y)
        return y.clone() if is_shared else y

    return [*map_leaves(own, outputs[:count], torch.Tensor), *outputs[count:]]


def _by_impl(op: Op, values: list[Any], batch: Batch) -> Any:
    info, values = info_of(op), checked(op, values)
    is_plain = not is_traced(leaves(values, torch.Tensor))
    if vmap_in_torch(op):
        # One that launches a kernel itself can take neither fakes nor the batch of an outer vmap.
        if not is_plain and reads_memory(op, "Vmap"):
            return NotImplemented
        return run_vmap_impl(op, values, batch.size, batch.flags)
    (slots, tensors), place = numbered(values), main_device(info, values)
    rule = Vmapped(op, slots, [], batch.flags)
    if find_trace(rule, tensors, place) == DECLINES:
        return NotImplemented
    if (outputs := run_traced(rule, tensors, place)) is NotImplemented:
        types = [str(result.type) for result in op.functional.schema.returns]
        if any(type != "Tensor" for type in types):
            return NotImplemented  # One flat list would not tell the outputs apart.
        if not is_plain and (op._impl("Abstract") or op._impl("Composite")):
            likes = _outputs_like(op, values, batch)
            rule = Vmapped(op, slots, map_leaves(outline, likes, torch.Tensor), batch.flags)
        outputs = Opaque(rule, place)(tensors)
    return write_back(op, values, outputs)


def call_summed(op: Op, values: list[Any], batch: Batch) -> tuple[list[Any], Merge] | None:
    """The outputs of one merged call, if only with sums over the batch there can be one."""
    if op.schema.is_mutable or "Vmap" in op._declared or _merge(op, values, batch):
        return None
    merge = _merge(op, values, batch, sums=True)
    return None if merge is None else (_merged(op, values, merge), merge)


def _merge(op: Op, values: list[Any], batch: Batch, sums: bool = False) -> Merge | None:
    if op._axes is None or (type(batch.size) is int and not batch.size and op._impl("Abstract")):
        return None
    flags = iter(batch.flags)
    shapes = [
        [x.shape[next(flags) :] for x in leaves(values[i], torch.Tensor)]
        for i in info_of(op).tensor_at
    ]
    return merge_for(op, shapes, batch.flags, batch.size, sums)


def _merged(op: Op, values: list[Any], merge: Merge) -> list[Any]:
    tensors = leaves(values, torch.Tensor)
    pairs = zip(merge.operands(_XP, tensors), tensors, strict=True)
    # A kernel that serves a loop may take its arguments to be dense.
    given = replaced(values, [x if x is old else x.contiguous() for x, old in pairs])
    outputs = [
        output
        if merge.is_summed(at)
        else map_leaves(partial(merge.output, _XP, at), output, torch.Tensor)
        for at, output in enumerate(call_op(op, given))
    ]
    return write_back(op, values, outputs) if op.schema.is_mutable else outputs


def _by_composite(op: Op, values: list[Any]) -> Any:
    info, impl, result = info_of(op), op._declared["Composite"][0], NotImplemented

    def run(values: list[Any]) -> Any:
        args, kwargs = info.split(in_torch(op, values))
        return checked_results(op, impl, values, impl.fn(*args, **kwargs))

    if not impl.takes_torch(op):
        result = run_composite(op, values, is_forced=True)
    elif may_trace(op, "Composite") and not works_in_place(op, "Composite"):
        values = checked(op, values)
        result = run(values) if try_on_fakes(op, "Composite", run, values).traces else result
    return result if result is NotImplemented else functional_outputs(info, values, result)


def _looped(op: Op, values: list[Any], batch: Batch) -> list[Any]:
    rows, tensors = elements(values, batch), leaves(values, torch.Tensor)
    if not rows:
        return _outputs_like(op, values, batch)
    written_at = info_of(op).written_at
    if written_at and (is_traced(tensors) or is_differentiated(tensors)):
        # A write to each view would cost a graph or a backward a copy of the whole batch.
        rows = [call_op(op, with_copies(op, row)) for row in rows]
        return write_back(op, values, stacked(op, rows))
    rows = [call_op(op, row) for row in rows]
    fresh = stacked(op, [row[: len(row) - len(written_at)] for row in rows])
    return [*fresh, *[values[i] for i in written_at]]


def _outputs_like(op: Op, values: list[Any], batch: Batch) -> list[Any]:
    """With no data, by the Abstract impl."""
    info, pairs = info_of(op), zip(leaves(values, torch.Tensor), batch.flags, strict=True)
    element = replaced(values, (x.new_empty(x.shape[flag:]) for x, flag in pairs))
    outputs = functional_outputs(info, element, info.pack(fake_results(op, element)))
    return map_leaves(lambda y: y.new_empty((batch.size, *y.shape)), outputs, torch.Tensor)  # type: ignore[no-any-return]
