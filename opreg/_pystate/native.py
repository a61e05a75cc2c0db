"""What is known of the libraries and built-in types that a function can meet."""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import random
import re
import sys
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg._pystate.guards import ABSENT, Absent
from opreg._pystate.places import Contents, refill

# Their Python reads only its arguments, or is guarded by other means.
UNWATCHED = {"opreg", "numpy", "ml_dtypes"}
# Nothing that they do, or call, bears on a result. The log is written at capture, as a print is.
OUTPUT = {"logging", "warnings", "_py_warnings", "traceback", "linecache", "pdb", "bdb"}
IMPORTS = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
# They run code where no hook sees it.
CONCURRENT = {"threading", "concurrent", "multiprocessing", "subprocess", "asyncio"}
# Their C code has state that cannot be copied.
_STATEFUL = {
    *("io", "_io", "_socket", "_ssl", "select", "_queue", "sqlite3", "_sqlite3", "mmap", "_ctypes"),
    *("_hashlib", "_blake2", "zlib", "_bz2", "_lzma", "_csv", "resource", "_asyncio"),
}
_CLOSED = UNWATCHED | OUTPUT | IMPORTS | CONCURRENT
_PURE = {*UNWATCHED, "scipy", "uarray"}  # The last is inside scipy.fft.

_OF_GLOBAL_GENERATOR = ("seed", "sample", "ranf", "get_bit_generator", "set_bit_generator")

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_CYTHON = re.compile(r"_cython_\d")


# Objects of these types hold nothing that can change.
LEAVES = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), Absent, np.ufunc),
    *(types.CodeType, types.FrameType, types.TracebackType, type(np.sum)),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *np.ScalarType,
} - {memoryview, np.void}
CELL = vars(types.CellType)["cell_contents"]


def package_of(module: Any) -> str:
    return module.partition(".")[0] if type(module) is str else ""


@functools.cache
def is_standard(package: str) -> bool:
    """Whether it is of Python's own library. A user's `queue.py` or `types.py` is not."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_installed(file: str) -> bool:
    """Whether a file is of an installed package, and so likely none of the user's own."""
    return "site-packages" in file or "dist-packages" in file


def is_pure(package: str) -> bool:
    """Whether a package's C code depends only on what it is given."""
    return package in _PURE or (is_standard(package) and package not in _STATEFUL)


def namespace_of(owner: Any) -> dict[str, Any] | None:
    """The real dict of an object's attributes. A class shows only a read-only proxy of it."""
    if issubclass(type(owner), type):
        return gc.get_referents(type.__dict__["__dict__"].__get__(owner))[0]  # type: ignore[no-any-return]
    if issubclass(type(owner), threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    if not type(owner).__dictoffset__:
        return None
    try:
        found = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return found if issubclass(type(found), dict) else None


def is_closed(value: Any) -> bool:
    """Whether it belongs to a library whose inside is left alone."""
    cls = type(value)
    if cls is types.FunctionType:
        return package_of(value.__globals__.get("__name__")) in _CLOSED
    package = package_of((value if issubclass(cls, type) else cls).__module__)
    return package in _CLOSED and (package in UNWATCHED or is_standard(package))


def is_wrapper(value: Any) -> bool:
    """Whether opreg has made it of a function of the user's, as `compile` and `leaf` do."""
    return is_closed(value) and "__wrapped__" in (namespace_of(value) or ())


def is_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType)


def is_library(owner: Any) -> bool:
    """Whether a module or a class is of Python or NumPy, whose attributes nobody adds to."""
    package = package_of(owner.__name__ if is_module(owner) else owner.__module__)
    return package in UNWATCHED or is_standard(package)


def is_python_class(cls: type) -> bool:
    is_heap = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_heap and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType


def native_base(cls: type) -> type:
    """The first of its bases that is not written in Python."""
    return next(base for base in cls.__mro__ if not is_python_class(base))


def maker_of(value: Any) -> str:
    """The package whose C code is behind a function or an object."""
    cls = type(value)
    if issubclass(cls, types.BuiltinFunctionType):
        holder = value.__self__
        if holder is None or type(holder) is types.ModuleType or value.__module__:
            return package_of(value.__module__ or getattr(holder, "__name__", ""))
        cls = holder if issubclass(type(holder), type) else type(holder)
    elif cls.__name__.endswith("cython_function_or_method") or _CYTHON.match(repr(cls)[8:]):
        return package_of(getattr(value, "__module__", ""))
    module = native_base(cls).__module__
    return "numpy" if cls.__name__ == "fortran" else package_of(module)


def uses_global_generator(value: Any) -> bool:
    """Whether it is a function such as `np.random.seed`, which is no method of that generator."""
    module = sys.modules.get("numpy.random.mtrand") if callable(value) else None
    return module is not None and any(value is vars(module)[n] for n in _OF_GLOBAL_GENERATOR)


def contents_of(value: Any, name: str) -> Contents | None:
    """A place for the contents of a built-in container or a generator of random numbers."""
    cls = type(value)
    for base, read in _CONTAINERS.items():
        if issubclass(cls, base):
            kind: Any = "append" if base in (list, collections.deque) else "store"
            return Contents(value, name, read, partial(refill, base), kind)
    if issubclass(cls, (bytearray, array.array, memoryview)):
        return Contents(value, name, bytes, _put_bytes)
    if cls is contextvars.ContextVar:
        return Contents(value, name, _variable, _put_variable)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return Contents(value, name, random.Random.getstate, random.Random.setstate, "draw")
    if "numpy.random" in sys.modules and issubclass(
        cls,
        (
            np.random.Generator,
            np.random.RandomState,
            np.random.BitGenerator,
            np.random.SeedSequence,
        ),
    ):
        return Contents(value, name, _generator_state, _put_generator_state, "draw")
    return None


def _list_items(value: Any) -> tuple[Any, ...]:
    return tuple(list.copy(value))


def _deque_items(value: Any) -> tuple[Any, ...]:
    return tuple(collections.deque.__iter__(value))


def _set_items(value: Any) -> tuple[Any, ...]:
    return tuple(set.__iter__(value))


def _ordered_items(value: Any) -> tuple[Any, ...]:
    return tuple((key, dict.__getitem__(value, key)) for key in _ORDERED.__iter__(value))


_ORDERED: Any = collections.OrderedDict
_CONTAINERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    list: _list_items,
    collections.deque: _deque_items,
    set: _set_items,
    _ORDERED: _ordered_items,
}


def _put_bytes(holder: Any, data: bytes) -> None:
    if issubclass(type(holder), memoryview):
        holder.cast("B")[:] = data
    else:
        holder[:] = array.array(holder.typecode, data) if hasattr(holder, "typecode") else data


def _variable(variable: Any) -> tuple[Any]:
    try:
        return (variable.get(),)
    except LookupError:
        return (ABSENT,)


def _put_variable(variable: Any, value: tuple[Any]) -> None:
    if value[0] is not ABSENT:  # Only its token can unset one.
        variable.set(value[0])


def _generator_state(generator: Any) -> Any:
    """As nested tuples and bytes, which compare by value."""

    def frozen(state: Any) -> Any:
        if type(state) is dict:
            return "dict", tuple((key, frozen(value)) for key, value in state.items())
        return ("array", state.tobytes(), state.dtype) if type(state) is np.ndarray else state

    if isinstance(generator, np.random.RandomState):
        return frozen(generator.get_state(legacy=False))
    if isinstance(generator, np.random.SeedSequence):
        return None  # Only `spawn` changes it.
    return frozen(getattr(generator, "bit_generator", generator).state)


def _put_generator_state(generator: Any, saved: Any) -> None:
    def thawed(state: Any) -> Any:
        if type(state) is not tuple:
            return state
        if state[0] == "dict":
            return {key: thawed(value) for key, value in state[1]}
        return np.frombuffer(state[1], state[2]).copy()

    if isinstance(generator, np.random.RandomState):
        generator.set_state(thawed(saved))
    else:
        getattr(generator, "bit_generator", generator).state = thawed(saved)
