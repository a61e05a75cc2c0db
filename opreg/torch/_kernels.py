"""Runs an op's kernel on real torch tensors, below autograd."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import torch

from opreg._core import Op, abstract_tensor
from opreg._core.results import wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.stack import current_tracer, grad_enabled, setting
from opreg._core.tensor import Tensor
from opreg._core.values import describe
from opreg._errors import CallError, CaptureError, ReadOnlyError, UnsupportedError
from opreg.torch._arrays import plain, torch_dtype, view_at
from opreg.torch._devices import Host, host_of, overlap, place_of

_ANY_TENSOR: Final = abstract_tensor((), np.dtype(np.float32))


def torch_tensors(values: Any, positions: tuple[int, ...]) -> list[torch.Tensor]:
    return leaves([values[i] for i in positions], torch.Tensor)


def writes_overlap(info: SchemaInfo, values: list[Any]) -> bool:
    written, tensors = (torch_tensors(values, at) for at in (info.written_at, info.tensor_at))
    return any(sum(t is target or overlap(target, t) for t in tensors) > 1 for target in written)


def run(op: Op, info: SchemaInfo, values: list[Any]) -> Any:
    """What the op returns for these values, which are in schema order and yet to be checked."""
    if current_tracer() is not None:
        raise CaptureError(
            f"{op.name} got torch tensors inside one of opreg's own captures, which would take "
            "them for constants. Pass NumPy arrays, or capture with torch.compile."
        )
    host = host_of(op, place_of(op, info, values, torch_tensors(values, info.tensor_at)))
    values = _plain_value(values)
    if info.written_at:
        check_writable(op, info, values)
    try:
        result = host.run_native(op, info, values)
        if result is NotImplemented:
            with host.current():
                result = _run_on_buffers(op, info, values, host)
    finally:
        # A kernel that fails may have written.
        if info.written_at:
            torch.autograd.graph.increment_version(torch_tensors(values, info.written_at))
    return result


def _plain_value(value: Any) -> Any:
    return map_leaves(plain, value, (torch.dtype, torch.device))


def bound(op: Op, values: list[Any], kind: type) -> list[Any]:
    """The values checked, and converted as for a kernel. Tensors are of `kind`, and stay."""
    info = info_of(op)
    stand_ins = [
        map_leaves(lambda _: _ANY_TENSOR, v, kind) if i in info.tensor_at else _plain_value(v)
        for i, v in enumerate(values)
    ]
    args, kwargs = info.split(stand_ins)
    checked = info.join(*op._bind(*args, **kwargs))
    for i in info.tensor_at:
        checked[i] = wrap_typed(values[i], info.types[i], lambda tensor: tensor)
    return checked


def check_writable(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    for i in info.written_at:
        for tensor in leaves(values[i], torch.Tensor):
            if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
                what = "is conjugated, negated or zero only by a flag"
            elif tensor.is_inference() and not torch.is_inference_mode_enabled():
                what = "was made in inference mode"
            elif tensor.layout is torch.strided and _is_expanded(tensor):
                what = "is expanded, so its elements share memory"
            else:
                continue
            raise ReadOnlyError(
                f"{op.name}: argument {info.names[i]!r} is written, but it {what}. Write to a "
                "clone() of it."
            )


def _is_expanded(tensor: torch.Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(type(stride) is int and stride == 0 and size > 1 for size, stride in pairs)


def _run_on_buffers(op: Op, info: SchemaInfo, values: list[Any], host: Host) -> Any:
    lent: dict[int, Any] = {}  # A tensor that is passed twice is one buffer.
    owners: dict[int, torch.Tensor] = {}

    def lend(tensor: torch.Tensor) -> Any:
        if id(tensor) not in lent:
            buffer = lent[id(tensor)] = host.to_buffer(tensor)
            owners[id(buffer)] = tensor
        return lent[id(tensor)]

    buffers = list(values)
    for i in info.tensor_at:
        buffers[i] = map_leaves(lend, values[i], torch.Tensor)
    args, kwargs = info.split(buffers)
    # A Composite may hold Tensors that need a gradient on opreg's tape, which is not PyTorch's.
    with setting(grad_enabled, None):
        result = op(*args, **kwargs)
    if op.schema.is_varret:
        return map_leaves(host.from_buffer, result, type(next(iter(lent.values()), None)))
    results = info.unpack(result)
    for i, (kind, sources) in enumerate(info.returns):

        def convert(buffer: Any, kind: str = kind, sources: tuple[int, ...] = sources) -> Any:
            if kind == "written":
                return owners[id(buffer)]
            if kind == "view":
                return _as_view(op, host, buffer, torch_tensors(values, sources))
            return host.from_buffer(buffer)

        results[i] = wrap_typed(results[i], op.schema.returns[i].type, convert)
    return info.pack(results)


def _as_view(op: Op, host: Host, buffer: Any, candidates: list[torch.Tensor]) -> torch.Tensor:
    """A result as PyTorch's own view of its argument, so that the two share a version."""
    address, size = host.address(buffer), buffer.itemsize
    for tensor in candidates if buffer.size else ():
        if tensor.is_conj() or tensor.is_neg():
            raise UnsupportedError(
                f"{op.name} returns a view of a tensor that is conjugated or negated only by a "
                "flag. Call resolve_conj().resolve_neg() first."
            )
        storage = tensor.untyped_storage()
        start = address - storage.data_ptr()
        if not 0 <= start < storage.nbytes():
            continue
        strides = [s if n > 1 else 0 for n, s in zip(buffer.shape, buffer.strides, strict=True)]
        if start % size or any(stride < 0 or stride % size for stride in strides):
            raise UnsupportedError(
                f"{op.name} returns a view with strides {buffer.strides}, which PyTorch cannot "
                "hold: it has no reversed or unaligned views. Have the op return a copy."
            )
        steps = [abs(stride) // size for stride in buffer.strides]
        offset = address - tensor.data_ptr()
        return view_at(tensor, torch_dtype(buffer.dtype), buffer.shape, steps, offset)
    return host.from_buffer(buffer)


def refuse_other_arrays(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    """PyTorch would know neither of a gradient nor of a write in another library's array."""

    def check(value: Any, name: str) -> None:
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                check(item, name)
        elif not isinstance(value, torch.Tensor) and hasattr(value, "shape"):
            cure = "torch.as_tensor(x.numpy())" if type(value) is Tensor else "torch.as_tensor(x)"
            raise CallError(
                f"{op.name}: argument {name!r} is {describe(value)}, in a call with torch values. "
                f"Pass {cure}."
            )

    for i in info.tensor_at:
        check(values[i], info.names[i])
