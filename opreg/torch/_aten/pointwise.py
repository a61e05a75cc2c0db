"""Rules for real ufuncs and pointwise primitives, and how any ufunc's rule is made."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg._errors import ShapeError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.numpy._pointwise import loop_of
from opreg.torch._aten import wrapping
from opreg.torch._aten.asserting import check
from opreg.torch._aten.dtypes import SIGN_BIT, accumulator, cast, is_compiling, kind, stand_in
from opreg.torch._aten.gradients import is_traced, may_be_differentiated, zero_with_gradient
from opreg.torch._aten.table import RULES, dtype_for, result_dtype

Kernel = Callable[..., Tensor]
_HIGHEST = 2**63 - 1


def _loop(node: Node) -> list[torch.dtype]:
    """The dtypes to which NumPy converts the operands."""
    dtypes = [x.dtype for x in node.inputs]
    if isinstance(ufunc := node.op.kernel("CPU"), np.ufunc):
        dtypes = list(loop_of((ufunc, *dtypes))[: ufunc.nin])
    return [dtype_for(dtype) for dtype in dtypes]


def _promoting(node: Node, kernel: Kernel, loop: list[torch.dtype]) -> Rule:
    """With all operands in one dtype, ATen's own promotion has nothing to do."""
    result, held = result_dtype(node), [stand_in(dtype) for dtype in loop]
    if loop == held == [dtype_for(x.dtype) for x in node.inputs] and result in (*loop, torch.bool):
        return kernel
    return lambda *xs: cast(kernel(*map(cast, map(cast, xs, loop), held)), result)


def define(names: str, **kernels: Kernel) -> None:
    """Each keyword has the letters of the `kind`s that its kernel takes, as their stand-ins.

    A bare name is that of a ufunc, and of the primitive if there is one.
    """

    def make(node: Node) -> Rule | None:
        loop = _loop(node)
        kinds = set(map(kind, loop))
        found = (kernel for letters, kernel in kernels.items() if kinds <= set(letters))
        kernel = next(found, None) if len(kinds) == 1 else None
        return kernel and _promoting(node, kernel, loop)

    for name in names.split():
        RULES.maker(*([name] if "::" in name else [f"opreg::{name}", f"prim::{name}"]))(make)


@RULES.maker("opreg::where", "prim::where")
def _where(node: Node) -> Rule:
    return _promoting(node, torch.where, [torch.bool, *[result_dtype(node)] * 2])


def _unsigned(compare: Kernel) -> Kernel:
    return lambda x, y: compare(x ^ SIGN_BIT, y ^ SIGN_BIT)


def _halved(x: Tensor) -> Tensor:
    return (x >> 1) & _HIGHEST


def _divide_signed(x: Tensor, y: Tensor) -> Tensor:
    """Inductor fails to bound a truncated quotient of symbolic sizes, but not a floored one."""
    if is_compiling():
        return torch.div(x - torch.fmod(x, y), y, rounding_mode="floor")
    return torch.div(x, y, rounding_mode="trunc")


def _divide_unsigned(x: Tensor, y: Tensor) -> Tensor:
    """Twice the quotient of half of x, which is at most one too small."""
    guess = torch.where(y < 0, 0, torch.div(_halved(x), y, rounding_mode="trunc") << 1)
    return guess + _unsigned(torch.ge)(x - guess * y, y)


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    """In steps, as ATen gives NaN where the quotient is too large for the dtype."""
    dtype, working = x.dtype, accumulator(x.dtype)
    x, y = cast(x, working), cast(y, working)
    step, held = 2.0 ** (990 if working is torch.float64 else 120), y.detach()
    rest = x.fmod(held * step * step).fmod(held * step).fmod(held)
    if may_be_differentiated(y):  # ATen's slope is the rounded quotient, so 10 for fmod(1, 0.1).
        rest = rest - zero_with_gradient(((x - rest) / y).detach().round() * y)
    return cast(rest, dtype)


def _expm1(x: Tensor) -> Tensor:
    """ATen's slope cancels far below 0, and Inductor computes exp(x) - 1."""
    if not may_be_differentiated(x):
        return torch.expm1(x)
    wide = cast(x, accumulator(x.dtype))
    is_near = wide.abs() < 1
    half = torch.tanh(torch.where(is_near, wide, 0) * 0.5)
    return cast(torch.where(is_near, 2 * half / (1 - half), wide.exp() - 1), x.dtype)


def _erf(x: Tensor) -> Tensor:
    """Inductor's is off by 2e-7 even near 0, so there a series stands in."""
    if x.dtype is torch.float64 or not is_traced(x):
        return torch.erf(x)
    wide = x.float()
    is_near = wide.abs() < 0.5
    near, series = torch.where(is_near, wide, 0), torch.zeros_like(wide)
    for n in reversed(range(6)):
        series = 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) - near * near * series
    return cast(torch.where(is_near, near * series, wide.erf()), x.dtype)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    x, y = torch.broadcast_tensors(x, y)
    check(y >= 0, ShapeError, "Integers to negative integer powers are not allowed. Use a float.")
    return torch.pow(x, y)


def _unsigned_power(x: Tensor, y: Tensor) -> Tensor:
    # From 64 on, the powers of any number repeat with a period that divides 2 ** 62.
    return torch.pow(x, torch.where(y < 0, (y & _HIGHEST) | 2**62, y))


def _inverse_root(x: Tensor) -> Tensor:
    """A power drops the sign of -0.0 and -inf, where a root does not."""
    return torch.rsqrt(torch.where(x.signbit() & ((x == 0) | (x == -torch.inf)), -x, x))


@RULES.maker("opreg::power")
def _constant_power(node: Node) -> Rule | None:
    """The powers for which ATen has a short way that gives what NumPy does."""
    exponent, loop = node.inputs[1].constant, _loop(node)
    if exponent is None or exponent.ndim or kind(loop[0]) not in "iUf":
        return None
    number = exponent.item()
    if number == -0.5:
        return _promoting(node, lambda x, y: _inverse_root(x), loop)
    is_wide_float = loop[0] in (torch.float32, torch.float64)
    if number not in ((2, 3, 0.5, -1) if is_wide_float else (2, 3)):
        return None
    if kind(loop[0]) != "f":
        return _promoting(node, lambda x, y: reduce(wrapping.multiply, [x] * int(number)), loop)
    number = number if number == 0.5 else int(number)
    return _promoting(node, lambda x, y: torch.pow(x, number), loop)


define("add", bf=torch.add, iU=wrapping.add)
define("subtract", f=torch.sub, iU=wrapping.subtract)
define("multiply", bf=torch.mul, iU=wrapping.multiply)
define("divide", f=torch.div, i=_divide_signed, U=_divide_unsigned)
define("prim::fmod", f=_fmod, i=torch.fmod, U=lambda x, y: x - _divide_unsigned(x, y) * y)
define("power float_power", f=torch.pow, i=_integer_power, U=_unsigned_power)
define("maximum", bif=torch.maximum, U=lambda x, y: _unsigned(torch.maximum)(x, y) ^ SIGN_BIT)
define("minimum", bif=torch.minimum, U=lambda x, y: _unsigned(torch.minimum)(x, y) ^ SIGN_BIT)
define("negative", f=torch.neg, iU=wrapping.negative)
define("square", f=torch.square, iU=lambda x: wrapping.multiply(x, x))
define("absolute fabs", f=torch.abs, i=wrapping.absolute)
define("gcd", i=lambda x, y: torch.gcd(x, y).abs())

define("equal", biUf=torch.eq)
define("not_equal", biUf=torch.ne)
define("less", bif=torch.lt, U=_unsigned(torch.lt))
define("less_equal", bif=torch.le, U=_unsigned(torch.le))
define("greater", bif=torch.gt, U=_unsigned(torch.gt))
define("greater_equal", bif=torch.ge, U=_unsigned(torch.ge))

define("bitwise_and", biU=torch.bitwise_and)
define("bitwise_or", biU=torch.bitwise_or)
define("bitwise_xor", biU=torch.bitwise_xor)
define("invert", biU=torch.bitwise_not)
define("prim::left_shift", iU=torch.bitwise_left_shift)
define(
    "prim::right_shift",
    i=torch.bitwise_right_shift,
    U=lambda x, y: torch.where(y == 0, x, _halved(x) >> (y - 1).clamp(min=0)),
)

define("rint", f=torch.round)
define("expm1", f=_expm1)
define("erf ufunc::erf.scipy", f=_erf)
# ATen's sinh and cosh overflow too soon, as does Inductor's arccosh. Its arctanh is coarse near 0.
for _name in (
    *("floor", "ceil", "trunc", "reciprocal", "sqrt", "exp", "exp2"),
    *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh"),
    *("arcsin", "arccos", "arctan", "arcsinh"),
    *("isnan", "isinf", "isfinite"),
):
    define(_name, f=getattr(torch, _name))


def _scipy(name: str, kernel: Any) -> None:
    define(f"ufunc::{name}.scipy", f=kernel)


for _name in ("erfc", "erfcx", "erfinv", "expit", "i0e", "i1e", "log_ndtr", "ndtri"):
    _scipy(_name, getattr(torch.special, _name))
_scipy("ndtr", lambda x: 0.5 * torch.erfc(x * -(0.5**0.5)))  # ATen's own loses the lower tail.
_scipy("gammaln", lambda x: torch.where(x == -torch.inf, x, torch.lgamma(x)))
_scipy("xlogy", torch.xlogy)
