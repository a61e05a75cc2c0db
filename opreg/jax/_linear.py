"""Two primitives that give values a derivative of our choice, in both modes and to any order.

JAX's own ways fall short: `custom_vjp` has no forward mode, and a `custom_jvp` is dropped from a
loop that is differentiated twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from opreg.jax._shards import typed_as, varying_like
from opreg.jax._transposes import transposed

# From the operands, the results and a tangent for each operand, a tangent for each result. None
# stands for zero.
TangentRule = Callable[[list[Any], list[Any], list[Any]], Sequence[Any]]
# From the residuals and some vectors, other vectors.
LinearMap = Callable[[list[Any], list[Any]], Sequence[Any]]
Function = Callable[..., Sequence[Any]]

_attach, _linear = core.Primitive("with_tangents"), core.Primitive("linear_map")
_attach.multiple_results = _linear.multiple_results = True


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def merged(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """`items`, with `values` at `places`."""
    found = dict(zip(places, values, strict=True))
    return [found.get(i, item) for i, item in enumerate(items)]


class _Named:
    """A function as a primitive's parameter, which a jaxpr prints."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.name, self.fn = name, fn

    def __repr__(self) -> str:
        return self.name


class _Rule:
    def __init__(self, name: str, fn: TangentRule | None, again: Function | None) -> None:
        self.name, self.fn, self.again = name, fn, again

    def __repr__(self) -> str:
        return self.name


_DETACH = _Rule("none", lambda operands, results, tangents: [None], None)


def without_tangents(fn: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """`fn(*operands)` as a constant. Under a `grad` with no `jit`, `fn` runs eagerly."""

    def rule(primals: Any, _: Any) -> Any:
        results = constant(*primals)
        zero = jax.custom_derivatives.SymbolicZero
        return results, [zero(jax.typeof(y).to_tangent_aval()) for y in results]

    def call(*arrays: Any) -> list[Any]:
        return fn(*[jax.lax.stop_gradient(x) if _is_moving(x) else x for x in arrays])

    constant: Any = jax.custom_jvp(call)
    constant.defjvp(rule, symbolic_zeros=True)
    return constant(*operands)  # type: ignore[no-any-return]


def _is_moving(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_inexact(x.dtype)


def with_tangents(
    name: str,
    rule: TangentRule,
    operands: Sequence[Any],
    results: Sequence[Any],
    again: Function | None = None,
) -> list[Any]:
    """`results`, whose derivative is by `rule` and not by how they were computed.

    `again` gives them for other operands, with that derivative. Without it, their transpose is by
    how they were computed.
    """
    return _attached(_Rule(name, rule, again), operands, detached(results))


def with_transpose(
    name: str, operands: Sequence[Any], results: Sequence[Any], again: Function
) -> list[Any]:
    """`results`, with the derivative that they have. The ops of a linear function may not be."""
    return _attached(_Rule(name, None, again), operands, list(results))


def _attached(rule: _Rule, operands: Sequence[Any], results: list[Any]) -> list[Any]:
    if not any(map(_is_moving, operands)) or not any(is_inexact(y.dtype) for y in results):
        return results
    arrays = varying_like([*operands, *results], [*operands, *results])
    return list(_attach.bind(*arrays, count=len(operands), rule=rule))


def detached(arrays: Sequence[Any]) -> list[Any]:
    """`stop_gradient`, but `jax.linear_transpose` can pass it."""
    return [_attach.bind(x, count=0, rule=_DETACH)[0] if _is_moving(x) else x for x in arrays]


def with_tangents_of(operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Each result, with the derivative of the operand in its place."""
    return with_tangents("identity", lambda xs, ys, tangents: tangents, operands, results)


def _results(*arrays: Any, count: int, rule: _Rule) -> list[Any]:
    return list(arrays[count:])


def _attach_jvp(arrays: Any, tangents: Any, *, count: int, rule: _Rule) -> Any:
    if rule.fn is None:
        return arrays[count:], tangents[count:]
    results = _attach.bind(*arrays, count=count, rule=rule)
    given = [None if type(each) is ad.Zero else each for each in tangents[:count]]
    found = rule.fn(list(arrays[:count]), results, given)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if tangent is None else tangent
        for y, tangent in zip(results, found, strict=True)
    ]


def _attach_transpose(cotangents: Any, *arrays: Any, count: int, rule: _Rule) -> list[Any]:
    given = {i: each for i, each in enumerate(cotangents) if type(each) is not ad.Zero}
    linear = {i: x.aval for i, x in enumerate(arrays[:count]) if ad.is_undefined_primal(x)}
    blanks = [None] * len(arrays)
    if not given:
        return blanks
    if rule.again is None or not linear:
        return merged(blanks, [count + i for i in given], [*given.values()])
    again = rule.again

    def function(*moved: Any) -> list[Any]:
        results = again(*merged(arrays[:count], [*linear], moved))
        return [results[i] for i in given]

    found = transposed(rule.name, function, [*linear.values()], [*given.values()])
    return merged(blanks, [*linear], found)


def _at_front(arrays: Any, dims: Any, axis: Any) -> list[Any]:
    pairs = zip(arrays, dims, strict=True)
    return [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]


def _attach_batch(axis: Any, arrays: Any, dims: Any, *, count: int, rule: _Rule) -> Any:
    if not count or all(dim is None for dim in dims):
        return _attach.bind(*arrays, count=count, rule=rule), dims[count:]
    results = _at_front(arrays[count:], dims[count:], axis)
    again = rule.again and jax.vmap(rule.again, tuple(dims[:count]), axis_size=axis.size)
    batched = _Rule(rule.name, rule.fn and batched_rule(rule.fn, dims[:count]), again)
    return _attach.bind(*arrays[:count], *results, count=count, rule=batched), [0] * len(results)


def batched_rule(rule: TangentRule, dims: Sequence[int | None]) -> TangentRule:
    """For operands that have an axis more at `dims`, and results that have it first."""
    return jax.vmap(rule, (list(dims), 0, list(dims)))


def linear_map(
    name: str,
    forward: LinearMap,
    backward: LinearMap,
    residuals: Sequence[Any],
    vectors: Sequence[Any],
    likes: Sequence[Any],
) -> list[Any]:
    """`forward(residuals, vectors)`, of the types of `likes`, with `backward` as its transpose.

    Reverse mode never calls `forward`, so that may refuse. `backward` gets None for a zero.
    """
    params = {
        "count": len(residuals),
        "avals": tuple(jax.typeof(like).to_tangent_aval() for like in likes),
        "forward": _Named(name, forward),
        "backward": _Named(name, backward),
    }
    return list(_linear.bind(*residuals, *vectors, **params))


def _apply(*arrays: Any, count: int, avals: Any, forward: _Named, **_: Any) -> list[Any]:
    return list(map(typed_as, forward.fn(list(arrays[:count]), list(arrays[count:])), avals))


def _linear_jvp(arrays: Any, tangents: Any, **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def apply(*moved: Any) -> list[Any]:
        return _apply(*merged(arrays, moving, moved), **params)

    return jax.jvp(apply, [arrays[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Any, *arrays: Any, count: int, backward: _Named, **_: Any) -> list[Any]:
    if all(type(each) is ad.Zero for each in cotangents):
        return [None] * len(arrays)
    given = [None if type(each) is ad.Zero else each for each in cotangents]
    found = backward.fn(list(arrays[:count]), given)
    pairs = zip(arrays[count:], found, strict=True)
    return [None] * count + [
        typed_as(g, x.aval) if ad.is_undefined_primal(x) else None for x, g in pairs
    ]


def _linear_batch(
    axis: Any, arrays: Any, dims: Any, *, count: int, avals: Any, **maps: _Named
) -> Any:
    if all(dim is None for dim in dims):
        return _linear.bind(*arrays, count=count, avals=avals, **maps), [None] * len(avals)
    vectors = _at_front(arrays[count:], dims[count:], axis)
    in_axes = list(dims[:count]), 0
    maps = {key: _Named(each.name, jax.vmap(each.fn, in_axes)) for key, each in maps.items()}
    avals = tuple(core.unmapped_aval(axis.size, 0, a, axis.explicit_mesh_axis) for a in avals)
    found = _linear.bind(*arrays[:count], *vectors, count=count, avals=avals, **maps)
    return found, [0] * len(found)


_attach.def_impl(_results)
_attach.def_abstract_eval(_results)
mlir.register_lowering(_attach, lambda context, *arrays, count, rule: arrays[count:])
ad.primitive_jvps[_attach] = _attach_jvp
ad.primitive_transposes[_attach] = _attach_transpose
batching.fancy_primitive_batchers[_attach] = _attach_batch

_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *_, avals, **params: avals)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear] = _linear_jvp
ad.primitive_transposes[_linear] = _transpose
batching.fancy_primitive_batchers[_linear] = _linear_batch
