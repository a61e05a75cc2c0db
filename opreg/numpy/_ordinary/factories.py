"""What the user's code gets for `np.zeros`, `np.asarray` and their kind while a scope is open."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._C import leaves, map_leaves
from opreg._core import Tensor
from opreg._core.origins import ARRAY, SIZED, mark
from opreg._errors import OpregError
from opreg._symbolic import Sym, example, simplify
from opreg._symbolic.callers import is_users
from opreg.numpy import _creation
from opreg.numpy._conversion import asarray
from opreg.numpy._dtypes import NUMBERS
from opreg.numpy._joining import concatenate
from opreg.numpy._manipulation import atleast_1d
from opreg.numpy._ordinary.arrays import on_numpy
from opreg.numpy._ordinary.memory import OpenArray, is_traced, with_tensors
from opreg.numpy._ordinary.scopes import Scope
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
_SCALARS = (
    *("bool", "bool_", "complex64", "complex128", "double"),
    *("float16", "float32", "float64", "single"),
)
# These stay themselves for `isinstance`, `is` and every other use but a call.
ONLY_CALLED = (*_ITERATORS, *_OF_LISTS, *_SCALARS, "ndarray")
_FIRST = ("a", "object")  # The names of a conversion's first parameter.
_KEEP_NO_ARRAY = (np.ndarray, np.generic, list, tuple, range, int, float, complex, Sym)

_NUMPYS = {name: vars(np)[name] for name in (*_SIZED, *_CONVERSIONS, *_OTHERS, *ONLY_CALLED)}
_R, _C = np.r_, np.c_
Maker = Callable[[Scope, str, Any, dict[str, Any]], Any]


def _numpys(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _OTHERS and args and type(args[0]) is Tensor:
        return _NUMPYS[name](*args, **kwargs)
    result = on_numpy(_NUMPYS[name], args, kwargs)
    is_recorded = scope.tracer is not None and not scope.is_abstract
    if name.startswith("empty") and type(result) is OpenArray and is_recorded:
        result.fill(0)  # As good as any elements, and a graph need not hold them.
    return result


def _ours(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    origin = min([tensor._origin for tensor in leaves((args, kwargs), Tensor)], default=SIZED)
    scope.made_symbolic |= origin == SIZED
    result = (FUNCTIONS.get(_NUMPYS[name]) or getattr(_creation, name))(*args, **kwargs)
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


def _lacks_data(nest: Any) -> bool:
    return is_traced(nest) or any(example(number) is None for number in leaves(nest, Sym))


def _converted(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _lacks_data((args, kwargs)) or "like" in kwargs:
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
        is_list = type(value) in (list, tuple) and _lacks_data(value)
        return _converted(scope, "asarray", (value,), {}) if is_list else value

    count = 2 if name == "dot" else 1
    return _NUMPYS[name](*map(joined, args[:count]), *args[count:], **kwargs)


def _scalar(scope: Scope, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs or not _lacks_data(args):
        return _NUMPYS[name](*args, **kwargs)
    array = _converted(scope, "asarray", (args[0], _NUMPYS[name]), {})
    return array if array.shape else mark(array[()], ARRAY)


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
        parts = [asarray(item) for item in items]
        pairs = zip(items, parts, strict=True)
        dtype = np.result_type(*[x if type(x) in NUMBERS else part.dtype for x, part in pairs])
        is_rows = self._numpys is _R
        parts = [
            atleast_1d(part) if is_rows or part.ndim > 1 else part.reshape(-1, 1) for part in parts
        ]
        result = concatenate(parts, 0 if is_rows else -1, dtype=dtype, casting="unsafe")
        return mark(result, ARRAY)  # type: ignore[no-any-return]


MAKERS: dict[str, Maker] = {
    **dict.fromkeys(_SIZED, _sized),
    **dict.fromkeys(_CONVERSIONS, _converted),
    **dict.fromkeys((*_OTHERS, *_ITERATORS), _numpys),
    **dict.fromkeys(_OF_LISTS, _of_lists),
    **dict.fromkeys(_SCALARS, _scalar),
    "ndarray": _constructed,
}
GRIDS = {name: _Grid(vars(np)[name]) for name in ("mgrid", "ogrid", "r_", "c_")}
