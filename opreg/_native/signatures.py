"""The values that a native kernel gets for a schema, and whether it says that it takes them."""

from __future__ import annotations

from typing import Final, NamedTuple

from opreg._core.values import sources_of
from opreg._schema import Argument, Schema, Type

_BASE_NAMES: Final = {
    **{name: name for name in ("Tensor", "float", "complex", "Scalar", "ScalarType", "Device")},
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "int"),
    **dict.fromkeys(("bool", "SymBool"), "bool"),
    **dict.fromkeys(("str", "Layout", "MemoryFormat", "QScheme"), "str"),
    "Generator": "Generator",
}
_CURE: Final = "Write this kernel in Python, around an op that does have one."


class Misfit(Exception):
    """The rest of a sentence about a kernel."""


class Value(NamedTuple):
    type: str  # As in an entry's signature.
    role: str  # For messages.


def values_of(schema: Schema) -> list[Value]:
    """The arguments in schema order, then each return that is not a written argument."""
    if schema.is_vararg or schema.is_varret:
        raise Misfit(f"cannot be native, as `...` has no C meaning. {_CURE}")
    values = [Value(_name_of(a.type), f"argument {a.name!r}") for a in schema.arguments]
    for position, result in enumerate(schema.returns):
        if sources := sources_of(schema, result):
            _check_alias(schema, result, sources)
        else:
            values.append(Value(_name_of_result(result.type), f"result {position}"))
    return values


def check_signature(schema: Schema, signature: str | None) -> None:
    wanted = values_of(schema)
    if signature is None:
        return
    given = [part for part in "".join(signature.split()).split(";") if part]
    if given == [value.type.replace(" ", "") for value in wanted]:
        return
    problem = f"takes {len(given)} value{'s' * (len(given) != 1)}, but gets {len(wanted)}"
    for name, value in zip(given, wanted, strict=False):
        if name != value.type.replace(" ", ""):
            problem = f"takes {name} for {value.role}, which is {value.type}"
            break
    types = "; ".join(value.type for value in wanted)
    raise Misfit(f"{problem}. It gets the arguments, then the fresh results: ({types}).")


def _name_of(type: Type) -> str:
    if type.kind not in (*_BASE_NAMES, "Optional", "List", "Tuple"):
        raise Misfit(f"cannot be native, as the type {type} has no C meaning. {_CURE}")
    inner = ", ".join(map(_name_of, type.elements))
    built = {"Optional": f"{inner}?", "List": f"{inner}[]", "Tuple": f"({inner})"}
    return built.get(type.kind) or _BASE_NAMES[type.kind]


def _name_of_result(type: Type) -> str:
    name = _name_of(type)
    if name in ("int", "float", "bool"):
        return f"{name}&"
    if not _holds_only_tensors(type):
        raise Misfit(f"cannot return {type}: only tensors, an int, a float or a bool. {_CURE}")
    return name


def _holds_only_tensors(type: Type) -> bool:
    return all(map(_holds_only_tensors, type.elements)) if type.elements else type.kind == "Tensor"


def _check_alias(schema: Schema, result: Argument, sources: tuple[int, ...]) -> None:
    """The host returns a written argument for the kernel, so it must know which."""
    if not result.is_mutable:
        raise Misfit("cannot return a view. Make the view in Python, where it costs no data.")
    if len(sources) > 1 or schema.arguments[sources[0]].type != result.type:
        raise Misfit(
            f"cannot say which argument the result {result} is. Give it the type and the alias "
            "letter of exactly one."
        )
