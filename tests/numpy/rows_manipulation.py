"""Views, joining and splitting, repeating, diagonals and padding."""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tests.numpy.rows_indexing import few, writes
from tests.numpy.table import FLOATS, arr, index, mask, row


def pads(mode, width=((1, 2), (0, 7)), *, row_options=None, **options):
    name = "-".join(["pad", mode, *options])
    fn = lambda xp, x: xp.pad(x, width, mode, **options)  # noqa: E731
    return few(name, fn, "n m", **(row_options or {}))


def strided(as_strided, x):
    return as_strided(x.copy(), (2, 3), (x.dtype.itemsize, 2 * x.dtype.itemsize))


VIEWS = [
    few("reshape", lambda xp, x: (xp.reshape(x, (x.shape[1], x.shape[0])), x.reshape(-1)), "n m"),
    few("reshape-F", lambda xp, x: xp.reshape(x, (x.shape[1], x.shape[0]), order="F"), "n m"),
    few("reshape-A", lambda xp, x: xp.reshape(x.T, -1, order="A"), "n m", pins=True),
    few("reshape-copy", lambda xp, x: xp.reshape(x, (1, -1), copy=True), "n"),
    few("reshape-no-copy", lambda xp, x: xp.reshape(x, -1, copy=False), "n m", pins=True),
    few("scalar-views", lambda xp, x: (x[()].reshape(()), x[()].T, x[()].squeeze()), ""),
    few("ravel", lambda xp, x: (xp.ravel(x), x.ravel("F")), "*"),
    few("ravel-K", lambda xp, x: xp.ravel(x.transpose(1, 0, 2), "K"), "n m k", pins=True),
    few("copy", lambda xp, x: (xp.copy(x), xp.copy(x[()], "F")), "*"),
    few("ascontiguousarray", lambda xp, x: xp.ascontiguousarray(x), "*", protocol=False),
    few("transpose", lambda xp, x: (xp.transpose(x), x.transpose(1, -1, 0)), "n m k"),
    few("permute_dims", lambda xp, x: xp.permute_dims(x, (2, 0, 1)), "n m k"),
    few("swapaxes", lambda xp, x: xp.swapaxes(x, 0, -1), "n m k"),
    few("matrix_transpose", lambda xp, x: (xp.matrix_transpose(x), x.mT), "n m k"),
    few("moveaxis", lambda xp, x: xp.moveaxis(x, (0, -1), (1, 0)), "n m k"),
    few("rollaxis", lambda xp, x: (xp.rollaxis(x, 2), xp.rollaxis(x, 0, 3)), "n m k"),
    few("squeeze", lambda xp, x: xp.squeeze(x, axis=(0, -1)), "1 n 1"),
    few("squeeze-all", lambda xp, x: xp.squeeze(x), "n 1 m", pins=True),
    few("expand_dims", lambda xp, x: xp.expand_dims(x, (0, -1)), "*"),
    few("atleast_1d", lambda xp, x: xp.atleast_1d(x), "*"),
    few("atleast_2d", lambda xp, x, y: xp.atleast_2d(x, y), "*", "k"),
    few("atleast_3d", lambda xp, x, y: xp.atleast_3d(x, y), "*", "k"),
    few("broadcast_to", lambda xp, x, y: xp.broadcast_to(x, (2, *y.shape)), "n 1", "n m"),
    few(
        "broadcast_arrays",
        lambda xp, x, y: [each.copy() for each in xp.broadcast_arrays(x, y)],
        *("n 1", "m"),
    ),
    few(
        "broadcast_shapes",
        lambda xp, x, y: xp.broadcast_to(x, xp.broadcast_shapes(x.shape, y.shape)),
        *("n 1", "m"),
    ),
    few("flip", lambda xp, x: xp.flip(x), "*"),
    few("fliplr", lambda xp, x: (xp.fliplr(x), xp.flip(x, -1)), "n m"),
    few("flipud", lambda xp, x: xp.flipud(x), "n m"),
    few("rot90", lambda xp, x: [xp.rot90(x, k, (2, 0)) for k in range(-1, 3)], "n m k"),
    row("real", lambda xp, x: (xp.real(x), x[()].real), "*"),
    row("imag", lambda xp, x: (xp.imag(x), x[()].imag), "*", layout=False),
    few("view", lambda xp, x: x.copy().view(np.uint8), "n m", grad=0),
    few(
        "as_strided",
        lambda xp, x: strided(xp.as_strided, x),
        "n+6",
        oracle=lambda x: strided(as_strided, x),
        pins=True,
    ),
    few(
        "sliding_window_view",
        lambda xp, x: xp.sliding_window_view(x, (2, 1, 2), (0, 1, 0)),
        "n+2 m",
        oracle=lambda x: sliding_window_view(x, (2, 1, 2), (0, 1, 0)),
    ),
    few("sliding_window_view-numpy", lambda xp, x: sliding_window_view(x, 2), "n"),
]

JOINS = [
    row("concatenate", lambda xp, x, y: xp.concatenate([x, y, x], axis=-1), "n m", "n k"),
    few(
        "concat-promotes", lambda xp, x, y: xp.concat((x, y)), "n", arr("k", "float32", grad=False)
    ),
    few("concatenate-flat", lambda xp, x: xp.concatenate([x, 1, [2]], axis=None), "*"),
    writes("concatenate-out", lambda xp, y, x: xp.concatenate([x, x], out=y), "2*n", "n"),
    few("stack", lambda xp, x, y: xp.stack([x, y], axis=-1), "*", "*"),
    few("hstack", lambda xp, x, y: (xp.hstack([x, x]), xp.hstack([y, 1])), "n m", "k"),
    few("vstack", lambda xp, x, y: xp.vstack([x, y], dtype=np.float64), "n m", "m"),
    few("dstack", lambda xp, x: xp.dstack([x, x]), "*"),
    few("column_stack", lambda xp, x, y: xp.column_stack([x, y]), "n m", "n"),
    few("append", lambda xp, x, y: (xp.append(x, 1), xp.append(x, y, 0)), "n m", "k m"),
    few("block", lambda xp, x, y, z: xp.block([[x, y], [z, 1]]), "n m", "n 1", "m"),
    few("unstack", lambda xp, x: xp.unstack(x, axis=1), "n 3"),
    few("split", lambda xp, x: xp.split(x, 3, axis=-1), "n 3*m"),
    few("split-at", lambda xp, x: xp.split(x, [1, -1, 5]), "n m"),
    few("array_split", lambda xp, x: xp.array_split(x, 4), "n m"),
    few("hsplit", lambda xp, x: xp.hsplit(x, 2), "n m"),
    few("vsplit", lambda xp, x: xp.vsplit(x, [2]), "n m"),
    few("dsplit", lambda xp, x: xp.dsplit(x, 2), "n m 2*k"),
]

REPEATS = [
    few("tile", lambda xp, x, y: (xp.tile(x, 2), xp.tile(x, (y.shape[0] + 2, 1, 2))), "*", "k"),
    few("repeat", lambda xp, x: (xp.repeat(x, 2), x.repeat([3], axis=-1)), "*"),
    few("repeat-constant", lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1), "n 3"),
    few(
        "repeat-traced",
        lambda xp, x, counts: xp.repeat(x, counts, axis=0),
        *("n m", index("n", "3", negative=False)),
    ),
    few("resize", lambda xp, x, y: xp.resize(x, (y.shape[0], 7)), "n m", "k"),
    row("roll", lambda xp, x: xp.roll(x, (1, -5, 1), axis=(0, 1, 0)), "n m"),
    few("roll-flat", lambda xp, x, y: xp.roll(x, y.shape[0]), "*", "k"),
    few(
        "delete", lambda xp, x: (xp.delete(x, -1, 1), xp.delete(x, np.s_[::2])), "n m", layout=False
    ),
    few(
        "delete-indices", lambda xp, x, i: xp.delete(x, i, 0), "n m", index("k", "n"), layout=False
    ),
    few("delete-mask", lambda xp, x, m: xp.delete(x, m), "n", mask("n")),
]

DIAGONALS = [
    few("diagonal", lambda xp, x: (xp.diagonal(x), x.diagonal(-1, 2, 0), x.diagonal(4)), "n m k"),
    few("diag", lambda xp, x, y: (xp.diag(x, 1), xp.diag(y), xp.diag(y, -2)), "n m", "k"),
    few("diagflat", lambda xp, x: xp.diagflat(x, 1), "*"),
    writes("fill_diagonal", lambda xp, y, v: xp.fill_diagonal(y, v), "n m", "k"),
    writes("fill_diagonal-cube", lambda xp, y: xp.fill_diagonal(y, 1), "n n n"),
    writes("fill_diagonal-wrap", lambda xp, y: xp.fill_diagonal(y, 1, wrap=True), "3*n m"),
    row("tril", lambda xp, x: xp.tril(x, -1), "k n m"),
    few("triu", lambda xp, x, y: (xp.triu(x, 1), xp.triu(y)), "n m", "k"),
]

ROUNDED = {"dtypes": (*FLOATS[1:], "int64"), "special": False}
PADS = [
    row("pad", lambda xp, x: xp.pad(x, (1, 2)), "n m"),
    few("pad-by-size", lambda xp, x, y: xp.pad(x, (0, -y.shape[0] % 4)), "n", "k"),
    few("pad-traced", lambda xp, x, v: xp.pad(x, 1, constant_values=(v[()], 0)), "n m", ""),
    pads("constant", constant_values=((1, 2), (3, 0))),
    pads("edge"),
    pads("wrap"),
    pads("reflect"),
    pads("symmetric"),
    pads("reflect", reflect_type="odd", row_options=ROUNDED),
    pads("symmetric", reflect_type="odd", row_options=ROUNDED),
    pads("linear_ramp", end_values=(2, -1), row_options=ROUNDED),
    pads("maximum", stat_length=2, row_options={"signed_zeros": False}),
    pads("minimum", row_options={"signed_zeros": False}),
    pads("mean", stat_length=((1, 2), (3, 9)), row_options=ROUNDED),
    pads("median", row_options=ROUNDED),
]

ROWS = VIEWS + JOINS + REPEATS + DIAGONALS + PADS
