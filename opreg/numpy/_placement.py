"""Where the constants that a function needs are made: beside its Tensor arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opreg._context import context, using
from opreg._core import CPU, Device, Tensor, abstract_tensor, as_scalar, default_device
from opreg._core.abstract_eval import AbstractEval
from opreg._core.interpreter import traced_by
from opreg._core.stack import current_tracer, setting


def device_among(values: Iterable[Any]) -> Device:
    """The device to which the numbers and bare constants among `values` go."""
    found = None
    for value in values:
        if type(value) is Tensor and not value._bare:
            if value._device is not CPU:
                return value._device
            found = CPU
    return found or default_device()


def is_abstract(values: Iterable[Any]) -> bool:
    """Whether a call on these makes no data. Their device may then be absent, and takes none."""
    return current_tracer() is None and any(type(x) is Tensor and x._buffer is None for x in values)


def beside(values: Sequence[Any]) -> setting:
    """Factories in this block follow `values` to their device, and are abstract if one is."""
    stack = traced_by(AbstractEval()) if is_abstract(values) else context.get().stack
    return using(device=device_among(values), stack=stack)


def gathered(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """`operands`, with each scalar of the CPU moved to the others' device.

    So `x / np.sqrt(n)` runs wherever `x` is, whether `n` is symbolic or not.
    """
    device = device_among(operands)

    def moved(x: Tensor) -> Tensor:
        if x._device is not CPU or not x._scalar or x._bare:
            return x
        if x._buffer is not None and not x.requires_grad and is_abstract(operands):
            return as_scalar(abstract_tensor((), x.dtype, device))
        return x.to(device)

    return operands if device is CPU else [moved(x) for x in operands]
