"""A graph that runs on a device, with its arguments and results where the function has them."""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg._backends import Backend, get_backend
from opreg._backends.discovery import check_index
from opreg._bits import is_frozen
from opreg._compile.device_parts import fuse
from opreg._compile.graph import Graph
from opreg._compile.runtime import Runtime
from opreg._context import using
from opreg._core import CPU, Array, Device, Tensor, abstract_tensor, hooks, needs_grad
from opreg._core.schema_info import leaves
from opreg._core.stack import grad_enabled
from opreg._errors import CaptureError
from opreg._ir.layouts import old_value
from opreg._ir.liveness import live_nodes
from opreg._ir.nodes import Block, Node, operands, values_in
from opreg._ir.output_spec import OutputSpec
from opreg._ir.signature import SourceSpec
from opreg._ops.basics import TO
from opreg._passes.gradient_marks import keep_history, without_marks
from opreg._passes.partition import partition
from opreg._passes.target import Target
from opreg._pystate.guards import Guard, merged
from opreg._symbolic import Sym

_CHUNK = 1 << 18  # Elements that are compared at a time.


class Resident:
    """A parameter's copy on the device, which is made again only when the data has changed.

    A bare array can write the parameter's memory with no new version, so unless that memory is
    read-only, each run compares it with a copy on the host.
    """

    def __init__(self, parameter: Tensor, device: Device) -> None:
        self.parameter, self.device = parameter, device
        self._state: tuple[Tensor, Array | None] | None = None

    def get(self) -> Tensor:
        parameter, state = self.parameter, self._state
        if grad_enabled.get() and needs_grad(parameter):
            return parameter.to(self.device)
        data = parameter._buffer
        if state is None or not (is_frozen(data) if state[1] is None else _same(data, state[1])):
            seen = None if is_frozen(data) else data.copy("K")
            state = self._state = (hooks.driver.transfer(parameter, self.device), seen)
        return state[0]


def _same(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    chunks = np.nditer([a.view(bits), b.view(bits)], flags, buffersize=_CHUNK)
    return all(np.array_equal(x, y) for x, y in chunks)


# By the id of the parameter, which a Resident keeps alive. The graphs of one function share them.
Residents = weakref.WeakValueDictionary[int, Resident]


class Placed:
    """Stands in for a `Graph` in `compile`. It is placed anew when the registry changes."""

    def __init__(self, graph: Graph, device: Device, residents: Residents) -> None:
        if any(alias.kind == "loose" for alias in graph._output_spec.aliases):
            raise CaptureError(
                "a result is a view that only a custom kernel knows, which a transfer would lose. "
                "Return that view of its argument from the op's Abstract impl, or take a .copy()."
            )
        self.graph, self.device, self.residents = graph, device, residents
        self._base: Runtime | None = None
        self._versions: dict[bool, _Version] = {}

    def _ready(self) -> Placed:
        return self

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        backend = get_backend(self.device)  # First, as loading it changes the registry.
        check_index(backend, self.device)
        base = self.graph._ready()
        if base is not self._base:
            self._base, self._versions = base, {}
        traps = "raise" in np.geterr().values()  # A device reports no floating-point error.
        known = None if traps else self._versions.get(False)
        if known and not known.state.failure() and (run := known.runtime.cached(args, kwargs)):
            return run
        tensors, bindings, bare = base.bind(args, kwargs)
        if traps or any(tensor._buffer is None for tensor in tensors) or leaves(bindings, Sym):
            return partial(base.run, tensors, bindings, bare)
        version = self._version(backend, _is_taped(tensors))
        if _is_taped(version.added):
            version = self._version(backend, True)
        if version.adds_guards:
            version.runtime.bind(args, kwargs)
        version.runtime.cache(args, kwargs, (tensors, bindings, bare))
        return partial(version.run, tensors, bindings, bare)

    def _version(self, backend: Backend, taped: bool) -> _Version:
        if (version := self._versions.get(taped)) is None or version.state.failure():
            target = Target(backend, self.device, backend._overrides("compile") and not taped)
            version = self._versions[taped] = _Version(self, target, taped)
        return version


def _is_taped(tensors: Sequence[Tensor]) -> bool:
    return bool(grad_enabled.get()) and any(map(needs_grad, tensors))


class _Version:
    """The placed graph for runs that need a gradient, or for those that do not."""

    def __init__(self, placed: Placed, target: Target, taped: bool) -> None:
        state: list[Guard] = []
        with using(state_guards=state):
            graph = target.lower(placed.graph)
        self.state = merged(state)  # What the expanded Composites and leaf bodies have read.
        signature, output_spec = graph._signature, graph._output_spec
        block = graph._block
        if not taped:
            block = without_marks(block)
            # A custom view is taken again from its base, and only a gradient needs the op's own.
            output_spec = output_spec._replace(
                aliases=tuple(alias._replace(custom=None) for alias in output_spec.aliases)
            )
        needed = output_spec.needed(block.outputs)
        sizes = leaves([alias.steps for alias in output_spec.aliases], Sym)
        block = Block(block.inputs, live_nodes(block.nodes, [needed, sizes]), needed)

        parameters = zip(signature.sources[len(graph.inputs) :], graph.parameters, strict=True)
        stable = {spec.value: tensor for spec, tensor in parameters if _may_reside(spec)}
        block, copies = partition(block, target, stable)
        if target.fuses:
            block = block._replace(nodes=fuse(block, target))
        if not taped:
            block = _without_last_downloads(block, output_spec)
        nodes, flat_outputs = list(block.nodes), list(block.outputs)
        if taped:
            _keep_histories(placed.graph, nodes, flat_outputs)
        self.residents = [
            placed.residents.setdefault(id(stable[value]), Resident(stable[value], target.device))
            for value in copies
        ]
        extra = [SourceSpec("a parameter", value) for value in copies.values()]
        signature = dataclasses.replace(signature, sources=(*signature.sources, *extra))
        # Lowering adds the Tensors that Composites close over. Each run fills in the residents.
        self.added = graph.parameters[len(placed.graph.parameters) :]
        held = [
            *graph.parameters,
            *(abstract_tensor(v.shape, v.dtype, v.device) for v in copies.values()),
        ]
        made = Graph._make(
            graph._name, signature, held, nodes, flat_outputs, output_spec, graph._tree
        )
        self.runtime = made._ready()
        old = placed.graph._signature
        pairs = zip(signature.sources, old.sources, strict=False)
        adds_layouts = any(new.layout != was.layout for new, was in pairs)
        self.adds_guards = (
            adds_layouts or bool(self.added) or len(signature.guards) > len(old.guards)
        )

    def run(self, tensors: list[Tensor], bindings: Any, bare: bool) -> Any:
        copies = [resident.get() for resident in self.residents]
        return self.runtime.run([*tensors, *self.added, *copies], bindings, bare)


def _may_reside(spec: SourceSpec) -> bool:
    return spec.value.device is CPU and not spec.written and spec.placement is None


def _without_last_downloads(block: Block, output_spec: OutputSpec) -> Block:
    """Leaves on the device what is only written to a source: the epilogue downloads it there."""
    downloads = {node.outputs[0]: node for node in block.nodes if node.op is TO}
    uses = Counter(values_in([block.outputs, *map(operands, block.nodes)]))
    results = {alias.at for alias in output_spec.aliases if alias.kind not in ("source", "view")}
    outputs, dropped = list(block.outputs), set()
    for _, at in output_spec.writes:
        value, node = outputs[at], downloads.get(outputs[at])
        if node is None or value.device is not CPU or uses[value] > 1 or at in results:
            continue
        if node._values[0] not in block.inputs:  # Another write might change that first.
            outputs[at] = node._values[0]
            dropped.add(node)
    return Block(block.inputs, [node for node in block.nodes if node not in dropped], outputs)


def _keep_histories(graph: Graph, nodes: list[Node], flat_outputs: list[Any]) -> None:
    """A source that is only written under `no_grad` keeps its autograd history if it moves."""
    producers = {value: node for node in graph.nodes for value in values_in(node.outputs)}
    for source, i in graph._output_spec.writes:
        value, last = graph._block.outputs[i], producers.get(graph._block.outputs[i])
        while (node := producers.get(value)) is not None and node.no_grad:
            value = old_value(node, value)
        if last is not None and value is graph._signature.sources[source].value:
            (flat_outputs[i],) = keep_history([value], [flat_outputs[i]], nodes, last)
