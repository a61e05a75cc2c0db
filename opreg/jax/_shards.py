"""Under `shard_map`, each value's type says along which axes of the mesh it varies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax


def _axes(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying_like(arrays: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """`arrays`, marked as varying wherever an operand does. A callback's results are unmarked."""
    axes = frozenset().union(*map(_axes, operands))
    return [
        jax.lax.pcast(x, tuple(missing), to="varying") if (missing := axes - _axes(x)) else x
        for x in arrays
    ]
