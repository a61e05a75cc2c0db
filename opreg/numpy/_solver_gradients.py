"""The backward rules of the solvers, for real matrices and stacks of them."""

from __future__ import annotations

from typing import Any

import opreg.numpy as xp
from opreg._core import Tensor
from opreg._errors import GradientError
from opreg.numpy._reducing import insist


def _identity(size: Any, like: Tensor) -> Tensor:
    return xp.eye(size, dtype=like.dtype, device=like.device)


def _as_row(values: Tensor) -> Tensor:
    return values[..., None, :]


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """0 / 0 is 0 here: a factor that has no derivative does no harm while it is not used."""
    return top / xp.where((top == 0) & (bottom == 0), 1, bottom)


def _off_diagonal(top: Tensor, bottom: Tensor) -> Tensor:
    diagonal = xp.eye(top.shape[-1], dtype=xp.bool, device=top.device)
    return _quotient(xp.where(diagonal, 0, top), xp.where(diagonal, 1, bottom))


def _onto_triangle(full: Tensor, upper: bool) -> Tensor:
    """NumPy reads one triangle of a symmetric matrix, so all of the gradient goes there."""
    lower = xp.tril(full) + xp.tril(full.mT, -1)
    return lower.mT if upper else lower


def _leading(name: str, grad: Tensor, count: Any) -> Tensor:
    """The gradient of the columns that the matrix determines. The others must have none."""
    insist(
        grad[..., count:] == 0,
        lambda: GradientError(
            f"{name}: the vectors that only complete a basis have no gradient. Ask for the "
            "reduced factors."
        ),
    )
    return grad[..., :count]


def inv(ctx: Any, grad: Tensor) -> Tensor:
    flipped: Tensor = ctx.outputs[0].mT
    return -(flipped @ grad @ flipped)


def solve(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    for_b = xp.linalg.solve(ctx.inputs.a.mT, grad)
    return -(for_b @ ctx.outputs[0].mT) if ctx.needs_grad.a else None, for_b


def det(ctx: Any, grad: Tensor) -> Tensor:
    """The cofactors. Those of a singular matrix, which has no inverse, come from its SVD."""
    a, value = ctx.inputs.a, ctx.outputs[0][..., None, None]
    singular, identity = value == 0, _identity(a.shape[-1], grad)
    regular = value * xp.linalg.inv(xp.where(singular, identity, a)).mT
    u, s, vh = xp.linalg.svd(xp.where(singular, a, identity), full_matrices=False)
    others = xp.prod(xp.where(identity == 1, 1, _as_row(s)), -1)
    sign = xp.linalg.det((u @ vh).detach())[..., None, None]
    return grad[..., None, None] * xp.where(singular, sign * (u * _as_row(others)) @ vh, regular)


def slogdet(ctx: Any, for_sign: Tensor, grad: Tensor) -> Tensor:
    return grad[..., None, None] * xp.linalg.inv(ctx.inputs.a).mT


def cholesky(ctx: Any, grad: Tensor) -> Tensor:
    factor, upper = ctx.outputs[0], ctx.inputs.upper
    factor, grad = (factor.mT, grad.mT) if upper else (factor, grad)
    inner = factor.mT @ xp.tril(grad)
    inner = (xp.tril(inner) + xp.tril(inner, -1)) / 2
    full = xp.linalg.solve(factor.mT, xp.linalg.solve(factor.mT, inner).mT)
    return _onto_triangle(full, upper)


def eigh(ctx: Any, for_values: Tensor, for_vectors: Tensor) -> Tensor:
    values, vectors = ctx.outputs
    turn = vectors.mT @ for_vectors
    turn = _off_diagonal(turn - turn.mT, 2 * (_as_row(values) - values[..., None]))
    full = (vectors * _as_row(for_values) + vectors @ turn) @ vectors.mT
    return _onto_triangle(full, ctx.inputs.upper)


def eigvalsh(ctx: Any, grad: Tensor) -> Tensor:
    upper = ctx.inputs.upper
    vectors = xp.linalg.eigh(ctx.inputs.a, "U" if upper else "L").eigenvectors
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
    within = u * _as_row(for_s) + u @ _off_diagonal(turn, row * row - column * column)
    # What moves each basis out of its own span. It is zero on the side that is square.
    beyond_u = _quotient(for_u - u @ left, row)
    beyond_v = _quotient(for_v - v @ right, row)
    result: Tensor = (within + beyond_u) @ v.mT + u @ beyond_v.mT
    return result


def _for_singular_values(a: Tensor, grad: Tensor) -> Tensor:
    u, _, vh = xp.linalg.svd(a, full_matrices=False)
    result: Tensor = u * _as_row(grad) @ vh
    return result


def svdvals(ctx: Any, grad: Tensor) -> Tensor:
    return _for_singular_values(ctx.inputs.a, grad)


def qr(ctx: Any, for_q: Tensor, for_r: Tensor) -> Tensor:
    """A wide matrix is a square one beside more columns. For others those columns are empty."""
    q, r = ctx.outputs
    if ctx.inputs.complete:
        count = xp.diagonal(r, 0, -2, -1).shape[-1]
        q, for_q = q[..., :count], _leading("qr", for_q, count)
        r, for_r = r[..., :count, :], for_r[..., :count, :]
    count = q.shape[-1]
    square, for_square = r[..., :count], xp.triu(for_r[..., :count])
    for_q = for_q + q @ r[..., count:] @ for_r[..., count:].mT
    mixed = square @ for_square.mT - for_q.mT @ q
    mixed = xp.tril(mixed) + xp.tril(mixed, -1).mT
    for_first = xp.linalg.solve(square, (for_q + q @ mixed).mT).mT
    return xp.concat([for_first, q @ for_r[..., count:]], -1)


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
    inverse = xp.linalg.pinv(a, rtol=ctx.inputs.rcond)
    # There is one residual for each column of b, or there are none.
    padded = xp.concat([for_residuals, xp.zeros_like(for_residuals, shape=b.shape[1:])])
    pull = 2 * (b - a @ x) * padded[: b.shape[1]]
    for_a = _for_pseudo_inverse(a, inverse, for_x @ b.mT) + _for_singular_values(a, for_s)
    return for_a - pull @ x.mT, inverse.mT @ for_x + pull
