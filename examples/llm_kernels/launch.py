"""Registers and launches Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import opreg

Kernel = Callable[..., Any]

_KERNELS: list[tuple[opreg.Op, Kernel, bool]] = []


def triton_impl(op: opreg.Op, contiguous: bool = False) -> Callable[[Kernel], Kernel]:
    """Registers the op's CUDA kernel, and lists it for `triton_on_cpu`."""

    def register(kernel: Kernel) -> Kernel:
        _KERNELS.append((op, kernel, contiguous))
        return op.impl("CUDA", contiguous=contiguous)(kernel)

    return register


def triton_on_cpu() -> opreg.Library:
    """Gives CPU calls to the Triton kernels too, until the result is closed or its `with` ends."""
    if not triton.knobs.runtime.interpret:
        raise RuntimeError("Triton runs on the CPU only if Python starts with TRITON_INTERPRET=1.")
    library = opreg.Library("llm_kernels")
    for op, kernel, contiguous in _KERNELS:
        # The newest kernel with a `when` is tried first, so this goes before all the others.
        library.impl(op, "CPU", when=lambda *_: True, contiguous=contiguous)(kernel)
    return library


def launch(kernel: Any, programs: int, first: torch.Tensor, *args: Any, **constants: int) -> None:
    """Runs on the device of `first`. The kernel gets `WIDE`, the dtype to compute in."""
    if first.numel():
        wide = tl.float64 if first.dtype == torch.float64 else tl.float32
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *args, WIDE=wide, **constants)


def block(size: int) -> int:
    """The smallest block that holds `size` elements."""
    return triton.next_power_of_2(max(size, 1))
