"""Ufuncs from other libraries, such as `scipy.special.erf`. Each becomes an opaque op."""

from __future__ import annotations

import re
import sys
import threading

import numpy as np

from opreg._core import Op
from opreg._core.registry import find
from opreg.numpy._pointwise import FUNCTIONS, OPS, Function, define
from opreg.numpy._protocols import unsupported

_NAMESPACE = "ufunc::"
_lock = threading.Lock()


def function_of(ufunc: np.ufunc) -> Function:
    """The function that calls the op of any ufunc. That op is defined on first use."""
    function = FUNCTIONS.get(ufunc)
    if function is not None:
        return function
    if ufunc.signature is not None:
        raise unsupported(f"The generalized ufunc {ufunc.__name__}")
    if all("O" in loop for loop in ufunc.types):
        raise unsupported(f"The ufunc {ufunc.__name__}, which has no loop for numbers,")
    with _lock:
        if ufunc not in FUNCTIONS:
            name = _NAMESPACE + _name_of(ufunc)
            while find(name) is not None:
                name += "_"
            define(ufunc, name, [f"x{i + 1}" for i in range(ufunc.nin)])
    return FUNCTIONS[ufunc]


def op_named(name: str) -> Op | None:
    """The op of a foreign ufunc, by its name in a saved graph. It imports nothing."""
    if not name.startswith(_NAMESPACE):
        return None
    for ufunc in _candidates(name.removeprefix(_NAMESPACE).partition(".")[0]).values():
        if ufunc.signature is None and _NAMESPACE + _name_of(ufunc) == name:
            function_of(ufunc)
            return OPS[ufunc]
    return None


def _candidates(name: str) -> dict[str, np.ufunc]:
    """The ufuncs that imported modules hold under `name`, by module."""
    held = {path: getattr(m, "__dict__", {}).get(name) for path, m in list(sys.modules.items())}
    return {path: value for path, value in held.items() if isinstance(value, np.ufunc)}


def _name_of(ufunc: np.ufunc) -> str:
    """A name such as "erf.scipy", which is the same in each process that has the library."""
    holders = [path for path, value in _candidates(ufunc.__name__).items() if value is ufunc]
    # A ufunc does not know its home. That is the package with the extension module that holds it.
    compiled = [
        path
        for path in holders
        if not (getattr(sys.modules[path], "__file__", None) or ".py").endswith((".py", ".pyc"))
    ]
    parts = [ufunc.__name__, *[path.partition(".")[0] for path in sorted(compiled or holders)[:1]]]
    return ".".join(re.sub(r"\W|^(?=\d)", "_", part, flags=re.ASCII) for part in parts)
