"""Rows for factories, conversion, and the methods that have no function."""

import numpy as np

from tests.numpy.table import FEW, FLOATS, INTEGERS, NARROW, arr, row


def factory(name, fn, *args, **options):
    """NumPy's own factory does not know of Tensors, so only opreg.numpy's spelling reaches it."""
    return row(name, fn, *args, protocol=False, **options)


def written(array):
    array[...] = 1
    return array


def like(xp, x):
    return (
        xp.zeros_like(x),
        xp.ones_like(x, dtype="int8"),
        xp.full_like(x, 2.5),
        written(xp.empty_like(x)),
    )


def like_options(xp, x):
    return (
        xp.zeros_like(x, order="F"),
        xp.ones_like(x.T, order="C"),
        xp.full_like(x, 3, shape=(2, x.shape[0])),
        written(xp.empty_like(x, "float32", shape=x.shape[1])),
    )


def ranges(xp, x):
    n = x.shape[0]
    return (
        xp.arange(n),
        xp.arange(2, n),
        xp.arange(n, 0, -2),
        xp.arange(0.5, n, 0.75),
        xp.arange(1, 2 * n, 3, dtype=x.dtype),
        xp.arange(np.float32(3)),
    )


def spaced(xp, x):
    n = x.shape[0]
    return (
        xp.linspace(0, 1, n),
        xp.linspace(-1, n, 4, endpoint=False, retstep=True),
        xp.linspace(-3, 4, n, dtype="int32"),
        xp.logspace(0, 2, n, base=2),
    )


def with_like(xp, x):
    n = x.shape[0]
    return (
        np.zeros((n, 2), like=x),
        np.ones(n, like=x),
        np.full(n, 2, like=x),
        written(np.empty(n, like=x)),
        np.arange(n, like=x),
        np.eye(n, like=x),
        np.identity(n, like=x),
        np.array([n, 1], like=x),
        np.asarray([[x]], like=x),
        np.asanyarray(x, like=x),
    )


def parts(xp, x):
    x.real = 1
    x.imag = x.real * 2
    return x.real, x.imag, x.conj()


def filled(xp, x, value):
    x[:, :1].fill(value)
    x[:, 1:].fill(2)
    return x


def sorted_in_place(xp, x):
    x.sort(axis=0)
    return x


def partitioned_in_place(xp, x):
    """With two elements, a partition has only one order."""
    order = x.argpartition(0)
    x.partition(0)
    return order


def reducing_methods(xp, x):
    names = "all any argmax argmin argsort cumprod cumsum max mean min prod std sum var"
    return [getattr(x, name)(1) for name in names.split()]


def other_methods(xp, x):
    x.put([0], 5)
    return (
        (x.diagonal(1), x.trace(), x.dot(x.T), x.ravel("F"), x.repeat(2, 0), x.swapaxes(0, 1)),
        (x[None].squeeze(0), x.take([0], 1), x.compress([True], 0), x.conjugate(), x.view(x.dtype)),
        (np.sort(x[0]).searchsorted(1), x[0].nonzero()),
    )


def facts(xp, x):
    return np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), np.iscomplexobj(x), np.isrealobj(x)


ROWS = [
    factory(
        "zeros",
        lambda xp, x: (xp.zeros(x.shape, x.dtype), xp.ones(x.shape, x.dtype, "F"), xp.ones(2)),
        "*",
    ),
    factory(
        "empty", lambda xp, x: written(xp.empty((2, *x.shape), dtype=x.dtype)), "*", dtypes=FEW
    ),
    factory("full", lambda xp, x: (xp.full(x.shape, 2.5, x.dtype), xp.full(2, True)), "*"),
    factory("full of a size", lambda xp, x: xp.full((2, 3), x.shape[0]), "n", dtypes=FEW[:1]),
    factory("full of an array", lambda xp, x: xp.full((2, *x.shape), x), "*", dtypes=FEW),
    factory(
        "full out of range",
        lambda xp, x: xp.full(2, 300, x.dtype),
        "n",
        dtypes=INTEGERS[::-1][:1] + INTEGERS[:1],
    ),
    row("like", like, "*"),
    row("like with options", like_options, "n m", dtypes=FEW),
    row("full_like of an array", lambda xp, x, y: xp.full_like(x, y), "n m", "m", dtypes=FEW),
    factory("arange", ranges, "n", dtypes=INTEGERS + FLOATS + NARROW[:1]),
    factory("linspace", spaced, "n", dtypes=FEW[:1]),
    row(
        "linspace of arrays",
        lambda xp, a, b: xp.linspace(a, b, 4, axis=-1),
        "n",
        "",
        dtypes=FEW[1:],
        special=False,
    ),
    row(
        "logspace of arrays",
        lambda xp, a, b: xp.logspace(a, b, 3, base=2),
        "n",
        "n",
        dtypes=FLOATS[2:],
        special=False,
    ),
    factory(
        "eye",
        lambda xp, x: (
            xp.eye(*x.shape, k=1, dtype=x.dtype),
            xp.identity(x.shape[0]),
            xp.eye(2, order="F"),
        ),
        "n m",
    ),
    factory(
        "tri", lambda xp, x: (xp.tri(*x.shape, -1, bool), np.tri(2, like=x)), "n m", dtypes=FEW[:1]
    ),
    factory(
        "indices",
        lambda xp, x: (xp.indices(x.shape), xp.indices(x.shape, "int8", True)),
        "*",
        dtypes=FEW[:1],
    ),
    row("ix_", lambda xp, x, y: xp.ix_(x, y > 0, [1]), "n", "m", dtypes=["int64"]),
    row("asfortranarray", lambda xp, x: np.asfortranarray(x, like=x), "*", dtypes=FEW),
    row("meshgrid", lambda xp, x, y, z: xp.meshgrid(x, y, z), "n", "m", "k", dtypes=FEW),
    row(
        "meshgrid options",
        lambda xp, x, y: xp.meshgrid(x, y, indexing="ij", sparse=True, copy=False),
        "n",
        "m",
        dtypes=FEW,
    ),
    row("like=", with_like, "n", dtypes=FEW[3:], pins=True),
    factory(
        "asarray",
        lambda xp, x: (xp.asarray(x), xp.asarray(x, copy=True), xp.asarray(x, "complex128").real),
        "*",
        dtypes=FEW,
        grad=0,
        opaque=True,
    ),
    factory(
        "asarray order",
        lambda xp, x: (xp.asarray(x, order="F"), xp.array(x, order="F")),
        "n m",
        dtypes=FEW,
    ),
    factory("asarray of a scalar", lambda xp, x: written(xp.asarray(xp.sum(x))), "n", dtypes=FEW),
    factory(
        "nested lists",
        lambda xp, x: (
            xp.asarray([[x[0], 1], (np.int8(2), x.shape[0])]),
            xp.array([x, x], ndmin=3),
        ),
        "n+1",
        dtypes=FEW,
    ),
    factory(
        "constants",
        lambda xp, x: written(xp.asarray([1.0, 2.0])) + x,
        "",
        dtypes=FEW,
        devices=False,
    ),
    factory("from_dlpack", lambda xp, x: xp.from_dlpack(x) + 1, "n m", dtypes=FEW),
    *[
        row(
            f"astype {name}",
            lambda xp, x, name=name: x.astype(name),
            arr("*", lo=0),
            special=False,
            grad=grad,
        )
        for name, grad in (("bool", 0), ("int32", 0), ("float32", 0), ("float64", 2))
    ],
    row(
        "astype options",
        lambda xp, x: (
            xp.astype(x, x.dtype, copy=False),
            xp.astype(x, x.dtype),
            x.astype("f8", "F"),
        ),
        "n m",
        dtypes=FEW,
    ),
    row("astype casting", lambda xp, x: x.astype("float64", casting="safe"), "n"),
    row(
        "methods that copy",
        lambda xp, x: (x.copy(), x.copy("K"), x.flatten(), x.flatten("F")),
        "*",
        dtypes=FEW,
    ),
    row(
        "methods that view",
        lambda xp, x: (
            x.T,
            x.mT,
            x.transpose(),
            x.transpose(1, 0),
            x.reshape(1, *x.shape),
            x.view(),
        ),
        "n m",
        dtypes=FEW,
    ),
    row("conj method", lambda xp, x: x.conj(), "*"),
    row("complex parts", parts, "n m", dtypes=["complex64"]),
    row("fill method", filled, "n m", "", dtypes=FEW),
    row("sort method", sorted_in_place, "n m", dtypes=FEW, signed_zeros=False),
    row("partition method", partitioned_in_place, "n 2", dtypes=FEW[2:], special=False),
    row("reducing methods", reducing_methods, "n m+1", dtypes=FEW[2:], special=False),
    row("other methods", other_methods, "n+2 m+2", dtypes=FEW[1:], special=False, layout=False),
    row("iteration", lambda xp, x: [*x, *x[0]], "2 3", dtypes=FEW, pins=True),
    row("facts", facts, "n m", dtypes=FEW[3:], grad=0),
]
