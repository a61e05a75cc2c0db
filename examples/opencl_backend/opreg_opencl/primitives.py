"""A pure kernel for each primitive. `opreg.ops.prim.<name>.__doc__` gives its exact meaning.

opreg has checked shapes and dtypes before a kernel runs, and has done all broadcasting.
"""

import dataclasses
import math
from functools import partial

import numpy as np

import opreg
from opreg_opencl.runtime import C_TYPES, copy, download, empty, launch, upload

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)

# In the order of the enums in kernels.cl.
BINARY = ("add", "subtract", "multiply", "divide", "fmod", "power", "maximum", "minimum")
BINARY += ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
UNARY = ("floor", "rint", "sqrt", "exp", "log", "sin", "cos", "arctan", "tanh", "erf")
REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max")
COMPARISONS = ("less", "equal")


def primitive(function):
    return opreg.impl(f"prim::{function.__name__.rstrip('_')}", "opencl")(function)


def _like(x, shape=None, dtype=None):
    return empty(x.shape if shape is None else shape, x.dtype if dtype is None else dtype, x.index)


def _bits(x):
    """A kernel that only moves elements is built once for each size of them."""
    return {1: BOOL, 4: INT32, 8: INT64}[x.dtype.itemsize]


def _around(shape, axis):
    """The number of elements before an axis, along it and after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


# Element by element


def _pointwise(kernel, code, *operands):
    x = operands[0]
    if kernel == "binary" and BINARY[code] == "power" and x.dtype.kind == "i":
        _check_range(convert(operands[1], INT64), 2**63 - 1, "an exponent", ValueError)
    out = _like(x, dtype=BOOL if kernel == "compare" else None)
    launch(kernel, x.dtype, x.size, out, *operands, code)
    return out


def _reduce(code, x, axes):
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = x if [*kept, *axes] == sorted([*kept, *axes]) else transpose(x, [*kept, *axes])
    out = _like(x, [x.shape[axis] for axis in kept])
    launch("reduce", x.dtype, out.size, out, rows, math.prod(x.shape[a] for a in axes), code)
    return out


for _names, _kernel in (
    (BINARY, partial(_pointwise, "binary")),
    (UNARY, partial(_pointwise, "unary")),
    (COMPARISONS, partial(_pointwise, "compare")),
    (REDUCTIONS, _reduce),
):
    for _code, _name in enumerate(_names):
        opreg.impl(f"prim::{_name}", "opencl")(partial(_kernel, _code))


@primitive
def where(condition, x, y):
    out = _like(x)
    launch("choose", _bits(x), x.size, out, condition, x, y)
    return out


@primitive
def convert(x, dtype):
    if dtype == x.dtype:
        return copy(x)
    out = _like(x, dtype=dtype)
    launch("cast", x.dtype, x.size, out, x, list(C_TYPES).index(dtype))
    return out


@primitive
def bitcast(x, dtype):
    last = [size * x.dtype.itemsize // dtype.itemsize for size in x.shape[-1:]]
    return dataclasses.replace(copy(x), shape=(*x.shape[:-1], *last), dtype=dtype)


@primitive
def scalar(value, dtype, device):
    return upload(np.array(value, dtype), device.index)


@primitive
def iota(size, dtype, device):
    out = empty((size,), dtype, device.index)
    launch("iota", dtype, size, out)
    return out


# Moving elements


def _strides(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _move(kernel, dense, strided, first, strides):
    """Copies between all of `dense` and the elements of `strided` at `first + index * strides`."""
    layout = upload(np.array([*zip(dense.shape, strides, strict=True)], np.int64), dense.index)
    launch(kernel, _bits(dense), dense.size, dense, strided, layout, len(strides), first)
    return dense


def _box(x, starts, steps):
    strides = _strides(x.shape)
    first = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return first, [step * stride for step, stride in zip(steps, strides, strict=True)]


@primitive
def reshape(x, shape):
    return dataclasses.replace(x, shape=tuple(shape))  # The schema lets a view share memory.


@primitive
def transpose(x, axes):
    out, strides = _like(x, [x.shape[axis] for axis in axes]), _strides(x.shape)
    return _move("gather", out, x, 0, [strides[axis] for axis in axes])


@primitive
def broadcast(x, shape):
    strides = [
        stride * (size != 1) for size, stride in zip(x.shape, _strides(x.shape), strict=True)
    ]
    return _move("gather", _like(x, shape), x, 0, strides)


@primitive
def slice_(x, starts, sizes, steps):
    return _move("gather", _like(x, sizes), x, *_box(x, starts, steps))


def write_slice(x, update, starts, steps):
    _move("spread", update, x, *_box(x, starts, steps))


@primitive
def update_slice(x, update, starts, steps):
    out = copy(x)
    write_slice(out, update, starts, steps)
    return out


@primitive
def concatenate(arrays, axis):
    shape = list(arrays[0].shape)
    shape[axis] = sum(x.shape[axis] for x in arrays)
    out, starts = _like(arrays[0], shape), [0] * len(shape)
    for x in arrays:
        write_slice(out, x, starts, [1] * len(shape))
        starts[axis] += x.shape[axis]
    return out


def _check_range(indices, highest, what="an index", error=IndexError):
    outside = upload(np.zeros((), BOOL), indices.index)
    launch("check_range", INT64, indices.size, outside, indices, highest)
    if download(outside):
        raise error(f"{what} is not between 0 and {highest}")


@primitive
def take(x, indices, axis):
    _, size, after = _around(x.shape, axis)
    _check_range(indices, size - 1)
    out = _like(x, (*x.shape[:axis], indices.size, *x.shape[axis + 1 :]))
    launch("take", _bits(x), out.size, out, x, indices, indices.size, size, after)
    return out


def _scatter(x, indices, updates, axis, adds):
    before, size, after = _around(x.shape, axis)
    _check_range(indices, size - 1)
    out = copy(x)
    launch(
        "scatter", x.dtype, before * after, out, updates, indices, indices.size, size, after, adds
    )
    return out


@primitive
def scatter(x, indices, updates, axis):
    return _scatter(x, indices, updates, axis, False)


@primitive
def scatter_add(x, indices, updates, axis):
    return _scatter(x, indices, updates, axis, True)


@primitive
def nonzero(mask):
    counts = cumsum(convert(mask, INT64), 0)
    total = int(download(slice_(counts, [mask.size - 1], [1], [1]))[0]) if mask.size else 0
    out = _like(counts, (total,))
    launch("compact", INT64, mask.size, out, mask, counts)
    return out


# Along an axis


@primitive
def cumsum(x, axis):
    before, size, after = _around(x.shape, axis)
    out = _like(x)
    launch("cumsum", x.dtype, before * after, out, x, size, after)
    return out


@primitive
def argsort(x, axis):
    _, size, after = _around(x.shape, axis)
    order, spare = _like(x, dtype=INT64), _like(x, dtype=INT64)
    for level in range(max((size - 1).bit_length(), 1)):
        order, spare = spare, order
        launch("merge", x.dtype, x.size, order, spare, x, size, after, 2**level)
    return order


@primitive
def matmul(x, y):
    (rows, inner), columns = x.shape[-2:], y.shape[-1]
    out = _like(x, (*x.shape[:-1], columns))
    strips = math.prod(x.shape[:-1]) * -(-columns // 64)
    launch("matmul", x.dtype, strips, out, x, y, rows, inner, columns)
    return out
