"""The transpose of an opaque function, for `jax.linear_transpose`: its VJP, if it is linear."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import closed_call_p

from opreg._errors import GradientError
from opreg.jax._lax import check, checking, enforce
from opreg.jax._shards import typed_as


def transposed(
    name: str, fn: Callable[..., list[Any]], avals: Sequence[Any], cotangents: list[Any]
) -> list[Any]:
    """Only running `fn` can show that it is not linear, so each run tries it at some points.

    A factor that is a power of two changes no rounding, so a linear function passes whatever its
    precision. Its VJP must also be the same at two points.
    """
    if not all(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals):
        raise GradientError(f"jax.linear_transpose cannot pass integers through {name}")
    if any(str(effect) == "OrderedIO" for effect in jax.make_jaxpr(fn)(*avals).effects):
        refuse_effect(name)
    barrier: Any = jax.lax.optimization_barrier  # So that XLA compiles each try alike.
    point = barrier([_probe(aval, i) for i, aval in enumerate(avals)])
    results, pullback = jax.vjp(fn, *point)
    found = pullback(cotangents)
    elsewhere = barrier([_probe(aval, -1 - i) for i, aval in enumerate(avals)])
    pairs = zip(found, jax.vjp(fn, *elsewhere)[1](cotangents), strict=True)
    verdicts = [(_is_near(a, b), 1.0) for a, b in pairs]
    for factor in _factors([x.dtype for x in (*point, *results)]):
        scaled = fn(*barrier([x * np.array(factor, x.dtype) for x in point]))
        for a, b in zip(scaled, results, strict=True):
            has_overflowed = (abs(factor) > 2) & ~jnp.isfinite(a)
            verdicts.append((_is_near(a, b, factor) | has_overflowed, abs(factor)))
    with checking() as checks:
        for verdict, size in verdicts:
            check(verdict, _not_linear(name, size))
    return list(enforce(checks, found))


def _not_linear(name: str, size: float) -> GradientError:
    where = "" if 1 <= size <= 2 else f" for values near {size:.0e}"
    return GradientError(
        f"jax.linear_transpose needs {name} to be linear in the arguments that it transposes, but "
        f"it is not{where}. Use jax.vjp at a point."
    )


def as_one_call(jaxpr: core.ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
    """It stays one equation, which a transposition skips if no cotangent reaches it."""
    params = closed_call_p.get_bind_params({"call_jaxpr": jaxpr})
    # A call fails on a tracer that holds a NumPy array, as a tangent or a batch. Any other op
    # converts that, and XLA drops a copy.
    operands = [jnp.copy(x) if isinstance(x, jax.core.Tracer) else x for x in operands]
    return list(closed_call_p.bind(*operands, **params))


def refuse_effect(name: str, *_: Any) -> list[Any]:
    raise GradientError(f"{name} may have an effect, so it has no transpose. Use jax.vjp.")


def _probe(aval: Any, seed: int) -> Any:
    """Numbers of both signs, with no pattern, that are made on the device."""
    steps = jnp.arange(math.prod(aval.shape), dtype=np.float32).reshape(aval.shape)
    return typed_as((1.7 * jnp.sin(steps * (2.4 + seed) + seed / 2 + 1)).astype(aval.dtype), aval)


def _factors(dtypes: Sequence[Any]) -> list[float]:
    """A clip shows only at large values, and a dead zone at small ones.

    They leave room for the function's own gain, and for a kernel that computes in float32. A
    result that overflows shows nothing, so a high power needs the one in between.
    """
    infos = [jnp.finfo(dtype) for dtype in (*dtypes, np.float32)]
    step = min(info.maxexp for info in infos) // 4
    large, small = 2.0 ** (3 * step), 2.0 ** (max(info.minexp for info in infos) // 2)
    return [-2.0, 2.0**step, large, -large, small, -small]


def _is_near(a: Any, b: Any, factor: float = 1.0) -> Any:
    """Whether `a` is `b * factor`. The slack is for underflow, and for sums whose order varies."""
    info = jnp.finfo(a.dtype)
    wide = np.complex64 if a.dtype.kind == "c" else np.float32
    a, b = a.astype(wide) * (1 / factor), b.astype(wide)
    largest = jnp.max(jnp.where(jnp.isfinite(b), abs(b), 0), initial=0)
    slack = max(4 * float(info.eps), 2.0**-16) * largest + float(info.tiny) / min(abs(factor), 1)
    return (jnp.isnan(a) == jnp.isnan(b)) & ~(abs(a - b) > slack)
