"""Sums, products, extremes and their running forms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._core.accumulation import working_dtype
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.pointwise import kind
from opreg._ops.reductions import lowest, reduced_shape
from opreg.jax._lax import complex_math
from opreg.jax._lax.numerics import (
    DType,
    Function,
    bits_of,
    cast,
    counter_for,
    divide,
    fence,
    where,
    widened,
    with_jvp,
)
from opreg.jax._lax.pointwise import ufunc_rule
from opreg.jax._lax.table import RULES, dtype_of
from opreg.numpy._cumulative import ASSOCIATIVE, binary_ufunc

Axes = Sequence[int]
_BOOL = np.dtype(bool)


def _kept(result: Any, x: Any, axes: Axes, keepdims: bool) -> Any:
    return result.reshape(reduced_shape(x.shape, axes, keepdims))


def _merge_first(x: Any, axes: Axes) -> Any:
    """`x` with `axes` merged into one, which comes first."""
    moved = jnp.moveaxis(x, tuple(axes), tuple(range(len(axes))))
    return moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])


def _terms(x: Any, dtype: DType) -> Any:
    return fence(cast(x, working_dtype(dtype)))


def total(x: Any, axes: Axes) -> Any:
    if x.dtype == _BOOL:
        return lax.reduce_or(x, tuple(axes))
    result = lax.reduce_sum(x, tuple(axes))
    if kind(x.dtype) == "f" and all(x.shape[axis] == 1 for axis in axes):
        return result + fence(jnp.zeros_like(result))  # A sum starts at 0.0, so it is never -0.0.
    return result


@RULES.rule("opreg::sum")
def _sum(x: Any, axes: Axes, keepdims: bool, dtype: DType) -> Any:
    return _kept(cast(total(_terms(x, dtype), axes), dtype), x, axes, keepdims)


RULES.rule("prim::reduce_sum")(lambda x, axes: _sum(x, axes, False, x.dtype))


@RULES.maker("opreg::mean")
def _mean(node: Node) -> Rule | None:
    result = dtype_of(node)

    def mean(x: Any, axes: Axes, keepdims: bool, dtype: Any) -> Any:
        count = math.prod(x.shape[axis] for axis in axes)
        return cast(divide(_sum(x, axes, keepdims, working_dtype(result)), count), result)

    return mean if kind(result) == "f" else None


def running(step: Function, x: Any) -> Any:
    """`ufunc.accumulate` along the first axis, in NumPy's order."""
    if x.shape[0] in (0, 1):
        return x

    def advance(so_far: Any, term: Any) -> Any:
        result = cast(step(so_far, term), x.dtype)
        return result, result

    return jnp.concatenate([x[:1], lax.scan(advance, x[0], x[1:])[1]])


def _split(x: Any) -> tuple[Any, Any]:
    """A factor near 1 and an exponent, for `_scaled`. Zeros, infinities and NaNs stay."""
    info = jnp.finfo(x.dtype)
    bits = bits_of(abs(x))
    exponent = (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    exponent = where(jnp.isfinite(x) & (x != 0), exponent, 0)
    return _scaled(x, -exponent), exponent


def _scaled(x: Any, exponent: Any) -> Any:
    """x * 2 ** exponent, in two steps, since the power alone may be out of range."""
    info = jnp.finfo(x.dtype)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        biased = jnp.clip(part, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
        bits = biased.astype(f"i{x.dtype.itemsize}") << info.nmant
        x = fence(x) * lax.bitcast_convert_type(bits, x.dtype)
    return x


def _products_of_others(x: Any) -> Any:
    """Along the first axis. Exponents are kept apart, as an overflow times a zero would be NaN."""

    def advance(so_far: Any, term: Any) -> Any:
        factor, carry = _split(so_far[0] * term[0])
        return (factor, so_far[1] + term[1] + carry), so_far

    terms = _split(x)
    start = jnp.ones_like(terms[0][0]), jnp.zeros_like(terms[1][0])
    before, after = (lax.scan(advance, start, terms, reverse=each)[1] for each in (False, True))
    return _scaled(before[0] * after[0], before[1] + after[1])


# In NumPy's order, since that decides whether a zero or an overflow comes first.
_real_product = with_jvp(
    lambda x: running(lax.mul, x)[-1],
    lambda result, arrays, tangents: jnp.sum(tangents[0] * _products_of_others(arrays[0]), 0),
)


@RULES.rule("opreg::prod")
def _prod(x: Any, axes: Axes, keepdims: bool, dtype: DType) -> Any:
    factors = _merge_first(_terms(x, dtype), axes)
    if dtype == _BOOL:
        result = lax.reduce_and(factors, (0,))
    elif dtype.kind in "iu" or factors.size == 0:
        result = lax.reduce_prod(factors, (0,))
    elif dtype.kind == "c":
        led = jnp.concatenate([jnp.ones_like(factors[:1]), factors])
        result = running(complex_math.FUNCTIONS["multiply"], led)[-1]
    else:
        result = _real_product(factors)
    return _kept(cast(result, dtype), x, axes, keepdims)


RULES.rule("prim::reduce_prod")(lambda x, axes: _prod(x, axes, False, x.dtype))


@RULES.rule("opreg::cumsum")
def _cumsum(x: Any, axis: int, dtype: DType) -> Any:
    terms = _terms(x, dtype)
    if dtype == _BOOL:
        return lax.cummax(terms.astype(np.uint8), axis) != 0
    sums = lax.cumsum(terms, axis)
    if kind(dtype) == "f" and x.size != 0:
        # XLA starts at 0.0 and NumPy at the first term, which shows while all terms are -0.0.
        places = lax.broadcasted_iota(counter_for(x.shape[axis]), x.shape, axis)
        others = where((terms == 0) & jnp.signbit(terms), x.shape[axis], places)
        negated = fence(jnp.zeros_like(sums)) - sums
        sums = where(places < others.min(axis, keepdims=True), -fence(negated), sums)
    return cast(sums, dtype)


RULES.rule("prim::cumsum")(lambda x, axis: _cumsum(x, axis, x.dtype))


# Real floats are decomposed, for a gradient that does not overflow.
@RULES.rule("opreg::cumprod", when=lambda node: dtype_of(node).kind in "iuc")
def _cumprod(x: Any, axis: int, dtype: DType) -> Any:
    if dtype.kind != "c":
        return lax.cumprod(cast(x, dtype), axis)
    factors = jnp.moveaxis(cast(x, dtype), axis, 0)
    return jnp.moveaxis(running(complex_math.FUNCTIONS["multiply"], factors), 0, axis)


def _doubling(step: Function, x: Any) -> Any:
    """`running` for an associative step. It pairs as the decomposition does, so ties agree."""
    distance = 1
    while distance < x.shape[0]:
        x = jnp.concatenate([x[:distance], cast(step(x[:-distance], x[distance:]), x.dtype)])
        distance *= 2
    return x


@RULES.maker("opreg::accumulate", "opreg::reduce")
def _by_steps(node: Node) -> Rule | None:
    """The decomposition has nodes for each element, or 32 gathers for a symbolic size."""
    x, ufunc = node._values[0], binary_ufunc(node._values[-1])
    step = ufunc_rule(ufunc, x.dtype, x.dtype)
    if step is None or ufunc is np.power:  # A loop cannot hold the check of an integer power.
        return None
    scan = partial(_doubling if ufunc in ASSOCIATIVE else running, step)

    def accumulate(x: Any, axis: int, name: str) -> Any:
        return jnp.moveaxis(scan(jnp.moveaxis(x, axis, 0)), 0, axis)

    def reduce(x: Any, axes: Axes, keepdims: bool, name: str) -> Any:
        terms = _merge_first(x, axes)
        if ufunc.identity is not None:
            identity = ufunc.reduce(np.empty(0, x.dtype), dtype=x.dtype)
            terms = jnp.concatenate([jnp.full((1, *terms.shape[1:]), identity), terms])
        return _kept(scan(terms)[-1], x, axes, keepdims)

    return accumulate if node.op.name == "opreg::accumulate" else reduce


def _real_extreme(x: Any, axes: Axes, is_max: bool) -> Any:
    """Ties share the gradient equally. Where the result is NaN, the NaNs share it."""

    def jvp(result: Any, arrays: Any, tangents: Any) -> Any:
        x = arrays[0]
        chosen = (x == _kept(result, x, axes, True)) | (x != x)
        ties = jnp.maximum(jnp.sum(chosen, tuple(axes), x.dtype), 1)
        return jnp.sum(where(chosen, tangents[0], 0), tuple(axes)) / ties

    def reduce(x: Any) -> Any:
        # Over a large array XLA's extremes skip a NaN. A sum of sizes is NaN only if one is.
        has_nan = jnp.isnan(lax.reduce_sum(abs(x), tuple(axes)))
        return where(
            has_nan, math.nan, (lax.reduce_max if is_max else lax.reduce_min)(x, tuple(axes))
        )

    return with_jvp(reduce, jvp)(x)


def _first_extreme(x: Any, is_max: bool, skips_nan: bool = False) -> Any:
    """The place of a complex extreme along the first axis. The first NaN wins, or else loses."""
    is_nan, chosen = jnp.isnan(x), ~jnp.isnan(x)
    for part in (x.real, x.imag):
        part = where(chosen, part if is_max else -part, -math.inf)
        chosen &= part == part.max(0)
    return jnp.argmax(chosen if skips_nan else where(is_nan.any(0), is_nan, chosen), 0)


def extreme(x: Any, axes: Axes, keepdims: bool, is_max: bool, skips_nan: bool = False) -> Any:
    if x.size == 0:
        return jnp.full(reduced_shape(x.shape, axes, keepdims), lowest(x.dtype), x.dtype)
    if x.dtype.kind == "c":
        rows = _merge_first(x, axes)
        result = jnp.take_along_axis(rows, _first_extreme(rows, is_max, skips_nan)[None], 0)
    elif kind(x.dtype) == "f":
        result = cast(_real_extreme(widened(x), axes, is_max), x.dtype)
    else:
        result = (jnp.max if is_max else jnp.min)(fence(x), tuple(axes))
    return _kept(result, x, axes, keepdims)


def _is_complex(node: Node) -> bool:
    return bool(node._values[0].dtype.kind == "c")


RULES.rule("prim::reduce_max")(partial(extreme, keepdims=False, is_max=True))
RULES.rule("opreg::max")(partial(extreme, is_max=True))
RULES.rule("opreg::min")(partial(extreme, is_max=False))
RULES.rule("opreg::nanmax", when=_is_complex)(partial(extreme, is_max=True, skips_nan=True))
RULES.rule("opreg::nanmin", when=_is_complex)(partial(extreme, is_max=False, skips_nan=True))
RULES.rule("opreg::any")(lambda x, axes, keepdims: _sum(x, axes, keepdims, _BOOL))
RULES.rule("opreg::all")(lambda x, axes, keepdims: _prod(x, axes, keepdims, _BOOL))


def _place(x: Any, axis: int, keepdims: bool, is_max: bool) -> Any:
    if x.dtype.kind == "c":
        place = _first_extreme(jnp.moveaxis(x, axis, 0), is_max)
    else:
        place = (lax.argmax if is_max else lax.argmin)(widened(x), axis, np.int64)
    return _kept(place, x, [axis], keepdims)


RULES.rule("opreg::argmax")(partial(_place, is_max=True))
RULES.rule("opreg::argmin")(partial(_place, is_max=False))
