"""A call of a Python function as the flat arguments of an op, and back."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg._core.pytree import Tree, flatten, leaf_names, unflatten
from opreg._core.results import is_array
from opreg._errors import CallError
from opreg._symbolic import Sym

_NO_VALUE = vars(np)["_NoValue"]


class Given(NamedTuple):
    """One argument of the Python call."""

    name: str
    by_keyword: bool
    tree: Tree | None  # Of its arrays, if it holds any.
    types: tuple[str, ...]  # Of the op's arguments that it becomes.


class Layout(NamedTuple):
    """The op's arguments are the positional ones, the parameters, and those given by keyword."""

    given: tuple[Given, ...]
    paths: tuple[tuple[Any, ...], ...]  # Of the parameters.

    def arguments(self) -> list[tuple[str, str, bool]]:
        """The name and the type of each, and whether it goes by keyword."""
        found = [(".".join(map(str, path)), "Tensor", False) for path in self.paths]
        for given in reversed(self.given):
            labels = leaf_names(given.tree, given.name) if len(given.types) > 1 else [given.name]
            found[:0] = [(a, b, given.by_keyword) for a, b in zip(labels, given.types, strict=True)]
        names: dict[str, tuple[str, str, bool]] = {}
        for label, type, by_keyword in found:
            name = re.sub(r"\W+", "_", label.removeprefix("self."), flags=re.ASCII).strip("_")
            name = name if name[:1].isalpha() else f"arg{name}"
            while name in names:
                name += "_"
            names[name] = name, type, by_keyword
        return sorted(names.values(), key=lambda argument: argument[2])

    def join(self, values: list[Any], parameters: Sequence[Any]) -> list[Any]:
        cut = sum(len(given.types) for given in self.given if not given.by_keyword)
        return [*values[:cut], *parameters, *values[cut:]]

    def split(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """The op's arguments as those of the function, and the parameters."""
        rest = iter(values)
        args = [_rebuilt(given, rest) for given in self.given if not given.by_keyword]
        parameters = [next(rest) for _ in self.paths]
        kwargs = {given.name: _rebuilt(given, rest) for given in self.given if given.by_keyword}
        return args, kwargs, parameters


def _rebuilt(given: Given, values: Iterator[Any]) -> Any:
    return unflatten(given.tree, iter(next(values)) if given.types == ("Tensor[]",) else values)


def flat_call(
    name: str, signature: inspect.Signature | None, args: Any, kwargs: Any
) -> tuple[tuple[Given, ...], list[Any]]:
    """What a call gives, and its values for the op."""
    found, values = [], []
    for label, by_keyword, value in _named(name, signature, args, kwargs):
        items, tree = flatten(value)
        arrays = sum(map(is_array, items))
        if not arrays:
            items, tree = [value], None
        if tree is not None and arrays == len(items):
            found.append(Given(label, by_keyword, tree, ("Tensor[]",)))
            values.append(items)
        else:
            found.append(Given(label, by_keyword, tree, tuple(map(_type_of, items))))
            values += items
    return tuple(found), values


def _type_of(value: Any) -> str:
    if is_array(value):
        return "Tensor"
    if type(value) in (bool, int, float) or isinstance(value, Sym):
        return "Scalar"
    if isinstance(value, np.random.Generator):
        return "Generator"
    return "str" if type(value) is str else "Any"


def _named(
    name: str, signature: inspect.Signature | None, args: Any, kwargs: Any
) -> list[tuple[str, bool, Any]]:
    if signature is None:
        positional = [(f"arg{i}", False, value) for i, value in enumerate(args)]
        return positional + [(key, True, value) for key, value in kwargs.items()]
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CallError(f"{name}{signature}: {error}") from None
    # NumPy's own functions have marks for defaults, and are called as they were given.
    if not any(parameter.default is _NO_VALUE for parameter in signature.parameters.values()):
        bound.apply_defaults()
    by_position = len(bound.args)
    found = []
    for label, value in bound.arguments.items():
        kind = signature.parameters[label].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            found += [(f"{label}{i}", False, item) for i, item in enumerate(value)]
        elif kind is inspect.Parameter.VAR_KEYWORD:
            found += [(key, True, item) for key, item in value.items()]
        else:
            found.append((label, len(found) >= by_position, value))
    return found
