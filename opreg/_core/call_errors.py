"""The error messages of the call path. Each function returns the exception, and C++ raises it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from opreg._core.device import CPU, Device, device_of_buffer
from opreg._core.values import (
    describe,
    device_of_value,
    package_of,
    sources_of,
    tensor_arguments,
)
from opreg._core.wrong_arrays import bridge_for, returned_torch, wrong_generator
from opreg._errors import (
    AxisError,
    CallError,
    DeviceError,
    IndexingError,
    MissingKernelError,
    OpregError,
    ReadOnlyError,
    ResultError,
    ShapeError,
)
from opreg._schema import Type

if TYPE_CHECKING:
    from opreg._core.op import Op

_WANTED: Final = {
    "Tensor": "a Tensor",
    **dict.fromkeys(["int", "SymInt", "DeviceIndex"], "an int"),
    **dict.fromkeys(["bool", "SymBool"], "a bool"),
    "float": "a float",
    "complex": "a complex number",
    "Scalar": "a number",
    "str": "a str",
    "ScalarType": "a NumPy dtype",
    "Device": "a Device or its name",
    "Generator": "a Generator",
}


def is_masked(value: object) -> bool:
    masked = sys.modules.get("numpy.ma")  # Slow to import, and in use if there is such an array.
    return masked is not None and isinstance(value, masked.MaskedArray)


def suggestion(name: str, known: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _call_error(op: Op, problem: str, kind: type[CallError] = CallError) -> CallError:
    return kind(f"{op.name}: {problem}\n  schema: {op.schema}")


def _result_error(op: Op, key: str, problem: str) -> ResultError:
    places = " or ".join(impl.location for impl in op._impls.get(key, ()))
    kernel = f"\n  kernel: {places}" if places else ""
    return ResultError(f"{op.name}: {problem}\n  schema: {op.schema}{kernel}")


def binding_error(op: Op, nargs: int, keywords: tuple[str, ...] | None) -> CallError:
    arguments = op.schema.arguments
    names = [argument.name for argument in arguments]
    positional = sum(not argument.kwarg_only for argument in arguments)
    if nargs > positional and not op.schema.is_vararg:
        problem = (
            f"takes {positional} positional argument{'s' * (positional != 1)}, but got {nargs}."
        )
        if names[positional:]:
            problem += f" Pass {', '.join(map(repr, names[positional:]))} by keyword."
        return _call_error(op, problem)
    given = names[: min(nargs, positional)]
    for keyword in keywords or ():
        if keyword not in names:
            return _call_error(op, f"has no argument {keyword!r}.{suggestion(keyword, names)}")
        if keyword in given:
            return _call_error(op, f"got argument {keyword!r} twice.")
        given.append(keyword)
    missing = [a.name for a in arguments if a.name not in given and not a.has_default]
    listed = ", ".join(map(repr, missing))
    return _call_error(op, f"missing argument{'s' * (len(missing) != 1)} {listed}.")


def argument_error(
    op: Op, key: None, position: int, path: list[Any], value: Any, wanted: Type, reason: str
) -> CallError:
    subject = f"argument {op.schema.arguments[position].name + _indices(path)!r}"
    if reason == "read-only":
        problem = f"is written, but got a read-only {describe(value)}. Pass a writeable copy."
    elif reason == "immutable":
        problem = (
            f"is written, but got {describe(value)}, which cannot be. Pass a 0-d array, such as "
            "x[i, ...] for one element of x."
        )
    else:
        problem = _mismatch(value, wanted, reason)
        if cure := _argument_cure(value, wanted):
            problem += f" {cure}"
    kind = ReadOnlyError if reason in ("read-only", "immutable") else CallError
    return _call_error(op, f"{subject} {problem}", kind)


def result_error(
    op: Op, key: str, position: int, path: list[Any], value: Any, wanted: Type, reason: str
) -> ResultError:
    returns = op.schema.returns
    which = f"result {position}" if len(returns) > 1 else "result"
    subject = f"{'the ' * (len(returns) == 1)}{which}{_indices(path)} of the {key} kernel"
    if reason == "not-written":
        sources = sources_of(op.schema, returns[position])
        names = " or ".join(repr(op.schema.arguments[i].name) for i in sources)
        problem = (
            f"must be the written argument {names} itself, but got {describe(value)}. Return the "
            "argument; for a view of it, leave the `!` out of the return."
        )
    elif wanted.kind == "Tensor":
        array = "a NumPy array" if key == "CPU" else "one of that device's arrays"
        problem = f"must be {array}, but got {describe(value)}.{_result_cure(value, key)}"
    else:
        problem = _mismatch(value, wanted, reason)
    return _result_error(op, key, f"{subject} {problem}")


def count_error(op: Op, key: str, result: object) -> ResultError:
    count = len(op.schema.returns)
    at_least = "at least " * op.schema.is_varret
    wanted = f"a tuple of {at_least}{count} results" if count else "None"
    problem = f"the {key} kernel must return {wanted}, but returned {describe(result)}."
    return _result_error(op, key, problem)


def mix_error(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallError:
    first: dict[Device | None, str] = {}
    for argument, tensor in tensor_arguments(op.schema, args, kwargs):
        first.setdefault(device_of_value(tensor), argument.name)
    places = " and ".join(f"{name!r} is on {device}" for device, name in first.items())
    return _call_error(op, f"{places}. Move all tensors to one device.")


def missing_kernel_error(op: Op, key: str | None) -> MissingKernelError:
    if op._retired:
        return MissingKernelError(f"{op.name} {op._retired}")
    have = f"It has {', '.join(op._declared)}" if op._declared else "It has no impl at all"
    if key in op._impls:
        return MissingKernelError(
            f"{op.name}: no {key} kernel takes this call, as each has a `when` that is false. "
            "Register one without `when`, or a Composite."
        )
    return MissingKernelError(
        f"{op.name} has nothing registered for {key}. {have}. Add one with @op.impl({key!r})."
    )


def _indices(path: list[Any]) -> str:
    return "".join(f"[{step!r}]" for step in reversed(path))


def _mismatch(value: object, wanted: Type, reason: str) -> str:
    if reason == "range":
        return f"is too large for a float: got {describe(value)}."
    if reason == "key":
        return f"must have keys of type {wanted.elements[0]}, but got {describe(value)}."
    return f"must be {_wanted(wanted)}, but got {describe(value)}."


def _wanted(type: Type) -> str:
    if type.kind == "List":
        return f"a list or tuple of {type.elements[0]}"
    if type.kind == "Tuple":
        return f"a tuple {type}"
    return _WANTED.get(type.kind, f"a {type}")


def _argument_cure(value: Any, wanted: Type) -> str:
    if wanted.kind == "Device" and isinstance(value, str):
        try:
            Device(value)
        except DeviceError as error:
            return str(error)
    if wanted.kind == "List" and isinstance(value, np.ndarray):
        return "Wrap it in a list." if wanted.holds_tensor else "Use .tolist()."
    if wanted.kind == "Generator":
        return wrong_generator(value)
    if wanted.kind != "Tensor":
        return ""
    if is_masked(value):
        return "A kernel would ignore its mask: pass .filled(value), or .data and .mask apart."
    if bridge := bridge_for(value):
        return bridge
    if device_of_buffer(value) is CPU:
        return "Wrap it with np.from_dlpack(x), which makes no copy."
    if isinstance(value, list | tuple | int | float | complex) or hasattr(value, "__array__"):
        return "Convert it with np.asarray(x): only you know the dtype that you mean."
    return ""


def _result_cure(value: object, key: str) -> str:
    if value is None:
        return " Is a `return` missing?"
    if cure := returned_torch(value):
        return f" {cure}"
    if package_of(value) == "opreg" and hasattr(value, "shape"):
        return ' A kernel works on bare arrays: use .numpy(), or register it as "Composite".'
    if key == "CPU" and isinstance(value, int | float | complex | list):
        return " Wrap it in np.asarray."
    return ""


_NUMPY_ERRORS: dict[type, type[Exception]] = {
    ValueError: ShapeError,
    IndexError: IndexingError,
    TypeError: CallError,
    np.exceptions.AxisError: AxisError,
}


def as_opreg_error(op: Op, error: Exception) -> Exception:
    """NumPy's complaint about a built-in op, as ours. A user's exception stays as it is."""
    # A ufunc with no loop raises a private subclass of TypeError.
    kind = _NUMPY_ERRORS.get(TypeError if isinstance(error, TypeError) else type(error))
    if kind is None or not op._builtin or isinstance(error, OpregError):
        return error
    return kind(f"{op.name}: {error}")
