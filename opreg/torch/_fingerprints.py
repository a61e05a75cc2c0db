"""A hash of all that PyTorch's compilers bake in of an op, for the keys of their disk caches."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import torch

from opreg._core import Op, registry
from opreg._transforms.autograd.bare_writes import ignored_gradients
from opreg.torch._autocast import rules_of
from opreg.torch._batching import BatchRule
from opreg.torch._formula import Formula
from opreg.torch._gradients import saved_by
from opreg.torch._packing import digest
from opreg.torch._private import OpOverload, OpOverloadPacket
from opreg.torch._reading import draws, has_effects, named_ops

_ATOMS: Final = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    np.dtype,
    np.generic,
    type,
    torch.dtype,
)
_DEPTH: Final = 12


def traced_keys(op: Op) -> list[str]:
    """Those whose impls are in torch, and so may become part of a graph."""
    rows = [op._declared.get(key, []) for key in ("Composite", "Autograd", "JVP", "Vmap")]
    return [row[0].key for row in rows if row and row[0].takes_torch(op)]


def fingerprint(op: Op) -> tuple[str, list[Op]]:
    """The hash, and the ops that this one's traced impls may call.

    The code of a kernel, or of a NumPy backward, is no part of it: compiled code calls today's.
    """
    seen: dict[int, Any] = {}
    text = repr([*_parts(op, (), seen, _DEPTH)])
    return digest(text), [
        each for each in seen.values() if isinstance(each, Op) and not each._is_ours
    ]


def _parts(value: Any, names: tuple[str, ...], seen: dict[int, Any], depth: int) -> Iterator[str]:
    """Text for a value and what it refers to. Of a module or an object, only `names` count."""
    if isinstance(value, _ATOMS):
        yield repr(value)
        return
    yield type(value).__qualname__
    if id(value) in seen or not depth:
        return
    if callable(value):
        seen[id(value)] = value
    if isinstance(value, types.FunctionType):
        names = tuple(_names_in(value.__code__))
    for part in _contents(value, names):
        yield from _parts(part, names, seen, _DEPTH if isinstance(part, Op) else depth - 1)


def _built_in(op: Op) -> list[Any]:
    if op._builtin:
        return [str(op.schema)]
    keys = traced_keys(op)
    tape = sorted(map(repr, saved_by(op))), sorted(ignored_gradients(op))
    casts = rules_of(op)
    kernels = sorted(op._declared) if "Composite" in op._declared else ()
    has_effect = bool(op._impl("Autograd")) and has_effects(op, "Autograd")
    shapes = op._python_of("Abstract") or op._python_of("Composite")
    signature = str(op.schema), str(op._axes), op.effectful
    facts = repr([*signature, tape, casts, kernels, has_effect, draws(op)])
    return [facts, shapes, *map(op._python_of, keys)]


def _contents(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, Op):
        return _built_in(value)
    if isinstance(value, (OpOverload, OpOverloadPacket)):
        name = "::".join(str(value).split(".")[:2])
        return [str(value), *[op for op in registry.all_ops() if op.schema.name == name]]
    if isinstance(value, (Formula, BatchRule)):
        return value.user_functions()
    if isinstance(value, types.FunctionType):
        if _is_fixed(value.__module__) and not value.__closure__:
            return [value.__qualname__]
        cells = [_held_by(cell) for cell in value.__closure__ or ()]
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            *cells,
            *used,
            *named_ops(names),
        ]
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
