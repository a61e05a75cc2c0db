"""`jvp`: forward-mode differentiation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from opreg._core import CPU, Tensor
from opreg._core.pytree import flatten, leaf_names, unflatten
from opreg._core.results import is_array, summarize
from opreg._core.stack import current_stack, grad_enabled, setting
from opreg._core.tensor import host_array
from opreg._errors import CallError, GradientError
from opreg._ops.basics import as_tensor, full
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.jvp.interpreter import JVP, Dual
from opreg._transforms.jvp.transposition import Undefined
from opreg._transforms.running import (
    NUMBERS,
    Run,
    argument_tensor,
    beside_abstract,
    check_function,
    derivative_for,
    is_float,
    matching_leaves,
    refuse_aliased_closure,
    split_aux,
)


def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`: a Jacobian-vector product.

    `tangents` have the structure of `primals`, and the derivative that of the result. Both have
    None for what is not floating. With `has_aux`, `fn` returns `(output, aux)`, and `aux` is last.
    """
    check_function("jvp", fn)
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise CallError(
            "jvp takes a tuple of arguments and a tuple of their tangents, as in "
            f"jvp(fn, (x,), (dx,)), but got {type(primals).__name__} and {type(tangents).__name__}"
        )
    leaves, tree = flatten((tuple(primals), {}))
    assert tree is not None
    directions = matching_leaves("the tangents of a jvp", tuple(tangents), tree.children[0])
    given = [*leaves, *directions]
    with beside_abstract(given), closing(Run(JVP(current_stack()), given)) as run:
        names = leaf_names(tree.children[0], "")
        inner = [_argument(run, *each) for each in zip(names, leaves, directions, strict=True)]
        # A `no_grad` around this call is for the tape outside, and stops no tangent in it.
        with setting(grad_enabled, True):
            results, out_tree = run.call(fn, tree, inner)
        count, out_tree, aux_tree = (
            split_aux("jvp", out_tree) if has_aux else (len(results), out_tree, None)
        )
        pairs = list(zip(results, run.scalars, strict=True))
        derivatives = [_tangent(run, *pair) for pair in pairs[:count]]
        made = [_primal(run, *pair) for pair in pairs]
        refuse_aliased_closure(fn, [(source.name, source.outer) for source, _ in run.writes])
        for source, new in run.writes:
            run.store(source, source.outer, new.data if type(new) is Dual else new)
    both = unflatten(out_tree, iter(made)), unflatten(out_tree, iter(derivatives))
    return (*both, unflatten(aux_tree, iter(made[count:]))) if has_aux else both


def _argument(run: Run, name: str, leaf: Any, direction: Any) -> Any:
    outer = argument_tensor(f"primals{name}", leaf) if is_array(leaf) or is_float(leaf) else None
    if outer is None or not carries_grad(outer.dtype):
        if (is_array(direction) or type(direction) in NUMBERS) and _is_nonzero(direction):
            raise CallError(
                f"jvp: primals{name} is {summarize(leaf)}, which is not floating, so it has no "
                "tangent. Convert it to a float, or give None as its tangent."
            )
        return (
            leaf if outer is None else run.add(f"primals{name}", leaf, outer, run.value_for(outer))
        )
    value, tangent = run.value_for(outer), derivative_for(f"tangents{name}", direction, outer)
    return run.add(
        f"primals{name}", leaf, outer, value if tangent is None else Dual(value, tangent)
    )


def _is_nonzero(direction: Any) -> bool:
    real = as_tensor(direction)._real()
    return real is not None and bool(host_array(real).any())


def _primal(run: Run, result: Any, is_scalar: bool) -> Any:
    data = result.data if type(result) is Dual else result
    return run.kinds.to_caller(run.own(data), is_scalar) if type(data) is Tensor else data


def _tangent(run: Run, result: Any, is_scalar: bool) -> Any:
    if is_float(result):
        return 0.0
    if not hasattr(result, "dtype") or isinstance(result, type) or not carries_grad(result.dtype):
        return None
    if type(result) is not Dual:
        device = result.device if type(result) is Tensor else CPU
        zeros = full(result.shape, 0, result.dtype, device)
        return run.kinds.to_caller(zeros, is_scalar or isinstance(result, np.generic))
    if isinstance(result.tangent, Undefined):
        raise GradientError(result.tangent.reason)
    return run.kinds.to_caller(run.own(result.tangent), is_scalar)
