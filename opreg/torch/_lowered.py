"""Runs a Composite or a rule that is written in NumPy as PyTorch's own ops.

Each function gives NotImplemented, having done nothing, for a call that must be opaque.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opreg._core import Op
from opreg._core.pytree import unflatten
from opreg._core.schema_info import info_of, leaves
from opreg._core.stack import current_stack
from opreg._errors import UnsupportedError
from opreg._lowering.tracing import Trace, trace_composite
from opreg.torch import _private
from opreg.torch._arrays import device_of
from opreg.torch._autocast import is_paused
from opreg.torch._baked import baked_now
from opreg.torch._devices import accepts, candidates, place_of
from opreg.torch._dtensors import as_dtensor_ops, fits_mesh, mesh_of
from opreg.torch._pullbacks import Pullback, Rule
from opreg.torch._saved import Slot, carries_grad
from opreg.torch._storages import torch_tensors
from opreg.torch._traces import Found, MakeTrace, Traces
from opreg.torch._tracing import has_no_memory, is_recording
from opreg.torch._values import check_writable


def has_numpy_composite(op: Op) -> bool:
    row = op._declared.get("Composite")
    return bool(row and not row[0].takes_torch(op))


def needs_backward(op: Op, tensors: Sequence[torch.Tensor] = ()) -> bool:
    """Whether the gradient must be the op's backward, and not that of its Composite's ATen ops."""
    if mesh_of(tensors) is not None and not info_of(op).has_views:
        return True  # DTensor cannot run all of those gradients, and they have no fallback.
    is_cast = _private.is_autocasting() or is_paused.get()
    return (is_cast and traces_gradients()) or _has_own_derivative(op)


def traces_gradients() -> bool:
    """A compiler does that under the forward's autocast, and would lower their dtypes."""
    return baked_now() is not None and not _private.in_functorch()


def _has_own_derivative(op: Op) -> bool:
    return "Autograd" in op._declared or "JVP" in op._declared


def run_composite(op: Op, values: list[Any], is_forced: bool = False) -> Any:
    """What the op returns. PyTorch's tape sees the ops, unless the caller has turned it off.

    `is_forced` passes over the op's kernels, and leaves its own derivative to the caller.
    """
    if not has_numpy_composite(op):
        return NotImplemented
    found = _find_composite(op, values, is_forced)
    results = _run(op, "Composite", found, leaves(values, torch.Tensor))
    return results if results is NotImplemented else info_of(op).pack(results)


def composite_problem(op: Op, values: list[Any]) -> str:
    """Why the Composite is not traced in this call, in words that follow "it". Else nothing."""
    found = _find_composite(op, values)
    return found if isinstance(found, str) else ""


def _find_composite(
    op: Op, values: list[Any], is_forced: bool = False
) -> tuple[Found, torch.device] | str:
    info = info_of(op)
    tensors = torch_tensors(values, info.tensor_at)
    place = place_of(op, info, values, tensors)
    is_eager = _is_eager(tensors)
    if (mesh := mesh_of(tensors)) is not None and not all(fits_mesh(t, mesh) for t in tensors):
        return "has arguments that are not all on one mesh"
    for impl in candidates(op, place):
        if impl.key == "Composite" or is_forced:
            break
        # A `when` may read anything, so a graph must leave the choice to each run.
        if not is_eager or _private.in_functorch() or accepts(op, impl, values):
            return "comes after a kernel"
    # What is recorded for a later use may be differentiated then, and so may a batched tensor.
    is_lasting = not is_eager and baked_now() is None
    if _has_own_derivative(op) and (is_lasting or _private.in_functorch()) and not is_forced:
        return "would hide the op's own derivative here"
    check_writable(op, info, values)
    if (traces := op._cache.get(Traces)) is None:
        traces = op._cache[Traces] = Traces(op, "Abstract" not in op._declared)

    def make(values: list[Any]) -> Trace:
        return trace_composite(op, values, device_of(place))

    return _find(traces, make, [values], (place,), tensors, is_eager)


def run_traced(rule: Rule, tensors: Sequence[Any], place: torch.device) -> Any:
    """As `rule.run`. Its own derivatives come from PyTorch."""
    sources = leaves(rule.filled(tensors), torch.Tensor)
    return _run(rule.op, rule.key, find_trace(rule, tensors, place), sources)


def find_trace(
    rule: Rule, tensors: Sequence[Any], place: torch.device
) -> tuple[Found, torch.device] | str:
    """The trace for a call, or why there is none."""
    op, nests = rule.op, rule.filled(tensors)
    if rule.seen is not None and rule.seen.change() is not None:
        return "reads what has changed"  # The opaque call says what.
    if (traces := op._derived.get(name := f"torch {rule.key} traces")) is None:
        traces = op._derived[name] = Traces(op, rule.key == "Vmap")
    sources = leaves(nests, torch.Tensor)
    is_eager, make = _is_eager(sources), partial(rule.trace, device=device_of(place))
    found = _find(traces, make, nests, (place, tuple(rule.flags)), sources, is_eager)
    is_backward = rule.key == "Autograd" and "Autograd" in op._declared
    # A graph is made before its forward runs, and such an object may change up to the backward.
    if not (is_eager or isinstance(found, str)) and is_backward:
        return found[0].lowered.trace.mutable or found
    return found


def foresee_backward(pullback: Pullback, saved: list[Any], place: torch.device) -> None:
    gradients = [
        torch.empty(y.shape, dtype=y.dtype, device=place) if carries_grad(y) else None
        for y in leaves(pullback.outputs, Slot)
    ]
    run_traced(pullback, [*saved, *gradients], place)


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
    if lowered.reads_data and (
        not is_eager or place.type == "meta" or "vmap" in _private.kinds_of_levels()
    ):
        return "needs the data of a tensor"
    if lowered.reads_data and mesh_of(tensors) is not None:
        return "needs the data of a DTensor"
    if not lowered.is_exportable and torch.compiler.is_exporting():
        return "has a large constant, which run_decompositions would lose"
    return lowered.executable.memory_problem(tensors) or (found, place)


def _run(op: Op, key: str, found: tuple[Found, torch.device] | str, sources: list[Any]) -> Any:
    baked, trace, results = baked_now(), None, NotImplemented
    if not isinstance(found, str) and (baked is None or baked.admits(op, key)):
        (lowered, bindings), place = found
        try:
            if (mesh := mesh_of(sources)) is None:
                flat = lowered.executable(sources, bindings, place)
            else:
                flat = as_dtensor_ops(mesh, lowered.executable, sources, bindings, place)
        except NotImplementedError:
            # PyTorch lacks a kernel or a strategy, or cannot hold the call of an op inside.
            # DTensors are written only at the end.
            if mesh is None and lowered.trace.graph._output_spec.writes:  # type: ignore[union-attr]
                raise
        else:
            trace = lowered.trace
            results = unflatten(lowered.executable.graph._tree, iter(flat))
    if baked is not None:
        baked.note(op, key, trace)
    return results
