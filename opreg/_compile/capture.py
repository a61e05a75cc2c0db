"""`capture`: from a function and examples to a graph."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._compile.graph import Graph
from opreg._compile.guard_making import argument_state_guards, call_guards, closure_guards
from opreg._compile.guards import as_argument
from opreg._compile.side_effects import Argument, SideEffects
from opreg._context import context, using
from opreg._core import Tensor
from opreg._core.pytree import Tree, flatten, leaf_names, unflatten
from opreg._core.results import is_array
from opreg._core.schema_info import leaves as leaves_in
from opreg._core.stack import grad_enabled, setting
from opreg._errors import CallError, CaptureError, GuardError, OpregError
from opreg._ir.errstate import record_seterr, tracing_errstate
from opreg._ir.nodes import Passed, Value, sizes_in
from opreg._ir.signature import ANY_KEYWORDS, CallGuards, Signature, Slot, SourceSpec, canonical
from opreg._ir.sources import Source
from opreg._pystate.guards import Guards
from opreg._pystate.watch import Watch
from opreg._symbolic import ShapeEnv, Sym, SymFloat, SymInt, example, structure_key, symbols_of
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.tracing import (
    Traced,
    changed_arguments,
    finish,
    run_traced,
    tracing,
)
from opreg._transforms.record.recorder import Record
from opreg._transforms.record.snapshots import refuse_stores, steady, summary_of


def capture(fn: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Graph]:
    """A function that takes examples of the arguments of `fn`, and gives its graph.

    Examples are arrays, Tensors or abstract Tensors, in any nest of containers. They stay
    untouched, and no custom kernel runs. With `dynamic`, every size is symbolic, and Python ints
    and floats are inputs in place of constants.
    """
    if not callable(fn):
        raise CallError(f"capture takes a function, but got {type(fn).__name__}")

    def trace(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Graph, Watch]:
        snapshot = Snapshot(fn, dynamic)
        return snapshot.run(args, kwargs), snapshot.effects.watch

    def summary(graph: Graph) -> object:
        return summary_of(graph.nodes), repr(graph._output_spec.results)

    @functools.wraps(fn, updated=())
    def capturing(*args: Any, **kwargs: Any) -> Graph:
        return steady("the function", functools.partial(trace, args, kwargs), summary)

    return capturing


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return (*names, ANY_KEYWORDS) if any(p.kind is p.VAR_KEYWORD for p in parameters) else names


class Capture:
    """One trace of a function that has no state: opreg's own, or one that it has made."""

    # For `compile`. Then an array that is passed twice is one object in the function too.
    is_live = False

    def __init__(self, fn: Callable[..., Any], dynamic: bool) -> None:
        self.fn, self.dynamic = fn, dynamic
        self._begin()

    def _begin(self) -> None:
        self.env = ShapeEnv(context.get().shape_env)
        sources: list[Source] = []
        self.record = Record(self.env, sources)
        self.tracer = Functionalize(self.record, sources)
        self._outer_sizes: dict[Any, Any] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        try:
            with using(shape_env=self.env, impl_dependencies={}), setting(grad_enabled, True):
                return self._graph(args, kwargs)
        finally:
            self.env.closed = True
            self.env.on_assertion = None

    def _graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        tracer, env = self.tracer, self.env
        positional = positional_names(self.fn)
        call = canonical(positional, args, kwargs)
        given, tree = flatten(call)
        names = _names(positional, tree)
        admitted = [self._admit(name, leaf) for name, leaf in zip(names, given, strict=True)]
        slots = tuple(slot for slot, _ in admitted)
        first: dict[int, Any] = {}
        leaves = [
            Argument(
                slot.name, leaf, first.setdefault(id(leaf), inner) if self._merges(leaf) else inner
            )
            for leaf, (slot, inner) in zip(given, admitted, strict=True)
        ]
        arguments = len(tracer.sources)
        with tracing_errstate():
            output_spec, flat_outputs, out_tree = self._trace(call, tree, leaves)
            record_seterr(self.record.nodes)
        is_joint = any(s.leaf is not None and s.leaf.wanted for s in tracer.sources)
        sources = tuple(
            SourceSpec(
                s.name,
                s.value,
                s.index < arguments and s.outer._scalar,
                s.written,
                self.record.layouts.guards.get(s.index),
                s.placement,
                s.leaf is not None and s.leaf.wanted,
                s.leaf is None or s.leaf.reached or not is_joint,
            )
            for s in tracer.sources
        )
        signature = Signature(
            positional,
            tree,
            slots,
            sources,
            tuple(env.input_symbols),
            tuple(env.guards),
            *self._state_guards(slots),
            closure_guards(tracer),
            self._outer_symbols(flat_outputs),
            context.get().impl_dependencies or {},
            {
                s.index: data.strides
                for s in tracer.sources[:arguments]
                if type(data := s.outer._buffer) is np.ndarray and not data.flags.c_contiguous
            },
            self._attribute_names(),
        )
        parameters = [source.outer for source in tracer.sources[arguments:]]
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return Graph._make(
            name, signature, parameters, self.record.nodes, flat_outputs, output_spec, out_tree
        )

    def _trace(self, call: Any, tree: Tree | None, leaves: list[Argument]) -> Traced:
        return run_traced(self.tracer, self.fn, tree, [leaf.inner for leaf in leaves])

    def _state_guards(self, slots: tuple[Slot, ...]) -> tuple[Guards, CallGuards | None]:
        return Guards(), None

    def _attribute_names(self) -> frozenset[str]:
        return frozenset()

    def _merges(self, leaf: Any) -> bool:
        return self.is_live and isinstance(leaf, (Tensor, np.ndarray))

    def _admit(self, name: str, leaf: Any) -> tuple[Slot, Any]:
        """The slot for one pytree leaf of the arguments, and what the function gets for it."""
        tracer = self.tracer
        if is_array(leaf):
            try:
                outer = as_argument(name, leaf)
            except GuardError as error:
                raise CallError(str(error)) from None
            shape = tuple(self._size(name, axis, size) for axis, size in enumerate(outer.shape))
            tensor = tracer.add_source(name, outer, Value(shape, outer.dtype, outer.device))
            return Slot(name, "array", len(tracer.sources) - 1), tensor
        if isinstance(leaf, np.random.Generator):
            return Slot(name, "passed", self.record.passed.setdefault(id(leaf), Passed(name))), leaf
        if isinstance(leaf, (SymInt, SymFloat)) or (self.dynamic and type(leaf) in (int, float)):
            kind: Any = "int" if isinstance(leaf, (int, SymInt)) else "float"
            number = self.env.input_symbol(_identifier(name), example(leaf), kind=kind, min=None)
            return Slot(name, "number", number), number
        return Slot(name, "constant", leaf), leaf

    def _size(self, name: str, axis: int, size: Any) -> Any:
        label = f"{_identifier(name)}_{axis}"
        if type(size) is int:
            return self.env.input_symbol(label, size) if self.dynamic else size
        if all(symbol.declared for symbol in symbols_of(size)):
            self.env.adopt(size)
            return size
        # A size of an enclosing capture, or one that data decides, is a new input of this one.
        key = structure_key(size)
        if key not in self._outer_sizes:
            self._outer_sizes[key] = self.env.input_symbol(label, example(size))
        return self._outer_sizes[key]

    def _outer_symbols(self, flat_outputs: list[Any]) -> tuple[Any, ...]:
        """The sizes that the function closes over. Only an enclosing capture can give them."""
        env, tracer = self.env, self.tracer
        if env.parent is None and not any(s.outer._buffer is None for s in tracer.sources):
            return ()
        terms = [guard.condition for guard in env.guards]
        terms += sizes_in([flat_outputs, [source.value for source in tracer.sources]])
        for node in self.record.nodes:
            # An output may show a size by another name, which the enclosing capture holds equal.
            terms += [*leaves_in(node._values, Sym), *sizes_in(node.outputs)]
        own = {*env.input_symbols, *env.data_symbols}
        return tuple({s: None for term in terms for s in symbols_of(term) if s not in own})


class WatchedCapture(Capture):
    """One trace of a user's function. If it fails, Python state is as it was."""

    effects: SideEffects

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        try:
            return super().run(args, kwargs)
        except BaseException as error:
            if hasattr(self, "effects"):
                self.effects.watch.undo()
            if not self._needs_real_arrays(error):
                raise
        self._begin()
        self.tracer.pins_sizes = True
        return self.run(args, kwargs)

    def _needs_real_arrays(self, error: BaseException) -> bool:
        """Whether a library may have failed on `np.ones(n)`, which is a Tensor for a symbolic n."""
        is_foreign = isinstance(error, Exception) and not isinstance(error, OpregError)
        is_symbolic = self.tracer.made_symbolic and not self.tracer.pins_sizes
        return is_foreign and is_symbolic and self.effects.watch.can_run_again

    def _trace(self, call: Any, tree: Tree | None, leaves: list[Argument]) -> Traced:
        effects = self.effects = SideEffects(
            self.fn, self.tracer, self.record, call, leaves, self.is_live
        )
        try:
            with tracing(self.tracer):
                try:
                    result = effects.run(*unflatten(tree, (leaf.inner for leaf in leaves)))
                except Exception as error:
                    if self._needs_real_arrays(error):
                        raise
                    self._refuse_obstacle(error)  # An obstacle may have caused the error.
                    self._failed(error)
                    result = None
                self._refuse_obstacle(None)
                return finish(self.tracer, *self._results(result))
        finally:
            self.tracer.closed, self.tracer.refusal = True, None

    def _results(self, result: Any) -> tuple[list[Any], Tree | None, Callable[[Any], bool]]:
        """The result's pytree leaves, its structure, and which leaves are returned as they are."""
        raise NotImplementedError

    def _attribute_names(self) -> frozenset[str]:
        return self.effects.watch.reach.attributes

    def _failed(self, error: Exception) -> None:
        """Called with an exception that the function has raised."""
        raise error

    def _refuse_obstacle(self, cause: Exception | None) -> None:
        effects = self.effects
        effects.obstacle = effects.obstacle or next(effects.stand_ins.obstacles(cause), None)
        if effects.obstacle is not None:
            problem, cure, _ = effects.obstacle
            raise CaptureError(f"the function {problem}. {cure}") from cause


class Snapshot(WatchedCapture):
    """For `capture`. Its graph holds the state as constants, and makes no change to it."""

    def _results(self, result: Any) -> tuple[list[Any], Tree | None, Callable[[Any], bool]]:
        effects = self.effects
        for change in effects.argument_changes:
            if change.is_whole:
                raise changed_arguments()
            if change.name.endswith(".grad"):
                raise CaptureError(
                    f"the function {change}, which a graph cannot do. Use opreg.compile."
                )
        refuse_stores("the function", effects.watch, effects.is_traced)
        return *flatten(result), effects.is_argument

    def _state_guards(self, slots: tuple[Slot, ...]) -> tuple[Guards, CallGuards | None]:
        return argument_state_guards(self.effects), call_guards(self.effects, slots, False)


def _names(positional: tuple[str, ...], tree: Any) -> list[str]:
    args, kwargs = tree.children
    named = [name for name in positional if name != ANY_KEYWORDS]
    labels = [named[i] if i < len(named) else f"arg{i}" for i in range(len(args.children))]
    pairs = zip([*labels, *kwargs.keys], [*args.children, *kwargs.children], strict=True)
    return [name for label, child in pairs for name in leaf_names(child, label)]


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "arg"
