"""Runs a graph, in the cheapest of three ways that is right for the call.

With nothing watching, its plan runs on NumPy arrays. Under a mode or a capture, or on another
device, its plan runs on Tensors. Where a gradient is needed, its functional nodes run as they are,
since the tape saves values that the plan would overwrite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import CPU, Array, Tensor, hooks, needs_grad, root_of, touch, wrap
from opreg._core.abstract import AbstractScope
from opreg._core.execute import fresh_result
from opreg._core.registry import changes
from opreg._core.roles import leaves
from opreg._core.state import (
    baked,
    current_transform,
    grad_enabled,
    interpreter,
    setting,
    with_transform,
)
from opreg._functional.forms import follow_array
from opreg._functional.outputs import Handle, hand_out, take_results, view_of_tensor, write_back
from opreg._functional.trees import flatten, unflatten
from opreg._graph import guards
from opreg._graph.fusing import own_kernel
from opreg._graph.ir import values_in
from opreg._graph.marks import without_marks
from opreg._graph.planner import Plan, plan
from opreg._graph.program import Program
from opreg._graph.repeats import Known, Repeats
from opreg._graph.signature import canonical
from opreg._graph.updates import as_assignments
from opreg._prims.basics import copy
from opreg._prims.marks import WITH_GRADIENT
from opreg._prims.writes import UPDATE_SLICE, assign
from opreg._pystate.guards import Guards
from opreg._symbolic import Sym, current_env

if TYPE_CHECKING:
    from opreg._graph.graph import Graph

Bound = tuple[list[Tensor], guards.Bindings, bool]


class Runtime:
    """A graph's plan and programs, made on first use. They hold for one state of the registry."""

    def __init__(self, graph: Graph) -> None:
        self.epoch = changes.count
        ops = {node.op for node in graph.nodes}
        guards.check_registry(graph._signature, ops)
        self.has_marks, self.has_updates = WITH_GRADIENT in ops, UPDATE_SLICE in ops
        self.nodes, self.finals = graph.nodes, graph._finals
        self.signature, self.ending, self.tree = graph._signature, graph._ending, graph._tree
        self.parameters = list(graph.parameters)
        specs = self.signature.sources
        self.minds_memory = any(s.written or s.layout or s.placement for s in specs)
        self.is_joint = any(spec.differentiated for spec in specs)
        values = [spec.value for spec in specs] + values_in(self.finals)
        self.on_cpu = all(value.device is CPU for value in values) and all(
            value.device is CPU for node in self.nodes for value in values_in(node.outputs)
        )
        self._repeats = Repeats(self.signature, self.parameters)
        self._may_repeat = self.on_cpu and not self.signature.outer_symbols
        self._may_repeat &= all(spec.placement is None for spec in specs)
        first = len(specs) - len(self.parameters)
        self._written = [self.parameters[i - first] for i, _ in self.ending.writes if i >= first]
        handles = self.ending.handles
        shown = [h.at - first for h in handles if h.kind == "source" and h.at >= first]
        self._shown = [self.parameters[i] for i in shown]  # Results share their memory.
        self._gives_one = self.tree is None and len(handles) == 1 and handles[0].kind == "fresh"
        self._state = Guards((*self.signature.state, *self.signature.closures))
        tree: Any = self.signature.tree
        self._is_flat = not any(tree.children[0].children)
        self._plans: dict[bool, Plan] = {}
        self._programs: dict[str, Program] = {}

    @property
    def plan(self) -> Plan:
        return self._planned(False)

    def _planned(self, marked: bool) -> Plan:
        """Gradient marks stay only for an enclosing capture, whose graph may be differentiated."""
        if marked not in self._plans:
            nodes, finals = list(self.nodes), list(self.finals)
            if self.has_marks and not marked:
                nodes, finals = without_marks(nodes, finals)
            if self.has_updates and not marked and own_kernel(UPDATE_SLICE):
                nodes = as_assignments(nodes, self.signature.sources)
            with setting(interpreter, None), setting(current_env, None), setting(baked, None):
                self._plans[marked] = plan(nodes, self.signature.sources, finals, self.ending)
        return self._plans[marked]

    def _program(self, way: str) -> Program:
        if way not in self._programs:
            nodes, finals = (
                (self.nodes, self.finals) if way == "tape" else self._planned(way == "marked")[:2]
            )
            signature = self.signature
            wanted = [list(finals), [handle.steps for handle in self.ending.handles]]
            symbols = (*signature.symbols, *signature.outer_symbols)
            sources = [spec.value for spec in signature.sources]
            with setting(current_env, None):
                self._programs[way] = Program(nodes, sources, symbols, wanted, way == "arrays")
        return self._programs[way]

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The run of this call, or else `GuardError`. Nothing is written yet."""
        plain = self._may_repeat and interpreter.get() is None
        if plain and (found := self._repeats.find(args, kwargs)):
            if self.signature.call is not None:
                given = args if self._is_flat and not kwargs else self._leaves(args, kwargs)
                guards.check_call(self.signature, given, (args, kwargs))
            if self._state:
                guards.check_state(self._state)
            return partial(self._repeat, *found)
        tensors, bindings, bare = self.bind(args, kwargs)
        if plain and bare:
            self._repeats.add(args, kwargs, tensors, bindings)
        return partial(self.run, tensors, bindings, bare)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return flatten(canonical(self.signature.positional, args, kwargs))[0]

    def _repeat(self, arrays: list[Array], known: Known) -> Any:
        for parameter in self._written:
            touch(parameter, "a graph")
        return self._on_bare(arrays, dict(known[0]), known[1])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """Checks every guard."""
        tensors, bindings = guards.bind(self.signature, args, kwargs)
        bare = all(tensor._bare for tensor in tensors)
        tensors += self.parameters
        if self.minds_memory:
            guards.check_memory(self.signature.sources, tensors, current_transform())
        if self.is_joint:
            guards.check_histories(self.signature.sources, tensors)
        return tensors, bindings, bare

    def run(self, tensors: list[Tensor], bindings: guards.Bindings, bare: bool) -> Any:
        state = interpreter.get()
        real = all(tensor._buffer is not None for tensor in tensors)
        if bindings and state is None:
            real = real and not leaves(bindings, Sym)
        taped = grad_enabled.get() and any(map(needs_grad, tensors))
        if real and state is None and self.on_cpu and not taped:
            return self._on_arrays(tensors, bindings, bare)
        traced = any(tensor._owner is not None for tensor in tensors)
        if not real and not traced and current_transform() is None:
            state = with_transform(AbstractScope())
        if (record := baked.get()) is not None:
            record.update(self.signature.baked)
        with setting(interpreter, state):
            made, finals = self._on_tensors(tensors, bindings, bare, bool(taped))
        return self._returned(made, finals)

    def _returned(self, made: list[Any], finals: Any) -> Any:
        results = (
            made[content] if kind == "array" else finals[content] if kind == "number" else content
            for kind, content in self.ending.results
        )
        return unflatten(self.tree, results)

    def _on_arrays(self, tensors: list[Tensor], bindings: Any, bare: bool) -> Any:
        arrays = [tensor._buffer for tensor in tensors]
        for source, _ in self.ending.writes:
            touch(tensors[source], "a graph")
        if bare:
            return self._on_bare(arrays, bindings, [tensor._scalar for tensor in tensors])
        finals, paths = self._compute(arrays, bindings)
        finals = [wrap(v) if type(v) is np.ndarray else v for v in finals]
        return self._returned(self._hand_out(tensors, finals, paths, bare, by_kernel=False), finals)

    def _compute(self, arrays: list[Array], bindings: Any) -> tuple[Any, Any]:
        finals, paths = self._program("arrays")(bindings, arrays)
        for source, final in self.plan.writes:
            arrays[source][...] = finals[final]
        return finals, paths

    def _on_bare(self, arrays: list[Array], bindings: Any, scalars: Sequence[bool]) -> Any:
        finals, paths = self._compute(arrays, bindings)
        ending = self.ending
        if self._gives_one:
            return finals[ending.handles[0].at]
        for parameter in self._shown:
            hooks.lend(parameter)
        made = take_results(
            ending, arrays, finals, lambda parent, _, i: follow_array(parent[...], paths[i])
        )
        for i, handle in enumerate(ending.handles):
            if handle.kind == "scalar" or (handle.kind == "source" and scalars[handle.at]):
                made[i] = made[i][()]
        return self._returned(made, finals)

    def _on_tensors(
        self, tensors: list[Tensor], bindings: Any, bare: bool, taped: bool
    ) -> tuple[Any, Any]:
        if not taped:
            marked = self.has_marks and current_transform() is not None
            planned = self._planned(marked)
            finals, paths = self._program("marked" if marked else "tensors")(bindings, tensors)
            for source, final in planned.writes:
                assign(tensors[source], finals[final])
            # With no copy in between, a custom view is the real thing, gradient and all.
            return self._hand_out(tensors, finals, paths, bare, not planned.copies), finals
        # The final write would spoil whatever the tape had saved of the caller's own array.
        specs = self.signature.sources
        starts = [
            copy(tensor, "strides") if spec.written or spec.placement else tensor
            for spec, tensor in zip(specs, tensors, strict=True)
        ]
        finals, paths = self._program("tape")(bindings, starts)
        finals = list(finals)
        taken = {id(root_of(tensor)) for tensor in starts}
        for handle in self.ending.handles:
            if handle.kind == "fresh":
                finals[handle.at] = fresh_result(finals[handle.at], taken)
        for source, final in self.ending.writes:
            write_back(tensors[source], finals[final], starts[source])
        return self._hand_out(tensors, finals, paths, bare, by_kernel=False), finals

    def _hand_out(
        self, tensors: list[Tensor], finals: Any, paths: Any, bare: bool, by_kernel: bool
    ) -> list[Any]:
        def view(parent: Tensor, handle: Handle, i: int) -> Any:
            made = finals[handle.custom] if by_kernel and handle.custom is not None else None
            # After a pass it may be a copy, or a view of one.
            if made is not None and root_of(made) is root_of(parent):
                return made
            return view_of_tensor(parent, handle, paths[i], finals)

        made = take_results(self.ending, tensors, finals, view)
        pairs = zip(made, self.ending.handles, strict=True)
        return [hand_out(tensor, handle.kind == "scalar", bare) for tensor, handle in pairs]
