"""Finds the results of a batch that are only added up, so that one merged call may give the sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import jax
from jax.extend import core

# The axes along which only the sum of a value is read.
Summed = frozenset[int]
# From an equation and the `Summed` of its results, the equation to run and that of its operands.
SumRule = Callable[[core.JaxprEqn, list[Summed]], tuple[core.JaxprEqn, list[Summed]]]

WHOLE: Final[Summed] = frozenset()
SUM_RULES: Final[dict[str, SumRule]] = {}  # By a primitive's name. Any other reads each element.


def with_merged_sums(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """`fn(*args)`, which is a list of arrays."""
    closed = jax.make_jaxpr(fn)(*args)
    closed, _ = _propagate(closed, [WHOLE] * len(closed.out_avals))
    return list(core.jaxpr_as_fun(closed)(*jax.tree.leaves(args)))


def _propagate(closed: core.ClosedJaxpr, outputs: list[Summed]) -> tuple[Any, list[Summed]]:
    jaxpr, eqns = closed.jaxpr, []
    found: dict[int, Summed] = {}

    def note(atoms: Sequence[Any], sums: list[Summed]) -> None:
        for atom, axes in zip(atoms, sums, strict=True):
            found[id(atom)] = found.get(id(atom), axes) & axes

    def sums_of(atoms: Sequence[Any]) -> list[Summed]:
        return [found.get(id(x), frozenset(range(getattr(x.aval, "ndim", 0)))) for x in atoms]

    note(jaxpr.outvars, outputs)
    for eqn in reversed(jaxpr.eqns):
        rule = SUM_RULES.get(eqn.primitive.name, _reads_each)
        changed, operands = rule(eqn, sums_of(eqn.outvars))
        note(eqn.invars, operands)
        eqns.append(changed)
    return core.ClosedJaxpr(jaxpr.replace(eqns=eqns[::-1]), closed.consts), sums_of(jaxpr.invars)


def _reads_each(eqn: core.JaxprEqn, results: list[Summed]) -> Any:
    return eqn, [WHOLE] * len(eqn.invars)


def hands_on(eqn: core.JaxprEqn, results: list[Summed]) -> Any:
    """For a primitive whose results are its last operands."""
    return eqn, [WHOLE] * (len(eqn.invars) - len(results)) + results


def _reduce_sum(eqn: core.JaxprEqn, results: list[Summed]) -> Any:
    axes = eqn.params["axes"]
    left = [axis for axis in range(eqn.invars[0].aval.ndim) if axis not in axes]
    return eqn, [frozenset([*axes, *(left[axis] for axis in results[0])])]


def _transpose(eqn: core.JaxprEqn, results: list[Summed]) -> Any:
    return eqn, [frozenset(eqn.params["permutation"][axis] for axis in results[0])]


def _call_of(param: str) -> SumRule:
    def rule(eqn: core.JaxprEqn, results: list[Summed]) -> Any:
        if not any(results):
            return _reads_each(eqn, results)
        body, operands = _propagate(eqn.params[param], results)
        return eqn.replace(params={**eqn.params, param: body}), operands

    return rule


SUM_RULES.update(
    dict.fromkeys(("check_all", "fence", "pvary", "reshard"), hands_on),
    add_any=lambda eqn, results: (eqn, results * 2),
    closed_call=_call_of("call_jaxpr"),
    reduce_sum=_reduce_sum,
    transpose=_transpose,
    with_x64=_call_of("jaxpr"),
)
