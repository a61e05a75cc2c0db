"""Reductions, statistics, cumulative ops and the methods of ufuncs."""

import numpy as np

from tests.numpy.table import ALL, BOOL, FEW, FLOATS, INTEGERS, NARROW, REAL, arr, mask, row

F32, F64 = ["float32"], ["float64"]


def with_nans(shape):
    """Ordinary values with every fifth NaN, so that no row or column of the example is all NaN."""

    def make(rng, shape, dtype, sizes):
        values = rng.uniform(-3, 3, shape)
        values.reshape(-1)[1::5] = np.nan
        return values

    return arr(shape, make=make)


def by_name(name, **options):
    return lambda xp, x: getattr(xp, name)(x, **options)


def over_axes(name, *, several=True, **options):
    """A reduction in all dtypes along one axis, and in a few along all, some and none."""
    few = {**options, "dtypes": FEW}
    rows = [
        row(name, by_name(name, axis=-1), "n m", **options),
        row(f"{name}-whole", by_name(name), "*", **few),
        row(f"{name}-keepdims", by_name(name, axis=0, keepdims=True), "n m", **few),
    ]
    if several:
        rows.append(row(f"{name}-two-axes", by_name(name, axis=(2, 0)), "n m k", **few))
    return rows


def masked(name, **options):
    def function(xp, x, where):
        return getattr(xp, name)(x, axis=1, where=where, **options)

    def at_least_two(rng, shape, dtype, sizes):
        return (rng.random(shape) < 0.5) | (np.arange(shape[-1]) < 2)

    where = arr("m", "bool", make=at_least_two)
    return row(f"{name}-where", function, "n m", where, dtypes=FEW, signed_zeros=False)


def into(name, shape, **options):
    def function(xp, x, out):
        return getattr(xp, name)(x, axis=1, out=out, **options)

    return row(f"{name}-out", function, "n m", arr(shape, "float64"), dtypes=F64 + F32, tol=2**29)


def reducing(name, *args, **options):
    """`reduce` and `accumulate` of a ufunc. Only NumPy's ufuncs have methods."""
    ufunc = getattr(np, name)
    args = args or ("n m",)
    return [
        row(f"{name}.reduce", lambda xp, x: ufunc.reduce(x, 1), *args, **options),
        row(f"{name}.accumulate", lambda xp, x: ufunc.accumulate(x), *args, **options),
    ]


def nan_rows(name, **options):
    return [
        row(name, by_name(name, axis=1), "n m", **options),
        row(f"{name}-nans", by_name(name), with_nans("n m"), **{**options, "dtypes": FLOATS}),
    ]


def rounded_once(x):
    """NumPy rounds each partial sum of a bfloat16 or a float8."""
    return x.sum(-1, np.float32).astype(x.dtype) if x.dtype in NARROW else x.sum(-1)


def into_bool(xp, x, out):
    return xp.any(x, 0, out=out)


ANY_ZERO = {"signed_zeros": False}
# A ufunc that is not associative is unrolled when it is decomposed or differentiated.
UNROLLED = {"pins": True}

ROWS = [
    row("sum", by_name("sum", axis=-1), "n m", oracle=rounded_once),
    *over_axes("sum")[1:],
    *over_axes("prod"),
    *over_axes("max", **ANY_ZERO),
    *over_axes("min", **ANY_ZERO),
    *over_axes("any"),
    *over_axes("all"),
    *over_axes("mean"),
    *over_axes("var"),
    *over_axes("std"),
    *over_axes("argmax", several=False),
    *over_axes("argmin", several=False),
    row("amax", by_name("amax"), "n", dtypes=FEW, **ANY_ZERO),
    row("amin", by_name("amin"), "n", dtypes=FEW, **ANY_ZERO),
    row("ptp", by_name("ptp", axis=0), "n m", **ANY_ZERO),
    row("count_nonzero", by_name("count_nonzero", axis=1), "n m"),
    row("count_nonzero-whole", by_name("count_nonzero"), "*", dtypes=FEW),
    row("argmax-whole-keepdims", by_name("argmax", keepdims=True), "*", dtypes=FEW),
    row("sum-no-axes", by_name("sum", axis=()), "n m", dtypes=FEW),
    row("sum-axis-0", by_name("sum", axis=0), "*", dtypes=FEW),
    row("sum-int8", by_name("sum", dtype=np.int8), "n m", dtypes=BOOL + INTEGERS),
    row("sum-bool", by_name("sum", dtype=bool, axis=0), "n m", dtypes=FEW),
    row("prod-bool", by_name("prod", dtype=bool, axis=0), "n m", dtypes=FEW),
    row("sum-float64", by_name("sum", dtype=np.float64), "n m", dtypes=REAL),
    row("mean-float64", by_name("mean", dtype=np.float64), "n m", dtypes=REAL),
    row("mean-int64", by_name("mean", dtype=np.int64), "2 m+1", dtypes=["int8"]),
    row("var-float64", by_name("var", dtype=np.float64), "n m", dtypes=FEW),
    row("sum-initial", by_name("sum", axis=0, initial=2), "n m", dtypes=FEW),
    row("prod-initial", by_name("prod", initial=2), "n m", dtypes=FEW),
    row("max-initial", by_name("max", axis=0, initial=1), "n m", **ANY_ZERO),
    row("min-initial", by_name("min", initial=1, keepdims=True), "n m", **ANY_ZERO),
    row("nanmax-initial", by_name("nanmax", axis=0, initial=1), "n m", dtypes=FEW),
    *(masked(name) for name in ("sum", "prod", "any", "all", "mean", "var", "std")),
    *(masked(name) for name in ("nansum", "nanmean", "nanvar")),
    masked("max", initial=0),
    masked("min", initial=0),
    *(into(name, "n") for name in ("sum", "max", "mean", "std", "nanmean")),
    into("cumsum", "n m"),
    row("any-out", into_bool, "n m", mask("m"), dtypes=FEW),
    row("var-ddof", by_name("var", axis=0, ddof=1), "n m", dtypes=FEW),
    row("std-correction", by_name("std", axis=1, correction=1.5), "n m", dtypes=FEW),
    row("var-mean", lambda xp, x, c: xp.var(x, 1, mean=c), "n m", "n 1", dtypes=FLOATS),
    row("methods", lambda xp, x: (x.sum(0), x.max(), x.std(1), x.argmin(1)), "n m", dtypes=F32),
    row("average", by_name("average", axis=0, returned=True), "n m", dtypes=FEW),
    row(
        "average-weights",
        lambda xp, x, w: xp.average(x, 1, w, returned=True),
        "n m",
        arr("m", lo=1),
        dtypes=INTEGERS + FLOATS,
    ),
    row(
        "average-two-axes",
        lambda xp, x, w: xp.average(x, (2, 0), w, keepdims=True),
        "n m k",
        arr("k n", lo=1),
        dtypes=F64,
    ),
    row(
        "average-whole", lambda xp, x, w: xp.average(x, weights=w), "*", arr("*", lo=1), dtypes=F64
    ),
    *nan_rows("nansum"),
    *nan_rows("nanprod"),
    *nan_rows("nanmax", **ANY_ZERO),
    *nan_rows("nanmin", **ANY_ZERO),
    *nan_rows("nanmean"),
    *nan_rows("nanvar"),
    *nan_rows("nanstd"),
    *nan_rows("nanargmax"),
    *nan_rows("nanargmin"),
    *nan_rows("nancumsum"),
    row("nancumprod", by_name("nancumprod", axis=1), with_nans("n m"), dtypes=F32),
    row("nanvar-ddof", by_name("nanvar", axis=0, ddof=1), with_nans("n m"), dtypes=F64),
    row("cumsum", by_name("cumsum", axis=0), "n m"),
    row("cumsum-whole", by_name("cumsum"), "*", dtypes=FEW),
    row("cumsum-bool", by_name("cumsum", dtype=bool), "n", dtypes=FEW),
    row("cumprod", by_name("cumprod", axis=1), "n m"),
    row("cumulative_sum", by_name("cumulative_sum", include_initial=True), "n", dtypes=FEW),
    row(
        "cumulative_prod",
        by_name("cumulative_prod", axis=0, include_initial=True),
        "n m",
        dtypes=F32,
    ),
    row("diff", by_name("diff"), "n m"),
    row("diff-twice", by_name("diff", n=2, axis=0), "n m", dtypes=FEW),
    row("diff-none", by_name("diff", n=0), "n", dtypes=F64),
    row("diff-ends", lambda xp, x, y: xp.diff(x, 1, 0, 1, y), "n m", "k m", dtypes=FEW),
    row("add.reduce", lambda xp, x: np.add.reduce(x), "n m", dtypes=FEW),
    row("maximum.accumulate", lambda xp, x: np.maximum.accumulate(x, 1), "n m", **ANY_ZERO),
    row("logical_or.accumulate", lambda xp, x: np.logical_or.accumulate(x), "n", dtypes=FEW),
    row("logical_xor.reduce", lambda xp, x: np.logical_xor.reduce(x, None), "n m", dtypes=FEW),
    row("bitwise_and.reduce", lambda xp, x: np.bitwise_and.reduce(x), "n m", dtypes=INTEGERS),
    row("hypot.reduce", lambda xp, x: np.hypot.reduce(x, keepdims=True), "n m", dtypes=F32),
    row("logaddexp.accumulate", lambda xp, x: np.logaddexp.accumulate(x), "n", dtypes=F32),
    *reducing("subtract", dtypes=ALL, **UNROLLED),
    *reducing("divide", arr("n m", lo=1), dtypes=FEW, **UNROLLED),
    *reducing("equal", dtypes=BOOL, **UNROLLED),
    row(
        "subtract.reduce-initial",
        lambda xp, x: np.subtract.reduce(x, initial=2),
        "n m",
        dtypes=F64,
        **UNROLLED,
    ),
    row("subtract.outer", lambda xp, x, y: np.subtract.outer(x, y), "*", "k", dtypes=FEW),
]
