"""The primitives."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._ops.reductions import lowest
from opreg._ops.views import slice_key
from opreg.jax._lax.table import RULES

_RULES: dict[str, Any] = {
    "add": lax.add,
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "fmod": lax.rem,
    "power": jnp.power,
    "maximum": lax.max,
    "minimum": lax.min,
    "less": lax.lt,
    "equal": lax.eq,
    "where": lax.select,
    "bitwise_and": lax.bitwise_and,
    "bitwise_or": lax.bitwise_or,
    "bitwise_xor": lax.bitwise_xor,
    "left_shift": lax.shift_left,
    "right_shift": jnp.right_shift,
    "floor": lax.floor,
    "rint": jnp.rint,
    "sqrt": lax.sqrt,
    "exp": lax.exp,
    "log": lax.log,
    "sin": lax.sin,
    "cos": lax.cos,
    "arctan": lax.atan,
    "tanh": lax.tanh,
    "erf": lax.erf,
    "transpose": lax.transpose,
    "reshape": lax.reshape,
    "broadcast": jnp.broadcast_to,
    "slice": lambda x, *box: jnp.asarray(x)[slice_key(*box)],
    "update_slice": lambda x, u, starts, steps: (
        jnp.asarray(x).at[slice_key(starts, u.shape, steps)].set(u)
    ),
    "bitcast": lambda x, dtype: jnp.asarray(x).view(dtype),
    "detach": lax.stop_gradient,
    "scalar": lambda value, dtype, device: jnp.asarray(value).astype(dtype),
    "iota": lambda size, dtype, device: jnp.arange(size).astype(dtype),
    "convert": lambda x, dtype: jnp.asarray(x).astype(dtype),
    "item": lambda x: lax.reshape(x, ()),
    "require": lambda condition, message: None,
    "take": jnp.take,
    "scatter": lambda x, i, u, axis: jnp.asarray(x).at[(*[slice(None)] * axis, i)].set(u),
    "scatter_add": lambda x, i, u, axis: jnp.asarray(x).at[(*[slice(None)] * axis, i)].add(u),
    "concatenate": lax.concatenate,
    "reduce_sum": lambda x, axes: jnp.sum(x, axes).astype(x.dtype),
    "reduce_prod": lambda x, axes: jnp.prod(x, axes).astype(x.dtype),
    "reduce_max": lambda x, axes: jnp.max(x, axes, initial=lowest(x.dtype)),
    "cumsum": lax.cumsum,
    "argsort": lambda x, axis: jnp.argsort(x, axis).astype(np.int64),
    "matmul": lambda x, y: jnp.matmul(x, y, precision="highest"),
}
for _name, _rule in _RULES.items():
    RULES.rule(f"prim::{_name}")(_rule)
RULES.rule("opreg::to")(lambda x, device: x)
RULES.rule("opreg::seterr", "opreg::require_c_order")(lambda *arguments: None)
