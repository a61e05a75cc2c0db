"""The table from ATen overloads to functions of opreg Tensors.

A rule gets the overload's arguments by position, with defaults filled in and without those in
`_IGNORED`. A rule with a parameter `dtype` gets the result's there. The exported program knows the
dtype of each result, so PyTorch's promotion is a cast of the operands to it, and one of the result.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opreg._core import Tensor, is_floating
from opreg._core.accumulation import as_dtype, working_dtype
from opreg._core.schema_info import leaves, map_leaves
from opreg._symbolic import Sym, SymBool, SymFloat
from opreg.torch._arrays import numpy_dtype, torch_dtype

Function = Callable[..., Any]

# They say where a tensor lives or how PyTorch computes it, and change no value.
_IGNORED = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"),
    *("sparse", "sparse_grad", "half_to_float", "cudnn_enable", "cudnn_enabled", "compute_mode"),
}
_NO_OPERANDS = {"condition", "mask", "attn_mask", "index", "indices", "offsets"}
_OPERAND_TYPES = ("Tensor", "number")


class Cast(enum.Enum):
    """The dtype in which a rule gets its operands."""

    NONE = enum.auto()
    RESULT = enum.auto()
    WORKING = enum.auto()  # The result's, or float32 in place of a narrower float.
    ONE_UFUNC = enum.auto()  # WORKING if an operand would be rounded on the way in, else RESULT.
    COMMON = enum.auto()  # That to which PyTorch promotes the two of a comparison.


@dataclass(frozen=True)
class Rule:
    fn: Function
    cast: Cast = Cast.NONE
    # Given the arguments by name, the option that this rule does not serve, if there is one.
    unless: Callable[[dict[str, Any]], str | None] | None = None
    # Given the arguments by name, those that it writes, where the schema does not say so.
    writes: Callable[[dict[str, Any]], list[Any]] | None = None
    # For a result that is a view only where the layout allows: `undo(result, first argument)`
    # gives the argument's value. See "Views that a layout decides" in ../running.py.
    undo: Function | None = None

    def bind(self, schema: Any, dtype: Any) -> Function:
        """A function of all the schema's arguments. `dtype` is torch's, of the first result."""
        kept = [(i, a) for i, a in enumerate(schema.arguments) if a.name not in _IGNORED]
        operands = [k for k, (_, a) in enumerate(kept) if _is_operand(a)]
        result: Any = None if dtype is None else numpy_dtype(dtype)
        wants_dtype = inspect.isfunction(self.fn) and "dtype" in _parameters(self.fn)
        keywords = {"dtype": result} if wants_dtype else {}

        def call(*given: Any) -> Any:
            values = [given[i] for i, _ in kept]
            if self.cast is not Cast.NONE:
                target = _target(self.cast, result, [values[k] for k in operands])
                for k in operands:
                    values[k] = map_leaves(lambda v: _cast(v, target), values[k], _CASTABLE)
            return self.fn(*values, **keywords)

        return call


RULES: dict[str, Rule] = {}
_CASTABLE = (Tensor, int, float)


def _parameters(fn: Function) -> list[str]:
    # opreg.numpy's own functions have a `dtype` too, which means something else.
    return list(inspect.signature(fn).parameters) if fn.__module__.startswith(__package__) else []


def _is_operand(argument: Any) -> bool:
    return argument.name not in _NO_OPERANDS and any(
        t in str(argument.type) for t in _OPERAND_TYPES
    )


def _target(cast: Cast, result: Any, operands: list[Any]) -> Any:
    if cast is Cast.COMMON:
        return numpy_dtype(torch.result_type(*map(_stand_in, operands[:2])))
    if cast is Cast.ONE_UFUNC:
        given = leaves(operands, (Tensor, Sym, int, float))
        exact = all(v.dtype == result if type(v) is Tensor else is_one(v) for v in given)
        return result if exact else working_dtype(result)
    return working_dtype(result) if cast is Cast.WORKING else result


def _stand_in(value: Any) -> Any:
    if type(value) is Tensor:
        return torch.empty((1,) * min(value.ndim, 1), dtype=torch_dtype(value.dtype), device="meta")
    if isinstance(value, Sym):
        return True if isinstance(value, SymBool) else 1.0 if isinstance(value, SymFloat) else 1
    return value


def _cast(value: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number stays one. It wraps into an integer dtype, where NumPy would raise."""
    if type(value) is Tensor:
        return as_dtype(value, dtype)
    return (
        value if is_floating(dtype) or dtype.kind == "c" else np.array(value).astype(dtype).item()
    )


def is_one(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == 1


def _overloads(names: str) -> Iterator[str]:
    """`"add.Tensor|Scalar abs"` names three. The empty one of `"max.|dim"` is the default."""
    for word in names.split():
        name, _, overloads = word.partition(".")
        name = name if "::" in name else f"aten::{name}"
        yield from (f"{name}.{each}".rstrip(".") for each in overloads.split("|"))


def rule(names: str, cast: Cast = Cast.NONE, **options: Any) -> Callable[[Function], Function]:
    def register(fn: Function) -> Function:
        RULES.update(dict.fromkeys(_overloads(names), Rule(fn, cast, **options)))
        return fn

    return register


def rules(cast: Cast, table: dict[str, Function], **options: Any) -> None:
    for names, fn in table.items():
        rule(names, cast, **options)(fn)
