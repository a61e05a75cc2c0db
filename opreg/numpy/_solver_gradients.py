"""The backward rules of the solvers, for real matrices and stacks of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, call
from opreg._ops.linearity import REQUIRE_ZERO
from opreg._ops.protocol import np_protocol
from opreg.numpy import _diagonals
from opreg.numpy._creation import eye, zeros_like
from opreg.numpy._cumulative import cumulative_prod
from opreg.numpy._diagonals import tril, triu
from opreg.numpy._elementwise import where
from opreg.numpy._joining import concat
from opreg.numpy._reductions import prod


def _identity(size: Any, like: Tensor) -> Tensor:
    return eye(size, dtype=like.dtype, device=like.device)


def _as_row(values: Tensor) -> Tensor:
    return values[..., None, :]


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """0 / 0 is 0 here: a factor that has no derivative does no harm while it is not used."""
    return top / where((top == 0) & (bottom == 0), 1, bottom)


def _off_diagonal(top: Tensor, bottom: Tensor, is_used: Tensor) -> Tensor:
    """Vectors of equal values have no derivative, which shows unless no gradient turns them."""
    skipped = eye(top.shape[-1], dtype=np.bool_, device=top.device)
    skipped = skipped | ((bottom == 0) & ~(is_used | is_used.mT))
    return where(skipped, 0, top) / where(skipped, 1, bottom)


def _onto_triangle(full: Tensor, upper: bool) -> Tensor:
    """NumPy reads one triangle of a symmetric matrix, so all of the gradient goes there."""
    lower = tril(full) + tril(full.mT, -1)
    return lower.mT if upper else lower


def _leading(name: str, grad: Tensor, count: Any) -> Tensor:
    """The gradient of the columns that the matrix determines. The others must have none."""
    problem = f"{name}: the vectors that only complete a basis have no gradient."
    call(REQUIRE_ZERO, grad[..., count:], f"{problem} Ask for the reduced factors.")
    return grad[..., :count]


def inv(ctx: Any, grad: Tensor) -> Tensor:
    flipped: Tensor = ctx.outputs[0].mT
    return -(flipped @ grad @ flipped)


def solve(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    for_b = np_protocol.linalg.solve(ctx.inputs.a.mT, grad)
    return -(for_b @ ctx.outputs[0].mT) if ctx.needs_grad.a else None, for_b


def det(ctx: Any, grad: Tensor) -> Tensor:
    """The cofactors. Those of a singular matrix, which has no inverse, come from its SVD."""
    a, value = ctx.inputs.a, ctx.outputs[0][..., None, None]
    singular, identity = value == 0, _identity(a.shape[-1], grad)
    regular = value * np_protocol.linalg.inv(where(singular, identity, a)).mT
    cofactors = where(singular, _cofactors(where(singular, a, identity), identity == 1), regular)
    return grad[..., None, None] * cofactors


def _cofactors(a: Tensor, diagonal: Tensor) -> Tensor:
    """With their first derivative. The SVD has none at a singular matrix, so it is held fixed."""
    u, s, vh = np_protocol.linalg.svd(a.detach(), full_matrices=False)
    turned = u.mT @ a @ vh.mT  # It is diagonal here, and moves as `a` does.
    values = _as_row(s) + _as_row(_diagonals.diagonal(turned - turned.detach(), 0, -2, -1))
    but_one = where(diagonal, 1, values)
    # The product of all the values but the two that a row and a column name.
    fixed = but_one.detach()
    before = cumulative_prod(fixed, axis=-1, include_initial=True)[..., :-1]
    after = cumulative_prod(fixed[..., ::-1], axis=-1, include_initial=True)[..., :-1][..., ::-1]
    inner = where(
        diagonal, _as_row(prod(but_one, -1)), (turned.detach() - turned).mT * before * after
    )
    result: Tensor = np_protocol.linalg.det(u @ vh)[..., None, None] * (u @ inner @ vh)
    return result


def slogdet(ctx: Any, for_sign: Tensor, grad: Tensor) -> Tensor:
    inverse: Tensor = np_protocol.linalg.inv(ctx.inputs.a)
    return grad[..., None, None] * inverse.mT


def cholesky(ctx: Any, grad: Tensor) -> Tensor:
    factor, upper = ctx.outputs[0], ctx.inputs.upper
    factor, grad = (factor.mT, grad.mT) if upper else (factor, grad)
    inner = factor.mT @ tril(grad)
    inner = (tril(inner) + tril(inner, -1)) / 2
    full = np_protocol.linalg.solve(factor.mT, np_protocol.linalg.solve(factor.mT, inner).mT)
    return _onto_triangle(full, upper)


def eigh(ctx: Any, for_values: Tensor, for_vectors: Tensor) -> Tensor:
    values, vectors = ctx.outputs
    turn = vectors.mT @ for_vectors
    turn = _off_diagonal(turn - turn.mT, 2 * (_as_row(values) - values[..., None]), turn != 0)
    full = (vectors * _as_row(for_values) + vectors @ turn) @ vectors.mT
    return _onto_triangle(full, ctx.inputs.upper)


def eigvalsh(ctx: Any, grad: Tensor) -> Tensor:
    upper = ctx.inputs.upper
    vectors = np_protocol.linalg.eigh(ctx.inputs.a, "U" if upper else "L").eigenvectors
    return _onto_triangle(vectors * _as_row(grad) @ vectors.mT, upper)


def svd(ctx: Any, for_u: Tensor, for_s: Tensor, for_vh: Tensor) -> Tensor:
    u, s, v, for_v = ctx.outputs[0], ctx.outputs[1], ctx.outputs[2].mT, for_vh.mT
    if ctx.inputs.full:
        count = s.shape[-1]
        u, for_u = u[..., :count], _leading("svd", for_u, count)
        v, for_v = v[..., :count], _leading("svd", for_v, count)
    row, column = _as_row(s), s[..., None]
    left, right = u.mT @ for_u, v.mT @ for_v
    turn = (left - left.mT) * row + column * (right - right.mT)
    turn = _off_diagonal(turn, row * row - column * column, (left != 0) | (right != 0))
    within = u * _as_row(for_s) + u @ turn
    # What moves each basis out of its own span. It is zero on the side that is square.
    beyond_u = _quotient(for_u - u @ left, row)
    beyond_v = _quotient(for_v - v @ right, row)
    result: Tensor = (within + beyond_u) @ v.mT + u @ beyond_v.mT
    return result


def _for_singular_values(a: Tensor, grad: Tensor) -> Tensor:
    u, _, vh = np_protocol.linalg.svd(a, full_matrices=False)
    result: Tensor = u * _as_row(grad) @ vh
    return result


def svdvals(ctx: Any, grad: Tensor) -> Tensor:
    return _for_singular_values(ctx.inputs.a, grad)


def qr(ctx: Any, for_q: Tensor, for_r: Tensor) -> Tensor:
    """A wide matrix is a square one beside more columns. For others those columns are empty."""
    q, r = ctx.outputs
    if ctx.inputs.complete:
        count = _diagonals.diagonal(r, 0, -2, -1).shape[-1]
        q, for_q = q[..., :count], _leading("qr", for_q, count)
        r, for_r = r[..., :count, :], for_r[..., :count, :]
    count = q.shape[-1]
    square, for_square = r[..., :count], triu(for_r[..., :count])
    for_q = for_q + q @ r[..., count:] @ for_r[..., count:].mT
    mixed = square @ for_square.mT - for_q.mT @ q
    mixed = tril(mixed) + tril(mixed, -1).mT
    for_first = np_protocol.linalg.solve(square, (for_q + q @ mixed).mT).mT
    return concat([for_first, q @ for_r[..., count:]], -1)


def _for_pseudo_inverse(a: Tensor, inverse: Tensor, grad: Tensor) -> Tensor:
    """It holds while the rank stays the same."""
    flipped = inverse.mT
    beyond_columns = grad.mT - a @ (inverse @ grad.mT)
    beyond_rows = grad.mT - grad.mT @ inverse @ a
    return (
        beyond_columns @ (inverse @ flipped)
        + flipped @ inverse @ beyond_rows
        - flipped @ grad @ flipped
    )


def pinv(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    return {"a": _for_pseudo_inverse(ctx.inputs.a, ctx.outputs[0], grad)}


def lstsq(
    ctx: Any, for_x: Tensor, for_residuals: Tensor, for_rank: None, for_s: Tensor
) -> tuple[Tensor, Tensor]:
    a, b, x = ctx.inputs.a, ctx.inputs.b, ctx.outputs[0]
    inverse = np_protocol.linalg.pinv(a, rtol=ctx.inputs.rcond)
    # There is one residual for each column of b, or there are none.
    padded = concat([for_residuals, zeros_like(for_residuals, shape=b.shape[1:])])
    pull = 2 * (b - a @ x) * padded[: b.shape[1]]
    for_a = _for_pseudo_inverse(a, inverse, for_x @ b.mT) + _for_singular_values(a, for_s)
    return for_a - pull @ x.mT, inverse.mT @ for_x + pull
