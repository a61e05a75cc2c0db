"""The way of a call that is more than a kernel on bare arrays: see "The interpreter stack"."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opreg._C import call_plain, unwatched
from opreg._core import hooks
from opreg._core.abstract_eval import call_abstract
from opreg._core.call_errors import missing_kernel_error
from opreg._core.describe import describe
from opreg._core.device import CPU, Device
from opreg._core.eval import as_opreg_error, run, wrap_result
from opreg._core.memory.views import is_writeable, root_of
from opreg._core.modes import innermost_mode
from opreg._core.reachable import may_hide_gradient
from opreg._core.results import wrap_bare, wrap_typed
from opreg._core.schema_info import (
    SchemaInfo,
    info_of,
    leaves,
    map_arguments,
    map_tensors,
    tensors_at,
    tensors_in,
)
from opreg._core.stack import (
    State,
    Transform,
    call_device,
    grad_enabled,
    interpreter,
    live_transform,
    setting,
)
from opreg._core.tensor import Tensor, leaked, needs_grad
from opreg._errors import CallError, ConversionError, GradientError, ReadOnlyError
from opreg._symbolic import Sym

if TYPE_CHECKING:
    from opreg._core.op import Op


def dispatch(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes a bound call from the C++ call path. Bare arrays in give bare arrays out."""
    state = interpreter.get()
    transform = None
    if state is not None:
        if state.modes and (found := innermost_mode(state)) is not None:
            return _through_mode(found, op, args, kwargs)
        transform = live_transform(state.transform)
    return below_modes(op, args, kwargs, transform)


def below_modes(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], transform: Transform | None
) -> Any:
    info = info_of(op)
    values = info.join(args, kwargs)
    if op._retired:
        raise missing_kernel_error(op, None)
    if info.has_others and not op._builtin:
        _refuse_hidden_tensors(op, info, values)
    if transform is not None or (args and type(args[0]) is Tensor) or tensors_in(values):
        return route(op, info, values, transform)
    return map_tensors(_bare_again, route(op, info, values, None))


def call(op: Op, *args: Any) -> Any:
    """Calls a built-in op with all its arguments, unchecked, and gives Tensors."""
    state = interpreter.get()
    if state is None:
        if op._has_closure and may_hide_gradient(op):
            return route(op, info_of(op), list(args), None)
        try:
            result = call_plain(op, args)
        except (ValueError, IndexError, TypeError) as error:
            raise as_opreg_error(op, error) from error.__cause__
        return route(op, info_of(op), list(args), None) if result is NotImplemented else result
    if state.modes and (found := innermost_mode(state)) is not None:
        info = info_of(op)
        values = list(args)
        # Bare arguments are wrapped first, or a view of one would lose its link.
        for i in info.tensor_at:
            values[i] = wrap_typed(values[i], info.types[i], wrap_bare)
        result = _through_mode(found, op, *info.split(values))
        return _wrap_results(op, info, result, _device_of(op, info, values, []))
    return route(op, info_of(op), list(args), live_transform(state.transform))


def route(op: Op, info: SchemaInfo, values: list[Any], transform: Transform | None) -> Any:
    """The part of a call below the modes. It may change `values`."""
    tensors = []
    for i in info.tensor_at:
        value = values[i]
        if type(value) is Tensor:
            tensors.append(value)
        elif value is not None:
            value = values[i] = wrap_typed(value, info.types[i], wrap_bare)
            tensors += tensors_in(value)
    device = tensors[0]._device if tensors else _device_of(op, info, values, tensors)
    for tensor in tensors:
        if tensor._owner is not transform or tensor._device is not device:
            device = _admit(op, info, values, tensors, transform)
            break
    else:
        if tensors and tensors[0]._bare and call_device.get() not in (None, device):
            device = _admit(op, info, values, tensors, transform)  # Constants follow an impl.
    if info.written_at:
        _prepare_writes(op, info, values, transform)
    elif info.has_views and True in [t._scalar for t in tensors]:
        # A NumPy scalar has no memory to share: what it gives is a view of a new array.
        values = map_arguments(lambda t: hooks.copy(t) if t._scalar else t, info, values)
        tensors = tensors_at(values, info.tensor_at)
    for tensor in tensors:
        if tensor._edge is not None or (
            tensor._base is not None and root_of(tensor)._edge is not None
        ):
            if grad_enabled.get():
                return hooks.record(op, info, values, tensors, device, transform)
            break
    # A Composite that runs in place of a kernel is on the tape by itself.
    is_opaque = op._has_closure and (info.written_at or device._key in op._impls)
    if is_opaque and transform is None and may_hide_gradient(op):
        return hooks.record(op, info, values, tensors, device, transform)
    return compute(op, info, values, tensors, device, transform)


def compute(
    op: Op,
    info: SchemaInfo,
    values: list[Any],
    tensors: list[Tensor],
    device: Device,
    transform: Transform | None,
) -> Any:
    """The part of a call below the tape."""
    if transform is not None:
        if op._builtin:
            return transform.call(op, info, values, device)
        return unwatched(values, transform.call, op, info, values, device)
    for tensor in tensors:
        if tensor._buffer is None:
            return call_abstract(op, info, values, device)
    if info.has_others and leaves(values, Sym):
        return call_abstract(op, info, values, device)
    return run(op, info, values, device)


def number_of(tensor: Tensor) -> Any:
    """The number in a 0-d Tensor that was passed for a numeric argument."""
    if tensor.shape:
        raise CallError(f"only a 0-d Tensor can stand for a number, but got {describe(tensor)}")
    if grad_enabled.get() and needs_grad(tensor):
        raise ConversionError(
            "a Tensor that needs a gradient was passed for a number, which has none. Declare that "
            "argument as Tensor, or detach() it."
        )
    return tensor.item()


def default_device() -> Device:
    """Where a factory puts its result: the CPU, but for an impl, which follows its call."""
    return call_device.get() or CPU


def constant(array: Any, device: Device | None) -> Tensor:
    """A bare array as a Tensor on `device`, for reading. With None, it follows the call."""
    tensor = wrap_bare(array)
    if device is None:
        return tensor
    transform = live_transform(state.transform) if (state := interpreter.get()) else None
    return _place(tensor, device, transform, abstract=False)


def _through_mode(
    found: tuple[Any, State | None], op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    mode, outer = found
    with setting(interpreter, outer):
        return mode.dispatch(op, args, kwargs)


def _wrap_results(op: Op, info: SchemaInfo, result: Any, device: Device) -> Any:
    """A factory, or a mode, may answer with bare arrays."""

    def as_tensor(value: Any) -> Tensor:
        return value if type(value) is Tensor else wrap_result(value, device)

    pairs = zip(info.unpack(result), op.schema.returns, strict=True)
    return info.pack([wrap_typed(value, r.type, as_tensor) for value, r in pairs])


def _bare_again(tensor: Tensor) -> Any:
    if tensor._buffer is None or needs_grad(tensor):
        return tensor
    return tensor._buffer if tensor._device is CPU else hooks.buffer_of(tensor)


def _device_of(op: Op, info: SchemaInfo, values: list[Any], tensors: list[Tensor]) -> Device:
    """The device of a call's tensor arguments, else of a Device argument, else the default."""
    here = call_device.get()
    found = None
    for tensor in tensors:
        if _follows(op, tensor, here):
            continue
        if found is not None and tensor._device != found:
            raise _mixed_devices(op, info, values)
        found = tensor._device
    if found is None:
        found = next((values[i] for i in info.device_at if values[i] is not None), None)
        if tensors and info.device_at:
            found = None
    return found or here or CPU


def _follows(op: Op, tensor: Tensor, here: Device | None) -> bool:
    """Whether this is a bare constant that goes to the device of the call."""
    if not tensor._bare or tensor._device is not CPU:
        return False
    return here is not None or (op._builtin and not tensor.shape)


def _admit(
    op: Op, info: SchemaInfo, values: list[Any], tensors: list[Tensor], transform: Transform | None
) -> Device:
    """Brings each Tensor to the call's device and transform, in `values` and in `tensors`."""
    device = _device_of(op, info, values, tensors)
    abstract = any(t._buffer is None for t in tensors)
    for i in info.written_at:
        for tensor in tensors_in(values[i]):
            if tensor._device != device:
                raise _mixed_devices(op, info, values)
    values[:] = map_arguments(lambda t: _place(t, device, transform, abstract), info, values)
    tensors[:] = tensors_at(values, info.tensor_at)
    return device


def _place(tensor: Tensor, device: Device, transform: Transform | None, abstract: bool) -> Tensor:
    if tensor._unsaved is not None:
        raise GradientError(tensor._unsaved)
    owner = tensor._owner
    if owner is not None and owner is not transform and (transform is None or owner.closed):
        raise leaked(tensor)
    if transform is not None:
        return tensor if owner is transform else transform.lift(tensor, device)
    if tensor._device == device or abstract:
        return tensor
    return hooks.transfer(tensor, device)


def _prepare_writes(
    op: Op, info: SchemaInfo, values: list[Any], transform: Transform | None
) -> None:
    for i in info.written_at:
        for tensor in tensors_in(values[i]):
            if transform is not None:
                transform.prepare_write(tensor, op)
            if not is_writeable(tensor):
                what = "an immutable scalar" if tensor._scalar else "read-only"
                raise ReadOnlyError(
                    f"{op.name}: argument {info.names[i]!r} is written, but this "
                    f"{describe(tensor)} is {what}. Write to a copy of it."
                )
            if op._builtin and root_of(tensor)._bare and grad_enabled.get():
                _refuse_lost_gradient(op, info, values)


def _refuse_lost_gradient(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    if any(map(needs_grad, tensors_at(values, info.tensor_at))):
        raise ConversionError(
            f"{op.name}: a Tensor that needs a gradient cannot be written into a bare array. Make "
            "that array with np.zeros_like(x), or wrap it with opreg.numpy.asarray(bare)."
        )


def _refuse_hidden_tensors(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    for i, value in enumerate(values):
        if isinstance(value, (Tensor, list, tuple, dict)) and i not in info.tensor_at:
            try:
                hidden = tensors_in(value)
            except RecursionError:
                raise CallError(f"{op.name}: argument {i} contains itself") from None
            if hidden:
                name = info.names[i] if i < len(info.names) else "..."
                raise CallError(
                    f"{op.name}: argument {name!r} holds a Tensor, which its type hides from "
                    "gradients and capture. Declare it as Tensor or Tensor[] in the schema."
                )


def _mixed_devices(op: Op, info: SchemaInfo, values: list[Any]) -> CallError:
    places = ", ".join(
        f"{info.names[i]!r} on {tensor._device}"
        for i in info.tensor_at
        for tensor in tensors_in(values[i])
    )
    return CallError(f"{op.name}: the tensors must be on one device, but got {places}. Use .to().")
