"""What a graph assumes of its arguments. `_compile/guards.py` checks a call against it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opreg._core import Op
from opreg._core.pytree import Tree, key_types
from opreg._errors import GuardError
from opreg._ir.layouts import Layout
from opreg._ir.nodes import Value
from opreg._ir.sources import Placement
from opreg._pystate.guards import Guards
from opreg._symbolic import Guard, Symbol

# Ends the positional names of a function with `**kwargs`, which can see the order of its keywords.
ANY_KEYWORDS = "**"


class SourceSpec(NamedTuple):
    """An array argument, or a parameter."""

    name: str
    value: Value
    scalar: bool = False  # It was a NumPy scalar, which `+=` does not write.
    written: bool = False
    layout: Layout | None = None
    placement: Placement | None = None
    # In a joint graph: a gradient is taken for it, and it must not derive from another such one.
    differentiated: bool = False
    independent: bool = True


class Slot(NamedTuple):
    """One pytree leaf of the arguments.

    Its kind is "array" (the content is the index of a source), "number" (a symbolic one),
    "passed" (a `Passed`) or "constant" (the value itself).
    """

    name: str
    kind: str
    content: Any


class CallGuards(NamedTuple):
    """What the function saw of its arguments beside shape and dtype. Each int indexes a slot."""

    same: tuple[tuple[int, int], ...] = ()  # These pairs are one object.
    distinct: tuple[int, ...] = ()  # These are different objects, and none is among `others`.
    others: tuple[Any, ...] = ()
    types: tuple[tuple[int, type], ...] = ()
    fields: tuple[tuple[int, str, Any], ...] = ()  # A `grad` or a `requires_grad`.
    # Each written argument here shares no memory with its bare array, a constant of the graph.
    apart: tuple[tuple[int, Any], ...] = ()
    # The containers of these classes are different objects, and none is among `containers`.
    kinds: frozenset[type] = frozenset()
    containers: tuple[Any, ...] = ()


def tensor_field(leaf: Any, name: str) -> Any:
    """`grad` or `requires_grad`, of a bare array too."""
    return getattr(leaf, name, None if name == "grad" else False)


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]  # The function's parameters that can be given either way.
    tree: Tree | None  # Of (args, kwargs), as `canonical` has them.
    slots: tuple[Slot, ...]
    sources: tuple[SourceSpec, ...]  # The arguments, then the parameters.
    symbols: tuple[Symbol, ...] = ()  # Those that the arguments give.
    guards: tuple[Guard, ...] = ()
    # The rest hold within one process, and are not saved.
    state: Guards = field(default_factory=Guards)
    call: CallGuards | None = None
    # On what the Composites of a joint graph read: their forward reruns, but their VJP is fixed.
    closures: Guards = field(default_factory=Guards)
    outer_symbols: tuple[Symbol, ...] = ()  # Of an enclosing capture.
    impl_dependencies: dict[tuple[Op, str], Any] = field(default_factory=dict)
    # Of the examples that were not in C order, by source, for a pass that must guard a layout.
    strides: dict[int, tuple[int, ...]] = field(default_factory=dict)
    attributes: frozenset[str] = frozenset()  # The names that the function may read of any object.

    @functools.cached_property
    def key_types(self) -> list[type]:
        return key_types(self.tree)


def canonical(
    positional: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One form for all the ways to write a call."""
    if not kwargs:
        return args, kwargs
    rest = dict(kwargs)
    while len(args) < len(positional) and positional[len(args)] in rest:
        args = (*args, rest.pop(positional[len(args)]))
    return args, rest if ANY_KEYWORDS in positional else {key: rest[key] for key in sorted(rest)}


def check_registry(signature: Signature, ops: set[Any]) -> None:
    for op in ops:
        if op.original._retired:
            raise GuardError(f"this graph calls {op.original.name}, which {op.original._retired}")
    for (op, key), impl in signature.impl_dependencies.items():
        if op._impl(key) is not impl:
            raise GuardError(f"the {key} impl of {op.name} has changed since it shaped this graph")
