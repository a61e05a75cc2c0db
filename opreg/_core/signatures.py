"""Checks, when an impl is registered, that its function and options fit the schema."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, Final

from opreg._core.call_errors import suggestion
from opreg._core.impls import Impl
from opreg._errors import RegistrationError
from opreg._schema import Schema

_IDLE: Final = {"RESUME", "NOP", "RETURN_VALUE", "COPY_FREE_VARS"}
_CONSTANT: Final = {"LOAD_CONST", "RETURN_CONST", "LOAD_COMMON_CONSTANT"}


class OpenSchema(Schema):
    """That of an `opreg.leaf`. Only a call shows the arguments to check its impls against."""


def does_nothing(fn: object) -> bool:
    """Whether the body is only `...`, `pass` or a docstring."""
    if not isinstance(fn, types.FunctionType) or len(fn.__code__.co_code) > 32:
        return False
    return all(
        i.opname in _IDLE or (i.opname in _CONSTANT and i.argval is None)
        for i in dis.get_instructions(fn)
    )


def output_names(schema: Schema) -> list[str]:
    """A name for each output of the functional form."""
    results = [r for r in schema.returns if not r.is_mutable]
    names = [r.name or ("out" if len(results) == 1 else f"out{i}") for i, r in enumerate(results)]
    return names + [a.name for a in schema.arguments if a.is_mutable]


def check_impl(schema: Schema, impl: Impl) -> None:
    """Raises RegistrationError unless the call path can call it."""
    if type(schema) is OpenSchema:
        return
    # What comes from a plug-in has no Python signature, and checks itself.
    attach = getattr(type(impl.fn), "_attach_to_schema", None)
    if attach and (problem := attach(impl.fn, schema, impl.key)):
        raise _error(schema, impl, f"the {impl.key} impl {problem}")
    keywords: list[str]
    if impl.key == "Autograd":
        positional = ["ctx", *(f"grad_{name}" for name in output_names(schema))]
        keywords, more = [], schema.is_varret
        role = "ctx and one gradient for each fresh result, view and written argument"
    elif impl.key == "JVP":
        positional = ["ctx", *(f"d_{a.name}" for a in schema.arguments if a.type.holds_tensor)]
        keywords, more = [], False
        role = "ctx and one tangent for each tensor argument"
    else:
        positional = [a.name for a in schema.arguments if not a.kwarg_only]
        keywords, more = [a.name for a in schema.arguments if a.kwarg_only], schema.is_vararg
        role = "every argument of the schema"
        if impl.key == "Vmap":
            positional, role = ["ctx", *positional], f"ctx and {role}"
    for what, fn in ((f"the {impl.key} impl", impl.fn), ("the `when` predicate", impl.when)):
        if fn is not None and (problem := _misfit(fn, positional, keywords, more)):
            wanted = ", ".join(positional + ["*"] * bool(keywords) + keywords)
            raise _error(schema, impl, f"{what} {problem}. It gets {role}: ({wanted}).")
    if problem := _unknown_save(schema, impl.saves or ()):
        raise _error(schema, impl, problem)


def _error(schema: Schema, impl: Impl, problem: str) -> RegistrationError:
    return RegistrationError(
        f"{schema.full_name}: {problem}\n  schema: {schema}\n  impl:   {impl.location}"
    )


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """Those of the function that is really called. None where that cannot be known."""
    try:
        parameters = list(inspect.signature(fn, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return None
    wrapped = getattr(fn, "__wrapped__", None)
    if wrapped and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        # A decorator may pass more than it is given, so only what it wraps can have too few.
        try:
            inner = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):
            return None
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return [p if p.kind in variadic else p.replace(default=None) for p in inner]
    return parameters


def _misfit(
    fn: Callable[..., Any], positional: list[str], keywords: list[str], more: bool
) -> str | None:
    """`more` says that a `...` may add positional arguments."""
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        return "must be a plain function, not a generator or a coroutine"
    parameters = _parameters(fn)
    if parameters is None:
        return None
    kinds = {p.kind for p in parameters}
    slots = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    filled = [p.name for p in slots[: len(positional)]]
    if len(slots) < len(positional) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        absent = [name for name in positional if name not in filled]
        if len(absent) != len(positional) - len(slots):
            absent = positional[len(slots) :]
        return f"has no positional parameter for {_listed(absent)}"
    if filled != positional and sorted(filled) == sorted(positional):
        return f"has its parameters in another order, ({', '.join(filled)})"

    rest = [
        p
        for p in parameters
        if p.name not in filled and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    by_keyword = [p.name for p in rest if p.kind is not p.POSITIONAL_ONLY]
    taken = [p.name for p in slots[: len(positional)] if p.kind is not p.POSITIONAL_ONLY]
    open_ended = inspect.Parameter.VAR_KEYWORD in kinds
    if absent := [k for k in keywords if k in taken or not (k in by_keyword or open_ended)]:
        return f"has no keyword parameter for {_listed(absent)}"
    supplied = set(keywords) & set(by_keyword) | {p.name for p in slots if more}
    if extra := [p.name for p in rest if p.default is p.empty and p.name not in supplied]:
        return f"needs {_listed(extra)}, which it will not get"
    return None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _unknown_save(schema: Schema, saves: tuple[str | int, ...]) -> str | None:
    names = [argument.name for argument in schema.arguments]
    count = len(output_names(schema))
    for entry in saves:
        if isinstance(entry, str) and entry not in names:
            return f"saves names {entry!r}, which is not an argument.{suggestion(entry, names)}"
        if isinstance(entry, int) and not 0 <= entry < count:
            return f"saves names output {entry}, but the op has {count}, numbered from 0."
    return None
