"""Means, variances and weighted averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, call
from opreg._core.accumulation import as_dtype, in_float32, is_narrow, widened, working_dtype
from opreg._core.dispatch import number_of
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, DivisionError, ShapeError
from opreg._ops.reductions import reduced_shape, sum_backward
from opreg._ops.shapes import as_shape, normalize_axis
from opreg._symbolic import expect, sym_max, sym_prod
from opreg.numpy import _elementwise, _reductions
from opreg.numpy._arithmetic import maximum
from opreg.numpy._conversion import operand_of, tensor_of
from opreg.numpy._dtypes import NUMBERS, cast, kind, result_type
from opreg.numpy._manipulation import copy, imag, real, reshape, transpose
from opreg.numpy._protocols import implements
from opreg.numpy._reducing import (
    INDEX,
    Axes,
    DType,
    axes_of,
    define_accumulating,
    divided,
    filled_like,
    finish,
    insist,
    mask_for,
    optional_dtype,
    probe,
    reduced,
    short_way,
)
from opreg.numpy._transcendental import sqrt

__all__ = ["average", "mean", "std", "var"]


def _count(x: Tensor, axes: Sequence[int], keepdims: bool, where: Any = True) -> Any:
    if where is True:
        return sym_prod(x.shape[axis] for axis in axes)
    return _reductions.sum(mask_for(where, x), axes, INDEX, keepdims=keepdims)


def _mean(
    x: Tensor, axes: Sequence[int], keepdims: bool, dtype: DType | None, where: Any = True
) -> Tensor:
    result = probe(np.mean, x.dtype, dtype=dtype)
    total = _reductions.sum(x, axes, working_dtype(result), keepdims=keepdims, where=where)
    return cast(divided(total, _count(x, axes, keepdims, where)), result)


def _mean_cpu(x: Any, axes: Sequence[int], keepdims: bool, dtype: DType | None) -> Any:
    wanted = x.dtype if dtype is None else dtype
    if is_narrow(wanted):
        return as_dtype(x.mean(tuple(axes), np.float32, None, keepdims), wanted)
    return x.mean(tuple(axes), dtype, None, keepdims)


def _mean_backward(ctx: Any, grad: Tensor) -> Tensor:
    return sum_backward(ctx, divided(grad, sym_max(_count(ctx.inputs.x, ctx.inputs.axes, True), 1)))


MEAN = define_accumulating(
    "opreg::mean(Tensor x, int[] axes, bool keepdims, ScalarType? dtype) -> Tensor",
    cpu=_mean_cpu,
    abstract=lambda x, axes, keepdims, dtype: reduced(
        "mean", x, axes, keepdims, probe(np.mean, x.dtype, dtype=dtype)
    ),
    composite=lambda x, axes, keepdims, dtype: _mean(x, axes, keepdims, dtype),
    autograd=_mean_backward,
    saves=[],
    linear=UNARY_LINEAR,
)
_short_mean = short_way(MEAN)


def _wanted_dtype(x: Tensor, dtype: Any, out: Any) -> DType | None:
    """NumPy sums in the dtype of `out` where that is the wider."""
    if dtype is None and out is not None and kind(x.dtype) in "fc" and x.dtype != out.dtype:
        return np.promote_types(x.dtype, out.dtype)
    return optional_dtype(dtype)


@implements(np.mean)
def mean(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    if dtype is out is None and where is True:
        result = _short_mean(np.ndarray.mean, a, axis, None, None, keepdims)
        if result is not None:
            return result
    x = tensor_of(a)
    values = x, axes_of(axis, x.ndim), bool(keepdims), _wanted_dtype(x, dtype, out)
    return finish(call(MEAN, *values) if where is True else _mean(*values, where), out)


def squared_length(x: Tensor) -> Tensor:
    """|x| ** 2, which is real."""
    if kind(x.dtype) == "c":
        return squared_length(real(x)) + squared_length(imag(x))
    return x * x


def _var(
    x: Tensor,
    axes: Sequence[int],
    keepdims: bool,
    dtype: DType | None,
    ddof: Any,
    where: Any = True,
    center: Any = None,
) -> Tensor:
    if dtype is None and kind(x.dtype) in "biu":
        dtype = np.dtype(np.float64)
    if center is None:
        total = _reductions.sum(x, axes, dtype, keepdims=True, where=where)
        center = divided(total, _count(x, axes, True, where))
    deviations = x - center
    if where is not True:
        # Masked before squaring, so that a NaN that is left out stays out of the gradient.
        deviations = _elementwise.where(mask_for(where, deviations), deviations, 0)
    total = _reductions.sum(squared_length(deviations), axes, dtype, keepdims=keepdims)
    freedom = _count(x, axes, keepdims, where) - ddof
    return divided(total, maximum(freedom, 0) if where is not True else sym_max(freedom, 0))


def root(x: Tensor) -> Tensor:
    return cast(sqrt(x), x.dtype)


def level_root(x: Tensor) -> Tensor:
    """`root`, with the gradient at zero that `opreg::std` has."""
    zero = x == 0
    return _elementwise.where(zero, x, root(_elementwise.where(zero, 1, x)))


def _std(*arguments: Any) -> Tensor:
    return level_root(_var(*arguments))


def _var_backward(ctx: Any, grad: Tensor) -> Tensor:
    grad = widened(grad)
    x, axes = cast(ctx.inputs.x, grad.dtype), ctx.inputs.axes
    scale = divided(grad + grad, sym_max(_count(x, axes, True) - ctx.inputs.ddof, 0))
    scale = reshape(scale, reduced_shape(x.shape, axes, True))
    return scale * (x - mean(x, axes, keepdims=True))


def _std_backward(ctx: Any, grad: Tensor) -> Tensor:
    """Zero where all elements are equal, which is a subgradient, in place of 0 / 0."""
    spread = widened(ctx.outputs[0])
    return _var_backward(ctx, widened(grad) / _elementwise.where(spread == 0, 1, spread + spread))


def _spread_op(name: str, composite: Callable[..., Tensor], **rules: Any) -> Any:
    def accumulating(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, axes, keepdims, dtype, ddof: in_float32(
            x.dtype if dtype is None else dtype, fn, x, axes, keepdims, dtype, ddof
        )

    def abstract(x: Tensor, axes: Sequence[int], keepdims: bool, dtype: Any, ddof: Any) -> Tensor:
        return reduced(name, x, axes, keepdims, probe(getattr(np, name), x.dtype, dtype=dtype))

    def cpu(x: Any, axes: Sequence[int], keepdims: bool, dtype: Any, ddof: Any) -> Any:
        return getattr(x, name)(tuple(axes), dtype, None, ddof, keepdims)

    arguments = "Tensor x, int[] axes, bool keepdims, ScalarType? dtype, Scalar ddof"
    schema = f"opreg::{name}({arguments}) -> Tensor"
    return define_accumulating(
        schema, accumulating(composite), cpu=accumulating(cpu), abstract=abstract, **rules
    )


VAR = _spread_op(
    "var",
    composite=lambda x, axes, keepdims, dtype, ddof: _var(x, axes, keepdims, dtype, ddof),
    autograd=_var_backward,
    saves=["x"],
)
STD = _spread_op(
    "std",
    composite=_std,
    autograd=_std_backward,
    saves=["x", 0],
)


def degrees_lost(ddof: Any, correction: Any) -> Any:
    """`ddof`, or the array API's name for it, as a Python or symbolic number."""
    if correction is not None and ddof != 0:
        raise ShapeError("ddof and correction are one option: give only one of them.")
    ddof = ddof if correction is None else correction
    if type(ddof) is Tensor:
        return number_of(ddof)
    return ddof.item() if hasattr(ddof, "item") else ddof


def _spread(
    op: Any,
    a: Any,
    axis: Axes,
    dtype: Any,
    out: Any,
    ddof: Any,
    keepdims: bool,
    where: Any,
    center: Any,
) -> Tensor:
    x = tensor_of(a)
    values = x, axes_of(axis, x.ndim), bool(keepdims), optional_dtype(dtype), ddof
    if where is True and center is None:
        return finish(call(op, *values), out)
    spread = _std if op is STD else _var
    if center is not None and type(center) not in NUMBERS:
        center = operand_of(center, (x,))
    return finish(
        in_float32(_spread_dtype(x, values[3], center), spread, *values, where, center), out
    )


def _spread_dtype(x: Tensor, dtype: DType | None, center: Any) -> DType:
    """That of the result, where it is a float."""
    if dtype is not None:
        return dtype
    return x.dtype if center is None else result_type(x, center)


@implements(np.var)
def var(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Tensor:
    return _spread(VAR, a, axis, dtype, out, degrees_lost(ddof, correction), keepdims, where, mean)


@implements(np.std)
def std(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Tensor:
    return _spread(STD, a, axis, dtype, out, degrees_lost(ddof, correction), keepdims, where, mean)


def _aligned(weights: Tensor, x: Tensor, axis: Axes) -> Tensor:
    """Weights for all of x, or for the axes in `axis`, shaped to broadcast against x."""
    everything = list(range(x.ndim))
    listed = everything if axis is None else as_shape(axis)
    given = [normalize_axis(each, x.ndim) for each in listed]
    if weights.ndim == x.ndim and given != everything:
        # Only for all the axes in another order do the sizes decide which is meant.
        given = everything if len(given) < x.ndim or weights.shape == x.shape else given
    wanted = tuple(x.shape[each] for each in given)

    def error() -> Exception:
        problem = CallError if axis is None else ShapeError
        return problem(
            f"average with axis={axis} needs weights of shape {wanted}: {weights.shape}."
        )

    if weights.ndim != len(wanted):
        raise error()
    for size, other in zip(weights.shape, wanted, strict=True):
        expect(size == other, error)
    weights = transpose(weights, tuple(given.index(each) for each in sorted(given)))
    return reshape(weights, tuple(n if i in given else 1 for i, n in enumerate(x.shape)))


@implements(np.average)
def average(
    a: Any,
    axis: Axes = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    x = tensor_of(a)
    axes = axes_of(axis, x.ndim)
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        expect(result.size != 0, lambda: DivisionError(f"average has no result for {x.shape}."))
        total = _count(x, axes, keepdims)
    else:
        weights = _aligned(operand_of(weights, (x,)), x, axis)
        floor = (np.float64,) if kind(x.dtype) in "biu" else ()
        dtype = result_type(x.dtype, weights.dtype, *floor)
        x, weights = (cast(each, working_dtype(dtype)) for each in (x, weights))
        total = _reductions.sum(weights, axes, keepdims=keepdims)
        insist(total != 0, lambda: DivisionError("The weights of average sum to zero."))
        result = finish(cast(_reductions.sum(x * weights, axes, keepdims=keepdims) / total, dtype))
    if not returned:
        return result
    return result, finish(copy(filled_like(result, total, result.shape), "C"))
