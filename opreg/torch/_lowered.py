"""Runs a Composite or a backward that is written in NumPy as PyTorch's own ops.

Each function gives NotImplemented, having done nothing, for a call that must be opaque.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opreg._core import Op
from opreg._core.pytree import unflatten
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.stack import current_stack
from opreg._errors import UnsupportedError
from opreg._lowering.tracing import Like, Trace, trace_composite, trace_vjp
from opreg.torch import _private
from opreg.torch._arrays import device_of
from opreg.torch._baked import baked_now
from opreg.torch._devices import accepts, candidates, place_of
from opreg.torch._pullbacks import Pullback, Slot
from opreg.torch._storages import torch_tensors
from opreg.torch._traces import Found, MakeTrace, Traces
from opreg.torch._tracing import has_no_memory, is_recording
from opreg.torch._values import check_writable


def has_numpy_composite(op: Op) -> bool:
    row = op._declared.get("Composite")
    return bool(row and not row[0].takes_torch(op))


def needs_backward(op: Op) -> bool:
    """Whether the gradient must be the op's backward, and not that of its Composite's ATen ops."""
    # A compiler traces those gradients under the forward's autocast, and would lower their dtypes.
    is_cast = _private.is_autocasting() and baked_now() is not None and not _private.in_functorch()
    return is_cast or _has_own_derivative(op)


def _has_own_derivative(op: Op) -> bool:
    return "Autograd" in op._declared or "JVP" in op._declared


def run_composite(op: Op, values: list[Any]) -> Any:
    """What the op returns. PyTorch's tape sees the ops, unless the caller has turned it off."""
    if not has_numpy_composite(op):
        return NotImplemented
    results = _run(op, "Composite", _find_composite(op, values), leaves(values, torch.Tensor))
    return results if results is NotImplemented else info_of(op).pack(results)


def composite_problem(op: Op, values: list[Any]) -> str:
    """Why the Composite is not traced in this call, in words that follow "it". Else nothing."""
    found = _find_composite(op, values)
    return found if isinstance(found, str) else ""


def _find_composite(op: Op, values: list[Any]) -> tuple[Found, torch.device] | str:
    info = info_of(op)
    tensors = torch_tensors(values, info.tensor_at)
    place = place_of(op, info, values, tensors)
    is_eager = _is_eager(tensors)
    for impl in candidates(op, place):
        if impl.key == "Composite":
            break
        # A `when` may read anything, so a graph must leave the choice to each run.
        if not is_eager or _private.in_functorch() or accepts(op, impl, values):
            return "comes after a kernel"
    # What is recorded for a later use may be differentiated then, and so may a batched tensor.
    is_lasting = not is_eager and baked_now() is None
    if _has_own_derivative(op) and (is_lasting or _private.in_functorch()):
        return "would hide the op's own derivative here"
    check_writable(op, info, values)
    if (traces := op._cache.get(Traces)) is None:
        traces = op._cache[Traces] = Traces(op, "Abstract" not in op._declared)

    def make(values: list[Any]) -> Trace:
        return trace_composite(op, values, device_of(place))

    return _find(traces, make, [values], (place,), tensors, is_eager)


def run_backward(pullback: Pullback, tensors: Sequence[Any], place: torch.device) -> Any:
    """As `Pullback.run`. Second derivatives come from PyTorch's tape."""
    op, count = pullback.op, len(leaves(pullback.outputs, Slot))
    given = tensors[len(tensors) - count :]

    def saved(slot: Slot) -> Any:
        tensor = None if slot.index is None else tensors[slot.index]
        return slot if tensor is None else tensor

    kept = map_leaves(saved, [pullback.values, pullback.outputs], Slot)
    nests = [*kept, [gradient for gradient in given if gradient is not None]]
    present = tuple(at for at, gradient in enumerate(given) if gradient is not None)
    sources, wanted = leaves(nests, torch.Tensor), tuple(pullback.wanted)
    if (traces := op._derived.get("torch traces")) is None:
        traces = op._derived["torch traces"] = Traces(op, False)

    def make(values: list[Any], outputs: list[Any], gradients: list[Like]) -> Trace:
        seeds = dict(zip(present, gradients, strict=True))
        return trace_vjp(op, values, outputs, seeds, wanted, device_of(place))

    if pullback.seen is not None and pullback.seen.change() is not None:
        return NotImplemented  # The opaque call says what has changed.
    is_eager = _is_eager(sources)
    found = _find(traces, make, nests, (place, present, wanted), sources, is_eager)
    # A graph is made before its forward runs, and such an object may change up to the backward.
    if not (is_eager or isinstance(found, str)) and "Autograd" in op._declared:
        found = found[0].lowered.trace.mutable or found
    return _run(op, "Autograd", found, sources)


def foresee_backward(pullback: Pullback, saved: list[Any], place: torch.device) -> None:
    """Runs the backward on Dynamo's fakes, so that its graph has the guards of that trace."""
    if (baked := baked_now()) is not None and not baked.is_closed:
        gradients = [
            torch.empty(y.shape, dtype=y.dtype, device=place) if _has_gradient(y) else None
            for y in leaves(pullback.outputs, Slot)
        ]
        run_backward(pullback, [*saved, *gradients], place)


def _has_gradient(output: Slot) -> bool:
    return output.dtype.is_floating_point or output.dtype.is_complex


def _is_eager(tensors: list[torch.Tensor]) -> bool:
    return not (is_recording() or (has_no_memory(tensors) and any(map(_private.is_fake, tensors))))


def _find(
    traces: Traces,
    make: MakeTrace,
    nests: list[Any],
    rest: tuple[Any, ...],
    tensors: list[torch.Tensor],
    is_eager: bool,
) -> tuple[Found, torch.device] | str:
    """`rest` begins with the call's device."""
    place = rest[0]
    if _private.is_jit_tracing():
        return "would keep this run's sizes under torch.jit.trace"
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "takes a sparse or nested tensor"
    is_needed = _private.in_functorch() or _private.in_dual_level()
    if is_eager and not is_needed:
        is_needed = place.type != "cpu" or has_no_memory(tensors)
        if not is_needed and (current_stack() is not None or "raise" in np.geterr().values()):
            return "runs under a mode of opreg's, or under an np.errstate that raises"
    try:
        found = traces.find(make, nests, rest, is_needed, is_eager)
    except UnsupportedError as error:
        return f"cannot take this call ({error})"
    if isinstance(found, str):
        return found
    lowered = found.lowered
    if lowered.reads_data and (not is_eager or place.type == "meta" or _private.vmap_randomness()):
        return "needs the data of a tensor"
    if not lowered.is_exportable and torch.compiler.is_exporting():
        return "has a large constant, which run_decompositions would lose"
    return lowered.executable.memory_problem(tensors) or (found, place)


def _run(op: Op, key: str, found: tuple[Found, torch.device] | str, sources: list[Any]) -> Any:
    baked, trace, results = baked_now(), None, NotImplemented
    if not isinstance(found, str) and (baked is None or baked.admits(op, key)):
        (lowered, bindings), place = found
        try:
            flat = lowered.executable(sources, bindings, place)
        except NotImplementedError:
            # PyTorch lacks a kernel, or cannot hold the call of an op inside.
            if lowered.trace.graph._output_spec.writes:  # type: ignore[union-attr]
                raise
        else:
            trace = lowered.trace
            results = unflatten(lowered.executable.graph._tree, iter(flat))
    if baked is not None:
        baked.note(op, key, trace)
    return results
