"""Making, copying and converting arrays, and the passage between arrays and numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import (
    CPU,
    Array,
    Device,
    Tensor,
    abstract_tensor,
    as_scalar,
    call,
    constant,
    default_device,
    define_builtin,
    hooks,
    is_floating,
    memo,
)
from opreg._core.describe import describe, user_line
from opreg._core.facts import UNARY_LINEAR
from opreg._core.memory.layout import zeros_with
from opreg._core.memory.overlap import overlaps_itself
from opreg._errors import CallError, RequirementError, ShapeError, UnsupportedError
from opreg._ops import views
from opreg._ops.shapes import as_shape, check_sizes
from opreg._symbolic import Sym, SymBool, SymFloat, data_symbol, expect
from opreg._symbolic.nodes import Kind


def _new(shape: Any, dtype: Any, device: Device) -> Tensor:
    check_sizes(shape)
    return abstract_tensor(shape, dtype, device)


def _as_is(ctx: Any, grad: Tensor) -> Tensor:
    return grad


SCALAR = define_builtin(
    "prim::scalar(Scalar value, ScalarType dtype, Device device) -> Tensor",
    cpu=lambda value, dtype, device: np.array(value, dtype),
    abstract=lambda value, dtype, device: abstract_tensor((), dtype, device),
)
SCALAR.__doc__ = "A 0-d array that holds `value`."

IOTA = define_builtin(
    "prim::iota(SymInt size, ScalarType dtype, Device device) -> Tensor",
    cpu=lambda size, dtype, device: np.arange(size).astype(dtype, copy=False),
    abstract=lambda size, dtype, device: _new((size,), dtype, device),
    layout="C",
)
IOTA.__doc__ = "The 1-d array 0, 1, ..., size - 1."

CONVERT = define_builtin(
    "prim::convert(Tensor x, ScalarType dtype) -> Tensor",
    cpu=lambda x, dtype: x.astype(dtype),
    abstract=lambda x, dtype: abstract_tensor(x.shape, dtype, x.device),
    autograd=_as_is,
    saves=(),
    elementwise=True,
    linear=UNARY_LINEAR,
    layout="K",
)
CONVERT.__doc__ = "A copy in `dtype`, as NumPy's `astype`: floats go to integers by truncation."


def scalar(value: Any, dtype: Any, device: Device | None = None) -> Tensor:
    return call(SCALAR, value, np.dtype(dtype), device or default_device())  # type: ignore[no-any-return]


def iota(size: Any, dtype: Any = np.int64, device: Device | None = None) -> Tensor:
    return call(IOTA, size, np.dtype(dtype), device or default_device())  # type: ignore[no-any-return]


def convert(x: Any, dtype: Any) -> Tensor:
    """Always a copy, even in the same dtype."""
    return call(CONVERT, x, np.dtype(dtype))  # type: ignore[no-any-return]


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else convert(x, dtype)


def bitcast(x: Any, dtype: Any) -> Tensor:
    return call(views.BITCAST, x, np.dtype(dtype))  # type: ignore[no-any-return]


def copy_with_strides(x: Array) -> Array:
    """A copy that a kernel cannot tell from `x`, gaps and reversed axes included."""
    if x.flags.c_contiguous or x.flags.f_contiguous or overlaps_itself(x):
        return x.copy(order="K")
    if type(x) is not np.ndarray:
        return x.copy(order="K")
    result = zeros_with(list(x.shape), x.dtype, x.strides)
    result[...] = x
    return result


def _copy(x: Array, order: Any) -> Array:
    return copy_with_strides(x) if order == "strides" else x.copy(order=order)


def _copy_composite(x: Tensor, order: str) -> Tensor:
    if order == "F" and x.ndim > 1:
        reverse = list(range(x.ndim))[::-1]
        return views.transpose(copy(views.transpose(x, reverse)), reverse)
    result = convert(x, x.dtype)
    # Flattening changes no value. It keeps the promise of C order for the kernels that follow.
    if order == "C" and x.ndim > 1:
        result = views.reshape(views.reshape(result, [x.size]), x.shape)
    return result


COPY = define_builtin(
    "opreg::copy(Tensor x, str order) -> Tensor",
    cpu=_copy,
    abstract=lambda x, order: abstract_tensor(x.shape, x.dtype, x.device),
    autograd=_as_is,
    composite=_copy_composite,
    saves=(),
    linear=UNARY_LINEAR,
    moves_data=True,
    layout=lambda x, order: {"C": "C", "F": None, "strides": "same"}.get(order, "K"),
    vmap=lambda ctx, x, order: NotImplemented if order == "F" else copy(x, order),
)


def copy(x: Any, order: str = "C") -> Tensor:
    """`order` is one of NumPy's, or "strides" for the very strides of `x`."""
    return call(COPY, x, order)  # type: ignore[no-any-return]


def _full_composite(shape: Any, value: Any, dtype: Any, device: Device) -> Tensor:
    if not isinstance(value, Sym):
        value = np.full((), value, dtype).item()
    return convert(views.broadcast(scalar(value, dtype, device), shape), dtype)


FULL = define_builtin(
    "opreg::full(SymInt[] shape, Scalar value, ScalarType dtype, Device device) -> Tensor",
    # np.zeros gets untouched pages from the system, where np.full writes each one.
    cpu=lambda shape, value, dtype, device: (
        np.zeros(shape, dtype) if type(value) is int and not value else np.full(shape, value, dtype)
    ),
    abstract=lambda shape, value, dtype, device: _new(shape, dtype, device),
    composite=_full_composite,
    layout="C",
    moves_data=True,
)
EMPTY = define_builtin(
    "opreg::empty(SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
    cpu=lambda shape, dtype, device: np.empty(shape, dtype),
    abstract=_new,
    composite=lambda shape, dtype, device: full(shape, 0, dtype, device),
    layout="C",
    moves_data=True,
)
# The zeros into which a capture copies inputs that overlap in part. It is an op of its own so that
# `copies()` still finds it once its graph has become part of another.
JOINT_MEMORY = define_builtin(
    "opreg::joint_memory(int size, ScalarType dtype, Device device) -> Tensor",
    cpu=lambda size, dtype, device: np.zeros(size, dtype),
    abstract=lambda size, dtype, device: _new([size], dtype, device),
    composite=lambda size, dtype, device: full([size], 0, dtype, device),
    layout="C",
)
FULL_LIKE = define_builtin(
    "opreg::full_like(Tensor x, Scalar value, ScalarType dtype, SymInt[] shape) -> Tensor",
    cpu=lambda x, value, dtype, shape: np.full_like(x, value, dtype, shape=shape),
    abstract=lambda x, value, dtype, shape: _new(shape, dtype, x.device),
    composite=lambda x, value, dtype, shape: full(shape, value, dtype, x.device),
    nondifferentiable=True,
    moves_data=True,
    layout="first",
)
EMPTY_LIKE = define_builtin(
    "opreg::empty_like(Tensor x, ScalarType dtype, SymInt[] shape) -> Tensor",
    cpu=lambda x, dtype, shape: np.empty_like(x, dtype, shape=shape),
    abstract=lambda x, dtype, shape: _new(shape, dtype, x.device),
    composite=lambda x, dtype, shape: empty(shape, dtype, x.device),
    nondifferentiable=True,
    moves_data=True,
    layout="first",
)


def full(shape: Any, value: Any, dtype: Any, device: Device | None = None) -> Tensor:
    """`value` is a Python or symbolic number."""
    return call(FULL, as_shape(shape), value, np.dtype(dtype), device or default_device())  # type: ignore[no-any-return]


def empty(shape: Any, dtype: Any, device: Device | None = None) -> Tensor:
    return call(EMPTY, as_shape(shape), np.dtype(dtype), device or default_device())  # type: ignore[no-any-return]


def full_like(x: Tensor, value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    dtype, shape = _like(x, dtype, shape)
    if x._unsaved is not None:
        return full(shape, value, dtype, x.device)
    return call(FULL_LIKE, x, value, dtype, shape)  # type: ignore[no-any-return]


def empty_like(x: Tensor, dtype: Any = None, shape: Any = None) -> Tensor:
    dtype, shape = _like(x, dtype, shape)
    if x._unsaved is not None:
        return empty(shape, dtype, x.device)
    return call(EMPTY_LIKE, x, dtype, shape)  # type: ignore[no-any-return]


def _like(x: Tensor, dtype: Any, shape: Any) -> tuple[Any, list[Any]]:
    return (
        x.dtype if dtype is None else np.dtype(dtype),
        list(x.shape) if shape is None else as_shape(shape),
    )


TO = define_builtin(
    "opreg::to(Tensor x, Device device) -> Tensor",
    abstract=lambda x, device: abstract_tensor(x.shape, x.dtype, device),
    autograd=lambda ctx, grad: to_device(grad, ctx.inputs.x.device),
    saves=(),
    stacked=True,
    linear=UNARY_LINEAR,
    layout="first",
    tensor_rule=lambda x, device: (
        copy(x) if x.device == device else hooks.driver.transfer(x, device)
    ),
)


def to_device(x: Tensor, device: Device) -> Tensor:
    if x.device == device:
        return x
    result: Tensor = call(TO, x, device)
    result._scalar = x._scalar
    return result


def as_tensor(x: Any) -> Tensor:
    """A Tensor for reading `x`: a bare array, a NumPy scalar, a number or a plain nested list."""
    if type(x) is Tensor:
        return x
    if isinstance(x, Sym):
        dtype = bool if isinstance(x, SymBool) else float if isinstance(x, SymFloat) else int
        return as_scalar(scalar(x, dtype))
    if isinstance(x, np.ma.MaskedArray):
        raise CallError("a masked array would lose its mask: pass x.filled(value), or x.data")
    if not isinstance(x, np.ndarray) and hasattr(x, "__dlpack__"):
        return constant(x, None)
    array = np.asarray(x)
    if array.dtype.kind in "OSUT":
        raise UnsupportedError(f"a Tensor holds numbers, but got {type(x).__name__} {array.dtype}")
    return constant(array if isinstance(x, (np.ndarray, list, tuple)) else array[()], None)


def kind_of_item(x: Tensor) -> Kind:
    """What sort of symbol stands for `x.item()`."""
    expect(x.size == 1, lambda: ShapeError(f"item() needs one element, but got {describe(x)}"))
    if x.dtype.kind in "iub":
        return "bool" if x.dtype.kind == "b" else "int"
    if is_floating(x.dtype):
        return "float"
    raise UnsupportedError(f"item() of a {describe(x)} with no data: keep it a 0-d Tensor")


ITEM = define_builtin(
    "prim::item(Tensor x) -> Scalar",
    cpu=lambda x: x.item(),
    abstract=lambda x: data_symbol(kind_of_item(x), 0 if x.dtype.kind == "u" else None),
    nondifferentiable=True,
    tensor_rule=lambda x: hooks.driver.transfer(x, CPU)._buffer.item(),
)
ITEM.__doc__ = "The one element of `x`, as a Python number. A device needs no kernel for it."


def item(x: Tensor) -> Any:
    facts = memo(x)
    if ITEM not in facts:
        facts[ITEM] = call(ITEM, x)
    return facts[ITEM]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RequirementError(message)


REQUIRE = define_builtin(
    "prim::require(SymBool condition, str message) -> ()",
    cpu=_require,
    abstract=lambda condition, message: None,
)
REQUIRE.__doc__ = "Raises `message` unless `condition` holds. It runs on the host."


def require(condition: Any) -> None:
    """States a fact about sizes or data. Capture may rely on it, and each run checks it.

    A fact about the inputs' sizes alone becomes a guard.
    """
    if isinstance(condition, Tensor):
        condition = condition.item()
    if not isinstance(condition, (bool, np.bool_, SymBool)):
        raise CallError(f"require takes a truth value, but got {type(condition).__name__}")
    what = f"{condition} " if isinstance(condition, SymBool) else ""
    expect(
        condition if isinstance(condition, SymBool) else bool(condition),
        lambda: RequirementError(f"the requirement {what}at {user_line()} does not hold"),
    )


def _seterr(*modes: Any) -> None:
    np.seterr(None, *modes)


SETERR = define_builtin(
    "opreg::seterr(str? divide, str? over, str? under, str? invalid) -> ()",
    cpu=_seterr,
    abstract=lambda divide, over, under, invalid: None,
)
SETERR.__doc__ = "`np.seterr`, for a function that returns with other modes than it was called in."

hooks.copy = copy
