"""Devices for tests. Their buffers are opaque: no views, no writes, and no way out but download."""

from contextlib import contextmanager

import numpy as np

import opreg
from opreg._backends import unregister_backend
from opreg._backends.events import observing
from opreg._core.schema_info import map_leaves


class Sealed:
    __slots__ = ("_array", "dtype", "index", "shape")

    def __init__(self, array, index=0):
        self._array, self.index = np.asarray(array), index
        self.shape, self.dtype = self._array.shape, self._array.dtype

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("opreg looked inside a buffer")


class Pure(opreg.Backend):
    """Each buffer has read-only memory of its own."""

    name = "pure"
    buffer = Sealed

    def seal(self, array, index):
        array = np.array(array, order="C")
        array.flags.writeable = False
        return self.buffer(array, index)

    def upload(self, array, index):
        return self.seal(array, index)

    def download(self, buffer):
        return buffer._array

    def kernel(self, fn):
        """A kernel for this device that computes what the CPU kernel `fn` does."""

        def run(*args, **kwargs):
            indices = [0]

            def opened(value):
                indices.append(value.index)
                return value._array if isinstance(value, Sealed) else opreg.Device("cpu")

            args, kwargs = map_leaves(opened, (args, kwargs), (Sealed, opreg.Device))
            result = fn(*args, **kwargs)
            return map_leaves(lambda a: self.seal(a, indices[-1]), result, (np.ndarray, np.generic))

        return run

    def primitive(self, op):
        return self.kernel(op.kernel("CPU"))


class Thrifty(Pure):
    """Shares memory wherever a vendor may, and writes in place."""

    name = "thrifty"

    def seal(self, array, index):
        return self.buffer(array, index)

    def write_slice(self, buffer, update, starts, steps):
        assert not np.shares_memory(buffer._array, update._array)
        spans = zip(starts, update.shape, steps, strict=True)
        buffer._array[np.ix_(*[start + np.arange(n) * step for start, n, step in spans])] = (
            update._array
        )

    def primitive(self, op):
        kernel = super().primitive(op)
        if op.name == "prim::convert":
            return lambda x, dtype: x if x.dtype == dtype else kernel(x, dtype)
        return kernel


@contextmanager
def installed(backend, *, without=(), **attributes):
    """Registers a backend with a kernel for each primitive, but for those named, or "all"."""
    vars(backend).update(attributes)
    opreg.register_backend(backend)
    try:
        with opreg.Library("prim") as library:
            for op in () if without == "all" else opreg.primitives():
                if op.name.removeprefix("prim::") not in without and op._impl("CPU"):
                    library.impl(op, backend.name)(backend.primitive(op))
            yield backend
    finally:
        unregister_backend(backend.name)


@contextmanager
def events():
    """A list that fills with the transfers and fallbacks of the block."""
    seen = []
    with observing(seen.append):
        yield seen


def count(seen, kind):
    return sum(event.kind == kind for event in seen)
