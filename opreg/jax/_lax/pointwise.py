"""The ufuncs, and the primitives that work element by element.

Each function gets operands of one shape in the dtypes of NumPy's loop, with float32 for a narrower
float. A ufunc that has none here for some kind of dtype is decomposed.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._errors import ShapeError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.pointwise import kind
from opreg.jax._lax import complex_math
from opreg.jax._lax.checks import insist
from opreg.jax._lax.numerics import (
    DType,
    Function,
    bits_of,
    broadcast,
    cast,
    divide,
    fence,
    slopes,
    where,
    widened,
)
from opreg.jax._lax.ranges import known, lies_within
from opreg.jax._lax.table import RULES, dtype_of
from opreg.numpy._pointwise import OPS, loop_of

_UFUNCS = {op.name: ufunc for ufunc, op in OPS.items() if op.name.startswith("opreg::")}


def _share(t: Any, loses: Any, ties: Any) -> Any:
    return where(loses, 0, where(ties, t * 0.5, t))


def _larger(x: Any, y: Any) -> Any:
    """XLA's own drops a NaN once it is fused into a large reduction."""
    return where((x > y) | (x != x), x, y)


def _smaller(x: Any, y: Any) -> Any:
    return where((x < y) | (x != x), x, y)


_maximum = slopes(
    lambda t, out, x, y: _share(t, x < y, x == y), lambda t, out, x, y: _share(t, y < x, x == y)
)(_larger)
_minimum = slopes(
    lambda t, out, x, y: _share(t, y < x, x == y), lambda t, out, x, y: _share(t, x < y, x == y)
)(_smaller)
_absolute = slopes(lambda t, out, x: t * lax.sign(x))(lambda x: lax.abs(x))
_fmod = slopes(lambda t, out, x, y: t, lambda t, out, x, y: -t * jnp.rint((x - out) / y))(
    lambda x, y: lax.rem(x, y)
)
# JAX's slope is `out + 1`, which is 0 long before exp(x) is.
_expm1 = slopes(lambda t, out, x: t * lax.exp(x))(lambda x: where(x == 0, x, lax.expm1(x)))


@slopes(
    lambda t, out, x, low, high: where((x < low) | (x > high), 0, t),
    lambda t, out, x, low, high: where((x < low) & (low <= high), t, 0),
    lambda t, out, x, low, high: where((x > high) | ((x < low) & (low > high)), t, 0),
)
def _clip(x: Any, low: Any, high: Any) -> Any:
    held = _smaller(_larger(x, low), high)
    chosen = where((x > high) | (low > high), high, where(x < low, low, x))
    return where(held == chosen, chosen, held)  # They differ in NaNs and signs of zeros.


@slopes(
    lambda t, out, x, y: t * y * _power(x, where((y == 0) & (x == 0), 1, y - 1)),
    lambda t, out, x, y: t * out * lax.log(where((x == 0) & (y >= 0), 1, x)),
)
def _power(x: Any, y: Any) -> Any:
    return lax.pow(x, y)


@slopes(lambda t, out, x: t / x)
def _log(x: Any) -> Any:
    """A subnormal is read from its bits. Taken for 0, it would give -inf."""
    info, bits = jnp.finfo(x.dtype), bits_of(x)
    is_tiny = (bits > 0) & (bits < 1 << info.nmant)
    result = lax.log(where(is_tiny, bits.astype(x.dtype), x))
    return where(is_tiny, result + (info.minexp - info.nmant) * math.log(2), result)


@slopes(lambda t, out, x: t / (1 + x))
def _log1p(x: Any) -> Any:
    if x.dtype != np.float64:
        return lax.log1p(x)
    return where(x < -0.25, lax.log(1 + x), lax.log1p(x))  # Near -0.4, XLA's loses two digits.


def _integer_power(x: Any, y: Any) -> Any:
    """By squaring, over all the bits of `y`. JAX's own reads only six."""

    def step(state: Any, _: None) -> Any:
        result, x, y = state
        return (where(y & 1 == 1, result * x, result), x * x, y >> 1), None

    zero = (x ^ y) & 0  # Under `shard_map`, each part of the state must vary as the whole does.
    return lax.scan(step, (zero + 1, x + zero, y + zero), length=8 * x.dtype.itemsize)[0][0]


def _floor_divmod(x: Any, y: Any) -> tuple[Any, Any]:
    """XLA defines what C does not, so only a divisor of 0 needs care."""
    quotient, rest = lax.div(x, y), lax.rem(x, y)
    is_above = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = (
        where(is_above, quotient - 1, quotient),
        where(is_above, rest + y, rest),
    )
    return where(y == 0, 0, quotient), where(y == 0, 0, rest)


def _gcd(x: Any, y: Any) -> Any:
    def step(pair: Any) -> Any:
        x, y = pair
        return where(y == 0, x, y), where(y == 0, y, lax.rem(x, y))

    zero = (x ^ y) & 0
    return jnp.abs(lax.while_loop(lambda pair: pair[1].any(), step, (x + zero, y + zero))[0])


def _right_shift(x: Any, y: Any) -> Any:
    return (lax.shift_right_arithmetic if x.dtype.kind == "i" else lax.shift_right_logical)(x, y)


def _same(x: Any) -> Any:
    return x


def _on_truths(fn: Function) -> Function:
    return lambda *operands: fn(*[cast(x, np.dtype(bool)) for x in operands])


# By the kinds of dtype that they take, then by name.
_TABLES: dict[str, dict[str, Any]] = {
    "biufc": {
        "equal": lax.eq,
        "not_equal": lax.ne,
        "isnan": jnp.isnan,
        "isinf": jnp.isinf,
        "isfinite": jnp.isfinite,
        "logical_not": _on_truths(lax.bitwise_not),
        "logical_and": _on_truths(lax.bitwise_and),
        "logical_or": _on_truths(lax.bitwise_or),
        "logical_xor": _on_truths(lax.bitwise_xor),
        "positive": _same,
    },
    "biuf": {"less": lax.lt, "less_equal": lax.le, "greater": lax.gt, "greater_equal": lax.ge},
    "iufc": {"add": lax.add, "subtract": lax.sub, "negative": lax.neg},
    "iuf": {"multiply": lax.mul, "square": lambda x: x * x, "conjugate": _same},
    "b": {"add": lax.bitwise_or, "multiply": lax.bitwise_and},
    "biu": {
        "bitwise_and": lax.bitwise_and,
        "bitwise_or": lax.bitwise_or,
        "bitwise_xor": lax.bitwise_xor,
        "invert": lax.bitwise_not,
        "absolute": jnp.abs,
        **dict.fromkeys(("maximum", "fmax"), lax.max),
        **dict.fromkeys(("minimum", "fmin"), lax.min),
        "clip": lambda x, low, high: lax.min(lax.max(x, low), high),
    },
    "iu": {
        "divide": lax.div,
        "floor_divide": lambda x, y: _floor_divmod(x, y)[0],
        "remainder": lambda x, y: _floor_divmod(x, y)[1],
        "divmod": _floor_divmod,
        "fmod": lambda x, y: where(y == 0, 0, lax.rem(x, y)),
        "power": _integer_power,
        "gcd": _gcd,
        "left_shift": lax.shift_left,
        "right_shift": _right_shift,
        "bitwise_count": lambda x: lax.population_count(jnp.abs(x)),
    },
    "f": {
        "divide": divide,
        "reciprocal": lambda x: divide(jnp.ones_like(x), x),
        "fmod": _fmod,
        **dict.fromkeys(("power", "float_power"), _power),
        **dict.fromkeys(("absolute", "fabs"), _absolute),
        "maximum": _maximum,
        "minimum": _minimum,
        "clip": _clip,
        "floor": lax.floor,
        "ceil": lax.ceil,
        "trunc": lambda x: where(x < 0, lax.ceil(x), lax.floor(x)),
        "rint": jnp.rint,
        "signbit": jnp.signbit,
        "sqrt": lax.sqrt,
        "exp": lax.exp,
        "expm1": _expm1,
        "log": _log,
        "log1p": _log1p,
        "sin": lax.sin,
        "cos": lax.cos,
        "tan": lax.tan,
        "arctan": lax.atan,
        "tanh": lax.tanh,
        "erf": lax.erf,
    },
    "c": complex_math.FUNCTIONS,
}
_FUNCTIONS = {
    (name, letter): fn
    for kinds, table in _TABLES.items()
    for letter in kinds
    for name, fn in table.items()
}


def _apply(fn: Function, loop: tuple[DType, ...], *operands: Any) -> Any:
    """`loop` has the dtypes of the operands, then those of the results."""
    wide = [widened(cast(x, dtype)) for x, dtype in zip(operands, loop, strict=False)]
    result = fn(*jnp.broadcast_arrays(*map(fence, wide)))
    if type(result) is tuple:
        return tuple(map(cast, result, loop[len(operands) :]))
    return cast(result, loop[-1])


def _rule_for(name: str, loop: tuple[DType, ...], count: int) -> Rule | None:
    kinds = {kind(dtype) for dtype in loop[:count]}
    fn = _FUNCTIONS.get((name, kinds.pop())) if len(kinds) == 1 else None
    if fn is None:
        return None
    return partial(_raise_to if "power" in name else _apply, fn, loop)


def ufunc_rule(ufunc: np.ufunc, *dtypes: DType) -> Rule | None:
    """The ufunc on arrays of these dtypes, unless it must be decomposed."""
    return _rule_for(ufunc.__name__, loop_of((ufunc, *dtypes)), ufunc.nin)


@RULES.maker(*_UFUNCS)
def _ufunc(node: Node) -> Rule | None:
    return ufunc_rule(_UFUNCS[node.op.name], *[x.dtype for x in node._values])


_PRIMITIVES = (
    "add", "subtract", "multiply", "divide", "fmod", "power", "maximum", "minimum", "less", "equal",
    "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "floor", "rint",
    "sqrt", "exp", "log", "sin", "cos", "arctan", "tanh", "erf",
)  # fmt: skip


@RULES.maker(*[f"prim::{name}" for name in _PRIMITIVES])
def _primitive(node: Node) -> Rule | None:
    loop = (*[x.dtype for x in node._values], dtype_of(node))
    return _rule_for(node.op.name.removeprefix("prim::"), loop, len(node._values))


def _raise_to(fn: Function, loop: tuple[DType, ...], x: Any, y: Any) -> Any:
    """A constant exponent often allows products, which are many times as fast as `pow`."""
    letter = kind(loop[0])
    if letter == "i" and x.size != 0 and not lies_within(y, 0, 2**63):
        insist(y >= 0, ShapeError, "integers to negative integer powers are not allowed.")
    data = known(y)
    if data is not None and data.size and letter != "c" and (data == data.flat[0]).all():
        exponent = data.flat[0].item()
        if exponent in (1, 2, 3, 4) or (letter != "f" and 0 <= exponent < 2**63):
            return _apply(lambda x, y: lax.integer_pow(x, int(exponent)), loop, x, y)
        # As in NumPy, though -inf then gives NaN.
        if exponent == 0.5 and not y.ndim and loop[0] in (np.float32, np.float64):
            return _apply(lambda x, y: lax.sqrt(x), loop, x, y)
    return _apply(fn, loop, x, y)


@RULES.maker("prim::where", "opreg::where")
def _where(node: Node) -> Rule:
    dtype = dtype_of(node)

    def choose(condition: Any, x: Any, y: Any) -> Any:
        shape = jnp.broadcast_shapes(condition.shape, x.shape, y.shape)
        sides = [broadcast(cast(side, dtype), shape) for side in (x, y)]
        return where(cast(condition, np.dtype(bool)), *sides)

    return choose


@RULES.rule("opreg::round", when=lambda node: dtype_of(node).kind == "c")
def _round_parts(x: Any, decimals: int) -> Any:
    scale = float(f"1e{abs(decimals)}")

    def rounded(part: Any) -> Any:
        if decimals >= 0:
            return divide(jnp.rint(fence(part) * scale), scale)
        return jnp.rint(divide(part, scale)) * scale

    return lax.complex(rounded(x.real), rounded(x.imag))
