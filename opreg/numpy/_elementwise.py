"""NumPy's functions that work element by element but are not public ufuncs."""

from __future__ import annotations

import math
import operator
from typing import Any, overload

import numpy as np
from numpy._core.umath import clip as clip_ufunc  # type: ignore[attr-defined]

from opreg._core import Tensor, abstract_tensor, as_scalar, call, define_builtin, wrap
from opreg._core.accumulation import is_narrow, widened
from opreg._core.results import wrap_bare
from opreg._errors import CallError, RangeError, ShapeError
from opreg._ops import pointwise as p
from opreg._ops.basics import copy
from opreg._ops.pointwise import JOINTLY_LINEAR, autograd_options, flat, kind
from opreg._ops.protocol import np_protocol
from opreg._ops.writes import assign
from opreg._symbolic import SymInt, sym_max, sym_min
from opreg.numpy._conversion import asarray, operand_of, tensor_of
from opreg.numpy._creation import full, zeros_like
from opreg.numpy._direct import is_open, plain
from opreg.numpy._dtypes import BOOL, NUMBERS, cast, result_type
from opreg.numpy._manipulation import imag
from opreg.numpy._outputs import write_out
from opreg.numpy._placement import gathered
from opreg.numpy._pointwise import FUNCTIONS, common_shape, constants, pointwise, run
from opreg.numpy._protocols import implements
from opreg.numpy._releases import BEFORE_2_4

__all__ = [
    "allclose",
    "angle",
    "array_equal",
    "clip",
    "isclose",
    "isneginf",
    "isposinf",
    "nan_to_num",
    "polyval",
    "round",
    "select",
    "sinc",
    "where",
]

_MISSING: Any = object()


def _where_abstract(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = x.dtype if x.dtype == y.dtype and x.dtype.isnative else result_type(x, y)
    return abstract_tensor(common_shape((condition, x, y)), dtype, condition.device)


def _where_composite(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = result_type(x, y)
    return run(p.WHERE, cast(condition, BOOL), cast(x, dtype), cast(y, dtype))


WHERE = define_builtin(
    "opreg::where(Tensor condition, Tensor x, Tensor y) -> Tensor",
    cpu=np.where,
    abstract=_where_abstract,
    composite=_where_composite,
    **autograd_options(("condition", "x", "y"), p.WHERE.rules),
    elementwise=True,
    linear=JOINTLY_LINEAR,
)


@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Any, x: Any, y: Any, /) -> Tensor: ...
@implements(np.where)
def where(condition: Any, x: Any = _MISSING, y: Any = _MISSING, /) -> Any:
    """`x` where `condition` holds and `y` elsewhere. With neither, it is `nonzero(condition)`."""
    if x is _MISSING:
        return np_protocol.nonzero(tensor_of(condition))
    if y is _MISSING:
        raise ShapeError("where takes both of x and y, or neither.")
    if is_open(WHERE, np.where):
        test, a, b = plain(condition), plain(x), plain(y)
        if test is not None and a is not None and b is not None:
            try:
                return wrap(np.where(test, a, b))
            except (TypeError, ValueError, OverflowError):
                pass  # The long way words the error.
    given = (condition, x, y)
    condition = cast(operand_of(condition, given), BOOL)
    sides = [side if type(side) in NUMBERS else operand_of(side, given) for side in (x, y)]
    if type(sides[0]) is not Tensor or type(sides[1]) is not Tensor:
        dtype = result_type(*sides)
        sides = [_wrapping(side, dtype, [condition, *sides]) for side in sides]
    return call(WHERE, *gathered([condition, *sides]))


def _wrapping(value: Any, dtype: np.dtype[Any], others: list[Any]) -> Tensor:
    """Unlike a ufunc, NumPy's `where` may let an integer wrap around."""
    try:
        return constants([value, *others], [dtype])[0]
    except RangeError as error:
        try:
            return wrap_bare(np.where(True, value, np.zeros((), dtype)))
        except OverflowError:
            raise error from None


@pointwise(
    clip_ufunc,
    lambda g, x, min, max: where((x < min) | (x > max), 0, g),
    lambda g, x, min, max: where((x < min) & (min <= max), g, 0),
    lambda g, x, min, max: where((x > max) | ((x < min) & (min > max)), g, 0),
    widen=False,
    names=("x", "min", "max"),
)
def _clip(x: Any, min: Any, max: Any) -> Any:
    held = np_protocol.minimum(np_protocol.maximum(x, min), max)
    # On a tie, the extrema would share the gradient that one operand gets whole.
    chosen = where((x > max) | (min > max), max, where(x < min, min, x))
    return where(held == chosen, chosen, held)


@implements(np.clip)
def clip(
    x: Any,
    /,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    **options: Any,
) -> Any:
    """`x` held between two bounds, either of which may be None."""
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ShapeError("clip takes its bounds by position or as min= and max=, but not both.")
    x = tensor_of(x)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":  # A Python int beyond the dtype's range is no bound at all.
        info = np.iinfo(x.dtype)
        low = sym_max(low, info.min) if type(low) in (int, SymInt) else low
        high = sym_min(high, info.max) if type(high) in (int, SymInt) else high
    if out is not None:
        options["out"] = out
    if low is None:
        return (
            np_protocol.positive(x, **options)
            if high is None
            else np_protocol.minimum(x, high, **options)
        )
    return (
        np_protocol.maximum(x, low, **options) if high is None else _clip(x, low, high, **options)
    )


def _round_composite(x: Tensor, decimals: int) -> Any:
    if x.dtype.kind == "c":
        return NotImplemented
    if x.dtype.kind in "iu" and decimals >= 0:
        return copy(x, "K")
    scale = float(f"1e{abs(decimals)}")
    return cast(
        np_protocol.rint(x * scale) / scale
        if decimals >= 0
        else np_protocol.rint(x / scale) * scale,
        x.dtype,
    )


ROUND = define_builtin(
    "opreg::round(Tensor x, int decimals) -> Tensor",
    cpu=np.round,
    abstract=lambda x, decimals: abstract_tensor(x.shape, x.dtype, x.device),
    composite=_round_composite,
    autograd=lambda ctx, grad: flat(grad),
    saves=(),
    elementwise=True,
)


@implements(np.round, np.around)
def round(x: Any, /, decimals: int = 0, out: Any = None) -> Any:
    """`x` rounded to `decimals` places. A tie goes to the even side."""
    given, x, decimals = x, tensor_of(x), operator.index(decimals)
    if x.dtype.kind in "iu" and decimals >= 0:
        if BEFORE_2_4 and out is None and x.ndim:
            return asarray(given)
        return write_out(copy(x, "K") if out is not None else as_scalar(copy(x, "K")), out)
    if decimals == 0 and x.dtype.kind != "c":  # NumPy rounds a complex copy, in its byte order.
        return np_protocol.rint(x) if out is None else np_protocol.rint(x, out)
    if x.dtype.kind == "b":
        raise CallError("round cannot give decimals of a bool. Convert it with astype() first.")
    return write_out(as_scalar(call(ROUND, x, decimals)), out)


@implements(np.fix)
def _fix(x: Any, out: Any = None) -> Any:
    return np_protocol.trunc(tensor_of(x), out=out)


def _is_infinity(name: str, x: Any, infinity: float, out: Any) -> Any:
    x = tensor_of(x)
    if x.dtype.kind == "c":
        raise CallError(f"{name} cannot take {x.dtype}, whose infinities have no one sign.")
    return write_out(np_protocol.isinf(x) & (x > 0 if infinity > 0 else x < 0), out)


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Any:
    """Where `x` is positive infinity."""
    return _is_infinity("isposinf", x, math.inf, out)


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Any:
    """Where `x` is negative infinity."""
    return _is_infinity("isneginf", x, -math.inf, out)


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """`x` with NaN replaced by `nan`, and infinities by the largest finite values."""
    x = tensor_of(x)
    result = asarray(x, copy=bool(copy or x._scalar) or None)
    if issubclass(x.dtype.type, np.inexact):  # NumPy leaves the floats of ml_dtypes as they are.
        info = np.finfo(x.dtype)
        for part in (result.real, result.imag) if x.dtype.kind == "c" else (result,):
            value = part
            for found, instead in (
                (np_protocol.isnan(part), nan),
                (part == math.inf, info.max if posinf is None else posinf),
                (part == -math.inf, info.min if neginf is None else neginf),
            ):
                value = where(found, cast(operand_of(instead, (x,)), part.dtype), value)
            assign(part, value)
    return result if result.shape else result[()]


@implements(np.isclose)
def isclose(
    a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Where `a` is within `atol + rtol * abs(b)` of `b`."""
    given = (a, b, rtol, atol)
    a, b, rtol, atol = (x if type(x) in NUMBERS else operand_of(x, given) for x in given)
    b = cast(b, result_type(b, 1.0)) if type(b) is Tensor else b * 1.0
    finite = np_protocol.isfinite(b) if type(b) is Tensor else abs(b) < math.inf
    with np.errstate(invalid="ignore"):
        close: Tensor = FUNCTIONS[np.less_equal](abs(a - b), atol + rtol * abs(b)) & finite | (
            a == b
        )
    return close | ((a != a) & (b != b)) if equal_nan else close


@implements(np.allclose)
def allclose(
    a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere. Unlike NumPy's, the answer is a scalar Tensor."""
    result: Tensor = np_protocol.all(isclose(a, b, rtol, atol, equal_nan))
    return result


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    """Whether the shapes and all elements agree. Unlike NumPy's, the answer is a scalar Tensor."""
    a, b = operand_of(a1, (a2,)), operand_of(a2, (a1,))
    if a.shape != b.shape:
        return as_scalar(full((), False, device=a.device))
    result: Tensor = np_protocol.all(
        (a == b) | (np_protocol.isnan(a) & np_protocol.isnan(b)) if equal_nan else a == b
    )
    return result


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    """The choice of the first condition that holds, and `default` where none does."""
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise ShapeError("select needs as many choices as conditions, and at least one.")
    conditions = [operand_of(condition, choicelist) for condition in condlist]
    if any(condition.dtype != BOOL for condition in conditions):
        raise CallError("select needs conditions of dtype bool.")
    given = (*choicelist, default)
    values = [x if type(x) in NUMBERS else operand_of(x, conditions) for x in given]
    dtype = result_type(*values)
    *choices, result = (cast(_wrapping(x, dtype, conditions), dtype) for x in values)
    for condition, choice in zip(reversed(conditions), reversed(choices), strict=True):
        result = where(condition, choice, result)
    return asarray(result, order="C")


@implements(np.sinc)
def sinc(x: Any) -> Tensor:
    """sin(pi x) / (pi x), which is 1 at 0."""
    angle = math.pi * tensor_of(x)
    at_zero = angle == 0
    safe = where(at_zero, 1, angle)
    # The series has the right value at 0, and the right first two derivatives.
    small = where(at_zero, angle, 0)
    return as_scalar(where(at_zero, 1 - small * small / 6, np_protocol.sin(safe) / safe))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Tensor:
    """The argument of a complex number."""
    z = tensor_of(z)
    result: Tensor = (
        np_protocol.arctan2(z.imag, z.real) if kind(z.dtype) == "c" else np_protocol.arctan2(0, z)
    )
    return result * (180 / math.pi) if deg else result


implements(np.isreal)(lambda x: imag(x) == 0)
implements(np.iscomplex)(lambda x: imag(x) != 0)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    """The polynomial whose coefficients are `p`, highest power first, at `x`."""
    coefficients, x = operand_of(p, (x,)), operand_of(x, (p,))
    result = zeros_like(x)
    if not len(coefficients):
        return result
    dtype = np.add.resolve_dtypes((x.dtype, coefficients.dtype, None))[-1]
    if is_narrow(dtype):
        result, x, coefficients = widened((result, x, coefficients))
    for coefficient in coefficients:
        result = result * x + coefficient
    return result.astype(dtype, copy=False)
