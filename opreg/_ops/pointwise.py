"""Primitives that work element by element, on operands of one shape and one dtype.

What a meaning leaves open, such as an integer divided by zero, no decomposition asks for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opreg._core import Op, Tensor, abstract_tensor, define_builtin, is_floating
from opreg._core.facts import BILINEAR, UNARY_LINEAR
from opreg._errors import CallError, ShapeError
from opreg._ops.basics import full_like
from opreg._ops.erf import erf
from opreg._ops.protocol import np_protocol
from opreg._symbolic import expect

# The gradient of one operand. After the result's gradient `g`, its parameters name what it reads:
# operands, or `out`. None stands for an operand that has no gradient.
Rule: TypeAlias = Callable[..., Any] | None

JOINTLY_LINEAR = (("x", "y"),)
_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "floating"}


class Pointwise(NamedTuple):
    op: Op
    rules: Sequence[Rule]


def kind(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a dtype, with "f" for bfloat16 and float8 as well."""
    return "f" if dtype.kind == "V" and is_floating(dtype) else dtype.kind


def autograd_options(names: Sequence[str], rules: Sequence[Rule]) -> dict[str, Any]:
    """The `autograd` and `saves` of a pointwise op with these operands."""
    if not rules:
        return {}
    reads = [_parameters(rule)[1:] if rule else () for rule in rules]
    operands = list(zip(names, rules, reads, strict=True))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, gradients = ctx.needs_grad, []
        for name, rule, read in operands:
            wanted = rule and getattr(needs, name)
            saved = [_saved(ctx, each, grad) for each in read] if wanted and read else ()
            gradients.append(rule(grad, *saved) if rule and wanted else None)
        return tuple(gradients)

    saves = dict.fromkeys(0 if name == "out" else name for read in reads for name in read)
    return {"autograd": backward, "saves": list(saves)}


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _saved(ctx: Any, name: str, grad: Tensor) -> Any:
    if name == "out":
        return ctx.outputs[0]
    value = getattr(ctx.inputs, name)
    # The op promoted its operands, so a rule must too: `y - 1` is wrong for an unsigned y.
    if value.dtype == grad.dtype or name in ("condition", "exponent"):
        return value
    return value.astype(grad.dtype)


def flat(g: Tensor) -> Any:
    """The rule of a function that is constant between its steps."""
    return full_like(g, 0)


def _check(name: str, kinds: str, operands: Sequence[Any]) -> None:
    """Reads only shapes and dtypes, so a kernel and an Abstract impl share it."""
    shape, dtype = operands[-1].shape, operands[-1].dtype
    if name == "where" and operands[0].dtype != np.bool_:
        raise CallError(f"prim::where needs a bool condition, but got {operands[0].dtype}.")
    if name != "where" and kind(dtype) not in kinds:
        wanted = " or ".join(_KIND_NAMES[letter] for letter in kinds)
        raise CallError(f"prim::{name} needs a {wanted} dtype, but got {dtype}.")
    if len(operands) > 1 and operands[-2].dtype != dtype:
        raise CallError(f"prim::{name} does not promote, but got {operands[-2].dtype} and {dtype}.")

    def error() -> Exception:
        shapes = " and ".join(str(x.shape) for x in operands)
        return ShapeError(f"prim::{name} does not broadcast, but got shapes {shapes}.")

    for x in operands[:-1]:
        if x.ndim != len(shape):
            raise error()
        for a, b in zip(x.shape, shape, strict=True):
            if a is not b:
                expect(a == b, error)


def _define(
    signature: str,
    kinds: str,
    compute: Callable[..., Any],
    meaning: str,
    *rules: Rule,
    linear: tuple[tuple[str, ...], ...] = (),
) -> Pointwise:
    name, *names = signature.split()
    compares = name in ("less", "equal")

    def cpu(*operands: Any) -> Any:
        _check(name, kinds, operands)
        # A decomposition computes both sides of a choice, so a warning would be a false alarm.
        with np.errstate(all="ignore"):
            result = compute(*operands)
        return np.asarray(result) if isinstance(result, np.generic) else result

    def abstract(*operands: Tensor) -> Tensor:
        _check(name, kinds, operands)
        x = operands[-1]
        return abstract_tensor(x.shape, np.dtype(np.bool_) if compares else x.dtype, x.device)

    schema = f"prim::{name}({', '.join(f'Tensor {each}' for each in names)}) -> Tensor"
    op = define_builtin(
        schema,
        cpu=cpu,
        abstract=abstract,
        stacked=True,
        elementwise=True,
        linear=linear,
        **autograd_options(names, rules),
    )
    op.__doc__ = meaning
    return Pointwise(op, rules)


def _divide(x: Any, y: Any) -> Any:
    return np.divide(x, y) if kind(x.dtype) == "f" else (x - np.fmod(x, y)) // y


def _power_base(g: Any, x: Any, y: Any) -> Any:
    # x ** 0 is flat at 0 too, where the formula would give 0 * inf.
    return g * y * x ** np_protocol.where((y == 0) & (x == 0), 1, y - 1)


def _power_exponent(g: Any, x: Any, y: Any, out: Any) -> Any:
    return g * out * np_protocol.log(np_protocol.where((x == 0) & (y >= 0), 1, x))


def _share(g: Any, loses: Any, ties: Any) -> Any:
    return np_protocol.where(loses, 0, np_protocol.where(ties, g * 0.5, g))


ADD = _define(
    "add x y",
    "iuf",
    np.add,
    "x + y. Integers wrap around.",
    lambda g: g,
    lambda g: g,
    linear=JOINTLY_LINEAR,
)
SUBTRACT = _define(
    "subtract x y",
    "iuf",
    np.subtract,
    "x - y. Integers wrap around.",
    lambda g: g,
    lambda g: -g,
    linear=JOINTLY_LINEAR,
)
MULTIPLY = _define(
    "multiply x y",
    "iuf",
    np.multiply,
    "x * y. Integers wrap around.",
    lambda g, y: g * y,
    lambda g, x: g * x,
    linear=BILINEAR,
)
DIVIDE = _define(
    "divide x y",
    "iuf",
    _divide,
    "x / y as in C: an integer quotient is rounded towards zero, and its y is never 0 or -1.",
    lambda g, y: g / y,
    lambda g, y, out: -(g * out) / y,
    linear=UNARY_LINEAR,
)
FMOD = _define(
    "fmod x y",
    "iuf",
    np.fmod,
    "C's fmod or %: the exact remainder, with the sign of x. An integer y is never 0 or -1.",
    lambda g: g,
    lambda g, x, y, out: -g * np_protocol.rint((x - out) / y),
)
POWER = _define(
    "power x y",
    "iuf",
    np.power,
    "x to the power y, as C's pow. Integers are exact and wrap around, and fail if y < 0.",
    _power_base,
    _power_exponent,
)
MAXIMUM = _define(
    "maximum x y",
    "iuf",
    np.maximum,
    "The larger of x and y, or NaN if either is NaN. Of 0.0 and -0.0 it may be either.",
    lambda g, x, y: _share(g, x < y, x == y),
    lambda g, x, y: _share(g, y < x, x == y),
)
MINIMUM = _define(
    "minimum x y",
    "iuf",
    np.minimum,
    "The smaller of x and y, or NaN if either is NaN. Of 0.0 and -0.0 it may be either.",
    lambda g, x, y: _share(g, y < x, x == y),
    lambda g, x, y: _share(g, x < y, x == y),
)
LESS = _define("less x y", "iuf", np.less, "Whether x < y, as bool. False if either is NaN.")
EQUAL = _define("equal x y", "biuf", np.equal, "Whether x == y, as bool. False if either is NaN.")
WHERE = _define(
    "where condition x y",
    "",
    np.where,
    "x where the bool condition holds, and y elsewhere.",
    None,
    lambda g, condition: np_protocol.where(condition, g, 0),
    lambda g, condition: np_protocol.where(condition, 0, g),
    linear=JOINTLY_LINEAR,
)
AND = _define("bitwise_and x y", "biu", np.bitwise_and, "x & y, of bools or integers.")
OR = _define("bitwise_or x y", "biu", np.bitwise_or, "x | y, of bools or integers.")
XOR = _define("bitwise_xor x y", "biu", np.bitwise_xor, "x ^ y, of bools or integers.")
LEFT_SHIFT = _define(
    "left_shift x y",
    "iu",
    np.left_shift,
    "x << y, dropping the bits that leave. y is at least 0 and below the width of the dtype.",
)
RIGHT_SHIFT = _define(
    "right_shift x y",
    "iu",
    np.right_shift,
    "x >> y, keeping the sign. y is at least 0 and below the width of the dtype.",
)
FLOOR = _define("floor x", "f", np.floor, "The largest whole number that is not above x.", flat)
RINT = _define("rint x", "f", np.rint, "The nearest whole number; of two, the even one.", flat)
SQRT = _define("sqrt x", "f", np.sqrt, "The square root of x.", lambda g, out: g / (2 * out))
EXP = _define("exp x", "f", np.exp, "e to the power x.", lambda g, out: g * out)
LOG = _define("log x", "f", np.log, "The natural logarithm of x.", lambda g, x: g / x)
SIN = _define("sin x", "f", np.sin, "The sine of x radians.", lambda g, x: g * np_protocol.cos(x))
COS = _define(
    "cos x", "f", np.cos, "The cosine of x radians.", lambda g, x: -g * np_protocol.sin(x)
)
ARCTAN = _define(
    "arctan x", "f", np.arctan, "The inverse tangent, in radians.", lambda g, x: g / (1 + x * x)
)
TANH = _define(
    "tanh x",
    "f",
    np.tanh,
    "The hyperbolic tangent of x, with a small relative error near 0 too.",
    lambda g, out: g * (1 - out * out),
)
ERF = _define(
    "erf x",
    "f",
    erf,
    "The error function of x.",
    lambda g, x: g * (2 / math.sqrt(math.pi)) * np_protocol.exp(-(x * x)),
)
