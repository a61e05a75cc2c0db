"""What Dynamo traces in place of an op's call, which is C++ to it."""

from __future__ import annotations

from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of
from opreg._errors import UnsupportedError
from opreg.torch import _private
from opreg.torch._adopt import forwarded
from opreg.torch._bridge import Bridge, bridge_of
from opreg.torch._fakes import has_own_fake
from opreg.torch._forwards import follow_forwards
from opreg.torch._packed import Packed, packed_of
from opreg.torch._values import binder_of


def trace_ops() -> None:
    native: Any = Op.__call__
    torch.compiler.substitute_in_graph(native, skip_signature_check=True)(_call_in_graph)


def too_large(op: str, argument: str) -> str:
    return (
        f"{op}: argument '{argument}' does not fit PyTorch's 64-bit integers, so no graph can "
        "hold this call. Make it outside the compiled code, or pass the number in two parts."
    )


class _Traced:
    """All that a traced call needs of its op."""

    def __init__(self, op: Op) -> None:
        self.binder, self.is_in_torch = binder_of(op), op._arrays == "torch"
        self.has_own_fake, self.has_views = has_own_fake(op), info_of(op).has_views
        self.original, self.adopted = op._original, forwarded(op)
        self.bridge: Bridge | None = None
        self.packed: Packed | None = None
        self.problem = ""  # Why it has no packed form.
        if self.original is not None:
            info = info_of(self.original)
            self.written_at = info.written_at
            self.kept = tuple(role.kind != "written" for role in info.returns)
        elif self.adopted is None:
            self.bridge = bridge_of(op)
            try:
                self.packed = packed_of(op)
            except UnsupportedError as error:
                self.problem = str(error)
        returns = [str(result.type) for result in op.schema.returns]
        # Without a fake in torch, only the packed form knows what to make of other results.
        self.needs_packed = self.has_views or (self.packed is None and not self.has_own_fake)
        self.returns_arrays = not self.is_in_torch and any("Tensor" in type for type in returns)

    def refusal(self, values: list[Any] | None) -> str:
        binder = self.binder
        if values is None:
            return f"{binder.name}: the arguments do not fit its schema."
        has_torch = not self.returns_arrays
        for i, value in enumerate(values):
            for item in value if isinstance(value, (list, tuple)) else (value,):
                if i in binder.tensor_at and not (item is None or isinstance(item, torch.Tensor)):
                    return self.problem or (
                        f"{binder.name}: argument '{binder.names[i]}' is no torch tensor."
                    )
                if isinstance(item, (torch.Tensor, torch.dtype, torch.device)):
                    has_torch = has_torch or item is not binder.defaults[i]
        if not has_torch:
            return f"{binder.name} returns NumPy arrays here. Pass it a torch.device."
        if self.bridge is None:
            return ""
        if name := self.bridge.too_large(values):
            return too_large(binder.name, name)
        is_held = not self.needs_packed and self.bridge.takes(values, True, self.has_own_fake)
        return "" if is_held else self.problem

    def call(self, values: list[Any]) -> Any:
        cut, names = self.binder.positional, self.binder.names
        if self.original is not None:
            return self._functional(values[:-1], cut, names)
        if self.bridge is None:
            return self.adopted(
                *values[:cut], **{names[i]: values[i] for i in range(cut, len(names))}
            )
        if self.bridge.takes(values, True, self.has_own_fake):
            return self.bridge.call(values)
        return self.packed.call(values)  # type: ignore[union-attr]

    def _functional(self, values: list[Any], cut: int, names: tuple[str, ...]) -> Any:
        for i in self.written_at:
            values[i] = _cloned(values[i])
        keywords = {names[i]: values[i] for i in range(cut, len(values))}
        result = self.original(*values[:cut], **keywords)  # type: ignore[misc]
        results = [result] if len(self.kept) == 1 else result
        outputs = [results[i] for i in range(len(self.kept)) if self.kept[i]]
        outputs += [values[i] for i in self.written_at]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cloned(item) for item in value]
    return None if value is None else value.clone()


def _call_in_graph(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    refusal = _prepare(op)
    if not refusal:
        traced = op._derived["torch traced"]  # Dynamo guards on it, and a change removes it.
        values = traced.binder.bind(args, kwargs)
        refusal = traced.refusal(values)
        if not refusal:
            return traced.call(values)
    _private.graph_break(refusal)
    return _call_outside(op, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(op: Op) -> str:
    """Why Dynamo cannot trace this op, or nothing once all that it needs is there."""
    if op._retired:
        return f"{op.name} {op._retired}"
    if "torch traced" not in op._derived:
        op._derived["torch traced"] = _Traced(op)
    if torch.is_grad_enabled():  # A backward from PyTorch's cache on disk is never traced.
        follow_forwards(op)
    return ""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)
