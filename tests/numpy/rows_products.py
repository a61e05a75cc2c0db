"""Products of matrices and tensors, and einsum."""

import numpy as np

from tests.numpy.rows_reductions import F32, F64, by_name
from tests.numpy.table import ALL, COMPLEX, FEW, INTEGERS, arr, row

SOME = [*F64, "int64", "complex64"]


def binary(name, *args, **options):
    return lambda xp, x, y: getattr(xp, name)(x, y, *args, **options)


def einsum(subscripts, *shapes, dtypes=SOME, optimize=False, **options):
    def function(xp, *operands):
        return xp.einsum(subscripts, *operands, optimize=optimize)

    # The order of the sums is open, and with infinities of both signs the result depends on it.
    options = {"special": False, **options}
    return row(f"einsum-{subscripts}", function, *shapes, dtypes=dtypes, **options)


def write_diagonal(xp, x):
    xp.einsum("ii->i", x)[...] = 7
    return x


def matmul_in_place(xp, x, y):
    x @= y
    return x


# BLAS starts a sum from its first term or from zero, as it likes.
ANY_ZERO = {"signed_zeros": False}

ROWS = [
    row("matmul", binary("matmul"), "n k", "k m", **ANY_ZERO),
    row("matmul-vectors", lambda xp, x, y: x @ y, "m", "m", dtypes=FEW, **ANY_ZERO),
    row("matmul-vector-stack", lambda xp, x, y: x @ y, "k", "b k m", dtypes=FEW, **ANY_ZERO),
    row("matmul-stack-vector", lambda xp, x, y: x @ y, "b n k", "k", dtypes=FEW, **ANY_ZERO),
    row("matmul-stack-matrix", lambda xp, x, y: x @ y, "b n k", "k m", dtypes=FEW, **ANY_ZERO),
    row("matmul-broadcasts", lambda xp, x, y: x @ y, "b 1 n k", "2 k m", dtypes=F64, **ANY_ZERO),
    row("matmul-promotes", binary("matmul"), "n k", arr("k m", "float32"), dtypes=INTEGERS),
    row("matmul-dtype", binary("matmul", dtype=np.float64), "n k", "k m", dtypes=FEW + COMPLEX),
    row("matmul-out", lambda xp, x, y, z: xp.matmul(x, y, out=z), "n k", "k m", "n m", dtypes=F64),
    row("matmul-in-place", matmul_in_place, "n k", "k k", dtypes=F64),
    row("vecdot", binary("vecdot"), "n m", "m", **ANY_ZERO),
    row("vecdot-axis", binary("vecdot", axis=0), "m", "m", dtypes=SOME, **ANY_ZERO),
    row("matvec", binary("matvec"), "b n k", "k", dtypes=SOME, **ANY_ZERO),
    row("vecmat", binary("vecmat"), "b n", "n k", dtypes=SOME, **ANY_ZERO),
    row("dot", binary("dot"), "n k", "k m", **ANY_ZERO),
    row("dot-vectors", lambda xp, x, y: x.dot(y), "m", "m", dtypes=FEW, **ANY_ZERO),
    row("dot-stacks", binary("dot"), "2 n k", "b k m", dtypes=F64, **ANY_ZERO),
    row("dot-scalar", binary("dot"), "*", "", dtypes=FEW, special=False),
    row("dot-out", lambda xp, x, y, z: xp.dot(x, y, z.copy()), "n k", "k", "n", dtypes=F64),
    row("inner", binary("inner"), "n k", "b m k", dtypes=SOME, **ANY_ZERO),
    row("vdot", binary("vdot"), "n m", "m n", dtypes=SOME, **ANY_ZERO),
    row("outer", binary("outer"), "*", "k", dtypes=FEW),
    row("tensordot", binary("tensordot"), "b n m", "n m k", dtypes=FEW, **ANY_ZERO),
    row("tensordot-whole", binary("tensordot"), "n m", "n m", dtypes=F64, **ANY_ZERO),
    row("tensordot-outer", binary("tensordot", 0), "n", "m", dtypes=F64, special=False),
    row("tensordot-axes", binary("tensordot", ([2, 0], [0, -1])), "n b m", "m k n", dtypes=F64),
    row("trace", by_name("trace"), "n m"),
    row("trace-offset", by_name("trace", offset=-1, axis1=2, axis2=0), "n k m", dtypes=FEW),
    einsum("ik,kj->ij", "n k", "k m", dtypes=ALL, special=True, **ANY_ZERO),
    einsum("...qd,...kd->...qk", "b 2 n k", "2 m k"),
    einsum("kj,ik", "k m", "n k"),
    einsum("i,i", "m", "m"),
    einsum("i,j->ji", "n", "m"),
    einsum("ij,ij->j", "n 1", "n m"),
    einsum("ij,k->i", "n m", "k", dtypes=FEW),
    einsum("iij,jk->ik", "n n m", "m k"),
    einsum("ab,cd,bc->ad", "n m", "k b", "m k"),
    einsum("ab,bc,cd", "n m", "m k", "k b", optimize=True),
    einsum("ij->", "n m", dtypes=FEW),
    einsum("ii", "n n"),
    einsum("ji", "n m"),
    einsum("i...i->...i", "n m n"),
    einsum("...", "*"),
    row("einsum-writes-diagonal", write_diagonal, "n n", dtypes=F64),
    row("einsum-sublists", lambda xp, x, y: xp.einsum(x, [..., 27], y, [27, 0]), "n k", "k m"),
    row("einsum-dtype", lambda xp, x: xp.einsum("ij->j", x, dtype="float64"), "n m", dtypes=F32),
    row("einsum-out", lambda xp, x, z: xp.einsum("ij->j", x, out=z), "n m", "m", dtypes=F64),
]
