"""The operators and NumPy methods of `Tensor`. Each hands its work to `opreg.numpy`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opreg._C import unwatched_method
from opreg._core import hooks
from opreg._core.origins import apparent_class, data_of, follow, inherit, plain_class, text_of
from opreg._errors import ConversionError, UnsupportedError
from opreg._symbolic.callers import is_users

if TYPE_CHECKING:
    from opreg._core.tensor import Tensor

_Operator: TypeAlias = "Callable[[Any, Any], Tensor]"
_Method: TypeAlias = "Callable[..., Tensor]"

_NUMPYS_NAMES = {"to_dlpack": "__dlpack__"}
_USE_NUMPY = "Take it from numpy(), outside any capture."


def _operator(ufunc: np.ufunc, reflected: bool = False) -> _Operator:
    operators = hooks.operators

    def forward(self: Any, other: Any) -> Any:
        result = operators[ufunc](self, other)
        return inherit(result, self, other) if self._origin else result

    def backward(self: Any, other: Any) -> Any:
        result = operators[ufunc](other, self)
        return inherit(result, self, other) if self._origin else result

    return unwatched_method(backward if reflected else forward)


def _unary(ufunc: np.ufunc) -> Callable[[Any], Tensor]:
    def method(self: Any) -> Any:
        result = hooks.ufuncs[ufunc](self)
        return inherit(result, self) if self._origin else result

    return unwatched_method(method)


def _operators(ufunc: np.ufunc) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Any, other: Any) -> Any:
        # A scalar is immutable, so Python falls back on the plain form and rebinds the name.
        return NotImplemented if self._scalar else hooks.in_place[ufunc](self, other)

    return _operator(ufunc), _operator(ufunc, reflected=True), unwatched_method(in_place)


def _method(name: str, module: str | None = None) -> Callable[..., Any]:
    """The function of that name, whose further parameters are those of ndarray's method."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        holder = hooks.xp if module is None else getattr(hooks.xp, module)
        if self._owner is None:
            return getattr(holder, name)(self, *args, **kwargs)
        return follow(getattr(holder, name), numpys, (self, *args), kwargs)

    def numpys(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, _NUMPYS_NAMES.get(name, name))(*args, **kwargs)

    method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    method.__doc__ = f"As `numpy.ndarray.{name}`."
    return method


def _refused(name: str, cure: str) -> Any:
    def refuse(self: Any) -> Any:
        if (data := data_of(self)) is not self:
            return getattr(data, name)
        # For an array `hasattr` would give True, so it must not give False.
        stands_for_array = is_users(sys._getframe(1)) and plain_class(self)
        error = UnsupportedError if stands_for_array else NoSuchMember
        raise error(f"A Tensor does not have ndarray's `{name}`. {cure}")

    return property(refuse)


class NoSuchMember(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` gives False."""


class ArrayMethods:
    """The part of `Tensor` that follows `np.ndarray`."""

    __slots__ = ()

    if TYPE_CHECKING:
        _origin: int
        _owner: Any

        @property
        def shape(self) -> tuple[Any, ...]: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__: Callable[[Any, Any], Any] = _operator(np.divmod)
    __rdivmod__: Callable[[Any, Any], Any] = _operator(np.divmod, reflected=True)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    # As for ndarray. A scalar that hashed by identity would silently miss in a dict.
    __hash__ = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return text_of(self) if self._origin and self._owner is not None else repr(self)

    def _refuse_setting(self, name: str) -> None:
        raise NoSuchMember(
            f"A Tensor's `{name}` cannot be set. Use x = x.reshape(shape), or x = x.view(dtype)."
        )

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            return apparent_class(self, sys._getframe(1))

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.shape:
            raise ConversionError("round() takes a scalar. For an array, use np.round.")
        if ndigits is None:
            return round(self.item())  # type: ignore[attr-defined]
        return inherit(hooks.xp.round(self, ndigits), self)

    @unwatched_method
    def __getitem__(self, key: Any) -> Tensor:
        if self._owner is None:
            return hooks.xp._indexing.getitem(self, key)  # type: ignore[no-any-return]
        return follow(hooks.xp._indexing.getitem, operator.getitem, (self, key), {})  # type: ignore[no-any-return]

    @unwatched_method
    def __setitem__(self, key: Any, value: Any) -> None:
        hooks.xp._indexing.setitem(self, key, value)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise ConversionError("A 0-d Tensor cannot be iterated over.")
        return self._rows()

    def _rows(self) -> Iterator[Tensor]:
        # Lazy, so that `np.iterable(x)` does not pin a symbolic length.
        for i in range(self.shape[0]):
            data = data_of(self) if len(self.shape) == 1 else self
            yield inherit(self[i], self) if data is self else data[i]

    def __contains__(self, value: Any) -> bool:
        return bool(hooks.xp.any(self == value))

    @unwatched_method
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if not kwargs and method == "__call__" and (function := hooks.ufuncs.get(ufunc)):
            result = function(*inputs)
            return inherit(result, self, inputs[-1]) if self._origin else result

        def ours(*inputs: Any, **kwargs: Any) -> Any:
            return hooks.xp._ufunc_calls.array_ufunc(ufunc, method, inputs, kwargs)

        if self._owner is None:
            return ours(*inputs, **kwargs)
        return follow(ours, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        array_function = hooks.xp._protocols.array_function
        if self._owner is None:
            return array_function(self, function, types, args, kwargs)

        def ours(*args: Any, **kwargs: Any) -> Any:
            return array_function(self, function, types, args, kwargs)

        return follow(ours, function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        hooks.xp._inspection.check_api_version(api_version)
        if self._origin and self._owner is not None:
            self._owner.gave_namespace = True
        return hooks.xp

    __dlpack__: Callable[..., Any] = _method("to_dlpack", "_members")
    __dlpack_device__: Callable[..., tuple[int, int]] = _method("dlpack_device", "_members")

    @property
    def T(self) -> Tensor:
        """The view with the axes reversed."""
        return inherit(hooks.xp.transpose(self), self)  # type: ignore[no-any-return]

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return inherit(hooks.xp.matrix_transpose(self), self)  # type: ignore[no-any-return]

    @property
    def real(self) -> Tensor:
        return inherit(hooks.xp.real(self), self)  # type: ignore[no-any-return]

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        return inherit(hooks.xp.imag(self), self)  # type: ignore[no-any-return]

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize  # type: ignore[attr-defined]

    @property
    def flags(self) -> Any:
        """As ndarray's, but with only `c_contiguous` and `f_contiguous`."""
        return hooks.xp._members.Flags(self)

    @property
    def flat(self) -> Any:
        """The elements in C order, to index, assign to and iterate over."""
        return hooks.xp._members.Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    all: _Method = _method("all")
    any: _Method = _method("any")
    argmax: _Method = _method("argmax")
    argmin: _Method = _method("argmin")
    argpartition: _Method = _method("argpartition")
    argsort: _Method = _method("argsort", "_members")
    choose: _Method = _method("choose")
    cumprod: _Method = _method("cumprod")
    cumsum: _Method = _method("cumsum")
    diagonal: _Method = _method("diagonal")
    dot: _Method = _method("dot")
    max: _Method = _method("max")
    mean: _Method = _method("mean")
    min: _Method = _method("min")
    nonzero: Callable[..., tuple[Tensor, ...]] = _method("nonzero")
    prod: _Method = _method("prod")
    put: Callable[..., None] = _method("put")
    ravel: _Method = _method("ravel")
    repeat: _Method = _method("repeat")
    round: _Method = _method("round")
    searchsorted: _Method = _method("searchsorted")
    squeeze: _Method = _method("squeeze")
    std: _Method = _method("std")
    sum: _Method = _method("sum")
    swapaxes: _Method = _method("swapaxes")
    take: _Method = _method("take")
    trace: _Method = _method("trace")
    var: _Method = _method("var")

    # These differ from the function of the same name, or have none.
    astype: _Method = _method("astype", "_members")
    clip: _Method = _method("clip", "_members")
    compress: _Method = _method("compress", "_members")
    conj: _Method = _method("conjugate", "_members")
    conjugate: _Method = _method("conjugate", "_members")
    copy: _Method = _method("copy", "_members")
    fill: Callable[..., None] = _method("fill", "_members")
    flatten: _Method = _method("flatten", "_members")
    partition: Callable[..., None] = _method("partition", "_members")
    reshape: _Method = _method("reshape", "_members")
    sort: Callable[..., None] = _method("sort", "_members")
    to_device: _Method = _method("to_device", "_members")
    tobytes: Callable[..., bytes] = _method("tobytes", "_members")
    transpose: _Method = _method("transpose", "_members")
    view: _Method = _method("view", "_members")

    base = _refused("base", "np.shares_memory tells whether two real Tensors overlap.")
    byteswap = _refused("byteswap", "Use astype() with a dtype of the other byte order.")
    resize = _refused("resize", "Use reshape(), or np.pad.")
    ctypes, data = _refused("ctypes", _USE_NUMPY), _refused("data", _USE_NUMPY)
    dump, dumps = _refused("dump", _USE_NUMPY), _refused("dumps", _USE_NUMPY)
    getfield, tofile = _refused("getfield", _USE_NUMPY), _refused("tofile", _USE_NUMPY)
    setflags = _refused("setflags", "Leave the call out: a Tensor has no flags to set.")
