"""Torch tensors as NumPy arrays and back, with no copy."""

from __future__ import annotations

import functools
from typing import Any, Final

import numpy as np
import torch
import torch.utils.dlpack

from opreg._core import Array, Device
from opreg._core.abstract_eval import as_dtype
from opreg._core.memory.layout import order_of
from opreg._errors import DeviceError, UnsupportedError
from opreg.torch import _private

# NumPy's own dtypes cross as they are. Those of ml_dtypes cross as integers of their width.
_NATIVE: Final = frozenset(
    [torch.bool, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128]
    + [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
_INTEGERS: Final = {1: torch.int8, 2: torch.int16}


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


def torch_device(device: Device | str | int) -> torch.device:
    try:
        return torch.device(device if isinstance(device, int) else str(device))
    except RuntimeError as error:
        raise DeviceError(f"PyTorch has no device {str(device)!r}: {error}") from None


class _Lent:
    """`Tensor.numpy()` would make the storage unresizable for good, and `__dlpack__` is slow."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return _private.to_capsule(self.tensor)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless its memory does not hold its values."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(
            f"an op takes dense tensors, not a sparse or nested one ({tensor.layout}). Call "
            "to_dense(), or pass its parts."
        )
    if tensor.is_conj() or tensor.is_neg() or _private.is_zero_tensor(tensor):
        return tensor.detach().clone()
    return tensor


def to_array(tensor: torch.Tensor) -> Array:
    """An array over the memory of a CPU tensor."""
    tensor = materialized(tensor)
    if tensor.dtype in _NATIVE:
        return np.from_dlpack(_Lent(tensor))
    dtype = numpy_dtype(tensor.dtype)
    return np.from_dlpack(_Lent(tensor.view(_INTEGERS[dtype.itemsize]))).view(dtype)


def fits_torch(array: Any) -> bool:
    """Whether PyTorch can hold this layout. It may be that of a CuPy array."""
    size = array.itemsize
    is_plain = array.dtype.isnative and getattr(array.flags, "aligned", True)
    return is_plain and all(stride >= 0 and stride % size == 0 for stride in array.strides)


def tensor_over(array: Array) -> torch.Tensor:
    """A tensor over the memory of an array that `fits_torch`, read-only or not."""
    dtype = torch_dtype(array.dtype)
    if dtype not in _NATIVE:
        # `data`, or the result would be a view of the integers, which autograd treats apart.
        return tensor_over(array.view(f"i{array.itemsize}")).view(dtype).data
    return (
        torch.from_numpy(array) if array.flags.writeable else torch.utils.dlpack.from_dlpack(array)
    )


def copy_of_array(array: Array) -> torch.Tensor:
    """A tensor in PyTorch's own memory, in the array's order."""
    order = order_of(array.shape, array.strides) or range(array.ndim)
    dtype = torch_dtype(array.dtype.newbyteorder("="))
    tensor = torch.empty_permuted(array.shape, list(order), dtype=dtype, device="cpu")
    to_array(tensor)[...] = array
    return tensor


def from_array(array: Array) -> torch.Tensor:
    """A tensor over the memory of an array, or a copy where PyTorch cannot hold or write that."""
    return (
        tensor_over(array) if array.flags.writeable and fits_torch(array) else copy_of_array(array)
    )


def view_at(
    tensor: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int
) -> torch.Tensor:
    """A view of the tensor's storage, `offset` bytes after its first element."""
    start = tensor.storage_offset() * tensor.itemsize + offset
    if dtype is not tensor.dtype:
        tensor = tensor.as_strided((0,), (1,), 0).view(dtype)
    return tensor.as_strided(shape, strides, start // dtype.itemsize)
