"""Linear algebra. Norms and products decompose; each solver is one opaque op.

`eig` and `eigvals` are left out, because NumPy lets the data decide the dtype of their results.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opreg._core import Tensor, as_scalar, call
from opreg._core.accumulation import in_float32
from opreg._errors import CallError, LinAlgError, ShapeError
from opreg._symbolic import expect, sym_max
from opreg.numpy import _diagonals, _manipulation, _products, _reductions, _solvers
from opreg.numpy._conversion import asarray, astype, operand_of, tensor_of
from opreg.numpy._creation import empty_like, eye
from opreg.numpy._dtypes import result_type
from opreg.numpy._joining import stack
from opreg.numpy._manipulation import moveaxis
from opreg.numpy._norms import matrix_norm, norm, vector_norm
from opreg.numpy._placement import beside
from opreg.numpy._products import dot, pair
from opreg.numpy._protocols import implements, refuse_options, unsupported
from opreg.numpy._reducing import constant_like, probe
from opreg.numpy._reductions import count_nonzero
from opreg.numpy._releases import ranks_empty_matrices

__all__ = ["cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul"]
__all__ += ["matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm"]
__all__ += ["outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "trace"]
__all__ += ["vecdot", "vector_norm"]

_UNSET: Any = object()


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@implements(np.linalg.inv)
def inv(a: Any) -> Tensor:
    return as_scalar(call(_solvers.INV, tensor_of(a)))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    a, b = pair(a, b)
    if b.ndim == 0:
        raise ShapeError("solve needs a vector or matrices on the right, not a scalar.")
    result: Tensor = call(_solvers.SOLVE, a, b[:, None] if b.ndim == 1 else b)
    return result[..., 0] if b.ndim == 1 else result


@implements(np.linalg.det)
def det(a: Any) -> Tensor:
    return as_scalar(call(_solvers.DET, tensor_of(a)))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*map(as_scalar, call(_solvers.SLOGDET, tensor_of(a))))


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    return as_scalar(call(_solvers.CHOLESKY, tensor_of(a), bool(upper)))


def _is_upper(triangle: str) -> bool:
    if triangle not in ("L", "U", "l", "u"):
        raise ShapeError(f"UPLO must be 'L' or 'U', not {triangle!r}.")
    return triangle in "Uu"


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*call(_solvers.EIGH, tensor_of(a), _is_upper(UPLO)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return as_scalar(call(_solvers.EIGVALSH, tensor_of(a), _is_upper(UPLO)))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: Any = False) -> Any:
    refuse_options("numpy.linalg.svd", hermitian=hermitian or None)
    if not compute_uv:
        return svdvals(a)
    return SVDResult(*call(_solvers.SVD, tensor_of(a), bool(full_matrices)))


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Tensor:
    return as_scalar(call(_solvers.SVDVALS, tensor_of(x)))


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise unsupported(f"mode={mode!r} of numpy.linalg.qr")
    factors = QRResult(*call(_solvers.QR, tensor_of(a), mode == "complete"))
    return factors.R if mode == "r" else factors


def _rounding(a: Tensor, dtype: Any) -> Any:
    """The relative error to expect in the singular values of `a`."""
    _, rows, columns = _solvers.matrices("linalg", a)
    return sym_max(rows, columns) * float(np.finfo(dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = _UNSET) -> Tensor:
    refuse_options("numpy.linalg.pinv", hermitian=hermitian or None)
    a = tensor_of(a)
    if rcond is not None and rtol is not _UNSET:
        raise ShapeError("rcond and rtol are one option: give only one of them.")
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else rtol
    if rcond is None:
        rcond = _rounding(a, probe(np.linalg.pinv, a.dtype, ndim=2))
    return as_scalar(call(_solvers.PINV, a, operand_of(rcond, (a,))))


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b = pair(a, b)
    if rcond is None:
        rcond = _rounding(a, np.float64)
    elif rcond < 0:  # LAPACK's way to ask for the machine's precision.
        rcond = float(np.finfo(np.float64).epsneg)
    columns = b[:, None] if b.ndim == 1 else b
    x, residuals, rank, values = call(_solvers.LSTSQ, a, columns, rcond * 1.0)
    return x[:, 0] if b.ndim == 1 else x, residuals, as_scalar(rank), values


def _per_matrix(limit: Tensor) -> Tensor:
    return limit[..., None] if limit.ndim else limit


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Tensor:
    refuse_options("numpy.linalg.matrix_rank", hermitian=hermitian or None)
    if tol is not None and rtol is not None:
        raise ShapeError("Give only one of tol and rtol.")
    a = tensor_of(A)
    if a.ndim < 2:
        return astype(_reductions.any(a), np.int64)
    values = svdvals(a)
    if tol is not None:
        return count_nonzero(values > _per_matrix(operand_of(tol, (a,))), -1)
    share = constant_like(_rounding(a, values.dtype) if rtol is None else rtol, values)
    start: dict[str, Any] = {"initial": 0} if ranks_empty_matrices() else {}
    limit = _reductions.max(values, -1, keepdims=True, **start) * _per_matrix(share)
    return count_nonzero(values > limit, -1)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Tensor:
    base = asarray(a)
    _, size = _solvers.squares("matrix_power", base)
    if not hasattr(n, "__index__"):
        raise CallError(f"matrix_power needs an integer exponent, not {n!r}.")
    n = operator.index(n)
    if n == 0:
        result = empty_like(base)
        with beside((base,)):
            result[...] = eye(size, dtype=base.dtype)
        return result
    powers = [inv(base) if n < 0 else base]
    while len(powers) < abs(n).bit_length():
        powers.append(powers[-1] @ powers[-1])
    return reduce(operator.matmul, [x for bit, x in enumerate(powers) if abs(n) >> bit & 1])


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any]) -> Tensor:
    """From the left, or from the right if the last is a vector: sizes may be symbolic."""
    tensors = [operand_of(x, arrays) for x in arrays]
    if len(tensors) < 2:
        raise ShapeError("multi_dot needs at least two arrays.")
    ends = {tensors[0].ndim, tensors[-1].ndim}
    if len(tensors) > 2 and not (ends <= {1, 2} and all(x.ndim == 2 for x in tensors[1:-1])):
        raise LinAlgError("multi_dot needs matrices, of which the ends may be vectors.")
    if tensors[-1].ndim == 1:
        return reduce(lambda right, left: dot(left, right), reversed(tensors))
    return reduce(dot, tensors)


@implements(np.linalg.cross)
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    x, y = (moveaxis(each, axis, -1) for each in pair(x1, x2))
    for each in (x, y):
        expect(
            each.shape[-1] == 3,
            lambda: ShapeError(f"cross needs vectors of size 3: {x.shape[-1]} and {y.shape[-1]}."),
        )
    result: Tensor = in_float32(result_type(x, y), _cross, x, y)
    return moveaxis(result, -1, axis)


def _cross(x: Tensor, y: Tensor) -> Tensor:
    parts = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, -1)


@implements(np.cross)
def _numpy_cross(a: Any, b: Any, *, axis: int | None = None) -> Tensor:
    return cross(a, b, axis=-1 if axis is None else axis)


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any, /) -> Tensor:
    x, y = pair(x1, x2)
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"linalg.outer needs two vectors, but got {x.shape} and {y.shape}.")
    return _products.outer(x, y)


@implements(np.linalg.diagonal)
def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    return _diagonals.diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return _products.trace(x, offset, -2, -1, dtype)


@implements(np.linalg.matmul)
def matmul(x1: Any, x2: Any, /) -> Tensor:
    return _products.matmul(x1, x2)


@implements(np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Tensor:
    return _manipulation.matrix_transpose(x)


@implements(np.linalg.tensordot)
def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Any] = 2) -> Tensor:
    return _products.tensordot(x1, x2, axes)


@implements(np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    return _products.vecdot(x1, x2, axis=axis)
