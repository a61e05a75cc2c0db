"""Shardings in types.

Under `shard_map`, each value's type says along which axes of the mesh it varies. On a mesh with
explicit axes, it says how the value is split.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import (
    AbstractMesh,
    AxisType,
    NamedSharding,
    PartitionSpec,
    reshard,
    use_abstract_mesh,
)


def _varying(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying)


def _axes(array: Any) -> frozenset[Any]:
    return _varying(jax.typeof(array))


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


def result_types(avals: Sequence[Any], results: Sequence[Any], free_axes: Any) -> list[Any]:
    """Those of an opaque step. A result is split along its free axes as the operands are."""
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), None)
    if like is None:
        return [jax.core.ShapedArray(y.shape, y.dtype) for y in results]
    specs: list[Any] = [(None,) * y.ndim for y in results]
    if any(any(aval.sharding.spec) for aval in avals):
        operands, made = free_axes()
        specs = [_spec_of(*pair, avals, operands) for pair in zip(results, made, strict=True)]
    kind = like.manual_axis_type.update(varying=frozenset().union(*map(_varying, avals)))
    return [
        jax.core.ShapedArray(
            y.shape,
            y.dtype,
            sharding=NamedSharding(like.sharding.mesh, PartitionSpec(*spec)),
            manual_axis_type=kind,
        )
        for y, spec in zip(results, specs, strict=True)
    ]


def _spec_of(result: Any, labels: Any, avals: Sequence[Any], operands: Any) -> Any:
    pairs = list(zip(avals, operands, strict=True))
    # A loop's carry must keep its type, so a result like an operand is split wholly as that is.
    alike = (aval for aval, own in pairs if (aval.shape, own) == (result.shape, labels))
    if (twin := next(alike, None)) is not None:
        return tuple(twin.sharding.spec)
    found: dict[str, Any] = {}
    for aval, own in pairs:
        for label, entry in zip(own, aval.sharding.spec, strict=False):
            taken = set(jax.tree.leaves([*found.values()]))
            if entry and label and label in labels and taken.isdisjoint(jax.tree.leaves(entry)):
                found.setdefault(label, entry)
    return tuple(map(found.get, labels))


def on_whole_mesh(effect: Callable[..., Any], *operands: Any) -> list[Any]:
    """JAX leaves an ordered callback's results on one device, where no later op can take them."""
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    mesh = next((each for each in meshes if not each.empty), None)
    if mesh is None:
        return list(effect(*operands))
    spread: Any = reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint

    def run(*arrays: Any) -> list[Any]:
        results = varying_like(effect(*arrays), arrays)
        whole = NamedSharding(mesh, PartitionSpec())
        return results if mesh.manual_axes else [spread(y, whole) for y in results]

    return list(jax.jit(run)(*operands))


def no_mesh() -> AbstractContextManager[Any]:
    return use_abstract_mesh(AbstractMesh((), ()))


def without_mesh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`mlir.lower_fun` on types that say nothing of a mesh."""

    def lower(context: Any, *operands: Any) -> Any:
        with no_mesh():
            avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
            return mlir.lower_fun(fn)(context.replace(avals_in=avals), *operands)

    return lower


def on_auto_axes(fn: Callable[..., list[Any]], specs: Sequence[Any], *operands: Any) -> list[Any]:
    """`fn(*operands)`, with XLA to choose how the values in between are split.

    Along explicit axes JAX would refuse many ops. Without `specs`, a result is split as the first
    operand of its shape is, or else along the leading axes that it has in common with one.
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

    if specs:
        return [reshard(y, NamedSharding(mesh, s)) for y, s in zip(results, specs, strict=True)]
    return [reshard(y, sharding_of(y.shape)) for y in results]
