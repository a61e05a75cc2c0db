"""`opreg.tensor`."""

from __future__ import annotations

from typing import Any

from opreg._core import Device, Tensor, default_device, needs_grad
from opreg._core.abstract_eval import as_dtype
from opreg._ops.basics import copy, to_device
from opreg.numpy._conversion import asarray


def tensor(
    data: Any,
    *,
    dtype: Any = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A new Tensor that holds a copy of `data`. `opreg.numpy.asarray` wraps without copying.

    A gradient passes through the copy to the Tensors in `data`.
    """
    source = asarray(data, dtype=None if dtype is None else as_dtype(dtype))
    if requires_grad and needs_grad(source):
        source._refuse_if_taped("make a new leaf", "If that is meant, call detach() first.")
    if device is None:
        device = source.device if isinstance(data, Tensor) or source.device.type != "cpu" else None
    place = default_device() if device is None else Device(device)
    result = copy(source, "K") if source.device is place else to_device(source, place)
    result._scalar = False
    if requires_grad:
        result.requires_grad = True
    return result
