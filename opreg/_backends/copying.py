"""Copies a buffer that opreg cannot look inside."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._backends.backend import Backend
from opreg._backends.events import Event, report
from opreg._core import Device
from opreg._core.buffers import BufferOps
from opreg._core.registry import lookup


class OpaqueBuffers(BufferOps):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.key = Device(backend.name)._key

    def copy(self, buffer: Any) -> Any:
        """A pure kernel may answer with its argument, so each way is tried until one does not."""
        ndim, dtype = len(buffer.shape), np.dtype(buffer.dtype)
        for name, args in (
            ("prim::convert", (buffer, dtype)),
            ("prim::update_slice", (buffer, buffer, [0] * ndim, [1] * ndim)),
            ("prim::bitwise_or" if dtype.kind == "b" else "prim::maximum", (buffer, buffer)),
        ):
            # Not through the op, whose check of the result is what calls this.
            impl = lookup(name)._impl(self.key)
            if impl is not None and not impl.contiguous and (not impl.when or impl.when(*args)):
                result = impl.fn(*args)
                if not self.may_share_memory(result, buffer):
                    return result
        device = Device(self.backend.name, self.backend.index_of(buffer))
        array = np.array(self.backend.download(buffer), order="C")
        report(Event("download", device, array.nbytes))
        report(Event("upload", device, array.nbytes))
        return self.backend.upload(array, device.index)

    def assign(self, destination: Any, source: Any) -> None:
        if not self.backend._overrides("write_slice"):
            return super().assign(destination, source)
        ndim = len(source.shape)
        return self.backend.write_slice(destination, source, [0] * ndim, [1] * ndim)
