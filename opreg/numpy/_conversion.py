"""Makes Tensors of arrays, numbers and nested lists."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, as_scalar, constant
from opreg._core.describe import user_line
from opreg._core.device import CPU, Device, device_of_buffer
from opreg._core.results import overrides_ndarray, subclass_refusal, wrap_bare
from opreg._core.stack import current_tracer
from opreg._core.tensor import borrow
from opreg._errors import CallError, OpregError, RangeError, ShapeError, UnsupportedError
from opreg._ops import basics, views
from opreg._ops.protocol import np_protocol
from opreg._symbolic import Sym, SymBool, SymFloat, SymInt
from opreg._symbolic.callers import is_users
from opreg.numpy._dtypes import (
    NUMBERS,
    as_device,
    as_dtype,
    cast,
    device_among,
    result_type,
    weak_scalar,
)
from opreg.numpy._ordinary.memory import OpenArray, TracedArray, with_tensors
from opreg.numpy._placement import is_abstract
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._scalar_casts import checked

__all__ = ["array", "asarray", "astype", "from_dlpack"]

_DEFAULT_DTYPES = {SymInt: np.int64, SymFloat: np.float64, SymBool: np.bool_}
_OPERANDS = (Tensor, np.ndarray, np.generic, Sym, int, float, complex, list, tuple, range)
_MAX_DEPTH = 64  # NumPy's limit on the number of axes.


def is_operand(value: Any) -> bool:
    """Whether an operator should take this value, and not leave the call to it."""
    return isinstance(value, _OPERANDS)


def tensor_of(value: Any) -> Tensor:
    """Any value as a Tensor, for reading: nothing is copied, and a scalar stays one."""
    return value if type(value) is Tensor else operand_of(value, ())


def operand_of(value: Any, others: Iterable[Any]) -> Tensor:
    """As `tensor_of`. What has no device of its own goes to that of the Tensors among `others`."""
    if type(value) is Tensor:
        return value
    if type(value) in (np.ndarray, OpenArray, TracedArray) or isinstance(value, np.generic):
        as_dtype(value.dtype)
        return wrap_bare(value)
    device = device_among(others)
    if isinstance(value, Sym):
        return as_scalar(basics.scalar(value, _DEFAULT_DTYPES[type(value)], device))
    if _holds_tensors(value):
        return asarray(value, device=None if _holds_tensors(value, Tensor) else device)
    if device_of_buffer(value) not in (None, CPU):
        return wrap_bare(value)
    array = _to_numpy(value, None, "K", None)
    if not array.ndim:
        return wrap_bare(array[()] if type(value) in NUMBERS else array)
    return (
        abstract_tensor(array.shape, array.dtype, device)
        if is_abstract(others)
        else constant(array, device)
    )


def _holds_tensors(value: Any, kinds: Any = (Tensor, Sym), depth: int = 0) -> bool:
    if not isinstance(value, (list, tuple)):
        return isinstance(value, kinds)
    if depth > _MAX_DEPTH:
        raise ShapeError(f"A nested list is more than {_MAX_DEPTH} deep, or holds itself.")
    if set(map(type, value)) <= {int, float, bool}:
        return False
    return any(_holds_tensors(item, kinds, depth + 1) for item in value)


def _to_numpy(value: Any, dtype: Any, order: Any, copy: bool | None) -> Any:
    if overrides_ndarray(value):
        raise UnsupportedError(subclass_refusal("This operand", value))
    try:
        array = np.array(value, dtype, order=order, copy=copy)
    except OpregError:
        raise
    except OverflowError as error:
        raise RangeError(str(error)) from None
    except (TypeError, ValueError) as error:
        ours = CallError if isinstance(error, TypeError) else ShapeError
        raise ours(f"Cannot make a Tensor of this {type(value).__name__}: {error}") from None
    as_dtype(array.dtype)
    return array


def as_order(order: Any, default: str = "K") -> str:
    letter = default if order is None else order.upper() if isinstance(order, str) else order
    if letter not in ("K", "A", "C", "F"):
        raise ShapeError(f"order must be 'C', 'F', 'A' or 'K', but got {order!r}.")
    return str(letter)


def converted(x: Tensor, dtype: Any, order: str, copy: bool | None, device: Any) -> Tensor:
    """`x` in a dtype, order and device. It is copied if `copy`, or if one of them changes."""
    result = x if device is None else x.to(device)
    result = result if dtype is None or dtype == x.dtype else basics.convert(result, dtype)
    if (copy and result is x) or (result is x and x._bare):
        result = basics.copy(x, order)
    elif order == "C" and result.ndim:
        result = contiguous(result) if copy is not False else _unmoved(result, False)
    elif order == "F" and result.ndim:
        result = contiguous(result.T).T if copy is not False else _unmoved(result, True)
    if copy is False and result is not x:
        raise ShapeError("copy=False, but the dtype or the device has to change.")
    return result


def _unmoved(x: Tensor, reverse: bool) -> Tensor:
    """`x`, if it is in C order, or with `reverse` in Fortran order."""
    step, axes = x.dtype.itemsize, list(zip(x.shape, x.strides, strict=True))
    for size, stride in axes if reverse else reversed(axes):
        if size != 1 and stride != step and x.size != 0:
            raise ShapeError("copy=False, but the order in memory has to change.")
        step *= size
    return x


@implements(np.asarray, np.asanyarray)
def asarray(
    obj: Any, /, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Tensor:
    """`obj` as a Tensor, which shares its memory unless `copy` is true or something must change.

    It takes Tensors, arrays, numbers, symbolic sizes, and nested lists of any of them.
    """
    if type(obj) is TracedArray:
        obj = with_tensors(obj)
    if type(obj) is Tensor and obj._origin and not obj._scalar and is_users(sys._getframe(1)):
        obj = views.getitem(obj, (...,))  # Untraced, the argument is no Tensor and the result is.
    as_it_is = dtype is None and order is None and device is None and not copy
    if as_it_is and type(obj) is Tensor and not obj._scalar and not obj._bare:
        return obj
    dtype, order = None if dtype is None else as_dtype(dtype), as_order(order)
    if type(obj) is Tensor and not obj._scalar:
        return converted(obj, dtype, order, copy, device)
    if device_of_buffer(obj) not in (None, CPU) and type(obj) is not Tensor:
        return converted(borrow(obj, wrap_bare(obj).device), dtype, order, copy, device)
    if not _holds_tensors(obj):
        place = CPU if device is None and copy is False else as_device(device)
        return _adopt(_to_numpy(obj, dtype, order, copy), place, copy)
    if copy is False:
        raise ShapeError("copy=False, but a scalar or a list has no memory to share.")
    if type(obj) is Tensor:
        return converted(obj, dtype, order, True, device)
    obj = with_tensors(obj)
    leaves = _leaves(obj)
    place = device_among(leaves) if device is None else Device(device)
    dtype = result_type(*map(_dtype_of, leaves)) if dtype is None else dtype
    return converted(_assemble(obj, dtype, place, is_abstract(leaves)), None, order, None, None)


def _adopt(array: Any, device: Device, copy: bool | None) -> Tensor:
    if device is not CPU:
        if copy is False:
            raise ShapeError(f"copy=False, but the data has to move to {device}.")
        return basics.copy(constant(array, device), "K")
    tracer = current_tracer()
    own = None if tracer is None else tracer.constant(array)
    return borrow(array, CPU) if own is None else own


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


def _dtype_of(leaf: Any) -> Any:
    """In a list, a Python number is not weak."""
    if isinstance(leaf, Sym):
        return _DEFAULT_DTYPES[type(leaf)]
    return leaf.dtype if type(leaf) is Tensor else _to_numpy(leaf, None, "K", None).dtype


def _assemble(value: Any, dtype: np.dtype[Any], device: Device, abstract: bool) -> Tensor:
    if type(value) is Tensor:
        return cast(checked(value, dtype).to(device), dtype)
    if isinstance(value, Sym):
        return basics.scalar(value, dtype, device)
    if not _holds_tensors(value):
        array = _to_numpy(value, dtype, "C", True)
        return (
            abstract_tensor(array.shape, dtype, device) if abstract else _adopt(array, device, True)
        )
    items = [_assemble(item, dtype, device, abstract) for item in value]
    return contiguous(np_protocol.stack(items))


@implements(np.array)
def array(
    obj: Any,
    /,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    ndmin: int = 0,
    device: Any = None,
) -> Tensor:
    """As `asarray`, but it copies by default."""
    result = asarray(obj, dtype, order, device=device, copy=copy)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@implements(np.asfortranarray)
def _asfortranarray(a: Any, dtype: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A Tensor that shares the memory of another library's array."""
    x = with_tensors(x)
    if type(x) is not Tensor and device_of_buffer(x) in (None, CPU):
        if not hasattr(x, "__dlpack__"):
            raise CallError(f"from_dlpack needs an array with __dlpack__, not {type(x).__name__}.")
        x = np.from_dlpack(x)
    elif type(x) is not Tensor and not hasattr(x, "__array_function__"):
        raise unsupported(f"DLPack import from {device_of_buffer(x)}")
    return asarray(x, device=device, copy=copy)


def promote(*values: Any) -> list[Tensor]:
    """The values as Tensors of their common dtype, which Python's numbers do not widen."""
    held = [value if type(value) in NUMBERS else operand_of(value, values) for value in values]
    dtype = result_type(*held)
    return [cast(x, dtype) if type(x) is Tensor else weak_scalar(x, dtype, held) for x in held]


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` in another dtype. With `copy=False` it is `x` itself if nothing has to change."""
    x = tensor_of(x)
    result = converted(x, as_dtype(dtype), "K", copy or None, device)
    return as_scalar(result) if x._scalar else result


def contiguous(x: Tensor) -> Tensor:
    """`x` in C order. Untraced that may be `x` itself, which `is` can tell from this view."""
    if x._owner is not None:
        x._owner.new_object_at = user_line()
    return views.contiguous(x)
