"""`capture`: from a function and examples to a graph."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core.roles import leaves
from opreg._core.state import baked, grad_enabled, setting
from opreg._errors import CallError, GuardError
from opreg._functional.eager import is_array
from opreg._functional.tracing import run_traced
from opreg._functional.trees import flatten, leaf_names
from opreg._graph.attributes import Watched
from opreg._graph.errstate import tracing_errstate
from opreg._graph.graph import Graph
from opreg._graph.guards import as_argument
from opreg._graph.ir import Passed, Value
from opreg._graph.recorder import Recorder, sizes_in
from opreg._graph.signature import ANY_KEYWORDS, Signature, Slot, SourceSpec, canonical
from opreg._symbolic import (
    ShapeEnv,
    Sym,
    SymFloat,
    SymInt,
    current_env,
    example,
    structure_key,
    symbols_of,
)


def capture(fn: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Graph]:
    """A function that takes examples of the arguments of `fn`, and gives its graph.

    Examples are arrays, Tensors or abstract Tensors, in any nest of containers. They stay
    untouched, and no custom kernel runs. With `dynamic`, every size is symbolic, and Python ints
    and floats are inputs in place of constants.
    """
    if not callable(fn):
        raise CallError(f"capture takes a function, but got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def capturing(*args: Any, **kwargs: Any) -> Graph:
        return Capture(fn, dynamic).run(args, kwargs)

    return capturing


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return (*names, ANY_KEYWORDS) if any(p.kind is p.VAR_KEYWORD for p in parameters) else names


class Capture:
    """One capture. `strict` asks for the further guards of `compile`: see `attributes`."""

    def __init__(self, fn: Callable[..., Any], dynamic: bool, strict: bool = False) -> None:
        self.fn = fn
        self.env = ShapeEnv(current_env.get())
        self.dynamic = dynamic
        self.recorder = Recorder(self.env)
        self.sets_up = False  # The function readied an object, so its next call may differ.
        self._strict = strict
        self._outer_sizes: dict[Any, Any] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        try:
            with setting(current_env, self.env), setting(baked, {}), setting(grad_enabled, True):
                return self._graph(args, kwargs)
        finally:
            self.env.closed = True
            self.env.on_assertion = None

    def _graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        recorder, env = self.recorder, self.env
        positional = positional_names(self.fn)
        given, tree = flatten(canonical(positional, args, kwargs))
        names = _names(positional, tree)
        admitted = [self._admit(name, leaf) for name, leaf in zip(names, given, strict=True)]
        slots = tuple(slot for slot, _ in admitted)
        inner = [leaf for _, leaf in admitted]
        arguments = len(recorder.sources)
        watched = Watched(self.fn, slots, recorder, self._strict)
        with tracing_errstate(recorder.nodes):
            ending, finals, out_tree = run_traced(recorder, self.fn, tree, inner)
        attributes, self.sets_up = watched.finish()
        is_joint = any(s.leaf is not None and s.leaf.wanted for s in recorder.sources)
        sources = tuple(
            SourceSpec(
                s.name,
                s.value,
                s.index < arguments and s.outer._scalar,
                s.written,
                recorder.layouts.guards.get(s.index),
                s.placement,
                s.leaf is not None and s.leaf.wanted,
                s.leaf is None or s.leaf.reached or not is_joint,
            )
            for s in recorder.sources
        )
        signature = Signature(
            positional,
            tree,
            slots,
            sources,
            tuple(env.input_symbols),
            tuple(env.guards),
            attributes,
            self._outer_symbols(finals),
            baked.get() or {},
            {
                s.index: data.strides
                for s in recorder.sources[:arguments]
                if type(data := s.outer._data) is np.ndarray and not data.flags.c_contiguous
            },
        )
        parameters = [source.outer for source in recorder.sources[arguments:]]
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return Graph._make(name, signature, parameters, recorder.nodes, finals, ending, out_tree)

    def _admit(self, name: str, leaf: Any) -> tuple[Slot, Any]:
        """The slot for one leaf of the arguments, and what the function gets in its place."""
        recorder = self.recorder
        if is_array(leaf):
            try:
                outer = as_argument(name, leaf)
            except GuardError as error:
                raise CallError(str(error)) from None
            shape = tuple(self._size(name, axis, size) for axis, size in enumerate(outer.shape))
            tensor = recorder.add_source(name, outer, Value(shape, outer.dtype, outer.device))
            return Slot(name, "array", len(recorder.sources) - 1), tensor
        if isinstance(leaf, np.random.Generator):
            return Slot(name, "passed", recorder.passed.setdefault(id(leaf), Passed(name))), leaf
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

    def _outer_symbols(self, finals: list[Any]) -> tuple[Any, ...]:
        """The sizes that the function closes over. Only an enclosing capture can give them."""
        env, recorder = self.env, self.recorder
        if env.parent is None and not any(s.outer._data is None for s in recorder.sources):
            return ()
        terms = [guard.condition for guard in env.guards]
        terms += sizes_in([finals, [source.value for source in recorder.sources]])
        for node in recorder.nodes:
            # An output may show a size by another name, which the enclosing capture holds equal.
            terms += [*leaves(node._values, Sym), *sizes_in(node.outputs)]
        own = {*env.input_symbols, *env.data_symbols}
        return tuple({s: None for term in terms for s in symbols_of(term) if s not in own})


def _names(positional: tuple[str, ...], tree: Any) -> list[str]:
    args, kwargs = tree.children
    named = [name for name in positional if name != ANY_KEYWORDS]
    labels = [named[i] if i < len(named) else f"arg{i}" for i in range(len(args.children))]
    pairs = zip([*labels, *kwargs.keys], [*args.children, *kwargs.children], strict=True)
    return [name for label, child in pairs for name in leaf_names(child, label)]


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "arg"
