"""What `profile` needs for a call on torch tensors."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of
from opreg.torch._devices import key_of, main_device
from opreg.torch._kernels import chosen


def kernel_in_torch(op: Op, values: list[Any]) -> tuple[str, Callable[[], object]]:
    """The kernel of a call, in a word or two, and what waits for its device."""
    impl, device = chosen(op, info_of(op), values), main_device(info_of(op), values)
    name = key_of(device) if impl is None else impl.key
    if impl is not None and impl.key != "Composite":
        name = f"{name} {os.path.basename(impl.site.location)}".strip()
    return name, lambda: torch.get_device_module(device).synchronize(device)
