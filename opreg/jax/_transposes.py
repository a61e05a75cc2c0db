"""The transpose of an opaque function, for `jax.linear_transpose`: its VJP, if it is linear."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._errors import GradientError
from opreg.jax._lax import check, checking, enforce
from opreg.jax._shards import typed_as


def transposed(
    name: str, fn: Callable[..., list[Any]], avals: Sequence[Any], cotangents: list[Any]
) -> list[Any]:
    """Only running `fn` can show that it is not linear, so each run tries it at some points.

    A factor of -2 changes no rounding, so a linear function passes whatever its precision. Its
    VJP must also be the same at two points.
    """
    error = GradientError(
        f"jax.linear_transpose needs {name} to be linear in the arguments that it transposes, but "
        "it is not. Use jax.vjp at a point."
    )
    if not all(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals):
        raise GradientError(f"jax.linear_transpose cannot pass integers through {name}")
    barrier: Any = jax.lax.optimization_barrier  # So that XLA compiles each try alike.
    point = barrier([_probe(aval, i) for i, aval in enumerate(avals)])
    results, pullback = jax.vjp(fn, *point)
    found = pullback(cotangents)
    elsewhere = barrier([_probe(aval, -1 - i) for i, aval in enumerate(avals)])
    with checking() as checks:
        for a, b in zip(found, jax.vjp(fn, *elsewhere)[1](cotangents), strict=True):
            check(_is_near(a, b), error)
        for y, scaled in zip(results, fn(*barrier([-2 * x for x in point])), strict=True):
            check(_is_near(scaled, -2 * y), error)
    return list(enforce(checks, found))


def refuse_effect(name: str, *_: Any) -> list[Any]:
    raise GradientError(f"{name} may have an effect, so it has no transpose. Use jax.vjp.")


def _probe(aval: Any, seed: int) -> Any:
    """Numbers of both signs, with no pattern, that are made on the device."""
    steps = jnp.arange(math.prod(aval.shape), dtype=np.float32).reshape(aval.shape)
    return typed_as((1.7 * jnp.sin(steps * (2.4 + seed) + seed / 2 + 1)).astype(aval.dtype), aval)


def _is_near(a: Any, b: Any) -> Any:
    """The slack is for underflow, and for sums whose order varies. NaN and inf show nothing."""
    info = jnp.finfo(a.dtype)
    wide = np.complex64 if a.dtype.kind == "c" else np.float32
    a, b = a.astype(wide), b.astype(wide)
    largest = jnp.max(jnp.where(jnp.isfinite(b), abs(b), 0), initial=0)
    slack = max(4 * float(info.eps), 2.0**-16) * largest + float(info.tiny)
    return (jnp.isnan(a) == jnp.isnan(b)) & ~(abs(a - b) > slack)
