"""Making, converting, slicing and joining arrays, and the passage between arrays and numbers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._core.schema_info import leaves
from opreg._errors import GradientError, RangeError, RequirementError
from opreg._ops.pointwise import kind
from opreg._symbolic import Sym
from opreg.jax._lax.checks import insist
from opreg.jax._lax.numerics import DType, broadcast, cast, counter_for, where, widened, with_jvp
from opreg.jax._lax.table import RULES

RULES.rule("prim::convert")(cast)
RULES.rule("prim::broadcast")(broadcast)
RULES.rule("prim::transpose")(lax.transpose)
RULES.rule("prim::concatenate")(lax.concatenate)
RULES.rule("prim::detach")(lax.stop_gradient)
RULES.rule("prim::reshape", "opreg::reshape_copy")(lambda x, shape: jnp.reshape(x, shape))
RULES.rule("opreg::complex_part")(lambda x, imaginary: x.imag if imaginary else x.real)
# JAX's arrays have no order in memory and never change, and JAX places them itself.
RULES.rule("opreg::copy", "opreg::contiguous", "opreg::to")(lambda x, *options: x)
RULES.rule("opreg::require_c_order", "opreg::seterr")(lambda *arguments: None)


@RULES.rule("prim::require")
def _require(condition: Any, message: str) -> None:
    insist(condition, RequirementError, message)


@RULES.rule("opreg::require_zero")
def _require_zero(x: Any, message: str) -> None:
    insist(~(abs(widened(x)) > 0), GradientError, message)


@RULES.rule("prim::item")
def _item(x: Any) -> Any:
    """A 0-d array that is as wide as Python's number would need."""
    wide = {"b": bool, "f": np.float64}.get(kind(x.dtype), np.int64)
    x = lax.stop_gradient(lax.reshape(x, ()))
    return x if x.dtype == np.uint64 else cast(x, np.dtype(wide))


@RULES.rule("prim::scalar")
def _scalar(value: Any, dtype: DType, device: None) -> Any:
    if isinstance(value, (int, float, complex, np.generic)):
        with np.errstate(all="ignore"):
            return jnp.asarray(np.array(value, dtype))
    value = jnp.asarray(value)
    if dtype.kind in "iu" and not np.can_cast(value.dtype, dtype):
        info, whole = np.iinfo(dtype), jnp.trunc(value)
        if kind(value.dtype) == "f":
            fits = (whole >= float(info.min)) & (whole < float(info.max + 1))
        else:
            own = np.iinfo(value.dtype)
            low, high = np.array([max(info.min, own.min), min(info.max, own.max)], value.dtype)
            fits = (value >= low) & (value <= high)
        insist(fits, RangeError, f"a number is out of bounds for {dtype}.")
    return lax.convert_element_type(cast(value, dtype), dtype)


@RULES.rule("prim::iota")
def _iota(size: Any, dtype: DType, device: None) -> Any:
    if dtype.kind in "iu":
        return lax.iota(dtype, size)
    return cast(lax.iota(np.int64 if dtype.itemsize >= 8 else np.int32, size), dtype)


@RULES.rule("prim::bitcast", "opreg::view_dtype")
def _bitcast(x: Any, dtype: DType) -> Any:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c":
        part = np.finfo(x.dtype).dtype
        parts = jnp.stack([x.real, x.imag], -1).reshape(_shape_as(jnp.atleast_1d(x), part))
        return _bitcast(parts, dtype).reshape(_shape_as(x, dtype))
    if dtype.kind == "c":
        parts = _bitcast(jnp.atleast_1d(x), np.finfo(dtype).dtype)
        return lax.complex(parts[..., ::2], parts[..., 1::2]).reshape(_shape_as(x, dtype))
    if x.dtype.kind == "b":
        return _bitcast(x.astype(np.uint8), dtype)
    if dtype.kind == "b":
        return _bitcast(x, np.dtype(np.uint8)) != 0

    def retyped(x: Any) -> Any:
        shape, ratio = _shape_as(x, dtype), dtype.itemsize // x.dtype.itemsize
        # XLA merges two bitcasts in a row, also where the sizes then do not fit.
        grouped = lax.optimization_barrier(x.reshape(*shape, ratio) if ratio > 1 else x)
        return lax.bitcast_convert_type(grouped, dtype).reshape(shape)

    def refuse(*arguments: Any) -> Any:
        raise GradientError(
            f"no gradient passes from the bits of {x.dtype} read as {dtype}: use astype, or "
            "detach() first"
        )

    return with_jvp(retyped, refuse)(x) if kind(x.dtype) == kind(dtype) == "f" else retyped(x)


def _shape_as(x: Any, dtype: DType) -> tuple[Any, ...]:
    return (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize) if x.ndim else ()


def _box(starts: Any, sizes: Any, steps: Any) -> tuple[list[Any], list[Any], list[int], list[int]]:
    """The corner and extent of what a slice spans, its strides, and the axes that it reverses."""
    extents = [(size - 1) * abs(step) + 1 for size, step in zip(sizes, steps, strict=True)]
    corner = [
        start if step > 0 else start - extent + 1
        for start, extent, step in zip(starts, extents, steps, strict=True)
    ]
    if any(isinstance(start, jax.Array) for start in corner):
        corner = [cast(jnp.asarray(start), np.dtype(np.int64)) for start in corner]
    return corner, extents, list(map(abs, steps)), [i for i, step in enumerate(steps) if step < 0]


@RULES.rule("prim::slice")
def _slice(x: Any, starts: Any, sizes: Any, steps: Any) -> Any:
    if 0 in sizes:
        return jnp.zeros(sizes, x.dtype)
    corner, extents, strides, reverse = _box(starts, sizes, steps)
    if leaves(corner, jax.Array):
        x, corner = lax.dynamic_slice(x, corner, extents), [0] * x.ndim
    ends = [start + extent for start, extent in zip(corner, extents, strict=True)]
    return jnp.flip(lax.slice(x, corner, ends, strides), reverse)


@RULES.rule("prim::update_slice")
def _update_slice(x: Any, update: Any, starts: Any, steps: Any) -> Any:
    """Never by `dynamic_update_slice`, which XLA may run in place while the update still reads `x`.

    That is openxla/xla#49176. A large part is selected in one pass, and a small one scattered.
    """
    if 0 in update.shape:
        return x
    corner, extents, strides, reverse = _box(starts, update.shape, steps)
    update = jnp.flip(update, reverse)
    is_small = 8 * update.size < x.size
    if not is_small and not leaves(corner, jax.Array):
        return _overlay(x, update, corner, extents, strides)
    if tuple(extents) != update.shape:
        old = lax.dynamic_slice(x, corner, extents)
        update = _overlay(old, update, [0] * x.ndim, extents, strides)
    # A lone block would be turned into that op, so a second one goes past the end, and is dropped.
    counter = counter_for(x.size)
    places = [[jnp.asarray(each, counter) for each in row] for row in (corner, x.shape)]
    axes = tuple(range(x.ndim))
    return lax.scatter(
        x,
        jnp.array(places, counter),
        jnp.stack([update, lax.stop_gradient(update)]),
        lax.ScatterDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes),
        unique_indices=True,
        mode="drop",
    )


def _overlay(x: Any, update: Any, corner: Any, extents: Any, strides: Any) -> Any:
    boxes = zip(x.shape, corner, extents, strides, strict=True)
    margins = [(start, size - start - extent, step - 1) for size, start, extent, step in boxes]
    is_new = lax.pad(jnp.ones(update.shape, bool), False, margins)
    return where(is_new, lax.pad(update, np.zeros((), x.dtype), margins), x)


@RULES.rule("opreg::roll", when=lambda node: not leaves(node._values[1], Sym))
def _roll(x: Any, shifts: Any, axes: Any) -> Any:
    """XLA copies two slices several times as fast as it gathers."""
    return jnp.roll(x, tuple(shifts), tuple(axes)) if x.size != 0 else x
