"""Checks of arguments. A kernel follows raw pointers, so it must not trust shapes or dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

FLOATS = ("float16", "bfloat16", "float32", "float64")


def check_dtype(op: str, allowed: Sequence[str], **tensors: Any) -> None:
    """All of the tensors, torch's or NumPy's, have the same one of the allowed dtypes."""
    for name, tensor in tensors.items():
        found = str(tensor.dtype).removeprefix("torch.")
        if found not in allowed:
            raise TypeError(f"{op}: {name} is {found}. Cast it to {' or '.join(allowed)}.")
        allowed = [found]


def check_mixed_floats(op: str, **tensors: Any) -> None:
    """As under autocast, the dtypes may differ, but all are computed in the same one."""
    allowed: Sequence[str] = FLOATS
    for name, tensor in tensors.items():
        check_dtype(op, allowed, **{name: tensor})
        allowed = FLOATS[-1:] if tensor.dtype.itemsize == 8 else FLOATS[:-1]


def check_shape(op: str, shape: Sequence[int | str], **tensors: Any) -> None:
    """A name in `shape` stands for any size."""
    for name, tensor in tensors.items():
        if tensor.ndim != len(shape) or any(
            not isinstance(wanted, str) and wanted != found
            for wanted, found in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{op}: {name} must have shape [{wanted}], not {list(tensor.shape)}.")


def check_apart(op: str, written: Sequence[Any], **tensors: Any) -> None:
    """None of the tensors lies among those written, where the order of accesses would show."""
    spans = [_span(tensor) for tensor in written]
    for name, tensor in tensors.items():
        start, end = _span(tensor)
        if any(max(start, low) < min(end, high) for low, high in spans):
            raise ValueError(f"{op}: {name} lies in memory that the op writes. Pass a copy of it.")


def _span(tensor: Any) -> tuple[int, int]:
    """The address of the first byte, and that after the last."""
    if 0 in tensor.shape:
        return 0, 0
    if isinstance(tensor, np.ndarray):
        return np.lib.array_utils.byte_bounds(tensor)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def check_values(holds: torch.Tensor, message: str) -> None:
    """A RuntimeError on the CPU. On a GPU it is a device assertion, so the host never waits."""
    torch._assert_async(holds.all(), message)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in."""
    return torch.promote_types(dtype, torch.float32)
