"""Dtypes, their promotion, and conversion between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, default_device
from opreg._core.abstract_eval import as_dtype as any_dtype
from opreg._core.device import Device
from opreg._core.results import wrap_bare
from opreg._errors import CallError, RangeError, ShapeError, UnsupportedError
from opreg._ops.basics import convert, scalar
from opreg._ops.pointwise import kind as kind
from opreg._symbolic import Sym, SymBool, SymFloat, SymInt
from opreg.numpy._placement import beside
from opreg.numpy._placement import device_among as device_among
from opreg.numpy._protocols import implements

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

BOOL = np.dtype(np.bool_)
# The numbers that take the dtype of the array beside them (NEP 50), and the kind that each has.
WEAK: dict[type, Any] = {int: int, float: float, complex: complex, SymInt: int, SymFloat: float}
NUMBERS: dict[type, Any] = {**WEAK, bool: BOOL, SymBool: BOOL}

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype that `dtype` names, if a Tensor can hold it."""
    result = dtype if isinstance(dtype, np.dtype) else any_dtype(dtype)
    if kind(result) not in "biufc":
        raise UnsupportedError(f"A Tensor holds bools and numbers, and no dtype {result}.")
    return result


def as_device(device: Any) -> Device:
    """The device that a factory's `device` argument names."""
    return default_device() if device is None else Device(device)


def number(value: Any, dtype: np.dtype[Any]) -> Tensor:
    """A Python number as a constant operand of `dtype`, which follows the device of its call."""
    try:
        array = np.array(value, dtype)
    except OverflowError as error:
        raise RangeError(f"{error}. Convert the other operand to a wider dtype.") from None
    except (TypeError, ValueError):
        raise CallError(f"The number {value!r} cannot be converted to {dtype}.") from None
    array.setflags(write=False)  # So neither capture nor the tape need copy it.
    return wrap_bare(array)


def weak_scalar(value: Any, dtype: np.dtype[Any], others: list[Any]) -> Tensor:
    if not isinstance(value, Sym):
        number(value, dtype)  # Refuses an integer out of range now, and not when a graph runs.
    with beside(others):
        return scalar(value, dtype)


def cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """`x` itself if it has `dtype`, else a converted copy."""
    if x.dtype == dtype:
        return x
    if x._bare and type(x._buffer) is np.ndarray and not x.shape:
        return wrap_bare(
            x._buffer.astype(dtype)
        )  # Still a constant that follows its call's device.
    return convert(x, dtype)


def check_cast(source: np.dtype[Any], target: np.dtype[Any], casting: Any) -> None:
    if source is not target and not can_cast(source, target, casting):
        raise CallError(
            f"Cannot cast {source} to {target} with casting rule {casting!r}. Use astype() if "
            "the loss is meant."
        )


def _described(value: Any) -> Any:
    """What NumPy's promotion needs to know of a value, with no data in it."""
    if type(value) is Tensor:
        # Not its dtype: NumPy takes those first, and with ml_dtypes the order can matter.
        return np.empty(0, value.dtype)
    if isinstance(value, Sym):
        return BOOL if type(value) is SymBool else WEAK[type(value)]()
    return any_dtype(value) if isinstance(value, str) else value


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """The dtype that NumPy's promotion gives for these arrays, dtypes and numbers."""
    try:
        return np.result_type(*map(_described, arrays_and_dtypes))
    except TypeError as error:
        raise CallError(f"result_type: {error}") from None
    except ValueError as error:
        raise ShapeError(f"result_type: {error}") from None


@implements(np.can_cast)
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether the rule `casting` allows the conversion."""
    try:
        return np.can_cast(_described(from_), _described(to), casting)
    except TypeError as error:
        raise CallError(f"can_cast: {error}") from None
    except ValueError as error:
        raise ShapeError(f"can_cast: {error}") from None


def _dtype_of(value: Any) -> np.dtype[Any]:
    return value.dtype if isinstance(value, (Tensor, np.ndarray)) else any_dtype(value)


def finfo(dtype: Any, /) -> Any:
    """The limits of a floating dtype, or of that of an array."""
    dtype = _dtype_of(dtype)
    if kind(dtype) not in "fc":
        raise ShapeError(f"finfo needs a floating dtype, but got {dtype}.")
    if issubclass(dtype.type, np.inexact):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def iinfo(dtype: Any, /) -> Any:
    """The limits of an integer dtype, or of that of an array."""
    dtype = _dtype_of(dtype)
    if dtype.kind not in "iu":
        raise ShapeError(f"iinfo needs an integer dtype, but got {dtype}.")
    return np.iinfo(dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "real floating", is a given dtype, or any of a tuple."""
    return _is_of(as_dtype(dtype), kind)


def _is_of(dtype: np.dtype[Any], wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return any(_is_of(dtype, each) for each in wanted)
    if not isinstance(wanted, str):
        return dtype == any_dtype(wanted)
    if wanted not in _KINDS:
        raise ShapeError(f"{wanted!r} is not a kind of dtype. The kinds are: {', '.join(_KINDS)}.")
    return kind(dtype) in _KINDS[wanted]
