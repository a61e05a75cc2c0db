"""The built-in views: the steps of "The model of views" in `_core/memory/views.py`."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from opreg._core import Array, Op, Tensor, abstract_tensor, call, define_builtin, hooks, wrap
from opreg._core.describe import describe
from opreg._core.facts import UNARY_LINEAR
from opreg._core.memory.indices import expand_key, extent, position
from opreg._core.memory.layout import inverse_order
from opreg._core.memory.views import Step, link_step
from opreg._core.registry import lookup
from opreg._errors import GradientError, IndexingError, ShapeError
from opreg._ops.batching import UNCHANGED_STEP, StepRule
from opreg._ops.shapes import as_shape, as_size, check_broadcast, check_sizes, normalize_axis, show
from opreg._symbolic import SymInt, expect, known, same, same_shape, sym_and, sym_or

_LONGER_SHAPE = StepRule(lambda size, shape: ([size, *shape],))


def _shaped(x: Tensor, shape: Any) -> Tensor:
    return abstract_tensor(shape, x.dtype, x.device)


def _spread(ctx: Any, grad: Tensor, view: Any, *args: Any) -> Tensor:
    """The backward of a view that shows each element at most once.

    The two ops that it needs are made of views, so they are defined later and found by name.
    """
    x = ctx.inputs.x
    result: Tensor = call(lookup("opreg::full"), list(x.shape), 0, x.dtype, x.device)
    call(lookup("opreg::assign"), call(view, result, *args), grad, ())
    return result


def _transpose_abstract(x: Tensor, axes: list[int]) -> Tensor:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"transpose: {show(axes)} is no order of the axes of {describe(x)}")
    return _shaped(x, [x.shape[axis] for axis in axes])


TRANSPOSE = define_builtin(
    "prim::transpose(Tensor(a) x, int[] axes) -> Tensor(a)",
    cpu=lambda x, axes: x.transpose(axes),
    abstract=_transpose_abstract,
    autograd=lambda ctx, grad: transpose(grad, inverse_order(ctx.inputs.axes)),
    saves=(),
    linear=UNARY_LINEAR,
    vmap=StepRule(lambda size, axes: ([0, *(axis + 1 for axis in axes)],)),
)
TRANSPOSE.__doc__ = "Axis `i` of the result is axis `axes[i]` of `x`."


def transpose(x: Any, axes: Any) -> Tensor:
    return call(TRANSPOSE, x, [normalize_axis(axis, x.ndim) for axis in axes])  # type: ignore[no-any-return]


def _reshape_abstract(x: Tensor, shape: list[Any]) -> Tensor:
    check_sizes(shape)
    expect(math.prod(shape) == x.size, lambda: _bad_reshape(x, shape))
    return _shaped(x, shape)


def _bad_reshape(x: Any, shape: Any) -> ShapeError:
    return ShapeError(f"cannot reshape {describe(x)} into shape {show(shape)}")


def _reshape_back(ctx: Any, grad: Tensor) -> Tensor:
    return call(RESHAPE, grad, list(ctx.inputs.x.shape))  # type: ignore[no-any-return]


RESHAPE = define_builtin(
    "prim::reshape(Tensor(a) x, SymInt[] shape) -> Tensor(a)",
    cpu=lambda x, shape: x.reshape(shape),
    abstract=_reshape_abstract,
    autograd=_reshape_back,
    saves=(),
    linear=UNARY_LINEAR,
    may_copy=True,
    layout="view",
    vmap=_LONGER_SHAPE,
)
RESHAPE.__doc__ = "The same elements, read in C order, in `shape`. No size is -1."

# What a capture turns `reshape` and `contiguous` into, once it has found that they copy.
RESHAPE_COPY = define_builtin(
    "opreg::reshape_copy(Tensor x, SymInt[] shape) -> Tensor",
    cpu=lambda x, shape: x.copy().reshape(shape),
    abstract=_reshape_abstract,
    autograd=_reshape_back,
    composite=lambda x, shape: call(RESHAPE, hooks.copy(x), shape),
    saves=(),
    linear=UNARY_LINEAR,
    layout="C",
    moves_data=True,
    vmap=_LONGER_SHAPE,
)

CONTIGUOUS = define_builtin(
    "opreg::contiguous(Tensor(a) x) -> Tensor(a)",
    cpu=lambda x: x[...] if x.flags.c_contiguous else x.copy(),
    abstract=lambda x: _shaped(x, x.shape),
    autograd=lambda ctx, grad: grad,
    composite=lambda x: reshape(reshape(x, [x.size]), x.shape),
    saves=(),
    linear=UNARY_LINEAR,
    may_copy=True,
    layout="C",
    vmap=UNCHANGED_STEP,
)


def reshape(x: Any, shape: Any) -> Tensor:
    """A view where NumPy gives one, else a copy. One size may be -1."""
    sizes = as_shape(shape)
    unknown = [i for i, size in enumerate(sizes) if type(size) is int and size < 0]
    if len(unknown) > 1:
        raise ShapeError(f"reshape: only one size can be -1, but got {show(sizes)}")
    if unknown:
        rest = math.prod(size for i, size in enumerate(sizes) if i != unknown[0])
        expect(rest != 0, lambda: _bad_reshape(x, as_shape(shape)))
        expect(x.size % rest == 0, lambda: _bad_reshape(x, as_shape(shape)))
        sizes[unknown[0]] = x.size // rest
    return call(RESHAPE, x, sizes)  # type: ignore[no-any-return]


def contiguous(x: Any) -> Tensor:
    """A view of `x` if that is in C order, else a copy that is."""
    return call(CONTIGUOUS, x)  # type: ignore[no-any-return]


def _broadcast_abstract(x: Tensor, shape: list[Any]) -> Tensor:
    if len(shape) != x.ndim:
        raise ShapeError(f"prim::broadcast keeps the rank, but got {describe(x)} for {show(shape)}")
    check_sizes(shape)
    check_broadcast(x.shape, shape)
    return _shaped(x, shape)


def _broadcast(x: Array, shape: list[int]) -> Array:
    if type(x) is not np.ndarray or x.size != 1 or x.ndim != len(shape):
        return np.broadcast_to(x, shape)
    # One element, as each backward begins with. This is five times as quick as broadcast_to.
    result = np.ndarray(shape, x.dtype, x, 0, (0,) * x.ndim)
    result.setflags(write=False)
    return result


def sum_to(x: Tensor, shape: Any) -> Tensor:
    """Undoes a broadcast, for a gradient."""
    if x._buffer is not None and x.shape == shape:
        return x
    extra = x.ndim - len(shape)
    stretched = [extra + i for i, size in enumerate(shape) if not same(size, x.shape[extra + i])]
    axes = (*range(extra), *[axis for axis in stretched if known(shape[axis - extra] == 1)])
    if axes:
        x = x.sum(axis=axes, keepdims=True)
    return x if same_shape(x.shape, shape) else reshape(x, shape)


BROADCAST = define_builtin(
    "prim::broadcast(Tensor(a) x, SymInt[] shape) -> Tensor(a)",
    cpu=_broadcast,
    abstract=_broadcast_abstract,
    autograd=lambda ctx, grad: sum_to(grad, ctx.inputs.x.shape),
    saves=(),
    linear=UNARY_LINEAR,
    read_only=lambda shape: True,
    vmap=_LONGER_SHAPE,
)
BROADCAST.__doc__ = "Repeats each axis of size 1 to its size in `shape`, which has the rank of `x`."


def broadcast(x: Any, shape: Any) -> Tensor:
    sizes = as_shape(shape)
    check_broadcast(x.shape, sizes)
    if len(sizes) > x.ndim:
        x = call(RESHAPE, x, [1] * (len(sizes) - x.ndim) + list(x.shape))
    return call(BROADCAST, x, sizes)  # type: ignore[no-any-return]


def slice_key(starts: Any, sizes: Any, steps: Any) -> tuple[Any, ...]:
    key = []
    for start, size, step in zip(starts, sizes, steps, strict=True):
        stop = start + size * step
        key.append(slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0))
    return (*key, ...)


def check_slice(x: Tensor, starts: Any, sizes: Any, steps: Any) -> None:
    def error() -> IndexingError:
        where = f"starts {show(starts)}, sizes {show(sizes)} and steps {show(steps)}"
        return IndexingError(f"{where} are no slice of {describe(x)}")

    if not len(starts) == len(sizes) == len(steps) == x.ndim or 0 in steps:
        raise error()
    for limit, start, size, step in zip(x.shape, starts, sizes, steps, strict=True):
        last = start + (size - 1) * step
        inside = sym_and(start >= 0, start < limit, last >= 0, last < limit)
        # Sizes that indexing has clamped fit by construction, though no proof may be in reach.
        if known(size < 0) or known(sym_or(size == 0, inside)) is False:
            raise error()


def _slice_abstract(x: Tensor, starts: Any, sizes: Any, steps: Any) -> Tensor:
    check_slice(x, starts, sizes, steps)
    return _shaped(x, sizes)


SLICE: Op = define_builtin(
    "prim::slice(Tensor(a) x, SymInt[] starts, SymInt[] sizes, int[] steps) -> Tensor(a)",
    cpu=lambda x, starts, sizes, steps: x[slice_key(starts, sizes, steps)],
    abstract=_slice_abstract,
    autograd=lambda ctx, grad: _spread(
        ctx, grad, SLICE, ctx.inputs.starts, ctx.inputs.sizes, ctx.inputs.steps
    ),
    saves=(),
    linear=UNARY_LINEAR,
    vmap=StepRule(lambda size, starts, sizes, steps: ([0, *starts], [size, *sizes], [1, *steps])),
)
SLICE.__doc__ = (
    "Along each axis, the `size` elements at `start + i * step`. A step may be negative, and a "
    "start means nothing where its size is 0."
)


def box_of(shape: Any, key: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    """A basic key as the starts, sizes and steps of `prim::slice`, and the result's shape."""
    box, result = [], []
    sizes = iter(shape)
    for item in expand_key(key, len(shape)):
        if item is None:
            result.append(1)
        elif type(item) is slice:
            box.append(extent(item, next(sizes)))
            result.append(box[-1][1])
        elif type(item) is int or isinstance(item, SymInt):
            box.append((position(item, next(sizes)), 1, 1))
        else:
            raise IndexingError(f"a basic index holds no {type(item).__name__}")
    return [b[0] for b in box], [b[1] for b in box], [int(b[2]) for b in box], result


def _getitem_composite(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    starts, sizes, steps, shape = box_of(x.shape, key)
    if same_shape(sizes, x.shape) and all(step == 1 for step in steps):
        return call(RESHAPE, x, shape)  # type: ignore[no-any-return]
    part = call(SLICE, x, starts, sizes, steps)
    return part if same_shape(sizes, shape) else call(RESHAPE, part, shape)  # type: ignore[no-any-return]


def _takes_a_block(x: Any, key: tuple[Any, ...]) -> bool:
    """Whether a key is integers, then at most one slice of step 1, then whole axes."""
    items = [item for item in expand_key(key, x.ndim) if item is not None]
    first = next((i for i, item in enumerate(items) if type(item) is slice), len(items))
    for i, item in enumerate(items[first:]):
        if type(item) is not slice or item.step not in (None, 1):
            return False
        if i and (item.stop is not None or not (item.start is None or known(item.start == 0))):
            return False
    return True


GETITEM: Op = define_builtin(
    "opreg::getitem(Tensor(a) x, Any key) -> Tensor(a)",
    cpu=operator.getitem,
    abstract=lambda x, key: _shaped(x, box_of(x.shape, key)[3]),
    autograd=lambda ctx, grad: _spread(ctx, grad, GETITEM, ctx.inputs.key),
    composite=_getitem_composite,
    saves=(),
    linear=UNARY_LINEAR,
    takes_key=True,
    layout=lambda x, key: "view" if _takes_a_block(x, key) else None,
    vmap=StepRule(lambda size, key: ((slice(None), *key),)),
)


def getitem(x: Any, key: Any) -> Tensor:
    """`x[key]` for a basic key. It is always a view, 0-d too."""
    items = [_plain_index(item) for item in (key if type(key) is tuple else (key,))]
    if not any(item is Ellipsis for item in items):
        items.append(...)
    return call(GETITEM, x, tuple(items))  # type: ignore[no-any-return]


def _plain_index(item: Any) -> Any:
    if type(item) is slice:
        start, stop, step = item.start, item.stop, item.step
        return slice(
            None if start is None else as_size(start),
            None if stop is None else as_size(stop),
            None if step is None else int(as_size(step)),
        )
    return item if item is None or item is Ellipsis else as_size(item)


def _retyped(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    shape = list(x.shape)
    if dtype.itemsize != x.dtype.itemsize:

        def error() -> ShapeError:
            return ShapeError(f"the last axis of {describe(x)} cannot be read as {dtype}")

        if not shape or not dtype.itemsize:
            raise error()
        expect(shape[-1] * x.dtype.itemsize % dtype.itemsize == 0, error)
        shape[-1] = shape[-1] * x.dtype.itemsize // dtype.itemsize
    return abstract_tensor(shape, dtype, x.device)


def _retyped_backward(ctx: Any, grad: Tensor) -> Tensor:
    if grad.dtype != ctx.inputs.x.dtype:
        raise GradientError(
            f"no gradient passes from the bits of {ctx.inputs.x.dtype} read as {grad.dtype}: "
            "use astype, or detach() first"
        )
    return grad


BITCAST = define_builtin(
    "prim::bitcast(Tensor x, ScalarType dtype) -> Tensor",
    cpu=lambda x, dtype: x.copy().view(dtype),
    abstract=_retyped,
    autograd=_retyped_backward,
    saves=(),
    stacked=True,
)
BITCAST.__doc__ = (
    "A copy whose bytes, in C order, are read as `dtype`. The last axis makes up for another "
    "item size."
)


class _RetypedStep(StepRule):
    def __call__(self, ctx: Any, x: Tensor, *args: Any) -> Any:
        # Another item size needs the last axis dense, and the batch may lie inside that.
        return view_dtype(x if args[0].itemsize == x.dtype.itemsize else contiguous(x), *args)


VIEW_DTYPE = define_builtin(
    "opreg::view_dtype(Tensor(a) x, ScalarType dtype) -> Tensor(a)",
    cpu=lambda x, dtype: x.view(dtype),
    abstract=_retyped,
    autograd=_retyped_backward,
    composite=lambda x, dtype: call(BITCAST, x, dtype),
    saves=(),
    layout="view",
    vmap=_RetypedStep(UNCHANGED_STEP.arguments),
)


def view_dtype(x: Any, dtype: Any) -> Tensor:
    return call(VIEW_DTYPE, x, np.dtype(dtype))  # type: ignore[no-any-return]


def _part(x: Array, imaginary: bool) -> Array:
    return x.imag if imaginary else x.real


def _part_abstract(x: Tensor, imaginary: bool) -> Tensor:
    return abstract_tensor(x.shape, np.empty(0, x.dtype).real.dtype, x.device)


def _part_composite(x: Tensor, imaginary: bool) -> Tensor:
    pairs = call(BITCAST, reshape(x, [x.size, 1]), _part_abstract(x, imaginary).dtype)
    return reshape(call(SLICE, pairs, [0, int(imaginary)], [x.size, 1], [1, 1]), x.shape)


COMPLEX_PART = define_builtin(
    "opreg::complex_part(Tensor(a) x, bool imaginary) -> Tensor(a)",
    cpu=_part,
    abstract=_part_abstract,
    autograd=_retyped_backward,  # It refuses. With none, the tape would run the Composite's copy.
    composite=_part_composite,
    saves=(),
    linear=UNARY_LINEAR,
    vmap=UNCHANGED_STEP,
)


def complex_part(x: Any, imaginary: bool) -> Tensor:
    """The real or the imaginary parts of a complex array."""
    return call(COMPLEX_PART, x, bool(imaginary))  # type: ignore[no-any-return]


def _detached(x: Tensor) -> Tensor:
    return link_step(wrap(hooks.driver.buffer_of(x), x.device), x, Step(DETACH, ()))


DETACH: Op = define_builtin(
    "prim::detach(Tensor(a) x) -> Tensor(a)",
    cpu=lambda x: x[...],
    abstract=lambda x: _shaped(x, x.shape),
    detaches=True,
    layout="view",
    tensor_rule=_detached,
    vmap=UNCHANGED_STEP,
)
DETACH.__doc__ = "`x` itself, marked so that no gradient passes. A device needs no kernel for it."


def detach(x: Tensor) -> Tensor:
    result: Tensor = call(DETACH, x)
    result._scalar = x._scalar
    return result


def with_batch(x: Tensor, is_batched: bool, size: Any) -> Tensor:
    """`x` with the batch as its first axis, along which it repeats if it had none."""
    return x if is_batched else broadcast(x, [size, *x.shape])


def with_rank(x: Tensor, rank: int) -> Tensor:
    """A batch whose elements have `rank` axes, the new ones first, as broadcasting adds them."""
    extra = rank + 1 - x.ndim
    return getitem(x, (slice(None), *[None] * extra)) if extra > 0 else x


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """The view with one axis in another place."""
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return x if source == destination else transpose(x, axes)
