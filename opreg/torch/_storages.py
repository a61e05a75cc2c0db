"""Which torch tensors share memory, be they real or traced."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import torch

from opreg._core.buffers import BufferOps
from opreg._core.schema_info import SchemaInfo, leaves
from opreg.torch import _private


def torch_tensors(values: Any, positions: tuple[int, ...]) -> list[torch.Tensor]:
    return leaves([values[i] for i in positions], torch.Tensor)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or a.layout is not torch.strided or b.layout is not torch.strided:
        return a is b
    return bool(_private.storage_address(a) == _private.storage_address(b))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may show the same element."""
    if not shares_storage(a, b):
        return False
    a, b = _private.present(a), _private.present(b)
    layouts = [[*t.shape, *t.stride(), t.storage_offset()] for t in (a, b)]
    if leaves(layouts, torch.SymInt):
        return _private.may_overlap(a, b, symbolic=True)
    return BufferOps().shares_memory(_outline(a), _outline(b))


def writes_overlap(info: SchemaInfo, values: list[Any]) -> bool:
    written, tensors = (torch_tensors(values, at) for at in (info.written_at, info.tensor_at))
    return any(sum(t is target or overlap(target, t) for t in tensors) > 1 for target in written)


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


class _TensorOps(BufferOps):
    def copy(self, buffer: torch.Tensor) -> torch.Tensor:
        copy = buffer.detach().clone(memory_format=torch.contiguous_format)
        # A subclass may export its memory in a way of its own.
        return copy if type(buffer) is torch.nn.Parameter else copy.as_subclass(type(buffer))

    def is_contiguous(self, buffer: torch.Tensor) -> bool:
        return buffer.is_contiguous()

    def assign(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.detach().copy_(source)

    def shares_memory(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        return overlap(a, b)


TENSOR_OPS: Final = _TensorOps()
