"""The ops behind `linalg`'s solvers and factorizations. They are opaque: none has a Composite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Shape, Tensor, abstract_tensor, call, define_builtin
from opreg._errors import LinAlgError, ShapeError
from opreg._ops import views
from opreg._ops.shapes import broadcast_shapes
from opreg._symbolic import data_symbol, expect, sym_min
from opreg.numpy import _solver_gradients as gradients
from opreg.numpy._reducing import DType, probe


def matrices(name: str, a: Tensor) -> tuple[Shape, Any, Any]:
    """The sizes of the stack, and the numbers of rows and columns."""
    if a.ndim < 2:
        raise LinAlgError(f"{name} needs a matrix, or a stack of them, but got shape {a.shape}.")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def squares(name: str, a: Tensor) -> tuple[Shape, Any]:
    stack, rows, columns = matrices(name, a)
    expect(rows == columns, lambda: LinAlgError(f"{name} needs square matrices, not {a.shape}."))
    return stack, rows


def _working(*operands: Tensor) -> DType:
    return probe(np.linalg.solve, operands[0].dtype, operands[-1].dtype, ndim=2)


def _like(a: Tensor, *shape: Any) -> Tensor:
    return abstract_tensor(shape, _working(a), a.device)


def _real(a: Tensor, *shape: Any) -> Tensor:
    return abstract_tensor(shape, np.finfo(_working(a)).dtype, a.device)


def _same_square(name: str, a: Tensor) -> Tensor:
    squares(name, a)
    return _like(a, *a.shape)


def _solve_abstract(a: Tensor, b: Tensor) -> Tensor:
    (stack, size), (other, rows, columns) = squares("solve", a), matrices("solve", b)
    expect(size == rows, lambda: ShapeError(f"solve: {a.shape} and {b.shape} differ in rows."))
    return abstract_tensor(
        (*broadcast_shapes(stack, other), size, columns), _working(a, b), a.device
    )


def _slogdet_abstract(a: Tensor) -> tuple[Tensor, Tensor]:
    stack, _ = squares("slogdet", a)
    return _like(a, *stack), _real(a, *stack)


def _eigh_abstract(a: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    stack, size = squares("eigh", a)
    return _real(a, *stack, size), _like(a, *a.shape)


def _svd_abstract(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    stack, rows, columns = matrices("svd", a)
    count = sym_min(rows, columns)
    u = _like(a, *stack, rows, rows if full else count)
    return u, _real(a, *stack, count), _like(a, *stack, columns if full else count, columns)


def _qr_abstract(a: Tensor, complete: bool) -> tuple[Tensor, Tensor]:
    stack, rows, columns = matrices("qr", a)
    count = rows if complete else sym_min(rows, columns)
    return _like(a, *stack, rows, count), _like(a, *stack, count, columns)


def _pinv_abstract(a: Tensor, rtol: Tensor) -> Tensor:
    stack, rows, columns = matrices("pinv", a)
    dtype = probe(np.linalg.pinv, a.dtype, ndim=2)
    return abstract_tensor((*broadcast_shapes(stack, rtol.shape), columns, rows), dtype, a.device)


def _pinv_cpu(a: Any, rtol: Any) -> Any:
    # For an empty matrix alone, NumPy keeps an integer dtype.
    return np.linalg.pinv(a, rtol).astype(probe(np.linalg.pinv, a.dtype, ndim=2), copy=False)


def _lstsq_abstract(a: Tensor, b: Tensor, rcond: Any) -> tuple[Tensor, ...]:
    def error() -> Exception:
        return LinAlgError(f"lstsq needs two matrices of as many rows: {a.shape} and {b.shape}.")

    expect(a.ndim == b.ndim == 2, error)
    expect(a.shape[0] == b.shape[0], error)
    dtype = _working(a, b)
    real = np.finfo(dtype).dtype
    return (
        abstract_tensor((a.shape[1], b.shape[1]), dtype, a.device),
        abstract_tensor((data_symbol(min=0, max=b.shape[1]),), real, a.device),
        abstract_tensor((), np.dtype(np.int32), a.device),
        abstract_tensor((sym_min(*a.shape),), real, a.device),
    )


def _define(
    schema: str, kernel: Callable[..., Any], abstract: Any, saves: list[Any], **facts: Any
) -> Any:
    name = schema.partition("(")[0]

    def cpu(*values: Any) -> Any:
        try:
            return kernel(*values)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"{name}: {error}") from None

    backward = getattr(gradients, name)
    return define_builtin(
        f"opreg::{schema}",
        cpu=cpu,
        abstract=abstract,
        autograd=backward,
        saves=saves,
        **{"stacked": True, **facts},
    )


def _solve_vmap(ctx: Any, a: Tensor, b: Tensor) -> Any:
    if not ctx.batched.a:  # One factorization serves all, with the batch among the columns.
        columns = views.moved(b, 0, b.ndim - 1)
        flat = call(SOLVE, a, views.reshape(columns, [*b.shape[1:-1], b.shape[-1] * ctx.size]))
        solved = views.reshape(flat, [*flat.shape[:-1], b.shape[-1], ctx.size])
        return views.moved(solved, solved.ndim - 1, 0)
    rank = max(a.ndim - 1, b.ndim - ctx.batched.b)
    return call(SOLVE, views.with_rank(a, rank), views.with_rank(b, rank) if ctx.batched.b else b)


def _pinv_vmap(ctx: Any, a: Tensor, rtol: Tensor) -> Any:
    a = views.with_batch(a, ctx.batched.a, ctx.size)
    return call(PINV, a, views.with_rank(rtol, a.ndim - 3) if ctx.batched.rtol else rtol)


INV = _define("inv(Tensor a) -> Tensor", np.linalg.inv, lambda a: _same_square("inv", a), [0])
SOLVE = _define(
    "solve(Tensor a, Tensor b) -> Tensor",
    np.linalg.solve,
    _solve_abstract,
    ["a", 0],
    linear=(("b",),),
    vmap=_solve_vmap,
)
DET = _define(
    "det(Tensor a) -> Tensor", np.linalg.det, lambda a: _like(a, *squares("det", a)[0]), ["a", 0]
)
SLOGDET = _define(
    "slogdet(Tensor a) -> (Tensor sign, Tensor logabsdet)",
    np.linalg.slogdet,
    _slogdet_abstract,
    ["a"],
)
CHOLESKY = _define(
    "cholesky(Tensor a, bool upper) -> Tensor",
    lambda a, upper: np.linalg.cholesky(a, upper=True) if upper else np.linalg.cholesky(a),
    lambda a, upper: _same_square("cholesky", a),
    [0],
)
EIGH = _define(
    "eigh(Tensor a, bool upper) -> (Tensor values, Tensor vectors)",
    lambda a, upper: np.linalg.eigh(a, "U" if upper else "L"),
    _eigh_abstract,
    [0, 1],
)
EIGVALSH = _define(
    "eigvalsh(Tensor a, bool upper) -> Tensor",
    lambda a, upper: np.linalg.eigvalsh(a, "U" if upper else "L"),
    lambda a, upper: _eigh_abstract(a, upper)[0],
    ["a"],
)
SVD = _define(
    "svd(Tensor a, bool full) -> (Tensor u, Tensor s, Tensor vh)",
    np.linalg.svd,
    _svd_abstract,
    [0, 1, 2],
)
SVDVALS = _define(
    "svdvals(Tensor a) -> Tensor",
    lambda a: np.linalg.svd(a, compute_uv=False),
    lambda a: _svd_abstract(a, False)[1],
    ["a"],
)
QR = _define(
    "qr(Tensor a, bool complete) -> (Tensor q, Tensor r)",
    lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    _qr_abstract,
    [0, 1],
)
PINV = _define(
    "pinv(Tensor a, Tensor rtol) -> Tensor", _pinv_cpu, _pinv_abstract, ["a", 0], vmap=_pinv_vmap
)
LSTSQ = _define(
    "lstsq(Tensor a, Tensor b, float rcond) -> (Tensor x, Tensor residuals, Tensor rank, Tensor s)",
    np.linalg.lstsq,
    _lstsq_abstract,
    ["a", "b", 0],
    stacked=False,
)
