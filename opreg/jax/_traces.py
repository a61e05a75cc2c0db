"""An op's Composite, backward and JVP as JAX's own ops, where they can be traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final

import jax
import jax.numpy as jnp

from opreg._core import Op, needs_grad
from opreg._core.pytree import unflatten
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import leaves, map_leaves
from opreg._errors import OpregError, ResultError
from opreg._lowering.tracing import (
    Free,
    Like,
    Trace,
    trace_composite,
    trace_jvp,
    trace_vjp,
    trace_vmap,
)
from opreg.jax._calls import Call, Operand, struct_of
from opreg.jax._effects import Effectless, hidden_effect
from opreg.jax._lax.runs import CURRENT
from opreg.jax._numbers import as_result
from opreg.jax._programs import Executable
from opreg.jax._shards import varying_like

# A function that adds the impl's ops to the current trace, or else a reason, which follows "it".
Staged = Callable[[], list[Any]] | str

_KEPT: Final = 64  # Traces, for each op.
_KINDS: Final = {"b": "bool", "i": "int", "u": "int"}
_NUMBERS: Final = (bool, int, float, complex)
_in_caches: weakref.WeakSet[Op] = weakref.WeakSet()


def depend_on(ops: Iterable[Op]) -> None:
    """Notes that JAX's caches may hold what these ops' present impls have given."""
    _in_caches.update(op.original for op in ops)


def follow(op: Op) -> None:
    """Told of each change to an op's impls. `jax.jit` has no guards, so all must be traced anew."""
    if op in _in_caches:
        _in_caches.clear()
        jax.clear_caches()


def composite(call: Call, operands: Sequence[Any]) -> Staged:
    inputs = _Inputs()
    values = inputs.values(call, dict(enumerate(operands)))
    return _staged(
        call,
        ("Composite", call.key),
        inputs,
        lambda: trace_composite(call.op, values, call.device, functional=True),
        lambda outputs: leaves(outputs, (jax.Array, *_NUMBERS)),
        call.results,
    )


def vmap(call: Call, operands: Sequence[Any], flags: Sequence[bool], size: int) -> Staged:
    """The Vmap impl. The operands that `flags` names have the batch first."""
    inputs, own = _Inputs(), [flags[i] for i in call.tensor_operands]
    values = inputs.values(call, dict(enumerate(operands)), operands)
    likes = [jax.ShapeDtypeStruct((size, *y.shape), y.dtype) for y in call.results]

    def pick(outputs: Any) -> list[Any]:
        found = leaves(outputs, jax.Array)
        if [*map(struct_of, found)] != likes:
            raise ResultError("its results are not like those of the Abstract impl")
        return found

    key = "Vmap", call.key, size, *own
    trace = partial(trace_vmap, call.op, values, own, size, call.device)
    return _staged(call, key, inputs, trace, pick, likes)


def vjp(
    call: Call,
    operands: dict[int, Any],
    results: dict[int, Any],
    cotangents: dict[int, Any],
    wanted: Sequence[int],
) -> Staged:
    """The gradients of the `wanted` operands. Each dict has the arrays that there are, by place."""
    op, inputs = call.op, _Inputs()
    if op._has_closure and any(map(needs_grad, reachable_from(op).tensors)):
        return "belongs to an op that closes over a Tensor that needs a gradient"
    if reason := hidden_effect(op):
        return reason
    values, outputs = inputs.values(call, operands), inputs.outputs(call, results)
    gradients = {call.tensor_results.index(i): inputs.like(g, g) for i, g in cotangents.items()}
    flags = [i in wanted for i in call.tensor_operands]
    return _staged(
        call,
        ("VJP", call.key, *map(tuple, (operands, results, cotangents, wanted))),
        inputs,
        lambda: trace_vjp(op, values, outputs, gradients, flags, call.device),
        lambda found: [found[call.tensor_operands.index(i)] for i in wanted],
        [call.operands[i] for i in wanted],
        [call.specs[i] for i in wanted],
    )


def jvp(
    call: Call,
    operands: dict[int, Any],
    results: dict[int, Any],
    tangents: dict[int, Any],
    wanted: Sequence[int],
) -> Staged:
    """The tangents of the `wanted` results, by the JVP impl or the backward's transpose."""
    op, inputs = call.op, _Inputs()
    values, outputs = inputs.values(call, operands), inputs.outputs(call, results)
    given = [
        inputs.like(t, t) if (t := tangents.get(i)) is not None else None
        for i in call.tensor_operands
    ]
    return _staged(
        call,
        ("JVP", call.key, *map(tuple, (operands, results, tangents, wanted))),
        inputs,
        lambda: trace_jvp(op, values, outputs, given, call.device),
        lambda found: [found[call.tensor_results.index(i)] for i in wanted],
        [call.results[i] for i in wanted],
    )


class _Inputs:
    """The arrays of a trace's run, in the order that its description was made."""

    def __init__(self) -> None:
        self.sources: list[Any] = []
        self.numbers: dict[Free, Any] = {}

    def like(self, struct: Any, array: Any) -> Like:
        if array is not None:
            self.sources.append(array)
        return Like(struct.shape, struct.dtype, array is not None)

    def number(self, array: Any, kind: str | None = None) -> Free | None:
        if array is None:
            return None
        free = Free(None, kind or _KINDS.get(array.dtype.kind, "float"), None)
        self.numbers[free] = array
        return free

    def values(self, call: Call, operands: dict[int, Any], likes: Sequence[Any] = ()) -> list[Any]:
        def describe(operand: Operand) -> Any:
            array = operands.get(operand.index)
            return (
                self.number(array, operand.kind)
                if operand.is_number
                else self.like((likes or call.operands)[operand.index], array)
            )

        return map_leaves(describe, call.values, Operand)  # type: ignore[no-any-return]

    def outputs(self, call: Call, results: dict[int, Any]) -> list[Any]:
        return call.shaped(
            [
                self.like(struct, results.get(i))
                if i in call.tensor_results
                else self.number(results.get(i))
                for i, struct in enumerate(call.results)
            ]
        )


class _Lowered:
    """A trace as an `Executable`, or else a `reason`."""

    def __init__(self, trace: Trace, numbers: Iterable[Free]) -> None:
        self.trace, self.reason, self.numbers = trace, trace.reason, list(numbers)
        self.whole = trace  # With what lowering has added to its graph and its guards.
        if trace.graph is None:
            return
        try:
            self.executable = Executable(trace.graph)
        except OpregError as error:
            self.reason = _cannot_lower(error)
            return
        graph = self.executable.graph
        self.whole = Trace(graph, guards=(*trace.guards, *graph._signature.state))
        if name := self.whole.mutable or "a Tensor" * bool(graph.parameters):
            self.reason = Effectless(f"reads {name}, which may change, and jax.jit has no guards")

    def is_current(self) -> bool:
        return self.whole.is_current() and (
            self.whole is self.trace or self.executable.is_current()
        )


def _cannot_lower(error: Exception) -> str:
    problem = str(error).partition(". ")[0].removesuffix(".")
    return Effectless(f"cannot run as JAX's ops ({problem})")


def _staged(
    call: Call,
    key: Any,
    inputs: _Inputs,
    trace: Callable[[], Trace],
    pick: Callable[[Any], list[Any]],
    likes: Sequence[Any],
    specs: Sequence[Any] = (),
) -> Staged:
    """`pick` takes from the graph's result an array, a number or None for each of `likes`."""
    op = call.op
    if call.has_traced_complex:
        return "takes a traced number as a complex one"
    known: dict[Any, _Lowered] = op._cache.setdefault(_Lowered, {})
    if (lowered := known.pop(key, None)) is None or not lowered.is_current():
        lowered = _Lowered(trace(), inputs.numbers)
    known[key] = lowered
    for stale in list(known)[:-_KEPT]:
        known.pop(stale, None)
    if lowered.reason:
        return lowered.reason
    graph = lowered.executable.graph

    def finish(outputs: list[Any]) -> list[Any]:
        feed = iter(outputs)
        results = (
            c if kind == "constant" else next(feed) for kind, c in graph._output_spec.results
        )
        return [
            jnp.zeros(like.shape, like.dtype) if x is None else as_result(op.name, x, like.dtype)
            for x, like in zip(pick(unflatten(graph._tree, results)), likes, strict=True)
        ]

    # JAX hands a rule Python numbers and NumPy arrays for its literals.
    sources = [jnp.asarray(x, x.dtype) for x in inputs.sources]
    numbers = [jnp.asarray(x, x.dtype) for x in inputs.numbers.values()]
    bindings = lowered.trace.bindings(dict(zip(lowered.numbers, numbers, strict=True)).get)
    try:
        run = lowered.executable.staged(sources, bindings, finish, specs)
    except Exception as error:  # The opaque call works, or raises an error of its own.
        return _cannot_lower(error)
    depend_on([op, *lowered.executable.opened])
    as_call = CURRENT.get() is None  # Inside a program, `with_x64` must see each kernel's call.
    return lambda: varying_like(run(as_call), [*sources, *numbers])
