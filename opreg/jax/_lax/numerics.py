"""Rounding, casts and derivatives as opreg has them, where XLA and JAX have others."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opreg._core.accumulation import FLOAT32, is_narrow, working_dtype
from opreg._ops.pointwise import kind

DType = np.dtype[Any]
Function = Callable[..., Any]

_DISGUISES = {
    np.dtype(dtype): np.dtype(other)
    for dtype, other in (
        (np.int8, np.uint8),
        (np.uint8, np.int8),
        (np.int32, np.uint32),
        (np.float16, np.int16),
        (jnp.bfloat16, np.int16),
    )
}


def fence(x: Any) -> Any:
    """`x`, with its origin hidden from XLA's algebraic rewrites.

    Those take floats for real numbers: `x + c - c` and `log(exp(x))` become `x`, and `x / c`
    becomes `x * (1 / c)`. A fence costs nothing at run time, and XLA fuses across it.
    """
    return _FENCE.bind(x) if kind(x.dtype) in "fc" or x.dtype in _DISGUISES else x


def _cpu_fence(x: Any) -> Any:
    """On the CPU, XLA hands a large sum or product to YNNPACK with the elementwise ops around it.

    That library saturates integers, rounds their quotients, and skips the rounding to a narrow
    float. It takes no bitcast, so one keeps it from the ops on the other side.
    """
    if (other := _DISGUISES.get(x.dtype)) is None:
        return lax.optimization_barrier(x)
    hidden = lax.optimization_barrier(lax.bitcast_convert_type(x, other))
    return lax.bitcast_convert_type(hidden, x.dtype)


def _fusible_fence(x: Any) -> Any:
    """Only the CPU's compiler drops a barrier before it fuses."""
    if kind(x.dtype) in "iu":
        return x
    if kind(x.dtype) == "c" or x.dtype.itemsize == 1:
        return lax.optimization_barrier(x)
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


_FENCE = Primitive("fence")
_FENCE.def_impl(lambda x: x)
_FENCE.def_abstract_eval(lambda x: x)
ad.defjvp(_FENCE, lambda tangent, x: tangent)
ad.primitive_transposes[_FENCE] = lambda cotangent, x: [cotangent]
batching.defvectorized(_FENCE)
mlir.register_lowering(_FENCE, mlir.lower_fun(_fusible_fence, multiple_results=False))
mlir.register_lowering(_FENCE, mlir.lower_fun(_cpu_fence, multiple_results=False), platform="cpu")


def where(condition: Any, x: Any, y: Any) -> Any:
    """`jnp.where`, whose numbers would leave 64-bit literals in a program that has no others."""
    dtype = (x if hasattr(x, "dtype") else y).dtype
    sides = [side if hasattr(side, "dtype") else np.array(side, dtype) for side in (x, y)]
    return jnp.where(condition, *sides)


def with_jvp(fn: Function, jvp: Function) -> Function:
    """`fn` of arrays, whose tangent is `jvp(result, arrays, tangents)`. None is a zero tangent."""
    custom: Any = jax.custom_jvp(fn)

    def rule(arrays: Any, tangents: Any) -> Any:
        given = [None if type(each) is SymbolicZero else each for each in tangents]
        with jax.enable_x64(True):  # JAX may call this long after the rule has returned.
            result = custom(*arrays)
            return result, jvp(result, arrays, given)

    custom.defjvp(rule, symbolic_zeros=True)

    @wraps(fn)
    def call(*arrays: Any) -> Any:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        return (custom if is_traced else fn)(*arrays)

    return call


def slopes(*rules: Function) -> Callable[[Function], Function]:
    """For an elementwise function: `rule(tangent, result, *operands)` is one operand's share."""

    def jvp(result: Any, operands: Any, tangents: Any) -> Any:
        pairs = zip(rules, tangents, strict=True)
        first, *rest = (rule(t, result, *operands) for rule, t in pairs if t is not None)
        return sum(rest, first)

    return lambda fn: with_jvp(fn, jvp)


def gathering(fn: Function, x: Any, *indices: Any) -> Any:
    """`fn(x, *indices)`, which may repeat elements. Their gradients add up in float32 or wider."""
    if not is_narrow(x.dtype):
        return fn(x, *indices)

    def jvp(result: Any, arrays: Any, tangents: Any) -> Any:
        return cast(fn(cast(tangents[0], FLOAT32), *arrays[1:]), result.dtype)

    return with_jvp(fn, jvp)(x, *indices)


def broadcast(x: Any, shape: Any) -> Any:
    shape = tuple(shape)
    return x if x.shape == shape else gathering(lambda x: jnp.broadcast_to(x, shape), x)


def counter_for(size: Any) -> DType:
    """The dtype for positions below `size`. Narrow ones are faster, and need no 64-bit mode."""
    return np.dtype(np.int32 if size < 2**30 else np.int64)


def bits_of(x: Any) -> Any:
    """Floats as the signed integers that have their bits."""
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def widened(x: Any) -> Any:
    return cast(x, working_dtype(x.dtype))


def cast(x: Any, dtype: DType) -> Any:
    """NumPy's `astype`."""
    if x.dtype == dtype:
        return x
    old, new = kind(x.dtype), kind(dtype)
    if new == "b":
        return widened(x) != 0
    if old == "c" and new != "c":
        return cast(lax.real(x), dtype)
    if old == "f" and new in "iu":
        return _truncated(widened(x), x.dtype, dtype)
    if is_narrow(dtype):
        x = _rounded_to_odd(x) if x.dtype == np.float64 else cast(x, FLOAT32)
    return lax.convert_element_type(fence(x), dtype)


@slopes(lambda t, out, x: t.astype(FLOAT32))
def _rounded_to_odd(x: Any) -> Any:
    """XLA goes to a narrow float through float32. This first step makes no false tie."""
    near = cast(x, FLOAT32)
    back, bits = cast(near, x.dtype), bits_of(near)
    odd = where(abs(back) > abs(x), bits - 1, bits) | 1
    return where((back == x) | (x != x), near, lax.bitcast_convert_type(odd, FLOAT32))


@cache
def _limits(source: DType, target: DType) -> Any:
    """What this machine's NumPy makes of floats that no integer holds. C leaves that open."""
    with np.errstate(all="ignore"):
        return [np.array(x, source).astype(target) for x in (np.nan, -np.inf, np.inf)]


def _truncated(x: Any, source: DType, dtype: DType) -> Any:
    """XLA saturates. NumPy converts to 32 or 64 signed bits, and keeps the low ones."""
    is_long = dtype.itemsize == 8 or dtype == np.uint32
    carrier = np.dtype(np.int64 if is_long else np.int32)
    bound = 2.0 ** (8 * carrier.itemsize - 1)
    result = lax.convert_element_type(lax.convert_element_type(x, carrier), dtype)
    top = bound
    if dtype == np.uint64:
        result, top = jnp.where(x >= bound, lax.convert_element_type(x, dtype), result), 2 * bound
    nan, below, above = _limits(source, dtype)
    result = jnp.where(x < -bound, below, jnp.where(x >= top, above, result))
    return jnp.where(x != x, nan, result)


@slopes(lambda t, out, x, y: t / y, lambda t, out, x, y: -(t * out) / y)
def _divide(x: Any, y: Any) -> Any:
    # XLA would multiply by the reciprocal of a constant or a broadcast. This divisor is neither,
    # even after `vmap` has added an axis to `x` alone.
    return lax.div(fence(x), fence(lax.select(x != x, x, y)))


def divide(x: Any, y: Any) -> Any:
    """The correctly rounded quotient of real floats. `y` may be a number."""
    return _divide(*jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype)))
