"""An op's Vmap impl on torch tensors, and a rule of `torch.library.register_vmap` as one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from opreg._core import Device, Op, Tensor, call
from opreg._core.schema_info import info_of, leaves
from opreg._errors import ResultError
from opreg._lowering.tracing import Like, Trace, trace_vmap
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.vmap import vmap
from opreg.torch._defaults import Defaults
from opreg.torch._primitives import replaced
from opreg.torch._private import Level
from opreg.torch._pullbacks import Rule, Tensors
from opreg.torch._results import typed_results
from opreg.torch._saved import Slot
from opreg.torch._values import call_with, checked, in_numpy, in_torch


class BatchRule:
    """PyTorch's `rule(info, in_dims, *args, **kwargs) -> (output, out_dims)`, as a Vmap impl."""

    def __init__(self, op: Op, rule: Callable[..., Any]) -> None:
        self.rule, self._op, self._names = rule, op, info_of(op).names
        self._defaults = Defaults(op)

    def user_functions(self) -> list[Any]:
        return [self.rule]

    def at(self, level: Level, values: list[Any]) -> Any:
        """Under `torch.vmap`, where it means what it does in PyTorch."""
        op = self._op
        args, kwargs = self._defaults.passed(*info_of(op).split(in_torch(op, checked(op, values))))
        return level.with_torch_rule(self.rule, op, args, kwargs)

    def __call__(self, ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._defaults.passed(args, kwargs)
        flags = [getattr(ctx.batched, name, False) for name in self._names[: len(args)]]
        in_dims = tuple(
            _zipped(lambda _, flag: 0 if flag else None, value, flag)
            for value, flag in zip(args, flags, strict=True)
        )
        info = SimpleNamespace(batch_size=ctx.size, randomness="different")
        output, out_dims = self.rule(info, in_dims, *args, **kwargs)

        def batch_first(value: Any, dim: int | None) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.expand(ctx.size, *value.shape) if dim is None else value.movedim(dim, 0)

        return _zipped(batch_first, output, out_dims)


def _zipped(fn: Callable[[Any, Any], Any], value: Any, marks: Any) -> Any:
    """`fn` of each leaf and its mark. One mark may stand for a whole list."""
    if not isinstance(value, (list, tuple)):
        return fn(value, marks)
    spread = marks if isinstance(marks, (list, tuple)) else [marks] * len(value)
    found = [_zipped(fn, *pair) for pair in zip(value, spread, strict=True)]
    return tuple(found) if isinstance(value, tuple) else found


def vmap_in_torch(op: Op) -> Any:
    impl = op._impl("Vmap")
    return impl and impl.origin


def torch_rule_of(op: Op) -> BatchRule | None:
    impl = vmap_in_torch(op)
    return impl.fn if impl is not None and isinstance(impl.fn, BatchRule) else None


def call_op(op: Op, values: list[Any]) -> list[Any]:
    """The outputs of its functional form, after the call has written."""
    return functional_outputs(info_of(op), values, call_with(op, values))


def run_vmap_impl(op: Op, values: list[Any], size: Any, flags: Sequence[bool]) -> Any:
    """As `call_op`, with the batch first, for an impl in torch. It may give NotImplemented."""
    info, impl = info_of(op), vmap_in_torch(op)
    batched = dict.fromkeys(info.names, False)
    marked = replaced(values, flags)
    batched |= {info.names[i]: marked[i] for i in info.tensor_at if values[i] is not None}
    ctx = SimpleNamespace(size=size, batched=SimpleNamespace(**batched))
    args, kwargs = info.split(in_torch(op, values))
    result = NotImplemented if impl is None else impl.fn(ctx, *args, **kwargs)
    if result is NotImplemented:
        return result
    if result is None and all(role.kind == "written" for role in info.returns):
        result = info.pack([values[role.sources[0]] for role in info.returns])
    results = typed_results(op, impl, values, result)
    for tensor in leaves(results, torch.Tensor):
        if not tensor.ndim or tensor.shape[0] != size:
            raise ResultError(
                f"{op.name}: each result of the Vmap impl at {impl.location} must have the batch "
                f"of {size} as its first axis, but one has the shape {list(tensor.shape)}"
            )
    return functional_outputs(info, values, info.pack(results))


class Vmapped(Rule):
    """A Vmap impl in NumPy, as the functional form. `outputs` is empty if only it can tell."""

    key = "Vmap"
    impl_in_torch = None
    vector_count = 0

    def results(self, tensors: Any) -> list[Slot | None]:
        return leaves(self.outputs, Slot)

    def trace(self, values: Any, outputs: Any, vectors: Any, device: Device) -> Trace:
        size = next(itertools.compress(leaves(values, Like), self.flags)).shape[0]
        return trace_vmap(self.op, values, self.flags, size, device)

    def run(self, tensors: Tensors, device: Device) -> Tensors:
        op = self.op
        values = checked(op, in_numpy(self.filled(tensors)[0]), Tensor)

        def element(*own: Tensor) -> list[Tensor]:
            given = replaced(values, own, Tensor) + [None] * op.schema.is_mutable
            return leaves(call(op.functional, *given), Tensor)

        return vmap(element, tuple(0 if flag else None for flag in self.flags))(*tensors)  # type: ignore[no-any-return]
