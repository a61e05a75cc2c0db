"""Runs a graph, in the cheapest of three ways that is right for the call.

On the eager stack, its plan (see `_passes/reinplace.py`) runs on NumPy arrays. Under a mode or a
capture, or on another device, its plan runs on Tensors. Where a gradient is needed, its functional
nodes run as they are, since the tape saves values that the plan would overwrite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._compile import guards
from opreg._compile.fusing import own_kernel
from opreg._compile.guard_cache import CacheEntry, GuardCache
from opreg._compile.program import Program
from opreg._context import context, using
from opreg._core import CPU, Array, Tensor, bump_version, hooks, needs_grad, root_of, wrap
from opreg._core.abstract_eval import AbstractEval
from opreg._core.eval import fresh_result
from opreg._core.interpreter import traced_by
from opreg._core.memory.views import follow_array
from opreg._core.pytree import flatten, unflatten
from opreg._core.registry import changes
from opreg._core.schema_info import leaves
from opreg._core.stack import current_tracer, grad_enabled, isolated
from opreg._ir.nodes import values_in
from opreg._ir.output_spec import OutputAlias
from opreg._ir.signature import canonical, check_registry
from opreg._ops.basics import copy
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.writes import UPDATE_SLICE, assign
from opreg._passes.gradient_marks import without_marks
from opreg._passes.reinplace import Plan, reinplace
from opreg._passes.updates import as_assignments
from opreg._pystate.guards import Guards
from opreg._symbolic import Sym
from opreg._transforms.autograd.saved import lend
from opreg._transforms.functionalize.outputs import (
    take_results,
    to_caller,
    view_of_tensor,
    write_back,
)

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

Bound = tuple[list[Tensor], guards.Bindings, bool]


class Runtime:
    """A graph's plan and programs, made on first use. They hold for one state of the registry."""

    def __init__(self, graph: Graph) -> None:
        self.epoch = changes.count
        ops = {node.op for node in graph.nodes}
        check_registry(graph._signature, ops)
        self.has_marks, self.has_updates = WITH_GRADIENT in ops, UPDATE_SLICE in ops
        self.block, self.signature = graph._block, graph._signature
        self.output_spec, self.tree = graph._output_spec, graph._tree
        self.parameters = list(graph.parameters)
        specs = self.signature.sources
        self.needs_memory_guards = any(s.written or s.layout or s.placement for s in specs)
        self.is_joint = any(spec.differentiated for spec in specs)
        values = values_in([*self.block, *(node.outputs for node in graph.nodes)])
        self.on_cpu = all(value.device is CPU for value in values)
        self._guard_cache = GuardCache(self.signature, self.parameters)
        self._caches_guards = self.on_cpu and not self.signature.outer_symbols
        self._caches_guards &= all(spec.placement is None for spec in specs)
        first = len(specs) - len(self.parameters)
        self._written = [
            self.parameters[i - first] for i, _ in self.output_spec.writes if i >= first
        ]
        aliases = self.output_spec.aliases
        shown = [a.at - first for a in aliases if a.kind == "source" and a.at >= first]
        self._shown = [self.parameters[i] for i in shown]  # Results share their memory.
        self._gives_one = self.tree is None and len(aliases) == 1 and aliases[0].kind == "fresh"
        self._state = Guards((*self.signature.state, *self.signature.closures))
        tree: Any = self.signature.tree
        self._is_flat = not any(tree.children[0].children)
        self._plans: dict[bool, Plan] = {}
        self._programs: dict[str, Program] = {}

    @property
    def plan(self) -> Plan:
        return self._reinplaced(False)

    def _reinplaced(self, marked: bool) -> Plan:
        """Gradient marks stay only for an enclosing capture, whose graph may be differentiated."""
        if marked not in self._plans:
            block = without_marks(self.block) if self.has_marks and not marked else self.block
            if self.has_updates and not marked and own_kernel(UPDATE_SLICE):
                block = as_assignments(block, self.signature.sources)
            with isolated():
                self._plans[marked] = reinplace(block, self.signature.sources, self.output_spec)
        return self._plans[marked]

    def _program(self, way: str) -> Program:
        if way not in self._programs:
            block = self.block if way == "tape" else self._reinplaced(way == "marked").block
            steps = [alias.steps for alias in self.output_spec.aliases]
            block = block._replace(outputs=[list(block.outputs), steps])
            symbols = (*self.signature.symbols, *self.signature.outer_symbols)
            with using(shape_env=None):
                self._programs[way] = Program(block, symbols, way == "arrays")
        return self._programs[way]

    def accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The run of this call, or else `GuardError`. Nothing is written yet."""
        if (run := self.cached(args, kwargs)) is not None:
            return run
        bound = self.bind(args, kwargs)
        self.cache(args, kwargs, bound)
        return partial(self.run, *bound)

    def cached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """As `accept`, for a call like one that `cache` was given. For any other, None."""
        if context.get().stack is not None or not (found := self._guard_cache.find(args, kwargs)):
            return None
        if self.signature.call is not None:
            given = args if self._is_flat and not kwargs else self._leaves(args, kwargs)
            guards.check_call(self.signature, given, (args, kwargs))
        if self._state:
            guards.check_state(self._state)
        return partial(self._run_cached, *found)

    def cache(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: Bound) -> None:
        tensors, bindings, bare = bound
        if self._caches_guards and bare and context.get().stack is None:
            self._guard_cache.add(args, kwargs, tensors, bindings)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return flatten(canonical(self.signature.positional, args, kwargs))[0]

    def _run_cached(self, arrays: list[Array], entry: CacheEntry) -> Any:
        for parameter in self._written:
            bump_version(parameter, "a graph")
        return self._on_bare(arrays, dict(entry[0]), entry[1])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """Checks every guard."""
        tensors, bindings = guards.bind(self.signature, args, kwargs)
        bare = all(tensor._bare for tensor in tensors)
        tensors += self.parameters
        if self.needs_memory_guards:
            guards.check_memory(self.signature.sources, tensors, current_tracer())
        if self.is_joint:
            guards.check_histories(self.signature.sources, tensors)
        return tensors, bindings, bare

    def run(self, tensors: list[Tensor], bindings: guards.Bindings, bare: bool) -> Any:
        stack = context.get().stack
        real = all(tensor._buffer is not None for tensor in tensors)
        if bindings and stack is None:
            real = real and not leaves(bindings, Sym)
        taped = grad_enabled.get() and any(map(needs_grad, tensors))
        if real and stack is None and self.on_cpu and not taped:
            return self._on_arrays(tensors, bindings, bare)
        traced = any(tensor._owner is not None for tensor in tensors)
        if not real and not traced and current_tracer() is None:
            stack = traced_by(AbstractEval())
        if (record := context.get().impl_dependencies) is not None:
            record.update(self.signature.impl_dependencies)
        with using(stack=stack):
            made, flat_outputs = self._on_tensors(tensors, bindings, bare, bool(taped))
        return self._returned(made, flat_outputs)

    def _returned(self, made: list[Any], flat_outputs: Any) -> Any:
        results = (
            made[content]
            if kind == "array"
            else flat_outputs[content]
            if kind == "number"
            else content
            for kind, content in self.output_spec.results
        )
        return unflatten(self.tree, results)

    def _on_arrays(self, tensors: list[Tensor], bindings: Any, bare: bool) -> Any:
        arrays = [tensor._buffer for tensor in tensors]
        for source, _ in self.output_spec.writes:
            bump_version(tensors[source], "a graph")
        if bare:
            return self._on_bare(arrays, bindings, [tensor._scalar for tensor in tensors])
        flat_outputs, paths = self._compute(arrays, bindings)
        flat_outputs = [wrap(v) if type(v) is np.ndarray else v for v in flat_outputs]
        return self._returned(
            self._epilogue(tensors, flat_outputs, paths, bare, by_kernel=False), flat_outputs
        )

    def _compute(self, arrays: list[Array], bindings: Any) -> tuple[Any, Any]:
        flat_outputs, paths = self._program("arrays")(bindings, arrays)
        for source, at in self.plan.writes:
            arrays[source][...] = flat_outputs[at]
        return flat_outputs, paths

    def _on_bare(self, arrays: list[Array], bindings: Any, scalars: Sequence[bool]) -> Any:
        flat_outputs, paths = self._compute(arrays, bindings)
        output_spec = self.output_spec
        if self._gives_one:
            return flat_outputs[output_spec.aliases[0].at]
        for parameter in self._shown:
            lend(parameter)
        made = take_results(
            output_spec,
            arrays,
            flat_outputs,
            lambda parent, _, i: follow_array(parent[...], paths[i]),
        )
        for i, alias in enumerate(output_spec.aliases):
            if alias.kind == "scalar" or (alias.kind == "source" and scalars[alias.at]):
                made[i] = made[i][()]
        return self._returned(made, flat_outputs)

    def _on_tensors(
        self, tensors: list[Tensor], bindings: Any, bare: bool, taped: bool
    ) -> tuple[Any, Any]:
        if not taped:
            marked = self.has_marks and current_tracer() is not None
            plan = self._reinplaced(marked)
            flat_outputs, paths = self._program("marked" if marked else "tensors")(
                bindings, tensors
            )
            for source, at in plan.writes:
                target, new = tensors[source], flat_outputs[at]
                # Only a placed graph leaves a source's new value on another device.
                (assign if new.device is target.device else hooks.driver.download_into)(target, new)
            # With no copy in between, a custom view is the real thing, gradient and all.
            return self._epilogue(tensors, flat_outputs, paths, bare, not plan.copies), flat_outputs
        # The epilogue's write would spoil whatever the tape had saved of the caller's own array.
        specs = self.signature.sources
        starts = [
            copy(tensor, "strides") if spec.written or spec.placement else tensor
            for spec, tensor in zip(specs, tensors, strict=True)
        ]
        flat_outputs, paths = self._program("tape")(bindings, starts)
        flat_outputs = list(flat_outputs)
        taken = {id(root_of(tensor)) for tensor in starts}
        for alias in self.output_spec.aliases:
            if alias.kind == "fresh":
                flat_outputs[alias.at] = fresh_result(flat_outputs[alias.at], taken)
        for source, at in self.output_spec.writes:
            write_back(tensors[source], flat_outputs[at], starts[source])
        return self._epilogue(tensors, flat_outputs, paths, bare, by_kernel=False), flat_outputs

    def _epilogue(
        self, tensors: list[Tensor], flat_outputs: Any, paths: Any, bare: bool, by_kernel: bool
    ) -> list[Any]:
        def view(parent: Tensor, alias: OutputAlias, i: int) -> Any:
            made = flat_outputs[alias.custom] if by_kernel and alias.custom is not None else None
            # After a pass it may be a copy, or a view of one.
            if made is not None and root_of(made) is root_of(parent):
                return made
            return view_of_tensor(parent, alias, paths[i], flat_outputs)

        made = take_results(self.output_spec, tensors, flat_outputs, view)
        pairs = zip(made, self.output_spec.aliases, strict=True)
        return [to_caller(tensor, alias.kind == "scalar", bare) for tensor, alias in pairs]
