"""Where NumPy's `__array_ufunc__` leads, for Tensors and for symbolic numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._core.origins import ARRAY, mark
from opreg._symbolic import set_ufunc_handler
from opreg.numpy import _indexing, _ufunc_calls, _ufunc_methods
from opreg.numpy._conversion import is_operand
from opreg.numpy._ordinary.memory import ready


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Any) -> Any:
    """What NumPy's protocol asks for, or NotImplemented if another library's array is there."""
    for value in inputs:
        if (
            type(value) is not Tensor
            and not is_operand(value)
            and hasattr(value, "__array_ufunc__")
        ):
            return NotImplemented
    if method == "__call__":
        return _ufunc_calls.apply(ufunc, inputs, kwargs)
    if method == "at":
        inputs = ready(inputs[0], inputs)
        return _indexing.ufunc_at(ufunc, *inputs)
    return _ufunc_methods.apply(ufunc, method, inputs, kwargs)


def _with_symbols(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: Any) -> Any:
    """A ufunc on a symbolic number gives a Tensor, unless it must write a bare array."""
    targets = inputs[:1] if method == "at" else kwargs.get("out", ())
    operands = (*inputs, *kwargs.get("out", ()), kwargs.get("where"))
    if not any(type(x) is Tensor for x in operands) and (
        targets or not all(map(is_operand, inputs))
    ):
        return _decide_symbols(ufunc, method, inputs, kwargs)
    origin = min([x._origin for x in operands if type(x) is Tensor], default=ARRAY)
    return mark(array_ufunc(ufunc, method, inputs, kwargs), origin)


_decide_symbols = set_ufunc_handler(_with_symbols)
