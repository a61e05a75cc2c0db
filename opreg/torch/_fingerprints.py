"""A hash of all that PyTorch's compilers bake in of an op, for the keys of their disk caches."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from opreg._core import Op
from opreg._transforms.autograd.bare_writes import ignored_gradients
from opreg.torch._gradients import saved_by
from opreg.torch._packing import digest

_ATOMS: Final = (type(None), int, float, complex, str, bytes, np.dtype, np.generic, type)
_DEPTH: Final = 12


def fingerprint(op: Op) -> str:
    """The backward's code is no part of it: compiled code calls that of today."""
    tape = sorted(map(repr, saved_by(op))), sorted(ignored_gradients(op))
    return digest(repr([tape, *_parts(op, (), set(), _DEPTH)]))


def _parts(value: Any, names: tuple[str, ...], seen: set[int], depth: int) -> Iterator[str]:
    """Text for a value and what it refers to. Of a module or an object, only `names` count."""
    if isinstance(value, _ATOMS):
        yield repr(value)
        return
    yield type(value).__qualname__
    if id(value) in seen or not depth:
        return
    if callable(value):
        seen.add(id(value))
    if isinstance(value, types.FunctionType):
        names = tuple(_names_in(value.__code__))
    for part in _contents(value, names):
        yield from _parts(part, names, seen, depth - 1)


def _contents(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, Op):
        impl = None if value._builtin else value._impl("Abstract") or value._impl("Composite")
        return [str(value.schema), impl and impl.fn]
    if isinstance(value, types.FunctionType):
        if _is_fixed(value.__module__) and not value.__closure__:
            return [value.__qualname__]
        cells = [_held_by(cell) for cell in value.__closure__ or ()]
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (list, tuple)):
        return list(value[:256])
    if isinstance(value, (set, frozenset)):
        return sorted(repr(item) for item in value if isinstance(item, _ATOMS))
    if isinstance(value, dict):
        return list(value.items())[:256]
    if isinstance(value, types.ModuleType) and _is_fixed(value.__name__):
        return [value.__name__]
    if isinstance(value, np.ndarray):
        return [value.shape, value.dtype]
    members = getattr(value, "__dict__", {})
    return [members[name] for name in ("__name__", "__wrapped__", *names) if name in members]


def _is_fixed(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("opreg", "numpy", "torch", *sys.stdlib_module_names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _held_by(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
