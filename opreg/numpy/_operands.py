"""How the functions that move elements read their arguments: arrays, sizes, axes and values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, as_scalar, constant
from opreg._core.device import CPU, device_of_buffer
from opreg._errors import CallError, IndexingError, OpregError, RangeError, ShapeError
from opreg._ops import basics
from opreg._ops.shapes import as_shape, normalize_axis
from opreg._symbolic import Size, Sym
from opreg.numpy._conversion import asarray, operand_of, tensor_of
from opreg.numpy._dtypes import cast
from opreg.numpy._placement import is_abstract

INT64 = np.dtype(np.int64)

_ERRORS: dict[type[Exception], type[OpregError]] = {
    IndexError: IndexingError,
    OverflowError: RangeError,
    ValueError: ShapeError,
    TypeError: CallError,
}


def translated(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with NumPy's errors raised as the OpregErrors of the same built-ins."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OpregError:
            raise
        except (IndexError, OverflowError, ValueError, TypeError) as error:
            ours = next(ours for kind, ours in _ERRORS.items() if isinstance(error, kind))
            raise ours(str(error)) from None

    return wrapper


def keep_scalar(result: Tensor, x: Any) -> Tensor:
    """What NumPy does with a method of its own gives a scalar again for a scalar."""
    was_scalar = x._scalar if isinstance(x, Tensor) else isinstance(x, np.generic)
    return as_scalar(basics.copy(result, "K")) if was_scalar and result.ndim == 0 else result


def is_traced(value: Any) -> bool:
    """Whether this is, or is a nested list that holds, a Tensor or a symbolic number."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Tensor | Sym)


def beside(x: Tensor, value: Any) -> Tensor:
    """`value` as a Tensor. Only a Tensor has a device of its own: all else follows `x`."""
    if isinstance(value, Tensor):
        return value
    if x.device is CPU or is_traced(value) or device_of_buffer(value) not in (None, CPU):
        return operand_of(value, (x,))
    array = translated(np.asarray)(value)
    if is_abstract([x]):
        return abstract_tensor(array.shape, array.dtype, x.device)
    return constant(array, x.device)


def as_arrays(values: Any) -> list[Tensor]:
    """Each of `values` as a Tensor, with bare ones on the device of the first Tensor."""
    values = list(values)
    first = next((value for value in values if isinstance(value, Tensor)), None)
    return [tensor_of(value) if first is None else beside(first, value) for value in values]


def stored(x: Tensor, value: Any, dtype: Any = None) -> Tensor:
    """`value` as assignment converts it to `dtype`, or to that of `x`: a Python number must fit."""
    dtype = x.dtype if dtype is None else dtype
    if isinstance(value, Sym):
        return basics.scalar(value, dtype, x.device)
    if isinstance(value, Tensor | np.ndarray):
        return cast(beside(x, value), dtype)
    if is_traced(value):
        return asarray(value, dtype, device=x.device)
    return beside(x, _constant(value, dtype))


@translated
def _constant(value: Any, dtype: Any) -> Any:
    array = np.array(value, dtype)
    array.setflags(write=False)  # So neither capture nor the tape need copy it.
    return array


def count_up(x: Tensor, n: Size) -> Tensor:
    """0, 1, ..., n - 1 as int64, on the device of `x`."""
    return (
        abstract_tensor((n,), INT64, x.device)
        if is_abstract([x])
        else basics.iota(n, INT64, x.device)
    )


def is_sequence(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range)


def as_axes(value: Any, ndim: int) -> tuple[int, ...]:
    """One axis, or a sequence of distinct ones, counted from the front."""
    axes = tuple(normalize_axis(axis, ndim) for axis in as_shape(value))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"An axis is repeated in {value!r}.")
    return axes


def check_target(x: Any, function: str) -> None:
    """Refuse to write what is not a mutable Tensor."""
    if not isinstance(x, Tensor) or x._scalar:
        what = "a scalar, which is immutable" if isinstance(x, Tensor) else type(x).__name__
        raise CallError(f"{function} writes an array, but got {what}.")


def write_bare(function: Callable[..., Any], *args: Any) -> None:
    """Let NumPy write a bare array. A Tensor that cannot give its data refuses, with the cure."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(unwrap, value))
        return np.asarray(value) if isinstance(value, Tensor) else value

    translated(function)(*map(unwrap, args))
