"""Moves a sum over a batch back to the step that makes its terms, which may then be one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

# The axes along which only the sum of a value is read. Any of them may come added up, with size 1.
Summed = frozenset[int]
Plan = tuple[Callable[..., Sequence[Any]], list[Summed]]  # A function, and what it reads.

WHOLE: Final[Summed] = frozenset()
# By a primitive's name, the plan for an equation, given what is read of its results.
SUM_RULES: Final[dict[str, Callable[[core.JaxprEqn, list[Summed]], Plan]]] = {}


def with_early_sums(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """`fn(*args)`, which is a list of arrays."""
    closed = jax.make_jaxpr(fn)(*args)
    run, _ = plan_of(closed, [WHOLE] * len(closed.out_avals))
    return list(run(*jax.tree.leaves(args)))


def plan_of(closed: core.ClosedJaxpr, outputs: list[Summed]) -> Plan:
    jaxpr, steps = closed.jaxpr, []
    found: dict[int, Summed] = {}

    def note(atoms: Sequence[Any], sums: list[Summed]) -> None:
        for atom, axes in zip(atoms, sums, strict=True):
            found[id(atom)] = found.get(id(atom), axes) & axes

    def sums_of(atoms: Sequence[Any]) -> list[Summed]:
        return [found.get(id(atom), WHOLE) for atom in atoms]

    note(jaxpr.outvars, outputs)
    for eqn in reversed(jaxpr.eqns):
        results = sums_of(eqn.outvars)
        step, operands = SUM_RULES.get(eqn.primitive.name, _reads_each)(eqn, results)
        note(eqn.invars, operands)
        steps.append((eqn, step))

    def run(*arrays: Any) -> list[Any]:
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arrays], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn, step in reversed(steps):
            source = eqn.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with eqn.ctx.manager, source_info_util.user_context(source.traceback, name_stack=names):
                values.update(zip(eqn.outvars, step(*map(read, eqn.invars)), strict=True))
        return [*map(read, jaxpr.outvars)]

    return run, sums_of(jaxpr.invars)


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def summed_to(x: Any, shape: Sequence[int]) -> Any:
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return jnp.sum(x, axes, x.dtype, keepdims=True) if axes else x


def rebind(eqn: core.JaxprEqn, *arrays: Any, **changed: Any) -> Sequence[Any]:
    primitive = eqn.primitive
    found = primitive.bind(*arrays, **primitive.get_bind_params({**eqn.params, **changed}))
    return found if primitive.multiple_results else [found]


def _reads_each(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    return partial(rebind, eqn), [WHOLE] * len(eqn.invars)


def _hands_on(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    """For a primitive whose results are its last operands."""
    return partial(rebind, eqn), [WHOLE] * (len(eqn.invars) - len(results)) + results


def _reduce_sum(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    axes = eqn.params["axes"]
    left = [axis for axis in range(len(shape_of(eqn.invars[0]))) if axis not in axes]
    return partial(rebind, eqn), [frozenset([*axes, *(left[axis] for axis in results[0])])]


def _transpose(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    return partial(rebind, eqn), [frozenset(eqn.params["permutation"][i] for i in results[0])]


def _add(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    def add(*terms: Any) -> Sequence[Any]:
        shape = [1 if i in results[0] else size for i, size in enumerate(jnp.shape(terms[0]))]
        return rebind(eqn, *[summed_to(x, shape) for x in terms])

    return (add, results * 2) if results[0] else _reads_each(eqn, results)


def _reshard(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    def reshard(x: Any) -> Sequence[Any]:
        sharding, shape = eqn.params["dst_sharding"], shape_of(eqn.invars[0])
        spec = [each if x.shape[i] == shape[i] else None for i, each in enumerate(sharding.spec)]
        return rebind(eqn, x, dst_sharding=sharding.update(spec=PartitionSpec(*spec)))

    return (reshard, results) if results[0] else _reads_each(eqn, results)


def _call(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    return plan_of(eqn.params["call_jaxpr"], results) if any(results) else _reads_each(eqn, results)


SUM_RULES.update(
    dict.fromkeys(("check_all", "fence", "pvary"), _hands_on),
    add_any=_add,
    closed_call=_call,
    reduce_sum=_reduce_sum,
    reshard=_reshard,
    transpose=_transpose,
)
