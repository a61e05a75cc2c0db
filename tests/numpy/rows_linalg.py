"""The modules `linalg` and `fft`."""

from operator import attrgetter

import numpy as np

from tests.numpy.rows_reductions import F32, F64
from tests.numpy.table import ALL, FEW, arr, row

SOLVABLE = ["int64", "float16", "float32", "float64", "complex64"]
SPECTRAL = ["int8", "float16", "float32", "float64", "complex64", "complex128"]


def dominant(shape):
    """Well conditioned, and positive definite by either triangle, though not symmetric."""

    def make(rng, shape, dtype, sizes):
        return rng.uniform(-2, 2, shape) + np.eye(shape[-1]) * (2 * shape[-1] + 2)

    return arr(shape, make=make)


def call(name, *args, **options):
    return lambda xp, *arrays: attrgetter(name)(xp)(*arrays, *args, **options)


def solver(label, function, *args, dtypes=SOLVABLE, **options):
    # LAPACK promises nothing for NaN and infinities.
    return row(label, function, *args, dtypes=dtypes, opaque=True, special=False, **options)


def named(name, *args, **options):
    return solver(name, call(f"linalg.{name}"), *args, **options)


def transform(name, shape, *args, dtypes=SPECTRAL, **options):
    label = "-".join([name, *map(str, (*args, *options.values()))]).replace(" ", "")
    function = call(f"fft.{name}", *args, **options)
    return row(label, function, shape, dtypes=dtypes, opaque=True, special=False, grad=0)


def norm(ord, shape, axis=None, dtypes=FEW, **options):
    label = f"norm-{ord}-of-{len(shape.split())}d-{axis}".replace(" ", "")
    return row(label, call("linalg.norm", ord, axis), shape, dtypes=dtypes, **options)


def determined_part(xp, x):
    """All of a full SVD but the vectors that only complete a basis."""
    u, s, vh = xp.linalg.svd(x)
    return u[:, : s.shape[0]], s, vh[: s.shape[0]]


def determined_qr(xp, x):
    q, r = xp.linalg.qr(x, "complete")
    return q[:, : x.shape[1]], r


def frequencies(name):
    function = lambda xp, x: getattr(xp.fft, name)(x.shape[0], 0.25)  # noqa: E731
    return row(name, function, "n+1", dtypes=F32, protocol=False)


ROWS = [
    norm(None, "*", dtypes=ALL),
    norm(2, "n m", 1, dtypes=ALL),
    *(norm(ord, "n m", 0) for ord in (0, 1, 3, -1.5, np.inf, -np.inf)),
    *(norm(ord, "n k m", (2, 0), F64) for ord in ("fro", 1, -1, np.inf, -np.inf)),
    *(norm(ord, "n m", None, F64, opaque=True, special=False) for ord in (2, -2, "nuc")),
    row("vector_norm", call("linalg.vector_norm", keepdims=True), "n m", dtypes=FEW),
    row("vector_norm-axes", call("linalg.vector_norm", axis=(0, 2), ord=3), "n m k", dtypes=F64),
    row("matrix_norm", call("linalg.matrix_norm", keepdims=True, ord=1), "b n m", dtypes=FEW),
    named("inv", dominant("k n n")),
    named("solve", dominant("n n"), "b n m"),
    solver("solve-vector", call("linalg.solve"), dominant("k n n"), "n"),
    named("det", dominant("n n")),
    solver("det-stack", call("linalg.det"), "k n n", dtypes=F64),
    named("slogdet", "k n n"),
    named("cholesky", dominant("k n n")),
    solver("cholesky-upper", call("linalg.cholesky", upper=True), dominant("n n"), dtypes=F64),
    named("eigh", "k n n"),
    solver("eigh-upper", call("linalg.eigh", "U"), "n n", dtypes=F64),
    named("eigvalsh", "k n n"),
    solver("svd", call("linalg.svd"), "k n m", grad=0),
    solver("svd-full", determined_part, "n m", dtypes=F64),
    solver("svd-reduced", call("linalg.svd", full_matrices=False), "k m n", dtypes=F64),
    solver("svd-values", call("linalg.svd", compute_uv=False), "n m", dtypes=F64),
    named("svdvals", "k n m"),
    named("qr", "k n m"),
    solver("qr-tall", call("linalg.qr"), "m n", dtypes=F64),
    solver("qr-complete", determined_qr, "m n", dtypes=F64),
    solver("qr-r", call("linalg.qr", "r"), "m n", dtypes=F64),
    named("pinv", "k n m"),
    solver("pinv-rtol", call("linalg.pinv", rtol=None), "m n", dtypes=F64),
    named("lstsq", "m n", "m k", layout=False),
    solver("lstsq-vector", call("linalg.lstsq"), "n m", "n", dtypes=F64, layout=False),
    named("matrix_rank", "k n m"),
    solver("matrix_rank-tol", call("linalg.matrix_rank", 1.5), "n m", dtypes=F64),
    *(
        row(f"matrix_power-{n}", call("linalg.matrix_power", n), "k n n", dtypes=FEW, special=False)
        for n in (0, 1, 6)
    ),
    solver("matrix_power-inverse", call("linalg.matrix_power", -2), dominant("n n"), dtypes=F64),
    row(
        "multi_dot",
        lambda xp, *arrays: xp.linalg.multi_dot(arrays),
        *("n k", "k m", "m"),
        dtypes=F64,
        special=False,
    ),
    row("cross", call("linalg.cross"), "n 3", "3", dtypes=FEW, layout=False),
    row(
        "np.cross", lambda xp, x, y: np.cross(x, y, axis=0), "3 n", "3 n", dtypes=F64, layout=False
    ),
    row("diagonal", call("linalg.diagonal", offset=1), "k n m", dtypes=F64),
    row("trace", call("linalg.trace"), "k n m", dtypes=F64),
    row("outer", call("linalg.outer"), "n", "m", dtypes=F64),
    row("matmul", call("linalg.matmul"), "n k", "k m", dtypes=F64, special=False),
    row("matrix_transpose", call("linalg.matrix_transpose"), "k n m", dtypes=F64),
    row("tensordot", call("linalg.tensordot", axes=1), "n k", "k m", dtypes=F64, special=False),
    row("vecdot", call("linalg.vecdot"), "n m", "n m", dtypes=F64, special=False),
    *(transform(name, "n m") for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    # NumPy's irfft reads memory that it never wrote if it has to pad an empty axis.
    *(transform(name, "n+1 m", 5, 0, "ortho", dtypes=F32) for name in ("fft", "rfft", "irfft")),
    *(
        transform(f"{kind}fft{rank}", "k n m", dtypes=F32)
        for kind in ("", "i", "r", "ir")
        for rank in "2n"
    ),
    *(transform(name, "k n m", (3, -1), (2, 0), dtypes=F64) for name in ("rfftn", "irfftn")),
    row("fftshift", call("fft.fftshift"), "n m", dtypes=FEW),
    row("ifftshift", call("fft.ifftshift", 0), "n m", dtypes=FEW),
    frequencies("fftfreq"),
    frequencies("rfftfreq"),
]
