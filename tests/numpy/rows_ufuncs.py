"""Rows for each ufunc, for their options, and for the operators."""

import operator

import numpy as np

from tests.numpy.table import ALL, BOOL, FEW, FLOATS, INTEGERS, NARROW, arr, mask, row

UNARY = """absolute arctan arcsinh cbrt ceil conjugate cos cosh deg2rad degrees exp exp2 expm1 fabs
    floor frexp isfinite isinf isnan logical_not modf negative positive rad2deg radians reciprocal
    rint sign signbit sin sinh square tanh trunc"""
BINARY = """add arctan2 copysign divide divmod equal floor_divide fmod greater greater_equal
    heaviside hypot less less_equal logaddexp logaddexp2 logical_and logical_or logical_xor multiply
    not_equal remainder subtract"""
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt"), (0.25, 9)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh"), (-0.9, 0.9)),
    "arccosh": (1.25, 9),
    "log1p": (-0.75, 9),
    "tan": (-1.25, 1.25),
}
UNARY_ALIASES = "abs acos acosh asin asinh atan atanh conj bitwise_invert bitwise_not"
BINARY_ALIASES = "atan2 mod pow true_divide bitwise_left_shift bitwise_right_shift"
OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def named(name):
    return lambda xp, *arrays: getattr(xp, name)(*arrays)


def aliases(names):
    return lambda xp, *arrays: [getattr(xp, name)(*arrays) for name in names.split()]


def every_form(name):
    """An operator between arrays, with a number on each side, and in place."""
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def fn(xp, x, y):
        target = x.copy()
        return in_place(target, y) is target, target, plain(x, y), plain(x, 3), plain(3, x)

    return fn


def into_both(xp, x, y, quotient, rest):
    return xp.divmod(x, y, out=(quotient, rest)), xp.modf(x, None, rest)


def overlapping(xp, x):
    x[1:] *= x[:-1]
    return xp.subtract(x, x[::-1], out=x)


def scalar_rebinds(xp, x):
    total = first = xp.sum(x)
    total += 1
    return total, first


def powers_in_place(xp, x):
    x **= 2
    x **= 0.5
    x **= -1
    return x


def with_a_size(xp, x):
    n = x.shape[0]
    return x + n, n - x, x / (n + 1), x < n, x * (n / 2), x * (n > 1), x / xp.sqrt(n + 1)


BITS = INTEGERS + BOOL + FLOATS[:1]
POSITIVE = arr("*", lo=1, hi=3)

ROWS = [
    *[row(name, named(name), "*") for name in UNARY.split()],
    *[row(name, named(name), arr("*", lo=lo, hi=hi)) for name, (lo, hi) in DOMAINS.items()],
    *[row(name, named(name), "*", "*") for name in BINARY.split()],
    *[
        row(name, named(name), "*", "*", signed_zeros=False)
        for name in ("maximum", "minimum", "fmax", "fmin")
    ],
    *[row(name, named(name), "*", "*", dtypes=BITS) for name in BITWISE.split()],
    *[row(name, named(name), "*", dtypes=BITS) for name in ("invert", "bitwise_count")],
    row("power", named("power"), POSITIVE, arr("*", lo=0)),
    row("float_power", named("float_power"), POSITIVE, "*"),
    row("nextafter", named("nextafter"), "*", "*", tol=0),
    row("spacing", named("spacing"), "*", tol=0),
    row("ldexp", named("ldexp"), "*", arr("*", "int32", lo=-9, hi=9)),
    row("gcd", named("gcd"), *[arr("*", lo=-60, hi=60)] * 2, dtypes=INTEGERS),
    row("lcm", named("lcm"), *[arr("*", lo=-60, hi=60)] * 2, dtypes=("int8", "uint8")),
    row("unary aliases", aliases(UNARY_ALIASES), "n", dtypes=["int64"]),
    row("binary aliases", aliases(BINARY_ALIASES), *[arr("n", lo=1)] * 2, dtypes=["int64"]),
    # Promotion and broadcasting.
    row("broadcast", lambda xp, x, y: xp.multiply(x, y), "n 1 k", "m 1", dtypes=FEW),
    row("promotion", lambda xp, x, y: xp.multiply(x, y), "n m", arr("m", "int8")),
    row("unsigned exponent", lambda xp, x, y: x**y, POSITIVE, arr("*", "uint8"), dtypes=FLOATS),
    row(
        "mixed signs",
        lambda xp, x, y: (x < y, y < x, x == y, y != x, x >= y),
        "n m",
        arr("n m", "uint64"),
        dtypes=INTEGERS,
    ),
    row("weak numbers", lambda xp, x: (x + 2, x * 0.5, x + True, xp.arctan(x) - 1), "*"),
    row("weak complex", lambda xp, x: x * 1j, "*", dtypes=FLOATS, opaque=True),
    row("strong scalars", lambda xp, x: (x * np.float64(2), np.int16(2) + x), "*", dtypes=FEW),
    row("number out of range", lambda xp, x: x + 300, "n"),
    row(
        "compare out of range",
        lambda xp, x: (x < 300, x == -1, x <= -(2**70)),
        "*",
        dtypes=ALL[1:8],
    ),
    row("lists", lambda xp, x: (x * [1, 2, 3], [0.5] - x), "n 3", dtypes=FEW[1:]),
    row(
        "bare arrays",
        lambda xp, x: (np.arange(3.0) * x, x < np.ones(3)),
        "n 3",
        dtypes=FEW,
        devices=False,
    ),
    row("symbolic numbers", with_a_size, "n m", dtypes=("int8", "float32", "float64")),
    row("only numbers", lambda xp: (xp.add(1, 2), xp.less(1, 2), xp.sqrt(2.0)), dtypes=FLOATS[2:]),
    # Operators.
    *[
        row(
            f"operator {name}",
            every_form(name),
            POSITIVE,
            POSITIVE,
            dtypes=FEW if name in OPERATORS.split()[:7] else ("int64", "bool"),
            special=False,
        )
        for name in OPERATORS.split()
    ],
    row(
        "comparisons",
        lambda xp, x, y: (x < y, x <= y, x < 1, x >= 1, x == y, x != y),
        "*",
        "*",
        dtypes=FEW,
    ),
    row("signs", lambda xp, x: (-x, +x, abs(x), divmod(x, 2), divmod(2, x)), "*", dtypes=FEW),
    row("tilde", lambda xp, x: ~x, "*", dtypes=("int64", "bool")),
    row("compare with None", lambda xp, x: (operator.eq(x, None), x != "a"), "n", dtypes=FEW),
    row("square operator", lambda xp, x: x**2, "*"),
    row(
        "power shortcuts",
        lambda xp, x: (x**0.5, x**-1),
        POSITIVE,
        dtypes=FLOATS + NARROW[:1] + FEW[1:2],
    ),
    row("powers in place", powers_in_place, arr("n m", lo=1), dtypes=FEW),
    row("matmul in place", lambda xp, x, y: operator.imatmul(x, y), "n m", "m m", dtypes=FEW),
    row("overlapping in place", overlapping, "n+1 m", dtypes=FEW),
    row("scalar rebinds", scalar_rebinds, "n", dtypes=FEW),
    # Options.
    row("out", lambda xp, x, out: xp.sin(x, out=out), "m", "n m", dtypes=FEW),
    row("out casts", lambda xp, x, out: xp.multiply(x, x, out), "*", arr("*", "float32"), grad=0),
    row(
        "out is too small",
        lambda xp, x, out: xp.add(x, 1, out=out),
        "k",
        "2",
        dtypes=FEW,
        pins=True,
    ),
    row("two outs", into_both, "n", arr("n", lo=1), "n", "n", dtypes=FEW),
    row(
        "where",
        lambda xp, x, y, out: xp.divide(x, y, out=out, where=y > 0),
        "n m",
        "m",
        arr("n m", "float64"),
        dtypes=FEW,
    ),
    row(
        "where hides a pole",
        lambda xp, x, keep: xp.log(x * keep, out=x, where=keep),
        arr("n m", lo=1),
        mask("m"),
        dtypes=FLOATS,
    ),
    row("dtype", lambda xp, x, y: xp.multiply(x, y, dtype="float64"), "*", "*"),
    row(
        "dtype with a number",
        lambda xp, x: xp.add(x, 300, dtype=np.int32),
        "n",
        dtypes=INTEGERS[::-1] + FLOATS[:1],
    ),
    row(
        "casting",
        lambda xp, x, out: xp.multiply(x, 2.5, out=out, casting="unsafe"),
        "n",
        arr("n", "int32"),
        dtypes=FEW,
        special=False,
    ),
    row(
        "order", lambda xp, x: (xp.exp(x, order="F"), xp.exp(x.T, order="C")), "n m", dtypes=FLOATS
    ),
]
