"""Sampled functions, covariances, histograms, and other short compositions."""

import numpy as np

from tests.numpy.table import FEW, arr, index, row

NUMBERS = ("int64", "float32", "float64")
SUMS = {"dtypes": (*FEW, "complex128"), "special": False, "signed_zeros": False, "pins": True}
SUMS_OF_REALS = {"dtypes": NUMBERS, "special": False, "signed_zeros": False}


def steps(rng, shape, dtype, sizes):
    return 2 * np.arange(shape[0]) - 3


def few_values(shape):
    return arr(shape, make=lambda rng, shape, dtype, sizes: rng.integers(0, 4, shape), grad=False)


def in_all_modes(name):
    modes = ("full", "same", "valid")
    return lambda xp, a, v: [getattr(xp, name)(a, v, mode) for mode in modes]


def indices_from(xp, x):
    return [np.diag_indices_from(x), np.tril_indices_from(x, -1), np.triu_indices_from(x[1:])]


def through_flat(xp, x):
    x.flat[:: x.shape[1] + 1] *= x.flat[-1]
    return x.flat[1::2]


KNOTS = arr("m", make=steps)
ROWS = [
    row("convolve", in_all_modes("convolve"), "n", "k", **SUMS),
    row("convolve with a longer one", in_all_modes("convolve"), "n", "m", **SUMS),
    row("correlate", in_all_modes("correlate"), "b", "m", **SUMS),
    row("correlate with a longer one", in_all_modes("correlate"), "k", "b", **SUMS),
    row("interp", lambda xp, x, at, y: xp.interp(x, at, y), "*", KNOTS, "m", dtypes=NUMBERS),
    row(
        "interp with ends",
        lambda xp, x, at, y: xp.interp(2 * x, at, y, left=7, right=-0.5),
        *("n k", KNOTS, "m"),
        dtypes=NUMBERS,
    ),
    row("gradient", lambda xp, x: xp.gradient(x), "n m", dtypes=FEW),
    row(
        "gradient of order 2",
        lambda xp, x: xp.gradient(x, 0.3, axis=-1, edge_order=2),
        "n m",
        dtypes=NUMBERS,
    ),
    row("trapezoid", lambda xp, y: xp.trapezoid(y, dx=0.5), "n m", **SUMS_OF_REALS),
    row("trapezoid at x", lambda xp, y, x: xp.trapezoid(y, x, axis=0), "n m", "n", **SUMS_OF_REALS),
    row("kron", lambda xp, a, b: xp.kron(a, b), "*", "k", dtypes=FEW, layout=False),
    row("vander", lambda xp, x: (xp.vander(x), xp.vander(x, 2, True)), "n", **SUMS_OF_REALS),
    row(
        "cov",
        lambda xp, x: (xp.cov(x), xp.cov(x, None, False, ddof=0)),
        "n+1 m",
        **SUMS,
        layout=False,
    ),
    row("cov of two", lambda xp, x, y: (xp.cov(x, y, bias=True), xp.cov(x)), "m", "m", **SUMS),
    row("corrcoef", lambda xp, x, y: xp.corrcoef(x, y), "k+1 b", "b", **SUMS, tol=4),
    row(
        "digitize",
        lambda xp, x, bins: (xp.digitize(x, bins), xp.digitize(x, bins[::-1], right=True)),
        *("*", KNOTS),
        dtypes=NUMBERS,
        grad=0,
    ),
    row("histogram", lambda xp, x: xp.histogram(x, 4), "n m", **SUMS_OF_REALS, pins=True),
    row(
        "histogram with weights",
        lambda xp, x, w: xp.histogram(x, 3, (-2, 1), weights=w),
        *("n m", "n m"),
        **SUMS_OF_REALS,
    ),
    row(
        "histogram between edges",
        lambda xp, x, bins: xp.histogram(x, bins, density=True),
        *("n b", arr("m+2", make=steps)),
        dtypes=NUMBERS,
    ),
    row(
        "insert", lambda xp, x, v: xp.insert(x, 1, v, axis=1), "n m", "n", dtypes=FEW, layout=False
    ),
    row(
        "insert at several",
        lambda xp, x, i, v: xp.insert(x, i, v),
        *("n m", index("k", below="n*m"), "k"),
        dtypes=FEW,
        pins=True,
    ),
    row(
        "choose",
        lambda xp, i, x, y: (xp.choose(i, [x, y, True]), i.choose([x, y], mode="wrap")),
        *(index("n m", below=3, negative=False), "n m", "m"),
        dtypes=FEW,
        layout=False,
    ),
    row(
        "ravel_multi_index",
        lambda xp, i, j: xp.ravel_multi_index((i, j), (4, 2), ("raise", "clip"), "F"),
        *(index("n", below=4, negative=False), index("n", below=4)),
        dtypes=["int64"],
    ),
    row(
        "sets of two",
        lambda xp, x, y: (xp.union1d(x, y), xp.intersect1d(x, y), xp.setdiff1d(x, y)),
        *(few_values("n m"), few_values("k")),
        dtypes=FEW,
    ),
    row(
        "apply_along_axis",
        lambda xp, x: xp.apply_along_axis(lambda v: v[:, None] * v[:2], 1, x),
        "k m n",
        dtypes=FEW,
        pins=True,
    ),
    row("indices from", indices_from, "n n", dtypes=["float64"], pins=True, grad=0),
    row("flat", through_flat, "n m", dtypes=FEW, pins=True),
]
