"""Takes a function with rules of its own through torch.func, forward mode and PyTorch's tape.

The levels of torch.func
------------------------
Each transform that is on is a level, and wraps the tensors that it follows. A call is handed down
one level at a time: it loses that level's wrappers, runs with the level off, and gets them back.
`vmap` asks for a rule on the batch. `grad` and `jvp` give the results a Function of their level,
whose rules are made of calls that go down in the same way, so that any nesting works.

`torch.autograd.Function` does most of this, but takes no `functionalize`, loses the tangents of an
inner `jvp`'s rule, and makes a class for each call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import torch

from opreg._core import Op
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import setting
from opreg._errors import GradientError, UnsupportedError
from opreg.torch import _private
from opreg.torch._baked import foresees_backward
from opreg.torch._private import Level
from opreg.torch._pullbacks import TorchTensors as Tensors
from opreg.torch._saved import Slot, carries_grad, save, saved_in
from opreg.torch._sums import summing

KEPT: Final = (torch.Tensor, Slot)


class Batch(NamedTuple):
    size: Any
    flags: Sequence[bool]  # For each tensor, whether it has the batch as its first axis.
    randomness: str


class Primitive:
    """A function from a list of values to a list of outputs, which writes nothing.

    Derivatives are flat: one for each tensor among the values or the outputs, with None for zero.
    """

    op: Op
    has_views = False  # Then `run` takes them with PyTorch's own ops, at any level.

    def __call__(self, values: list[Any]) -> list[Any]:
        if not _private.in_functorch():
            is_taped = is_differentiated(leaves(values, torch.Tensor))
            return self.at(None, values) if is_taped else self.run(values)
        level = Level()
        if level.kind != "vmap":
            return self.at(level, values)
        inner, batch = unbatched(level, values)
        with level:
            if not any(batch.flags):
                return self(inner)
            outputs = self.batch(inner, batch)
        return map_leaves(level.wrap, outputs, torch.Tensor)  # type: ignore[no-any-return]

    def at(self, level: Level | None, values: list[Any]) -> list[Any]:
        """The call at a level that is no `vmap`, or with None on PyTorch's own tape."""
        if level is not None and level.kind == "functionalize":
            return self.below(level, values)
        outputs: list[Any] = []
        values = values if level is None else map_leaves(level.lift, values, torch.Tensor)
        attached = _attach((self, level, values, outputs), *leaves(values, torch.Tensor))
        return replaced(outputs, attached)  # type: ignore[no-any-return]

    def below(self, level: Level | None, values: list[Any]) -> list[Any]:
        """The outputs, of which `level` knows no derivative."""
        if level is None:
            return self.run(values)
        inner = map_leaves(level.unwrap, values, torch.Tensor)
        with level, setting(summing, ()):  # This level could not wrap a stand-in.
            outputs = None if self.has_views else self(inner)
            is_second = self.has_views and is_differentiated(leaves(inner, torch.Tensor))
        if outputs is not None:
            return map_leaves(level.wrap, outputs, torch.Tensor)  # type: ignore[no-any-return]
        if is_second:  # This level must see the view being taken, and then those below would too.
            raise GradientError(
                f"{self.op.name} returns a view, of which torch.func takes only one derivative, "
                "and none around functionalize. Detach its argument, or let it return a copy."
            )
        return self.run(values)

    def run(self, values: list[Any]) -> list[Any]:
        """The outputs, below all levels."""
        raise NotImplementedError

    def batch(self, values: list[Any], batch: Batch) -> list[Any]:
        """The outputs of each element, batch first."""
        raise NotImplementedError

    def saves(self, values: list[Any], outputs: list[Any]) -> Iterable[bool]:
        """For each tensor among these, whether `vjp` reads its data."""
        return [True] * len(leaves([values, outputs], torch.Tensor))

    def constants(self, outputs: list[Any]) -> list[torch.Tensor]:
        """The outputs that have no derivative."""
        return []

    def vjp(self, values: list[Any], outputs: list[Any], grads: Tensors, wanted: Any) -> Tensors:
        """A tensor that was not saved, or has been overwritten, is a `Slot` here."""
        raise NotImplementedError

    def jvp(self, values: list[Any], outputs: list[Any], tangents: Tensors) -> Tensors:
        raise NotImplementedError


def needs_tape(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def has_tangents(tensors: list[torch.Tensor]) -> bool:
    """Those of `torch.autograd.forward_ad`."""
    return _private.in_dual_level() and any(map(_private.has_tangent, tensors))


def is_transformed(tensors: list[torch.Tensor]) -> bool:
    return bool(_private.in_functorch()) or has_tangents(tensors)


def is_differentiated(tensors: list[torch.Tensor]) -> bool:
    """Whether some level, the tape or forward mode may take a derivative of a call on these."""
    if _private.in_functorch():
        if not _private.kinds_of_levels().isdisjoint(("grad", "jvp")):
            return True
        tensors = [*map(_private.unwrapped, tensors)]
    return needs_tape(tensors) or has_tangents(tensors)


def require(truths: torch.Tensor, message: str) -> None:
    """A check of a derivative's data, which a graph or a device makes when it runs."""
    try:
        _private.assert_all(truths, message)
    except RuntimeError as error:
        if message not in str(error):
            raise
        raise GradientError(message) from None


def replaced(nest: Any, items: Iterable[Any], kind: Any = torch.Tensor) -> Any:
    feed = iter(items)
    return map_leaves(lambda _: next(feed), nest, kind)


def unbatched(level: Level, values: list[Any]) -> tuple[list[Any], Batch]:
    flags = []

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        inner, dim = level.unwrap_batch(tensor)
        flags.append(dim is not None)
        if not dim:
            return inner
        with level:
            return inner.movedim(dim, 0)

    return map_leaves(unwrap, values, torch.Tensor), Batch(level.size, flags, level.randomness)


class _Differentiated(_private.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        primitive, level, values, outputs = call
        outputs += primitive.below(level, values)
        results, saved = leaves(outputs, torch.Tensor), []

        def keep(tensor: torch.Tensor, is_read: bool) -> Slot:
            saved.extend([tensor] * is_read)
            return Slot(tensor.shape, tensor.dtype, len(saved) - 1 if is_read else None)

        slots = [*map(keep, [*tensors, *results], primitive.saves(values, outputs))]
        ctx.primitive, ctx.level, ctx.kept = primitive, level, replaced([values, outputs], slots)
        ctx.set_materialize_grads(False)
        save(ctx, saved)
        ctx.save_for_forward(*tensors, *results)
        constants = primitive.constants(outputs)
        ctx.mark_non_differentiable(*constants)
        ctx.varies = [carries_grad(y) and not any(y is c for c in constants) for y in results]
        if level is None and any(ctx.needs_input_grad) and foresees_backward(primitive.op):
            grads = [torch.empty_like(y) if carries_grad(y) else None for y in results]
            with contextlib.suppress(GradientError):  # It is raised again if there is a backward.
                _gradients(ctx, saved, grads)
        return tuple(results)

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, *_gradients(ctx, saved_in(ctx), grads)

    @staticmethod
    @_private.untraced
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        level, primitive = ctx.level, ctx.primitive
        given = [*replaced(ctx.kept, ctx.saved_tensors, Slot), [*tangents]]
        if level is None:
            found = _tangents(primitive, given, ctx.varies)
        else:
            inner = map_leaves(level.unwrap, given, torch.Tensor)
            with level:
                found = _tangents(primitive, inner, ctx.varies)
            found = map_leaves(level.wrap, found, torch.Tensor)
        return tuple(_as_views(primitive, given, found) if primitive.has_views else found)


_attach: Final = partial(_private.apply_at_one_level, _Differentiated)


def _gradients(ctx: Any, saved: Tensors, grads: Tensors) -> Any:
    def data(slot: Slot) -> Any:
        return slot if slot.index is None or saved[slot.index] is None else saved[slot.index]

    if all(grad is None for grad in grads):
        return [None] * len(ctx.needs_input_grad[1:])
    given = [*map_leaves(data, ctx.kept, Slot), [*grads]]
    given = map_leaves(_private.unwrap_if_dead, given, torch.Tensor)
    return ctx.primitive.vjp(*given, ctx.needs_input_grad[1:])


def _tangents(primitive: Primitive, given: list[Any], varies: Any) -> Any:
    """Each is a tensor of its own, as a write to an output is one to its tangent too."""
    values, outputs, tangents = given
    found = primitive.jvp(values, outputs, tangents) if any(varies) else varies
    return [
        None if not has_one else torch.zeros_like(y) if t is None else t.to(y.dtype, copy=True)
        for y, t, has_one in zip(leaves(outputs, torch.Tensor), found, varies, strict=True)
    ]


def _as_views(primitive: Primitive, given: list[Any], found: Tensors) -> Tensors:
    """PyTorch takes the tangent of a view to be that view of its base's."""
    values, _, tangents = given
    pairs = zip(leaves(values, torch.Tensor), tangents, strict=True)
    bases = [torch.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
    views = leaves(primitive.run(replaced(values, bases)), torch.Tensor)
    for view, tangent in zip(views, found, strict=True):
        if tangent is not None:
            require(
                (view == tangent) | view.isnan(),
                f"{primitive.op.name} returns a view, so in PyTorch its tangent must be that view "
                "of its argument's, but its JVP or Autograd impl gives another. Return a copy.",
            )
    return [None if t is None else view for view, t in zip(views, found, strict=True)]


# Batches.


def each(fn: Callable[[Any], Any], nest: Any, batch: Batch) -> Any:
    """`torch.vmap` of a function of one nest. A Slot there has a flag too."""

    def element(item: Any, is_batched: bool) -> Any:
        is_outline = is_batched and type(item) is Slot
        return Slot(item.shape[1:], item.dtype, item.index) if is_outline else item

    items, results = leaves(nest, KEPT), []
    dims = [0 if flag else None for flag in batch.flags]
    in_dims = tuple(dim for x, dim in zip(items, dims, strict=True) if type(x) is not Slot)
    nest = replaced(nest, map(element, items, batch.flags), KEPT)

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results.append(fn(replaced(nest, tensors)))
        return leaves(results, torch.Tensor)

    found = torch.vmap(flat, in_dims, randomness=batch.randomness)(*leaves(nest, torch.Tensor))
    return replaced(results[0], found)


def elements(values: list[Any], batch: Batch) -> list[list[Any]]:
    """The values of each element. This pins a symbolic size of the batch."""
    pairs = zip(leaves(values, torch.Tensor), batch.flags, strict=True)
    columns = [x.unbind() if flag else [x] * int(batch.size) for x, flag in pairs]
    return [replaced(values, (column[k] for column in columns)) for k in range(batch.size)]


def stacked(op: Op, rows: list[Any]) -> Any:
    """One nest for the same nest of each element."""
    outlines = map_leaves(lambda y: (y.shape, y.dtype), rows, torch.Tensor)
    if (other := next((row for row in outlines[1:] if row != outlines[0]), None)) is not None:
        raise UnsupportedError(
            f"under torch.vmap, {op.name} gives {outlines[0]} for one element and {other} for "
            "another, so that its results cannot be stacked. Call it in a Python loop."
        )
    columns = zip(*[leaves(row, torch.Tensor) for row in rows], strict=True)
    return replaced(rows[0], map(torch.stack, columns))
