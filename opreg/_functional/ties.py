"""Roots that may share memory, and how a write settles whether they do.

Settling late
-------------
Whether `reshape` gives a view depends on a layout, and whether two inputs overlap depends on the
caller. Neither matters until one side is written, so until then both are roots and nothing is
guarded. The first write asks. If they share memory, one becomes a view of the other. If nobody can
tell, the side that is not written is *poisoned*: reading it from then on is refused.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opreg._core import Array, Tensor, root_of, touch
from opreg._core.views import Path, Step, link

if TYPE_CHECKING:
    from opreg._functional.sources import Source


@dataclass(eq=False)
class Doubt:
    """A root may be a view of `parent`. There is no step where an Abstract impl hides it."""

    parent: Tensor
    step: Step | None
    detached: bool
    cause: str  # The op and line that made it.
    values: tuple[Any, Any]  # Of the parent and the root, at that time.


@dataclass(eq=False)
class Ties:
    source: Source | None = None
    doubts: list[Doubt] = field(default_factory=list)
    heirs: list[weakref.ref[Tensor]] = field(default_factory=list)  # Roots in doubt about it.
    poison: str | None = None
    wrapped: Array | None = None  # The bare array behind `asarray`, until the first write.
    custom: Any = None  # The value that a custom view op gave for it.
    frozen: Any = None  # The value that `wrapped` had when it was last read.
    owner: weakref.ref[Array] | None = None  # Of the open array that a constant was made of.
    held: Array | None = None  # That owner, once the constant has views.


def ties_of(tensor: Tensor) -> Ties:
    if tensor._ties is None:
        tensor._ties = Ties()
    return tensor._ties  # type: ignore[no-any-return]


def add_doubt(child: Tensor, doubt: Doubt) -> None:
    ties_of(child).doubts.append(doubt)
    ties_of(root_of(doubt.parent)).heirs.append(weakref.ref(child))


def next_doubt(root: Tensor) -> tuple[Tensor, Doubt] | None:
    """Takes away one doubt that `root` is part of, and gives it with the root that had it."""
    ties = ties_of(root)
    if ties.doubts:
        return root, ties.doubts.pop()
    while ties.heirs:
        child = ties.heirs.pop()()
        for doubt in () if child is None else child._ties.doubts:
            if child is not None and root_of(doubt.parent) is root:
                child._ties.doubts.remove(doubt)
                return child, doubt
    return None


def absorb(child: Tensor, parent: Tensor, steps: Path, detached: bool, by: str) -> None:
    """Makes a root a view, just before `by` writes their memory."""
    touch(child, by)
    ties = ties_of(child)
    ties_of(root_of(parent)).heirs += ties.heirs
    ties.heirs = []
    link(child, parent, steps, detached)


def poison(root: Tensor, message: str, by: str) -> bool:
    """Poisons `root` and all that may share its memory. False if the caller can see any of it."""
    stack = [root]
    while stack:
        root = stack.pop()
        ties = ties_of(root)
        if ties.source is not None or ties.wrapped is not None or root._bare:
            return False
        ties.poison = message
        root._value = None
        touch(root, by)
        while (found := next_doubt(root)) is not None:
            child, doubt = found
            stack.append(root_of(doubt.parent) if child is root else child)
    return True
