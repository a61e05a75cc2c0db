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
from torch._subclasses.functional_tensor import FunctionalTensor

from opreg._backends import get_backend
from opreg._core import CPU, Device, Op, abstract_tensor
from opreg._core.buffers import BufferOps
from opreg._core.schema_info import SchemaInfo, leaves, map_leaves
from opreg._errors import CallError, UnsupportedError
from opreg._native.kernel import NativeKernel, Options
from opreg.torch._arrays import (
    device_of,
    from_array,
    materialized,
    numpy_dtype,
    to_array,
    torch_dtype,
)


class Host:
    """The CPU, whose buffers are NumPy arrays."""

    device = CPU
    to_buffer = staticmethod(to_array)
    from_buffer = staticmethod(from_array)

    def current(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def address(self, buffer: Any) -> int:
        return int(buffer.ctypes.data)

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
        options = Options(self.stream, self._empty, chosen.contiguous, _TENSOR_OPS)
        with torch.no_grad(), torch.cuda.device(self.device.index):
            return chosen.fn.run(op, "CUDA", checked, options)

    def _stand_in(self, tensor: torch.Tensor) -> Any:
        return abstract_tensor(tensor.shape, numpy_dtype(tensor.dtype), self.device)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=str(self.device))


class _TensorOps(BufferOps):
    def copy(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.clone(memory_format=torch.contiguous_format)

    def assign(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.copy_(source)

    def shares_memory(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        return overlap(a, b)


_TENSOR_OPS: Final = _TensorOps()
HOST: Final = Host()


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors, real or traced, may show the same element."""
    if not shares_storage(a, b):
        return False
    a, b = present(a), present(b)
    layouts = [[*t.shape, *t.stride(), t.storage_offset()] for t in (a, b)]
    if leaves(layouts, torch.SymInt):
        find = torch._C._dynamo.guards.compute_overlapping_tensors
        return a.dtype != b.dtype or bool(find([a, b], symbolic=True))
    return BufferOps().shares_memory(_outline(a), _outline(b))


def present(tensor: torch.Tensor) -> torch.Tensor:
    """Under functionalization a write lays a base out anew, and only its value knows that."""
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _outline(tensor: torch.Tensor) -> Any:
    """An array with the tensor's place in a storage, for NumPy's exact test. It is never read."""
    size = tensor.itemsize
    interface = {
        "data": (4096 + tensor.storage_offset() * size, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(type("Outline", (), {"__array_interface__": interface})())


def place_of(
    op: Op, info: SchemaInfo, values: list[Any], tensors: list[torch.Tensor]
) -> torch.device:
    """The device of the tensors, else of a Device argument, else the CPU."""
    if not tensors:
        named = next((values[i] for i in info.device_at if values[i] is not None), "cpu")
        return torch.device(str(named))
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
    if device.type == "cuda":
        return Gpu(device_of(device))
    raise UnsupportedError(
        f"{op.name}: torch tensors reach the kernels of the CPU and of CUDA, but these are on "
        f"{device}. Use .to()."
    )
