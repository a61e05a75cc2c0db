"""A backward as `torch.library.register_autograd` takes it, with PyTorch's own `ctx`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, map_leaves
from opreg.torch import _private
from opreg.torch._backwards import TENSORS, Context, by_arguments, by_autograd


class Formula:
    """`attach` puts it on PyTorch's tape. For other arrays it is an Autograd impl in torch."""

    def __init__(
        self, op: Op, backward: Callable[..., Any], setup_context: Callable[..., Any] | None
    ) -> None:
        self.backward, self.setup_context = backward, setup_context
        self._info = info_of(op)
        self._apply = _function_of(op, backward, setup_context)

    def attach(self, values: list[Any], compute: Callable[[], Any]) -> Any:
        """The op's result as `compute` gives it, with this backward."""
        if not self._info.keywords:
            return self._apply(*values, _Call(compute, None))
        args, kwargs = self._info.split(values)
        return self._apply(*args, _Call(compute, kwargs))

    def __call__(self, ctx: Context, *grads: Any) -> dict[str, Any]:
        def saved() -> Any:
            return self._info.pack(map_leaves(lambda t: t.detach(), ctx.outputs, TENSORS))

        return by_arguments(ctx, by_autograd(ctx, grads, lambda values: self.attach(values, saved)))


class _Call:
    __slots__ = ("compute", "keywords")

    def __init__(self, compute: Callable[[], Any], keywords: dict[str, Any] | None) -> None:
        self.compute = compute
        self.keywords = keywords


def _function_of(op: Op, backward: Callable[..., Any], setup_context: Any) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        call = args[-1]
        output = call.compute()
        if setup_context is not None and call.keywords is None:
            setup_context(ctx=ctx, inputs=args[:-1], output=output)
        elif setup_context is not None:
            setup_context(
                ctx=ctx, inputs=args[:-1], keyword_only_inputs=call.keywords, output=output
            )
        return output

    def run_backward(ctx: Any, *grads: Any) -> Any:
        needed = ctx.needs_input_grad
        ctx.needs_input_grad = needed[:-1]
        try:
            found = backward(ctx, *grads)
        finally:
            ctx.needs_input_grad = needed
        return (*found, None) if isinstance(found, tuple) else (found, None)

    members = {"forward": staticmethod(forward), "backward": staticmethod(run_backward)}
    function = _private.function_named(torch.autograd.Function, op.name, members)
    types = [part.type for part in (*op.schema.arguments, *op.schema.returns)]
    if any(type.holds_tensor and "[" in str(type) for type in types):
        return _private.supports_tensorlist(function).apply
    return _private.quick_apply(function)
