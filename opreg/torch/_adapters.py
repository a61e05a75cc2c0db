"""Impls in torch as those that the rest of opreg runs: on NumPy's arrays, and on Tensors."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opreg._core import CPU, Device, Op, Tensor
from opreg._core.buffers import BufferOps, buffer_ops
from opreg._core.contiguous import run_contiguous
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT
from opreg._core.results import wrap_bare, wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.values import device_of_value, tensor_arguments
from opreg._errors import ReadOnlyError, ResultError
from opreg.torch import _private
from opreg.torch._abstract import as_abstract_impl
from opreg.torch._arrays import fits_torch, torch_device, torch_dtype
from opreg.torch._devices import HOST, Gpu, Host
from opreg.torch._results import typed_results
from opreg.torch._rules import RULES
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import faking, is_watched
from opreg.torch._values import in_numpy, in_torch, refuse_numpy_generators

Table = dict[str, list[Impl]]

_DEVICES: Final = ("CPU", "CUDA")  # On any other, opreg's buffers are a vendor's own.


def adapt(op: Op, declared: Table) -> Table:
    """The table with an adapter for each impl in torch. It is `declared` itself if there is none.

    opreg cannot look into a Composite in torch, so that stands in for each key that is missing.
    """
    if not any(impl.takes_torch(op) for row in declared.values() for impl in row):
        return declared
    known, kept = vars(op).get("_adapters", {}), {}

    def adapted(impl: Impl, key: str) -> Impl:
        if not impl.takes_torch(op) or (key not in _DEVICES and key not in _MAKERS):
            return impl
        kept[impl, key] = known.get((impl, key)) or _adapter(op, impl, key)  # Graphs compare them.
        return kept[impl, key]

    rows = {key: list(row) for key, row in declared.items() if key != DEFAULT}
    composite = [impl for impl in declared.get("Composite", ()) if impl.takes_torch(op)]
    for impl in [*declared.get(DEFAULT, ()), *composite]:
        for key in _DEVICES:
            if all(each.when is not None for each in rows.setdefault(key, [])):
                rows[key].append(impl)
    if composite:
        del rows["Composite"]
        rows = {"Abstract": composite, "Autograd": composite} | rows
    table = {key: [adapted(impl, key) for impl in row] for key, row in rows.items()}
    vars(op)["_adapters"] = kept
    return table


def _adapter(op: Op, impl: Impl, key: str) -> Impl:
    adapter = copy.copy(impl)
    adapter.origin = impl
    adapter.fn = _MAKERS.get(key, _as_kernel)(op, impl)
    adapter.fn.__name__ = getattr(impl.fn, "__name__", type(impl.fn).__name__)
    if impl.when is not None:
        adapter.when = _as_predicate(op, impl.when)
    if key == "Autograd" and impl.key == "Composite":
        adapter.saves = info_of(op).names
    return adapter


class _Fitting(BufferOps):
    """Copies only the arrays whose layout PyTorch cannot hold, such as reversed ones."""

    def is_contiguous(self, buffer: Any) -> bool:
        return fits_torch(buffer)

    def copy(self, buffer: Any) -> Any:
        return buffer.astype(buffer.dtype.newbyteorder("="), order="C")


def _host_of(op: Op, args: Any, kwargs: dict[str, Any]) -> Host:
    arrays = [array for _, array in tensor_arguments(op.schema, args, kwargs)]
    named = (device_of_value(arrays[0]),) if arrays else leaves((args, kwargs), Device)
    device = next(iter(named), None) or CPU
    return HOST if device is CPU else Gpu(device)


def _as_kernel(op: Op, impl: Impl) -> Callable[..., Any]:
    info = info_of(op)

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        host = _host_of(op, args, kwargs)
        hidden = _private.unwatched() if is_watched() else _private.no_autocast()
        with hidden, torch.no_grad(), host.following():
            return _run(op, info, impl, info.join(args, kwargs), host)

    @_private.untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return run_contiguous(op, impl.key, on_tensors, args, kwargs, _Fitting())

    return kernel


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _run(op: Op, info: SchemaInfo, impl: Impl, values: list[Any], host: Host) -> Any:
    lent: dict[int, torch.Tensor] = {}  # An array that is passed twice is one tensor.
    owners: dict[int, Any] = {}

    def lend(array: Any) -> torch.Tensor:
        if id(array) not in lent:
            tensor = lent[id(array)] = host.tensor_over(array)
            owners[id(tensor)] = array
        return lent[id(array)]

    def as_array(tensor: torch.Tensor) -> Any:
        if id(tensor) in owners:
            return owners[id(tensor)]
        if tensor.device != torch_device(host.device):
            raise ResultError(
                f"{op.name}: the {impl.key} impl at {impl.location} returned a tensor on "
                f"{tensor.device}, but the arrays of this call are on {host.device}."
            )
        array = host.to_buffer(tensor.detach())
        if any(buffer_ops("CPU").may_share_memory(array, each) for each in frozen):
            array.flags.writeable = False
        return array

    values = list(in_torch(op, values))
    refuse_numpy_generators(op, values)
    for i in info.tensor_at:
        values[i] = wrap_typed(values[i], info.types[i], lend)
    frozen = [a for a in owners.values() if isinstance(a, np.ndarray) and not a.flags.writeable]
    args, kwargs = info.split(values)
    written = torch_tensors(values, info.written_at)
    places = [*map(_place_of, written)]
    result = impl.fn(*args, **kwargs)
    if places != [*map(_place_of, written)]:
        raise ResultError(
            f"{op.name}: the {impl.key} impl at {impl.location} gave a written tensor other memory "
            "or another layout, as `set_` and `.data =` do, which an array cannot follow. Write "
            "into it, as with copy_()."
        )
    for array in frozen:  # PyTorch has no read-only tensors, but its own ops count their writes.
        if not lent[id(array)].is_inference() and _private.version_of(lent[id(array)]):
            raise ReadOnlyError(
                f"{op.name}: the {impl.key} impl at {impl.location} wrote an argument that is "
                "read-only. Declare the write in the schema, or let it work on a clone()."
            )
    results = typed_results(op, impl, values, result)
    return info.pack(in_numpy(map_leaves(as_array, results, torch.Tensor)))


def _as_predicate(op: Op, when: Callable[..., Any]) -> Callable[..., Any]:
    info = info_of(op)

    def stand_in(value: Any) -> torch.Tensor:
        tensor: Tensor = wrap_bare(value)
        array, dtype = tensor._buffer, torch_dtype(tensor.dtype.newbyteorder("="))
        if isinstance(array, np.ndarray) and fits_torch(array):
            return HOST.tensor_over(array)
        return torch.empty(tensor.shape, dtype=dtype, device=torch_device(tensor._device))

    def predicate(*args: Any, **kwargs: Any) -> bool:
        values = list(in_torch(op, info.join(args, kwargs)))
        arrays = [array for _, array in tensor_arguments(op.schema, args, kwargs)]
        is_real = all(isinstance(array, np.ndarray) for array in arrays)
        mode = None if is_real else _private.FakeTensorMode(shape_env=ShapeEnv())
        with contextlib.nullcontext() if mode is None else faking(mode):
            for i in info.tensor_at:
                values[i] = wrap_typed(values[i], info.types[i], stand_in)
            args, kwargs = info.split(values)
            return bool(when(*args, **kwargs))

    predicate.__name__ = getattr(when, "__name__", "predicate")
    return predicate


_MAKERS: Final[dict[str, Callable[[Op, Impl], Callable[..., Any]]]] = {
    "Abstract": as_abstract_impl,
    **RULES,
}
