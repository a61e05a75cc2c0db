"""A graph as a JAX function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._compile import guards
from opreg._compile.graph import Graph
from opreg._core import CPU, Tensor, abstract_tensor, hooks
from opreg._core.describe import describe
from opreg._core.pytree import Tree, flatten, unflatten
from opreg._core.results import native, overrides_ndarray
from opreg._errors import CallError, ConversionError, GuardError, UnsupportedError
from opreg._ir.nodes import Value, values_in
from opreg._ir.signature import Signature, Slot, SourceSpec, canonical, check_registry
from opreg._symbolic import SymFloat, as_symbol, symbols_of
from opreg.jax._callbacks import is_tracing
from opreg.jax._linear import merged
from opreg.jax._numbers import as_result, narrowed, without_gradient
from opreg.jax._programs import Executable
from opreg.jax._scalars import is_traced
from opreg.jax._traces import depend_on

_ENABLE = 'call jax.config.update("jax_enable_x64", True)'


def wrap_graph(graph: Graph) -> Callable[..., Any]:
    executable = _lowered(graph)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nonlocal executable
        if not executable.is_current():
            executable = _lowered(graph)
        return _call(executable, args, kwargs)

    wrapped.__name__ = wrapped.__qualname__ = graph._name
    return wrapped


def _lowered(graph: Graph) -> Executable:
    check_registry(graph._signature, {node.op for node in graph.nodes})
    executable = Executable(graph)
    specs = executable.graph._signature.sources
    for spec in specs:
        if spec.placement is not None:
            raise UnsupportedError(
                f"{graph._name} was captured with {spec.name} overlapping "
                f"{specs[spec.placement.leader].name}, and writes that memory. JAX's arrays share "
                "none, so capture it on separate arrays."
            )
    return executable


def _call(executable: Executable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    graph = executable.graph
    sources, bindings = _bind(graph, args, kwargs)
    sources += map(_read, graph.parameters)
    _check_widths(graph)
    if not is_tracing():
        return _returned(graph, iter(executable(sources, bindings)))
    depend_on(executable.opened)
    return _returned(graph, iter(_traced(executable, sources, bindings)))


def _traced(executable: Executable, sources: list[Any], bindings: dict[Any, Any]) -> list[Any]:
    """The outputs. A number stays Python's unless it depends on what is traced."""
    graph, known = executable.graph, []
    fit = {kind.__name__: jax.dtypes.canonicalize_dtype(kind) for kind in (bool, int, float)}

    def finish(outputs: list[Any]) -> list[Any]:
        for want, y in zip(graph.outputs, outputs, strict=True):
            is_array = type(want) is Value or isinstance(y, jax.Array)
            known.append(None if is_array else y)
        return [
            y if type(want) is Value else as_result(graph._name, y, fit[want.node.kind])
            for want, y, number in zip(graph.outputs, outputs, known, strict=True)
            if number is None
        ]

    arrays = executable.staged(sources, bindings, finish)(name=graph._name)
    outputs = merged(known, [i for i, number in enumerate(known) if number is None], arrays)
    tensors = [x for x in sources if isinstance(x, jax.Array)]
    for i, want in enumerate(graph.outputs):
        if isinstance(want, SymFloat) and any(symbol.from_data for symbol in symbols_of(want)):
            numbers = [*filter(is_traced, bindings.values())]
            outputs[i] = without_gradient(graph._name, [*tensors, *numbers], outputs[i])
    return outputs


def _returned(graph: Graph, outputs: Iterator[Any]) -> Any:
    def constant(value: Any) -> Any:
        return narrowed(graph._name, value)[()] if isinstance(value, np.number) else value

    spec = graph._output_spec
    flat = (constant(c) if kind == "constant" else next(outputs) for kind, c in spec.results)
    result = unflatten(graph._tree, flat)
    if not spec.writes:
        return result
    items = [*(result if type(result) is tuple else () if result is None else [result]), *outputs]
    return items[0] if len(items) == 1 else tuple(items)


def _check_widths(graph: Graph) -> None:
    for value in values_in(graph.outputs):
        if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            node = graph.producer(value)
            who = "" if node is None else f", by {node.op.original.name} at {node.source}"
            raise UnsupportedError(
                f"{graph._name} gives a {describe(value)}{who}, which JAX would narrow. Have it "
                f"return 32 bits, or {_ENABLE}."
            )


def _read(parameter: Tensor) -> np.ndarray[Any, Any]:
    if parameter._buffer is None:
        raise ConversionError(f"the graph has a parameter with no data: a {describe(parameter)}")
    on_host = parameter if parameter.device is CPU else hooks.driver.transfer(parameter, CPU)
    return np.array(on_host._buffer)  # A copy, as JAX may keep the very memory.


def _bind(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """Checks the guards. It gives the array arguments, and what the other inputs stand for."""
    signature = graph._signature
    given, tree = flatten(canonical(signature.positional, args, kwargs))
    tree, given = _in_order(tree, iter(given), signature.tree)
    sources, traced = [], {}
    stand_ins: dict[int, Tensor] = {}
    checked = list(given)
    for i, slot in enumerate(signature.slots if tree == signature.tree else ()):
        leaf = given[i]
        if type(leaf) is Tensor:
            raise CallError(f"{graph._name}: under JAX, pass JAX arrays and not opreg Tensors")
        if slot.kind == "array":
            spec = signature.sources[slot.content]
            array, dtype = _array(graph._name, spec, leaf)
            sources.append(array)
            like = abstract_tensor(array.shape, dtype, spec.value.device)
            checked[i] = stand_ins.setdefault(id(leaf), like)
        elif is_traced(leaf):
            traced[_symbol(slot, leaf)] = leaf
            checked[i] = 0.0 if isinstance(slot.content, SymFloat) else 0
        elif isinstance(leaf, jax.Array) and not leaf.shape:
            checked[i] = leaf.item()
    _, bindings = guards.bind(_relaxed(signature, set(traced)), *unflatten(tree, iter(checked)))
    return sources, bindings | traced


def _in_order(tree: Tree | None, leaves: Iterator[Any], want: Tree | None) -> tuple[Any, list[Any]]:
    """A nest with the keys of its dicts in the order of the graph's. JAX's transforms sort them."""
    if tree is None:
        return None, [next(leaves)]
    wanted = {} if want is None else dict(zip(_keys(want), want.children, strict=True))
    pairs = zip(_keys(tree), tree.children, strict=True)
    parts = {key: _in_order(child, leaves, wanted.get(key)) for key, child in pairs}
    if tree.keys is not None and parts.keys() == wanted.keys():
        own = {key: key for key in tree.keys}
        parts = {own[key]: parts[key] for key in wanted}
        tree = tree._replace(keys=tuple(parts))
    children = tuple(child for child, _ in parts.values())
    return tree._replace(children=children), [leaf for _, flat in parts.values() for leaf in flat]


def _keys(tree: Tree) -> Any:
    return range(len(tree.children)) if tree.keys is None else tree.keys


def _array(name: str, spec: SourceSpec, leaf: Any) -> tuple[Any, np.dtype[Any]]:
    """An argument as `Executable` takes it, and the dtype that it counts as."""
    want = spec.value.dtype
    if isinstance(leaf, (np.ndarray, np.generic)) and not overrides_ndarray(leaf):
        dtype = native(leaf.dtype)
        if dtype != want and jax.dtypes.canonicalize_dtype(dtype) == want:
            return np.array(narrowed(name, leaf)), want
        return np.array(leaf, dtype), dtype
    if not isinstance(leaf, jax.Array) or not isinstance(leaf.dtype, np.dtype):
        raise GuardError(f"{spec.name} must be {describe(spec.value)}, but is {_shown(leaf)}")
    if not all(type(size) is int for size in leaf.shape):
        raise UnsupportedError(f"{name}: JAX's symbolic shapes are not supported")
    if leaf.dtype == want or leaf.dtype != jax.dtypes.canonicalize_dtype(want):
        return leaf, leaf.dtype
    if want.kind in "iu":  # They are what JAX has for 64-bit integers, and widen exactly.
        return leaf, want
    raise GuardError(
        f"{spec.name} must be {describe(spec.value)}, but is {leaf.dtype}, as JAX narrows it. "
        f"Capture {name} on {leaf.dtype}, or {_ENABLE}."
    )


def _shown(leaf: Any) -> str:
    return f"a {leaf.dtype} array" if isinstance(leaf, jax.Array) else f"a {type(leaf).__name__}"


def _symbol(slot: Slot, leaf: Any) -> Any:
    """The symbol that a traced scalar stands for."""
    if slot.kind != "number" or (symbol := as_symbol(slot.content)) is None:
        raise GuardError(
            f"{slot.name} is fixed in this graph, but got a traced value. Name it in "
            "static_argnums, or capture with dynamic=True."
        )
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    if leaf.shape or not (is_float if symbol.kind == "float" else leaf.dtype.kind in "iu"):
        raise GuardError(f"{slot.name} must be a scalar {symbol.kind}, but is {_shown(leaf)}")
    return symbol


def _relaxed(signature: Signature, traced: set[Any]) -> Signature:
    """Without what `Executable` checks of traced numbers, and what JAX's arrays do not have."""
    call = signature.call and signature.call._replace(types=(), fields=(), apart=())
    return dataclasses.replace(
        signature,
        symbols=tuple(symbol for symbol in signature.symbols if symbol not in traced),
        guards=tuple(g for g in signature.guards if traced.isdisjoint(symbols_of(g.condition))),
        call=call,
    )
