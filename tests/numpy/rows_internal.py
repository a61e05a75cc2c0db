"""Questions that give no array, and ops that graphs hold though no NumPy function calls them."""

import math

import numpy as np

import opreg
from tests.numpy.table import FEW, FLOATS, row

prim, builtin = opreg.ops.prim, opreg.ops.opreg


def erf(x):
    return np.vectorize(math.erf, otypes=[float])(x.astype(float)).astype(x.dtype)


def every_other(xp, x):
    n, m = x.shape
    return prim.slice(x, [n - 1, 0], [n, (m + 1) // 2], [-1, 2])


def with_odd_rows(x, update):
    result = x.copy()
    result[1::2] = update
    return result


def required(xp, x):
    prim.require(x.shape[0] >= 0, "no size is negative")
    return x.copy()


def in_c_order(xp, x):
    result = x.copy()
    builtin.require_c_order(result, "a copy is in C order")
    return result


def less_itself_is_zero(xp, x):
    builtin.require_zero(x - x, "a number less itself is zero")
    return x.copy()


def with_modes_unchanged(xp, x):
    builtin.seterr(None, None, None, None)
    return x.copy()


def about_dtypes(xp, x):
    limits = xp.finfo(x.dtype).bits, xp.iinfo(np.int8).min
    kinds = xp.isdtype(x.dtype, "integral"), xp.can_cast(x, np.float32)
    return limits, kinds, xp.result_type(x, np.uint8, 1.5).name


def about_memory(xp, x):
    return np.shares_memory(x[::2], x[1::2]), np.may_share_memory(x[::2], x[1::2])


ROWS = [
    row("dtypes", about_dtypes, "n", dtypes=FLOATS, grad=0),
    row("memory", about_memory, "n", dtypes=["float64"], traced=False, devices=False, grad=0),
    row("erf", lambda xp, x: prim.erf(x), "n m", dtypes=FLOATS, oracle=erf, layout=False),
    row("slice", every_other, "n m", dtypes=FEW, oracle=lambda x: x[::-1, ::2]),
    row(
        "update_slice",
        lambda xp, x, update: prim.update_slice(x, update, [1, 0], [2, 1]),
        *("2*n m", "n m"),
        dtypes=FEW,
        oracle=with_odd_rows,
        layout=False,
    ),
    row(
        "reshape_copy",
        lambda xp, x: builtin.reshape_copy(x, [x.size]),
        "n m",
        dtypes=FEW,
        oracle=lambda x: x.flatten(),
    ),
    row(
        "with_gradient",
        lambda xp, x: prim.with_gradient([x.detach() * 2], [x * 2], None),
        "n m",
        dtypes=FLOATS,
        oracle=lambda x: [x * 2],
        layout=False,
    ),
    row("require_c_order", in_c_order, "n", dtypes=["float64"], oracle=np.copy, opaque=True),
    row(
        "joint_memory",
        lambda xp, x: x + builtin.joint_memory(1, x.dtype, x.device),
        "n",
        devices=False,
        dtypes=["float64"],
        oracle=np.copy,
    ),
    row(
        "checked_cast",
        lambda xp, x: builtin.checked_cast(x, np.dtype("int8")),
        "",
        dtypes=["int64", "float64"],
        oracle=lambda x: np.array([x[()]], "int8").reshape(()),
        grad=0,
    ),
    row("seterr", with_modes_unchanged, "n", dtypes=["float64"], oracle=np.copy, opaque=True),
    row("require_zero", less_itself_is_zero, "n", dtypes=["float64"], oracle=np.copy),
    row("require", required, "n", dtypes=["float64"], oracle=np.copy),
    row(
        "to",
        lambda xp, x: builtin.to(x, x.device),
        "n m",
        dtypes=["float64"],
        oracle=lambda x: x.copy(),
        opaque=True,
    ),
]
