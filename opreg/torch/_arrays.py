"""Torch tensors as NumPy arrays and back, with no copy."""

from __future__ import annotations

import functools
from typing import Any, Final

import numpy as np
import torch

from opreg._core import Array, Device
from opreg._core.abstract_eval import as_dtype
from opreg._errors import UnsupportedError

# NumPy's own dtypes cross as they are. Those of ml_dtypes cross as integers of their width.
_NATIVE: Final = frozenset(
    [torch.bool, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128]
    + [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
_INTEGERS: Final = {1: torch.int8, 2: torch.int16}
_to_capsule: Final = torch._C._to_dlpack_versioned


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if dtype in _NATIVE or name == "bfloat16" or name.startswith("float8_"):
        return as_dtype(name)
    raise UnsupportedError(f"NumPy has no dtype for {dtype}. View the tensor as torch.uint8.")


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype) or numpy_dtype(found).name != dtype.name:
        raise UnsupportedError(f"PyTorch has no dtype for {dtype}. Return one that it has.")
    return found


def device_of(device: torch.device) -> Device:
    """A meta tensor has no device of its own, and an Abstract impl sees it on the CPU."""
    if device.type in ("cpu", "meta"):
        return Device("cpu")
    if device.index is None and device.type == "cuda" and torch.cuda.is_available():
        return Device("cuda", torch.cuda.current_device())
    return Device(device.type, device.index)


def plain(value: torch.dtype | torch.device) -> np.dtype[Any] | Device:
    return numpy_dtype(value) if isinstance(value, torch.dtype) else device_of(value)


class _Lent:
    """`Tensor.numpy()` would make the storage unresizable for good, and `__dlpack__` is slow."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return _to_capsule(self.tensor)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless its memory does not hold its values."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(
            f"an op takes dense tensors, not a sparse or nested one ({tensor.layout}). Call "
            "to_dense(), or pass its parts."
        )
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        return tensor.detach().clone()
    return tensor


def to_array(tensor: torch.Tensor) -> Array:
    """An array over the memory of a CPU tensor."""
    tensor = materialized(tensor)
    if tensor.dtype in _NATIVE:
        return np.from_dlpack(_Lent(tensor))
    dtype = numpy_dtype(tensor.dtype)
    return np.from_dlpack(_Lent(tensor.view(_INTEGERS[dtype.itemsize]))).view(dtype)


def from_array(array: Array) -> torch.Tensor:
    """A tensor over the memory of an array, or of a copy where PyTorch cannot hold that."""
    flags = array.flags
    if not (flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0):
        size = array.itemsize
        fits = all(stride >= 0 and stride % size == 0 for stride in array.strides)
        if not (fits and flags.behaved and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
    dtype = torch_dtype(array.dtype)
    if dtype in _NATIVE:
        return torch.from_numpy(array)
    # `data`, or the result would be a view of the integers, which autograd treats apart.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype).data


def view_at(
    tensor: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int
) -> torch.Tensor:
    """A view of the tensor's storage, `offset` bytes after its first element."""
    start = tensor.storage_offset() * tensor.itemsize + offset
    if dtype is not tensor.dtype:
        tensor = tensor.as_strided((0,), (1,), 0).view(dtype)
    return tensor.as_strided(shape, strides, start // dtype.itemsize)
