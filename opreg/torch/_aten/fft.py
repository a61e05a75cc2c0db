"""Rules for the Fourier transforms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.torch._aten.dtypes import accumulator, cast
from opreg.torch._aten.table import RULES, result_dtype


@RULES.maker(*[f"opreg::{way}{kind}fft" for way in ("", "i") for kind in ("", "r", "h")])
def _transforming(node: Node) -> Rule:
    name, dtype = node.op.name.removeprefix("opreg::"), result_dtype(node)
    kernel, is_halved = getattr(torch.fft, name), name in ("rfft", "ihfft")
    real = accumulator(dtype.to_real())

    def transform(x: Tensor, n: Any, axis: int, norm: str) -> Tensor:
        x = cast(x, real.to_complex() if x.is_complex() else real)
        if known(x.numel() == 0):  # ATen's kernels refuse that.
            shape = list(x.shape)
            shape[axis] = n // 2 + 1 if is_halved else n
            zeros = x.sum(axis, keepdim=True).real.expand(shape)
            return zeros.to(dtype, copy=True)
        return cast(kernel(x, n, axis, norm).resolve_conj(), dtype)

    return transform
