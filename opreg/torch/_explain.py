"""`Op.explain` of a call on torch tensors."""

from __future__ import annotations

from typing import Any

from opreg._core import Op
from opreg._core.explain import first_of, named
from opreg._core.schema_info import info_of
from opreg.torch._adopt import forwarded
from opreg.torch._bridge import bridge_of
from opreg.torch._devices import key_of, main_device
from opreg.torch._kernels import accepts, candidates
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import has_no_memory
from opreg.torch._values import bind, checked, refuse_other_arrays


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
                lines.append(f"runs {named(impl)}, on {arrays}")
                break
            lines.append(f"skips {named(impl)}: its `when` is false")
        else:
            lines.append(f"runs nothing: no {key_of(device)} or Default kernel takes this call")
    if any(tensor.requires_grad for tensor in tensors):
        lines.append(f"gradient: {first_of(op, 'Autograd', 'Composite')}")
    return "\n  ".join([str(op.schema), *lines])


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
