"""What the user's code gets for `np.zeros`, `np.asarray` and their kind while a scope is open."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._C import for_others, leaves, map_leaves
from opreg._core import Tensor
from opreg._core.origins import ARRAY, SIZED, mark
from opreg._errors import OpregError
from opreg._symbolic import Sym, example, simplify
from opreg._symbolic.callers import is_called, is_compared, is_users, loads
from opreg.numpy._ordinary.arrays import on_numpy
from opreg.numpy._ordinary.memory import OpenArray, is_traced, with_tensors
from opreg.numpy._ordinary.scopes import MODULE_CLASS, Scope, scope_of
from opreg.numpy._protocols import FUNCTIONS

_SIZED = (
    *("arange", "empty", "eye", "full", "identity", "indices", "linspace", "logspace", "ones"),
    *("tri", "zeros"),
)
_CONVERSIONS = ("array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray")
# NumPy itself hands these a Tensor. Of plain arrays they make open ones.
_OTHERS = (
    *("copy", "diag", "empty_like", "fromfunction", "fromiter", "full_like", "geomspace"),
    *("meshgrid", "ones_like", "zeros_like"),
)
# Compiled code behind these names writes only a real ndarray, and asks no Tensor first.
_NEED_MEMORY = frozenset(
    (
        *("ctypes", "from_numpy", "memoryview", "permuted", "random", "readinto", "resize"),
        *("setflags", "shuffle", "standard_exponential", "standard_gamma", "standard_normal"),
        *("place", "writeable"),
    )
)
# They keep the address of an operand. Through a plain view of it, a later traced write is refused.
_ITERATORS = ("broadcast", "nditer", "nested_iters")
# NumPy would convert a list of Tensors, as in `np.mean(losses)`, and ask none of them first.
_OF_LISTS = (
    *("all", "amax", "amin", "any", "argmax", "argmin", "argsort", "average", "cumprod", "cumsum"),
    *("diff", "dot", "max", "mean", "median", "min", "nanmax", "nanmean", "nanmin", "nansum"),
    *("percentile", "prod", "quantile", "sort", "std", "sum", "var"),
)
_SCALARS = ("float16", "float32", "float64", "complex64", "complex128", "single", "double")
# These stay themselves for `isinstance`, `is` and every other use but a call.
_ONLY_CALLED = (*_ITERATORS, *_OF_LISTS, *_SCALARS, "ndarray")
_FIRST = ("a", "object")  # The names of a conversion's first parameter.
_KEEP_NO_ARRAY = (np.ndarray, np.generic, list, tuple, range, int, float, complex, Sym)

_NUMPYS = {name: vars(np)[name] for name in (*_SIZED, *_CONVERSIONS, *_OTHERS, *_ONLY_CALLED)}
_R, _C = np.r_, np.c_
_NUMBERS = (bool, int, float, complex)
_Maker = Callable[[Scope, str, Any, dict[str, Any]], Any]


def _numpys(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _OTHERS and args and type(args[0]) is Tensor:
        return _NUMPYS[name](*args, **kwargs)
    result = on_numpy(_NUMPYS[name], args, kwargs)
    is_recorded = scope.transform is not None and not scope.is_abstract
    if name.startswith("empty") and type(result) is OpenArray and is_recorded:
        result.fill(0)  # As good as any elements, and a graph need not hold them.
    return result


def _ours(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    origin = min([tensor._origin for tensor in leaves((args, kwargs), Tensor)], default=SIZED)
    scope.made_symbolic |= origin == SIZED
    result = (FUNCTIONS.get(_NUMPYS[name]) or getattr(xp, name))(*args, **kwargs)
    if args and result is args[0] and result._owner is not None and not result._origin:
        result = result[...]  # Of a Tensor NumPy makes an array, and `isinstance` can tell.
    return mark(result, max(origin, ARRAY))


def _sized(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(simplify, with_tensors((args, kwargs)), Sym)
    if is_traced((args, kwargs)) and "like" not in kwargs:
        return _ours(scope, name, args, kwargs)
    numbers = leaves((args, kwargs), Sym)
    can_pin = all(example(number) is not None for number in numbers)
    if numbers and "like" not in kwargs and not (scope.pins_sizes or (can_pin and _needs_memory())):
        try:
            return _ours(scope, name, args, kwargs)
        except (OpregError, TypeError):
            pass  # NumPy has more dtypes and options, for which it pins the sizes.
    return _numpys(scope, name, args, kwargs)


def _needs_memory() -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return not _NEED_MEMORY.isdisjoint(frame.f_code.co_names)


def _converted(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    has_no_value = any(example(number) is None for number in leaves((args, kwargs), Sym))
    if not (is_traced((args, kwargs)) or has_no_value) or "like" in kwargs:
        if name != "array" and args and not isinstance(args[0], _KEEP_NO_ARRAY):
            return _NUMPYS[name](*args, **kwargs)  # It may be an array that the argument keeps.
        return _numpys(scope, name, args, kwargs)
    args = (*[kwargs[key] for key in _FIRST if key in kwargs], *args)
    options = {key: value for key, value in kwargs.items() if key not in (*_FIRST, "subok")}
    if isinstance(mode := options.get("copy"), enum.Enum):  # `np._CopyMode`, as libraries pass it.
        options["copy"] = {"ALWAYS": True, "NEVER": False}.get(mode.name)
    inner = with_tensors(args)
    result = _ours(scope, name, inner, options)
    return args[0] if result is inner[0] else result


def _constructed(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) > 2 or kwargs.keys() - {"shape", "dtype", "order"}:
        return on_numpy(_NUMPYS[name], args, kwargs)
    return _sized(scope, "empty", args, kwargs)


def _of_lists(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def joined(value: Any) -> Any:
        is_list = type(value) in (list, tuple) and is_traced(value)
        return _converted(scope, "asarray", (value,), {}) if is_list else value

    count = 2 if name == "dot" else 1
    return _NUMPYS[name](*map(joined, args[:count]), *args[count:], **kwargs)


def _scalar(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs or not is_traced(args):
        return _NUMPYS[name](*args, **kwargs)
    array = _converted(scope, "asarray", (args[0], _NUMPYS[name]), {})
    return array if array.shape else mark(array[()], ARRAY)


class Factory:
    """Called after its scope or in a kernel, it is NumPy's function, which it also equals."""

    def __init__(self, name: str, make: _Maker) -> None:
        self._make = make
        functools.update_wrapper(self, _NUMPYS[name], updated=())
        self.__name__, self.numpys = name, _NUMPYS[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := scope_of(sys._getframe(1))) is None:
            return self.numpys(*args, **kwargs)
        return self._make(scope, self.__name__, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.numpys

    def __hash__(self) -> int:
        return hash(self.numpys)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.numpys,), 0)

    def __repr__(self) -> str:
        return repr(self.numpys)


class _Grid:
    """`np.mgrid`, `np.ogrid`, `np.r_` or `np.c_`. They pin symbolic sizes."""

    def __init__(self, numpys: Any) -> None:
        self._numpys = numpys

    def __getitem__(self, key: Any) -> Any:
        key = map_leaves(lambda number: np.asarray(number).item(), key, Sym)
        items = key if type(key) is tuple else (key,)
        joins = self._numpys is _R or self._numpys is _C
        if joins and is_traced(items) and not any(type(item) is str for item in items):
            return self._joined(with_tensors(items))
        return on_numpy(self._numpys.__getitem__, (key,), {})

    def _joined(self, items: tuple[Any, ...]) -> Tensor:
        items = tuple(_R[item] if type(item) is slice else item for item in items)
        parts = [xp.asarray(item) for item in items]
        pairs = zip(items, parts, strict=True)
        dtype = np.result_type(*[x if type(x) in _NUMBERS else part.dtype for x, part in pairs])
        is_rows = self._numpys is _R
        parts = [
            xp.atleast_1d(part) if is_rows or part.ndim > 1 else part.reshape(-1, 1)
            for part in parts
        ]
        result = xp.concatenate(parts, 0 if is_rows else -1, dtype=dtype, casting="unsafe")
        return mark(result, ARRAY)  # type: ignore[no-any-return]


def _property(name: str, ours: Any) -> property:
    names, numpys = vars(np), vars(np)[name]

    def read(module: Any) -> Any:
        found = names[name]
        is_ours = found is numpys and is_users(frame := sys._getframe(1))
        if not is_ours or (scope := scope_of(frame)) is None:
            return found
        at = frame.f_code, frame.f_lasti
        if not loads(*at, name):
            return found
        if not is_called(*at) and type(ours) is Factory:
            if name in _ONLY_CALLED or is_compared(*at):
                return found
            if scope.transform is not None:
                scope.transform.new_object_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return ours

    get = functools.partial(for_others, numpys, read)
    return property(get, lambda _, new: names.update({name: new}), lambda _: names.pop(name))


_STAND_INS = {
    **{name: Factory(name, _sized) for name in _SIZED},
    **{name: Factory(name, _converted) for name in _CONVERSIONS},
    **{name: Factory(name, _numpys) for name in (*_OTHERS, *_ITERATORS)},
    **{name: Factory(name, _of_lists) for name in _OF_LISTS},
    **{name: Factory(name, _scalar) for name in _SCALARS},
    **{name: _Grid(vars(np)[name]) for name in ("mgrid", "ogrid", "r_", "c_")},
    "ndarray": Factory("ndarray", _constructed),
}
NumPyInScope = type(
    "module",
    (MODULE_CLASS,),
    {
        **{name: _property(name, ours) for name, ours in _STAND_INS.items()},
        # From Python 3.14, warm code reads the dict of any object with a module's own look-up.
        "__getattribute__": object.__getattribute__,
        "__getattr__": MODULE_CLASS.__getattribute__,
    },
)
