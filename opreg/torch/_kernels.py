"""Runs an op's kernel on real torch tensors, below autograd. C++ takes the common calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from opreg._C import holds_alone
from opreg._core import Op
from opreg._core.call_errors import missing_kernel_error
from opreg._core.contiguous import run_contiguous
from opreg._core.impls import Impl
from opreg._core.results import wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.stack import current_stack, grad_enabled, setting
from opreg._errors import CaptureError, MissingKernelError, UnsupportedError
from opreg.torch import _private
from opreg.torch._arrays import torch_dtype, view_at
from opreg.torch._checkpoints import is_recomputing, repeatable
from opreg.torch._devices import Host, accepts, candidates, host_of, key_of, main_device, place_of
from opreg.torch._layouts import agreed_of, conform_results
from opreg.torch._lowered import has_numpy_composite, run_composite
from opreg.torch._results import checked_results
from opreg.torch._storages import TENSOR_OPS, torch_tensors
from opreg.torch._values import (
    check_writable,
    has_flags,
    in_numpy,
    in_torch,
    refuse_numpy_generators,
)


def chosen(op: Op, info: SchemaInfo, values: list[Any]) -> Impl | None:
    impls = candidates(op, main_device(info, values))
    return next((impl for impl in impls if accepts(op, impl, values)), None)


def run(op: Op, values: list[Any], for_torch_op: bool = False) -> Any:
    """What the op returns for these checked values, which are in schema order.

    Compiled code calls the torch op, and takes each result to be its own, and as the fake has it.
    """
    if op.effectful and is_recomputing():
        with repeatable(op, values):
            return _run(op, info_of(op), values, for_torch_op)
    result = op._run_torch(values, for_torch_op)
    return _run(op, info_of(op), values, for_torch_op) if result is NotImplemented else result


def run_in_python(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """For C++, which has checked the call but has no kernel of its own to run."""
    info = info_of(op)
    return _run(op, info, info.join(args, kwargs), False)


def _run(op: Op, info: SchemaInfo, values: list[Any], for_torch_op: bool) -> Any:
    top = current_stack()
    if top is not None and top.tracer is not None:
        raise CaptureError(
            f"{op.name} got torch tensors inside one of opreg's own captures or transforms, which "
            "would take them for constants. Pass NumPy arrays, or use torch.compile. An impl that "
            'makes such a call says arrays="torch".'
        )
    if op._retired:
        raise missing_kernel_error(op, None)
    check_writable(op, info, values)
    has_torch = op._impls is not op._declared or op._arrays == "torch"
    impl = chosen(op, info, values) if has_torch else None
    if has_torch and impl is None:
        device = main_device(info, values)
        if isinstance(op, _private.CustomOpDef) and not candidates(op, device):
            raise MissingKernelError(
                f"{op.name} does not have a kernel registered for {device.type}. Add one with "
                f"@{op.__name__}.register_kernel({device.type!r})."
            )
        raise missing_kernel_error(op, key_of(device))
    conforms = for_torch_op and bool(info.returns) and bool(agreed_of(op))
    if has_numpy_composite(op):
        with torch.no_grad():
            box = [run_composite(op, values)]
        if box[0] is not NotImplemented:
            return conform_results(op, values, box, True) if conforms else box[0]
    # On the CPU a mode sees the call on arrays. Elsewhere a native kernel would slip past it.
    is_for_mode = top is not None and main_device(info, values).type == "cuda"
    if not is_for_mode and (impl is None or not impl.takes_torch(op)):
        box = [_run_on_buffers(op, info, values, conforms)]
        return conform_results(op, values, box, True) if conforms else box[0]
    values = in_torch(op, values)
    if impl is not None and impl.takes_torch(op):
        refuse_numpy_generators(op, values)
    with torch.no_grad():
        if top is not None:  # One of opreg's modes, whose own call of the op comes here again.
            box = [top.dispatch(op, *info.split(values))]  # type: ignore[attr-defined]
        else:
            box = [_run_in_torch(op, info, impl, values)]  # type: ignore[arg-type]
        return conform_results(op, values, box, holds_alone(box)) if conforms else box[0]


def stops_autocast(op: Op) -> bool:
    """Compiled code runs with it off, and a kernel must do the same in each mode."""
    return not isinstance(op, _private.CustomOpDef)


def kernel_of(op: Op, impl: Impl) -> Callable[..., Any]:
    """The function of an impl in torch, with the copies that it asks for."""
    if not impl.contiguous:
        return impl.fn

    def on_copies(*args: Any, **kwargs: Any) -> Any:
        if all(map(torch.Tensor.is_contiguous, leaves((args, kwargs), torch.Tensor))):
            return impl.fn(*args, **kwargs)
        return run_contiguous(op, impl.key, impl.fn, args, kwargs, TENSOR_OPS)

    return on_copies


def _run_in_torch(op: Op, info: SchemaInfo, impl: Impl, values: list[Any]) -> Any:
    def resolved(tensor: torch.Tensor) -> torch.Tensor:
        if not has_flags(tensor):
            return tensor
        if info.has_views:
            raise _view_of_flags(op)
        return tensor.clone()

    values = map_leaves(resolved, values, torch.Tensor)
    args, kwargs = info.split(values)
    torch.autograd.graph.increment_version(torch_tensors(values, info.written_at))
    with _private.no_autocast() if stops_autocast(op) else contextlib.nullcontext():
        result = kernel_of(op, impl)(*args, **kwargs)
    return checked_results(op, impl, values, result)


def _run_on_buffers(op: Op, info: SchemaInfo, values: list[Any], unshared: bool) -> Any:
    host = host_of(op, place_of(op, info, values, torch_tensors(values, info.tensor_at)))
    values = in_numpy(values)
    try:
        result = host.run_native(op, info, values)
        if result is NotImplemented:
            with host.current():
                result = _run_lent(op, info, values, host, unshared)
    finally:
        # A kernel that fails may have written.
        torch.autograd.graph.increment_version(torch_tensors(values, info.written_at))
    return result


def _run_lent(op: Op, info: SchemaInfo, values: list[Any], host: Host, unshared: bool) -> Any:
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
    # A Composite may hold Tensors that need a gradient on opreg's tape, which is not PyTorch's.
    with setting(grad_enabled, None):
        box = [host.call(op, buffers)]
    is_alone = holds_alone(box)
    if op.schema.is_varret:
        return map_leaves(host.from_buffer, box[0], type(next(iter(lent.values()), None)))
    results = info.unpack(box[0])
    for i, (kind, sources) in enumerate(info.returns):

        def convert(buffer: Any, kind: str = kind, sources: tuple[int, ...] = sources) -> Any:
            if kind == "written":
                return owners[id(buffer)]
            if kind == "view":
                return _as_view(op, host, buffer, torch_tensors(values, sources))
            return host.fresh_tensor(buffer, is_alone, unshared)

        results[i] = wrap_typed(results[i], op.schema.returns[i].type, convert)
    return info.pack(results)


def _view_of_flags(op: Op) -> UnsupportedError:
    return UnsupportedError(
        f"{op.name} returns a view of a tensor that is conjugated or negated only by a flag. Call "
        "resolve_conj().resolve_neg() first."
    )


def _as_view(op: Op, host: Host, buffer: Any, candidates: list[torch.Tensor]) -> torch.Tensor:
    """A result as PyTorch's own view of its argument, so that the two share a version."""
    address, size = host.address(buffer), buffer.itemsize
    for tensor in candidates if buffer.size else ():
        if tensor.is_conj() or tensor.is_neg():
            raise _view_of_flags(op)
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
