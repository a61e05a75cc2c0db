"""The members of the two classes that "Open arrays" in memory.py describes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._C import leaves, map_leaves, set_foreign_handler
from opreg._core import Op, Tensor
from opreg._core.origins import ARRAY, apparent_class, mark, untraced_class
from opreg._core.results import wrap_bare
from opreg._core.schema_info import info_of
from opreg._core.stack import current_tracer
from opreg._symbolic.callers import asks_class_for_user, is_indexed, is_probe, is_users
from opreg.numpy._conversion import asarray
from opreg.numpy._methods import ArrayMethods
from opreg.numpy._ordinary import memory
from opreg.numpy._ordinary.memory import OpenArray, TracedArray, tensor_behind, with_tensors
from opreg.numpy._protocols import FUNCTIONS

_IN_PLACE = [
    name
    for name in vars(ArrayMethods)
    if name[:3] == "__i" and f"__r{name[3:]}" in vars(ArrayMethods)
]
_WRITE_SELF = ("__setitem__", "fill", "put", *_IN_PLACE)
# These act on the array object itself, or give out no array.
_INHERITED = ("resize", "setflags", "item", "tolist")
_SPECIAL = (
    *("__getitem__", "__setitem__", "__copy__", "__deepcopy__", "__dlpack__"),
    *("__reduce__", "__reduce_ex__", "__repr__", "__str__", *_IN_PLACE),
)


def on_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Lets NumPy make a call on plain arrays, and opens the arrays that it gives."""
    given = {id(array): array for array in leaves((args, kwargs), np.ndarray)}

    def as_plain(array: Any) -> Any:
        view = memory.plain(array)
        given[id(view)] = array
        return view

    def as_open(array: Any) -> Any:
        is_new = type(array) is np.ndarray and id(array) not in given
        return memory.opened(array) if is_new else given.get(id(array), array)

    args, kwargs = map_leaves(as_plain, (args, kwargs), OpenArray)
    result = function(*args, **kwargs)
    if isinstance(result, (tuple, list)) and leaves(result[:1], np.ndarray):
        return map_leaves(as_open, result, np.ndarray)
    return as_open(result)


def _method(name: str) -> Callable[..., Any]:
    numpys = getattr(np.ndarray, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (memory.is_traced((args, kwargs)) and hasattr(Tensor, name)):
            return on_numpy(numpys, (self, *args), kwargs)
        written = self if name in _WRITE_SELF else kwargs.get("out")
        x, args, kwargs = memory.ready(written, (self, args, kwargs))
        if type(x) is not Tensor:
            x = wrap_bare(x)
            x._origin = ARRAY
        origin = min(tensor._origin for tensor in leaves((x, args, kwargs), Tensor))
        result = getattr(x, name)(*args, **kwargs)
        return self if result is x else mark(result, origin)

    method.__name__ = name
    return method


def _attribute(name: str) -> property:
    numpys = vars(np.ndarray)[name]

    def write(self: Any, value: Any) -> None:
        x, value = memory.ready(self, (self, value))
        setattr(x if type(x) is Tensor else memory.plain(x), name, value)

    return property(lambda self: on_numpy(numpys.__get__, (self,), {}), write)


class _IndexedFlat:
    """`flat` where it is indexed at once, as in `a.flat[::n + 1] += x`."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        if memory.is_traced((self._array, key)):
            return mark(asarray(self._array).flat[key], ARRAY)
        return on_numpy(lambda array, key: array.flat[key], (self._array, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        x, key, value = memory.ready(self._array, (self._array, key, value))
        (x if type(x) is Tensor else memory.plain(x)).flat[key] = value


def _flat(self: Any) -> Any:
    frame = sys._getframe(1)
    return (
        _IndexedFlat(self) if is_indexed(frame.f_code, frame.f_lasti) else memory.plain(self).flat
    )


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, Tensor) for x in (*inputs, *kwargs.get("out", ()), kwargs.get("where"))):
        return NotImplemented  # NumPy asks that Tensor next.
    if method == "at" and memory.is_traced(inputs):  # It asks none inside an index.
        tensor = leaves(with_tensors(inputs), Tensor)[0]
        return tensor.__array_ufunc__(ufunc, method, *inputs, **kwargs)
    return on_numpy(getattr(ufunc, method), inputs, kwargs)


def _array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(cls, np.ndarray) for cls in types):
        return NotImplemented
    if memory.is_traced((args, kwargs)) and function in FUNCTIONS:
        # NumPy does not ask the Tensor in `np.take(table, t)` or `np.fill_diagonal(a, t)`.
        tensor = leaves(with_tensors((args, kwargs)), Tensor)[0]
        return tensor.__array_function__(function, types, args, kwargs)

    def numpys(*args: Any, **kwargs: Any) -> Any:
        return np.ndarray.__array_function__(self, function, (), args, kwargs)

    return on_numpy(numpys, args, kwargs)


def _resize(self: Any, /, *args: Any, **kwargs: Any) -> None:
    """NumPy resizes only an array that owns its memory, which an open one then does."""
    own = np.array(self, order="K")
    own.resize(*args, **{**kwargs, "refcheck": False})
    memory.release(self)
    self.__setstate__(own.__reduce__()[2])


for _name, _member in vars(np.ndarray).items():
    if callable(_member) and _name not in _INHERITED and (_name[0] != "_" or _name in _SPECIAL):
        setattr(OpenArray, _name, _method(_name))
for _name in ("T", "mT", "real", "imag", "flat", "data", "ctypes"):
    setattr(OpenArray, _name, _attribute(_name))
OpenArray.flat = OpenArray.flat.getter(_flat)
OpenArray.base = property(memory.base_of)
OpenArray.resize = _resize
OpenArray.__array_ufunc__ = _array_ufunc
OpenArray.__array_function__ = _array_function
OpenArray.__array_finalize__ = lambda self, parent: memory.adopt(self)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensor = tensor_behind(self)
        args, kwargs = with_tensors((args, kwargs))
        result = getattr(tensor, name)(*args, **kwargs)
        return self if result is tensor else result

    return method


def _traced_attribute(self: Any, name: str) -> Any:
    tensor, frame = tensor_behind(self), sys._getframe(1)
    if name == "__class__":
        is_real = tensor._owner is None and asks_class_for_user(frame)
        return np.ndarray if is_real else apparent_class(tensor, frame)
    if is_users(frame) and is_probe(frame.f_code, frame.f_lasti):
        getattr(untraced_class(tensor) or Tensor, name)
    return getattr(tensor, name)


_OWN = ("__new__", "__class__", "__init_subclass__", "__class_getitem__")
for _name in vars(Tensor):
    if _name.startswith("__") and _name not in _OWN and callable(getattr(Tensor, _name)):
        setattr(TracedArray, _name, _forwarded(_name))
TracedArray.__hash__ = None
TracedArray.__getattribute__ = _traced_attribute
TracedArray.__setattr__ = lambda self, name, value: setattr(tensor_behind(self), name, value)


def _call_op(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call path hands over each call that has an array of either class."""
    info = info_of(op)
    written = [args[i] if i < len(args) else kwargs.get(info.names[i]) for i in info.written_at]
    if current_tracer() is not None:  # The op writes its result, whatever its arguments are.
        for array in leaves(written, OpenArray):
            memory.trace(array, (args, kwargs))
    args, kwargs = memory.ready(written, (args, kwargs))
    return on_numpy(op, args, kwargs)


set_foreign_handler(OpenArray, _call_op)
set_foreign_handler(TracedArray, _call_op)
