"""Elementwise arithmetic, comparisons and activations."""

from __future__ import annotations

from typing import Any

import opreg.numpy as xp
from opreg import _nn as nn
from opreg._core import Tensor, is_floating
from opreg._errors import RequirementError
from opreg._symbolic import Sym, expect
from opreg.numpy._transcendental import erf
from opreg.torch._importer.rules.table import Cast, Function, is_one, rule, rules

_SAME_NAME = (
    "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 reciprocal "
    "sin sinh sqrt square tan tanh bitwise_not"
)


def _tensor(value: Any, dtype: Any) -> Any:
    return value if type(value) is Tensor else xp.full((), value, dtype)


def scaled(x: Any, factor: Any) -> Any:
    return x if is_one(factor) else x * factor


def _of_floats(fn: Function) -> Function:
    return lambda x: fn(x) if is_floating(x.dtype) else x


def _divisor(x: Any, y: Any) -> Any:
    """`y`. PyTorch raises for an integer division by zero, where NumPy gives 0."""
    if next(v for v in (x, y) if type(v) is Tensor).dtype.kind in "iu":
        if type(y) is Tensor:
            holds = xp.all(xp.broadcast_arrays(x, y)[1] != 0).item()
        else:
            holds = (y != 0) | (x.size == 0)
        expect(holds, lambda: RequirementError("an integer is divided by zero. Clamp the divisor."))
    return y


def _divide(x: Any, y: Any, mode: str | None = None, *, dtype: Any) -> Any:
    y = _divisor(x, y) if mode else y
    if mode == "floor":
        return xp.floor_divide(x, y)
    if mode == "trunc" and not is_floating(dtype):
        return xp.floor_divide(x - xp.fmod(x, y), y)
    return xp.trunc(xp.divide(x, y)) if mode == "trunc" else xp.divide(x, y)


# PyTorch takes these apart as well, so they round as it does. They are also far quicker.
_POWERS: dict[float, Function] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: xp.sqrt,
    -0.5: lambda x: 1 / xp.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow.Scalar|Tensor_Scalar|Tensor_Tensor", Cast.WORKING)
def _power(x: Any, y: Any, *, dtype: Any) -> Any:
    if is_floating(dtype) and type(y) in (int, float) and y in _POWERS:
        return _POWERS[y](x)
    if dtype.kind != "i" or not isinstance(y, (Tensor, Sym)):
        return xp.power(x, y)
    # NumPy refuses a negative power of an integer. PyTorch rounds it towards 0.
    y = _tensor(y, dtype)
    return xp.where((y < 0) & (abs(x) != 1), 0, xp.power(x, xp.where(y < 0, y & 1, y)))


@rule("clamp.|Tensor clip.|Tensor", Cast.RESULT)
def _clamp(x: Any, low: Any, high: Any = None) -> Any:
    return xp.clip(x, low, high)


@rule("hardtanh", Cast.RESULT)
def _hardtanh(x: Any, low: Any, high: Any) -> Any:
    if not isinstance(low, Sym) and low == 0:
        return xp.clip(nn.RELU(x), None, high)
    return xp.clip(x, low, high)


@rule("elu", Cast.WORKING)
def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    # The side that is not taken must not overflow, or the gradient would be NaN.
    below = xp.expm1(scaled(xp.where(x > 0, 0, x), input_scale))
    return xp.where(x > 0, scaled(x, scale), scaled(below, alpha * scale))


@rule("softplus", Cast.WORKING)
def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    linear = (inner := scaled(x, beta)) > threshold
    return xp.where(linear, x, xp.log1p(xp.exp(xp.where(linear, 0, inner))) / beta)


rules(Cast.RESULT, {name: getattr(xp, name) for name in _SAME_NAME.split()})
rules(
    Cast.RESULT,
    {
        "neg negative": xp.negative,
        "erf": erf,
        "ceil": _of_floats(xp.ceil),
        "floor": _of_floats(xp.floor),
        "round": _of_floats(xp.rint),
        "trunc": _of_floats(xp.trunc),
        "sign": lambda x: x if x.dtype == bool else xp.where(x == x, xp.sign(x), 0),
        "maximum max.other": xp.maximum,
        "minimum min.other": xp.minimum,
        "fmax": xp.fmax,
        "fmin": xp.fmin,
        "clamp_min.|Tensor": _clamp,
        "clamp_max.|Tensor": lambda x, high: _clamp(x, None, high),
        "bitwise_and.Tensor|Scalar __and__.Tensor|Scalar": xp.bitwise_and,
        "bitwise_or.Tensor|Scalar __or__.Tensor|Scalar": xp.bitwise_or,
        "bitwise_xor.Tensor|Scalar __xor__.Tensor|Scalar": xp.bitwise_xor,
        "bitwise_left_shift.Tensor|Tensor_Scalar __lshift__.Tensor|Scalar": xp.left_shift,
        "bitwise_right_shift.Tensor|Tensor_Scalar __rshift__.Tensor|Scalar": xp.right_shift,
        "where.self|ScalarSelf|ScalarOther|Scalar": lambda condition, x, y, dtype: xp.where(
            condition, _tensor(x, dtype), _tensor(y, dtype)
        ),
        "masked_fill.Scalar|Tensor": lambda x, mask, value, dtype: xp.where(
            mask, _tensor(value, dtype), x
        ),
        "nan_to_num": lambda x, nan, high, low: xp.nan_to_num(
            x, nan=nan or 0.0, posinf=high, neginf=low
        ),
        "relu": lambda x: nn.RELU(x),
        "relu6": lambda x: _hardtanh(x, 0, 6),
        "sigmoid": lambda x: nn.SIGMOID(x),
        "gelu": lambda x, approximate: nn.GELU(x, approximate == "tanh"),
    },
)
rules(
    Cast.ONE_UFUNC,
    {
        "add.Tensor|Scalar": lambda x, y, alpha: xp.add(x, scaled(y, alpha)),
        "sub.Tensor|Scalar": lambda x, y, alpha: xp.subtract(x, scaled(y, alpha)),
        "rsub.Tensor|Scalar": lambda x, y, alpha: xp.subtract(y, scaled(x, alpha)),
        "mul.Tensor|Scalar": xp.multiply,
        "div.Tensor|Scalar|Tensor_mode|Scalar_mode true_divide.Tensor|Scalar": _divide,
        "floor_divide.|Scalar": lambda x, y: xp.floor_divide(x, _divisor(x, y)),
        "fmod.Tensor|Scalar": lambda x, y: xp.fmod(x, _divisor(x, y)),
        "remainder.Tensor|Scalar|Scalar_Tensor": lambda x, y: xp.remainder(x, _divisor(x, y)),
        "atan2": xp.atan2,
        "copysign.Tensor|Scalar": xp.copysign,
        "hypot": xp.hypot,
    },
)
rules(
    Cast.WORKING,
    {
        "rsqrt": _POWERS[-0.5],
        "round.decimals": xp.round,
        "leaky_relu": lambda x, slope: xp.where(x > 0, x, x * slope),
        "silu": lambda x: x * nn.SIGMOID(x),
        "mish": lambda x: x * xp.tanh(_softplus(x)),
        "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    },
)
rules(
    Cast.COMMON,
    {
        "eq.Tensor|Scalar": xp.equal,
        "isclose": xp.isclose,
        "isin.Tensor_Tensor|Tensor_Scalar": lambda x, y, unique, invert: xp.isin(
            x, y, invert=invert
        ),
        "ne.Tensor|Scalar": xp.not_equal,
        "lt.Tensor|Scalar": xp.less,
        "le.Tensor|Scalar": xp.less_equal,
        "gt.Tensor|Scalar": xp.greater,
        "ge.Tensor|Scalar": xp.greater_equal,
    },
)
_ON_ANY_DTYPE = "abs isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not"
rules(Cast.NONE, {name: getattr(xp, name) for name in _ON_ANY_DTYPE.split()})
