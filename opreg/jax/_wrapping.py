"""`wrap`, and the call of an op: as its Composite's ops, or as one opaque call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opreg._compile.graph import Graph
from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import CallError, UnsupportedError
from opreg._ir.nodes import Node
from opreg._lowering.program import refusal
from opreg._lowering.rules import Rule
from opreg._ops.marks import WITH_GRADIENT
from opreg._transforms.autograd.recompute import recomputes
from opreg.jax import _traces, _x64
from opreg.jax._callbacks import call_host, is_eager
from opreg.jax._calls import Call
from opreg.jax._gradients import Derivative, guarded_numbers, tangents_of
from opreg.jax._graphs import wrap_graph
from opreg.jax._host import JaxHost
from opreg.jax._lax import enforce
from opreg.jax._lax.runs import CURRENT
from opreg.jax._linear import merged, with_tangents, with_transpose, without_tangents
from opreg.jax._marks import marked
from opreg.jax._numbers import without_gradient
from opreg.jax._opaque import call_in_order, call_opaque
from opreg.jax._shards import varying_like
from opreg.jax._steps import OpStep, run_op, sums_of
from opreg.jax._transposes import refuse_effect


def wrap(op: Op | Graph) -> Callable[..., Any]:
    """An op or a graph as a function that `jit`, `grad`, `vmap` and JAX's other transforms take.

    It returns the results, then the new value of each written argument: one value, a tuple of
    several, or None.
    """
    if isinstance(op, Graph):
        return wrap_graph(op)
    if not isinstance(op, Op):
        raise CallError(f"opreg.jax.wrap takes an op or a Graph, but got {type(op).__name__}")
    op = op.original

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return info_of(op).pack(_outputs(Call(op, args, kwargs)))

    wrapped.__name__ = wrapped.__qualname__ = op.__name__
    wrapped.__doc__ = op.__doc__
    wrapped.__signature__ = inspect.signature(op)  # type: ignore[attr-defined]
    return wrapped


def _rule_for(node: Node) -> Rule:
    """For a custom op in a graph, its functional form, or a gradient mark."""
    if node.op is WITH_GRADIENT:
        return marked
    # Only the functional form itself can take written arguments that overlap.
    is_plain_write = node.op is not node.op.original and node._values[-1] is None
    op = node.op.original if is_plain_write else node.op
    info = info_of(op)

    def rule(*values: Any) -> Any:
        if op.effectful and (run := CURRENT.get()) is not None:
            # An effect is a result too, and must not see a value that XLA has clamped.
            arrays = iter(enforce(run.checks, leaves(values, jax.Array)))
            values = map_leaves(lambda _: next(arrays), values, jax.Array)
        try:
            call = Call(op, *info.split(values[:-1] if is_plain_write else values))
        except UnsupportedError as error:
            raise refusal(node, f"has no form in JAX: {error}") from None
        return info.pack(_outputs(call))

    return rule


JaxHost.bridge = _rule_for


def _outputs(call: Call) -> list[Any]:
    """Those of the op's functional form."""
    operands = call.take_operands()
    if is_eager(operands):
        return call.shaped(call_host(partial(run_op, call), operands, call.results, call.aliases))
    results = _results(call, *varying_like(guarded_numbers(call, operands), operands))
    guard = partial(without_gradient, call.op.name, operands)
    return call.shaped([y if i in call.tensor_results else guard(y) for i, y in enumerate(results)])


def _results(call: Call, *arrays: Any) -> list[Any]:
    """With the op's own derivative."""
    op, operands = call.op, list(arrays)
    # Under a `grad` with no `jit`, NumPy runs both ways at once, and XLA would compile each op.
    is_deferred = _is_concrete(operands) and not call.is_complex
    run = None if is_deferred else _composite(call, operands)
    results = run() if callable(run) else _opaque(call, operands, is_deferred)
    again = partial(refuse_effect, op.name) if op.effectful else partial(_results, call)
    if callable(run) and not (op._impl("Autograd") or op._impl("JVP")):
        return with_transpose(op.name, operands, results, again)
    sums = frozenset() if op.effectful else sums_of(call)
    return with_tangents(op.name, partial(_tangents, call), operands, results, again, sums)


def _tangents(call: Call, operands: list[Any], results: list[Any], tangents: list[Any]) -> Any:
    """A `+` result is None if it was dropped or added up, so that a batch could be one call."""
    if missing := [i for i, y in enumerate(results) if y is None]:
        saved = Derivative(call, []).saved(operands, results)
        if any(x is None for x in saved) or recomputes(call.op):
            whole = _results(call, *operands)
        else:
            whole = varying_like([jnp.zeros(y.shape, y.dtype) for y in call.results], operands)
        results = merged(results, missing, [whole[i] for i in missing])
    return tangents_of(call, operands, results, tangents)


def _is_concrete(operands: list[Any]) -> bool:
    """Whether JAX traces them only for their derivatives."""
    tracers = [x for x in operands if isinstance(x, jax.core.Tracer)]
    return bool(tracers) and all(x.to_concrete_value() is not None for x in tracers)


def _composite(call: Call, operands: Sequence[Any]) -> _traces.Staged | None:
    is_open = not call.op.effectful and call.kernel() is None
    return _traces.composite(call, operands) if is_open else None


def _opaque(call: Call, operands: list[Any], may_open: bool) -> list[Any]:
    """The results, with no derivative."""
    step = OpStep(call)

    def deferred(*arrays: Any) -> list[Any]:
        run = None if is_eager(arrays) else _composite(call, arrays)
        return run() if callable(run) else call_opaque(step, arrays)

    with _x64.once():
        if call.op.effectful:
            return call_in_order(step, operands)
        return without_tangents(deferred, operands) if may_open else call_opaque(step, operands)
