"""Discrete Fourier transforms."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.gather import with_size
from opreg.jax._lax.numerics import cast
from opreg.jax._lax.table import RULES, dtype_of


@RULES.maker(*[f"opreg::{name}" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")])
def _transform(node: Node) -> Rule:
    name, dtype = node.op.name.removeprefix("opreg::"), dtype_of(node)
    working = np.promote_types(dtype, np.complex64)
    if name in ("rfft", "ihfft"):
        working = np.finfo(working).dtype

    def transform(x: Any, n: Any, axis: int, norm: str) -> Any:
        if x.shape[axis] == 0:
            x = jnp.zeros(with_size(x.shape, axis, 1), x.dtype)
        return cast(getattr(jnp.fft, name)(cast(x, working), n, axis, norm), dtype)

    return transform
