"""Products of many factors, with the powers of two kept apart so that no partial product overflows.

The product of eighty 10s is infinite in float32, and that times a 0 is NaN. So whatever multiplies
in another order than from the first factor on works on balanced factors, and scales at the end.
That is slow, so an eager backward first tries without: see `unscaled`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._context import context
from opreg._core import CPU, Tensor, wrap
from opreg._core.stack import grad_enabled
from opreg._ops.protocol import np_protocol

# Logarithms are summed in fixed point with this many bits, as a sum of floats would drift.
_BITS = 20


def unscaled(fn: Callable[..., Any], *tensors: Tensor) -> Tensor | None:
    """`fn` of the bare arrays in double precision, rounded to the dtype of the first.

    None if a step leaves that range, or if a tape, a mode, a transform or a device needs op calls.
    """
    if grad_enabled.get() or context.get().stack is not None:
        return None
    if any(t._device is not CPU or t._buffer is None for t in tensors):
        return None
    wide = np.promote_types(tensors[0].dtype, np.float64)
    try:
        with np.errstate(all="raise"):
            result = fn(*[t._buffer.astype(wide, copy=False) for t in tensors])
    except FloatingPointError:
        return None
    return wrap(result.astype(tensors[0].dtype, copy=False), CPU)


def power_of_two(exponent: Tensor, like: Tensor) -> Tensor:
    """2 ** exponent in the precision of `like`. It stays finite, so that a zero times it is 0."""
    info = np.finfo(like.dtype)
    exponent = np_protocol.minimum(exponent, info.maxexp - 1)
    result: Tensor = np_protocol.exp2(np_protocol.astype(exponent, info.dtype))
    return result


def scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2 ** exponent, in two steps, since the power alone may be out of range."""
    most = np.finfo(x.dtype).maxexp - 2
    first = np_protocol.clip(exponent >> 1, -most, most)
    return x * power_of_two(first, x) * power_of_two(exponent - first, x)


def _logarithm(x: Tensor) -> Any:
    """log2 |x| in fixed point, or 0 where that is not finite."""
    size = abs(x.detach())
    size = np_protocol.where((size > 0) & (size < np.inf), size, 1)
    return np_protocol.astype(np_protocol.rint(np_protocol.log2(size) * 2**_BITS), np.int64)


def normalized(x: Tensor) -> tuple[Tensor, Tensor]:
    """Values near 1 and exponents, of which `scaled` makes x. Zeros and infinities stay."""
    exponents = _logarithm(x) >> _BITS
    return scaled(x, -exponents), exponents


def balanced(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Like `normalized`, and the product of any run of the values along `axis` is near 1 too."""
    logarithms = _logarithm(x)
    totals = np_protocol.cumsum(logarithms, axis)
    exponents = (totals >> _BITS) - ((totals - logarithms) >> _BITS)
    return scaled(x, -exponents), exponents
