"""Sorting, searching, quantiles and sets."""

import numpy as np

from tests.numpy.rows_reductions import ANY_ZERO, F32, F64, by_name, with_nans
from tests.numpy.table import FEW, FLOATS, INTEGERS, arr, row


def repeats(shape):
    """Few distinct values. Moving one would split a tie, so there is no slope to compare with."""
    return arr(shape, make=lambda rng, shape, dtype, sizes: rng.integers(0, 3, shape), grad=False)


def searching(side):
    return lambda xp, x, values: xp.searchsorted(xp.sort(x), values, side)


def through_sorter(xp, x, values):
    return xp.searchsorted(x, values, sorter=xp.argsort(x, stable=True))


def partitioned(xp, x):
    """NumPy leaves the order on each side open."""
    parts = xp.partition(x, 1, axis=0)
    return parts[:2], xp.sort(parts[2:], axis=0)


def largest_two(xp, x):
    return xp.take_along_axis(x, xp.argpartition(x, -2)[:, -2:], 1)


def falling_order(x):
    return np.argsort(-x, stable=True)


def sort_in_place(xp, x):
    x.sort(0)
    return x


def quantiles(name, q, shape="n m", dtypes=F64, **options):
    label = "-".join([name, type(q).__name__, *map(str, options.values())]).replace(" ", "")
    function = lambda xp, x: getattr(xp, name)(x, q, **options)  # noqa: E731
    return row(label, function, shape, dtypes=dtypes, layout=False, **ANY_ZERO)


ROWS = [
    row("sort", by_name("sort"), "n m", **ANY_ZERO),
    row("sort-stable", by_name("sort", axis=0, stable=True), "n m", dtypes=FEW),
    row("sort-whole", by_name("sort", axis=None, kind="stable"), "*", dtypes=FEW),
    row("sort-method", sort_in_place, "n m", dtypes=F64, **ANY_ZERO),
    row(
        "sort-descending",
        by_name("sort", descending=True),
        "n m",
        dtypes=FEW,
        oracle=lambda x: np.sort(x)[:, ::-1],
        layout=False,
        **ANY_ZERO,
    ),
    row("argsort", by_name("argsort", stable=True), "n m"),
    row("argsort-whole", by_name("argsort", axis=None, kind="stable"), "*", dtypes=FEW),
    row("argsort-method", lambda xp, x: x.argsort(0), "n m", dtypes=F64, special=False),
    row(
        "argsort-descending",
        by_name("argsort", descending=True),
        repeats("n m"),
        dtypes=F64,
        oracle=falling_order,
    ),
    row(
        "lexsort",
        lambda xp, x, y: xp.lexsort((x, y)),
        "n m",
        repeats("n m"),
        dtypes=FEW,
        layout=False,
    ),
    row("partition", partitioned, "n+2 m", dtypes=FEW, **ANY_ZERO),
    row("argpartition", largest_two, "n m", dtypes=FEW, **ANY_ZERO),
    row("searchsorted", searching("left"), "b", "n m"),
    row("searchsorted-right", searching("right"), "b", "*", dtypes=FEW),
    row("searchsorted-promotes", searching("left"), "b", arr("n", "float32"), dtypes=INTEGERS),
    row("searchsorted-sorter", through_sorter, "b", "n", dtypes=FEW),
    row("median", by_name("median", axis=1), "n m", **ANY_ZERO),
    row("median-whole", by_name("median"), "*", dtypes=FEW, **ANY_ZERO),
    row("median-odd", by_name("median", axis=0, keepdims=True), "n m", dtypes=FEW, **ANY_ZERO),
    row("nanmedian", by_name("nanmedian", axis=1), "n m", dtypes=INTEGERS + FLOATS, **ANY_ZERO),
    row("nanmedian-nans", by_name("nanmedian"), with_nans("n m"), dtypes=FLOATS),
    quantiles("quantile", 0.3, dtypes=INTEGERS + FLOATS, axis=1),
    quantiles("quantile", [0, 0.5, 0.9, 1], "n+1 m+1 k+1", dtypes=F32 + F64, axis=(1, 2)),
    *(quantiles("quantile", 0.6, method=name) for name in ("lower", "higher", "nearest")),
    quantiles("quantile", 0.6, method="midpoint", keepdims=True),
    quantiles("percentile", 99, dtypes=F32 + F64),
    quantiles("nanquantile", 0.7, with_nans("n+1 m+1"), axis=0),
    quantiles("nanpercentile", [10, 60], with_nans("n+1 m+1"), dtypes=F32),
    row(
        "quantile-traced",
        lambda xp, x, q: xp.quantile(x, q),
        "b+1",
        arr("k", lo=0, hi=1),
        dtypes=F64,
        **ANY_ZERO,
    ),
    row("unique", by_name("unique"), "n m", **ANY_ZERO),
    row("unique-everything", lambda xp, x: xp.unique(x, True, True, True), "*", dtypes=FEW),
    row("unique-nans-differ", by_name("unique", equal_nan=False), "n m", dtypes=F64, **ANY_ZERO),
    row(
        "unique-axis",
        lambda xp, x: xp.unique(x, True, True, True, axis=1),
        repeats("2 3*m"),
        dtypes=["int64", "float32"],
        pins=True,
        layout=False,
    ),
    row("unique_all", by_name("unique_all"), "n m"),
    row("unique_counts", by_name("unique_counts"), repeats("n m"), dtypes=FEW),
    row("unique_inverse", by_name("unique_inverse"), repeats("n m"), dtypes=FEW),
    row("unique_values", lambda xp, x: xp.sort(xp.unique_values(x)), "n m", dtypes=FEW, **ANY_ZERO),
    row("isin", lambda xp, x, y: xp.isin(x, y), "n m", "b"),
    row("isin-invert", lambda xp, x: xp.isin(x, [0, 1], invert=True), "*", dtypes=FEW),
    row("isin-mixed", lambda xp, x, y: xp.isin(x, y), "n m", arr("b", "int64"), dtypes=["uint64"]),
]
