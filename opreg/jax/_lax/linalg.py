"""Solvers and factorizations. As NumPy does, they compute in double precision and round at the end.

Where NumPy raises, LAPACK's result reaches JAX as NaNs or infinities, so that is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from opreg._errors import LinAlgError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.jax._lax.checks import Check, enforce, insist, located
from opreg.jax._lax.numerics import Function, cast, where, with_jvp
from opreg.jax._lax.table import RULES


def _solver(name: str, matrices: int = 1) -> Callable[[Function], Function]:
    def register(fn: Function) -> Function:
        def make(node: Node) -> Rule:
            is_complex = any(x.dtype.kind == "c" for x in node._values[:matrices])
            working = np.dtype(np.complex128 if is_complex else np.float64)
            dtypes = [output.dtype for output in node.outputs]

            def rule(*values: Any) -> Any:
                result = fn(*[cast(x, working) for x in values[:matrices]], *values[matrices:])
                if len(dtypes) == 1:
                    return cast(result, dtypes[0])
                return tuple(map(cast, result, dtypes))

            return rule

        RULES.maker(f"opreg::{name}")(make)
        return fn

    return register


def _adjoint(x: Any) -> Any:
    return jnp.conj(x.mT)


def _diagonal(x: Any) -> Any:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def _quotient(linear: Any, divisor: Any) -> Any:
    """A tangent over `divisor`, with 0 / 0 as 0 in both modes.

    So a factor that has no derivative does no harm while no gradient reaches it.
    """
    divisor = jnp.broadcast_to(divisor, linear.shape).astype(linear.dtype)
    return lax.custom_linear_solve(
        lambda x: x * divisor,
        linear,
        lambda _, x: x / where((x == 0) & (divisor == 0), 1, divisor),
        symmetric=True,
    )


def _off_diagonal(linear: Any, divisor: Any) -> Any:
    eye = jnp.eye(linear.shape[-1], dtype=bool)
    return _quotient(where(eye, 0, linear), where(eye, 1, divisor))


def _completed(tangent: Any, basis: Any) -> Any:
    """Vectors that only complete a basis have no derivative. Any use of one gives NaN or inf."""
    spare = lax.stop_gradient(basis[..., tangent.shape[-1] :])
    if spare.shape[-1] == 0:
        return tangent
    turn = basis[..., : tangent.shape[-1]] @ (_adjoint(tangent) @ spare)
    return jnp.concatenate([tangent, _quotient(turn, 0)], -1)


@_solver("solve", 2)
def _solve(a: Any, b: Any) -> Any:
    stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = jnp.broadcast_to(b, (*stack, *b.shape[-2:]))
    if 0 in (*stack, a.shape[-1]):
        return b
    factors, pivots = lu_factor(lax.stop_gradient(a))
    insist(_diagonal(factors) != 0, LinAlgError, "Singular matrix")
    lu = jnp.broadcast_to(factors, (*stack, *a.shape[-2:]))
    pivots = jnp.broadcast_to(pivots, (*stack, a.shape[-1]))
    return lax.custom_linear_solve(
        lambda x: a @ x,
        b,
        lambda _, x: lu_solve((lu, pivots), x),
        lambda _, x: lu_solve((lu, pivots), x, trans=1),
    )


@_solver("inv")
def _inv(a: Any) -> Any:
    return _solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


@_solver("slogdet")
def _slogdet(a: Any) -> Any:
    if a.size == 0:
        return jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2])
    # JAX's own has formulas for small matrices, which miss the exact zero of two equal rows.
    factors, pivots, _ = lax.linalg.lu(a)
    values = _diagonal(factors)
    units = (
        jnp.sign(values) if a.dtype.kind == "c" else where(values < 0, -1, jnp.ones_like(values))
    )
    sign = jnp.prod(where(pivots == jnp.arange(a.shape[-1]), units, -units), -1)
    is_singular = (values == 0).any(-1)
    logarithm = jnp.sum(jnp.log(abs(values)), -1)
    return where(is_singular, 0, sign), where(is_singular, -np.inf, logarithm)


@_solver("det")
def _det(a: Any) -> Any:
    def det(a: Any) -> Any:
        sign, logarithm = _slogdet(a)
        return sign * jnp.exp(logarithm)

    if a.size == 0:
        return det(a)
    return with_jvp(det, lambda _, a, tangent: jax.jvp(jnp.linalg.det, a, tuple(tangent))[1])(a)


def _from_triangle(a: Any, upper: bool) -> Any:
    """The Hermitian matrix that NumPy reads, so that all of a gradient goes to that triangle."""
    is_read = jnp.tri(a.shape[-1], dtype=bool)
    a = where(is_read.T if upper else is_read, a, _adjoint(a))
    return where(is_read & is_read.T, a.real, a) if a.dtype.kind == "c" else a


@_solver("cholesky")
def _cholesky(a: Any, upper: bool) -> Any:
    a = _from_triangle(a, upper)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    is_explained = ~jnp.isnan(_diagonal(factor)).all(-1) | jnp.isnan(a).any((-2, -1))
    insist(is_explained | (a.size == 0), LinAlgError, "Matrix is not positive definite")
    return _adjoint(factor) if upper else factor


def _eigh_jvp(result: Any, arrays: Any, tangents: Any) -> Any:
    values, vectors = result
    turned = _adjoint(vectors) @ tangents[0] @ vectors
    gaps = values[..., None, :] - values[..., None]
    return _diagonal(turned).real, vectors @ _off_diagonal(turned, gaps)


@_solver("eigh")
def _eigh(a: Any, upper: bool) -> Any:
    def eigh(a: Any) -> Any:
        return lax.linalg.eigh(a, lower=not upper, symmetrize_input=False)[::-1]

    values, vectors = with_jvp(eigh, _eigh_jvp)(_from_triangle(a, upper))
    if a.shape[-1] not in (0, 1, 2):  # LAPACK iterates only on larger ones.
        insist(~jnp.isnan(values).all(-1), LinAlgError, "Eigenvalues did not converge")
    return values, vectors


_solver("eigvalsh")(lambda a, upper: _eigh(a, upper)[0])


def _svd_jvp(result: Any, arrays: Any, tangents: Any) -> Any:
    count, s, tangent = result[1].shape[-1], result[1], tangents[0]
    full_u, full_v = result[0], _adjoint(result[2])
    u, v, row, column = full_u[..., :count], full_v[..., :count], s[..., None, :], s[..., None]
    turned = _adjoint(u) @ tangent @ v
    gaps = row * row - column * column
    for_u = _off_diagonal(turned * row + column * _adjoint(turned), gaps)
    for_v = _off_diagonal(column * turned + _adjoint(turned) * row, gaps)
    if tangent.dtype.kind == "c":
        phase = _quotient(1j * _diagonal(turned).imag, s)
        for_u = for_u + phase[..., None] * jnp.eye(count)
    for_u, for_v = u @ for_u, v @ for_v
    # What moves a basis out of its own span, on the side that is not square.
    if u.shape[-2] != count:
        for_u = for_u + _quotient(tangent @ v - u @ turned, row)
    if v.shape[-2] != count:
        for_v = for_v + _quotient(_adjoint(tangent) @ u - v @ _adjoint(turned), row)
    return _completed(for_u, full_u), _diagonal(turned).real, _adjoint(_completed(for_v, full_v))


def _expect_convergence(a: Any) -> None:
    insist(~jnp.isnan(a), LinAlgError, "SVD did not converge")


@_solver("svd")
def _svd(a: Any, full: bool) -> Any:
    _expect_convergence(a)
    return with_jvp(lambda a: tuple(lax.linalg.svd(a, full_matrices=full)), _svd_jvp)(a)


@_solver("svdvals")
def _svdvals(a: Any) -> Any:
    def jvp(result: Any, arrays: Any, tangents: Any) -> Any:
        u, _, vh = with_jvp(lambda a: tuple(lax.linalg.svd(a, full_matrices=False)), _svd_jvp)(
            arrays[0]
        )
        return _diagonal(_adjoint(u) @ tangents[0] @ _adjoint(vh)).real

    _expect_convergence(a)
    return with_jvp(partial(lax.linalg.svd, full_matrices=False, compute_uv=False), jvp)(a)


def _qr_jvp(result: Any, arrays: Any, tangents: Any) -> Any:
    """A wide matrix is a square one beside more columns. For others those columns are empty."""
    (a,), (tangent,), count = arrays, tangents, min(arrays[0].shape[-2:])
    q, square = result[0][..., :count], result[1][..., :count, :count]
    moved = lax.linalg.triangular_solve(square, tangent[..., :count])
    turned = _adjoint(q) @ moved
    turn = jnp.tril(turned, -1) - _adjoint(jnp.tril(turned, -1))
    if a.dtype.kind == "c":
        turn = turn + 1j * turned.imag * jnp.eye(count)
    for_q = q @ (turn - turned) + moved
    beside = _adjoint(for_q) @ a[..., count:] + _adjoint(q) @ tangent[..., count:]
    for_r = jnp.concatenate([(turned - turn) @ square, beside], -1)
    rest = [(0, 0)] * (a.ndim - 2) + [(0, result[1].shape[-2] - count), (0, 0)]
    return _completed(for_q, result[0]), jnp.pad(for_r, rest)


@_solver("qr")
def _qr(a: Any, complete: bool) -> Any:
    return with_jvp(lambda a: tuple(lax.linalg.qr(a, full_matrices=complete)), _qr_jvp)(a)


def _pinv_jvp(inverse: Any, arrays: Any, tangents: Any) -> Any:
    """It holds while the rank stays the same."""
    a, turned = arrays[0], _adjoint(tangents[0])
    beyond_columns, beyond_rows = turned - turned @ a @ inverse, turned - inverse @ (a @ turned)
    return (
        inverse @ _adjoint(inverse) @ beyond_columns
        + beyond_rows @ _adjoint(inverse) @ inverse
        - inverse @ tangents[0] @ inverse
    )


@_solver("pinv")
def _pinv(a: Any, rtol: Any) -> Any:
    _expect_convergence(a)
    rtol = lax.stop_gradient(cast(jnp.asarray(rtol), np.dtype(np.float64)))
    stack = jnp.broadcast_shapes(a.shape[:-2], rtol.shape)
    a = jnp.broadcast_to(a, (*stack, *a.shape[-2:]))
    if a.size == 0:
        return a.mT

    def pinv(a: Any, rtol: Any) -> Any:
        u, s, vh = lax.linalg.svd(a, full_matrices=False)
        inverses = where(s > rtol[..., None] * s[..., :1], 1 / s, 0)
        return _adjoint(vh) @ (inverses[..., None] * _adjoint(u))

    return with_jvp(pinv, _pinv_jvp)(a, rtol)


@_solver("lstsq", 2)
def _lstsq(a: Any, b: Any, rcond: Any) -> Any:
    """There are residuals only at full rank. A traced program that uses them checks that."""
    # LAPACK takes any other for the machine's precision.
    rcond = where((rcond > 0) & (rcond < 1), rcond, np.finfo(np.float64).epsneg)
    x, values = _pinv(a, rcond) @ b, _svdvals(a)
    rank = jnp.sum(values > rcond * values[:1], dtype=np.int32)
    misses = b - a @ x
    residuals = jnp.sum((misses * jnp.conj(misses)).real, 0)
    is_full = rank == a.shape[1]
    if a.shape[0] <= a.shape[1] or not (isinstance(is_full, jax.core.Tracer) or is_full):
        return x, residuals[:0], rank, values
    problem = "there are no residuals, as the matrix lacks full rank, and JAX cannot change a size."
    return x, enforce([Check(is_full, LinAlgError(located(problem)))], residuals), rank, values
