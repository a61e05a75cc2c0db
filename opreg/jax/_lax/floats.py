"""The neighbours of a float. They come from its bits, as arithmetic would flush a subnormal."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.jax._lax.numerics import bits_of, cast, slopes, where
from opreg.jax._lax.table import RULES, dtype_of


def _may_flush(node: Node) -> bool:
    """Narrower floats are computed in float32, where their subnormals are ordinary numbers."""
    return dtype_of(node) in (np.float32, np.float64, jnp.bfloat16)


def _rank(x: Any) -> Any:
    """Integers in the order of the floats, with one for both zeros."""
    bits = bits_of(x)
    return where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


@slopes(lambda t, out, x, y: t, lambda t, out, x, y: jnp.zeros_like(t))
def _next(x: Any, y: Any) -> Any:
    here, there = _rank(x), _rank(y)
    moved = where((here < there) == (here > 0), bits_of(x) + 1, bits_of(x) - 1)
    moved = where(here == 0, bits_of(y) & np.iinfo(here.dtype).min | 1, moved)
    moved = where(here == there, bits_of(y), moved)
    moved = where((x != x) | (y != y), bits_of(np.array(math.nan, x.dtype)), moved)
    return lax.bitcast_convert_type(moved, x.dtype)


@RULES.maker("opreg::nextafter")
def _nextafter(node: Node) -> Rule | None:
    dtype = dtype_of(node)

    def nextafter(x: Any, y: Any) -> Any:
        return _next(*jnp.broadcast_arrays(cast(x, dtype), cast(y, dtype)))

    return nextafter if _may_flush(node) else None


@RULES.maker("opreg::spacing")
def _spacing(node: Node) -> Rule | None:
    dtype = dtype_of(node)

    def spacing(x: Any) -> Any:
        x, info = cast(x, dtype), jnp.finfo(dtype)
        bits, top, infinity = bits_of(x), *[bits_of(np.array(v, dtype)) for v in (info.max, np.inf)]
        size = bits & np.iinfo(bits.dtype).max
        field = jnp.maximum(size >> info.nmant, 1)
        step = where(field > info.nmant, (field - info.nmant) << info.nmant, 1 << (field - 1))
        step = where(size == top, infinity, step)
        # For -0.0, NumPy's own dtypes step up, and bfloat16 steps down.
        is_below = bits < 0 if dtype == jnp.bfloat16 else _rank(x) < 0
        step = where(is_below, step | np.iinfo(bits.dtype).min, step)
        step = where(size > top, bits_of(np.array(math.nan, dtype)), step)
        return lax.bitcast_convert_type(step, dtype)

    return spacing if _may_flush(node) else None
