"""The commonest call on PyTorch's tape, quickly: an eager one, of an op that writes nothing, has
no lists of tensors, and has its backward in torch. All else is left to `_gradients.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from opreg._C import are_eager, outline, placed_gradients
from opreg._core import Op
from opreg._core.impls import Impl
from opreg._core.schema_info import info_of
from opreg.torch import _private
from opreg.torch._backwards import ByName, Context, backward_in_torch, fitted_gradients
from opreg.torch._derivatives import apply_rule
from opreg.torch._formula import Formula
from opreg.torch._gradients import formula_of, saved_by
from opreg.torch._kernels import run
from opreg.torch._pullbacks import Pullback, unsaved
from opreg.torch._reading import works_in_place
from opreg.torch._saved import Slot, saved_in
from opreg.torch._unsaved import Unsaved
from opreg.torch._values import binder_of, in_torch

Tape = Callable[..., Any]


def plain_tape(op: Op, for_torch_op: bool) -> Tape | None:
    """A function of the op's checked values, in schema order, if the op is of that kind."""
    info, impl = info_of(op), backward_in_torch(op)
    if impl is None or "Composite" in op._declared or info.written_at or op.effectful:
        return None
    takes_plain = all(str(info.types[i]) in ("Tensor", "Tensor?") for i in info.tensor_at)
    returns_plain = {str(result.type) for result in op.schema.returns} == {"Tensor"}
    if info.has_views or not (takes_plain and returns_plain):
        return None
    if (formula := formula_of(op)) is not None:
        return _with_formula(op, formula, for_torch_op)
    return _with_impl(op, impl, for_torch_op)


def _apply_of(op: Op, forward: Callable[..., Any], backward: Callable[..., Any]) -> Tape:
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return _private.quick_apply(_private.function_named(torch.autograd.Function, op.name, members))


def _with_formula(op: Op, formula: Formula, for_torch_op: bool) -> Tape:
    binder, setup_context = binder_of(op), formula.setup_context
    if binder.converted or op._autocast or info_of(op).keywords or not all(binder.required):
        return lambda *values: formula.attach(
            in_torch(op, [*values]), partial(run, op, [*values], for_torch_op)
        )

    def forward(ctx: Any, *values: Any) -> Any:
        result = op._run_torch(values, for_torch_op)
        if result is NotImplemented:
            result = run(op, [*values], for_torch_op)
        if setup_context is not None:
            setup_context(ctx=ctx, inputs=values, output=result)
        return result

    return _apply_of(op, forward, formula.backward)


def _with_impl(op: Op, impl: Impl, for_torch_op: bool) -> Tape:
    info, saves, impls = info_of(op), saved_by(op), op._declared
    names, tensor_at, count = info.names, tuple(info.tensor_at), len(info.names)
    is_single, converts = len(info.returns) == 1, bool(binder_of(op).converted)
    copies = works_in_place(op, "Autograd")  # As in `_backwards.gradients`.
    # By position among the arguments and then the outputs.
    labels: dict[int, str | int] = {i: names[i] for i in tensor_at}
    labels |= {count + i: i for i in range(len(info.returns))}
    saved_at = [i for i, label in labels.items() if label in saves]
    first = saved_at[0] if saved_at else 0
    pick = (
        itemgetter(*saved_at) if saved_at[1:] else itemgetter(slice(first, first + len(saved_at)))
    )
    # The backward's ctx has these at once. A stand-in for what was not saved is made on demand.
    saved_names = [(names[i], at) for at, i in enumerate(saved_at) if i < count]
    others = [i for i in range(count) if i not in labels]

    def forward(ctx: Any, *values: Any) -> Any:
        result = op._run_torch(values, for_torch_op)
        if result is NotImplemented:
            result = run(op, [*values], for_torch_op)
        values += (result,) if is_single else result
        ctx.to_save, ctx.kept, ctx.materialize_grads = pick(values), outline(values), False
        return result

    def shown(ctx: Any, saved: Any, i: int) -> Any:
        kept = ctx.kept[i]
        if i in saved_at:
            return saved[saved_at.index(i)]
        if i not in labels or kept is None:
            return in_torch(op, ctx.kept[:count])[i] if converts else kept
        return Unsaved(torch.Size(kept[0]), kept[1], kept[2], reasons[i])

    reasons = {i: unsaved(op, label, False) for i, label in labels.items()}

    class LazyContext(Context):
        __slots__ = ("_node", "_saved")
        _node: Any
        _saved: Any
        _op = op
        __init__ = object.__init__

        def __getattr__(self, name: str) -> Any:
            node = self._node
            if name == "_wanted":
                return [node.needs_input_grad[i] for i in tensor_at if node.kept[i] is not None]
            if name not in ("_values", "outputs"):
                raise AttributeError(f"the backward's ctx has no attribute {name!r}")
            places = range(count) if name == "_values" else range(count, len(node.kept))
            return [shown(node, self._saved, i) for i in places]

    class Inputs(ByName):
        __slots__ = ("_node", "_saved")
        _op = op
        __init__ = object.__init__

        def _value(self, name: str) -> Any:
            return shown(self._node, self._saved, names.index(name))

    @_private.untraced
    def backward(ctx: Any, *grads: Any) -> Any:
        try:
            saved = ctx.saved_tensors if are_eager(grads) and op._declared is impls else None
        except RuntimeError:  # One has been overwritten, which is an error only if it is read.
            saved = None
        if saved is None or _private.is_autocasting():
            return in_general(ctx, grads)
        context, inputs = LazyContext(), Inputs()
        context._node, context._saved, context.inputs = ctx, saved, inputs
        inputs._node, inputs._saved, by_name = ctx, saved, inputs.__dict__
        for name, at in saved_names:
            by_name[name] = saved[at]
        for i in others:
            by_name[names[i]] = shown(ctx, saved, i)
        found = impl.fn(context, *map(torch.clone, grads) if copies else grads)
        return placed_gradients(found, ctx.kept, tensor_at, count) or placed(
            ctx, fitted_gradients(context, impl, found)
        )

    def placed(ctx: Any, gradients: Any) -> tuple[Any, ...]:
        feed = iter(gradients)
        return tuple(next(feed) if i in labels and ctx.kept[i] else None for i in range(count))

    def in_general(ctx: Any, grads: Any) -> Any:
        if all(grad is None for grad in grads):
            return (None,) * count
        kept = ctx.kept.copy()
        ctx.versions, place = [kept[i] and kept[i][3] for i in saved_at], kept[-1][2]
        for i in labels:
            index = saved_at.index(i) if i in saved_at else None
            kept[i] = kept[i] and Slot(torch.Size(kept[i][0]), kept[i][1], index)
        wanted = [ctx.needs_input_grad[i] for i in tensor_at if kept[i]]
        pullback = Pullback(op, kept[:count], kept[count:], wanted)
        return placed(ctx, apply_rule(pullback, [*saved_in(ctx), *grads], place))

    return _apply_of(op, forward, backward)
