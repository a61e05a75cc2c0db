"""Rows for the elementwise functions that are not ufuncs."""

import numpy as np

from tests.numpy.table import COMPLEX, FEW, FLOATS, INTEGERS, arr, mask, row


def close_to(xp, x):
    near = x * (1 + 2**-20)
    return xp.isclose(x, near), xp.isclose(x, near, 0, 0, equal_nan=True), xp.isclose(x, 1, atol=1)


def truth(name):
    """NumPy answers with a Python bool, where opreg gives a scalar that a graph can hold."""

    def fn(xp, x, y):
        function = getattr(xp, name)
        answers = function(x, y), function(x, x), function(x, x, equal_nan=True)
        return [np.bool_(each) if isinstance(each, bool) else each for each in answers]

    return fn


ROWS = [
    row("where", lambda xp, c, x, y: xp.where(c, x, y), mask("*"), "*", "*"),
    row(
        "where broadcasts",
        lambda xp, c, x, y: xp.where(c, x, y),
        "n 1",
        "m",
        arr("", "int8"),
        dtypes=FEW,
    ),
    row(
        "where with numbers",
        lambda xp, x: (xp.where(x > 0, x, 0), xp.where(x > 0, 0.5, x), xp.where(x > 0, 1, 0)),
        "*",
    ),
    row("where with a size", lambda xp, x: xp.where(x > 0, x, x.shape[0]), "n", dtypes=FEW),
    row("where wraps", lambda xp, x: xp.where(x > 1, x, -1), "n", dtypes=INTEGERS),
    row("where alone", lambda xp, x: xp.where(x > 0), "n m", dtypes=FEW, layout=False),
    row("clip", lambda xp, x, low, high: xp.clip(x, low, high), "*", "*", "*", signed_zeros=False),
    row(
        "clip with numbers",
        lambda xp, x: (xp.clip(x, -1, 300), x.clip(0.5, 2), xp.clip(x, min=1), x.clip(max=1)),
        "*",
        signed_zeros=False,
    ),
    row(
        "clip into",
        lambda xp, x: (xp.clip(x, None, None), xp.clip(x, -1, 1, out=x)),
        "n",
        dtypes=FEW,
    ),
    row("round", lambda xp, x: xp.round(x), "*"),
    row(
        "round decimals",
        lambda xp, x: (xp.round(x, 1), x.round(-1)),
        arr("*", lo=-99, hi=99),
        special=False,
    ),
    row("round special", lambda xp, x, out: np.around(x, 2, out), "n m", "n m", dtypes=FLOATS),
    row("fix", lambda xp, x: np.fix(x), "n m", dtypes=FLOATS),
    row("signed infinities", lambda xp, x: (xp.isposinf(x), xp.isneginf(x)), "*"),
    row("nan_to_num", lambda xp, x: xp.nan_to_num(x), "*"),
    row(
        "nan_to_num in place",
        lambda xp, x: xp.nan_to_num(x, copy=False, nan=1, posinf=2, neginf=-3.5),
        "n m",
        dtypes=FEW,
    ),
    row("isclose", close_to, "*", dtypes=FEW + COMPLEX),
    row("allclose", truth("allclose"), "n m", "m", dtypes=FEW),
    row("array_equal", truth("array_equal"), "n m", "n m", dtypes=FEW, pins=True),
    row("select", lambda xp, x, y: xp.select([x > 1, x > 0], [x, y], -1), "n m", "m", dtypes=FEW),
    row("sinc", lambda xp, x: xp.sinc(x), "*", dtypes=FEW),
    row("angle", lambda xp, x: (xp.angle(x), xp.angle(x, deg=True)), "*", dtypes=FLOATS + COMPLEX),
    row("isreal", lambda xp, x: (np.isreal(x), np.iscomplex(x)), "n", dtypes=FEW + COMPLEX),
    row("polyval", lambda xp, p, x: xp.polyval(p, x), "3", "*", dtypes=FEW, pins=True),
]
