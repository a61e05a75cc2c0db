"""The primitive for products of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.facts import BILINEAR
from opreg._errors import CallError, ShapeError
from opreg._ops.protocol import np_protocol
from opreg._symbolic import Size, expect


def matmul(x: Any, y: Any) -> Tensor:
    result: Tensor = call(MATMUL, x, y)
    return result


def _check(x: Any, y: Any) -> tuple[Size, ...]:
    if x.dtype != y.dtype or x.dtype == np.bool_:
        raise CallError(
            f"prim::matmul needs one dtype, which is not bool, but got {x.dtype} and {y.dtype}."
        )

    def error() -> Exception:
        return ShapeError(
            f"prim::matmul needs shapes (..., n, k) and (..., k, m), and does not broadcast, "
            f"but got {x.shape} and {y.shape}."
        )

    if x.ndim != y.ndim or x.ndim < 2:
        raise error()
    for a, b in zip((*x.shape[:-2], x.shape[-1]), y.shape[:-1], strict=True):
        expect(a == b, error)
    return (*x.shape[:-1], y.shape[-1])


def _cpu(x: Any, y: Any) -> Any:
    _check(x, y)
    # NumPy accumulates every narrower float in float32, and gives that for bfloat16 and float8.
    return np.matmul(x, y).astype(x.dtype, copy=False)


def _abstract(x: Tensor, y: Tensor) -> Tensor:
    return abstract_tensor(_check(x, y), x.dtype, x.device)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    flipped = np_protocol.matrix_transpose
    return (
        matmul(grad, flipped(ctx.inputs.y)) if ctx.needs_grad.x else None,
        matmul(flipped(ctx.inputs.x), grad) if ctx.needs_grad.y else None,
    )


MATMUL = define_builtin(
    "prim::matmul(Tensor x, Tensor y) -> Tensor",
    cpu=_cpu,
    abstract=_abstract,
    autograd=_backward,
    saves=["x", "y"],
    stacked=True,
    linear=BILINEAR,
)
MATMUL.__doc__ = """Matrix products of (..., n, k) and (..., k, m) with equal leading sizes.
All three arrays have one dtype (not bool), and integers wrap around. Floats accumulate in float32
or wider."""
