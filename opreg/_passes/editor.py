"""Builds a changed graph, in order, from old nodes and from pieces that Python code records.

A piece reads the old graph's own Values. They get their new names only as nodes are emitted, so
that what a piece asks about layouts is answered from the program as the user wrote it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg._context import context, using
from opreg._core import Array, Device, Op, Tensor, abstract_like, wrap
from opreg._core.describe import describe, user_line
from opreg._core.interpreter import Hint
from opreg._core.memory.layout import phantom
from opreg._core.results import wrap_bare
from opreg._core.schema_info import SchemaInfo, map_leaves
from opreg._core.stack import GradMode, grad_enabled, nested_grad_mode, setting
from opreg._errors import CallError, CaptureError
from opreg._ir.errstate import record_seterr, tracing_errstate
from opreg._ir.graph import GraphBase
from opreg._ir.layouts import Layouts
from opreg._ir.liveness import live_nodes
from opreg._ir.nodes import Errstate, Node, Passed, Value, renamed
from opreg._ir.signature import SourceSpec
from opreg._ir.sources import Source
from opreg._ir.symbols import GraphEnv, reopened, symbols_given
from opreg._ops.basics import REQUIRE
from opreg._passes.output_specs import changed_output_spec
from opreg._pystate.watch import Watch
from opreg._symbolic import Guard, Symbol, example
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.record.recorder import Record
from opreg._transforms.record.snapshots import refuse_stores, steady, summary_of

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


class Piece(NamedTuple):
    nodes: list[Node]
    results: Any  # What the code returned, with a Value for each Tensor.


class _PieceRecord(Record):
    """Records into the editor's history, where the old nodes are."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor.env, [])
        self.editor = editor
        self.nodes, self.layouts = editor.history, editor.layouts
        self._constants, self._known_symbols = editor.constants, editor.env.given
        self._seen_symbols = len(editor.env.data_symbols)

    def strides(self, value: Value) -> tuple[int, ...] | None:
        # Unlike a capture, a piece cannot put a check behind a node that came before it.
        return self.layouts.strides(value)

    @property
    def layouts(self) -> Layouts:
        self.editor.queries += 1
        return self._layouts

    @layouts.setter
    def layouts(self, layouts: Layouts) -> None:
        self._layouts = layouts

    def decided(self, value: Value) -> Array | None:
        self.editor.queries += 1
        return super().decided(value)

    def lift(self, tensor: Tensor, device: Device) -> Value:
        self.editor.queries += 1
        return self.editor.hold(tensor)


class PieceTracer(Functionalize):
    """Traces one piece."""

    watch: Callable[[Op, SchemaInfo, list[Any]], None] | None = None  # Sees each call as it begins.

    def __init__(self, editor: Editor) -> None:
        self.record = _PieceRecord(editor)
        super().__init__(self.record)
        self._generators: list[tuple[np.random.Generator, Any]] = []

    def stand_ins(self, nest: Any, writable: bool = False) -> Any:
        """A node's arguments as Python code takes them."""

        def stand_in(item: Any) -> Any:
            if type(item) is Value:
                tensor = self.track(item, "the graph")
                tensor._readonly = not writable
                return tensor
            generator = np.random.default_rng(0)
            self._generators.append((generator, generator.bit_generator.state))
            self.record.passed[id(generator)] = item
            return generator

        return map_leaves(stand_in, nest, (Value, Passed, np.random.Generator))

    def has_drawn(self) -> bool:
        """Whether Python took numbers from a Generator, which no node would do again."""
        return any(g.bit_generator.state != state for g, state in self._generators)

    def refuse_draws(self, who: str) -> None:
        if self.has_drawn():
            raise CaptureError(f"{who} draws from a Generator in Python. Pass it to a custom op.")

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        if self.watch is not None:
            self.watch(op, info, values)
        return super().process(op, info, values, device)

    def values_of(self, nest: Any) -> Any:
        def value_of(array: Any) -> Any:
            tensor = wrap_bare(array)
            device = (context.get().device if tensor._bare else None) or tensor.device
            return self.read(self.lift(tensor, device))

        return map_leaves(value_of, nest, (Tensor, np.ndarray, np.generic))


@contextlib.contextmanager
def editing(graph: Graph, by: str) -> Iterator[Editor]:
    """An Editor, with no mode or capture of the caller's current."""
    check_graph(graph, by)
    with reopened(graph) as env:
        editor = Editor(graph, env)
        with using(impl_dependencies=editor.impl_dependencies):
            yield editor


def check_graph(graph: Any, by: str) -> None:
    if not isinstance(graph, GraphBase):
        raise CallError(
            f"{by} takes a Graph, but got {type(graph).__name__}. Make one with "
            "opreg.capture(fn)(*examples)."
        )


class Editor:
    def __init__(self, graph: Graph, env: GraphEnv) -> None:
        self.graph, self.env = graph, env
        self.out: list[Node] = []
        self.names: dict[Value, Value] = {}
        self.replaced: set[Value] = set()  # The values that may have other elements than before.
        self.bound: dict[Symbol, None] = {}  # The symbols of data that the nodes so far give.
        self.history = list(graph.nodes)  # Every node that has been seen, emitted or not.
        self.constants: dict[Any, Value] = {}
        self.queries = 0  # How often a piece has asked more of a value than its type.
        self.pieces: dict[Any, tuple[list[Value], Piece]] = {}  # See piece_cache.py.
        self.impl_dependencies = dict(graph._signature.impl_dependencies)
        self._specs = graph._signature.sources
        strides, arguments = graph._signature.strides, self._specs[: len(graph.inputs)]
        outers = [_example_of(spec, strides.get(i)) for i, spec in enumerate(arguments)]
        outers += graph.parameters
        self.sources = [
            Source(i, spec.name, outer, outer, spec.value, spec.written)
            for i, (spec, outer) in enumerate(zip(self._specs, outers, strict=True))
        ]
        self.layouts = Layouts(self.history, self.sources)
        self._held = {id(source.outer): source for source in self.sources}
        self._latest: dict[int, Value] = {}  # Of the new parameters that pieces have written.

    def emit(self, node: Node) -> None:
        if node.op is REQUIRE and node._values[0] is not False:
            self.env.assume(node._values[0])
        if self.env.given:
            self.bound.update(dict.fromkeys(symbols_given(node)))
        self.out.append(renamed(node, self.names))

    def rename(self, old: Value, new: Value) -> None:
        self.names[old] = self.names.get(new, new)

    def replace(self, nodes: list[Node], olds: list[Value], news: list[Value]) -> None:
        """Emits a piece that need not compute what the old values were."""
        for node in nodes:
            self.emit(node)
        for old, new in zip(olds, news, strict=True):
            self.rename(old, new)
        self.replaced.update(olds)

    def record(
        self,
        fn: Callable[[PieceTracer], Any],
        source: str,
        grad_mode: GradMode,
        may_write: bool = False,
        errstate: Errstate = (),
    ) -> Piece | None:
        """What `fn` does, or None if it returns NotImplemented. Nothing is emitted."""
        tracer, start, known = PieceTracer(self), len(self.history), len(self.env.guards)
        try:
            with using(stack=tracer.stack), setting(grad_enabled, grad_mode):
                with tracing_errstate(errstate):
                    results = fn(tracer)
                    if results is NotImplemented:
                        return None
                    results = tracer.values_of(results)
                    written = [self._record_write(tracer, s, may_write) for s in tracer.sources]
                    record_seterr(self.history, errstate)
                tracer.check_bare_writes()
        finally:
            tracer.closed = True
        nodes = live_nodes(self.history[start:], [results, written], self.bound)
        here = user_line()  # The call of the pass, which built-in code would name.
        for node in nodes:
            node.source, node._grad_mode = source, nested_grad_mode(grad_mode, node._grad_mode)
            if node.op is REQUIRE:
                node._values = [node._values[0], node._values[1].replace(here, source)]
        for i, guard in enumerate(self.env.guards[known:], known):
            if guard.location == here:
                self.env.guards[i] = Guard(guard.condition, source)
        return Piece(nodes, results)

    def record_steady(self, who: str, fn: Any, record: Callable[[], Piece | None]) -> Piece | None:
        """`record()`, which traces the user's `fn`. `UnsteadyError` if no piece stands for it."""
        undo = self.savepoint()

        def trace() -> tuple[Piece | None, Watch]:
            undo()  # Of an earlier trace.
            watch = Watch()
            watch.add(fn, "self")
            piece = watch.run(record)
            refuse_stores(who, watch, lambda v: isinstance(v, Tensor) and v._owner is not None)
            return piece, watch

        return steady(who, trace, lambda piece: piece and summary_of(piece.nodes))

    def hold(self, tensor: Tensor) -> Value:
        """The present value of a Tensor that a piece closes over, which becomes a parameter."""
        source = self._held.get(id(tensor))
        # One that only overlaps a written source fails a guard, as in any graph.
        if source is not None and source.index < len(self._specs) and source.written:
            raise CaptureError(
                f"a pass met a closed-over {describe(tensor)} that the graph writes, and cannot "
                "tell which of its values is meant. Pass it as an argument."
            )
        if source is None:
            value = Value(tensor.shape, tensor.dtype, tensor.device)
            name = f"a closed-over {describe(tensor)}"
            source = self._held[id(tensor)] = Source(len(self.sources), name, tensor, tensor, value)
            self.sources.append(source)
        return self._latest.get(source.index, source.value)

    def _record_write(self, tracer: PieceTracer, inner: Source, may_write: bool) -> Value | None:
        if not inner.written:
            return None
        source = self._held[id(inner.outer)]
        if not may_write:
            problem = "A Composite writes only the arguments that its schema marks: pass it as one."
        elif source.index < len(self._specs):
            problem = "The graph reads it too: give the replacement a Tensor of its own."
        elif any(other.placement is not None for other in tracer.sources):
            problem = "It overlaps another: keep their base, and slice it inside."
        else:
            source.written = True
            self._latest[source.index] = tracer.read(inner.tensor)
            return self._latest[source.index]
        raise CaptureError(f"{source.name} is written. {problem}")

    def savepoint(self) -> Callable[[], None]:
        """A function that undoes all that is recorded, assumed and emitted from now on."""
        out, learnt, known = len(self.out), len(self.env.learnt), len(self.env.guards)
        sources, layouts, impls = (
            len(self.sources),
            len(self.layouts.guards),
            len(self.impl_dependencies),
        )
        bound, latest = len(self.bound), dict(self._latest)

        def undo() -> None:
            self.env.forget(learnt, known)
            del self.out[out:]
            self._latest = dict(latest)
            while len(self.bound) > bound:
                self.bound.popitem()
            while len(self.impl_dependencies) > impls:
                self.impl_dependencies.popitem()
                self.pieces.clear()  # A copy would not note its impls again.
            if len(self.sources) > sources or len(self.layouts.guards) > layouts:
                while len(self.sources) > sources:
                    del self._held[id(self.sources.pop().outer)]
                earlier = list(self.layouts.guards.items())[:layouts]
                self.layouts = Layouts(self.history, self.sources)
                self.layouts.guards.update(earlier)

        return undo

    def finish(self) -> Graph:
        graph, count = self.graph, len(self._specs)
        old = graph._signature
        layouts = self.layouts.guards
        specs = [s._replace(layout=s.layout or layouts.get(i)) for i, s in enumerate(self._specs)]
        specs += [
            SourceSpec(s.name, s.value, False, s.written, layouts.get(s.index))
            for s in self.sources[count:]
        ]
        output_spec, flat_outputs = changed_output_spec(
            graph, self.out, self.names, self.replaced, self._latest
        )
        return graph._with(
            self.out,
            flat_outputs,
            [source.outer for source in self.sources[count:]],
            output_spec,
            sources=tuple(specs),
            guards=(*old.guards, *self.env.guards),
            impl_dependencies=self.impl_dependencies,
        )


def _example_of(spec: SourceSpec, seen: tuple[int, ...] | None) -> Tensor:
    """An argument with the layout that is guarded, else with its example's, else in C order."""
    value = spec.value
    strides = spec.layout or (spec.placement and spec.placement.strides) or seen
    if isinstance(strides, tuple):
        return wrap(phantom([example(size) for size in value.shape], value.dtype, strides))
    return abstract_like(value)
