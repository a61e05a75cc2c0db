"""An op's `axes` for one call: the size of each, where to split it, and how to merge a batch in.

No framework is known here. A size is an int, one of opreg's symbols, or a host's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

from opreg._core import hooks
from opreg._errors import ResultError, ShapeError
from opreg._schema.axes import ELLIPSIS, Axes, Term
from opreg._symbolic import SymInt, expect

if TYPE_CHECKING:
    from opreg._core.op import Op

Shapes = Sequence[Sequence[Sequence[Any]]]  # For each tensor argument, that of each of its tensors.
Labels = tuple[str | None, ...]

_MAX_PLANS: Final = 256
_ONLY_INT: Final = frozenset({int})
_NOMINAL_SIZE: Final = 256  # Stands for a symbolic size in a cost, as a comparison would guard it.


def labels_of(term: Term, ndim: int) -> list[str] | None:
    """A label for each of `ndim` axes, or None if the term cannot have that many."""
    names = list(term.names or ())
    if ELLIPSIS not in names:
        return names if len(names) == ndim else None
    at, count = names.index(ELLIPSIS), ndim - len(names) + 1
    names[at : at + 1] = [f"{ELLIPSIS}{i}" for i in range(count)]
    return names if count >= 0 else None


def name_of(label: str) -> str:
    return ELLIPSIS if label.startswith(ELLIPSIS) else label


def _show(shape: Sequence[Any]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


class BoundAxes:
    """The axes of one call. Those of `...` are labelled "...0", "...1"."""

    def __init__(self, op: Op, shapes: Shapes) -> None:
        assert op._axes is not None
        self.op = op
        self.axes: Axes = op._axes
        self.sizes: dict[str, Any] = {}
        self.rank: int | None = None  # Of `...`, if a tensor has it.
        self._seen_in: dict[str, tuple[str, Sequence[Any]]] = {}
        # For each tensor of the call, flat.
        self.tensors: list[tuple[Term, tuple[Any, ...]]] = []
        info = op._info
        for at, term, group in zip(info.tensor_at, self.axes.arguments, shapes, strict=True):
            for shape in group:
                self.tensors.append((term, tuple(shape)))
                if term.names is not None:
                    self._bind(info.names[at], term, shape)
        names = () if op.effectful else self.axes.free
        self.free = tuple(label for label in self.sizes if name_of(label) in names)
        self.operands = [self._free_labels(term, len(shape)) for term, shape in self.tensors]

    def output(self, at: int, ndim: int) -> Labels:
        """As `operands`, for a tensor of output `at` of the functional form."""
        term = self.axes.outputs[at]
        assert term is not None
        return self._free_labels(term, ndim)

    def shape_of(self, term: Term) -> list[Any] | None:
        """With None for a size that no argument gives. None if none gives the rank."""
        if term.names is None or (ELLIPSIS in term.names and self.rank is None):
            return None
        ndim = len(term.names) + ((self.rank or 0) - 1) * (ELLIPSIS in term.names)
        return [self.sizes.get(label) for label in labels_of(term, ndim) or ()]

    def _free_labels(self, term: Term, ndim: int) -> Labels:
        if term.names is None:
            return (None,) * ndim
        labels = labels_of(term, ndim)
        if labels is None:
            raise ResultError(
                f'{self.op.name}: a result has {ndim} axes, but its term in axes="{self.axes}" is '
                f'"{self.axes.show(term)}". Mend `axes` or the impl.'
            )
        return tuple(label if label in self.free else None for label in labels)

    def _bind(self, argument: str, term: Term, shape: Sequence[Any]) -> None:
        names, labels = term.names or (), labels_of(term, len(shape))
        if labels is None:
            count = f"at least {len(names) - 1}" if ELLIPSIS in names else len(names)
            raise self._misfit(
                f'{argument!r} has shape {_show(shape)}, but its term "{self.axes.show(term)}" '
                f"takes a rank of {count}"
            )
        if ELLIPSIS in names:
            rank = len(shape) - len(names) + 1
            self._seen_in.setdefault(ELLIPSIS, (argument, shape))
            if self.rank not in (None, rank):
                raise self._clash(ELLIPSIS, "rank", self.rank, rank, argument, shape)
            self.rank = rank
        for label, size in zip(labels, shape, strict=True):
            first = self.sizes.setdefault(label, size)
            self._seen_in.setdefault(label, (argument, shape))
            if first is not size:
                self._equate(label, first, size, argument, shape)

    def _equate(self, label: str, a: Any, b: Any, argument: str, shape: Sequence[Any]) -> None:
        def error() -> ShapeError:
            return self._clash(label, "size", a, b, argument, shape)

        holds = a == b
        if isinstance(a, SymInt) or isinstance(b, SymInt):
            expect(holds, error)
        elif not (holds if type(holds) is bool else hooks.assume(holds)):
            raise error()

    def _clash(
        self, label: str, what: str, a: Any, b: Any, argument: str, shape: Sequence[Any]
    ) -> ShapeError:
        other, other_shape = self._seen_in[label]
        axis = f"the axis {label}"
        if label.startswith(ELLIPSIS):
            axis = ELLIPSIS if label == ELLIPSIS else f"axis {label[len(ELLIPSIS) :]} of ..."
        return self._misfit(
            f"{axis} has {what} {a} in {other!r}, of shape {_show(other_shape)}, but {b} in "
            f"{argument!r}, of shape {_show(shape)}",
            " Axes do not broadcast."
            * (what == "rank" or 1 in [n for n in (a, b) if type(n) is int]),
        )

    def _misfit(self, problem: str, note: str = "") -> ShapeError:
        return ShapeError(
            f'{self.op.name}: {problem}.{note} Pass shapes that fit axes="{self.axes}", or mend '
            "`axes`."
        )


def bind_axes(op: Op, shapes: Shapes) -> BoundAxes:
    """Refuses shapes that do not fit, by the name of the axis."""
    return BoundAxes(op, shapes)


class Merge:
    """How one call serves a batch: the batch joins `...`, or is the outer part of a free axis."""

    def __init__(self, bound: BoundAxes, name: str, batched: Sequence[bool], size: Any) -> None:
        self.name, self.size = name, size
        self._bound = bound
        self._joins = name == ELLIPSIS
        self._places = [term and term.place(name) for term in bound.axes.outputs]
        # For each operand that changes: its position, its shape if it must be broadcast, the
        # place for the batch, and its shape once the batch is merged in.
        self._steps: list[tuple[int, Any, int, Any]] = []
        for i, ((term, shape), is_batched) in enumerate(zip(bound.tensors, batched, strict=True)):
            at = term.place(name)
            if at is None or (self._joins and is_batched and at == 0):
                continue
            at += len(shape) * (at < 0)
            merged = None if self._joins else (*shape[:at], size * shape[at], *shape[at + 1 :])
            self._steps.append((i, None if is_batched else (size, *shape), at, merged))

    def operands(self, xp: Any, tensors: Sequence[Any]) -> list[Any]:
        """Those of the one call. `tensors` is flat, and each batched one has the batch first."""
        operands = list(tensors)
        for i, spread, at, merged in self._steps:
            tensor = operands[i] if spread is None else xp.broadcast_to(operands[i], spread)
            if at:
                tensor = xp.moveaxis(tensor, 0, at)
            operands[i] = tensor if merged is None else xp.reshape(tensor, merged)
        return operands

    def is_summed(self, at: int) -> bool:
        """Whether output `at` of that call is the sum over the batch, which takes `sums`."""
        return self._places[at] is None

    def output(self, xp: Any, at: int, tensor: Any) -> Any:
        """A tensor of output `at` of that call, with the batch first again."""
        place, shape = self._places[at], tensor.shape
        if place == 0 and self._joins and shape and not _differ(shape[0], self.size, 1):
            return tensor
        assert place is not None
        inner = 1 if self._joins else self._bound.sizes[self.name]
        if not -len(shape) <= place < len(shape) or _differ(shape[place], self.size, inner):
            raise ResultError(
                f"{self._bound.op.name}: a batch of {self.size} was merged into {self.name}, but "
                f'output {at} has shape {_show(shape)}, which does not fit axes="'
                f'{self._bound.axes}". Mend `axes` or the kernel.'
            )
        place %= len(shape)
        if not self._joins:
            tensor = xp.reshape(tensor, (*shape[:place], self.size, inner, *shape[place + 1 :]))
        return xp.moveaxis(tensor, place, 0) if place else tensor


def _differ(total: Any, outer: Any, inner: Any) -> bool:
    return type(total) is type(outer) is type(inner) is int and total != outer * inner


def merge_for(
    op: Op, shapes: Shapes, batched: Sequence[bool], size: Any, sums: bool = False
) -> Merge | None:
    """For `size` calls on operands of these shapes. None if no one call can serve.

    With `sums`, the caller can do with the sum over the batch of a result whose term has a `+`.
    """
    if op._axes is None:
        return None
    key = [size]
    for group in shapes:
        for shape in group:
            key += shape
            key.append(-1)  # No size is negative, so these end a shape and an argument.
        key.append(-2)
    if not _ONLY_INT.issuperset(map(type, key)):
        return _plan(op, shapes, batched, size, sums)  # To hash a symbol fails, or pins it.
    key += (sums, *batched)
    plans: dict[Any, Merge | None] = op._cache.setdefault(Merge, {})
    try:
        return plans[tuple(key)]
    except KeyError:
        pass
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plan = plans[tuple(key)] = _plan(op, shapes, batched, size, sums)
    return plan


def _plan(op: Op, shapes: Shapes, batched: Sequence[bool], size: Any, sums: bool) -> Merge | None:
    bound = bind_axes(op, shapes)
    tensors = list(zip(bound.tensors, batched, strict=True))
    needed = [term for term in bound.axes.outputs if term and not (sums and term.is_sum)]
    needed += [term for (term, _), is_batched in tensors if is_batched]

    def cost(name: str) -> tuple[int, bool]:
        spread = [shape for (term, shape), b in tensors if not b and term.place(name) is not None]
        nominal = [[n if type(n) is int else _NOMINAL_SIZE for n in shape] for shape in spread]
        return sum(map(math.prod, nominal)), name != ELLIPSIS

    names = [n for n in bound.axes.free if all(term.place(n) is not None for term in needed)]
    if op.effectful or not names or not any(batched):
        return None
    return Merge(bound, min(names, key=cost), batched, size)
