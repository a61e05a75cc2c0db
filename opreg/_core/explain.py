"""Says in words which kernel a call gets, and why."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._C import KernelBase
from opreg._core import hooks
from opreg._core.buffers import buffer_ops
from opreg._core.call_errors import mix_error
from opreg._core.device import CPU, Device
from opreg._core.impls import Impl
from opreg._core.values import bound_values, device_of_value, tensor_arguments

if TYPE_CHECKING:
    from opreg._core.op import Op


class Route(NamedTuple):
    """What a device's backend adds to the choice of a kernel."""

    barred: str | None = None  # Why no kernel of the device can take the call.
    has_own: bool = False  # The backend has a kernel that is not in the registry.
    falls_back: bool = False


class Choice(NamedTuple):
    kernel: str  # In a word or two.
    reasons: list[str]
    impl: Impl | None = None  # If it is a registered kernel of the device.


def explain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """`args` and `kwargs` are bound. Runs `when` predicates, and no kernel."""
    device, why = _device(op, args, kwargs)
    lines = [f"defined at {op._location}", f"device: {device}, {why}"]
    if hooks.torch is not None and (name := hooks.torch.other_name(op)):
        lines.append(f"in PyTorch: {name}, as its own name is taken")
    _, reasons, impl = choose(op, device, args, kwargs)
    lines += reasons
    tensors = tensor_arguments(op.schema, args, kwargs)
    if impl and (impl.contiguous or (isinstance(impl.fn, KernelBase) and not impl.fn.strided)):
        lines += [
            f"copies {argument.name!r} to C order{' and back' * argument.is_mutable}"
            for argument, tensor in tensors
            if not buffer_ops(device._key).is_contiguous(tensor)
        ]
    if any(getattr(tensor, "requires_grad", False) for _, tensor in tensors):
        lines.append(f"gradient: {first_of(op, 'Autograd', 'Composite')}")
    if not op._builtin:
        roles = {"JVP": "tangents", "Vmap": "batching"}
        lines += [f"{what}: {first_of(op, key)}" for key, what in roles.items() if op._impl(key)]
    return "\n  ".join([str(op.schema), *lines])


def choose(op: Op, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
    """What a call on `device` runs, and why."""
    if op._retired:
        return Choice(device._key, [f"runs nothing: it {op._retired}"])
    for argument, tensor in tensor_arguments(op.schema, args, kwargs):
        if getattr(tensor, "_buffer", tensor) is None:
            why = f"{argument.name!r} has no data, so no kernel runs"
            return Choice("Abstract", [why, f"shapes: {first_of(op, 'Abstract', 'Composite')}"])
    route = Route() if device is CPU else hooks.driver.route_of(op, device, args, kwargs)
    return _choice(op, device._key, args, kwargs, route)


def _device(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Device, str]:
    tensors = tensor_arguments(op.schema, args, kwargs)
    devices = {device_of_value(tensor) or CPU for _, tensor in tensors}
    if len(devices) > 1:
        raise mix_error(op, args, kwargs)
    if devices:
        return devices.pop(), f"that of {tensors[0][0].name!r}"
    for argument, value in bound_values(op.schema, args, kwargs):
        if isinstance(value, Device):
            return value, f"given as {argument.name!r}"
    return CPU, "as no argument has one"


def named(impl: Impl) -> str:
    name = getattr(impl.fn, "__name__", type(impl.fn).__name__)
    return f"the {impl.key} kernel {name} registered at {impl.location}"


def options_of(op: Op) -> list[str]:
    """A line for each of `axes` and `autocast` that the definition has."""
    options = {"axes": op._axes, "autocast": op._autocast}
    return [f"{name}: {value}" for name, value in options.items() if value is not None]


def first_of(op: Op, *keys: str) -> str:
    for key in keys:
        if impl := op._impl(key):
            return "from its axes" if impl is op._axes_abstract else f"from {named(impl)}"
    return f"there is no {' and no '.join(keys)} impl"


def _choice(
    op: Op, key: str, args: tuple[Any, ...], kwargs: dict[str, Any], route: Route
) -> Choice:
    lines = []
    for impl in () if route.barred else op._impls.get(key, ()):
        predicate = getattr(impl.when, "__name__", "predicate")
        if impl.when is not None and not impl.when(*args, **kwargs):
            lines.append(f"skips {named(impl)}: its `when` ({predicate}) is false")
            continue
        why = f"its `when` ({predicate}) is true" if impl.when else "it takes every call"
        lines.append(f"runs {named(impl)}: {why}")
        return Choice(f"{key} {os.path.basename(impl.site.location)}".strip(), lines, impl)
    lack = f"no {key} kernel takes this call" if lines else f"there is no {key} kernel"
    lack = route.barred or lack
    if route.has_own:
        return Choice(key, [*lines, f"runs the {key} backend's own kernel: {lack}"])
    if composite := op._impl("Composite"):
        rest = ["falls back to the CPU for what the device lacks of that"] * route.falls_back
        return Choice("Composite", [*lines, f"runs {named(composite)}: {lack}", *rest])
    if route.falls_back and (on_host := op._impl("CPU")):
        why = f"falls back to {named(on_host)}: {lack}, and cpu_fallback is set"
        return Choice("CPU fallback", [*lines, why])
    return Choice(key, [*lines, f"runs nothing: {lack}, and there is no Composite"])
