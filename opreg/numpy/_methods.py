"""The operators and NumPy methods of `Tensor`. Each hands its work to `opreg.numpy`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from opreg._C import unwatched_method
from opreg._core import Device
from opreg._core.describe import describe
from opreg._core.memory.layout import strides_of
from opreg._core.origins import data_of, follow, inherit, text_of, untraced_class
from opreg._core.stack import grad_enabled, setting
from opreg._core.tensor import Tensor, host_array, install_members, is_taped
from opreg._core.wrong_arrays import torch_function_refusal
from opreg._errors import ConversionError, ShapeError, UnsupportedError
from opreg._ops import basics, views
from opreg._symbolic.callers import is_users, tests_identity
from opreg.numpy import (
    _creation,
    _cumulative,
    _diagonals,
    _elementwise,
    _indexing,
    _inspection,
    _manipulation,
    _members,
    _products,
    _protocols,
    _reductions,
    _repeating,
    _selection,
    _sorting,
    _statistics,
)
from opreg.numpy._members import NoSuchMember
from opreg.numpy._operators import IN_PLACE, OPERATORS
from opreg.numpy._pointwise import LEAN_UFUNCS
from opreg.numpy._ufunc_protocol import array_ufunc

_Operator: TypeAlias = "Callable[[Any, Any], Tensor]"
_Method: TypeAlias = "Callable[..., Tensor]"

_NUMPYS_NAMES = {"to_dlpack": "__dlpack__"}
_USE_NUMPY = "Take it from numpy(), outside any capture."


def _operator(ufunc: np.ufunc, reflected: bool = False) -> _Operator:
    function = OPERATORS[ufunc]

    def forward(self: Any, other: Any) -> Any:
        result = function(self, other)
        return inherit(result, self, other) if self._origin else result

    def backward(self: Any, other: Any) -> Any:
        result = function(other, self)
        return inherit(result, self, other) if self._origin else result

    return unwatched_method(backward if reflected else forward)


def _unary(ufunc: np.ufunc) -> Callable[[Any], Tensor]:
    def method(self: Any) -> Any:
        result = LEAN_UFUNCS[ufunc](self)
        return inherit(result, self) if self._origin else result

    return unwatched_method(method)


def _all_forms(ufunc: np.ufunc) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Any, other: Any) -> Any:
        # A scalar is immutable, so Python falls back on the plain form and rebinds the name.
        return NotImplemented if self._scalar else IN_PLACE[ufunc](self, other)

    return _operator(ufunc), _operator(ufunc, reflected=True), unwatched_method(in_place)


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The further parameters of `function` are those of ndarray's method `name`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._owner is None:
            return function(self, *args, **kwargs)
        return follow(function, numpys, (self, *args), kwargs)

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
        stands_for_array = is_users(sys._getframe(1)) and untraced_class(self)
        error = UnsupportedError if stands_for_array else NoSuchMember
        raise error(f"A Tensor does not have ndarray's `{name}`. {cure}")

    return property(refuse)


class ArrayMethods:
    """Members of `Tensor`, which this module installs. Only to a type checker is it a base."""

    if TYPE_CHECKING:
        _origin: int
        _owner: Any

        @property
        def shape(self) -> tuple[Any, ...]: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...

    __add__, __radd__, __iadd__ = _all_forms(np.add)
    __sub__, __rsub__, __isub__ = _all_forms(np.subtract)
    __mul__, __rmul__, __imul__ = _all_forms(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _all_forms(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_forms(np.floor_divide)
    __mod__, __rmod__, __imod__ = _all_forms(np.remainder)
    __pow__, __rpow__, __ipow__ = _all_forms(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _all_forms(np.matmul)
    __and__, __rand__, __iand__ = _all_forms(np.bitwise_and)
    __or__, __ror__, __ior__ = _all_forms(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _all_forms(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _all_forms(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _all_forms(np.right_shift)
    __divmod__: Callable[[Any, Any], Any] = _operator(np.divmod)
    __rdivmod__: Callable[[Any, Any], Any] = _operator(np.divmod, reflected=True)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]

    def __str__(self) -> str:
        return text_of(self) if self._origin and self._owner is not None else repr(self)

    def _refuse_setting(self, name: str) -> None:
        raise NoSuchMember(
            f"A Tensor's `{name}` cannot be set. Use x = x.reshape(shape), or x = x.view(dtype)."
        )

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    @property
    def strides(self: Any) -> tuple[int, ...]:
        """The strides in bytes. Under capture, asking for them guards the inputs' layouts."""
        return strides_of(self)

    @strides.setter
    def strides(self: Any, value: Any) -> None:
        self._refuse_setting("strides")

    def detach(self: Any) -> Tensor:
        """A view of the same data, through which no gradient flows."""
        return views.detach(self)

    def to(self: Any, device: Device | str) -> Tensor:
        """This Tensor if it is on `device`, else a copy there."""
        return basics.to_device(self, device if isinstance(device, Device) else Device(device))

    def item(self: Any, *index: Any) -> Any:
        """One element as a Python number. It is symbolic if the Tensor has no data yet."""
        if len(index) == 1 and not isinstance(index[0], tuple):
            return _manipulation.reshape(self, -1)[index[0]].item()
        if index:
            return _creation.asarray(self)[index if len(index) > 1 else index[0]].item()
        real = self._real()
        if real is None:
            is_tested = self.dtype.kind == "b" and tests_identity(sys._getframe(1))
            return bool(self) if is_tested else basics.item(self)
        if real.size != 1:
            raise ShapeError(f"item() needs exactly one element, but this is {describe(self)}")
        return host_array(real).item()

    def tolist(self: Any) -> Any:
        """The elements as nested lists of Python numbers, symbolic if there is no data yet.

        Elements that need a gradient stay scalar Tensors, since a number cannot carry one.
        """
        real = self._real()
        if is_taped(self) and self.shape:
            return TapedList(self if self.ndim == 1 else (row.tolist() for row in self))
        if is_taped(self):
            return self[()]
        if real is not None:
            return host_array(real).tolist()
        if not self.shape:
            return self.item()
        return [_creation.asarray(self)[i].tolist() for i in range(len(self))]

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.shape:
            raise ConversionError("round() takes a scalar. For an array, use np.round.")
        if ndigits is None:
            return round(self.item())
        return inherit(_elementwise.round(self, ndigits), self)

    @unwatched_method
    def __getitem__(self: Any, key: Any) -> Tensor:
        if self._owner is None:
            return _indexing.getitem(self, key)
        return follow(_indexing.getitem, operator.getitem, (self, key), {})  # type: ignore[no-any-return]

    @unwatched_method
    def __setitem__(self: Any, key: Any, value: Any) -> None:
        _indexing.setitem(self, key, value)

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
        return bool(_reductions.any(self == value))

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """Or PyTorch would say that its argument "must be Tensor, not Tensor"."""
        raise UnsupportedError(torch_function_refusal(function))

    @unwatched_method
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if not kwargs and method == "__call__" and (function := LEAN_UFUNCS.get(ufunc)):
            result = function(*inputs)
            return inherit(result, self, inputs[-1]) if self._origin else result

        def ours(*inputs: Any, **kwargs: Any) -> Any:
            return array_ufunc(ufunc, method, inputs, kwargs)

        if self._owner is None:
            return ours(*inputs, **kwargs)
        return follow(ours, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        array_function = _protocols.array_function
        if self._owner is None:
            return array_function(self, function, types, args, kwargs)

        def ours(*args: Any, **kwargs: Any) -> Any:
            return array_function(self, function, types, args, kwargs)

        return follow(ours, function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        _inspection.check_api_version(api_version)
        if self._origin and self._owner is not None:
            self._owner.gave_namespace = True
        return sys.modules[__package__]

    __dlpack__: Callable[..., Any] = _method("to_dlpack", _members.to_dlpack)
    __dlpack_device__: Callable[..., tuple[int, int]] = _method(
        "dlpack_device", _members.dlpack_device
    )

    @property
    def T(self) -> Tensor:
        """The view with the axes reversed."""
        return inherit(_manipulation.transpose(self), self)  # type: ignore[no-any-return]

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return inherit(_manipulation.matrix_transpose(self), self)  # type: ignore[no-any-return]

    @property
    def real(self) -> Tensor:
        return inherit(_manipulation.real(self), self)  # type: ignore[no-any-return]

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        return inherit(_manipulation.imag(self), self)  # type: ignore[no-any-return]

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
    def flags(self: Any) -> Any:
        """As ndarray's, but with only `c_contiguous` and `f_contiguous`."""
        return _members.Flags(self)

    @property
    def flat(self: Any) -> Any:
        """The elements in C order, to index, assign to and iterate over."""
        return _members.Flat(self)

    @flat.setter
    def flat(self: Any, value: Any) -> None:
        self.flat[:] = value

    all: _Method = _method("all", _reductions.all)
    any: _Method = _method("any", _reductions.any)
    argmax: _Method = _method("argmax", _reductions.argmax)
    argmin: _Method = _method("argmin", _reductions.argmin)
    argpartition: _Method = _method("argpartition", _sorting.argpartition)
    argsort: _Method = _method("argsort", _members.argsort)
    choose: _Method = _method("choose", _selection.choose)
    cumprod: _Method = _method("cumprod", _cumulative.cumprod)
    cumsum: _Method = _method("cumsum", _cumulative.cumsum)
    diagonal: _Method = _method("diagonal", _diagonals.diagonal)
    dot: _Method = _method("dot", _products.dot)
    max: _Method = _method("max", _reductions.max)
    mean: _Method = _method("mean", _statistics.mean)
    min: _Method = _method("min", _reductions.min)
    nonzero: Callable[..., tuple[Tensor, ...]] = _method("nonzero", _selection.nonzero)
    prod: _Method = _method("prod", _reductions.prod)
    put: Callable[..., None] = _method("put", _selection.put)
    ravel: _Method = _method("ravel", _manipulation.ravel)
    repeat: _Method = _method("repeat", _repeating.repeat)
    round: _Method = _method("round", _elementwise.round)
    searchsorted: _Method = _method("searchsorted", _sorting.searchsorted)
    squeeze: _Method = _method("squeeze", _manipulation.squeeze)
    std: _Method = _method("std", _statistics.std)
    sum: _Method = _method("sum", _reductions.sum)
    swapaxes: _Method = _method("swapaxes", _manipulation.swapaxes)
    take: _Method = _method("take", _selection.take)
    trace: _Method = _method("trace", _products.trace)
    var: _Method = _method("var", _statistics.var)

    # These differ from the function of the same name, or have none.
    astype: _Method = _method("astype", _members.astype)
    clip: _Method = _method("clip", _members.clip)
    compress: _Method = _method("compress", _members.compress)
    conj: _Method = _method("conjugate", _members.conjugate)
    conjugate: _Method = _method("conjugate", _members.conjugate)
    copy: _Method = _method("copy", _members.copy)
    fill: Callable[..., None] = _method("fill", _members.fill)
    flatten: _Method = _method("flatten", _members.flatten)
    partition: Callable[..., None] = _method("partition", _members.partition)
    reshape: _Method = _method("reshape", _members.reshape)
    sort: Callable[..., None] = _method("sort", _members.sort)
    to_device: _Method = _method("to_device", _members.to_device)
    tobytes: Callable[..., bytes] = _method("tobytes", _members.tobytes)
    transpose: _Method = _method("transpose", _members.transpose)
    view: _Method = _method("view", _members.view)

    base = _refused("base", "np.shares_memory tells whether two real Tensors overlap.")
    byteswap = _refused("byteswap", "Use astype() with a dtype of the other byte order.")
    resize = _refused("resize", "Use reshape(), or np.pad.")
    ctypes, data = _refused("ctypes", _USE_NUMPY), _refused("data", _USE_NUMPY)
    dump, dumps = _refused("dump", _USE_NUMPY), _refused("dumps", _USE_NUMPY)
    getfield, tofile = _refused("getfield", _USE_NUMPY), _refused("tofile", _USE_NUMPY)
    setflags = _refused("setflags", "Leave the call out: a Tensor has no flags to set.")


class TapedList(list[Any]):
    """What `tolist` gives where a gradient is needed. It prints and compares as its numbers do."""

    def _numbers(self) -> list[Any]:
        with setting(grad_enabled, False):
            return [item.tolist() if type(item) is Tensor else item for item in self]

    def __repr__(self) -> str:
        return repr(self._numbers())

    def __eq__(self, other: object) -> bool:
        return self._numbers() == other

    def __ne__(self, other: object) -> bool:
        return self._numbers() != other


install_members(ArrayMethods)
