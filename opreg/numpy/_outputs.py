"""NumPy's `out=`: a pure result, then a write."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._core.stack import current_tracer
from opreg._errors import CallError, ShapeError
from opreg._ops.writes import assign
from opreg._symbolic import example, expect, same
from opreg.numpy._dtypes import check_cast
from opreg.numpy._ordinary.memory import ready


def check_out(out: Any) -> None:
    if not isinstance(out, (Tensor, np.ndarray)) or getattr(out, "_scalar", False):
        what = "a scalar, which is immutable" if type(out) is Tensor else type(out).__name__
        raise CallError(f"`out` must be an array, but got {what}.")


def check_fits(shape: Any, out: Any, *, broadcast: bool) -> None:
    """Makes sure that a result of `shape` has, or broadcasts to, the shape of `out`."""

    def error() -> Exception:
        return ShapeError(f"A result of shape {shape} does not fit `out` of shape {out.shape}.")

    if len(shape) > out.ndim or (len(shape) < out.ndim and not broadcast):
        raise error()
    for have, want in zip(reversed(shape), reversed(out.shape), strict=False):
        if have is not want and not (broadcast and same(have, 1)):
            stretches = broadcast and example(have) == 1 and example(want) != 1
            expect(have == 1 if stretches else have == want, error)


def write_out(
    result: Tensor, out: Any, casting: str = "same_kind", *, broadcast: bool = False
) -> Any:
    """Writes `result` into `out` and gives `out`, or gives `result` if `out` is None."""
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out is None:
        return result
    check_out(out)
    check_cast(result.dtype, out.dtype, casting)
    check_fits(result.shape, out, broadcast=broadcast)
    target = out if type(out) is Tensor else ready(out, (out, result))[0]
    if type(target) is Tensor:
        assign(target, result)
    elif current_tracer() is None:
        # The conversion refuses, with the cure, if the result is traced or needs a gradient.
        assign(out, np.asarray(result))
    else:
        out[...] = np.asarray(result)
    return out
