"""The shapes of a native kernel's results, and Abstract impls that a plug-in writes as text."""

from __future__ import annotations

import ast
import contextvars
import functools
import keyword
import math
from typing import TYPE_CHECKING, Any, Final

import opreg.numpy as xp
from opreg._core.abstract_eval import as_dtype, dynamic_size, infer
from opreg._core.call_errors import suggestion
from opreg._core.device import Device
from opreg._core.results import native
from opreg._core.schema_info import info_of
from opreg._core.tensor import Tensor, abstract_tensor
from opreg._core.values import wrap_typed
from opreg._errors import UnsupportedError
from opreg._native.abi import DTYPE_CODES, DTypeCode, dtype_of_code
from opreg._schema import Schema
from opreg._symbolic import sym_max, sym_min

if TYPE_CHECKING:
    from opreg._core.op import Op

Described = tuple[tuple[int, ...], DTypeCode]


def result_specs(
    op: Op, device: Device, values: tuple[Any, ...], tensors: list[Described]
) -> tuple[Any, ...]:
    """What csrc/native_results.cpp calls specs. `tensors` describes those in `values`, in order."""
    remaining = iter(tensors)

    def stand_in(_: object) -> Tensor:
        shape, code = next(remaining)
        dtype = dtype_of_code(code)
        if dtype is None:
            raise UnsupportedError(
                f"{op.name}: the Abstract impl cannot be run on a tensor of DLPack's dtype "
                f"{code}, which NumPy lacks. View it as uint8."
            )
        return abstract_tensor(shape, dtype, device)

    info = info_of(op)
    blanks = [wrap_typed(v, t, stand_in) for t, v in zip(info.types, values, strict=True)]
    # The answer is cached, so it must not depend on a capture or a mode that is under way.
    results, _ = contextvars.Context().run(infer, op, info, blanks, device)
    pairs = zip(results, info.returns, strict=True)
    return tuple(_spec_of(result) for result, role in pairs if role.kind == "fresh")


def _spec_of(result: Any) -> Any:
    if result is None:
        return None
    if not isinstance(result, Tensor):
        return tuple(map(_spec_of, result))
    dtype = native(result.dtype)
    return dtype, tuple(size if isinstance(size, int) else -1 for size in result.shape)


_FUNCTIONS: Final = {
    "empty": lambda shape, dtype: xp.empty(shape, dtype),
    "empty_like": lambda x, dtype=None, shape=None: xp.empty_like(x, dtype, shape=shape),
    "result_type": xp.result_type,
    "broadcast_shapes": xp.broadcast_shapes,
    "dynamic_size": dynamic_size,
    "min": lambda first, *rest: functools.reduce(sym_min, (first, *rest) if rest else first),
    "max": lambda first, *rest: functools.reduce(sym_max, (first, *rest) if rest else first),
    "prod": math.prod,
    **{function.__name__: function for function in (len, range, sum, zip)},
}


class ShapeExpression:
    """An Abstract impl that is one Python expression in the op's arguments.

    It is text and not a C function because sizes may be symbolic.
    """

    def __init__(self, text: str, location: str) -> None:
        self.__name__ = f"`{text}`"
        self._text = f"({text}\n)"
        self._location = location
        self._names: list[str] = []
        self._globals: dict[str, Any] = {}

    def _attach_to_schema(self, schema: Schema, key: str) -> str | None:
        try:
            tree = ast.parse(self._text, mode="eval")
            self._code = compile(tree, self._location, "eval")
        except SyntaxError as error:
            return f"{self.__name__} is not a Python expression: {error.msg}."
        names = [a.name + "_" * keyword.iskeyword(a.name) for a in schema.arguments]
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        bound = [node.id for node in nodes if isinstance(node.ctx, ast.Store)]
        known = [*names, *_FUNCTIONS, *DTYPE_CODES, *bound]
        for node in nodes:
            if node.id not in known:
                hint = suggestion(node.id, known) or f" The functions are {', '.join(_FUNCTIONS)}."
                return f"uses {node.id!r}, which is no argument, dtype or function.{hint}"
        dtypes = {node.id: as_dtype(node.id) for node in nodes if node.id in DTYPE_CODES}
        self._names, self._globals = names, {**_FUNCTIONS, **dtypes}
        self._keywords = [a.name for a in schema.arguments if a.kwarg_only]
        return None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *[kwargs[name] for name in self._keywords]]
        return eval(self._code, self._globals | dict(zip(self._names, values, strict=True)))
