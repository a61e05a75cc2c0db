"""Indexing, and the functions that read or write selected elements."""

import numpy as np

from tests.numpy.table import ALL, BOOL, FEW, FLOATS, INTEGERS, arr, index, mask, row

ROWS_OF, COLUMNS_OF = index("k", below="n"), index("k", below="m")
# More indices than places, so that some repeat.
CROWDED = index("b", below="n")
AS_COLUMNS = {"layout": False}  # NumPy's nonzero gives the columns of one buffer.


def few(name, fn, *args, **options):
    return row(name, fn, *args, **{"dtypes": FEW, **options})


def writes(name, write, *args, **options):
    """A row that lets `write(xp, y, *others)` change a copy of its first argument."""

    def fn(xp, x, *others):
        y = x.copy()
        write(xp, y, *others)
        return y

    return few(name, fn, *args, **options)


def at(ufunc, *args, **options):
    name = f"{ufunc.__name__}.at"
    return writes(name, lambda xp, y, *rest: ufunc.at(y, *rest), "n m", CROWDED, *args, **options)


def set_in_argument(xp, x, i, v):
    x[i] = v
    x[:, ::2] = 1


def add_under_mask(xp, y, m):
    y[m] += y[m]


def write_through_traced_integer(xp, y, i):
    y[i[()]][1:] = 1


READS = [
    few("slices", lambda xp, x: (x[1:], x[::-1, None, ::2], x[..., :-1], x[()]), "n m"),
    few("integers", lambda xp, x: (x[0], x[-1, 0], x[0, -1, ...]), "n m"),
    few("0-d", lambda xp, x: (x[()], x[...], x[None], x[()][None], x[True]), ""),
    few("by-size", lambda xp, x, y: x[: y.shape[0], x.shape[1] - 1], "n m", "k"),
    row("array", lambda xp, x, i: x[i], "n m", CROWDED),
    few("array-uint8", lambda xp, x, i: x[:, i], "n m", index("k 2", "m", "uint8", negative=False)),
    few("arrays", lambda xp, x, i, j: x[i[:, None], j], "n m", ROWS_OF, COLUMNS_OF),
    few("arrays-apart", lambda xp, x, i, j: x[i, :, j], "n b m", ROWS_OF, COLUMNS_OF),
    few("integer-apart", lambda xp, x, j: x[0, :, j], "n b m", COLUMNS_OF),
    few("list", lambda xp, x, i: (x[[0, -1]], x[[0, i[()]]], x[[]]), "n m", index("", "n")),
    few("traced-integer", lambda xp, x, i: (x[i[()]], x[i], x[i, 0]), "n m", index("", "n")),
    few("traced-slice", lambda xp, x, i: x[i : i + 2], "n m", index("", "n")),
    few("mask", lambda xp, x, m: x[m], "n m", mask("n m")),
    few("mask-twice", lambda xp, x, y, m: x[:, m] * y[m], "n m", "m", mask("m")),
    few("mask-0-d", lambda xp, x, m: x[m], "*", mask("")),
    row("take", lambda xp, x, i: xp.take(x, i, axis=1), "n m", index("k 2", "m")),
    few("take-flat", lambda xp, x, i: xp.take(x, i), "n m", index("", "n*m")),
    few("take-wrap", lambda xp, x, i: x.take(i, 0, mode="wrap"), "n m", index("k", "3*n")),
    few("take-clip", lambda xp, x, i: xp.take(x, i, 0, mode="clip"), "n m", index("k", "3*n")),
    few("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 1), "n m", index("n k", "m")),
    few("compress", lambda xp, x, m: xp.compress(m, x, axis=1), "n m", mask("m")),
    few("compress-constant", lambda xp, x: x.compress([1, 0]), "n m"),
    few("extract", lambda xp, x, m: xp.extract(m, x), "n m", mask("n m")),
    row("nonzero", lambda xp, x: xp.nonzero(x), "n m k", **AS_COLUMNS),
    few("flatnonzero", lambda xp, x: xp.flatnonzero(x), "*"),
    few("argwhere", lambda xp, x: xp.argwhere(x), "*", **AS_COLUMNS),
    few(
        "unravel_index",
        lambda xp, x, i: (*xp.unravel_index(i, x.shape), *xp.unravel_index(i[0], x.shape, "F")),
        *("n m b", index("k+1", "n*m*b", negative=False)),
        **AS_COLUMNS,
    ),
    row(
        "bincount",
        lambda xp, x: xp.bincount(x),
        arr("n", lo=0),
        dtypes=INTEGERS[::-1] + BOOL,
        special=False,
    ),
    few(
        "bincount-weights",
        lambda xp, i, w: xp.bincount(i, w, minlength=2),
        index("n+1", "4", negative=False),
        "n+1",
    ),
]

WRITES = [
    few("set-argument", set_in_argument, "n m", ROWS_OF, "m", grad=0),
    writes("set-slice", lambda xp, y, v: y.__setitem__(np.s_[1:, ::-1], v), "n m", "1 1 m"),
    writes("set-element", lambda xp, y, v: y.__setitem__((0, -1), v), "n m", ""),
    writes("set-array", lambda xp, y, i, v: y.__setitem__(i, v), "n m", CROWDED, "b m", dtypes=ALL),
    writes(
        "set-apart",
        lambda xp, y, i, j, v: y.__setitem__((i, ..., j), v),
        *("n b m", ROWS_OF, COLUMNS_OF, "b"),
    ),
    writes("set-overlap", lambda xp, y, i: y.__setitem__(i, y[::-1]), "n m", index("n", "n")),
    writes("set-mask", lambda xp, y, m, v: y.__setitem__(m, v), "n m", mask("n m"), "", dtypes=ALL),
    writes("set-mask-rows", lambda xp, y, m, v: y.__setitem__(m, v), "n m", mask("n"), "1 m"),
    writes("add-under-mask", add_under_mask, "n m", mask("n m")),
    writes("set-traced-integer", write_through_traced_integer, "n m", index("", "n")),
    writes("put", lambda xp, y, i, v: xp.put(y.T, i, v), "n m", index("b", "n*m"), "k"),
    writes("put-clip", lambda xp, y, i: y.put(i, 1, mode="clip"), "n m", index("b", "2*n*m")),
    writes(
        "put_along_axis",
        lambda xp, y, i, v: xp.put_along_axis(y, i, v, 1),
        *("n m", index("n k", "m"), "k"),
    ),
    writes("putmask", lambda xp, y, m, v: xp.putmask(y, m, v), "n m", mask("n m"), "k+1"),
    writes("copyto", lambda xp, y, v: xp.copyto(y, v), "n m", "m"),
    writes("copyto-number", lambda xp, y: xp.copyto(y, 2), "*", dtypes=ALL),
    writes("copyto-where", lambda xp, y, m: xp.copyto(y, y[::-1], where=m), "n m", mask("m")),
    at(np.add, "b m", dtypes=ALL),
    at(np.subtract, "m"),
    at(np.multiply, "b 1"),
    at(np.maximum, "b m", dtypes=BOOL + INTEGERS + FLOATS, signed_zeros=False),
    at(np.bitwise_or, "b m", dtypes=BOOL + INTEGERS),
    at(np.logical_and, "b m", grad=0),
    # No order-free form exists for these, so their decomposition takes a step for each index.
    at(np.negative, pins=True),
    at(np.divide, arr("b m", lo=1), dtypes=FLOATS, pins=True),
    writes(
        "add.at-apart",
        lambda xp, y, i, j, v: np.add.at(y, (i, slice(None), j), v),
        *("n b m", ROWS_OF, COLUMNS_OF, "k b"),
    ),
    writes("add.at-slice", lambda xp, y: np.add.at(y, np.s_[1:], 1), "n m"),
]

ROWS = READS + WRITES
