"""Running sums, products and other ufuncs along an axis, and differences."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.accumulation import as_dtype, in_float32, widened, working_dtype
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, ShapeError
from opreg._ops import reductions as prims
from opreg._ops.gather import along, take, with_size
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.scaling import balanced, normalized, power_of_two, scaled, unscaled
from opreg._ops.shapes import normalize_axis
from opreg._symbolic import bounds, expect
from opreg.numpy import _ufuncs
from opreg.numpy._arithmetic import subtract
from opreg.numpy._conversion import operand_of, tensor_of
from opreg.numpy._creation import arange, full_like, ones_like, zeros_like
from opreg.numpy._dtypes import cast, kind
from opreg.numpy._elementwise import where
from opreg.numpy._floats import isinf
from opreg.numpy._joining import concat
from opreg.numpy._logic import not_equal
from opreg.numpy._manipulation import copy, flip, reshape
from opreg.numpy._protocols import implements
from opreg.numpy._reducing import (
    BOOL,
    INDEX,
    DType,
    define_accumulating,
    filled_like,
    finish,
    one_axis,
    optional_dtype,
    probe,
)

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff"]

# A scan by doubling takes one step for each bit of the length, so a symbolic length needs a bound.
_LONGEST = 2**32

ASSOCIATIVE = frozenset(
    (
        *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.gcd, np.hypot),
        *(np.logical_and, np.logical_or, np.logical_xor, np.logaddexp, np.logaddexp2),
        *(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
    )
)
# Those whose every step rounds, so that narrow floats go through them in float32.
ACCUMULATING = frozenset(
    (np.add, np.subtract, np.multiply, np.divide, np.hypot, np.logaddexp, np.logaddexp2)
)


def binary_ufunc(name: str) -> np.ufunc:
    ufunc = vars(np).get(name)
    if not isinstance(ufunc, np.ufunc) or (ufunc.nin, ufunc.nout, ufunc.signature) != (2, 1, None):
        raise CallError(f"{name!r} is not an elementwise ufunc of NumPy with two arguments.")
    return ufunc


def loop_dtype(ufunc: np.ufunc, x: Tensor, dtype: Any, out: Any) -> DType:
    """The dtype in which `ufunc.reduce` and `ufunc.accumulate` compute."""
    if dtype is None and out is not None:
        try:
            types = ufunc.resolve_dtypes(
                (out.dtype, x.dtype, None), reduction=True, casting="unsafe"
            )
        except TypeError as error:
            raise CallError(f"{ufunc.__name__} cannot reduce into this out=: {error}") from None
        dtype = types[0]
    return probe(ufunc.reduce, x.dtype, dtype=optional_dtype(dtype))


def _doublings(x: Tensor, axis: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For distances 1, 2, 4...: the index that far back along `axis`, and where there is one."""
    size = x.shape[axis]
    longest = bounds(size)[1]
    if longest is None or longest > _LONGEST:
        longest = _LONGEST
        expect(size <= longest, lambda: ShapeError(f"An axis of {size} is too long to scan."))
    places = arange(size, dtype=INDEX, device=x.device)
    for bit in range(max(longest - 1, 0).bit_length()):
        exists = places >= 2**bit
        back = where(exists, places - 2**bit, places)
        yield back, reshape(exists, with_size((1,) * x.ndim, axis, size))


def scan(ufunc: np.ufunc, x: Tensor, axis: int) -> Tensor:
    """`ufunc.accumulate` by elementwise calls. One that is not associative pins the length."""
    if ufunc in ASSOCIATIVE:
        x = copy(x)
        for back, exists in _doublings(x, axis):
            x = where(exists, _ufuncs.apply(ufunc, (take(x, back, axis), x)), x)
        return x
    steps = [x[along(axis, slice(0, 1))]]
    for i in range(1, operator.index(x.shape[axis])):
        step = _ufuncs.apply(ufunc, (steps[-1], x[along(axis, slice(i, i + 1))]))
        steps.append(cast(step, x.dtype))
    return concat(steps, axis)


def _running_abstract(x: Tensor, axis: int, dtype: DType) -> Tensor:
    prims.check_axes("A cumulative op", x, (axis,))
    return abstract_tensor(x.shape, dtype, x.device)


def _cumsum_composite(x: Tensor, axis: int, dtype: DType) -> Tensor:
    if dtype == BOOL:
        return cast(prims.cumsum(cast(cast(x, BOOL), INDEX), axis), BOOL)
    return cast(prims.cumsum(cast(x, working_dtype(dtype)), axis), dtype)


CUMSUM = define_accumulating(
    "opreg::cumsum(Tensor x, int axis, ScalarType dtype) -> Tensor",
    cpu=lambda x, axis, dtype: as_dtype(x.cumsum(axis, working_dtype(dtype)), dtype),
    abstract=_running_abstract,
    composite=_cumsum_composite,
    autograd=prims.cumsum_backward,
    saves=[],
    linear=UNARY_LINEAR,
)


def _cumprod_composite(x: Tensor, axis: int, dtype: DType) -> Tensor:
    if kind(dtype) not in "fc":
        return scan(np.multiply, cast(x, dtype), axis)
    factors, exponents = balanced(cast(x.detach(), working_dtype(dtype)), axis)
    running = scan(np.multiply, factors, axis)
    products = scaled(running, cumsum(exponents, axis))
    # NumPy's running product never comes back from 0 or infinity, so the first of those decides.
    is_infinite = isinf(products)
    ends = cumsum(is_infinite | (products == 0), axis)
    overflowed = cumsum(is_infinite & (ends == 1), axis) > 0
    limit = where(overflowed, np.inf, zeros_like(running))
    result = cast(where(ends == 0, products, running * limit), dtype)
    # The gradient of these steps would overflow, so the result takes that of the op.
    marked: Tensor = call(WITH_GRADIENT, [result], [x], (CUMPROD.name, [0, axis, dtype], [0]))[0]
    return marked


def _cumprod_backward(ctx: Any, grad: Tensor) -> Tensor:
    """With no division, so that it is right at zeros, and to any order.

    The gradient is (the product before i) * tail[i], where tail[i] = grad[i] + x[i + 1] *
    tail[i + 1]. That recurrence is a scan over the reversed axis. Either side may be out of range
    where their product is not, so the tail carries an exponent of its own.
    """
    axis, grad = ctx.inputs.axis, widened(grad)
    x = cast(ctx.inputs.x, grad.dtype)
    if (result := unscaled(lambda x, grad: _cumprod_gradient(x, grad, axis), x, grad)) is not None:
        return result
    x, exponents = balanced(x, axis)
    one = ones_like(x, shape=with_size(x.shape, axis, 1))

    def shifted(values: Tensor) -> Tensor:
        return concat([one, values], axis)[along(axis, slice(0, -1))]

    tail, scale = normalized(flip(grad, axis))
    scale = scale + flip(cumsum(exponents, axis), axis)
    factor = shifted(flip(x, axis))
    for back, exists in _doublings(x, axis):
        factor = where(exists, factor, 0)
        further = factor * take(tail, back, axis), take(scale, back, axis)
        tail, scale = _scaled_sum(tail, scale, *further)
        factor = factor * take(factor, back, axis)
    before = shifted(call(CUMPROD, x, axis, x.dtype))
    return scaled(before * flip(tail, axis), flip(scale, axis) - exponents)


def _cumprod_gradient(x: Any, grad: Any, axis: int) -> Any:
    """The same scan on bare arrays, with no exponents."""
    x, tail = x.swapaxes(0, axis), grad.swapaxes(0, axis).copy("K")
    factor, step = x[1:], 1
    while step < len(x):
        tail[:-step] += factor * tail[step:]
        factor, step = factor[:-step] * factor[step:], 2 * step
    tail[1:] *= x[:-1].cumprod(0)
    return tail.swapaxes(0, axis)


def _scaled_sum(x: Tensor, i: Tensor, y: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """x * 2 ** i + y * 2 ** j, as a value and an exponent."""
    top = where((y == 0) | ((i > j) & (x != 0)), i, j)
    return x * power_of_two(i - top, x) + y * power_of_two(j - top, x), top


CUMPROD = define_accumulating(
    "opreg::cumprod(Tensor x, int axis, ScalarType dtype) -> Tensor",
    cpu=lambda x, axis, dtype: as_dtype(x.cumprod(axis, working_dtype(dtype)), dtype),
    abstract=_running_abstract,
    composite=_cumprod_composite,
    autograd=_cumprod_backward,
    saves=["x"],
)


def _accumulate_abstract(x: Tensor, axis: int, ufunc: str) -> Tensor:
    return _running_abstract(x, axis, probe(binary_ufunc(ufunc).accumulate, x.dtype, dtype=x.dtype))


ACCUMULATE = define_builtin(
    "opreg::accumulate(Tensor x, int axis, str ufunc) -> Tensor",
    cpu=lambda x, axis, ufunc: binary_ufunc(ufunc).accumulate(x, axis, x.dtype),
    abstract=_accumulate_abstract,
    composite=lambda x, axis, ufunc: scan(binary_ufunc(ufunc), x, axis),
)


def accumulate(ufunc: np.ufunc, x: Tensor, axis: int, dtype: Any, out: Any) -> Tensor:
    """`ufunc.accumulate` along an axis that is in range."""
    dtype = loop_dtype(ufunc, x, dtype, out)
    if ufunc is np.add or ufunc is np.multiply:
        result = call(CUMSUM if ufunc is np.add else CUMPROD, x, axis, dtype)
    elif ufunc in ACCUMULATING:
        result = in_float32(dtype, call, ACCUMULATE, cast(x, dtype), axis, ufunc.__name__)
    elif vars(np).get(ufunc.__name__) is ufunc:
        result = call(ACCUMULATE, cast(x, dtype), axis, ufunc.__name__)
    else:
        result = scan(ufunc, cast(x, dtype), axis)
    return finish(result, out)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    return accumulate(np.add, *one_axis(tensor_of(a), axis), dtype, out)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    return accumulate(np.multiply, *one_axis(tensor_of(a), axis), dtype, out)


def _cumulative(
    ufunc: np.ufunc, a: Any, axis: int | None, dtype: Any, out: Any, include_initial: bool
) -> Tensor:
    x = tensor_of(a)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"A cumulative function needs axis= for an array of shape {x.shape}.")
    x, axis = one_axis(x, axis)
    if not include_initial:
        return accumulate(ufunc, x, axis, dtype, out)
    result = accumulate(ufunc, x, axis, loop_dtype(ufunc, x, dtype, out), None)
    first = full_like(result, ufunc.identity, shape=with_size(x.shape, axis, 1))
    return finish(concat([first, result], axis), out)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Tensor:
    return _cumulative(np.add, x, axis, dtype, out, include_initial)


@implements(np.cumulative_prod)
def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Tensor:
    return _cumulative(np.multiply, x, axis, dtype, out, include_initial)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = tensor_of(a)
    if n == 0:
        return x
    if n < 0 or x.ndim == 0:
        raise ShapeError(f"diff needs n >= 0 and at least one axis, but got n={n} and {x.shape}.")
    axis = normalize_axis(axis, x.ndim)

    def edge(value: Any) -> list[Tensor]:
        if value is None:
            return []
        part, shape = operand_of(value, (x,)), with_size(x.shape, axis, 1)
        return [part if part.ndim else filled_like(x, part, shape, part.dtype)]

    if prepend is not None or append is not None:
        x = concat([*edge(prepend), x, *edge(append)], axis)
    step: Callable[..., Tensor] = not_equal if kind(x.dtype) == "b" else subtract
    for _ in range(n):
        x = step(x[along(axis, slice(1, None))], x[along(axis, slice(None, -1))])
    return x
