"""Computes in 64 bits where `jax_enable_x64` is off, and leaves that setting alone.

A scope of `jax.enable_x64` is not enough: JAX differentiates, batches and lowers a jaxpr later,
outside the scope, and narrows what it makes then. So a jaxpr with 64-bit values becomes the
parameter of one primitive, each of whose rules enters the scope again. No 64-bit value crosses its
boundary, not even a residual: a derivative recomputes what it needs, and XLA merges the repeats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from opreg.jax._linear import detached, is_inexact, merged, with_transpose
from opreg.jax._sums import SUM_RULES, WHOLE, Plan, Summed, plan_of, rebind
from opreg.jax._transposes import as_one_call

Flat = Callable[..., Sequence[Any]]

_ONCE: Final = "opreg_call"
_WIDE: Final = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))

_with_x64 = core.Primitive("with_x64")
_with_x64.multiple_results = True


def is_wide(dtype: Any) -> bool:
    return dtype in _WIDE


def once() -> AbstractContextManager[Any]:
    """Marks calls that no derivative may repeat. Their results must have no tangents."""
    return jax.named_scope(_ONCE)


def stage(fn: Flat, operands: Sequence[Any]) -> core.ClosedJaxpr:
    """The jaxpr of a function that closes over no tracer. It may have 64-bit values."""
    avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in operands]
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(fn)(*avals)
    live, _ = pe.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)
    return core.ClosedJaxpr(live, jaxpr.consts)


def run(
    jaxpr: core.ClosedJaxpr, operands: Sequence[Any], as_call: bool = False, name: str = ""
) -> list[Any]:
    """Calls what `stage` gave. Where JAX narrows, no operand or result may have 64 bits.

    With a `name`, `jax.linear_transpose` takes it as a whole, and not op by op.
    """
    if name:
        again = partial(_run_named, jaxpr, name)
        return with_transpose(name, operands, run(jaxpr, operands, as_call=True), again)
    if jax.enable_x64.value or not _has_wide(jaxpr.jaxpr):
        if as_call:
            return as_one_call(jaxpr, operands)
        return list(core.jaxpr_as_fun(jaxpr)(*operands))
    calls, rest = _parts(jaxpr)
    if calls is not None:
        operands = [*operands, *_with_x64.bind(*detached(operands), jaxpr=calls)]
    return list(_with_x64.bind(*operands, jaxpr=rest))


def _run_named(jaxpr: core.ClosedJaxpr, name: str, *operands: Any) -> list[Any]:
    return run(jaxpr, operands, name=name)


def packed(x: Any) -> Any:
    """The bits of a 64-bit array as uint32, which nothing narrows."""
    if x.dtype == np.complex128:
        x = jnp.stack([x.real, x.imag], -1)
    return jax.lax.bitcast_convert_type(x, np.uint32) if is_wide(x.dtype) else x


def unpacked(x: Any, dtype: Any) -> Any:
    if dtype == np.complex128:
        parts = unpacked(x, np.dtype(np.float64))
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return jax.lax.bitcast_convert_type(x, dtype) if is_wide(dtype) else x


def _has_wide(jaxpr: core.Jaxpr) -> bool:
    atoms = (atom for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars))
    is_here = any(is_wide(getattr(atom.aval, "dtype", None)) for atom in atoms)
    return is_here or any(map(_has_wide, core.subjaxprs(jaxpr)))


def _is_once(eqn: core.JaxprEqn) -> bool:
    return _ONCE in str(eqn.source_info.name_stack)


def _parts(closed: core.ClosedJaxpr) -> tuple[Any, Any]:
    """A jaxpr that makes the calls under `once`, and one that takes their results as inputs."""
    jaxpr = closed.jaxpr
    calls = [eqn for eqn in jaxpr.eqns if _is_once(eqn)]
    others = [eqn for eqn in jaxpr.eqns if not _is_once(eqn)]
    if not calls:
        return None, closed
    made = [var for eqn in calls for var in eqn.outvars if not isinstance(var, core.DropVar)]
    count, info = len(jaxpr.invars), jaxpr.debug_info.with_unknown_names()

    def part(**changed: Any) -> Flat:
        changed_jaxpr = jaxpr.replace(debug_info=info, **changed)
        return core.jaxpr_as_fun(core.ClosedJaxpr(changed_jaxpr, closed.consts))  # type: ignore[no-any-return]

    def rest(*operands: Any) -> Any:
        results = map(unpacked, operands[count:], [var.aval.dtype for var in made])
        effects = {effect for eqn in others for effect in eqn.effects}
        run = part(eqns=others, invars=[*jaxpr.invars, *made], effects=effects)
        return run(*operands[:count], *results)

    first = stage(lambda *xs: [*map(packed, part(outvars=made)(*xs))], closed.in_avals)
    return first, stage(rest, [*closed.in_avals, *first.out_avals])


def _evaluate(*operands: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*operands)


def _lower(context: Any, *operands: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate)(context, *operands, jaxpr=jaxpr)


def _batch(axis: Any, operands: Any, dims: Any, *, jaxpr: core.ClosedJaxpr) -> Any:
    if all(dim is None for dim in dims):
        return _with_x64.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    staged = stage(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims)), operands)
    return _with_x64.bind(*operands, jaxpr=staged), [0] * len(jaxpr.out_avals)


def _jvp(primals: Any, tangents: Any, *, jaxpr: core.ClosedJaxpr) -> Any:
    results = _with_x64.bind(*primals, jaxpr=jaxpr)
    given = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    linear, places = _tangents_of(jaxpr, list(given))
    found = _with_x64.bind(*primals, *given.values(), jaxpr=linear) if places else []
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return results, merged(zeros, places, found)


def _tangents_of(jaxpr: core.ClosedJaxpr, moving: list[int]) -> tuple[Any, list[int]]:
    """A jaxpr from the operands and some tangents to those of the results that depend on them."""
    count = len(jaxpr.in_avals)
    avals = [*jaxpr.in_avals, *(jaxpr.in_avals[i].to_tangent_aval() for i in moving)]
    floats = [i for i, aval in enumerate(jaxpr.out_avals) if is_inexact(aval.dtype)]

    def tangents(*operands: Any) -> Any:
        def of_moving(*moved: Any) -> list[Any]:
            results = core.jaxpr_as_fun(jaxpr)(*merged(operands[:count], moving, moved))
            return [results[i] for i in floats]

        return jax.jvp(of_moving, tuple(operands[i] for i in moving), operands[count:])[1]

    staged = stage(tangents, avals)
    reached = {id(var) for var in staged.jaxpr.invars[count:]}
    for eqn in staged.jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    kept = [i for i, var in enumerate(staged.jaxpr.outvars) if id(var) in reached]
    return _only(staged, kept), [floats[i] for i in kept]


def _only(jaxpr: core.ClosedJaxpr, places: Sequence[int]) -> core.ClosedJaxpr:
    used = [i in places for i in range(len(jaxpr.out_avals))]
    return core.ClosedJaxpr(pe.dce_jaxpr(jaxpr.jaxpr, used, instantiate=True)[0], jaxpr.consts)


def _transpose(cotangents: Any, *operands: Any, jaxpr: core.ClosedJaxpr) -> list[Any]:
    given = {i: each for i, each in enumerate(cotangents) if type(each) is not ad.Zero}
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    fixed = [i for i in range(len(operands)) if i not in linear]
    blanks = [None] * len(operands)
    if not given:
        return blanks

    def transposed(*arrays: Any) -> Any:
        known = merged(blanks, fixed, arrays[: len(fixed)])
        run = core.jaxpr_as_fun(_only(jaxpr, list(given)))
        likes = [jaxpr.in_avals[i] for i in linear]
        pull = jax.linear_transpose(lambda *xs: run(*merged(known, linear, xs)), *likes)
        return pull(list(arrays[len(fixed) :]))

    arrays = [*(operands[i] for i in fixed), *given.values()]
    return merged(blanks, linear, _with_x64.bind(*arrays, jaxpr=stage(transposed, arrays)))


def _sums(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    if not any(results):
        return partial(rebind, eqn), [WHOLE] * len(eqn.invars)
    body, operands = plan_of(eqn.params["jaxpr"], results)
    return lambda *arrays: _with_x64.bind(*arrays, jaxpr=stage(body, arrays)), operands


_with_x64.def_impl(_evaluate)
_with_x64.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_with_x64, _lower)
batching.fancy_primitive_batchers[_with_x64] = _batch
ad.primitive_jvps[_with_x64] = _jvp
ad.primitive_transposes[_with_x64] = _transpose
SUM_RULES[_with_x64.name] = _sums
