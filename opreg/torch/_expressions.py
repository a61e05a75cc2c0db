"""Expressions of sizes, from PyTorch's symbols to opreg's and back."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Final

import torch

from opreg._errors import UnsupportedError
from opreg._symbolic import Symbol, fold, sym_and, sym_max, sym_min, sym_not, sym_or, sym_where
from opreg.torch._private import PRINTED_SQRT, PythonPrinter

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    ast.USub: operator.neg,
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.And: sym_and, ast.Or: sym_or, ast.Not: sym_not},
}
_NAMES: dict[str, Any] = {
    **{f"math.{fn.__name__}": fn for fn in (math.floor, math.ceil, math.trunc)},
    "torch.sym_float": lambda x: x * 1.0,
    PRINTED_SQRT: lambda x: x**0.5,
    **dict.fromkeys(("max", "torch.sym_max"), lambda *values: reduce(sym_max, values)),
    **dict.fromkeys(("min", "torch.sym_min"), lambda *values: reduce(sym_min, values)),
    **{"abs": abs, "round": round, "math.inf": math.inf},
}


_OVERLOADED: Final = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "lt", "le")


_IN_TORCH: Final[dict[str, Any]] = {
    **{name: getattr(operator, name) for name in (*_OVERLOADED, "neg", "abs")},
    **dict.fromkeys(("and", "bitand"), operator.and_),
    **dict.fromkeys(("or", "bitor"), operator.or_),
    **dict.fromkeys(("round", "round_to"), round),
    **{"bitxor": operator.xor, "identical": operator.eq, "not": torch.sym_not},
    **{"min": torch.sym_min, "max": torch.sym_max, "float": torch.sym_float},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc},
    "where": lambda condition, a, b: a if condition else b,
}


def translate(value: Any, symbol_of: Callable[[Symbol], Any]) -> Any:
    """One of opreg's expressions in PyTorch's symbols."""
    return fold(
        value,
        lambda leaf: symbol_of(leaf) if isinstance(leaf, Symbol) else leaf,
        lambda name, *operands: _IN_TORCH[name](*operands),
    )


def text_of(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def evaluate(text: str, names: Mapping[str, Any]) -> Any:
    """Python's own `eval` would decide each `and` and `max`, and run whatever a file holds."""
    known = {**_NAMES, **names}

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return value(op)(value(left), value(right))
            case ast.BoolOp(op, operands):
                return value(op)(*map(value, operands))
            case ast.UnaryOp(op, operand):
                return value(op)(value(operand))
            case ast.IfExp(test, body, orelse):
                return sym_where(value(test), value(body), value(orelse))
            case ast.Call(fn, operands, []):
                return value(fn)(*map(value, operands))
        if type(node) in _OPERATORS:
            return _OPERATORS[type(node)]
        if (name := ast.unparse(node)) in known:
            return known[name]
        raise UnsupportedError(
            f"opreg cannot read {name} in PyTorch's expression {text}. Make those sizes static."
        )

    return value(ast.parse(text, mode="eval").body)
