"""The way in from the core: the calls that C++ leaves to Python, and changes to the registry."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from opreg._context import context
from opreg._core import Op, Tensor, hooks, registry
from opreg._core.memory.views import follow_array
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.signatures import OpenSchema
from opreg._core.stack import current_stack, current_tracer
from opreg._errors import CallError, UnsupportedError
from opreg._ops.functional_forms import apply_form
from opreg.torch import _eager, _private, _routes, _rules
from opreg.torch._adapters import adapt
from opreg.torch._adopt import forwarded
from opreg.torch._autocast import call_cast, rules_in_force
from opreg.torch._bridge import bridge_of, foreign_keys
from opreg.torch._custom_op import lend_name
from opreg.torch._dynamo import too_large, trace_ops
from opreg.torch._explain import explain
from opreg.torch._exporting import watch_effects
from opreg.torch._fakes import has_own_fake
from opreg.torch._func import call_transformed, has_other_rule
from opreg.torch._kernels import run
from opreg.torch._lowered import has_numpy_composite
from opreg.torch._packed import define_packed, packed_of
from opreg.torch._primitives import is_transformed
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import is_recording, is_traced, is_watched
from opreg.torch._values import bind, call_with, checked, in_torch, refuse_other_arrays


class Hooks:
    """What the core calls."""

    adapt = staticmethod(adapt)
    effect_in = staticmethod(_rules.effect_in)
    is_nonlinear = staticmethod(_rules.is_nonlinear)

    def follow(self, op: Op) -> None:
        """Told of each op that comes into force or retires, and of each change to its impls."""
        bridge = vars(op).get("_bridge")
        if op._retired:
            if bridge is not None:
                vars(op).pop("_bridge").remove()
        elif bridge is None and _is_announced(op):
            # Ahead of any call, as `torch.export.load` looks ops up by name.
            lend_name(bridge_of(op))
            with contextlib.suppress(UnsupportedError):
                define_packed(op)

    def takes_generator(self, op: Op, value: object) -> bool:
        kernel = op._impl("CPU") or op._impl("CUDA")
        return isinstance(value, torch.Generator) and bool(kernel and kernel.origin)

    def versions(self, objects: list[Any]) -> list[int]:
        tensors = [each for each in objects if isinstance(each, torch.Tensor)]
        return [_private.version_of(tensor) for tensor in tensors if not tensor.is_inference()]

    def explain(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Nothing for a call that has no torch value."""
        return explain(op, args, kwargs) if leaves((args, kwargs), _routes.TORCH_VALUES) else ""

    def other_name(self, op: Op) -> str:
        """That of its torch op, if that is not its own."""
        target = getattr(vars(op).get("_bridge"), "target", None)
        is_own = target is None or op._is_ours or target.name() == op.name
        return "" if is_own else f"torch.ops.{target}"


def _is_announced(op: Op) -> bool:
    is_users = not (op._is_ours or op.name.startswith("opreg::") or "_adopted" in vars(op))
    return is_users and registry.OPS.get(op.name) is op and type(op.schema) is not OpenSchema


def install() -> None:
    _routes.install(call)
    trace_ops()
    watch_effects(lambda op, values: _dispatch(op, values, []))
    with registry.lock:
        hooks.torch = Hooks()
        for op in registry.all_ops():
            hooks.torch.follow(op)
    _rules.define_ops()


def _is_numpy_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Of an op in torch, which gives torch tensors unless it has opreg's arrays or callers."""
    given = [*args, *kwargs.values()]
    given += [item for value in given if isinstance(value, (list, tuple)) for item in value]
    if any(isinstance(value, _routes.TORCH_VALUES) for value in given) or leaves(
        given, _routes.TORCH_VALUES
    ):
        return False
    has_arrays = leaves(given, (np.ndarray, Tensor)) or any(hasattr(v, "__dlpack__") for v in given)
    return bool(has_arrays) or current_tracer() is not None or context.get().device is not None


@_private.untraced
def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op._arrays == "torch" and _is_numpy_call(args, kwargs):
        return NotImplemented
    if isinstance(op, _private.CustomOpDef) and not op._retired and not _fits(op, args, kwargs):
        return bridge_of(op).target(*args, **kwargs)  # PyTorch converts more, or says why not.
    info, values = info_of(op), bind(op, args, kwargs)
    if leaves(values, torch.fx.Proxy):
        return _in_fx(op, values)
    # An exported program holds the call as it was made, and casts when it runs, as ATen's do.
    if (rules := rules_in_force(op, values)) and not _private.is_pre_dispatching():
        return call_cast(op, values, rules, call_with)
    refuse_other_arrays(op, info, values)
    if not _private.in_functorch():  # One that has outlived its transform has no memory.
        values = map_leaves(_private.unwrap_if_dead, values, torch.Tensor)
    if op._original is not None and values[-1] is None:
        return info.pack(apply_form(op._original, values[:-1], None, torch.clone, follow_array))
    tensors = torch_tensors(values, info.tensor_at)
    if (target := forwarded(op)) is not None and current_tracer() is None:
        top: Any = current_stack()
        if top is None or is_traced(tensors):
            return target(*args, **kwargs)
        # One of opreg's modes, whose own call of the op comes here again.
        return top.dispatch(op, *info.split(in_torch(op, checked(op, values))))
    if is_transformed(tensors) and current_tracer() is None and not _must_show(op, values, tensors):
        return call_transformed(op, values)
    values = checked(op, values)
    if _needs_dispatcher(op, tensors) and current_tracer() is None:
        result = _dispatch(op, values, tensors)
        if result is not NotImplemented:
            return result
    with (
        _private.profiled(op.name, tensors) if _private.is_profiling() else contextlib.nullcontext()
    ):
        return _eager.call(op, values, tensors, run)


def _fits(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        values = bind(op, args, kwargs)
        if not leaves(values, torch.fx.Proxy):
            checked(op, values)
    except CallError:
        return False
    return True


def _must_show(op: Op, values: list[Any], tensors: list[torch.Tensor]) -> bool:
    """Whether another must see the call of the torch op before torch.func does, as export must."""
    bridge = vars(op).get("_bridge")
    if bridge is None or bridge.target is None:
        return False
    if _private.has_function_mode() or torch.overrides.has_torch_function(tensors):
        return bool(tensors) and _private.in_functorch() and bridge.takes(values, False, True)
    return has_other_rule(bridge.target)


def _needs_dispatcher(op: Op, tensors: list[torch.Tensor]) -> bool:
    if is_watched() or is_traced(tensors) or torch.overrides.has_torch_function(tensors):
        return True
    if any(map(_private.is_legacy_batched, tensors)):  # PyTorch loops over such a batch.
        return True
    if not tensors and _private.has_function_mode():
        return True
    foreign = foreign_keys(vars(op)["_bridge"]) if "_bridge" in vars(op) else set()
    casts = _private.is_autocasting() and any(key.startswith("Autocast") for key in foreign)
    return casts or _routes.is_overridden(foreign)


def _dispatch(op: Op, values: list[Any], tensors: list[torch.Tensor]) -> Any:
    """The call by a torch op. NotImplemented if there is none for it, and it can do without."""
    bridge, info = bridge_of(op), info_of(op)
    opened = _eager.open_composite(op, values, tensors) if _opens_ahead(op) else NotImplemented
    if opened is not NotImplemented:
        return opened
    is_recorded = is_recording()
    loses_view = info.has_views and is_recorded and not isinstance(op, _private.CustomOpDef)
    try:
        if name := bridge.too_large(values):
            raise UnsupportedError(too_large(op.name, name))
        takes = bridge.takes(values, is_recorded, has_own_fake(op)) and not loses_view
        form = bridge if takes else packed_of(op)
    except UnsupportedError:
        if is_traced(tensors):
            raise
        return NotImplemented
    return form.call(values)


def _opens_ahead(op: Op) -> bool:
    """Whether the torch op would hide its Composite from a mode."""
    is_hidden = torch.is_inference_mode_enabled()
    may_open = is_hidden and has_numpy_composite(op) and not torch.compiler.is_exporting()
    return may_open and not foreign_keys(bridge_of(op))


def _in_fx(op: Op, values: list[Any]) -> Any:
    """`torch.fx.symbolic_trace`, whose values stand for anything."""
    bridge = bridge_of(op)
    coded = [None if isinstance(value, torch.fx.Proxy) else value for value in values]
    if not bridge.takes(coded, False, True):
        raise UnsupportedError(
            f"torch.fx.symbolic_trace cannot hold this call of {op.name}, as "
            f"{bridge.problem or 'an argument is no value of PyTorch'}. Use torch.export."
        )
    return bridge.call(values)
