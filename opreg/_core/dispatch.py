"""Gives a call to the top interpreter: see "The interpreter stack" in `interpreter.py`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from opreg._C import call_plain
from opreg._context import context
from opreg._core import hooks
from opreg._core.call_errors import as_opreg_error, missing_kernel_error
from opreg._core.describe import describe
from opreg._core.device import CPU, Device
from opreg._core.memory.views import is_writeable, root_of
from opreg._core.reachable import may_hide_gradient
from opreg._core.results import wrap_bare, wrap_result, wrap_typed
from opreg._core.schema_info import (
    SchemaInfo,
    info_of,
    map_arguments,
    map_leaves,
    map_tensors,
    tensors_at,
    tensors_in,
)
from opreg._core.stack import current_stack, current_tracer, grad_enabled
from opreg._core.tensor import Tensor, is_taped, leaked, needs_grad
from opreg._errors import CallError, ConversionError, GradientError, ReadOnlyError
from opreg._symbolic import Sym, SymInt

if TYPE_CHECKING:
    from opreg._core.interpreter import Interpreter, Tracer
    from opreg._core.op import Op


def dispatch(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes a bound call from the C++ call path. Bare arrays in give bare arrays out."""
    top: Any = context.get().stack and current_stack()
    if top is not None and top.takes_arrays:
        return top.dispatch(op, args, kwargs)
    info = info_of(op)
    return dispatch_to(top or hooks.tape, op, info, info.join(args, kwargs))


def dispatch_to(top: Interpreter, op: Op, info: SchemaInfo, values: list[Any]) -> Any:
    """`dispatch`, for an interpreter that is no mode."""
    if op._retired:
        raise missing_kernel_error(op, None)
    if info.has_others and not op._builtin:
        _refuse_hidden_tensors(op, info, values)
        for at, kind in info.reals:
            values[at] = map_leaves(partial(_widened, op, kind), values[at], Sym)
    if top.tracer is not None or (values and type(values[0]) is Tensor) or tensors_in(values):
        return bind(top, op, info, values)
    return map_tensors(_bare_again, bind(top, op, info, values))


def _widened(op: Op, kind: type, number: Any) -> Any:
    """As the call path converts a Python number, since a Composite promotes by its type."""
    if kind is complex and "Composite" in op._impls:
        return complex(float(number))  # No symbol is complex, so this pins it.
    return number * 1.0 if isinstance(number, SymInt) else number


def call(op: Op, *args: Any) -> Any:
    """Calls an op with all its arguments in schema order, unchecked, and gives Tensors."""
    top = context.get().stack
    if top is None:
        if op._has_closure and may_hide_gradient(op):
            return bind(hooks.tape, op, info_of(op), list(args))
        try:
            result = call_plain(op, args)
        except (ValueError, IndexError, TypeError) as error:
            raise as_opreg_error(op, error) from error.__cause__
        return bind(hooks.tape, op, info_of(op), list(args)) if result is NotImplemented else result
    if top.tracer is None or top.tracer.closed or top.closed:  # Else it is current as it is.
        top = current_stack() or hooks.tape
    info, values = info_of(op), list(args)
    if not top.takes_arrays:
        return bind(top, op, info, values)
    # Bare arguments are wrapped first, or a view of one would lose its link.
    for i in info.tensor_at:
        values[i] = wrap_typed(values[i], info.types[i], wrap_bare)
    device = _device_of(op, info, values, [])
    return _wrap_results(op, info, top.process(op, info, values, device), device)


def bind(top: Interpreter, op: Op, info: SchemaInfo, values: list[Any]) -> Any:
    """Brings the arguments to one device and to the tracer of `top`, which then gets the call.

    It may change `values`.
    """
    tracer = top.tracer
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
        if tensor._owner is not tracer or tensor._device is not device:
            device = _admit(op, info, values, tensors, tracer)
            break
    else:
        if tensors and tensors[0]._bare and context.get().device not in (None, device):
            device = _admit(op, info, values, tensors, tracer)  # An impl's constants follow it.
    if info.written_at:
        _prepare_writes(op, info, values, tracer)
    elif info.has_views and True in [t._scalar for t in tensors]:
        # A NumPy scalar has no memory to share: what it gives is a view of a new array.
        values = map_arguments(lambda t: hooks.copy(t) if t._scalar else t, info, values)
    return top.process(op, info, values, device)


def number_of(tensor: Tensor) -> Any:
    """The number in a 0-d Tensor that was passed for a numeric argument."""
    if tensor.shape:
        raise CallError(f"only a 0-d Tensor can stand for a number, but got {describe(tensor)}")
    if is_taped(tensor):
        raise ConversionError(
            "a Tensor that needs a gradient was passed for a number, which has none. Declare that "
            "argument as Tensor, or detach() it."
        )
    return tensor.item()


def default_device() -> Device:
    """Where a factory puts its result: inside an impl the device of that call, else the CPU."""
    return context.get().device or CPU


def constant(array: Any, device: Device | None) -> Tensor:
    """A bare array as a Tensor on `device`, for reading. With None, it follows the call."""
    tensor = wrap_bare(array)
    if device is None:
        return tensor
    return _place(tensor, device, current_tracer(), abstract=False)


def _wrap_results(op: Op, info: SchemaInfo, result: Any, device: Device) -> Any:
    """A factory, or a mode, may answer with bare arrays."""

    def as_tensor(value: Any) -> Tensor:
        return value if type(value) is Tensor else wrap_result(value, device)

    pairs = zip(info.unpack(result), op.schema.returns, strict=True)
    return info.pack([wrap_typed(value, r.type, as_tensor) for value, r in pairs])


def _bare_again(tensor: Tensor) -> Any:
    if tensor._buffer is None or needs_grad(tensor):
        return tensor
    return tensor._buffer if tensor._device is CPU else hooks.driver.buffer_of(tensor)


def _device_of(op: Op, info: SchemaInfo, values: list[Any], tensors: list[Tensor]) -> Device:
    """The device of a call's tensor arguments, else of a Device argument, else the default."""
    here = context.get().device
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
    op: Op, info: SchemaInfo, values: list[Any], tensors: list[Tensor], tracer: Tracer | None
) -> Device:
    """Brings each Tensor to the call's device and tracer, in `values` and in `tensors`."""
    device = _device_of(op, info, values, tensors)
    abstract = any(t._buffer is None for t in tensors)
    for i in info.written_at:
        for tensor in tensors_in(values[i]):
            if tensor._device != device:
                raise _mixed_devices(op, info, values)
    values[:] = map_arguments(lambda t: _place(t, device, tracer, abstract), info, values)
    tensors[:] = tensors_at(values, info.tensor_at)
    return device


def _place(tensor: Tensor, device: Device, tracer: Tracer | None, abstract: bool) -> Tensor:
    if tensor._unsaved is not None:
        raise GradientError(tensor._unsaved)
    owner = tensor._owner
    if owner is not None and owner is not tracer and (tracer is None or owner.closed):
        raise leaked(tensor)
    if tracer is not None:
        return tensor if owner is tracer else tracer.lift(tensor, device)
    if tensor._device == device or abstract:
        return tensor
    return hooks.driver.transfer(tensor, device)


def _prepare_writes(op: Op, info: SchemaInfo, values: list[Any], tracer: Tracer | None) -> None:
    for i in info.written_at:
        for tensor in tensors_in(values[i]):
            if tracer is not None:
                tracer.prepare_write(tensor, op)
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
