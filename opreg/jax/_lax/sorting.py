"""Sorting and searching, in NumPy's order: NaN is last, and 0.0 equals -0.0."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.jax._lax.numerics import cast, counter_for, widened
from opreg.jax._lax.table import RULES
from opreg.numpy._dtypes import result_type


def _keys(x: Any) -> list[Any]:
    x = lax.stop_gradient(x)
    if x.dtype.kind != "c":
        return [widened(x)]
    # Numbers come first, then those whose imaginary part alone is NaN, then the rest.
    return [jnp.isnan(x.real), jnp.isnan(x.imag), x.real, x.imag]


def _order(x: Any, axis: int) -> Any:
    keys = _keys(x)
    places = lax.broadcasted_iota(counter_for(x.shape[axis]), x.shape, axis)
    return lax.sort([*keys, places], axis, is_stable=True, num_keys=len(keys))[-1]


@RULES.rule("prim::argsort", "opreg::argsort")
def _argsort(x: Any, axis: int, kind: Any = None) -> Any:
    return _order(x, axis).astype(np.int64)


@RULES.rule("opreg::sort")
def _sort(x: Any, axis: int, kind: Any) -> Any:
    if x.dtype.kind == "c":
        return jnp.take_along_axis(x, _order(x, axis), axis, mode="promise_in_bounds")
    return cast(lax.sort(widened(x), axis, is_stable=True), x.dtype)


@RULES.maker("opreg::searchsorted")
def _searchsorted(node: Node) -> Rule | None:
    dtype = result_type(node._values[0].dtype, node._values[1].dtype)

    def search(x: Any, values: Any, right: bool) -> Any:
        x, values = (_keys(cast(each, dtype))[0] for each in (x, values))
        return jnp.searchsorted(x, values, "right" if right else "left").astype(np.int64)

    return None if dtype.kind == "c" else search
