"""Primitives that combine the elements along axes: the three reductions, cumsum and argsort.

Each `_check_*` reads only shapes and dtypes, so a kernel and an Abstract impl share it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from opreg._context import context
from opreg._core import CPU, Tensor, abstract_tensor, call, define_builtin, wrap
from opreg._core.accumulation import as_dtype, in_float32, widened, working_dtype
from opreg._core.facts import UNARY_LINEAR
from opreg._core.stack import grad_enabled
from opreg._errors import CallError, ShapeError
from opreg._ops.protocol import np_protocol
from opreg._ops.scaling import balanced, scaled, unscaled
from opreg._ops.views import BROADCAST, RESHAPE
from opreg._symbolic import Size, sym_prod


def reduce_sum(x: Any, axes: Sequence[int]) -> Tensor:
    result: Tensor = in_float32(x.dtype, call, REDUCE_SUM, x, axes)
    return result


def reduce_prod(x: Any, axes: Sequence[int]) -> Tensor:
    result: Tensor = in_float32(x.dtype, call, REDUCE_PROD, x, axes)
    return result


def reduce_max(x: Any, axes: Sequence[int]) -> Tensor:
    result: Tensor = call(REDUCE_MAX, x, axes)
    return result


def cumsum(x: Any, axis: int) -> Tensor:
    result: Tensor = in_float32(x.dtype, call, CUMSUM, x, axis)
    return result


def argsort(x: Any, axis: int) -> Tensor:
    result: Tensor = call(ARGSORT, x, axis)
    return result


def reduced_shape(shape: Sequence[Size], axes: Sequence[int], keepdims: bool) -> tuple[Size, ...]:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def check_axes(name: str, x: Any, axes: Sequence[int]) -> None:
    if any(a >= b for a, b in pairwise((-1, *axes, x.ndim))):
        raise ShapeError(f"{name} needs rising axes from 0 to {x.ndim - 1}, but got {list(axes)}.")


def merge_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with `axes` merged into one, which comes last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), sym_prod(x.shape[axis] for axis in axes))
    result: Tensor = np_protocol.reshape(np_protocol.transpose(x, (*kept, *axes)), shape)
    return result


@cache
def lowest(dtype: np.dtype[Any]) -> Any:
    """The value of `dtype` that none is less than."""
    if dtype.kind in "biu":
        return dtype.type(0 if dtype.kind == "b" else np.iinfo(dtype).min)
    if dtype.kind in "fc":
        return dtype.type(-np.inf if dtype.kind == "f" else complex(-np.inf, -np.inf))
    import ml_dtypes

    infinite = dtype.type(-np.inf)  # Most kinds of float8 have no infinity.
    return infinite if np.isinf(infinite) else ml_dtypes.finfo(dtype).min


def _with_axes(reduced: Tensor, ctx: Any) -> Tensor:
    """A result, or its gradient, in the shape that broadcasts against the argument."""
    shape = reduced_shape(ctx.inputs.x.shape, ctx.inputs.axes, True)
    result: Tensor = call(RESHAPE, reduced, list(shape))
    return result


def _is_unwatched() -> bool:
    return context.get().stack is None and not grad_enabled.get()


def sum_backward(ctx: Any, grad: Tensor) -> Tensor:
    data = grad._buffer
    if type(data) is np.ndarray and not data.shape and grad.device is CPU and _is_unwatched():
        # The sum of all, with which most backwards begin. Two op calls would take four times this.
        shape = ctx.inputs.x.shape
        spread = np.ndarray(shape, data.dtype, data, 0, (0,) * len(shape))
        spread.setflags(write=False)
        return wrap(spread)
    result: Tensor = call(BROADCAST, _with_axes(grad, ctx), list(ctx.inputs.x.shape))
    return result


def extreme_backward(ctx: Any, grad: Tensor) -> Tensor:
    """Ties share the gradient equally. Where the result is NaN, the NaNs share it."""
    x, best = ctx.inputs.x, _with_axes(ctx.outputs[0], ctx)
    chosen = (x == best) | (np_protocol.isnan(x) & np_protocol.isnan(best))
    ties = np_protocol.maximum(np_protocol.sum(chosen, tuple(ctx.inputs.axes), keepdims=True), 1)
    share = _with_axes(grad, ctx) / np_protocol.astype(
        ties, np.promote_types(grad.dtype, np.float32)
    )
    result: Tensor = np_protocol.where(chosen, share, 0)
    return result


def products_of_others(x: Tensor) -> Tensor:
    """For each element, the product of all others along the last axis. Zeros need no care."""
    if (result := unscaled(_products_of_others, x)) is not None:
        return result
    x, exponents = balanced(x, x.ndim - 1)
    return scaled(_products_of_others(x), np_protocol.sum(exponents, -1, keepdims=True) - exponents)


def _products_of_others(x: Any) -> Any:
    before = np_protocol.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]
    after = np_protocol.cumulative_prod(x[..., ::-1], axis=-1, include_initial=True)[..., :-1]
    return before * after[..., ::-1]


def prod_backward(ctx: Any, grad: Tensor) -> Tensor:
    x, axes = ctx.inputs.x, ctx.inputs.axes
    grad = widened(grad)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    others = products_of_others(merge_last(as_dtype(x, grad.dtype), axes))
    others = np_protocol.reshape(others, tuple(x.shape[axis] for axis in order))
    others = np_protocol.transpose(others, tuple(order.index(axis) for axis in range(x.ndim)))
    result: Tensor = _with_axes(grad, ctx) * others
    return result


def cumsum_backward(ctx: Any, grad: Tensor) -> Tensor:
    axis = ctx.inputs.axis
    result: Tensor = np_protocol.flip(cumsum(np_protocol.flip(grad, axis), axis), axis)
    return result


def _check_arithmetic(name: str, x: Any, axes: Sequence[int]) -> None:
    check_axes(name, x, axes)
    if x.dtype == np.bool_:
        raise CallError(f"{name} does not promote, so it takes no bool. Convert it first.")


def _reduction(
    name: str,
    kernel: Callable[[Any, tuple[int, ...]], Any],
    check: Callable[[str, Any, Sequence[int]], None],
    **more: Any,
) -> Any:
    def cpu(x: Any, axes: Sequence[int]) -> Any:
        check(name, x, axes)
        return kernel(x, tuple(axes))[...]

    def abstract(x: Tensor, axes: Sequence[int]) -> Tensor:
        check(name, x, axes)
        return abstract_tensor(reduced_shape(x.shape, axes, False), x.dtype, x.device)

    schema = f"{name}(Tensor x, int[] axes) -> Tensor"
    return define_builtin(schema, cpu=cpu, abstract=abstract, **more)


def _max_kernel(x: Any, axes: tuple[int, ...]) -> Any:
    if x.size:
        return x.max(axes)
    return np.full_like(x, lowest(x.dtype), shape=reduced_shape(x.shape, axes, False))


REDUCE_SUM = _reduction(
    "prim::reduce_sum",
    lambda x, axes: as_dtype(x.sum(axes, working_dtype(x.dtype)), x.dtype),
    _check_arithmetic,
    autograd=sum_backward,
    float32_form=reduce_sum,
    linear=UNARY_LINEAR,
    saves=[],
)
REDUCE_SUM.__doc__ = """The sum over `axes` (rising), which are dropped, in x's dtype (not bool).
Integers wrap around, and the sum of nothing is 0. Floats accumulate in float32 or wider."""

REDUCE_PROD = _reduction(
    "prim::reduce_prod",
    lambda x, axes: as_dtype(x.prod(axes, working_dtype(x.dtype)), x.dtype),
    _check_arithmetic,
    autograd=prod_backward,
    float32_form=reduce_prod,
    saves=["x"],
)
REDUCE_PROD.__doc__ = """The product over `axes` (rising), which are dropped, in x's dtype.
That is not bool. Integers wrap around, and the product of nothing is 1. Floats accumulate in
float32 or wider."""

REDUCE_MAX = _reduction(
    "prim::reduce_max", _max_kernel, check_axes, autograd=extreme_backward, saves=["x", 0]
)
REDUCE_MAX.__doc__ = """The greatest element over `axes` (rising), which are dropped; NaN if any is.
That of nothing is the dtype's lowest value: -inf, the least integer, or False."""


def _cumsum_cpu(x: Any, axis: int) -> Any:
    _check_arithmetic("prim::cumsum", x, (axis,))
    return as_dtype(x.cumsum(axis, working_dtype(x.dtype)), x.dtype)


def _cumsum_abstract(x: Tensor, axis: int) -> Tensor:
    _check_arithmetic("prim::cumsum", x, (axis,))
    return abstract_tensor(x.shape, x.dtype, x.device)


CUMSUM = define_builtin(
    "prim::cumsum(Tensor x, int axis) -> Tensor",
    cpu=_cumsum_cpu,
    abstract=_cumsum_abstract,
    autograd=cumsum_backward,
    float32_form=cumsum,
    linear=UNARY_LINEAR,
    saves=[],
)
CUMSUM.__doc__ = """result[..., i, ...] is the sum of x[..., :i + 1, ...] along `axis`.
It has x's dtype (not bool), and integers wrap around. Floats accumulate in float32 or wider."""


def _argsort_cpu(x: Any, axis: int) -> Any:
    check_axes("prim::argsort", x, (axis,))
    return np.argsort(x, axis, kind="stable").astype(np.int64, copy=False)


def _argsort_abstract(x: Tensor, axis: int) -> Tensor:
    check_axes("prim::argsort", x, (axis,))
    return abstract_tensor(x.shape, np.dtype(np.int64), x.device)


ARGSORT = define_builtin(
    "prim::argsort(Tensor x, int axis) -> Tensor", cpu=_argsort_cpu, abstract=_argsort_abstract
)
ARGSORT.__doc__ = """The int64 indices that put x in rising order along `axis`, with NaN last.
It is stable: equal elements (0.0 and -0.0, or two NaNs) keep their order."""
