"""The methods `reduce`, `accumulate` and `outer` of any ufunc."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg._errors import CallError, ShapeError
from opreg.numpy import _ufuncs
from opreg.numpy._conversion import tensor_of
from opreg.numpy._cumulative import accumulate
from opreg.numpy._manipulation import reshape
from opreg.numpy._products import pair
from opreg.numpy._protocols import unsupported
from opreg.numpy._reducing import axes_of
from opreg.numpy._reductions import reduce


def apply(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`getattr(ufunc, method)(*inputs, **kwargs)`, given as `__array_ufunc__` is given it."""
    name = f"{ufunc.__name__}.{method}"
    if method not in ("reduce", "accumulate", "outer"):
        raise unsupported(name)
    if ufunc.nin != 2 or ufunc.signature or (ufunc.nout != 1 and method != "outer"):
        raise ShapeError(f"{name} needs an elementwise ufunc of two arguments and one result.")
    if method == "outer":
        x, y = pair(*inputs)
        return _ufuncs.apply(ufunc, (reshape(x, (*x.shape, *(1,) * y.ndim)), y), dict(kwargs))
    # NumPy leaves `array` among the options if it was given by keyword.
    options = {key: value for key, value in kwargs.items() if key != "array"}
    if isinstance(options.get("out"), tuple):
        (options["out"],) = options["out"]
    if method == "reduce":
        return reduce(ufunc, inputs[0], **options)
    x = tensor_of(inputs[0])
    if x.ndim == 0:
        raise CallError(f"{name} needs an array with at least one axis.")
    axes = axes_of(options.get("axis", 0), x.ndim)
    if len(axes) != 1:
        raise ShapeError(f"{name} takes exactly one axis, but got {axes}.")
    return accumulate(ufunc, x, axes[0], options.get("dtype"), options.get("out"))
