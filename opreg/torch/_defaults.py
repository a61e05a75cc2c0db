"""PyTorch's ways with default arguments, on which code written for `torch.library` relies."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Final

from opreg._core import Op
from opreg._core.schema_info import leaves
from opreg.torch import _private
from opreg.torch._tracing import SYMBOLIC
from opreg.torch._values import binder_of, in_torch

_FITTING: Final = {"int": (int,), "bool": (bool,), "float": (int, float)}


def widened(text: str) -> str:
    """A schema, from its arguments on, with types that hold their defaults.

    PyTorch takes `bias: Tensor = None` and `flag: bool = 0`, as it never passes a default on.
    """
    for argument in _private.parse_schema(f"_{text}").arguments:
        if not argument.has_default_value():
            continue
        default, declared = argument.default_value, str(argument.real_type)
        kind = declared.removeprefix("Optional[").removesuffix("]").replace("SymInt", "int")
        place = rf"(?= +{argument.name} *=)"
        if default is None and not declared.startswith(("Optional[", "Any")):
            text = re.sub(place, "?", text, count=1)
        elif default is not None and type(default) not in _FITTING.get(kind, (type(default),)):
            text = re.sub(rf"\w+(\??){place}", r"Scalar\1", text, count=1)
    return text


class Defaults:
    """PyTorch's dispatcher leaves out each keyword, and each last argument, with its default."""

    def __init__(self, op: Op) -> None:
        binder = binder_of(op)
        self._names, self._required = binder.names, binder.required
        self._values = in_torch(op, list(binder.defaults))

    def _holds(self, i: int, value: Any) -> bool:
        default = self._values[i]
        if self._required[i] or type(value) is not type(default):
            return False
        return not leaves(value, SYMBOLIC) and bool(value == default)

    def count_passed(self, args: Sequence[Any]) -> int:
        count = len(args)
        while count and self._holds(count - 1, args[count - 1]):
            count -= 1
        return count

    def passed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        keywords = {k: v for k, v in kwargs.items() if not self._holds(self._names.index(k), v)}
        return args[: self.count_passed(args)], keywords

    def left_to(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which gets only the arguments that PyTorch would pass."""

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.passed(args, kwargs)
            return fn(*args, **kwargs)

        call.__name__ = getattr(fn, "__name__", "_")
        return call

    def differ_from(self, fn: Callable[..., Any]) -> bool:
        """Whether `fn` has a default of another type than the schema's, as "cpu" for a device."""
        try:
            parameters = inspect.signature(fn).parameters.values()
        except ValueError:  # A built-in function.
            return False
        own = {p.name: p.default for p in parameters if p.default is not p.empty}
        rows = zip(self._names, self._values, self._required, strict=True)
        return any(
            type(own.get(name, default)) is not type(default)
            for name, default, required in rows
            if not required
        )
