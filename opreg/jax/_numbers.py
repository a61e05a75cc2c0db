"""Where JAX would change a number with no word: narrowing, subnormals, and gradients of numbers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._core.results import native
from opreg._errors import GradientError, RangeError
from opreg.jax._lax import check, checking, enforce
from opreg.jax._linear import linear_map, with_tangents

_libm = ctypes.PyDLL(None)  # Unlike a CDLL it keeps the GIL, which another shard would take.
_Environment = ctypes.c_int64 * 32  # Larger than any C library's fenv_t.
_USUAL = _Environment()
_libm.fegetenv(_USUAL)


def keeping_subnormals(fn: Callable[..., Any], *args: Any) -> Any:
    """XLA's threads take subnormals for zero. A kernel gets the settings that it has elsewhere."""
    xla = _Environment()
    _libm.fegetenv(xla)
    try:
        _libm.fesetenv(_USUAL)
        return fn(*args)
    finally:
        _libm.fesetenv(xla)


def narrowed(name: str, value: Any, dtype: Any = None) -> np.ndarray[Any, Any]:
    """An array or a number in `dtype`, or JAX's for it. It may be rounded, but must be in range."""
    array = np.asarray(value)
    if dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(native(array.dtype))
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    if dtype.itemsize >= array.itemsize:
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


def as_result(name: str, value: Any, dtype: Any) -> Any:
    """`narrowed`, also for a traced number, which each run checks."""
    if not isinstance(value, jax.Array):
        return jnp.asarray(narrowed(name, value, dtype))
    if value.dtype == dtype:
        return value
    result = value.astype(dtype)
    if dtype.kind in "iub":
        kept = (result.astype(value.dtype) == value) & ((result < 0) == (value < 0))
    else:
        kept = (jnp.isinf(result) == jnp.isinf(value)) & ((result == 0) == (value == 0))
    error = RangeError(
        f"{name}: JAX would narrow a {value.dtype} result that {dtype} cannot hold. Call "
        'jax.config.update("jax_enable_x64", True), or convert it yourself.'
    )
    with checking() as checks:
        check(kept, error)
    return enforce(checks, result)


def without_gradient(name: str, operands: Sequence[Any], number: Any) -> Any:
    """A result that is a number. It has no derivative, so none may be asked of it."""

    def refuse(*_: Any) -> Any:
        raise GradientError(
            f"a gradient must pass through a number that {name} returns, and only its tensors "
            "have one. Make that result a Tensor, or use jax.lax.stop_gradient."
        )

    def rule(operands: list[Any], results: list[Any], tangents: list[Any]) -> Any:
        given = [tangent for tangent in tangents if tangent is not None]
        return linear_map(name, refuse, refuse, [], given, results)

    return with_tangents(name, rule, operands, [number])[0]
