"""Devices other than the CPU."""

from __future__ import annotations

from typing import Any

from opreg._core import Device, Tensor, hooks
from opreg._core.call_errors import missing_kernel_error
from opreg._core.execute import run_kernel
from opreg._core.op import Op
from opreg._core.roles import Roles
from opreg._errors import MissingKernelError


def _run_without_kernel(op: Op, roles: Roles, values: list[Any], device: Device) -> Any:
    raise missing_kernel_error(op, device._key)


def _transfer(tensor: Tensor, device: Device) -> Tensor:
    raise MissingKernelError(f"no backend moves data from {tensor.device} to {device}")


hooks.buffer_of = lambda tensor: tensor._data
hooks.run_on_device = run_kernel
hooks.run_without_kernel = _run_without_kernel
hooks.transfer = _transfer
