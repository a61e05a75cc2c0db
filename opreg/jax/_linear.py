"""Two primitives that give values a derivative of our choice, in both modes and to any order.

JAX's own ways fall short: `custom_vjp` has no forward mode, and a `custom_jvp` is dropped from a
loop that is differentiated twice.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from opreg.jax._shards import typed_as, varying_like
from opreg.jax._sums import SUM_RULES, WHOLE, Plan, Summed, shape_of, summed_to, with_early_sums
from opreg.jax._transposes import as_one_call, transposed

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rule:
    name: str
    fn: TangentRule | None
    again: Function | None
    optional: frozenset[int] = frozenset()  # The results for which `fn` can do with None.

    def __repr__(self) -> str:
        return self.name

    def needs(self, result: int) -> bool:
        return self.fn is not None and result not in self.optional

    def only(self, kept: list[int], count: int) -> _Rule:
        """The rule for some of its `count` results."""
        rule, again = self.fn, self.again

        def tangents(operands: list[Any], results: list[Any], given: list[Any]) -> list[Any]:
            assert rule is not None
            found = rule(operands, merged([None] * count, kept, results), given)
            return [found[i] for i in kept]

        def results(*operands: Any) -> list[Any]:
            assert again is not None
            found = again(*operands)
            return [found[i] for i in kept]

        optional = frozenset(at for at, i in enumerate(kept) if i in self.optional)
        return _Rule(self.name, rule and tangents, again and results, optional)

    def summed(self, shapes: dict[int, tuple[int, ...]]) -> _Rule:
        """The rule for results of which some, that it does not need, are added up to `shapes`."""
        rule, again = self.fn, self.again

        def added(arrays: Sequence[Any]) -> list[Any]:
            places = [i for i in shapes if arrays[i] is not None]
            return merged(arrays, places, [summed_to(arrays[i], shapes[i]) for i in places])

        def tangents(operands: list[Any], results: list[Any], given: list[Any]) -> list[Any]:
            assert rule is not None
            return added(rule(operands, merged(results, [*shapes], [None] * len(shapes)), given))

        results = again and (lambda *operands: added(again(*operands)))
        return _Rule(self.name, rule and tangents, results, self.optional)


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
    optional: frozenset[int] = frozenset(),
) -> list[Any]:
    """`results`, whose derivative is by `rule` and not by how they were computed.

    `again` gives them for other operands, with that derivative. Without it, their transpose is by
    how they were computed. DCE may drop the results at `optional`, and then `rule` gets None.
    """
    if not _is_attached(operands, results):
        return detached(results)
    arrays = [*operands, *detached(results)]
    params = {"count": len(operands), "rule": _Rule(name, rule, again, optional)}
    return list(_attach.bind(*varying_like(arrays, arrays), **params))


def with_transpose(
    name: str, operands: Sequence[Any], results: Sequence[Any], again: Function
) -> list[Any]:
    """`results`, with the derivative that they have. The ops of a linear function may not be."""
    if not _is_attached(operands, results):
        return list(results)
    rule = _Rule(name, None, again)
    return list(_attach.bind(*operands, *results, count=len(operands), rule=rule))


def _is_attached(operands: Sequence[Any], results: Sequence[Any]) -> bool:
    return any(map(_is_moving, operands)) and any(is_inexact(y.dtype) for y in results)


def _transposable(name: str, fn: Function, *operands: Any) -> list[Any]:
    """`fn(*operands)`, which `jax.linear_transpose` takes as a whole. `fn` holds no tracer."""
    if not any(map(_is_moving, operands)):
        return list(fn(*operands))
    closed = jax.make_jaxpr(fn)(*operands)
    jaxpr, used = pe.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    closed = core.ClosedJaxpr(jaxpr, closed.consts)

    def again(*arrays: Any) -> list[Any]:
        return with_transpose(name, arrays, as_one_call(closed, arrays), again)

    return again(*[x for x, is_used in zip(operands, used, strict=True) if is_used])


def detached(arrays: Sequence[Any]) -> list[Any]:
    """`stop_gradient`, but `jax.linear_transpose` can pass it."""
    return [_attach.bind(x, count=0, rule=_DETACH)[0] if _is_moving(x) else x for x in arrays]


def with_tangents_of(operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Each result, with the derivative of the operand in its place."""
    return with_tangents("identity", lambda xs, ys, tangents: tangents, operands, results)


def _results(*arrays: Any, count: int, rule: _Rule) -> list[Any]:
    return list(arrays[count:])


def _attach_jvp(arrays: Any, tangents: Any, *, count: int, rule: _Rule) -> Any:
    results = _attach.bind(*arrays, count=count, rule=rule)
    if rule.fn is None:
        return results, tangents[count:]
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
    again, places = rule.again, [*given]
    known = [i for i in range(count) if i not in linear]

    def transpose(*values: Any) -> list[Any]:
        def function(*moved: Any) -> list[Any]:
            results = again(*merged(blanks[:count], [*known, *linear], [*fixed, *moved]))
            return [results[i] for i in places]

        fixed, seeds = values[: len(known)], list(values[len(known) :])
        return transposed(rule.name, function, [*linear.values()], seeds)

    operands = [*(arrays[i] for i in known), *given.values()]
    found = _transposable(f"the transpose of {rule.name}", transpose, *operands)
    return merged(blanks, [*linear], found)


def _attach_dce(used: list[bool], eqn: core.JaxprEqn) -> Any:
    if not any(used):
        return [False] * len(eqn.invars), None
    count, rule = eqn.params["count"], eqn.params["rule"]
    kept = [i for i, is_used in enumerate(used) if is_used or rule.needs(i)]
    inputs = [i < count or i - count in kept for i in range(len(eqn.invars))]
    if all(inputs):
        return inputs, eqn
    return inputs, eqn.replace(
        invars=[x for x, is_kept in zip(eqn.invars, inputs, strict=True) if is_kept],
        outvars=[eqn.outvars[i] for i in kept],
        params={"count": count, "rule": rule.only(kept, len(used))},
    )


def _attach_partial_eval(trace: Any, *arrays: Any, count: int, rule: _Rule) -> list[Any]:
    """A result that does not depend on what is transposed stays a constant."""
    results, is_known = arrays[count:], [trace.to_jaxpr_tracer(x).is_known() for x in arrays]
    if rule.fn is not None or all(is_known):
        return list(trace.default_process_primitive(_attach, arrays, dict(count=count, rule=rule)))
    kept = [i for i in range(len(results)) if not is_known[count + i]]
    if not kept:
        return list(results)
    params = {"count": count, "rule": rule.only(kept, len(results))}
    given = [*arrays[:count], *(results[i] for i in kept)]
    return merged(results, kept, trace.default_process_primitive(_attach, given, params))


def _attach_sums(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    count, rule = eqn.params["count"], eqn.params["rule"]

    def attach(*arrays: Any) -> Any:
        pairs = enumerate(zip(map(jnp.shape, arrays[count:]), eqn.outvars, strict=True))
        shapes = {i: shape for i, (shape, var) in pairs if shape != shape_of(var)}
        return _attach.bind(*arrays, count=count, rule=rule.summed(shapes) if shapes else rule)

    sums = [WHOLE if count and rule.needs(i) else axes for i, axes in enumerate(results)]
    return attach, [WHOLE] * count + sums


def _at_front(arrays: Any, dims: Any, axis: Any) -> list[Any]:
    pairs = zip(arrays, dims, strict=True)
    return [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]


def _attach_batch(axis: Any, arrays: Any, dims: Any, *, count: int, rule: _Rule) -> Any:
    if not count or all(dim is None for dim in dims):
        return _attach.bind(*arrays, count=count, rule=rule), dims[count:]
    results, out_dims = arrays[count:], list(dims[count:])
    if rule.fn is not None:
        results, out_dims = _at_front(results, out_dims, axis), [0] * len(results)
    again = rule.again and jax.vmap(rule.again, tuple(dims[:count]), out_dims, axis_size=axis.size)
    batched = _Rule(
        rule.name, rule.fn and batched_rule(rule.fn, dims[:count]), again, rule.optional
    )
    return _attach.bind(*arrays[:count], *results, count=count, rule=batched), out_dims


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
    given = {i: each for i, each in enumerate(cotangents) if type(each) is not ad.Zero}
    seeds = partial(merged, [None] * len(cotangents), [*given])

    def pullback(*values: Any) -> Sequence[Any]:
        return list(backward.fn(list(values[:count]), seeds(values[count:])))

    name = f"the backward of {backward.name}"
    found = _transposable(name, pullback, *arrays[:count], *given.values())
    pairs = zip(arrays[count:], found, strict=True)
    return [None] * count + [
        typed_as(g, x.aval) if ad.is_undefined_primal(x) else None for x, g in pairs
    ]


def _linear_batch(
    axis: Any, arrays: Any, dims: Any, *, count: int, avals: Any, **maps: _Named
) -> Any:
    if all(dim is None for dim in dims):
        return _linear.bind(*arrays, count=count, avals=avals, **maps), [None] * len(avals)
    residual_dims, vector_dims = list(dims[:count]), list(dims[count:])
    forward = jax.vmap(maps["forward"].fn, (residual_dims, vector_dims))
    each = jax.vmap(maps["backward"].fn, (residual_dims, 0))

    def backward(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
        return [
            jax.lax.reduce_sum(g, (0,)) if dim is None else jnp.moveaxis(g, 0, dim)
            for g, dim in zip(each(residuals, cotangents), vector_dims, strict=True)
        ]

    name = maps["backward"].name
    summing = partial(with_early_sums, backward) if None in vector_dims else backward
    maps = {"forward": _Named(name, forward), "backward": _Named(name, summing)}
    avals = tuple(core.unmapped_aval(axis.size, 0, a, axis.explicit_mesh_axis) for a in avals)
    found = _linear.bind(*arrays, count=count, avals=avals, **maps)
    return found, [0] * len(found)


_attach.def_impl(_results)
_attach.def_abstract_eval(_results)
mlir.register_lowering(_attach, lambda context, *arrays, count, rule: arrays[count:])
ad.primitive_jvps[_attach] = _attach_jvp
ad.primitive_transposes[_attach] = _attach_transpose
batching.fancy_primitive_batchers[_attach] = _attach_batch
pe.dce_rules[_attach] = _attach_dce
SUM_RULES[_attach.name] = _attach_sums
pe.custom_partial_eval_rules[_attach] = _attach_partial_eval

_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *_, avals, **params: avals)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear] = _linear_jvp
ad.primitive_transposes[_linear] = _transpose
batching.fancy_primitive_batchers[_linear] = _linear_batch
