"""`restride`: the general view behind diagonals, sliding windows and `as_strided`.

It moves through the indices of its argument, not through memory, so it means the same for any
layout and on any device, and cannot reach outside.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from opreg._core import Array, Tensor, abstract_tensor, call, define_builtin
from opreg._core.describe import describe
from opreg._core.facts import UNARY_LINEAR
from opreg._core.memory.layout import is_contiguous
from opreg._core.schema_info import leaves
from opreg._errors import IndexingError, RequirementError, ShapeError, UnsupportedError
from opreg._ops import gather
from opreg._ops.basics import as_tensor, full, iota, scalar
from opreg._ops.batching import StepRule
from opreg._ops.protocol import np_protocol
from opreg._ops.shapes import as_shape, check_sizes, show
from opreg._ops.views import broadcast, getitem, reshape, transpose
from opreg._symbolic import Sym, expect, known


def check_reach(x: Any, shape: Any, moves: Any, start: Any) -> None:
    if len(moves) != len(shape) or any(len(move) != x.ndim for move in (*moves, start)):
        raise ShapeError(f"restride: the moves do not fit {describe(x)} and {show(shape)}")
    if leaves((x.shape, shape, moves, start), Sym) or 0 in shape:
        return  # The kernel checks again, with the sizes of the run.
    for axis, limit in enumerate(x.shape):
        spans = [move[axis] * (size - 1) for size, move in zip(shape, moves, strict=True)]
        low = start[axis] + sum(span for span in spans if span < 0)
        high = start[axis] + sum(span for span in spans if span > 0)
        if low < 0 or high >= limit:
            raise IndexingError(
                f"a strided view of shape {show(shape)} reaches outside its {describe(x)}. "
                "Take it from the whole array."
            )


def _restride(x: Array, shape: Any, moves: Any, start: Any, writeable: bool) -> Array:
    check_reach(x, shape, moves, start)
    strides = [sum(m * s for m, s in zip(move, x.strides, strict=True)) for move in moves]
    key: Any = (*[slice(first, None) for first in start], ...)
    corner = x[key]
    # Through bytes, since as_strided cannot carry the dtypes of ml_dtypes.
    raw = corner.view(f"V{x.itemsize}")
    return stride_tricks.as_strided(raw, shape, strides, writeable=writeable).view(x.dtype)


def _restride_abstract(x: Tensor, shape: Any, moves: Any, start: Any, writeable: bool) -> Tensor:
    check_sizes(shape)
    check_reach(x, shape, moves, start)
    return abstract_tensor(shape, x.dtype, x.device)


def flat_positions(x: Tensor, shape: Any, moves: Any, start: Any) -> Tensor:
    """For each element of the view, in C order, its position in `x` flattened."""

    def flatten(index: Any) -> Tensor:
        total = 0
        for i, size in zip(index, x.shape, strict=True):
            total = total * size + i
        return scalar(total, np.int64, x.device)

    positions = broadcast(flatten(start), shape)
    for axis, (size, move) in enumerate(zip(shape, moves, strict=True)):
        along = np_protocol.multiply(iota(size, np.int64, x.device), flatten(move))
        positions = np_protocol.add(
            positions, reshape(along, [size] + [1] * (len(shape) - axis - 1))
        )
    return reshape(positions, [positions.size])


def _restride_backward(ctx: Any, grad: Tensor) -> Tensor:
    given = ctx.inputs
    x = given.x
    positions = flat_positions(x, given.shape, given.moves, given.start)
    zeros = full([x.size], 0, x.dtype, x.device)
    return reshape(gather.scatter_add(zeros, positions, reshape(grad, [grad.size]), 0), x.shape)


def _restride_composite(x: Tensor, shape: Any, moves: Any, start: Any, writeable: bool) -> Tensor:
    positions = flat_positions(x, shape, moves, start)
    return reshape(gather.take(reshape(x, [x.size]), positions, 0), shape)


def _one_to_one(shape: Any, moves: Any) -> bool:
    # Along each axis of the parent, the moves must nest like the strides of a plain array.
    steps = [(size, move) for size, move in zip(shape, moves, strict=True) if not known(size <= 1)]
    if any(not any(not known(m == 0) for m in move) for _, move in steps):
        return False
    for axis in range(len(moves[0]) if moves else 0):
        along = [(move[axis], size) for size, move in steps if not known(move[axis] == 0)]
        if len(along) > 1:
            if any(isinstance(v, Sym) for pair in along for v in pair):
                return False
            reach = 1
            for move, size in sorted((abs(move), size) for move, size in along):
                if move < reach:
                    return False
                reach += move * (size - 1)
    return True


def _restride_batched(size: Any, shape: Any, moves: Any, start: Any, writeable: bool) -> Any:
    along_batch = [1] + [0] * len(start)
    return [size, *shape], [along_batch, *([0, *move] for move in moves)], [0, *start], writeable


RESTRIDE = define_builtin(
    "opreg::restride(Tensor(a) x, SymInt[] shape, SymInt[][] moves, SymInt[] start, "
    "bool writeable) -> Tensor(a)",
    cpu=_restride,
    abstract=_restride_abstract,
    autograd=_restride_backward,
    composite=_restride_composite,
    saves=(),
    linear=UNARY_LINEAR,
    read_only=lambda shape, moves, start, writeable: not writeable,
    repeats_elements=lambda shape, moves, start, writeable: not _one_to_one(shape, moves),
    vmap=StepRule(_restride_batched),
)


def restride(x: Any, shape: Any, moves: Any, start: Any = None, writeable: bool = True) -> Tensor:
    """The view with `result[i] = x[start + sum(i[k] * moves[k])]`."""
    first = [0] * x.ndim if start is None else list(start)
    return call(RESTRIDE, x, list(shape), [list(m) for m in moves], first, bool(writeable))  # type: ignore[no-any-return]


def _require_c_order(x: Any, message: str) -> None:
    if not (is_contiguous(x) if type(x) is Tensor else x.flags.c_contiguous):
        raise RequirementError(message)


# It has no Composite, as a decomposed graph rests on the same assumption.
REQUIRE_C_ORDER = define_builtin(
    "opreg::require_c_order(Tensor x, str message) -> ()",
    cpu=_require_c_order,
    abstract=lambda x, message: None,
    nondifferentiable=True,
    tensor_rule=_require_c_order,
)


def as_strided(x: Any, shape: Any = None, strides: Any = None, *, writeable: bool = True) -> Tensor:
    """NumPy's `as_strided`, with strides in bytes. The view must stay inside `x`."""
    x = as_tensor(x)
    sizes = list(x.shape) if shape is None else as_shape(shape)
    steps = as_shape(_default_strides(x, sizes) if strides is None else strides)
    if len(steps) != len(sizes):
        raise ShapeError(
            f"as_strided: shape {show(sizes)} and strides {show(steps)} differ in rank"
        )
    steps = [0 if known(size <= 1) else step for size, step in zip(sizes, steps, strict=True)]
    if any(known(size == 0) for size in sizes):
        return restride(x, sizes, [[0] * x.ndim] * len(sizes), None, writeable)
    if is_contiguous(x):
        itemsize = x.dtype.itemsize
        for step in steps:
            expect(step % itemsize == 0, lambda: _between_elements(x, steps))
        return restride(
            reshape(x, [x.size]), sizes, [[s // itemsize] for s in steps], [0], writeable
        )
    if x.size == 0:
        return restride(x, sizes, [[0] * x.ndim] * len(sizes), None, writeable)
    x, own, start = _in_memory_order(x)
    moves = [_move(x, own, int(step)) for step in steps]
    if None in moves:
        raise _between_elements(x, steps)
    return restride(x, sizes, moves, start, writeable)


def _default_strides(x: Tensor, sizes: list[Any]) -> Any:
    if not is_contiguous(x):
        return x.strides
    strides, step = [], x.dtype.itemsize
    for size in reversed(sizes):
        strides.append(step)
        step = step * size
    return strides[::-1]


def _in_memory_order(x: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """`x` with rising addresses and its dense axes merged; its strides; where `x` began."""
    strides, shape = x.strides, [int(size) for size in x.shape]
    order = sorted(range(x.ndim), key=lambda axis: (-abs(strides[axis]), -shape[axis]))
    upright = getitem(x, tuple(slice(None, None, -1 if s < 0 else 1) for s in strides))
    sizes: list[int] = []
    own: list[int] = []
    start: list[int] = []
    for axis in (axis for axis in order if shape[axis] > 1):
        size, stride = shape[axis], abs(strides[axis])
        first = size - 1 if strides[axis] < 0 else 0
        if own and own[-1] == stride * size:
            sizes[-1], own[-1], start[-1] = sizes[-1] * size, stride, start[-1] * size + first
        else:
            sizes, own, start = [*sizes, size], [*own, stride], [*start, first]
    return reshape(transpose(upright, order), sizes), own, start


def _move(x: Tensor, own: list[int], step: int) -> list[int] | None:
    """The change of index that moves by `step` bytes, if there is one."""
    move = []
    for stride in own:
        count = 0 if not stride else abs(step) // stride * (1 if step > 0 else -1)
        move.append(count)
        step -= count * stride
    return None if step else move


def _between_elements(x: Tensor, steps: Any) -> UnsupportedError:
    return UnsupportedError(
        f"as_strided: strides {show(steps)} land between the elements of {describe(x)}. "
        "Take the view from the whole array, or from a uint8 view of it."
    )
