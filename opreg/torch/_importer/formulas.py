"""PyTorch's size expressions and guards, which it prints as Python, on opreg's symbolic sizes."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from opreg._errors import UnsupportedError
from opreg._symbolic import sym_and, sym_max, sym_min, sym_not, sym_or, sym_where
from opreg.torch._importer.rules import FUNCTIONS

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
    "torch.sym_float": FUNCTIONS[torch.sym_float],
    "torch._sym_sqrt": FUNCTIONS[torch.sym_sqrt],
    **dict.fromkeys(("max", "torch.sym_max"), lambda *values: reduce(sym_max, values)),
    **dict.fromkeys(("min", "torch.sym_min"), lambda *values: reduce(sym_min, values)),
    **{"abs": abs, "round": round, "math.inf": math.inf},
}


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
            f"from_exported cannot read {name} in the program's condition {text}. Export it with "
            "those sizes static."
        )

    return value(ast.parse(text, mode="eval").body)
