"""Runs Steps on the Tensors of a capture, with PyTorch's aliasing.

Views that a layout decides
---------------------------
PyTorch and NumPy lay results out differently, so a `reshape` may be a view in one and a copy in the
other. That matters only for memory that is written later. There the view is a *mirror*: a copy, to
and from which each write is passed on. The graph then rests on no layout at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opreg._core import Tensor, root_of
from opreg._core.accumulation import as_dtype
from opreg._core.describe import describe
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import current_tracer, grad_enabled, setting
from opreg._errors import CaptureError, OpregError, UnsupportedError
from opreg._ops import views
from opreg._ops.basics import copy, require
from opreg._ops.writes import assign
from opreg._symbolic import Sym, example
from opreg.torch._arrays import numpy_dtype
from opreg.torch._importer.steps import Step, hint


class Mirror(NamedTuple):
    parent: Tensor
    child: Tensor
    redo: Callable[[], Tensor]  # The child's value, from the parent's.
    undo: Callable[..., Tensor]


class Runner:
    """`updates` are the targets and new values with which a functional program ends."""

    def __init__(
        self, steps: Sequence[Step], outputs: Any, updates: Any, given: dict[Step, Any]
    ) -> None:
        self._steps, self._values = steps, dict(given)
        self._outputs = [outputs, [value for _, value in updates]]
        self._returned = {step.root for step in leaves(self._outputs, Step)}
        self._last_write = {t.root: at for at, step in enumerate(steps) for t in step.writes}
        self._last_read = {
            each.root: at for at, step in enumerate(steps) for each in leaves(step.args, Step)
        }
        self._mirrors: list[Mirror] = []

    def run(self) -> Any:
        nodes = current_tracer().parent.nodes  # type: ignore[union-attr]
        for at, step in enumerate(self._steps):
            if step.fn is None:
                continue
            first = len(nodes)
            try:
                with setting(grad_enabled, not step.no_grad):
                    self._values[step] = result = self._run(step, step.fn, at)
            except OpregError as error:
                if step.name:
                    error.add_note(f"while importing {step.name} {step.source}".rstrip())
                raise
            if step.source:
                for node in nodes[first:]:
                    node.source = step.source
                for view in leaves(result, Tensor):  # A view becomes a node when it is first read.
                    view._source = step.source
        return map_leaves(self._value, self._outputs, Step)

    def _value(self, step: Step) -> Any:
        if (value := self._values[step]) is None and isinstance(step.like, torch.Tensor):
            producer = step.root.name
            raise UnsupportedError(f"from_exported gives only the first result of {producer}")
        return value

    def _run(self, step: Step, fn: Callable[..., Any], at: int) -> Any:
        args = map_leaves(self._value, step.args, Step)
        result = _conformed(fn(*args), step.like)
        for target in step.writes:
            self._pass_on(self._values[target], None)
        if step.may_view and self._shows_sharing(step, step.args[0].root, at):
            for size in args[0].shape:
                if isinstance(size, Sym):
                    require(size != 1)
        if step.base is None:
            roots = [step, *[each.root for each in leaves(step.args, Step)]]
            written = any(self._last_write.get(root, -1) > at for root in roots)
            if written or step.no_grad or step in self._returned:
                return _unshared(result, leaves(args, Tensor))
        elif step.undo and result is not args[0] and self._last_write.get(step.root, -1) > at:
            result = copy(result)
            self._mirrors.append(Mirror(args[0], result, lambda: fn(*args), step.undo))
        return result

    def _shows_sharing(self, a: Step, b: Step, at: int) -> bool:
        """Whether one of two roots is written after `at`, and the other can then be seen."""
        return any(
            self._last_write.get(written, -1) > at
            and (seen.fn is None or seen in self._returned or self._last_read.get(seen, -1) > at)
            for written, seen in ((a, b), (b, a))
        )

    def _pass_on(self, written: Tensor, origin: Mirror | None) -> None:
        root = root_of(written)
        for mirror in self._mirrors:
            parent, child, redo, undo = mirror
            if mirror is not origin and child is root:
                assign(parent, copy(undo(child, parent)))
                self._pass_on(parent, mirror)
            elif mirror is not origin and root_of(parent) is root:
                assign(child, copy(redo()))
                self._pass_on(child, mirror)


def _unshared(result: Any, arguments: list[Tensor]) -> Any:
    """A rule may give a view, or its very argument, where PyTorch gives new memory."""

    def own(tensor: Tensor) -> Tensor:
        shared = tensor._base is not None or tensor._aliasing is not None or tensor._bare
        return copy(tensor, "K") if shared or any(tensor is each for each in arguments) else tensor

    return map_leaves(own, result, Tensor)


def _conformed(result: Any, like: Any) -> Any:
    """A rule's result in PyTorch's dtype. That the shapes agree is a check on the rule."""
    if isinstance(like, (list, tuple)) and result is not None:
        return [_conformed(*pair) for pair in zip(result, like, strict=True)]
    if type(result) is not Tensor or not isinstance(like, torch.Tensor):
        return result
    result = as_dtype(result, numpy_dtype(like.dtype))
    if like.ndim == 0 and result.ndim == 1:
        result = views.getitem(result, 0)
    result._scalar = False  # PyTorch has no immutable scalars.
    sizes = zip(map(example, result.shape), map(hint, like.shape), strict=False)
    if result.ndim != like.ndim or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise CaptureError(
            f"from_exported computed a {describe(result)} where the program has the shape "
            f"{list(like.shape)}. Import program.run_decompositions() instead."
        )
    return result
