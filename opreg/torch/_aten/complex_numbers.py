"""Rules for the ufuncs on complex numbers, whose Composites take only real ones."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opreg.torch._aten.dtypes import by_parts, filled
from opreg.torch._aten.pointwise import Kernel, define
from opreg.torch._aten.table import RULES


def _lexical(strictly: Kernel, finally_: Kernel) -> Kernel:
    """NumPy's order: by real parts, then by imaginary ones."""

    def compare(x: Tensor, y: Tensor) -> Tensor:
        ahead = strictly(x.real, y.real) & ~x.imag.isnan() & ~y.imag.isnan()
        return ahead | ((x.real == y.real) & finally_(x.imag, y.imag))

    return compare


_less_equal, _greater_equal = _lexical(torch.lt, torch.le), _lexical(torch.gt, torch.ge)


def _extreme(holds: Kernel, keeps_nan: bool) -> Kernel:
    return lambda x, y: torch.where((x if keeps_nan else y).isnan() | holds(x, y), x, y)


def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    def is_above(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(a.real == b.real, a.imag > b.imag, a.real > b.real)

    x = torch.where(x.isnan() | is_above(x, low), x, low)
    return torch.where(x.isnan() | is_above(high, x), x, high)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Smith's method, which scales by the larger part of y."""
    is_flat = y.real.abs() >= y.imag.abs()
    large, small = torch.where(is_flat, y.real, y.imag), torch.where(is_flat, y.imag, y.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = torch.where(is_flat, x.real + x.imag * ratio, x.real * ratio + x.imag) * scale
    imag = torch.where(is_flat, x.imag - x.real * ratio, x.imag * ratio - x.real) * scale
    size = large.abs()
    return torch.where(
        y == 0, torch.complex(x.real / size, x.imag / size), torch.complex(real, imag)
    )


def _reciprocal(x: Tensor) -> Tensor:
    is_flat = x.imag.abs() <= x.real.abs()
    large, small = torch.where(is_flat, x.real, x.imag), torch.where(is_flat, x.imag, x.real)
    ratio = small / large
    length = large + small * ratio
    return torch.complex(
        torch.where(is_flat, 1, ratio) / length, -torch.where(is_flat, ratio, 1) / length
    )


def _power(x: Tensor, y: Tensor) -> Tensor:
    """NumPy multiplies for whole powers below 100, so that 1j ** 2 is exactly -1."""
    is_whole = (y.imag == 0) & (y.real.abs() < 100) & (y.real == y.real.round())
    count = torch.where(is_whole, y.real.abs(), 0).to(torch.int32)
    one = torch.ones_like(x)
    product, factor = one, x
    for bit in range(7):
        is_set = (count >> bit) & 1 == 1
        product = torch.where(is_set, _multiply(product, factor), product)
        factor = _multiply(factor, torch.where(count >> bit > 1, factor, 1))
    result = torch.where(y.real < 0, _divide(one, product), product)
    square = _multiply(x, x)
    for exponent, short in enumerate((x, square, _multiply(x, square)), 1):
        result = torch.where(y == exponent, short, result)
    result = torch.where(is_whole, result, torch.pow(x, y))
    of_zero = torch.where(
        y.real > 0, 0, filled((), complex(torch.nan, torch.nan), y.dtype, y.device)
    )
    return torch.where(y == 0, 1, torch.where(x == 0, of_zero, result))


def _sign(x: Tensor) -> Tensor:
    size = x.abs()

    def part(mine: Tensor, other: Tensor) -> Tensor:
        endless = torch.where(mine.isinf(), torch.where(other.isinf(), torch.nan, mine.sign()), 0)
        return torch.where(size == 0, 0, torch.where(size.isinf(), endless, mine / size))

    return torch.complex(part(x.real, x.imag), part(x.imag, x.real))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return by_parts(lambda part: part * factor)(x)


def _expm1(x: Tensor) -> Tensor:
    half = torch.sin(x.imag / 2)
    real = torch.expm1(x.real) * torch.cos(x.imag) - 2 * half * half
    return torch.complex(real, torch.exp(x.real) * torch.sin(x.imag))


def _log1p(x: Tensor) -> Tensor:
    real = x.real + 1
    return torch.complex(torch.hypot(real, x.imag).log(), torch.atan2(x.imag, real))


def _truths(combine: Callable[..., Tensor]) -> Kernel:
    return lambda *xs: combine(*[x != 0 for x in xs])


_LN2, _LN10 = 0.6931471805599453, 2.302585092994046

define("add", c=by_parts(torch.add))
define("subtract", c=by_parts(torch.sub))
define("negative", c=by_parts(torch.neg))
define("rint", c=by_parts(torch.round))
define("positive", c=torch.clone)
define("conjugate", c=lambda x: torch.complex(x.real, -x.imag))
define("multiply", c=torch.mul)
define("square", c=lambda x: x * x)
define("divide", c=_divide)
define("reciprocal", c=_reciprocal)
define("power float_power", c=_power)
define("sign", c=_sign)
define("absolute", c=torch.abs)
define("exp2", c=lambda x: torch.exp(_scaled(x, _LN2)))
define("expm1", c=_expm1)
define("log1p", c=_log1p)
define("log2", c=lambda x: _scaled(torch.log(x), 1 / _LN2))
define("log10", c=lambda x: _scaled(torch.log(x), 1 / _LN10))
for _name in (
    *("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
    *("isnan", "isinf", "isfinite"),
):
    define(_name, c=getattr(torch, _name))

define("equal", c=torch.eq)
define("not_equal", c=torch.ne)
define("less", c=_lexical(torch.lt, torch.lt))
define("greater", c=_lexical(torch.gt, torch.gt))
define("less_equal", c=_less_equal)
define("greater_equal", c=_greater_equal)
define("maximum", c=_extreme(_greater_equal, keeps_nan=True))
define("minimum", c=_extreme(_less_equal, keeps_nan=True))
define("fmax", c=_extreme(_greater_equal, keeps_nan=False))
define("fmin", c=_extreme(_less_equal, keeps_nan=False))
define("clip", c=_clip)

for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    define(_name, c=_truths(getattr(torch, _name)))


@RULES.rule("opreg::round", when=lambda node: node.inputs[0].dtype.kind == "c")
def _round(x: Tensor, decimals: int) -> Tensor:
    scale = x.real.new_full((), 10.0) ** abs(decimals)
    if decimals >= 0:
        return by_parts(lambda part: torch.round(part * scale) / scale)(x)
    return by_parts(lambda part: torch.round(part / scale) * scale)(x)
