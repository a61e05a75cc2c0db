"""`capture`: from a function and examples to a graph."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opreg._core import Op, Tensor
from opreg._core.roles import leaves
from opreg._core.state import baked, grad_enabled, setting
from opreg._errors import CallError, CaptureError, GuardError
from opreg._functional.eager import is_array
from opreg._functional.outputs import PLAIN
from opreg._functional.tracing import run_traced
from opreg._functional.trees import flatten, leaf_names
from opreg._graph.graph import Graph
from opreg._graph.guards import as_argument, same_constant
from opreg._graph.ir import Passed, Value
from opreg._graph.recorder import Recorder, sizes_in
from opreg._graph.signature import Attribute, Signature, Slot, SourceSpec, canonical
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

_MAX_ATTRIBUTES = 5_000
_OPAQUE = (Tensor, Op, Graph, type, types.ModuleType, types.FunctionType, np.ndarray, *PLAIN)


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
        env = ShapeEnv(current_env.get())
        try:
            with setting(current_env, env), setting(baked, {}), setting(grad_enabled, True):
                return _Capture(fn, env, dynamic).run(args, kwargs)
        finally:
            env.closed = True
            env.on_assertion = None

    return capturing


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


class _Capture:
    def __init__(self, fn: Callable[..., Any], env: ShapeEnv, dynamic: bool) -> None:
        self.fn = fn
        self.env = env
        self.dynamic = dynamic
        self.recorder = Recorder(env)
        self._outer_sizes: dict[Any, Any] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        recorder, env = self.recorder, self.env
        positional = positional_names(self.fn)
        given, tree = flatten(canonical(positional, args, kwargs))
        names = _names(positional, tree)
        admitted = [self._admit(name, leaf) for name, leaf in zip(names, given, strict=True)]
        slots = tuple(slot for slot, _ in admitted)
        inner = [leaf for _, leaf in admitted]
        arguments = len(recorder.sources)
        before = self._attributes(slots)
        ending, finals, out_tree = run_traced(recorder, self.fn, tree, inner)
        sources = tuple(
            SourceSpec(
                s.name,
                s.value,
                s.index < arguments and s.outer._scalar,
                s.written,
                recorder.layouts.guards.get(s.index),
                s.placement,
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
            _steady(before, self._attributes(slots)),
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
            terms += leaves(node._values, Sym)
        own = {*env.input_symbols, *env.data_symbols}
        return tuple({s: None for term in terms for s in symbols_of(term) if s not in own})

    def _attributes(self, slots: tuple[Slot, ...]) -> list[Attribute]:
        found: list[Attribute] = []
        seen = set(self.recorder.given_to_ops)
        stack = [(slot.name, slot.content) for slot in slots if slot.kind == "constant"]
        while stack and len(found) < _MAX_ATTRIBUTES:
            name, value = stack.pop()
            if id(value) not in seen and not isinstance(value, _OPAQUE):
                seen.add(id(value))
                for attribute, inner in _fields(name, value):
                    found += [attribute] if attribute is not None else []
                    stack += inner
        return found


def _fields(name: str, value: Any) -> Iterator[tuple[Attribute | None, list[tuple[str, Any]]]]:
    if type(value) is tuple:
        yield None, [(f"{name}[{i}]", item) for i, item in enumerate(value)]
    elif type(value) is list:
        for i in range(min(len(value), _MAX_ATTRIBUTES) + 1):
            label, part = f"{name}[{i}]", value[i : i + 1]
            yield Attribute(label, value, i, part), [(label, item) for item in part]
    elif type(holder := value if type(value) is dict else getattr(value, "__dict__", None)) is dict:
        for key, item in holder.items():
            if type(key) is str and key.startswith("_compiled_"):
                continue  # The graphs of a compiled method.
            label = f"{name}[{key!r}]" if holder is value else f"{name}.{key}"
            yield Attribute(label, holder, key, item), [(label, item)]


def _steady(before: list[Attribute], after: list[Attribute]) -> tuple[Attribute, ...]:
    """The attributes that the function left alone. One that it changes, a counter, is no input."""
    now = {(id(a.holder), a.key): a.value for a in after}
    for a in after:
        if type(a.value) is Tensor and a.value._owner is not None and a.value._owner.closed:
            raise CaptureError(
                f"the function stores a traced Tensor in {a.name}, which a graph cannot do. "
                "Return it, or write into a Tensor that is there already: x[...] = new."
            )
    changed = {
        id(a.holder)
        for a in before
        if type(a.holder) is list and len(a.value) != len(now.get((id(a.holder), a.key), ()))
    }
    return tuple(
        a
        for a in before
        if (id(a.holder), a.key) in now
        and id(a.holder) not in changed
        and (type(a.holder) is list or same_constant(a.value, now[id(a.holder), a.key]))
    )


def _names(positional: tuple[str, ...], tree: Any) -> list[str]:
    args, kwargs = tree.children
    labels = [
        positional[i] if i < len(positional) else f"arg{i}" for i in range(len(args.children))
    ]
    pairs = zip([*labels, *kwargs.keys], [*args.children, *kwargs.children], strict=True)
    return [name for label, child in pairs for name in leaf_names(child, label)]


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "arg"
