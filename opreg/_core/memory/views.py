"""Which Tensors share memory, and when that memory last changed.

The model of views
------------------
A Tensor is a root, or a view: a parent and the steps from it. A step is a call of a built-in
view op with non-tensor arguments, so it can be replayed on any value and undone by `assign`. Each
write gives the root a new version. Whatever a view caches (its value in a graph, its edge on the
tape, its buffer on a device without views) carries the version that it was made at, and is made
again from the parent when that is out of date. So a write costs the same however many views
there are.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._C import untrack
from opreg._core.device import CPU
from opreg._core.stack import current_tracer, grad_enabled
from opreg._core.tensor import Tensor
from opreg._symbolic import known, same

if TYPE_CHECKING:
    from opreg._core.op import Op


class Step(NamedTuple):
    """The view `op(parent, *args)`."""

    op: Op
    args: tuple[Any, ...]


Path = tuple[Step, ...]


_versions = itertools.count(1)


class View:
    """The link from a view to its parent."""

    __slots__ = ("_steps", "detached", "parent")

    def __init__(self, parent: Tensor, steps: Path | Callable[[], Path], detached: bool) -> None:
        self.parent = parent
        self.detached = detached
        self._steps = steps

    @property
    def steps(self) -> Path:
        # An eager custom view learns its steps from its Abstract impl, which few calls need.
        if callable(self._steps):
            self._steps = self._steps()
        return self._steps


class Watch:
    """Tells a saved Tensor that its data is gone. It holds no Tensor, so it makes no cycle."""

    overwritten_by: str | None = None
    backup: Any = None  # The data as it was, if it was lent and may be overwritten unseen.


def root_of(tensor: Tensor) -> Tensor:
    # A root can become a view, when a capture finds that it was one all along.
    while tensor._base is not None:
        tensor = tensor._base
    return tensor


def link(child: Tensor, parent: Tensor, steps: Path | Callable[[], Path], detached: bool) -> Tensor:
    """Makes the root `child` a view of `parent`. What it has cached counts as up to date."""
    root = root_of(parent)
    child._view = View(parent, steps, detached)
    child._base = root
    child._stamp = child._edge_stamp = root._version
    if parent._readonly:
        child._readonly = True
    return child


def link_step(child: Tensor, parent: Tensor, step: Step) -> Tensor:
    """Makes `child` the view of `parent` that a built-in view op has just given."""
    rule = step.op._read_only
    if rule is not None and rule(*step.args):
        child._readonly = True
    steps = (step,)
    untrack(steps, steps, Step)  # Plain data, which need not slow the cycle collector down.
    return link(child, parent, steps, grad_enabled.get() is False or step.op._detaches)


def lineage(tensor: Tensor) -> list[View]:
    """The links from the root down to `tensor`."""
    links = []
    while tensor._view is not None:
        links.append(tensor._view)
        tensor = tensor._view.parent
    return links[::-1]


def path_of(tensor: Tensor) -> Path:
    """The steps that take the root's data to that of `tensor`."""
    steps = (step for view in lineage(tensor) for step in view.steps)
    return tuple(step for step in steps if not step.op._detaches)


def follow_tensor(tensor: Tensor, path: Path) -> Tensor:
    """The view of `tensor` at `path`, by ordinary op calls."""
    for op, args in path:
        tensor = op(tensor, *args)
    return tensor


def stale_views(tensor: Tensor, stamp: str, version: int) -> list[Tensor]:
    """`tensor` and those of its ancestors whose cache is out of date, from the top down."""
    chain = []
    while tensor._view is not None and getattr(tensor, stamp) != version:
        chain.append(tensor)
        tensor = tensor._view.parent
    return chain[::-1]


def bump_version(tensor: Tensor, by: str = "an in-place operation") -> None:
    """Notes that the memory of `tensor` is being written."""
    root = root_of(tensor)
    root._version = next(_versions)
    if root._watch is not None:
        root._watch.overwritten_by = by
        root._watch = None


def watch(tensor: Tensor) -> Watch:
    root = tensor if tensor._base is None else root_of(tensor)
    if root._watch is None:
        new = Watch()
        root._watch = root._watch or new  # Another thread may have come first.
    return root._watch


def memo(tensor: Tensor) -> dict[Any, Any]:
    """A dict for facts about the data of `tensor`. A write empties it."""
    tracer = current_tracer()
    if tracer is not None:
        tensor = tracer.lift(tensor, tensor._device)
    if tensor._buffer is not None:
        return {}  # Real data can change through a bare array, with no new version.
    version = root_of(tensor)._version
    if tensor._memo is None or tensor._memo[0] != version:
        tensor._memo = (version, {})
    return tensor._memo[1]


def is_writeable(tensor: Tensor) -> bool:
    if tensor._readonly or tensor._scalar:
        return False
    if tensor._buffer is None:
        return not any(view.parent._readonly for view in lineage(tensor))
    return tensor._device is not CPU or tensor._buffer.flags.writeable


def shape_at(x: Tensor, path: Path) -> Tensor:
    """An abstract Tensor like the view of `x` at `path`."""
    for op, args in path:
        x = op._impl("Abstract").fn(x, *args)  # type: ignore[union-attr]
    return x


def follow_array(array: Any, path: Path, key: str = "CPU") -> Any:
    """The view of a bare array at `path`, by the kernels for `key`."""
    for op, args in path:
        array = op._impl(key).fn(array, *args)  # type: ignore[union-attr]
    return array


def always_views(step: Step, old: Any, new: Any) -> bool:
    """Whether a reshape only splits axes, and adds or drops those of size 1."""
    old, new = ([size for size in shape if not known(size == 1)] for shape in (old, new))
    if not step.args:
        return not old
    if len(old) <= 1:
        return True
    parts = iter(new)
    for size in old:
        product = next(parts, None)
        while product is not None and not same(product, size):
            part = next(parts, None)
            product = None if part is None else product * part
        if product is None:
            return False
    return True
