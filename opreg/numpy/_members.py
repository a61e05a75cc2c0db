"""The methods of a Tensor that are not just the function of the same name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg._core import CPU, Tensor, as_scalar, hooks
from opreg._core.device import dlpack_code
from opreg._core.memory.layout import is_contiguous
from opreg._core.origins import mark
from opreg._errors import CallError, ShapeError, UnsupportedError
from opreg._ops import basics, views
from opreg._ops.shapes import normalize_axis
from opreg._ops.writes import assign
from opreg.numpy import _arithmetic, _elementwise, _manipulation, _selection, _sorting
from opreg.numpy._conversion import as_order, converted
from opreg.numpy._dtypes import as_dtype, check_cast
from opreg.numpy._manipulation import ravel
from opreg.numpy._operands import count_up
from opreg.numpy._protocols import refuse_options
from opreg.numpy._releases import is_own_conjugate
from opreg.numpy._scalar_casts import checked
from opreg.numpy._selection import put
from opreg.numpy._sorting import numpy_argsort


def _like(x: Tensor, fresh: Tensor) -> Tensor:
    return as_scalar(fresh) if x._scalar else fresh


def _kept(x: Tensor) -> Tensor:
    """What to read in place of an `x` that is about to be written: a backward pass needs it."""
    return basics.copy(x, "K") if x.requires_grad else x


def astype(
    x: Tensor,
    dtype: Any,
    order: Any = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    dtype = as_dtype(dtype)
    if casting != "unsafe":
        check_cast(x.dtype, dtype, casting)
    return _like(x, converted(x, dtype, as_order(order), bool(copy) or None, None))


def clip(x: Tensor, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
    return _elementwise.clip(x, min, max, out, **options)


def compress(x: Tensor, condition: Any, *args: Any, **kwargs: Any) -> Any:
    return _selection.compress(condition, x, *args, **kwargs)


def conjugate(x: Tensor) -> Any:
    # Unlike the ufunc, the method gives a real array itself.
    return x if is_own_conjugate(x.dtype) else _arithmetic.conjugate(x)


def copy(x: Tensor, order: Any = "C") -> Tensor:
    return _like(x, basics.copy(x, as_order(order, "C")))


def fill(x: Tensor, value: Any) -> None:
    if np.ndim(value) if not isinstance(value, Tensor) else value.ndim:
        raise ShapeError("fill takes one value. To write an array, assign to x[...].")
    x[...] = value


def flatten(x: Tensor, order: Any = "C") -> Tensor:
    if as_order(order, "C") == "C":
        return views.reshape(basics.copy(x), [x.size])
    return basics.copy(ravel(x, order))


def partition(x: Tensor, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
    assign(x, _sorting.partition(_kept(x), kth, normalize_axis(axis, x.ndim), *args, **kwargs))


def reshape(x: Tensor, *shape: Any, **options: Any) -> Any:
    if not shape:
        raise CallError("reshape needs a shape.")
    return _manipulation.reshape(x, shape[0] if len(shape) == 1 else shape, **options)


def argsort(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return numpy_argsort(x, *args, **kwargs)


def sort(x: Tensor, axis: int = -1, *args: Any, **kwargs: Any) -> None:
    assign(x, _sorting.sort(_kept(x), normalize_axis(axis, x.ndim), *args, **kwargs))


def transpose(x: Tensor, *axes: Any) -> Any:
    return _manipulation.transpose(x, (axes[0] if len(axes) == 1 else axes) if axes else None)


def view(x: Tensor, dtype: Any = None) -> Tensor:
    result = x[...] if dtype is None else views.view_dtype(x, as_dtype(dtype))
    return as_scalar(basics.copy(result)) if x._scalar else result


def to_device(x: Tensor, device: Any, /, *, stream: Any = None) -> Tensor:
    refuse_options("to_device", stream=stream)
    return x.to(device)


def tobytes(x: Tensor, order: Any = "C") -> bytes:
    return x._to_array(allow_transfer=True, shares=False).tobytes(order)


def to_dlpack(x: Tensor, **options: Any) -> Any:
    """Exports the data, which is refused wherever a bare array would be."""
    real = None if x.device is CPU or x.requires_grad else x._real()
    if real is not None and hasattr(buffer := hooks.driver.buffer_of(real), "__dlpack__"):
        return buffer.__dlpack__(**options)
    return np.asarray(x).__dlpack__(**options)


def dlpack_device(x: Tensor) -> tuple[int, int]:
    return dlpack_code(x.device), x.device.index


class Flags:
    """What `flags` gives: the order in memory. Under capture, asking for it guards layouts."""

    __slots__ = ("_x",)

    def __init__(self, x: Tensor) -> None:
        self._x = x

    @property
    def c_contiguous(self) -> bool:
        return is_contiguous(self._x)

    @property
    def f_contiguous(self) -> bool:
        return is_contiguous(self._x.T)

    contiguous, fortran = c_contiguous, f_contiguous

    def __getitem__(self, key: str) -> Any:
        return getattr(self, {"C": "contiguous", "F": "fortran"}.get(key, key.lower()))

    def __getattr__(self, name: str) -> Any:
        raise NoSuchMember(f"A Tensor's flags tell only its order in memory, and not `{name}`.")


class Flat:
    """What `flat` gives: the elements in C order, to index, assign to and iterate over."""

    __slots__ = ("_x",)

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __len__(self) -> int:
        return int(self._x.size)

    def __iter__(self) -> Iterator[Tensor]:
        places = np.ndindex(tuple(map(int, self._x.shape)))
        return (mark(self._x[at], self._x._origin) for at in places)

    def __getitem__(self, key: Any) -> Tensor:
        return mark(copy(ravel(self._x)[key]), self._x._origin)  # type: ignore[no-any-return]

    def __setitem__(self, key: Any, value: Any) -> None:
        places = count_up(self._x, self._x.size)[key]
        put(self._x, places, value if places.ndim else checked(value, self._x.dtype))

    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __ne__(self, other: object) -> Any:
        return self[:] != other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self[:].__array__(dtype)


class NoSuchMember(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` gives False."""
