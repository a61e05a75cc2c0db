"""Reductions by a ufunc (sum, max, any and the rest), and the places of extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg._core import Tensor, call, define_builtin
from opreg._core.accumulation import FLOAT32, as_dtype, is_narrow, working_dtype
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import ShapeError
from opreg._ops import reductions as prims
from opreg._ops.gather import with_size
from opreg._ops.reductions import lowest, merge_last
from opreg.numpy import _elementwise
from opreg.numpy._conversion import tensor_of
from opreg.numpy._creation import arange
from opreg.numpy._cumulative import ACCUMULATING, ASSOCIATIVE, binary_ufunc, loop_dtype, scan
from opreg.numpy._dtypes import cast, kind
from opreg.numpy._floats import isnan
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import copy, reshape
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._reducing import (
    BOOL,
    INDEX,
    Axes,
    DType,
    axes_of,
    constant_like,
    define_accumulating,
    expect_elements,
    filled_like,
    finish,
    keep_axes,
    mask_for,
    one_axis,
    probe,
    reduced,
    short_way,
)
from opreg.numpy._scalar_casts import checked

__all__ = ["all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero"]
__all__ += ["max", "min", "prod", "ptp", "sum"]


def _arithmetic(name: str, primitive: Callable[..., Tensor], **gradient: Any) -> Any:
    def composite(x: Tensor, axes: Sequence[int], keepdims: bool, dtype: DType) -> Tensor:
        terms = cast(cast(x, BOOL), INDEX) if dtype == BOOL else cast(x, working_dtype(dtype))
        return keep_axes(cast(primitive(terms, axes), dtype), x, axes, keepdims)

    def cpu(x: Any, axes: Sequence[int], keepdims: bool, dtype: DType) -> Any:
        return as_dtype(getattr(x, name)(tuple(axes), working_dtype(dtype), None, keepdims), dtype)

    return define_accumulating(
        f"opreg::{name}(Tensor x, int[] axes, bool keepdims, ScalarType dtype) -> Tensor",
        cpu=cpu,
        abstract=lambda x, axes, keepdims, dtype: reduced(name, x, axes, keepdims, dtype),
        composite=composite,
        **gradient,
    )


SUM = _arithmetic(
    "sum", prims.reduce_sum, autograd=prims.sum_backward, saves=[], linear=UNARY_LINEAR
)
PROD = _arithmetic("prod", prims.reduce_prod, autograd=prims.prod_backward, saves=["x"])


def _mirrored(x: Tensor) -> Tensor:
    """A map that reverses order and is its own inverse. Negation would wrap the least integer."""
    return ~x if kind(x.dtype) in "biu" else -x


def _least(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _mirrored(prims.reduce_max(_mirrored(x), axes))


def _greatest_number(x: Tensor, axes: Sequence[int]) -> Tensor:
    if kind(x.dtype) in "biu":
        return prims.reduce_max(x, axes)
    nan = isnan(x)
    best = prims.reduce_max(_elementwise.where(nan, lowest(x.dtype), x), axes)
    return _elementwise.where(prims.reduce_max(~nan, axes), best, x.dtype.type(np.nan))


def _least_number(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _mirrored(_greatest_number(_mirrored(x), axes))


def _extreme(name: str, kernel: Callable[..., Any], expand: Callable[..., Tensor]) -> Any:
    def abstract(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        expect_elements(name, x, axes)
        return reduced(name, x, axes, keepdims, x.dtype)

    def composite(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        expect_elements(name, x, axes)
        return keep_axes(expand(x, axes), x, axes, keepdims)

    return define_builtin(
        f"opreg::{name}(Tensor x, int[] axes, bool keepdims) -> Tensor",
        cpu=lambda x, axes, keepdims: kernel(x, tuple(axes), keepdims=keepdims),
        abstract=abstract,
        composite=composite,
        autograd=prims.extreme_backward,
        saves=["x", 0],
    )


def _truth(name: str, expand: Callable[..., Tensor]) -> Any:
    return define_builtin(
        f"opreg::{name}(Tensor x, int[] axes, bool keepdims) -> Tensor",
        cpu=lambda x, axes, keepdims: getattr(x, name)(tuple(axes), keepdims=keepdims),
        abstract=lambda x, axes, keepdims: reduced(name, x, axes, keepdims, BOOL),
        composite=lambda x, axes, keepdims: keep_axes(
            expand(cast(x, BOOL), axes), x, axes, keepdims
        ),
    )


# For each ufunc that selects: its op, and the same reduction with a value for an empty axis.
_EXTREMES: dict[np.ufunc, tuple[Any, Callable[..., Tensor]]] = {
    ufunc: (_extreme(name, kernel, expand), expand)
    for ufunc, name, kernel, expand in (
        (np.maximum, "max", lambda x, *a, **k: x.max(*a, **k), prims.reduce_max),
        (np.minimum, "min", lambda x, *a, **k: x.min(*a, **k), _least),
        (np.fmax, "nanmax", np.nanmax, _greatest_number),
        (np.fmin, "nanmin", np.nanmin, _least_number),
    )
}
_TRUTHS: dict[np.ufunc, Any] = {
    np.logical_or: _truth("any", prims.reduce_max),
    np.logical_and: _truth("all", _least),
}
_SHORT_WAYS = {
    ufunc: short_way(op)
    for ufunc, op in (
        *((np.add, SUM), (np.multiply, PROD), *_TRUTHS.items()),
        *((ufunc, _EXTREMES[ufunc][0]) for ufunc in (np.maximum, np.minimum)),
    )
}


def _identity(ufunc: np.ufunc, dtype: DType) -> Any:
    return ufunc.reduce(np.empty(0, dtype), dtype=dtype)


def _led_by(first: Any, x: Tensor) -> Tensor:
    return concat([filled_like(x, first, (*x.shape[:-1], 1)), x], -1)


def _fold(x: Tensor, axes: Sequence[int], keepdims: bool, ufunc: np.ufunc) -> Tensor:
    terms = merge_last(x, axes)
    if ufunc.identity is None:
        expect_elements(f"{ufunc.__name__}.reduce", x, axes)
    else:
        terms = _led_by(_identity(ufunc, x.dtype), terms)
    return keep_axes(copy(scan(ufunc, terms, terms.ndim - 1)[..., -1]), x, axes, keepdims)


def _reduce_abstract(x: Tensor, axes: Sequence[int], keepdims: bool, ufunc: str) -> Tensor:
    function = binary_ufunc(ufunc)
    if function.identity is None:
        expect_elements(f"{ufunc}.reduce", x, axes)
    return reduced(ufunc, x, axes, keepdims, probe(function.reduce, x.dtype, dtype=x.dtype))


REDUCE = define_builtin(
    "opreg::reduce(Tensor x, int[] axes, bool keepdims, str ufunc) -> Tensor",
    cpu=lambda x, axes, keepdims, ufunc: binary_ufunc(ufunc).reduce(
        x, tuple(axes), x.dtype, keepdims=keepdims
    ),
    abstract=_reduce_abstract,
    composite=lambda x, axes, keepdims, ufunc: _fold(x, axes, keepdims, binary_ufunc(ufunc)),
)


def _reduce(
    ufunc: np.ufunc, x: Tensor, axes: Sequence[int], keepdims: bool, dtype: DType
) -> Tensor:
    result: Tensor
    if ufunc is np.add or ufunc is np.multiply:
        result = call(SUM if ufunc is np.add else PROD, x, axes, keepdims, dtype)
    elif ufunc in _EXTREMES:
        result = call(_EXTREMES[ufunc][0], cast(x, dtype), axes, keepdims)
    elif ufunc in _TRUTHS:
        result = call(_TRUTHS[ufunc], x, axes, keepdims)
    elif vars(np).get(ufunc.__name__) is ufunc:
        result = call(REDUCE, cast(x, dtype), axes, keepdims, ufunc.__name__)
    else:
        result = _fold(cast(x, dtype), axes, keepdims, ufunc)
    return result


def _reduce_from(
    first: Tensor, ufunc: np.ufunc, x: Tensor, axes: Sequence[int], keepdims: bool
) -> Tensor:
    """A reduction with `initial=`, in the dtype of that."""
    if first.ndim:
        raise ShapeError(f"initial= must be a scalar, not an array of shape {first.shape}.")
    if ufunc is np.maximum or ufunc is np.minimum:
        rest = keep_axes(_EXTREMES[ufunc][1](cast(x, first.dtype), axes), x, axes, keepdims)
    elif ufunc.identity is not None:
        rest = _reduce(ufunc, x, axes, keepdims, first.dtype)
    else:
        terms = _led_by(first, merge_last(cast(x, first.dtype), axes))
        result = _reduce(ufunc, terms, [terms.ndim - 1], False, first.dtype)
        return keep_axes(result, x, axes, keepdims)
    return cast(ufunc(first, rest), first.dtype)


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Axes = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """`ufunc.reduce`."""
    if dtype is out is initial is None and where is True and ufunc in _SHORT_WAYS:
        result = _SHORT_WAYS[ufunc](ufunc.reduce, array, axis, None, None, keepdims)
        if result is not None:
            return result
    x = tensor_of(array)
    axes = [] if x.ndim == 0 and axis in (0, -1) else axes_of(axis, x.ndim)
    if len(axes) > 1 and ufunc not in ASSOCIATIVE and ufunc.identity is None:
        raise ShapeError(f"{ufunc.__name__}.reduce depends on order, so it takes only one axis.")
    dtype = loop_dtype(ufunc, x, dtype, out)
    is_one_op = ufunc in (np.add, np.multiply) and initial is None
    if is_narrow(dtype) and ufunc in ACCUMULATING and not is_one_op:
        wide = reduce(ufunc, cast(x, FLOAT32), axis, None, None, keepdims, initial, where)
        return finish(cast(wide, dtype), out)
    first = None if initial is None else constant_like(checked(initial, dtype), x, dtype)
    if where is not True:
        if ufunc.identity is None and first is None:
            raise ShapeError(f"{ufunc.__name__} has no identity, so where= needs initial= too.")
        if ufunc.identity is None and ufunc not in _EXTREMES:
            raise unsupported(f"The option `where` of {ufunc.__name__}.reduce")
        neutral = first if ufunc.identity is None else _identity(ufunc, dtype)
        x = _elementwise.where(mask_for(where, x), cast(x, dtype), neutral)
    if first is None:
        return finish(_reduce(ufunc, x, axes, bool(keepdims), dtype), out)
    return finish(_reduce_from(first, ufunc, x, axes, bool(keepdims)), out)


@implements(np.sum)
def sum(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.add, a, axis, dtype, out, keepdims, initial, where)


@implements(np.prod)
def prod(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.multiply, a, axis, dtype, out, keepdims, initial, where)


@implements(np.max, np.amax)
def max(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.maximum, a, axis, None, out, keepdims, initial, where)


@implements(np.min, np.amin)
def min(
    a: Any,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reduce(np.minimum, a, axis, None, out, keepdims, initial, where)


amax, amin = max, min


@implements(np.any)
def any(
    a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return reduce(np.logical_or, a, axis, None, out, keepdims, None, where)


@implements(np.all)
def all(
    a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return reduce(np.logical_and, a, axis, None, out, keepdims, None, where)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(cast(tensor_of(a), BOOL), axis, INDEX, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return finish(max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims), out)


def _place(name: str, extreme: Callable[..., Tensor]) -> Any:
    def abstract(x: Tensor, axis: int, keepdims: bool) -> Tensor:
        expect_elements(name, x, [axis])
        return reduced(name, x, [axis], keepdims, INDEX)

    def composite(x: Tensor, axis: int, keepdims: bool) -> Tensor:
        size = x.shape[axis]
        found = (x == extreme(x, axis, keepdims=True)) | isnan(x)
        places = arange(size, dtype=INDEX, device=x.device)
        places = reshape(places, with_size((1,) * x.ndim, axis, size))
        return min(_elementwise.where(found, places, size), axis, keepdims=keepdims)

    return define_builtin(
        f"opreg::{name}(Tensor x, int axis, bool keepdims) -> Tensor",
        cpu=lambda x, axis, keepdims: getattr(x, name)(axis, keepdims=keepdims),
        abstract=abstract,
        composite=composite,
    )


ARGMAX, ARGMIN = _place("argmax", max), _place("argmin", min)
for _op in (ARGMAX, ARGMIN, *_TRUTHS.values()):
    _op._nondifferentiable = True


_SHORT_FINDS = {
    ARGMAX: partial(short_way(ARGMAX), np.ndarray.argmax),
    ARGMIN: partial(short_way(ARGMIN), np.ndarray.argmin),
}


def _find(op: Any, a: Any, axis: int | None, out: Any, keepdims: bool) -> Tensor:
    if out is None and not keepdims and (result := _SHORT_FINDS[op](a, axis)) is not None:
        return result
    x = tensor_of(a)
    if axis is not None and x.ndim:
        return finish(call(op, *one_axis(x, axis), bool(keepdims)), out)
    place = call(op, *one_axis(x, axis), False)
    return finish(keep_axes(place, x, range(x.ndim), keepdims), out)


@implements(np.argmax)
def argmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    return _find(ARGMAX, a, axis, out, keepdims)


@implements(np.argmin)
def argmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    return _find(ARGMIN, a, axis, out, keepdims)
