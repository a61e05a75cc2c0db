"""Traces an op's Composite, VJP, JVP or Vmap impl to a graph that a host can run in its place.

A bridge describes a call by the op's checked values in schema order, with a `Like` for each tensor
and a `Free` for each size or number that is to stay symbolic. It runs the graph on an array for
each `Like` that has data, in order, with `trace.bindings(...)`, and rebuilds the result by
`unflatten(graph._tree, ...)`. An impl that is not traced runs as one opaque call, which also raises
whatever error stopped its trace.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from opreg._C import unwatched
from opreg._compile.capture import Snapshot
from opreg._compile.graph import Graph
from opreg._core import CPU, Device, Op, Tensor, abstract_tensor, hooks, needs_grad, registry
from opreg._core.abstract_eval import infer
from opreg._core.describe import describe
from opreg._core.eval import run_composite
from opreg._core.memory.views import watch
from opreg._core.schema_info import info_of, leaves, map_leaves, map_tensors, tensors_in
from opreg._errors import ConversionError, GradientError, GuardError
from opreg._ir.nodes import Node, Value, operands, renamed, renamed_outputs
from opreg._ir.signature import Slot, check_registry
from opreg._ir.symbols import symbols_given
from opreg._lowering.batching import call_vmap_impl
from opreg._lowering.state import effect_seen, foreseen_effect, handler_seen, is_on_mutable
from opreg._lowering.tangents import op_jvp
from opreg._ops.basics import REQUIRE
from opreg._ops.linearity import REQUIRE_ZERO
from opreg._pystate.guards import Guard, Guards, Kind
from opreg._pystate.watch import Watch
from opreg._symbolic import Sym, Symbol, as_symbol, same_shape
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.engine import op_vjp
from opreg._transforms.autograd.nodes import SavedTensor
from opreg._transforms.autograd.recompute import opaque_arguments
from opreg._transforms.autograd.saved import frozen_copy
from opreg._transforms.autograd.tape import functional_outputs, saves_of

DECLINES: Final = "returns NotImplemented"
_IN_TORCH: Final = "is written in torch"
_NEEDS_DATA: Final = "needs the data of a tensor"


class Free:
    """A size or a number that varies. Without an example, no branch may depend on it."""

    def __init__(self, example: Any, kind: str = "int", min: int | None = 0) -> None:
        self.example, self.kind, self.min = example, kind, min


class Like:
    """A tensor. One with no data, which a backward did not save, is no input of the graph."""

    def __init__(self, shape: Sequence[Any], dtype: np.dtype[Any], has_data: bool = True) -> None:
        self.shape, self.dtype, self.has_data = tuple(shape), dtype, has_data


class Trace:
    """A graph, or else a `reason`, which follows "it". Either holds while `is_current()`."""

    def __init__(
        self,
        graph: Graph | None = None,
        reason: str = "",
        guards: Iterable[Guard] = (),
        symbols: Mapping[Free, Symbol] | None = None,
    ) -> None:
        self.graph, self.reason = graph, reason
        self.guards = Guards(guards)  # On Python's state. The graph has those on its symbols.
        self._symbols = symbols or {}
        self._epoch = registry.changes.count

    @property
    def mutable(self) -> str:
        """The name of a list, an array, an attribute or the like that the impl read, if any."""
        return next((guard.name for guard in self.guards if is_on_mutable(guard)), "")

    @property
    def ops(self) -> set[Op]:
        """The custom ops that the graph calls, and those whose impls have shaped it."""
        if self.graph is None:
            return set()
        called = [node.op for node in self.graph.nodes]
        shaping = [op for op, _ in self.graph._signature.impl_dependencies]
        return {op.original for op in (*called, *shaping) if not op.original._builtin}

    def bindings(self, value_of: Callable[[Free], Any]) -> dict[Any, Any]:
        return {symbol: value_of(free) for free, symbol in self._symbols.items()}

    def is_current(self) -> bool:
        return self.has_same_impls() and self.guards.failure() is None

    def has_same_impls(self) -> bool:
        if self._epoch != (epoch := registry.changes.count):
            if self.graph is None:
                return False
            try:
                check_registry(self.graph._signature, {node.op for node in self.graph.nodes})
            except GuardError:
                return False
            self._epoch = epoch
        return True


def trace_composite(op: Op, values: list[Any], device: Device, functional: bool = False) -> Trace:
    """The graph returns a list with an entry for each return of the op, and makes its writes.

    With `functional` it writes nothing, and that list has the outputs of the functional form.
    """
    info = info_of(op)

    def composite(values: list[Any]) -> list[Any]:
        for i in info.written_at if functional else ():
            values[i] = map_tensors(hooks.copy, values[i])
        result = run_composite(op, info, values, device)
        if result is NotImplemented:
            raise _Untraceable(DECLINES)
        _check_shapes(op, values, info.unpack(result), device)
        return functional_outputs(info, values, result) if functional else info.unpack(result)

    return _trace(op, "Composite", composite, [values], device)


def trace_vjp(
    op: Op,
    values: list[Any],
    outputs: list[Any],
    gradients: Mapping[int, Like],
    wanted: Sequence[bool],
    device: Device,
) -> Trace:
    """The op's backward, by its Autograd impl or else through its Composite. See `op_vjp`.

    `outputs` are those of the functional form, and `gradients` are by flat position among their
    tensors. The graph takes the data in `values`, `outputs` and `gradients`, and returns a list
    with the gradient of each tensor argument, or None.
    """

    def keep(tensor: Tensor) -> SavedTensor:
        if tensor._owner is None:
            return SavedTensor(tensor)
        return SavedTensor(tensor, tensor, watch(tensor))

    def vjp(values: list[Any], outputs: list[Any], given: list[Tensor]) -> list[Any]:
        seeds = dict(zip(gradients, given, strict=True))
        values, outputs = map_tensors(keep, [values, outputs])
        return op_vjp(op, values, outputs, seeds, wanted, device)

    key = "Composite" if op._impl("Autograd") is None else "Autograd"
    if key == "Composite" and (forward := trace_composite(op, values, device, True)).reason:
        return forward
    trace = _trace(op, key, vjp, [values, outputs, [*gradients.values()]], device)
    if trace.graph is not None and trace.graph._output_spec.writes:
        return Trace(None, "overwrites a tensor that was saved for it", trace.guards)
    return trace


def trace_jvp(
    op: Op, values: list[Any], outputs: list[Any], tangents: list[Like | None], device: Device
) -> Trace:
    """The op's JVP: by its JVP impl, as the transpose of its Autograd impl, or by its Composite.

    `tangents` has an entry for each tensor argument. The graph takes all the data, and returns a
    list with the tangent of each tensor among `outputs`, or None.
    """

    def jvp(values: list[Any], outputs: list[Any], tangents: list[Any]) -> list[Any]:
        return op_jvp(op, values, outputs, tangents, device)

    key = next((key for key in ("JVP", "Autograd") if op._impl(key)), "Composite")
    return _trace(op, key, jvp, [values, outputs, tangents], device)


def trace_vmap(
    op: Op, values: list[Any], flags: Sequence[bool], size: Any, device: Device
) -> Trace:
    """`call_vmap_impl`. The graph takes all the data."""

    def vmap(values: list[Any], size: Any) -> list[Any]:
        outputs = call_vmap_impl(op, values, flags, size, device)
        if outputs is NotImplemented:
            raise _Untraceable(DECLINES)
        return outputs  # type: ignore[no-any-return]

    return _trace(op, "Vmap", vmap, [values, size], device)


def whole_vjp(op: Op, values: list[Any], device: Device) -> Trace:
    """`trace_vjp` for all gradients of a call whose sizes are numbers, as `explain` needs it."""
    info = info_of(op)
    saves = saves_of(op, info, op._impl("Autograd"))

    def likes(label: str | int, nest: Any) -> Any:
        return map_tensors(lambda t: Like(t.shape, t.dtype, label in saves), nest)

    given = map_leaves(lambda x: abstract_tensor(x.shape, x.dtype, device), values, Like)
    try:
        results, _ = _users_context().run(infer, op, info, given, device)
    except Exception as error:
        return Trace(None, _reason(error))
    outputs = functional_outputs(info, given, info.pack(results))
    if leaves([outputs, [t.shape for t in tensors_in(outputs)]], Sym):
        return Trace(None, "has results whose sizes the data decides")
    made = enumerate(tensors_in(outputs))
    gradients = {i: Like(y.shape, y.dtype) for i, y in made if carries_grad(y.dtype)}
    wanted = [carries_grad(x.dtype) for x in tensors_in(given)]
    kept = [likes(*pair) for pair in zip(info.names, given, strict=False)]
    return trace_vjp(
        op, kept, [*map(likes, range(len(outputs)), outputs)], gradients, wanted, device
    )


class _Untraceable(Exception):
    pass


def _check_shapes(op: Op, values: list[Any], results: list[Any], device: Device) -> None:
    impl = op._impl("Abstract")
    if impl is None or impl.origin is not None:
        return
    made, stated = tensors_in(results), tensors_in(infer(op, info_of(op), values, device)[0])
    for y, like in zip(made, stated, strict=True):
        if y.dtype != like.dtype or not same_shape(y.shape, like.shape):
            raise _Untraceable(f"gives a {describe(y)}, and the Abstract impl a {describe(like)}")


def _trace(op: Op, key: str, fn: Callable[..., Any], nests: list[Any], device: Device) -> Trace:
    run = _users_context().run
    trace: Trace = unwatched((), run, _trace_alone, op, key, fn, nests, device)
    impl, graph = op._impl(key), trace.graph
    is_in_torch = impl is not None and impl.origin is not None
    if is_in_torch and (graph is None or any(node.op._is_rule for node in graph.nodes)):
        return Trace(None, _IN_TORCH)
    return trace


def _users_context() -> contextvars.Context:
    """The caller's context variables, without the modes, captures and watches that opreg's hold."""
    context = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if not variable.name.startswith("opreg."):
            context.run(variable.set, value)
    return context


def _trace_alone(
    op: Op, key: str, fn: Callable[..., Any], nests: list[Any], device: Device
) -> Trace:
    if reason := _reason_ahead(op, key, nests[0]):
        return Trace(None, reason)
    first: Watch | None = None  # A run that may only have filled a cache.
    while True:
        capture = _Capture(fn, nests, device)
        try:
            with np.errstate(all="ignore"):
                graph = capture.run(capture.arguments, {})
        except Exception as error:
            guards = capture.effects.watch.guards if hasattr(capture, "effects") else ()
            if first is not None:
                first.undo()
            return Trace(None, _reason(error), guards)
        seen = capture.effects.watch
        is_fill = seen.changes and all(change.kind == "fill" for change in seen.changes)
        if first is not None or not is_fill or seen.effects:
            break
        first = seen
    if reason := effect_seen(seen) or _reason_in(graph) or _lost_handler(graph, seen):
        seen.undo()
        if first is not None:
            first.undo()
        return Trace(None, reason, seen.guards)
    graph, on_tensors = _with_constants(graph)
    return Trace(graph, "", (*seen.guards, *on_tensors), capture.symbols)


def _reason_ahead(op: Op, key: str, values: list[Any]) -> str:
    impl = op._impl(key)
    if impl is None:
        return "has no impl"
    if impl.origin is not None and impl.origin.key != "Autograd":  # A backward may be seen through.
        return _IN_TORCH
    if op.effectful and key == "Composite":
        return "belongs to an effectful op"
    if op.schema.is_varret or op.schema.is_vararg:
        return "has a schema with `...`"
    for value in (*opaque_arguments(op, values), *leaves(values, np.ndarray)):
        return f"takes a {type(value).__name__}"
    return foreseen_effect(op, key)


def _reason(error: Exception) -> str:
    if isinstance(error, _Untraceable):
        return str(error)
    if isinstance(error, GradientError):
        return f"is refused ({str(error).removesuffix('.')})"
    problem = str(error).partition(". ")[0].removesuffix(".")
    if isinstance(error, ConversionError):
        return f"{_NEEDS_DATA} ({problem})"
    return f"fails on tensors with no data ({type(error).__name__}: {problem})"


def _reason_in(graph: Graph) -> str:
    for node in graph.nodes:
        where = f"{node.op.original.name} at {node.source}"
        if symbols_given(node):
            return f"{_NEEDS_DATA} (for {where})"
        if node.op.effectful and node.op not in (REQUIRE, REQUIRE_ZERO):
            return f"has an effect ({where})"
    first = len(graph.inputs)
    shown = {alias.at for alias in graph._output_spec.aliases if alias.kind == "source"}
    for at, tensor in enumerate(graph.parameters, first):
        if graph._signature.sources[at].written or at in shown:
            return f"writes or returns a {describe(tensor)} that it closes over"
        if needs_grad(tensor) or tensor.device is not CPU or tensor._buffer is None:
            return f"closes over a {describe(tensor)} that needs a gradient, or is not on the CPU"
    return ""


def _lost_handler(graph: Graph, seen: Watch) -> str:
    """An `except` is a branch on data, if the data can make some call fail."""
    handler = handler_seen(seen)
    if node := handler and next(filter(_may_fail, graph.nodes), None):
        return f"may catch an error of {node.op.original.name}, in {handler}"
    return ""


def _may_fail(node: Node) -> bool:
    """False only for plain arithmetic and movement, with no index, count or integer exponent."""
    op = node.op.original
    is_known = op._builtin and (op._elementwise or op._linear or op._moves_data)
    return not is_known or any(value.dtype.kind in "biu" for value in operands(node))


def _with_constants(graph: Graph) -> tuple[Graph, list[Guard]]:
    """Closed-over Tensors become guarded constants, as bare arrays are."""
    first, signature = len(graph.inputs), graph._signature
    names, guards = {}, []
    for spec, tensor in zip(signature.sources[first:], graph.parameters, strict=True):
        copy = frozen_copy(tensor._buffer)
        names[spec.value] = Value(tensor.shape, tensor.dtype, spec.value.device, copy)
        guards.append(Guard(Kind.ARRAY, tensor._buffer, None, copy, spec.name, ""))
        guards.append(Guard(Kind.READ, tensor, needs_grad, False, spec.name, ""))
    made = Graph._make(
        graph._name,
        dataclasses.replace(signature, sources=signature.sources[:first]),
        (),
        [renamed(node, names) for node in graph.nodes],
        renamed_outputs(graph._block, names),
        graph._output_spec,
        graph._tree,
    )
    return made, guards


class _Capture(Snapshot):
    """Its arguments are each `Free` in some nests, and then each `Like` that has data."""

    def __init__(self, fn: Callable[..., Any], nests: list[Any], device: Device) -> None:
        likes = leaves(nests, Like)
        free = dict.fromkeys(leaves([nests, [like.shape for like in likes]], Free))
        self.arguments = (*free, *(like for like in likes if like.has_data))
        self._device = device
        self._numbers: dict[Free, Any] = {}

        def flat(*given: Any) -> Any:
            tensors = iter(given[len(free) :])

            def fill(item: Free | Like) -> Any:
                if isinstance(item, Free):
                    return self._numbers[item]
                return next(tensors) if item.has_data else self._abstract(item)

            return fn(*map_leaves(fill, nests, (Free, Like)))

        super().__init__(flat, False)

    @property
    def symbols(self) -> dict[Free, Any]:
        return {free: as_symbol(number) for free, number in self._numbers.items()}

    def _abstract(self, like: Like) -> Tensor:
        shape = [self._numbers[size] if type(size) is Free else size for size in like.shape]
        return abstract_tensor(shape, like.dtype, self._device)

    def _admit(self, name: str, leaf: Any) -> tuple[Slot, Any]:
        if type(leaf) is Like:
            return super()._admit(name, self._abstract(leaf))
        number = self.env.input_symbol(name, leaf.example, kind=leaf.kind, min=leaf.min)
        self._numbers[leaf] = number
        return Slot(name, "number", number), number

    def _size(self, name: str, axis: int, size: Any) -> Any:
        return size
