"""May-alias analysis: roots that may share memory, and how a write resolves whether they do.

Resolving aliasing late
-----------------------
Whether `reshape` gives a view depends on a layout, and whether two inputs overlap depends on the
caller. Neither matters until one side is written, so until then both are roots and nothing is
guarded. The first write resolves it. If they share memory, one becomes a view of the other. If
nobody can tell, the side that is not written is *poisoned*: reading it from then on is refused.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any

from opreg._core import Array, Op, Tensor, bump_version, root_of
from opreg._core.memory.views import Path, Step, link
from opreg._core.schema_info import SchemaInfo, tensors_at, tensors_in

if TYPE_CHECKING:
    from opreg._ir.sources import Source


@dataclass(eq=False)
class MaybeView:
    """A root may be a view of `parent`. There is no step where an Abstract impl hides it."""

    parent: Tensor
    step: Step | None
    detached: bool
    cause: str  # The op and line that made it.
    values: tuple[Any, Any]  # Of the parent and the root, at that time.


@dataclass(eq=False)
class AliasState:
    source: Source | None = None
    maybe_views: list[MaybeView] = field(default_factory=list)
    dependents: list[weakref.ref[Tensor]] = field(default_factory=list)  # Roots that may view it.
    poison: str | None = None
    wrapped: Array | None = None  # The bare array behind `asarray`, until the first write.
    custom: Any = None  # The value that a custom view op gave for it.
    frozen: Any = None  # The value that `wrapped` had when it was last read.
    owner: weakref.ref[Array] | None = None  # Of the open array that a constant was made of.
    held: Array | None = None  # That owner, once the constant has views.


def alias_state(tensor: Tensor) -> AliasState:
    if tensor._aliasing is None:
        tensor._aliasing = AliasState()
    return tensor._aliasing  # type: ignore[no-any-return]


def add_maybe_view(child: Tensor, maybe_view: MaybeView) -> None:
    alias_state(child).maybe_views.append(maybe_view)
    alias_state(root_of(maybe_view.parent)).dependents.append(weakref.ref(child))


def pop_maybe_view(root: Tensor) -> tuple[Tensor, MaybeView] | None:
    """Removes one `MaybeView` with `root` on either side, and gives it with its child."""
    aliasing = alias_state(root)
    if aliasing.maybe_views:
        return root, aliasing.maybe_views.pop()
    while aliasing.dependents:
        child = aliasing.dependents.pop()()
        for maybe_view in () if child is None else child._aliasing.maybe_views:
            if child is not None and root_of(maybe_view.parent) is root:
                child._aliasing.maybe_views.remove(maybe_view)
                return child, maybe_view
    return None


def make_view_of(child: Tensor, parent: Tensor, steps: Path, detached: bool, by: str) -> None:
    """Makes a root a view, just before `by` writes their memory."""
    bump_version(child, by)
    aliasing = alias_state(child)
    alias_state(root_of(parent)).dependents += aliasing.dependents
    aliasing.dependents = []
    link(child, parent, steps, detached)


def poison(root: Tensor, message: str, by: str) -> bool:
    """Poisons `root` and all that may share its memory. False if the caller can see any of it."""
    stack = [root]
    while stack:
        root = stack.pop()
        aliasing = alias_state(root)
        if aliasing.source is not None or aliasing.wrapped is not None or root._bare:
            return False
        aliasing.poison = message
        root._value = None
        bump_version(root, by)
        while (found := pop_maybe_view(root)) is not None:
            child, maybe_view = found
            stack.append(root_of(maybe_view.parent) if child is root else child)
    return True


def needs_abstract_impl(op: Op, info: SchemaInfo) -> bool:
    """Whether a call that has data runs it too, as only that shows what the results alias."""
    for kind, sources in info.returns:
        if kind == "written" and [info.types[at].kind for at in sources] != ["Tensor"]:
            return True
    return info.has_views and not op._impls.keys().isdisjoint(("Abstract", "Composite"))


def alias_by_schema(
    op: Op, info: SchemaInfo, values: list[Any], results: list[Any], line: str
) -> None:
    for i, (kind, sources) in enumerate(info.returns):
        if kind == "written":
            results[i] = values[sources[0]]
        elif kind == "view":
            cause = f"{op.name} at {line}, which has no Abstract impl,"
            for child, parent in product(tensors_in(results[i]), tensors_at(values, sources)):
                add_maybe_view(child, MaybeView(parent, None, False, cause, (None, None)))
