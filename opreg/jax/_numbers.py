"""Where JAX would change a number with no word: narrowing, subnormals, and gradients of numbers."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from opreg._core import is_floating
from opreg._core.results import native
from opreg._errors import GradientError, RangeError

_libm = ctypes.CDLL(None)
_Environment = ctypes.c_int64 * 32  # Larger than any C library's fenv_t.
_USUAL = _Environment()
_libm.fegetenv(_USUAL)


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """XLA's threads take subnormals for zero. A kernel gets the settings that it has elsewhere."""
    xla = _Environment()
    _libm.fegetenv(xla)
    try:
        _libm.fesetenv(_USUAL)
        yield
    finally:
        _libm.fesetenv(xla)


def narrowed(name: str, value: Any) -> np.ndarray[Any, Any]:
    """An array or a number in JAX's dtype for it. It may be rounded, but must be in range."""
    array = np.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(native(array.dtype))
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    if dtype.itemsize == array.itemsize:
        return result
    if dtype.kind in "iu":
        lost = result != array
    else:
        lost = (np.isinf(result) & ~np.isinf(array)) | ((result == 0) & (array != 0))
    if lost.any():
        raise RangeError(
            f"{name}: JAX would narrow the {array.dtype} {array[lost][0]} to the {dtype} "
            f'{result[lost][0]}. Call jax.config.update("jax_enable_x64", True), or convert it '
            "yourself."
        )
    return result


def without_gradient(name: str, number: Any) -> Any:
    """A result that is a number. A backward takes no gradient for it, so none may arrive."""
    if not is_floating(number.dtype) and number.dtype.kind != "c":
        return number

    def refuse(_: None, cotangent: Any) -> tuple[None]:
        if not isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            raise GradientError(
                f"a gradient must pass through a number that {name} returns, and only its tensors "
                "have one. Make that result a Tensor, or use jax.lax.stop_gradient."
            )
        return (None,)

    guard: Any = jax.custom_vjp(lambda x: x)
    guard.defvjp(lambda x: (guard(x.value), None), refuse, symbolic_zeros=True)
    return guard(number)
