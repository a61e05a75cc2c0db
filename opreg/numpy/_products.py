"""Products of matrices, vectors and tensors, and the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.facts import BILINEAR
from opreg._errors import ShapeError
from opreg._ops import matmul as prims
from opreg._ops import views
from opreg._ops.protocol import np_protocol
from opreg._ops.shapes import as_shape, broadcast_shapes, normalize_axis
from opreg._symbolic import Size, expect, same_shape, sym_prod
from opreg.numpy._arithmetic import multiply
from opreg.numpy._conversion import operand_of
from opreg.numpy._direct import plain
from opreg.numpy._dtypes import cast, kind
from opreg.numpy._manipulation import (
    ascontiguousarray,
    broadcast_to,
    matrix_transpose,
    moveaxis,
    ravel,
    reshape,
    transpose,
)
from opreg.numpy._outputs import write_out
from opreg.numpy._protocols import implements, refuse_options
from opreg.numpy._reducing import (
    BOOL,
    INDEX,
    finish,
    optional_dtype,
    probe,
    short_way,
)

__all__ = ["dot", "inner", "matmul", "matvec", "outer", "tensordot", "trace", "vdot", "vecdot"]
__all__ += ["vecmat"]


def _expect_contraction(name: str, x: Tensor, y: Tensor, a: Size, b: Size) -> None:
    expect(
        a == b,
        lambda: ShapeError(
            f"{name} sums over axes that differ in size, {a} and {b}: the shapes are {x.shape} "
            f"and {y.shape}."
        ),
    )


def _matmul_shape(x: Tensor, y: Tensor) -> tuple[Size, ...]:
    if not x.ndim or not y.ndim:
        raise ShapeError(f"matmul takes no scalar, but got {x.shape} and {y.shape}. Use `*`.")
    _expect_contraction("matmul", x, y, x.shape[-1], y.shape[-2 if y.ndim > 1 else 0])
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return (*batch, *x.shape[-2:-1], *(y.shape[-1:] if y.ndim > 1 else ()))


def _as_matrices(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x if x.ndim > 1 else x[None], y if y.ndim > 1 else y[:, None]


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else reshape(x, (sym_prod(x.shape[:-1]), x.shape[-1]))


def _matmul_composite(x: Tensor, y: Tensor) -> Tensor:
    shape, dtype = _matmul_shape(x, y), probe(np.matmul, x.dtype, y.dtype)
    inner = INDEX if dtype == BOOL else dtype
    x, y = _as_matrices(cast(x, inner), cast(y, inner))
    if y.ndim == 2:  # One large product, in place of a copy of y for each matrix of x.
        x = _as_rows(x)
    elif not same_shape(x.shape[:-2], y.shape[:-2]):
        batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (broadcast_to(each, (*batch, *each.shape[-2:])) for each in (x, y))
    result = cast(prims.matmul(x, y), dtype)
    return result if same_shape(result.shape, shape) else reshape(result, shape)


def _matmul_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    x_is_vector, y_is_vector = ctx.inputs.x.ndim == 1, ctx.inputs.y.ndim == 1
    x, y = _as_matrices(ctx.inputs.x, ctx.inputs.y)
    grad = grad[..., None] if y_is_vector else grad
    grad = grad[..., None, :] if x_is_vector else grad
    grads = {}
    if ctx.needs_grad.x:
        full = matmul(grad, matrix_transpose(y))
        grads["x"] = full[..., 0, :] if x_is_vector else full
    if ctx.needs_grad.y:
        if y.ndim == 2:  # The sum over the batch is then part of the product.
            x, grad = _as_rows(x), _as_rows(grad)
        full = matmul(matrix_transpose(x), grad)
        grads["y"] = full[..., 0] if y_is_vector else full
    return grads


def _matmul_vmap(ctx: Any, x: Tensor, y: Tensor) -> Any:
    x_rank, y_rank = x.ndim - ctx.batched.x, y.ndim - ctx.batched.y
    # In these three the batch serves as the rows of one large product.
    if not ctx.batched.y and y_rank <= 2 and x_rank:
        return call(MATMUL, x, y)
    if not ctx.batched.x and y_rank == 1 and x_rank <= 2:
        return call(MATMUL, y, x.T)
    if not ctx.batched.x and x_rank == y_rank == 2:
        return matrix_transpose(call(MATMUL, matrix_transpose(y), x.T))
    x, y = x[..., None, :] if x_rank == 1 else x, y[..., None] if y_rank == 1 else y
    rank = max(x_rank, y_rank, 2)
    x = views.with_rank(x, rank) if ctx.batched.x else x
    product = call(MATMUL, x, views.with_rank(y, rank) if ctx.batched.y else y)
    return product[..., 0 if x_rank == 1 else slice(None), 0 if y_rank == 1 else slice(None)]


MATMUL = define_builtin(
    "opreg::matmul(Tensor x, Tensor y) -> Tensor",
    # Not the ufunc itself, which the runtime would take for an elementwise one.
    cpu=lambda x, y: x @ y,
    abstract=lambda x, y: abstract_tensor(
        _matmul_shape(x, y), probe(np.matmul, x.dtype, y.dtype), x.device
    ),
    composite=_matmul_composite,
    autograd=_matmul_backward,
    saves=["x", "y"],
    linear=BILINEAR,
    layout=lambda x, y: "C" if x.ndim == y.ndim == 2 else "K",
    vmap=_matmul_vmap,
)
_short_matmul = short_way(MATMUL)


def pair(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Two operands as Tensors. One that is not a Tensor goes to the device of one that is."""
    return operand_of(a, (a, b)), operand_of(b, (a, b))


def _product(name: str, x: Tensor, y: Tensor, dtype: Any, options: dict[str, Any]) -> Tensor:
    refuse_options(f"numpy.{name}", **options)
    if dtype is None:
        result: Tensor = call(MATMUL, x, y)
        return result
    dtype = probe(np.matmul, x.dtype, y.dtype, dtype=optional_dtype(dtype))
    return cast(call(MATMUL, cast(x, dtype), cast(y, dtype)), dtype)


def _into(result: Tensor, out: Any) -> Tensor:
    """`out=` of a generalized ufunc, which casts like that of any other."""
    return finish(result) if out is None else write_out(result, out)


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    if out is dtype is None and not options and (y := plain(x2)) is not None:
        result = _short_matmul(np.matmul, x1, y)
        if result is not None:
            return result
    return _into(_product("matmul", *pair(x1, x2), dtype, options), out)


def _conjugate(x: Tensor) -> Tensor:
    return np_protocol.conj(x) if kind(x.dtype) == "c" else x


def _expect_axes(name: str, x: Tensor, least: int) -> None:
    if x.ndim < least:
        raise ShapeError(f"{name} needs an operand with {least} or more axes, not {x.shape}.")


def _squeezed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reshape(x, tuple(n for i, n in enumerate(x.shape) if i - x.ndim not in axes))


def vecdot(
    x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1, dtype: Any = None, **options: Any
) -> Tensor:
    x, y = pair(x1, x2)
    _expect_axes("vecdot", x, 1)
    _expect_axes("vecdot", y, 1)
    row, column = _conjugate(moveaxis(x, axis, -1)), moveaxis(y, axis, -1)
    result = _product("vecdot", row[..., None, :], column[..., None], dtype, options)
    return _into(_squeezed(result, (-2, -1)), out)


def matvec(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    x, y = pair(x1, x2)
    _expect_axes("matvec", x, 2)
    _expect_axes("matvec", y, 1)
    return _into(_squeezed(_product("matvec", x, y[..., None], dtype, options), (-1,)), out)


def vecmat(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    x, y = pair(x1, x2)
    _expect_axes("vecmat", x, 1)
    _expect_axes("vecmat", y, 2)
    row = _conjugate(x)[..., None, :]
    return _into(_squeezed(_product("vecmat", row, y, dtype, options), (-2,)), out)


def _summed_axis(y: Tensor) -> int:
    return max(y.ndim - 2, 0)


def _dot_abstract(x: Tensor, y: Tensor) -> Tensor:
    _expect_axes("opreg::dot", x, 1)
    _expect_axes("opreg::dot", y, 1)
    axis = _summed_axis(y)
    _expect_contraction("dot", x, y, x.shape[-1], y.shape[axis])
    shape = (*x.shape[:-1], *y.shape[:axis], *y.shape[axis + 1 :])
    return abstract_tensor(shape, probe(np.dot, x.dtype, y.dtype), x.device)


def _dot_composite(x: Tensor, y: Tensor) -> Tensor:
    result = _dot_abstract(x, y)
    y = moveaxis(y, _summed_axis(y), 0)
    columns = reshape(y, (y.shape[0], sym_prod(y.shape[1:])))
    product = matmul(cast(_as_rows(x), result.dtype), cast(columns, result.dtype))
    return reshape(cast(product, result.dtype), result.shape)


def _dot_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    x, y = ctx.inputs.x, ctx.inputs.y
    axis, free = _summed_axis(y), list(range(x.ndim - 1))
    grads = {}
    if ctx.needs_grad.x:
        others = [each for each in range(y.ndim) if each != axis]
        grads["x"] = tensordot(grad, y, (list(range(len(free), grad.ndim)), others))
    if ctx.needs_grad.y:
        grads["y"] = moveaxis(tensordot(x, grad, (free, free)), 0, axis)
    return grads


DOT = define_builtin(
    "opreg::dot(Tensor x, Tensor y) -> Tensor",
    cpu=lambda x, y: x.dot(y),
    abstract=_dot_abstract,
    composite=_dot_composite,
    autograd=_dot_backward,
    saves=["x", "y"],
    linear=BILINEAR,
)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    x, y = pair(a, b)
    result = call(DOT, x, y) if x.ndim and y.ndim else x * y
    if sorted((x.ndim, y.ndim)) == [0, 2] and result.dtype.char in "fdFD":
        result = ascontiguousarray(result)  # NumPy scales these with BLAS, in C order.
    if out is not None and out.dtype != result.dtype:
        raise ShapeError(f"dot needs an out= of dtype {result.dtype}, not {out.dtype}.")
    return finish(result, out)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Tensor:
    x, y = pair(a, b)
    return dot(x, matrix_transpose(y) if x.ndim and y.ndim > 1 else y)


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Tensor:
    x, y = pair(a, b)
    return dot(_conjugate(ravel(x)), ravel(y))


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    x, y = pair(a, b)
    result: Tensor = multiply(ravel(x)[:, None], ravel(y)[None, :], out=out)
    return result


def _listed(axes: Any, ndim: int) -> list[int]:
    listed = [normalize_axis(axis, ndim) for axis in as_shape(axes)]
    if len(set(listed)) != len(listed):
        raise ShapeError(f"tensordot cannot sum twice over one axis, but got {axes}.")
    return listed


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Tensor:
    x, y = pair(a, b)
    first, second = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    summed_x, summed_y = _listed(first, x.ndim), _listed(second, y.ndim)
    if len(summed_x) != len(summed_y):
        raise ShapeError(f"tensordot needs as many axes of each operand, but got {axes}.")
    for i, j in zip(summed_x, summed_y, strict=True):
        _expect_contraction("tensordot", x, y, x.shape[i], y.shape[j])
    free_x = [axis for axis in range(x.ndim) if axis not in summed_x]
    free_y = [axis for axis in range(y.ndim) if axis not in summed_y]
    product = call(DOT, _matrix(x, free_x, summed_x), _matrix(y, summed_y, free_y))
    return reshape(product, (*(x.shape[i] for i in free_x), *(y.shape[j] for j in free_y)))


def _matrix(x: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    shape = tuple(sym_prod(x.shape[axis] for axis in axes) for axes in (rows, columns))
    return reshape(transpose(x, (*rows, *columns)), shape)


@implements(np.trace)
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Tensor:
    result: Tensor = np_protocol.sum(np_protocol.diagonal(a, offset, axis1, axis2), -1, dtype, out)
    return result
