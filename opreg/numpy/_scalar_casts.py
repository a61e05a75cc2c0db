"""NumPy stores a scalar in a signed integer array only if it fits, where an array would wrap."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Array, Tensor, abstract_tensor, as_scalar, call, define_builtin
from opreg._errors import RangeError, RequirementError, ShapeError
from opreg._ops import basics
from opreg._ops.protocol import np_protocol
from opreg._symbolic import expect


def _problem(number: Any, dtype: np.dtype[Any]) -> str:
    return f"{number} is out of bounds for {dtype}. Use a wider dtype, or astype() to wrap it."


def _checked_cast(x: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return np.array([x[()]], dtype).reshape(())
    except OverflowError:
        raise RangeError(_problem(x, dtype)) from None
    except ValueError:
        raise ShapeError(_problem(x, dtype)) from None


def _checked_cast_composite(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    whole, bound = x.real, 2 ** (8 * dtype.itemsize - 1)
    if whole.dtype.kind == "f":
        whole = np_protocol.trunc(basics.cast(whole, np.promote_types(whole.dtype, np.float32)))
        fits = (whole >= -float(bound)) & (whole < float(bound))
    else:
        fits = (whole >= -bound) & (whole < bound)
    expect(fits.item(), lambda: RequirementError(_problem("A scalar", dtype)))
    return basics.convert(whole, dtype)


CHECKED_CAST = define_builtin(
    "opreg::checked_cast(Tensor x, ScalarType dtype) -> Tensor",
    cpu=_checked_cast,
    abstract=lambda x, dtype: abstract_tensor((), dtype, x.device),
    composite=_checked_cast_composite,
)
CHECKED_CAST.__doc__ = "A 0-d array in a signed integer dtype, or an error if it does not fit."


def checked(value: Any, dtype: np.dtype[Any]) -> Any:
    """`value` in `dtype`, if it is a scalar that might not fit. All else stays as it is."""
    is_scalar = value._scalar if type(value) is Tensor else isinstance(value, np.generic)
    if not is_scalar or dtype.kind != "i" or value.dtype.kind not in "iufc":
        return value
    if np.can_cast(value.dtype, dtype):
        return value
    if type(value) is Tensor:
        return as_scalar(call(CHECKED_CAST, value, dtype))
    return _checked_cast(value, dtype)[()]
