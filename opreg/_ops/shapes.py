"""Shape rules that many ops share. All keep symbolic sizes symbolic."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from opreg._core import Shape, Tensor
from opreg._errors import AxisError, CallError, ShapeError
from opreg._symbolic import SymInt, broadcast_size, example, expect, known, same, settled


def show(shape: Any) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def as_size(size: Any) -> Any:
    """An int or a symbolic int, from anything that NumPy takes for one."""
    if type(size) is int:
        return size
    if isinstance(size, SymInt):
        return settled(size)
    if isinstance(size, Tensor) and not size.shape and size.dtype.kind in "iu":
        return size.item()
    try:
        return operator.index(size)
    except TypeError:
        raise CallError(f"expected an integer, but got {type(size).__name__}") from None


def as_shape(shape: Any) -> list[Any]:
    """A list of sizes, from one size or from a sequence of them."""
    if isinstance(shape, (tuple, list, range)) or (
        isinstance(shape, (Tensor, np.ndarray)) and shape.shape
    ):
        return [as_size(size) for size in shape]
    return [as_size(shape)]


def check_sizes(shape: Any) -> None:
    for size in shape:
        if type(size) is not int or size < 0:
            expect(size >= 0, lambda: ShapeError(f"a size is negative in {show(shape)}"))


def normalize_axis(axis: Any, ndim: int) -> int:
    axis = operator.index(as_size(axis))
    if not -ndim <= axis < ndim:
        raise AxisError(axis, ndim)
    return axis % ndim  # type: ignore[no-any-return]


def broadcast_shapes(*shapes: Any) -> Shape:
    def error() -> ShapeError:
        return ShapeError(f"shapes {' and '.join(map(show, shapes))} cannot be broadcast together")

    result: Shape = ()
    for shape in shapes:
        if shape is result or not shape:
            continue
        if not result:
            result = tuple(shape)
            continue
        long, short = (result, shape) if len(result) >= len(shape) else (shape, result)
        extra = len(long) - len(short)
        pairs = zip(long[extra:], short, strict=True)
        result = (*long[:extra], *[a if a is b else broadcast_size(a, b, error) for a, b in pairs])
    return result


def check_broadcast(shape: Shape, target: Any) -> None:
    """Refuses a `shape` that does not broadcast to `target` itself."""

    def error() -> ShapeError:
        return ShapeError(f"shape {show(shape)} cannot be broadcast to {show(target)}")

    if len(shape) > len(target):
        raise error()
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if same(size, wanted) or known(size == 1):
            continue
        stretched = example(size) == 1 and example(wanted) != 1
        expect(size == (1 if stretched else wanted), error)
