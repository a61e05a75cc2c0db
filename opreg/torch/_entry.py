"""The two ways in: from the call path when it meets a torch value, and from Dynamo."""

from __future__ import annotations

import contextlib
from typing import Any, Final, NoReturn

import numpy as np
import torch
from torch.autograd import forward_ad

from opreg._C import set_foreign_handler
from opreg._context import context
from opreg._core import Op, Tensor, registry
from opreg._core.memory.views import follow_array
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.stack import grad_enabled, setting
from opreg._errors import CallError, UnsupportedError
from opreg._ops.functional_forms import apply_form
from opreg.torch import _eager
from opreg.torch._arrays import from_array, to_array
from opreg.torch._fingerprints import fingerprint
from opreg.torch._forwards import follow_forwards
from opreg.torch._gradients import differentiate
from opreg.torch._guards import guard_overlaps
from opreg.torch._kernels import bound, refuse_other_arrays, torch_tensors
from opreg.torch._library import bridge_of
from opreg.torch._signatures import Binder
from opreg.torch._tracing import PLAIN, is_traced, is_watched, transforms_of, untraced

_FOREIGN: Final = (torch.Tensor, torch.dtype, torch.device)
_SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ARRAYS: Final = (torch.Tensor, np.ndarray, np.generic, Tensor, *_SYMBOLIC)


def install() -> None:
    for kind in (*_FOREIGN, *_SYMBOLIC):
        set_foreign_handler(kind, call)
    native: Any = Op.__call__
    torch.compiler.substitute_in_graph(native, skip_signature_check=True)(_call_in_graph)
    with registry.lock:
        registry.watchers.append(_announce)
        for op in registry.all_ops():
            _announce(op)


def _announce(op: Op) -> None:
    """Defines the torch op ahead of any call, as `torch.export.load` looks it up by name."""
    if not op._builtin:
        # The first traced call gets this error, or PyTorch's about a name that it cannot parse.
        with contextlib.suppress(UnsupportedError, RuntimeError):
            bridge_of(op)


@untraced
def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _call_plain(op, args, kwargs)
    if result is not NotImplemented:
        return result
    info = info_of(op)
    values = _binder(op).bind(args, kwargs)
    if values is None:
        _refuse_binding(op, args, kwargs)
    refuse_other_arrays(op, info, values)
    if op._original is not None and values[-1] is None:
        return info.pack(apply_form(op._original, values[:-1], None, torch.clone, follow_array))
    tensors = torch_tensors(values, info.tensor_at)
    if is_traced(tensors):
        bound(op, map_leaves(lambda value: value.node.pytype(), values, _SYMBOLIC), torch.Tensor)
        try:
            bridge = bridge_of(op)
        except UnsupportedError:
            if is_traced(tensors, by_any_mode=False):
                raise
        else:
            if info.written_at and (transforms := transforms_of(tensors)):
                return bridge.write_under(transforms, values)
            return bridge.call(values)
    return _eager.call(op, info, values, tensors)


def _call_plain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The common call, in few steps: CPU tensors and plain values in, and fresh tensors out."""
    binder = op._derived.get("torch binder") or _binder(op)
    if not binder.is_plain or is_watched() or context.get().stack is not None:
        return NotImplemented
    given = (args, kwargs) if kwargs else args
    tensors = leaves(given, _ARRAYS)
    needs_grad = False
    for tensor in tensors:
        if type(tensor) not in PLAIN or not tensor.is_cpu:
            return NotImplemented
        needs_grad = needs_grad or tensor.requires_grad
    if not tensors or forward_ad._current_level >= 0:
        return NotImplemented
    for i in binder.number_at:
        if i < len(args) and type(args[i]) in PLAIN:
            return NotImplemented
    arrays = map_leaves(to_array, given, torch.Tensor)
    if leaves(arrays, _FOREIGN):
        return NotImplemented

    def compute() -> Any:
        with setting(grad_enabled, None):
            result = op(*arrays[0], **arrays[1]) if kwargs else op(*arrays)
        return map_leaves(from_array, result, np.ndarray)

    if not (needs_grad and torch.is_grad_enabled()):
        return compute()
    values = binder.bind(args, kwargs)
    if values is None or op.effectful or len(op.schema.returns) != 1:
        return NotImplemented
    return differentiate(op, values, lambda: [compute()])[0]


def _binder(op: Op) -> Binder:
    if "torch binder" not in op._derived:
        op._derived["torch binder"] = Binder(op)
    return op._derived["torch binder"]  # type: ignore[no-any-return]


def _refuse_binding(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    op._bind(*args, **kwargs)  # It says what is wrong, before it looks at any type.
    raise CallError(f"{op.name}: the arguments do not fit {op.schema}")


def _call_in_graph(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """What Dynamo traces in place of an op's call, which is C++ to it."""
    refusal = _prepare(op)
    if not refusal:
        # Reading these makes Dynamo guard on them, and a change to the op removes them.
        binder = op._derived["torch binder"]
        bridge = op._derived["torch export" if torch.compiler.is_exporting() else "torch compile"]
        values = binder.bind(args, kwargs)
        refusal = _refusal_of(binder, bridge, values)
        if not refusal:
            return bridge.call(values)
    torch._dynamo.graph_break(msg=refusal)
    return _call_outside(op, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(op: Op) -> str:
    """Why Dynamo cannot trace this op, or nothing once all that it needs is there."""
    if op._retired:
        return f"{op.name} {op._retired}"
    try:
        _binder(op)
        op._derived["torch export"] = bridge_of(op)
        op._derived["torch compile"] = bridge_of(op, fingerprint(op))
    except UnsupportedError as error:
        return str(error)
    if not torch.compiler.is_exporting():
        guard_overlaps()
    if torch.is_grad_enabled():  # A backward from PyTorch's cache on disk is never traced.
        follow_forwards(op)
    return ""


def _refusal_of(binder: Binder, bridge: Any, values: list[Any] | None) -> str:
    if values is None:
        return f"{binder.name}: the arguments do not fit its schema."
    has_torch = not any(dtype is None for dtype in bridge.signature.numbers)
    for i, value in enumerate(values):
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if i in binder.tensor_at and not (item is None or isinstance(item, torch.Tensor)):
                return f"{binder.name}: argument '{binder.names[i]}' is no torch tensor."
            if isinstance(item, (torch.Tensor, torch.dtype, torch.device)):
                has_torch = has_torch or item is not binder.defaults[i]
    return "" if has_torch else f"{binder.name} returns NumPy arrays here. Pass it a torch.device."


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)
