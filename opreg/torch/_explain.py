"""`Op.explain` of a call on torch tensors."""

from __future__ import annotations

from typing import Any

import torch

from opreg._core import Op
from opreg._core.explain import first_of, named
from opreg._core.schema_info import info_of, map_leaves
from opreg._lowering.tracing import Like, whole_vjp
from opreg.torch._adopt import forwarded
from opreg.torch._arrays import device_of, numpy_dtype
from opreg.torch._bridge import bridge_of
from opreg.torch._devices import accepts, candidates, key_of, main_device
from opreg.torch._lowered import composite_problem, has_numpy_composite
from opreg.torch._storages import torch_tensors
from opreg.torch._traces import Lowered
from opreg.torch._tracing import has_no_memory
from opreg.torch._values import bind, checked, in_numpy, refuse_other_arrays


def explain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    info, values = info_of(op), bind(op, args, kwargs)
    refuse_other_arrays(op, info, values)
    values = checked(op, values)
    tensors, device = torch_tensors(values, info.tensor_at), main_device(info, values)
    lines = [f"defined at {op._location}", f"in PyTorch: {_name(op)}", f"device: {device}"]
    if op._retired:
        lines.append(f"runs nothing: it {op._retired}")
    elif any(t.is_meta for t in tensors) and has_no_memory(tensors):
        lines.append(f"shapes: {first_of(op, 'Abstract', 'Composite')}")
    else:
        for impl in candidates(op, device):
            if accepts(op, impl, values):
                arrays = "torch tensors" if impl.takes_torch(op) else "their memory"
                is_traced = impl.key == "Composite" and has_numpy_composite(op)
                way = _way(composite_problem(op, values)) if is_traced else f"on {arrays}"
                lines.append(f"runs {named(impl)}, {way}")
                break
            lines.append(f"skips {named(impl)}: its `when` is false")
        else:
            lines.append(f"runs nothing: no {key_of(device)} or Default kernel takes this call")
    if any(tensor.requires_grad for tensor in tensors):
        lines.append(f"gradient: {first_of(op, 'Autograd', 'Composite')}{_backward(op, values)}")
    return "\n  ".join([str(op.schema), *lines])


def _way(problem: str) -> str:
    return f"as one opaque call, since it {problem}" if problem else "traced to PyTorch's own ops"


def _backward(op: Op, values: list[Any]) -> str:
    impl = op._impl("Autograd") or op._impl("Composite")
    if impl is None or impl.origin is not None:
        return ""
    device = device_of(main_device(info_of(op), values))
    likes = map_leaves(lambda t: Like(t.shape, numpy_dtype(t.dtype)), values, torch.Tensor)
    trace = whole_vjp(op, in_numpy(likes), device)
    late = trace.mutable if impl.key == "Autograd" and not trace.reason else ""
    note = f", but opaque in a compiled graph, since it reads {late}" * bool(late)
    return f", {_way(Lowered(trace, {}).reason)}{note}"


def _name(op: Op) -> str:
    if (target := forwarded(op)) is not None:
        return f"torch.ops.{target}, from which it was adopted"
    if op._retired:
        return "nothing"
    bridge = bridge_of(op)
    if bridge.target is None:
        return f"no op, as {bridge.problem}"
    is_own = bridge.target.name() == op.name
    return f"torch.ops.{bridge.target}{', as its own name is taken' * (not is_own)}"
