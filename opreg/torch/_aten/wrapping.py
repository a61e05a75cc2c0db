"""Integer arithmetic that wraps around in compiled code too.

Inductor writes signed arithmetic in C++, whose compiler takes `x + 1 > x` for true. Each function
here gives a kernel for stand-ins, which then has no step that overflows.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opreg.torch._aten.dtypes import cast, is_compiling

Kernel = Callable[..., Tensor]


def _wrapping(kernel: Kernel, for_int64: Kernel) -> Kernel:
    def rule(*xs: Tensor) -> Tensor:
        if not (is_compiling() and xs[0].is_cpu):
            return kernel(*xs)
        if xs[0].dtype is torch.int64:
            return for_int64(*xs)
        return cast(kernel(*[x.long() for x in xs]), xs[0].dtype)

    return rule


def _add(x: Tensor, y: Tensor) -> Tensor:
    return (((x >> 1) + (y >> 1) + (x & y & 1)) << 1) | ((x ^ y) & 1)


def _subtract(x: Tensor, y: Tensor) -> Tensor:
    return ~_add(~x, y)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return (x.to(torch.uint64) * y.to(torch.uint64)).long()


def _negative(x: Tensor) -> Tensor:
    return _subtract(torch.zeros_like(x), x)


add = _wrapping(torch.add, _add)
subtract = _wrapping(torch.sub, _subtract)
multiply = _wrapping(torch.mul, _multiply)
negative = _wrapping(torch.neg, _negative)
absolute = _wrapping(torch.abs, lambda x: torch.where(x < 0, _negative(x), x))
