"""The factories. Their sizes may be symbolic, and they follow the device of an impl's call."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core import Device, Tensor
from opreg._errors import CallError, ShapeError
from opreg._ops import basics
from opreg._ops.protocol import np_protocol
from opreg._ops.shapes import as_shape, as_size, check_sizes
from opreg._ops.writes import assign
from opreg._symbolic import Sym, SymFloat, expect, same, sym_max
from opreg.numpy._conversion import as_order, asarray, operand_of, promote, tensor_of
from opreg.numpy._dtypes import (
    NUMBERS,
    as_device,
    as_dtype,
    cast,
    device_among,
    kind,
    number,
    result_type,
)
from opreg.numpy._manipulation import broadcast_arrays, broadcast_to, moveaxis
from opreg.numpy._placement import beside
from opreg.numpy._protocols import implements, unsupported

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "indices",
    "ix_",
    "linspace",
    "logspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tri",
    "zeros",
    "zeros_like",
]

_UNSET: Any = object()  # The value of `empty`.
_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def _filled(shape: Any, value: Any, dtype: Any, order: Any, device: Any) -> Tensor:
    dtype, order = _FLOAT64 if dtype is None else as_dtype(dtype), as_order(order, "C")
    if order not in "CF":
        raise ShapeError(f"A new array's order is 'C' or 'F', but got {order!r}.")
    place, sizes = as_device(device), as_shape(shape)
    if value is not _UNSET and not _is_number(value, dtype):
        values = asarray(value, dtype, device=place)
        return basics.copy(broadcast_to(values, sizes), order)
    sizes = sizes if order == "C" else sizes[::-1]
    if value is _UNSET:
        result = basics.empty(sizes, dtype, place)
    else:
        result = basics.full(sizes, value, dtype, place)
    return result if order == "C" else result.T


def _is_number(value: Any, dtype: np.dtype[Any]) -> bool:
    if type(value) is int and value not in (0, 1):
        number(value, dtype)  # Refuses one that does not fit.
    return type(value) in NUMBERS


def _filled_like(x: Any, value: Any, dtype: Any, order: Any, shape: Any, device: Any) -> Tensor:
    x, order = tensor_of(x), as_order(order)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    place = device_among((x,)) if device is None else Device(device)
    if order == "A":
        raise unsupported("The option `order='A'` of a factory")
    if order != "K" or place is not x.device:
        order = "F" if order == "F" else "C"
        with beside((x,)):
            return _filled(x.shape if shape is None else shape, value, dtype, order, place)
    if _is_number(value, dtype):
        return basics.full_like(x, value, dtype, shape)
    result = basics.empty_like(x, dtype, shape)
    if value is not _UNSET:
        assign(result, operand_of(value, (result,)))
    return result


@implements(np.empty)
def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Tensor:
    """A new Tensor whose elements are yet to be written."""
    return _filled(shape, _UNSET, dtype, order, device)


@implements(np.zeros)
def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Tensor:
    """A new Tensor of zeros."""
    return _filled(shape, 0, dtype, order, device)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Tensor:
    """A new Tensor of ones."""
    return _filled(shape, 1, dtype, order, device)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Tensor:
    """A new Tensor filled with a number, or with an array that broadcasts to `shape`."""
    place = device_among((fill_value,)) if device is None else device
    if dtype is None:
        is_number = type(fill_value) in NUMBERS
        dtype = result_type(fill_value) if is_number else tensor_of(fill_value).dtype
    return _filled(shape, fill_value, dtype, order, place)


@implements(np.empty_like)
def empty_like(
    x: Any,
    /,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """As `empty`, with the shape, dtype, layout and device of `x` as the defaults."""
    return _filled_like(x, _UNSET, dtype, order, shape, device)


@implements(np.zeros_like)
def zeros_like(
    x: Any,
    /,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """As `zeros`, with the shape, dtype, layout and device of `x` as the defaults."""
    return _filled_like(x, 0, dtype, order, shape, device)


@implements(np.ones_like)
def ones_like(
    x: Any,
    /,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """As `ones`, with the shape, dtype, layout and device of `x` as the defaults."""
    return _filled_like(x, 1, dtype, order, shape, device)


@implements(np.full_like)
def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """As `full`, with the shape, dtype, layout and device of `x` as the defaults."""
    return _filled_like(x, fill_value, dtype, order, shape, device)


@implements(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Values from `start` in steps of `step`, up to but without `stop`."""
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    if stop is None:
        raise CallError("arange needs `stop`.")
    given = (start, stop, 1 if step is None else step)
    place = device_among(given) if device is None else Device(device)
    types = [result_type(x) if type(x) in NUMBERS else tensor_of(x).dtype for x in given]
    dtype = result_type(_INT64, *types) if dtype is None else as_dtype(dtype)
    if any(each.kind == "c" for each in types) or kind(dtype) == "b":
        raise unsupported("arange with complex bounds or of dtype bool")
    start, stop, step = (x if type(x) in NUMBERS else _item(x) for x in given)
    expect(step != 0, lambda: ShapeError("arange needs a step that is not 0."))
    if not any(isinstance(x, (float, SymFloat)) for x in (start, stop, step)):
        size = -((start - stop) // step)
    elif isinstance(span := (stop - start) / step, Sym) or math.isfinite(span):
        size = math.ceil(span)
    else:
        raise ShapeError(f"arange cannot count from {start} to {stop} in steps of {step}.")
    counts = (
        basics.iota(sym_max(size, 0), dtype, place) if same(start, 0) and same(step, 1) else None
    )
    return _steps(given, sym_max(size, 0), dtype, place) if counts is None else counts


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else tensor_of(value).item()


def _steps(given: tuple[Any, ...], size: Any, dtype: np.dtype[Any], device: Device) -> Tensor:
    """As NumPy, which rounds the first two elements to `dtype` and goes on by their difference."""
    start, _, step = given
    working = _FLOAT32 if kind(dtype) == "f" and dtype.itemsize < 4 else dtype
    first, second = (cast(cast(operand_of(x, ()), dtype), working) for x in (start, start + step))
    counts = basics.iota(size, working, device)
    return cast(counts * (second - first) + first, dtype)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, which may be arrays."""
    num = as_size(num)
    check_sizes([num])
    place = device_among((start, stop)) if device is None else Device(device)
    start, stop, _ = (x.to(place) for x in promote(start, stop, 1.0))
    gaps = sym_max(num - 1 if endpoint else num, 1)
    step = (stop - start) / gaps
    with beside((start, stop)):
        index = basics.iota(num, _INT64, place).reshape(num, *(1,) * step.ndim)
    result = cast(index, step.dtype) * step + start
    if endpoint:
        result = np_protocol.where(index == gaps, stop, result)
    result = moveaxis(result, 0, axis) if axis != 0 else result
    if dtype is not None:
        result = cast(
            np_protocol.floor(result) if as_dtype(dtype).kind in "iu" else result, as_dtype(dtype)
        )
    if not retstep:
        return result
    return result, step if num > endpoint else math.nan


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    if type(base) not in NUMBERS and tensor_of(base).ndim:
        raise unsupported("logspace with an array as its `base`")
    result: Tensor = np_protocol.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return result if dtype is None else cast(result, as_dtype(dtype))


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Tensor:
    """A matrix of zeros with ones on the diagonal that is `k` above the main one."""
    rows, columns = _rows_and_columns(N, M, k, device)
    return asarray(
        rows == columns, _FLOAT64 if dtype is None else dtype, None if order == "C" else order
    )


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A matrix with ones on and below the diagonal that is `k` above the main one."""
    rows, columns = _rows_and_columns(N, M, k, device)
    return asarray(rows >= columns, _FLOAT64 if dtype is None else dtype)


def _rows_and_columns(height: Any, width: Any, k: Any, device: Any) -> tuple[Tensor, Tensor]:
    """Indices that broadcast to a matrix, and are equal on its diagonal `k`."""
    sizes = (height, height if width is None else width)
    rows, columns = (basics.iota(as_size(size), _INT64, as_device(device)) for size in sizes)
    return rows[:, None] + as_size(k), columns


@implements(np.identity)
def identity(n: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


@implements(np.meshgrid)
def meshgrid(
    *arrays: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    """The coordinates of each point of the grid that the 1-d `arrays` span."""
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"meshgrid's indexing is 'xy' or 'ij', but got {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    grids = []
    for axis, array in zip(axes, arrays, strict=True):
        with beside(arrays):
            x = asarray(array)
        grids.append(x.reshape([x.size if each == axis else 1 for each in range(len(axes))]))
    if not sparse:
        grids = list(broadcast_arrays(*grids))
    return tuple(grid.copy() if copy else grid for grid in grids)


def indices(
    dimensions: Any, dtype: Any = np.int64, sparse: bool = False, *, device: Any = None
) -> Any:
    """The index along each axis of each element of an array of shape `dimensions`."""
    ranges = [arange(size, dtype=dtype, device=device) for size in as_shape(dimensions)]
    grids = meshgrid(*ranges, copy=False, sparse=sparse, indexing="ij")
    if sparse:
        return grids
    return asarray(grids) if grids else empty(0, dtype, device=device)


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Tensor, ...]:
    """Index arrays that select the cross product of the 1-d `args`."""
    vectors = []
    for arg in args:
        is_empty_list = isinstance(arg, (list, tuple)) and not arg
        with beside(args):
            x = asarray(arg, _INT64 if is_empty_list else None)
        if x.ndim != 1:
            raise ShapeError(f"ix_ takes 1-d indices, but got shape {x.shape}.")
        vectors.append(np_protocol.flatnonzero(x) if x.dtype.kind == "b" else x)
    return meshgrid(*vectors, copy=False, sparse=True, indexing="ij")
