"""Makes a schema from a function's type hints."""

from __future__ import annotations

import collections.abc
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, Final

import numpy as np

from opreg._errors import SchemaError
from opreg._schema.defaults import fits, suggest_default
from opreg._schema.literals import MAX_DEPTH
from opreg._schema.model import (
    NO_DEFAULT,
    Argument,
    Mark,
    NamedDefault,
    Schema,
    Type,
    item_type,
    without_optional,
)
from opreg._schema.parser import parse_schema
from opreg._schema.typenames import BASE_TYPES

# Classes go by top-level package and name: this layer cannot import opreg's own, and must not
# import numpy.random.
_KINDS: Final = {
    ("numpy", "ndarray"): "Tensor",
    ("opreg", "Tensor"): "Tensor",
    ("builtins", "int"): "SymInt",
    ("builtins", "float"): "float",
    ("builtins", "bool"): "bool",
    ("builtins", "complex"): "complex",
    ("builtins", "str"): "str",
    ("numbers", "Number"): "Scalar",
    ("numpy", "dtype"): "ScalarType",
    ("opreg", "Device"): "Device",
    ("numpy", "Generator"): "Generator",
    ("torch", "Tensor"): "Tensor",
    ("torch", "Parameter"): "Tensor",
    ("torch", "SymInt"): "SymInt",
    ("torch", "dtype"): "ScalarType",
    ("torch", "device"): "Device",
    ("torch", "Generator"): "Generator",
    ("builtins", "object"): "Any",
    ("typing", "Any"): "Any",
}
_NUMBERS: Final = {"SymInt", "float", "bool", "complex", "Scalar"}
_SUPPORTED: Final = (
    "Use np.ndarray, opreg.Tensor, int, float, bool, complex, str, np.dtype, opreg.Device or "
    "np.random.Generator, or torch's like types; a list, tuple, dict or `| None` of those; or "
    "write the schema out."
)


def infer_schema(name: str, fn: Callable[..., object], mutates_args: Iterable[str] = ()) -> Schema:
    """The schema of the op `name` ("mylib::foo") that `fn` is a kernel of."""
    head = parse_schema(f"{name}() -> ()")
    try:
        signature = _signature(fn)
        scope = _scope(fn)
        letters = _alias_letters(mutates_args, list(signature.parameters))
        arguments = tuple(
            _argument(parameter, scope, letters.get(parameter.name))
            for parameter in signature.parameters.values()
        )
        returns = _returns(signature.return_annotation, scope)
        # Parsing the printed form holds an inferred schema to every rule of a written one.
        return parse_schema(str(Schema(head.name, head.overload, arguments, returns)))
    except SchemaError as error:
        message = f"cannot infer the schema of {head.full_name}: {error}"
        raise SchemaError(message) from error.__cause__


def has_torch_hints(fn: Any) -> bool:
    """Whether its hints name `torch.Tensor`, and no array of NumPy's or of opreg's."""
    try:
        signature = _signature(fn) if getattr(fn, "__annotations__", None) else None
    except NameError:  # From Python 3.14, of a hint whose name is undefined.
        signature = _signature(fn)
    if signature is None:
        return False
    hints = [p.annotation for p in signature.parameters.values()] + [signature.return_annotation]
    return _Hints("", _scope(fn)).packages_of_arrays(hints) == {"torch"}


def _signature(fn: Callable[..., object]) -> inspect.Signature:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        # Leave a hint with an undefined name for `_resolve` to report.
        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return inspect.signature(fn, **options)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{fn!r} has no signature. Write the schema out.") from error


def _scope(fn: Any) -> dict[str, Any]:
    """The globals in which the string annotations of `fn` were written."""
    fn = inspect.unwrap(fn)
    while hasattr(fn, "func"):  # functools.partial
        fn = inspect.unwrap(fn.func)
    return getattr(fn if inspect.isroutine(fn) else type(fn).__call__, "__globals__", {})


def _alias_letters(mutates_args: Iterable[str], parameters: list[str]) -> dict[str, str]:
    if isinstance(mutates_args, str) or not isinstance(mutates_args, Iterable):
        raise SchemaError(f"mutates_args is a list of names, as in ['out'], not {mutates_args!r}")
    names = list(mutates_args)
    for name in names:
        if name not in parameters:
            raise SchemaError(
                f"mutates_args names {name!r}, but the parameters are ({', '.join(parameters)})"
            )
    written = [name for name in parameters if name in names]
    return {name: chr(ord("a") + i) if i < 26 else f"a{i}" for i, name in enumerate(written)}


def _argument(parameter: inspect.Parameter, scope: dict[str, Any], letter: str | None) -> Argument:
    name = parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise SchemaError(
            f"`{parameter.replace(annotation=parameter.empty)}` takes any number of arguments. "
            "Name each one, or take a list."
        )
    if parameter.annotation is parameter.empty:
        raise SchemaError(f"`{name}` has no type hint. Add one, as in `{name}: np.ndarray`.")
    type = _Hints(f"`{name}`", scope).type_of(parameter.annotation)
    if letter and not type.holds_tensor:
        raise SchemaError(f"mutates_args names {name!r}, but its type `{type}` holds no tensor")
    marks = tuple(Mark(path, (letter,), True, ()) for path in _tensor_paths(type)) if letter else ()
    literal: object = NO_DEFAULT
    if parameter.default is not parameter.empty:
        literal = _literal(parameter.default, type)
        if not fits(literal, type):
            cure = (
                "Add `| None` to its hint." if literal is None else suggest_default(literal, type)
            )
            raise SchemaError(
                f"the default of `{name}`, {parameter.default!r}, does not fit `{type}`. {cure}"
            )
    return Argument(name, type, marks, literal, parameter.kind is parameter.KEYWORD_ONLY)


def _tensor_paths(type: Type) -> list[tuple[int, ...]]:
    if type.kind == "Tensor":
        return [()]
    return [(i, *path) for i, inner in enumerate(type.elements) for path in _tensor_paths(inner)]


def _literal(value: Any, wanted: Type) -> object:
    """A Python default in the form that the parser would give for it."""
    inner = without_optional(wanted)
    if isinstance(value, list | tuple):
        if inner.kind == "Tuple" and len(value) != len(inner.elements):
            return tuple(value)
        return tuple(_literal(item, item_type(inner, i)) for i, item in enumerate(value))
    if _package(type(value)) == "torch" and _kind(type(value)) == "ScalarType":
        return NamedDefault(str(value).removeprefix("torch."))
    if value is not None and inner.kind == "ScalarType":
        try:
            # Unlike `.name`, `str` shows a foreign byte order, which no schema can hold.
            return NamedDefault(np.dtype(value))
        except (TypeError, ValueError):
            return repr(value)  # A string fits no ScalarType, where an int might pass as a code.
    if _kind(type(value)) == "Device":
        return str(value)
    if isinstance(value, enum.Enum) and isinstance(value, int | str):
        return value.value
    return value.item() if isinstance(value, np.generic) else value


def _returns(hint: object, scope: dict[str, Any]) -> tuple[Argument, ...]:
    if hint is inspect.Signature.empty:
        raise SchemaError("the return has no type hint. Add one: `-> np.ndarray`, or `-> None`.")
    hints = _Hints("the return", scope)
    hint = hints.resolve(hint)
    if hint is types.NoneType or hint == tuple[()]:
        return ()
    type = hints.type_of(hint)
    return tuple(Argument("", t) for t in (type.elements if type.kind == "Tuple" else (type,)))


def _package(cls: object) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def _kind(cls: object) -> str | None:
    return _KINDS.get((_package(cls), getattr(cls, "__name__", "")))


class _Hints(typing.NamedTuple):
    """Turns the hint of one parameter, or of the return, into a schema type."""

    owner: str
    scope: dict[str, Any]

    def resolve(self, hint: Any) -> Any:
        """The hint without quotes, aliases and other wrappers."""
        for _ in range(MAX_DEPTH):
            origin = typing.get_origin(hint)
            if isinstance(hint, typing.ForwardRef):
                hint = hint.__forward_arg__
            elif isinstance(hint, str):
                hint = self.evaluate(hint)
            elif origin is typing.Annotated:
                hint = typing.get_args(hint)[0]
            elif type(origin or hint).__name__ == "TypeAliasType":
                hint = (origin or hint).__value__
            elif isinstance(hint, typing.NewType):
                hint = hint.__supertype__
            else:
                return types.NoneType if hint is None else hint
        raise self.unsupported(hint)

    def evaluate(self, source: str) -> object:
        try:
            return eval(source, self.scope)
        except Exception as error:
            raise SchemaError(
                f"the hint of {self.owner}, {source!r}, cannot be evaluated ({error}). Import its "
                "names at the top of the module, outside `if TYPE_CHECKING`."
            ) from error

    def packages_of_arrays(self, hints: Iterable[Any], depth: int = 0) -> set[str]:
        packages = set()
        for hint in hints if depth < MAX_DEPTH else ():
            try:
                hint = self.resolve(hint)
            except SchemaError:  # Imported for the type checker alone, so only its text can tell.
                texts = {"torch": "torch.Tensor", "numpy": "ndarray"}
                packages |= {package for package, text in texts.items() if text in str(hint)}
                continue
            origin = typing.get_origin(hint)
            if _kind(origin or hint) == "Tensor":
                packages.add(_package(origin or hint))
            elif origin is not typing.Literal:
                packages |= self.packages_of_arrays(typing.get_args(hint), depth + 1)
        return packages

    def type_of(self, hint: Any, depth: int = 0) -> Type:
        hint = self.resolve(hint)
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if kind := _kind(origin or hint):
            return BASE_TYPES[kind]
        if depth > MAX_DEPTH or not args:
            raise self.unsupported(hint)
        if origin is typing.Literal:
            return self.union(hint, [type(value) for value in args], depth)
        if origin in (typing.Union, types.UnionType):
            return self.union(hint, args, depth)
        if origin in (list, collections.abc.Sequence) or (origin is tuple and args[-1] is ...):
            return Type("List", (self.type_of(args[0], depth + 1),))
        if origin in (tuple, dict, collections.abc.Mapping):
            elements = tuple(self.type_of(arg, depth + 1) for arg in args)
            return Type("Tuple" if origin is tuple else "Dict", elements)
        raise self.unsupported(hint)

    def union(self, hint: object, members: Iterable[object], depth: int) -> Type:
        resolved = [self.resolve(member) for member in members]
        given = [self.type_of(m, depth + 1) for m in resolved if m is not types.NoneType]
        options = {without_optional(option) for option in given}
        kinds = {option.kind for option in options}
        if len(options) == 1:
            type = options.pop()
        elif kinds and kinds <= _NUMBERS:
            type = BASE_TYPES["Scalar"]
        elif kinds == {"Device", "str"}:
            type = BASE_TYPES["Device"]
        else:
            raise self.unsupported(hint)
        optional = len(given) < len(resolved) or any(t.kind == "Optional" for t in given)
        return Type("Optional", (type,)) if optional else type

    def unsupported(self, hint: object) -> SchemaError:
        shown = inspect.formatannotation(hint)
        return SchemaError(
            f"`{shown}`, in the hint of {self.owner}, has no schema type. {_SUPPORTED}"
        )
