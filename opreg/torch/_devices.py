"""How the tensors of one call reach the kernels of their device."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Final

import numpy as np
import torch
import torch.utils.dlpack

from opreg._backends import get_backend
from opreg._context import using
from opreg._core import CPU, Device, Op, abstract_tensor
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._errors import CallError, UnsupportedError
from opreg._native.kernel import NativeKernel, Options
from opreg.torch import _private
from opreg.torch._arrays import (
    copy_of_array,
    device_of,
    from_array,
    materialized,
    numpy_dtype,
    tensor_over,
    to_array,
    torch_device,
    torch_dtype,
)
from opreg.torch._storages import TENSOR_OPS, torch_tensors
from opreg.torch._values import in_numpy, in_torch

_SMALL_RESULT: Final = 1 << 16


class Host:
    """The CPU, whose buffers are NumPy arrays."""

    device = CPU
    to_buffer = staticmethod(to_array)
    from_buffer = staticmethod(from_array)

    def current(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def following(self) -> AbstractContextManager[Any]:
        """The reverse of `current`: PyTorch's work goes where that of the buffers' library does."""
        return contextlib.nullcontext()

    def address(self, buffer: Any) -> int:
        return int(buffer.ctypes.data)

    def tensor_over(self, buffer: Any) -> torch.Tensor:
        return tensor_over(buffer)

    def fresh_tensor(self, buffer: Any, is_alone: bool, unshared: bool) -> torch.Tensor:
        """A kernel's result: see `tensor_from` in csrc/torch_tensors.cpp."""
        copies = buffer.nbytes <= _SMALL_RESULT if is_alone else unshared
        return copy_of_array(buffer) if copies else from_array(buffer)

    def call(self, op: Op, buffers: list[Any]) -> Any:
        args, kwargs = info_of(op).split(buffers)
        with using(device=self.device) if op._arrays == "torch" else contextlib.nullcontext():
            return op(*args, **kwargs)

    def run_native(self, op: Op, info: SchemaInfo, values: list[Any]) -> Any:
        """The results of a kernel that takes the tensors as they are, or NotImplemented."""
        return NotImplemented


class Gpu(Host):
    """A CUDA device. All work goes to PyTorch's current stream, so nothing ever waits."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream: int = torch.cuda.current_stream(device.index).cuda_stream

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        get_backend(self.device)  # It says what to install.
        cuda = importlib.import_module("cupy").cuda
        index = self.device.index
        with torch.cuda.device(index), cuda.Device(index), cuda.Stream.from_external(self):
            yield

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        index = self.device.index
        handle = get_backend(self.device).stream(index)
        stream = torch.cuda.ExternalStream(handle, index) if handle else None
        with (
            torch.cuda.device(index),
            torch.cuda.stream(stream or torch.cuda.default_stream(index)),
        ):
            yield

    def tensor_over(self, buffer: Any) -> torch.Tensor:
        return torch.utils.dlpack.from_dlpack(buffer)

    def fresh_tensor(self, buffer: Any, is_alone: bool, unshared: bool) -> torch.Tensor:
        tensor = self.from_buffer(buffer)
        return tensor.clone() if unshared and not is_alone else tensor

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream

    def to_buffer(self, tensor: torch.Tensor) -> Any:
        return importlib.import_module("cupy").from_dlpack(materialized(tensor).detach())

    def from_buffer(self, buffer: Any) -> torch.Tensor:
        # PyTorch ends the process on a negative stride.
        buffer = buffer.copy() if min(buffer.strides, default=0) < 0 else buffer
        return torch.utils.dlpack.from_dlpack(buffer)

    def address(self, buffer: Any) -> int:
        return int(buffer.__cuda_array_interface__["data"][0])

    def run_native(self, op: Op, info: SchemaInfo, values: list[Any]) -> Any:
        """Needs no CuPy, and allocates from PyTorch's pool."""
        impls = op._impls.get("CUDA", ())
        if not any(isinstance(impl.fn, NativeKernel) for impl in impls):
            return NotImplemented
        args, kwargs = info.split(map_leaves(self._stand_in, values, torch.Tensor))
        args, kwargs = op._bind(*args, **kwargs)
        chosen = next((i for i in impls if i.when is None or i.when(*args, **kwargs)), None)
        if chosen is None or not isinstance(chosen.fn, NativeKernel):
            return NotImplemented
        checked = info.join(args, kwargs)
        for i in info.tensor_at:
            checked[i] = map_leaves(materialized, values[i], torch.Tensor)
        options = Options(self.stream, self._empty, chosen.contiguous, TENSOR_OPS)
        with torch.no_grad(), torch.cuda.device(self.device.index):
            return chosen.fn.run(op, "CUDA", checked, options)

    def _stand_in(self, tensor: torch.Tensor) -> Any:
        return abstract_tensor(tensor.shape, numpy_dtype(tensor.dtype), self.device)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=str(self.device))


HOST: Final = Host()


def key_of(device: torch.device) -> str:
    return {"cpu": "CPU", "cuda": "CUDA"}.get(device.type, device.type)


def candidates(op: Op, device: torch.device) -> list[Impl]:
    """The impls that a call on this device tries, in order."""
    keys = key_of(device), DEFAULT, "Composite"
    return [impl for key in keys for impl in op._declared.get(key, ())]


def accepts(op: Op, impl: Impl, values: list[Any]) -> bool:
    """Whether its `when`, if it has one, holds."""
    if impl.when is None:
        return True

    def stand_in(tensor: torch.Tensor) -> Any:
        if tensor.is_cpu and not _private.is_fake(tensor):
            return to_array(tensor)
        return abstract_tensor(tensor.shape, numpy_dtype(tensor.dtype), device_of(tensor.device))

    if impl.takes_torch(op):
        given = in_torch(op, values)
    else:
        given = map_leaves(stand_in, in_numpy(values), torch.Tensor)
    args, kwargs = info_of(op).split(given)
    return bool(impl.when(*args, **kwargs))


def main_device(info: SchemaInfo, values: list[Any]) -> torch.device:
    """An impl in torch may get CPU tensors beside those of its device, as PyTorch's own do."""
    devices = [tensor.device for tensor in torch_tensors(values, info.tensor_at)]
    if not devices:
        named = next((values[i] for i in info.device_at if values[i] is not None), "cpu")
        return torch_device(named)
    return next((device for device in devices if device.type != "cpu"), devices[0])


def place_of(
    op: Op, info: SchemaInfo, values: list[Any], tensors: list[torch.Tensor]
) -> torch.device:
    """The device of the tensors, else of a Device argument, else the CPU."""
    if not tensors:
        return main_device(info, values)
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        places = ", ".join(
            f"{info.names[i]!r} on {tensor.device}"
            for i in info.tensor_at
            for tensor in leaves(values[i], torch.Tensor)
        )
        raise CallError(
            f"{op.name}: the tensors must be on one device, but got {places}. Use .to()."
        )
    return device


def host_of(op: Op, device: torch.device) -> Host:
    if device.type == "cpu":
        return HOST
    if device.type == "cuda" and not torch.version.hip:
        return Gpu(device_of(device))
    raise UnsupportedError(
        f"{op.name}: on {'ROCm' if device.type == 'cuda' else device}, torch tensors reach only "
        'an impl with arrays="torch", such as a Default kernel. Register one, or use .to().'
    )
