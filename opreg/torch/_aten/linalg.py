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
from opreg.torch._aten.gradients import (
    is_transformed,
    may_be_differentiated,
    refusing_gradient,
    with_gradient,
)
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
            except linalg.LinAlgError as error:  # type: ignore[attr-defined]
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
    # ATen's tangents of this and of the determinants take the factors for constants.
    return with_gradient(x.detach(), linalg.inv_ex(a)[0] @ b) if is_transformed() else x


def _log_growth(a: Tensor) -> Tensor:
    """0, with all the derivatives of the logarithm of the determinant."""
    pivots = linalg.lu(a).U.diagonal(0, -2, -1)
    return (pivots / pivots.detach()).log().sum(-1)  # type: ignore[no-any-return]


def _unless(is_spared: Tensor, a: Tensor) -> Tensor:
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return torch.where(is_spared[..., None, None], identity, a)


@_solver
def _det(a: Tensor) -> Any:
    """ATen's gradient of a singular matrix is 0, and not its cofactors.

    A determinant is linear along a change of rank one. So it is the mean of those of four matrices,
    whose two least singular values are moved up and down, which makes them regular.
    """
    value = linalg.det(a.detach())
    if not may_be_differentiated(a):
        return value
    u, s, vh = linalg.svd(_unless(value != 0, a.detach()))
    size = torch.where(s.sum(-1) == 0, 1, 2 * s.sum(-1)) * (value == 0)
    u = u * size[..., None, None]
    last, other = u[..., -1:] @ vh[..., -1:, :], u[..., -2:-1] @ vh[..., -2:-1, :]
    moved = a + torch.stack([last + other, last - other, other - last, -last - other])
    values = linalg.det(moved.detach())
    return with_gradient(value, (values * _log_growth(_unless(values == 0, moved)).exp()).mean(0))


@_solver
def _slogdet(a: Tensor) -> Any:
    if not is_transformed():
        return linalg.slogdet(a)
    (sign, logarithm), growth = linalg.slogdet(a.detach()), _log_growth(a)
    return with_gradient(sign, sign * (growth - growth.real)), with_gradient(logarithm, growth.real)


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


def _pseudo_inverse(a: Tensor, rtol: Tensor) -> Tensor:
    """ATen's complex one loses a conjugation under a dispatch mode, as in a first compiled run.

    So this inverts the real matrix that acts as `a` does, which has each singular value twice.
    """
    if not a.is_complex():
        return linalg.pinv(a, rtol=rtol)  # type: ignore[no-any-return]
    rows, columns = a.shape[-2:]
    halves = torch.cat([a.real, -a.imag], -1), torch.cat([a.imag, a.real], -1)
    left = linalg.pinv(torch.cat(halves, -2), rtol=rtol)[..., :rows]
    return torch.complex(left[..., :columns, :], left[..., columns:, :])


@_solver
def _pinv(a: Tensor, rtol: Tensor) -> Any:
    stack = torch.broadcast_shapes(a.shape[:-2], rtol.shape)
    return _pseudo_inverse(a.expand(*stack, -1, -1), rtol.detach())


@_solver
def _lstsq(a: Tensor, b: Tensor, rcond: Any) -> Any:
    """By the SVD. ATen's own has other drivers on other devices, and no shape rule."""
    (a, b), (rows, columns) = _alike(a, b), a.shape
    s = linalg.svdvals(a)
    rtol = torch.scalar_tensor(rcond, dtype=s.dtype, device=s.device)
    # LAPACK takes its own precision for any other.
    rtol = torch.where((rtol > 0) & (rtol < 1), rtol, torch.finfo(s.dtype).eps / 2)
    x, rank = _pseudo_inverse(a, rtol) @ b, (s > rtol * s[:1]).sum()
    misses = b - a @ x
    residuals = (misses * misses.conj()).real.sum(0)
    has_residuals = (rank == columns) & (rank < rows)
    return x, residuals[has_residuals.expand(residuals.shape)], rank, s
