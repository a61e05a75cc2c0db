"""Shardings in types.

Under `shard_map`, each value's type says along which axes of the mesh it varies. On a mesh with
explicit axes, it says how the value is split.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard, use_abstract_mesh


def _axes(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying_like(arrays: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """`arrays`, marked as varying wherever an operand does. A callback's results are unmarked."""
    axes = frozenset().union(*map(_axes, operands))
    return [
        jax.lax.pcast(x, tuple(missing), to="varying") if (missing := axes - _axes(x)) else x
        for x in arrays
    ]


def typed_as(x: Any, aval: Any) -> Any:
    """`x`, varying and split as `aval` is, which JAX asks of a tangent."""
    if missing := aval.manual_axis_type.varying - _axes(x):
        x = jax.lax.pcast(x, tuple(missing), to="varying")
    is_same = tuple(jax.typeof(x).sharding.spec) == tuple(aval.sharding.spec)
    return x if is_same else reshard(x, aval.sharding)


def on_auto_axes(fn: Callable[..., list[Any]], *operands: Any) -> list[Any]:
    """`fn(*operands)`, with XLA to choose how the values in between are split.

    Along explicit axes JAX would refuse many ops. A result is split as the first operand of its
    shape is, or else along the leading axes that it has in common with one.
    """
    split = [aval for aval in map(jax.typeof, operands) if any(aval.sharding.spec)]
    if not split:
        return fn(*operands)
    mesh = split[0].sharding.mesh
    with use_abstract_mesh(
        mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    ):
        results = fn(*[reshard(x, PartitionSpec()) for x in operands])

    def sharding_of(shape: tuple[int, ...]) -> NamedSharding:
        like = next((aval for aval in split if aval.shape == shape), split[0])
        count = max(n for n in range(len(shape) + 1) if like.shape[:n] == shape[:n])
        return NamedSharding(mesh, PartitionSpec(*tuple(like.sharding.spec)[:count]))

    return [reshard(y, sharding_of(y.shape)) for y in results]
