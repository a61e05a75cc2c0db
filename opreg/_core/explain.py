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


def explain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """`args` and `kwargs` are bound. Runs `when` predicates, and no kernel."""
    device, why = _device(op, args, kwargs)
    tensors = tensor_arguments(op.schema, args, kwargs)
    lines = [f"defined at {op._location}", f"device: {device}, {why}"]
    if op._retired:
        lines.append(f"runs nothing: it {op._retired}")
    elif abstract := [a.name for a, t in tensors if getattr(t, "_buffer", t) is None]:
        lines.append(f"{abstract[0]!r} has no data, so no kernel runs")
        lines.append(f"shapes: {_first_of(op, 'Abstract', 'Composite')}")
    else:
        route = Route() if device is CPU else hooks.driver.route_of(op, device, args, kwargs)
        lines += _choice(op, device._key, args, kwargs, route)
    if any(getattr(tensor, "requires_grad", False) for _, tensor in tensors):
        lines.append(f"gradient: {_first_of(op, 'Autograd', 'Composite')}")
    return "\n  ".join([str(op.schema), *lines])


class Choice(NamedTuple):
    device: Device
    kernel: str


def choose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
    """In a word or two, what `explain` says at length."""
    tensors = [tensor for _, tensor in tensor_arguments(op.schema, args, kwargs)]
    if any(getattr(tensor, "_buffer", tensor) is None for tensor in tensors):
        return Choice(CPU, "Abstract")
    # A bare constant follows the others. Any real mix is for the call to refuse.
    devices = [device_of_value(tensor) or CPU for tensor in tensors]
    devices = devices or [v for v in (*args, *kwargs.values()) if isinstance(v, Device)]
    device = next((device for device in devices if device is not CPU), CPU)
    route = Route() if device is CPU else hooks.driver.route_of(op, device, args, kwargs)
    for impl in () if route.barred else op._impls.get(device._key, ()):
        if impl.when is None or impl.when(*args, **kwargs):
            return Choice(device, f"{device._key} {os.path.basename(impl.site.location)}".strip())
    if not route.has_own and op._impl("Composite") is not None:
        return Choice(device, "Composite")
    return Choice(device, "CPU fallback" if route.falls_back and not route.has_own else device._key)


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


def _named(impl: Impl) -> str:
    name = getattr(impl.fn, "__name__", type(impl.fn).__name__)
    return f"the {impl.key} kernel {name} registered at {impl.location}"


def _first_of(op: Op, *keys: str) -> str:
    for key in keys:
        if impl := op._impl(key):
            return f"from {_named(impl)}"
    return f"there is no {' and no '.join(keys)} impl"


def _choice(
    op: Op, key: str, args: tuple[Any, ...], kwargs: dict[str, Any], route: Route
) -> list[str]:
    lines = []
    for impl in () if route.barred else op._impls.get(key, ()):
        predicate = getattr(impl.when, "__name__", "predicate")
        if impl.when is not None and not impl.when(*args, **kwargs):
            lines.append(f"skips {_named(impl)}: its `when` ({predicate}) is false")
            continue
        why = f"its `when` ({predicate}) is true" if impl.when else "it takes every call"
        lines.append(f"runs {_named(impl)}: {why}")
        if impl.contiguous or (isinstance(impl.fn, KernelBase) and not impl.fn.strided):
            lines += [
                f"copies {argument.name!r} to C order{' and back' * argument.is_mutable}"
                for argument, tensor in tensor_arguments(op.schema, args, kwargs)
                if not buffer_ops(key).is_contiguous(tensor)
            ]
        return lines
    lack = f"no {key} kernel takes this call" if lines else f"there is no {key} kernel"
    lack = route.barred or lack
    if route.has_own:
        return [*lines, f"runs the {key} backend's own kernel: {lack}"]
    if composite := op._impl("Composite"):
        rest = ["falls back to the CPU for what the device lacks of that"] * route.falls_back
        return [*lines, f"runs {_named(composite)}: {lack}", *rest]
    if route.falls_back and (on_host := op._impl("CPU")):
        return [*lines, f"falls back to {_named(on_host)}: {lack}, and cpu_fallback is set"]
    return [*lines, f"runs nothing: {lack}, and there is no Composite"]
