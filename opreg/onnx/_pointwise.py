"""Rules for the ops that work element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._ir.nodes import Value
from opreg._ops.pointwise import kind
from opreg.numpy._pointwise import loop_of
from opreg.onnx._builder import Builder, Wire
from opreg.onnx._dtypes import BOOL, FLOAT64
from opreg.onnx._exact import integer_power, unsigned, where
from opreg.onnx._rules import rule


def _fmod(b: Builder, x: Wire, y: Wire) -> Wire:
    return b.op("Sub", x, b.op("Mul", b.op("Div", x, y), y))


def _shift(b: Builder, x: Wire, y: Wire, direction: str) -> Wire:
    bits = unsigned(x.dtype)
    return b.cast(b.op("BitShift", b.cast(x, bits), b.cast(y, bits), direction=direction), x.dtype)


def _signed_right_shift(b: Builder, x: Wire, y: Wire) -> Wire:
    sign = b.op("Neg", b.cast(b.op("Less", x, 0), x.dtype))
    return b.op("BitwiseXor", _shift(b, b.op("BitwiseXor", x, sign), y, "RIGHT"), sign)


def _arctan(b: Builder, x: Wire) -> Wire:
    """onnxruntime has no Atan in float64, the dtype of NumPy's arctan of integers."""
    if x.dtype != FLOAT64:
        return b.op("Atan", x)
    # `x` becomes 8 tan(angle / 8), by three halvings that neither overflow nor underflow.
    x = b.op("Min", b.op("Max", x, -1e150), 1e150)
    for scale in (4, 16, 64):
        root = b.op("Sqrt", b.op("Add", b.op("Div", b.op("Mul", x, x), scale), 0.25))
        x = b.op("Div", x, b.op("Add", root, 0.5))
    square, series = b.op("Div", b.op("Mul", x, x), -64), b.constant(1 / 23)
    for n in range(21, 0, -2):
        series = b.op("Add", b.op("Mul", series, square), 1 / n)
    return b.op("Mul", x, series)


# For each name, the operator or the function for each kind of dtype.
Forms = dict[str, str | Callable[..., Wire]]

# Each of these is both a primitive and a ufunc.
_SHARED: dict[str, Forms] = {
    "add": {"iuf": "Add"},
    "subtract": {"iuf": "Sub"},
    "multiply": {"iuf": "Mul"},
    "divide": {"iuf": "Div"},
    "power": {"f": "Pow", "iu": integer_power},
    "maximum": {"iuf": "Max"},
    "minimum": {"iuf": "Min"},
    "less": {"iuf": "Less"},
    "equal": {"biuf": "Equal"},
    "bitwise_and": {"b": "And", "iu": "BitwiseAnd"},
    "bitwise_or": {"b": "Or", "iu": "BitwiseOr"},
    "bitwise_xor": {"b": "Xor", "iu": "BitwiseXor"},
    "floor": {"f": "Floor"},
    "rint": {"f": "Round"},
    "sqrt": {"f": "Sqrt"},
    "exp": {"f": "Exp"},
    "log": {"f": "Log"},
    "sin": {"f": "Sin"},
    "cos": {"f": "Cos"},
    "arctan": {"f": _arctan},
    "tanh": {"f": "Tanh"},
}
_PRIMITIVES: dict[str, Forms] = {
    "erf": {"f": "Erf"},
    "fmod": {"f": lambda b, x, y: b.op("Mod", x, y, fmod=1), "iu": _fmod},
    "left_shift": {"iu": lambda b, x, y: _shift(b, x, y, "LEFT")},
    "right_shift": {"u": lambda b, x, y: _shift(b, x, y, "RIGHT"), "i": _signed_right_shift},
    "where": {"biuf": where},
}
_UFUNCS: dict[str, Forms] = {
    "negative": {"if": "Neg"},
    "absolute": {"iuf": "Abs"},
    "fabs": {"f": "Abs"},
    "ceil": {"f": "Ceil"},
    "reciprocal": {"f": "Reciprocal"},
    "less_equal": {"iuf": "LessOrEqual"},
    "greater": {"iuf": "Greater"},
    "greater_equal": {"iuf": "GreaterOrEqual"},
    "invert": {"b": "Not", "iu": "BitwiseNot"},
    "isnan": {"f": "IsNaN"},
    "isinf": {"f": "IsInf"},
}
# onnxruntime lacks these in float64, but runs what they decompose to.
_BELOW_FLOAT64: dict[str, Forms] = {
    "tan": {"f": "Tan"},
    "arcsin": {"f": "Asin"},
    "arccos": {"f": "Acos"},
    "sinh": {"f": "Sinh"},
    "cosh": {"f": "Cosh"},
    "arcsinh": {"f": "Asinh"},
    "arccosh": {"f": "Acosh"},
    "arctanh": {"f": "Atanh"},
}


def _apply(b: Builder, forms: Forms, operands: Sequence[Wire]) -> Wire:
    form = next(form for kinds, form in forms.items() if kind(operands[-1].dtype) in kinds)
    return b.op(form, *operands) if isinstance(form, str) else form(b, *operands)


def _primitive(name: str, forms: Forms) -> None:
    @rule(f"prim::{name}")
    def write(b: Builder, result: Value, *operands: Wire) -> Wire:
        # ONNX broadcasts by itself, so one operand of the full shape is enough.
        whole = next((x for x in operands if x.unexpanded is None), operands[0])
        return _apply(b, forms, [x if x is whole else x.unexpanded or x for x in operands])


def _ufunc(name: str, forms: Forms, but: Any = None) -> None:
    def loop(operands: Sequence[Any]) -> set[np.dtype[Any]]:
        return set(loop_of((getattr(np, name), *[x.dtype for x in operands]))[:-1])

    def serves(result: Value, *operands: Value) -> bool:
        dtype, *others = loop(operands)
        return not others and dtype is not but and kind(dtype) in "".join(forms)

    @rule(f"opreg::{name}", when=serves)
    def write(b: Builder, result: Value, *operands: Wire) -> Wire:
        (dtype,) = loop(operands)
        return _apply(b, forms, [b.cast(x, dtype) for x in operands])


for _name, _forms in (_SHARED | _PRIMITIVES).items():
    _primitive(_name, _forms)
for _name, _forms in (_SHARED | _UFUNCS).items():
    _ufunc(_name, _forms)
for _name, _forms in _BELOW_FLOAT64.items():
    _ufunc(_name, _forms, but=FLOAT64)


@rule("opreg::where")
def _where(b: Builder, result: Value, condition: Wire, x: Wire, y: Wire) -> Wire:
    return where(b, b.cast(condition, BOOL), b.cast(x, result.dtype), b.cast(y, result.dtype))


@rule("ufunc::erf.scipy")
def _erf(b: Builder, result: Value, x: Wire) -> Wire:
    return b.op("Erf", b.cast(x, result.dtype))


@rule("opreg::clip", when=lambda result, *operands: result.dtype != BOOL)
def _clip(b: Builder, result: Value, *operands: Wire) -> Wire:
    x, low, high = (b.cast(each, result.dtype) for each in operands)
    bounds = [each.constant for each in (low, high) if each.constant is not None and not each.shape]
    if len(bounds) == 2 and bounds[0] <= bounds[1]:  # Clip leaves a NaN bound open.
        return b.op("Clip", x, low, high)
    return b.op("Min", b.op("Max", x, low), high)


# The floats of ml_dtypes keep the sign of a zero, which Sign drops.
@rule("opreg::sign", when=lambda result, x: issubclass(x.dtype.type, (np.integer, np.floating)))
def _sign(b: Builder, result: Value, x: Wire) -> Wire:
    sign = b.op("Sign", x)
    return b.op("Where", b.op("IsNaN", x), np.nan, sign) if x.dtype.kind == "f" else sign


def _by_positive_constant(result: Value, x: Value, y: Value) -> bool:
    return result.dtype.kind in "iu" and y.constant is not None and bool((y.constant > 0).all())


@rule("opreg::remainder", when=_by_positive_constant)
def _remainder(b: Builder, result: Value, x: Wire, y: Wire) -> Wire:
    return b.op("Mod", b.cast(x, result.dtype), b.cast(y, result.dtype))
