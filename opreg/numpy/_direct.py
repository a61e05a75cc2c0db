"""The short way for a ufunc: real data on the CPU, no gradient, and no mode or capture watching.

Nothing could tell there whether the op was called, so NumPy gets the arrays at once. A call that
fails is made again the long way, which words the error. The tests are written out, because on
small arrays each Python call adds a tenth to the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opreg._context import context
from opreg._core import CPU, Op, Tensor, bump_version, root_of, wrap
from opreg._errors import ShapeError

Function: TypeAlias = Callable[..., Any]

_KEY = "its one CPU kernel is NumPy's"  # In `op._cache`, which any registration empties.
_ERRORS = (TypeError, ValueError, OverflowError)
_current, _ndarray = context.get, np.ndarray


def is_open(op: Op, kernel: Any) -> bool:
    """Whether a call of `op` on the CPU would just reach `kernel`."""
    answer: bool | None = op._cache.get(_KEY)
    if answer is None:
        answer = op._cache[_KEY] = [impl.fn for impl in op._impls.get("CPU", ())] == [kernel]
    return answer and _current().stack is None


def plain(value: Any) -> Any:
    """What NumPy may get in place of `value`, or None."""
    cls = type(value)
    if cls is Tensor:
        if value._device is not CPU or value._edge is not None or value._owner is not None:
            return None
        if value._base is not None and root_of(value)._edge is not None:
            return None
        return value._buffer
    if cls is float or cls is int or cls is bool or isinstance(value, np.number):
        return value
    return value if cls is _ndarray and value.dtype.kind in "biufc" else None


def _scalar(value: Any) -> Tensor:
    tensor = wrap(np.asarray(value))
    tensor._scalar = True
    return tensor


def unary(ufunc: np.ufunc, op: Op, otherwise: Function) -> Function:
    cache = op._cache

    def function(x: Any) -> Any:
        if _current().stack is None and (cache.get(_KEY) or is_open(op, ufunc)):
            a = plain(x)
            if a is not None:
                try:
                    result = ufunc(a)
                except _ERRORS:
                    pass
                else:
                    return wrap(result) if type(result) is _ndarray else _scalar(result)
        return otherwise(x)

    return function


def binary(ufunc: np.ufunc, op: Op, otherwise: Function) -> Function:
    cache = op._cache

    def function(x: Any, y: Any) -> Any:
        if _current().stack is None and (cache.get(_KEY) or is_open(op, ufunc)):
            if (
                type(x) is type(y) is Tensor
                and x._edge is x._base is x._owner is y._edge is y._base is y._owner is None  # type: ignore[comparison-overlap]
                and x._device is y._device is CPU
            ):
                a, b = x._buffer, y._buffer
            else:
                a, b = plain(x), plain(y)
            if a is not None and b is not None:
                try:
                    result = ufunc(a, b)
                except _ERRORS:
                    pass
                else:
                    return wrap(result) if type(result) is _ndarray else _scalar(result)
        return otherwise(x, y)

    return function


def in_place(ufunc: np.ufunc, op: Op, otherwise: Function) -> Function:
    cache = op._cache

    def function(x: Tensor, y: Any) -> Any:
        if _current().stack is None and (cache.get(_KEY) or is_open(op, ufunc)):
            a, b = plain(x), plain(y)
            if a is not None and b is not None and not x._readonly and a.flags.writeable:
                try:
                    ufunc(a, b, a)
                except BaseException as error:
                    _failed(ufunc, x, error)
                else:
                    bump_version(x)
                    return x
        return otherwise(x, y)

    return function


def write(ufunc: np.ufunc, op: Op, inputs: Any, out: Any, options: dict[str, Any]) -> bool:
    """Lets NumPy write `out` with no temporary. False if that is not for it to do."""
    if type(out) is not Tensor or out._readonly or out._scalar or not is_open(op, ufunc):
        return False
    arrays = []
    for value in (*inputs, out):
        if (array := plain(value)) is None:
            return False
        arrays.append(array)
    if not out._buffer.flags.writeable:
        return False
    try:
        ufunc(*arrays, **options)
    except BaseException as error:
        _failed(ufunc, out, error)
        return False
    bump_version(out)
    return True


def _failed(ufunc: np.ufunc, out: Tensor, error: BaseException) -> None:
    """Raises unless the call can be made again, as NumPy had not begun to write."""
    if isinstance(error, (TypeError, OverflowError)):
        return
    if type(error) is ValueError and ufunc is not np.power:  # That one checks as it goes.
        return
    bump_version(out)
    if type(error) is ValueError:
        raise ShapeError(f"{ufunc.__name__}: {error}") from None
    raise error
