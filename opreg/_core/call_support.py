"""What the C++ call path asks of Python: an op's layout, rare conversions, and error messages."""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import hooks
from opreg._core.abstract_eval import as_dtype
from opreg._core.buffers import buffer_ops
from opreg._core.call_errors import (
    argument_error,
    as_opreg_error,
    binding_error,
    count_error,
    is_masked,
    missing_kernel_error,
    mix_error,
    result_error,
)
from opreg._core.contiguous import run_contiguous
from opreg._core.device import CPU, Device, device_of_buffer
from opreg._core.origins import untraced_class
from opreg._core.values import sources_of
from opreg._core.wrong_arrays import bridge_for, name_arrays_in
from opreg._errors import CallError, DeviceError, UnsupportedError
from opreg._schema import Type, call_default
from opreg._symbolic.callers import is_traced_code

if TYPE_CHECKING:
    from opreg._core.op import Op

# C++ calls these by name.
__all__ = [
    "accepted_device",
    "argument_error",
    "as_opreg_error",
    "binding_error",
    "count_error",
    "is_buffer_for",
    "layout",
    "missing_kernel_error",
    "mix_error",
    "name_arrays_in",
    "result_error",
    "run_contiguous",
    "to_device",
    "to_dtype",
    "to_generator",
    "to_number",
    "unshared",
]


def layout(op: Op) -> tuple[Any, ...]:
    """The schema as nested tuples, for csrc/plan.cpp."""
    schema = vars(op).get("schema")
    if schema is None:
        raise CallError("this Op has no schema. Make ops with opreg.define or opreg.custom_op.")
    arguments = tuple(
        (sys.intern(a.name), _type_layout(accepted_type(op, a.type)), a.is_mutable)
        + ((call_default(a),) if a.has_default else ())
        for a in schema.arguments
    )
    keywords = tuple(sys.intern(a.name) for a in schema.arguments if a.kwarg_only)
    returns = tuple(
        (_type_layout(r.type), r.is_mutable, sources_of(schema, r)) for r in schema.returns
    )
    return arguments, keywords, returns, schema.is_vararg, schema.is_varret


def accepted_type(op: Op, type: Type) -> Type:
    """In torch, None is a Generator too: the default one."""
    is_widened = type.kind == "Generator" and op._arrays == "torch"
    return Type("Optional", (type,)) if is_widened else type


def _type_layout(type: Type) -> tuple[Any, ...]:
    return type.kind, type.size or 0, tuple(map(_type_layout, type.elements)), type


def to_number(value: Any) -> bool | int | float | complex | None:
    """The Python number that an enum, a NumPy scalar or a 0-d array stands for."""
    if isinstance(value, np.generic | np.ndarray):
        if value.ndim or value.dtype.kind in "mMOSUT" or is_masked(value):
            return None
        value = value.item()
        if isinstance(value, np.generic):  # A long double stays one.
            value = complex(value) if isinstance(value, np.complexfloating) else float(value)
    for cls in (bool, int, float, complex):
        if isinstance(value, cls):
            return cls(value)  # type: ignore[arg-type]
    if hasattr(type(value), "__index__") and not hasattr(value, "shape"):
        return operator.index(value)
    return None


def to_dtype(value: Any) -> np.dtype[Any] | None:
    # np.dtype takes nearly anything: None as float64, and any class as object.
    if not isinstance(value, str | type):
        return None
    try:
        dtype: np.dtype[Any] = as_dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if dtype.kind == "O" and value not in (object, np.object_, "object") else dtype


def to_device(value: Any) -> Device | None:
    try:
        return Device(value)
    except DeviceError:
        return None


def to_generator(op: Op, value: object) -> object:
    """A Generator is of its impl's kind. An impl in torch refuses NumPy's by itself."""
    random = sys.modules.get("numpy.random")  # Slow to import, and in use if there is a Generator.
    if random and isinstance(value, random.Generator):
        return value
    if hooks.torch is not None and hooks.torch.takes_generator(op.original, value):
        return value
    return None


def accepted_device(value: object) -> Device | None:
    """The device of something other than an exact ndarray, if it may stand for a Tensor."""
    if bridge_for(value) or is_masked(value):
        return None
    device = device_of_buffer(value)
    return None if device is CPU and not issubclass(type(value), np.ndarray) else device


def is_buffer_for(key: str, value: object) -> bool:
    """Whether a kernel for a device other than the CPU may return this."""
    device = device_of_buffer(value)
    if device is None:
        return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)
    # A vendor's buffers may be NumPy arrays, or go by another name in DLPack.
    return isinstance(value, np.ndarray) or device is not CPU or key != "CUDA"


def unshared(op: Op, key: str, result: Any, others: tuple[Any, ...]) -> Any:
    """A device's fresh result, copied if it shares memory with an argument or another result."""
    ops = buffer_ops(key)
    if not any(ops.may_share_memory(result, other) for other in others):
        return result
    try:
        return ops.copy(result)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{op.name}: a fresh result of the {key} kernel shares memory with an argument, so "
            f"{error}"
        ) from None


def apparent_device(tensor: Any) -> Device | str:
    """The `device` that a traced CPU Tensor shows: the text "cpu" if it stands for an ndarray."""
    is_array = tensor._origin and is_traced_code(sys._getframe(1)) and untraced_class(tensor)
    return "cpu" if is_array else CPU
