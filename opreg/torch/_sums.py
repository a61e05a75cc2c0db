"""A result with `+` in its term, in the backward of a batch.

The gradient of an argument that all elements share is wanted only as its sum over the batch, which
one merged call gives. But the backward may do more with that result than to return it. So it gets
a stand-in, and the elements are computed if it does.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, Final

import torch

from opreg._core.schema_info import map_leaves
from opreg._errors import GradientError
from opreg.torch import _private

# The numbers of the levels of `vmap` whose backward is running, and may be given a `Sum`.
summing: Final = contextvars.ContextVar[tuple[int, ...]]("opreg summing levels", default=())

_OUTLINE: Final = ("shape", "dtype", "device", "ndim", "dim", "size", "numel")


class Sum(torch.Tensor):
    """One element's result, of which only the `total` over the batch is known so far."""

    total: torch.Tensor
    element: Callable[[], torch.Tensor]

    def __new__(cls, total: torch.Tensor, element: Callable[[], torch.Tensor]) -> Sum:
        self: Sum = _private.make_wrapper(cls, total.shape, dtype=total.dtype, device=total.device)
        self.total, self.element = total, element
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = fn.__self__.__name__ if fn.__name__ == "__get__" else fn.__name__  # A property.
        if name in _OUTLINE:
            return fn(args[0].total, *args[1:], **(kwargs or {}))
        if name in ("clone", "contiguous"):
            return args[0]  # Nothing writes it: see `Mapped`.
        args, kwargs = elements_of((args, kwargs or {}))
        return fn(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise GradientError(
            f"under torch.vmap, a backward hands a result with `+` in its axes to {fn} by a way "
            "that opreg cannot follow. Return it as it is, or multiply it by 1 first."
        )


def elements_of(nest: Any) -> Any:
    return map_leaves(lambda each: each.element(), nest, Sum)
