"""What a graph assumes of its arguments. `guards` holds a call against it."""

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from opreg._core import Op
from opreg._functional.sources import Placement
from opreg._functional.trees import Tree
from opreg._graph.ir import Value
from opreg._graph.layouts import Layout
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
    """One leaf of the arguments.

    Its kind is "array" (the content is the index of a source), "number" (a symbolic one),
    "passed" (a `Passed`) or "constant" (the value itself).
    """

    name: str
    kind: str
    content: Any


class Attribute(NamedTuple):
    """A field of an object among the arguments, such as `self`, as the capture saw it."""

    name: str
    holder: Any  # The container, object or array that has it.
    key: Any
    value: Any
    kind: Literal["item", "position", "field", "length", "names", "equal", "data"]


def unwrapped(value: Any) -> Any:
    """Whose attributes count: a method's object, or the function of a leaf or of `compile`."""
    if type(value) is types.MethodType:
        return unwrapped(value.__self__)
    if str(type(value).__module__).startswith("opreg._graph.") and hasattr(value, "_fn"):
        return unwrapped(value._fn)  # All else in it is a cache.
    return value


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]  # The function's parameters that can be given either way.
    tree: Tree | None  # Of (args, kwargs), as `canonical` has them.
    slots: tuple[Slot, ...]
    sources: tuple[SourceSpec, ...]  # The arguments, then the parameters.
    symbols: tuple[Symbol, ...] = ()  # Those that the arguments give.
    guards: tuple[Guard, ...] = ()
    # These four hold within one process, and are not saved.
    attributes: tuple[Attribute, ...] = ()
    outer_symbols: tuple[Symbol, ...] = ()  # Of an enclosing capture.
    baked: dict[tuple[Op, str], Any] = field(default_factory=dict)
    # Of the examples that were not in C order, by source, for a pass that must guard a layout.
    strides: dict[int, tuple[int, ...]] = field(default_factory=dict)


def canonical(
    positional: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One form for all the ways to write a call."""
    if not kwargs:
        return args, kwargs
    rest = dict(kwargs)
    while len(args) < len(positional) and positional[len(args)] in rest:
        args = (*args, rest.pop(positional[len(args)]))
    return args, rest if ANY_KEYWORDS in positional else dict(sorted(rest.items()))
