"""CUDA, on CuPy. A buffer is a `cupy.ndarray`, and all work goes to CuPy's current stream."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.cuda_kernels import Kernels
from opreg._core import Array, Device, Op, Tensor
from opreg._core.schema_info import info_of
from opreg._errors import BackendError


class Cuda(Backend):
    name = "cuda"
    _has_views = True

    def __init__(self) -> None:
        try:
            self._cupy = cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise BackendError(
                "CUDA needs CuPy, which cannot be imported. Install opreg[cuda] for CUDA 13, or "
                f"opreg[cuda12] for CUDA 12. The import said: {str(error).strip()}"
            ) from error
        try:
            count, reason = self.device_count(), "CuPy counts none"
        except RuntimeError as error:
            count, reason = 0, f"CuPy says: {error}"
        if not count:
            raise BackendError(
                f"CUDA has no GPU to use ({reason}). Check the driver with nvidia-smi. For shapes "
                'alone, opreg.abstract(shape, dtype, "cuda") needs none.'
            )
        self.buffer_type = cupy.ndarray
        self._kernels = Kernels(cupy)

    def upload(self, array: Array, index: int) -> Any:
        with self._cupy.cuda.Device(index):
            return self._cupy.asarray(array)

    def download(self, buffer: Any) -> Array:
        array: Array = self._cupy.asnumpy(buffer)
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], index: int) -> Any:
        with self._cupy.cuda.Device(index):
            return self._cupy.empty(shape, dtype)

    def index_of(self, buffer: Any) -> int:
        return int(buffer.device.id)

    def stream(self, index: int) -> int:
        with self._cupy.cuda.Device(index):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def synchronize(self, index: int = 0) -> None:
        self._cupy.cuda.Device(index).synchronize()

    def device_count(self) -> int:
        return int(self._cupy.cuda.runtime.getDeviceCount())

    def _on(self, device: Device) -> AbstractContextManager[Any]:
        return self._cupy.cuda.Device(device.index)  # type: ignore[no-any-return]

    def _kernel(self, op: Op, values: Sequence[Any]) -> Callable[..., Any] | None:
        given = [values[i] for i in info_of(op).tensor_at]
        arrays = [a for v in given for a in (v if type(v) is list else [v]) if a is not None]
        if not all(isinstance(a, (self._cupy.ndarray, Tensor)) for a in arrays):
            return None  # Another library's arrays have only the kernels that were registered.
        return self._kernels.choose(op, [a.dtype for a in arrays])
