"""A backward as `torch.library.register_autograd` takes it, with PyTorch's own `ctx`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opreg._core import Op
from opreg._core.results import summarize
from opreg._core.schema_info import info_of
from opreg._errors import GradientError
from opreg.torch import _private
from opreg.torch._backwards import Context, by_arguments
from opreg.torch._defaults import Defaults
from opreg.torch._values import binder_of

Lengths = dict[int, int]  # Of the lists of tensors among some values, by position.


class _Call:
    """A Function does not look into lists for tensors, so each such list is spread."""

    __slots__ = ("args", "compute", "count", "is_tuple", "keywords", "lists_in", "lists_out")

    args: Sequence[Any]
    keywords: dict[str, Any]
    compute: Callable[[], Any]
    count: int  # Of the arguments that PyTorch would pass, which are those that have gradients.
    lists_in: Lengths
    lists_out: Lengths
    is_tuple: bool


class _FunctionContext(torch.autograd.function.FunctionCtx):
    """For a backward that runs off PyTorch's tape: on other arrays, or under torch.func."""

    needs_input_grad: tuple[Any, ...]
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    materialize_grads = True

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save

    def gradient_of(self, output: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is not None and not any(output is each for each in self.non_differentiable):
            return grad
        is_given = self.materialize_grads and isinstance(output, torch.Tensor)
        return torch.zeros_like(output) if is_given else None


class Formula:
    """`attach` puts it on PyTorch's tape. For other arrays it is an Autograd impl in torch."""

    def __init__(
        self, op: Op, backward: Callable[..., Any], setup_context: Callable[..., Any] | None
    ) -> None:
        self.backward, self.setup_context = backward, setup_context
        self._name, self._info = op.name, info_of(op)
        self._defaults, self._list_at = Defaults(op), binder_of(op).list_at
        self._returns_lists = any(
            result.type.holds_tensor and "[" in str(result.type) for result in op.schema.returns
        )
        # Compiled autograd traces a function, but no bound method.
        traceable = staticmethod(lambda ctx, *grads: self._backward(ctx, *grads))
        members = {"forward": staticmethod(self._forward), "backward": traceable}
        self._stops_autocast = op._autocast is not None
        function = _private.function_named(torch.autograd.Function, op.name, members)
        self._apply = _private.quick_apply(function)

    def user_functions(self) -> list[Any]:
        return [self.backward, self.setup_context]

    def attach(self, values: list[Any], compute: Callable[[], Any]) -> Any:
        """The op's result as `compute` gives it, with this backward."""
        call, passed = self._call(values, compute)
        outputs = self._apply(*passed, call)
        if not self._returns_lists:
            return outputs
        results = _gathered(outputs, call.lists_out)
        return results if call.is_tuple else results[0]

    def _call(self, values: list[Any], compute: Callable[[], Any]) -> tuple[_Call, Sequence[Any]]:
        call = _Call()
        call.args, call.keywords = self._info.split(values)
        call.compute, call.count = compute, self._defaults.count_passed(call.args)
        passed = call.args[: call.count]
        call.lists_in = _lengths(passed, self._list_at) if self._list_at else {}
        return call, _spread(passed, call.lists_in)

    def __call__(self, ctx: Context, *grads: Any) -> dict[str, Any]:
        call, passed = self._call(ctx._values, lambda: self._info.pack(ctx.outputs))
        own, wanted = _FunctionContext(), iter(ctx._wanted)
        flags = [isinstance(x, torch.Tensor) and bool(next(wanted)) for x in passed]
        own.needs_input_grad = *flags, False
        self._forward(own, *passed, call)
        pairs = zip(*[_spread(each, call.lists_out) for each in (ctx.outputs, grads)], strict=True)
        found = self._backward(own, *itertools.starmap(own.gradient_of, pairs))
        flat = [
            g.sum_to_size(x.shape) if want and isinstance(g, torch.Tensor) else g if want else None
            for x, g, want in zip(passed, found, flags, strict=False)
            if isinstance(x, torch.Tensor)
        ]
        return by_arguments(ctx, flat)

    def _forward(self, ctx: Any, *given: Any) -> Any:
        call: _Call = given[-1]
        output = call.compute()
        if self.setup_context is not None:
            keywords = {"keyword_only_inputs": call.keywords} if call.keywords else {}
            self.setup_context(ctx=ctx, inputs=tuple(call.args), output=output, **keywords)
        call.lists_out = {}
        if self._returns_lists:
            call.is_tuple = isinstance(output, tuple)
            results = output if call.is_tuple else (output,)
            call.lists_out = _lengths(results, range(len(results)))
            output = _spread(results, call.lists_out)
        ctx._opreg_layout = call.count, call.lists_in, call.lists_out  # It must hold no tensor.
        return output

    def _backward(self, ctx: Any, *grads: Any) -> Any:
        if self._stops_autocast and _private.is_autocasting():  # As in `_backwards.gradients`.
            with _private.no_autocast():
                return self._backward(ctx, *grads)
        count, lists_in, lists_out = ctx._opreg_layout
        needed = ctx.needs_input_grad
        ctx.needs_input_grad = _gathered(needed[:-1], lists_in)
        try:
            found = self.backward(ctx, *_gathered(grads, lists_out))
        finally:
            ctx.needs_input_grad = needed
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < count or any(extra is not None for extra in found[count:]):
            raise GradientError(
                f"the backward of {self._name} returned an incorrect number of gradients "
                f"(expected {count}, got {len(found)}). Return one for each positional argument, "
                "with None for one that is no tensor."
            )
        for i, length in lists_in.items():
            is_list = isinstance(found[i], (list, tuple)) and len(found[i]) == length
            # PyTorch asks for one None where a list holds None, as it gives that no gradients.
            if not is_list and not (found[i] is None and "?[" in str(self._info.types[i])):
                raise GradientError(
                    f"the gradients of {self._name} must be of the same structure as the inputs, "
                    f"but its backward returned {summarize(found[i])} for "
                    f"{self._info.names[i]!r}, which is a list of {length}."
                )
        return *_spread(found[:count], lists_in), None


def _lengths(values: Sequence[Any], positions: Iterable[int]) -> Lengths:
    return {i: len(values[i]) for i in positions if i < len(values) and isinstance(values[i], list)}


def _spread(values: Sequence[Any], lengths: Lengths) -> Sequence[Any]:
    """With the items of each list in its place. None stands for a list of None."""
    if not lengths:
        return values
    flat: list[Any] = []
    for i, value in enumerate(values):
        flat += (value or [None] * lengths[i]) if i in lengths else [value]
    return tuple(flat)


def _gathered(flat: tuple[Any, ...], lengths: Lengths) -> tuple[Any, ...]:
    """The inverse of `_spread`."""
    for i, length in lengths.items():  # In rising order, so each position holds by its turn.
        flat = (*flat[:i], list(flat[i : i + length]), *flat[i + length :])
    return flat
