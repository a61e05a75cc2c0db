"""Finds the tensors among bound arguments, and describes values in messages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opreg._core.device import CPU, Device, device_of_buffer
from opreg._schema import Argument, Schema, Type

_SHOWN = 40  # Characters of a string or a number.


def bound_values(
    schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Argument, Any]]:
    """Each argument of the schema with its value in a bound call."""
    for i, argument in enumerate(schema.arguments):
        yield argument, kwargs[argument.name] if argument.kwarg_only else args[i]


def wrap_typed(value: Any, type: Type, fn: Callable[[Any], Any]) -> Any:
    """A checked value with `fn` applied wherever its type says Tensor."""
    if type.kind == "Tensor":
        return fn(value)
    if value is None or not type.holds_tensor:
        return value
    match type.kind:
        case "Optional":
            return wrap_typed(value, type.elements[0], fn)
        case "List":
            return [wrap_typed(item, type.elements[0], fn) for item in value]
        case "Tuple":
            return tuple(wrap_typed(v, t, fn) for t, v in zip(type.elements, value, strict=True))
    return {key: wrap_typed(item, type.elements[1], fn) for key, item in value.items()}


def tensor_arguments(
    schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[Argument, Any]]:
    """Every tensor of a bound call, with the argument that holds it."""
    found: list[tuple[Argument, Any]] = []
    for argument, value in bound_values(schema, args, kwargs):
        tensors: list[Any] = []
        wrap_typed(value, argument.type, tensors.append)
        found += [(argument, tensor) for tensor in tensors]
    return found


def sources_of(schema: Schema, result: Argument) -> tuple[int, ...]:
    """The positions of the arguments that a return is (if written) or views. Empty if fresh."""
    if not result.aliases:
        return ()
    return tuple(
        i
        for i, argument in enumerate(schema.arguments)
        if argument.aliases & result.aliases and (argument.is_mutable or not result.is_mutable)
    )


def device_of_value(value: Any) -> Device | None:
    """The device of a Tensor or a bare buffer."""
    device = getattr(value, "device", None) if package_of(value) == "opreg" else None
    return device if isinstance(device, Device) else device_of_buffer(value)


def package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def describe(value: object) -> str:
    """One short line for a message. It never shows an array's data, and never fails."""
    try:
        return _describe(value)
    except Exception:
        return f"a {type(value).__name__}"


def _describe(value: Any) -> str:
    cls = type(value)
    if value is None:
        return "None"
    if cls is int and abs(value) >= 10**_SHOWN:
        return f"an int of about {round(math.log10(abs(value)))} digits"
    if cls in (bool, int, float, complex, str, bytes):
        text = repr(value[: _SHOWN + 1] if cls in (str, bytes) else value)
        return f"{cls.__name__} {text[:_SHOWN]}{'...' * (len(text) > _SHOWN)}"
    if isinstance(value, list | tuple | dict):
        return f"a {cls.__name__} of {len(value)} item{'s' * (len(value) != 1)}"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, np.generic):
        return f"a NumPy {value.dtype} scalar"
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return f"{'an' if cls.__name__[0] in 'aeiouAEIOU' else 'a'} {cls.__name__}"
    package = package_of(value)
    name = f"{package}.{cls.__name__}" if package in ("torch", "cupy") else cls.__name__
    device = device_of_value(value)
    place = "" if device in (None, CPU) else f" on {device}"
    return f"{name} {value.dtype}[{', '.join(map(str, value.shape))}]{place}"
