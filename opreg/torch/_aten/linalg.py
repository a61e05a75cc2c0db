"""Rules for the solvers and factorizations. As in NumPy, each works in double precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg

from opreg._errors import LinAlgError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.torch._aten.asserting import check
from opreg.torch._aten.dtypes import cast, doubled
from opreg.torch._aten.gradients import may_be_differentiated, refusing_gradient
from opreg.torch._aten.table import RULES, dtype_for


def _solver(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Registers the rule of the op that has the function's name."""
    name = fn.__name__.lstrip("_")

    @RULES.maker(f"opreg::{name}")
    def make(node: Node) -> Rule:
        dtypes = [dtype_for(output.dtype) for output in node.outputs]

        def rule(*values: Any) -> Any:
            try:
                results = fn(*[doubled(x) if isinstance(x, Tensor) else x for x in values])
            except linalg.LinAlgError as error:
                raise LinAlgError(f"{name}: {error}") from None
            results = [results] if isinstance(results, Tensor) else results
            # ATen's matrices are in Fortran's order, and NumPy's in C's.
            ours = [x.resolve_conj().contiguous() for x in map(cast, results, dtypes)]
            return ours[0] if len(ours) == 1 else tuple(ours)

        return rule

    return fn


def _alike(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return cast(a, dtype), cast(b, dtype)


def _hermitian(a: Tensor, upper: bool) -> Tensor:
    """The matrix for which one triangle stands. ATen would give both triangles a gradient."""
    rows = torch.arange(a.shape[-1], device=a.device)
    is_read = rows[:, None] <= rows if upper else rows[:, None] >= rows
    return torch.where(is_read, a, a.mH)


def _completed(name: str, leading: Tensor, whole: Tensor, a: Tensor) -> Tensor:
    """The columns that `a` determines, then the others of a whole basis."""
    problem = f"{name}: the vectors that only complete a basis have no gradient."
    others = whole[..., leading.shape[-1] :]
    others = refusing_gradient(others, a, f"{problem} Ask for the reduced factors.")
    return torch.cat([leading, others], -1)


@_solver
def _inv(a: Tensor) -> Any:
    inverse, info = linalg.inv_ex(a)
    check(info == 0, LinAlgError, "inv: Singular matrix")
    return inverse


@_solver
def _solve(a: Tensor, b: Tensor) -> Any:
    a, b = _alike(a, b)
    b = b[(None,) * (a.ndim - b.ndim)]  # ATen may take one of a lower rank for a stack of vectors.
    x, info = linalg.solve_ex(a, b)
    check(info == 0, LinAlgError, "solve: Singular matrix")
    return x


@_solver
def _det(a: Tensor) -> Any:
    return linalg.det(a)


@_solver
def _slogdet(a: Tensor) -> Any:
    return linalg.slogdet(a)


@_solver
def _cholesky(a: Tensor, upper: bool) -> Any:
    factor, info = linalg.cholesky_ex(_hermitian(a, upper), upper=upper)
    check(info == 0, LinAlgError, "cholesky: Matrix is not positive definite")
    return factor


@_solver
def _eigh(a: Tensor, upper: bool) -> Any:
    return linalg.eigh(_hermitian(a, upper), "U" if upper else "L")


@_solver
def _eigvalsh(a: Tensor, upper: bool) -> Any:
    return linalg.eigvalsh(_hermitian(a, upper), "U" if upper else "L")


@_solver
def _svd(a: Tensor, full: bool) -> Any:
    if not (full and may_be_differentiated(a)):
        return linalg.svd(a, full)
    u, s, vh = linalg.svd(a)
    count = s.shape[-1]
    v = _completed("svd", vh.mT[..., :count], vh.mT.detach(), a)
    return _completed("svd", u[..., :count], u.detach(), a), s, v.mT


@_solver
def _svdvals(a: Tensor) -> Any:
    return linalg.svdvals(a)


@_solver
def _qr(a: Tensor, complete: bool) -> Any:
    if not (complete and may_be_differentiated(a)):
        return linalg.qr(a, "complete" if complete else "reduced")
    (q, r), (whole, padded) = linalg.qr(a), linalg.qr(a.detach(), "complete")
    return _completed("qr", q, whole, a), torch.cat([r, padded[..., r.shape[-2] :, :]], -2)


@_solver
def _pinv(a: Tensor, rtol: Tensor) -> Any:
    stack = torch.broadcast_shapes(a.shape[:-2], rtol.shape)  # type: ignore[no-untyped-call]
    return linalg.pinv(a.expand(*stack, -1, -1), rtol=rtol.detach())


@_solver
def _lstsq(a: Tensor, b: Tensor, rcond: Any) -> Any:
    """By the SVD. ATen's own has other drivers on other devices, and no shape rule."""
    (a, b), (rows, columns) = _alike(a, b), a.shape
    s = linalg.svdvals(a)
    rtol = torch.scalar_tensor(rcond, dtype=s.dtype, device=s.device)
    # LAPACK takes its own precision for any other.
    rtol = torch.where((rtol > 0) & (rtol < 1), rtol, torch.finfo(s.dtype).eps / 2)
    x, rank = linalg.pinv(a, rtol=rtol) @ b, (s > rtol * s[:1]).sum()
    misses = b - a @ x
    residuals = (misses * misses.conj()).real.sum(0)
    has_residuals = (rank == columns) & (rank < rows)
    return x, residuals[has_residuals.expand(residuals.shape)], rank, s
