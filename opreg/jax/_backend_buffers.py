"""The buffers of the `xla` backend, and how they spare a run its copies and page faults."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Final, NamedTuple

import jax
import numpy as np
from jax import lax

from opreg._core import Array

# From this size on, a copy costs more than the Python that avoids it, and malloc maps new pages.
LARGE: Final = 1 << 17
MAX_SPARE: Final = 1 << 28  # Bytes.
_ALIGNMENT: Final = 64  # XLA reads host memory in place only if it starts at a multiple of this.


@contextmanager
def own_settings() -> Iterator[None]:
    """Hides from this thread any trace, and the user's settings that bear on a run."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard_host_to_device("allow"),
        jax.transfer_guard_device_to_host("allow"),
    ):
        yield


class Buffer:
    """A JAX array that nobody else holds, or the caller's memory for the length of one call."""

    __slots__ = ("array", "dtype", "index", "shape")

    def __init__(self, array: Any, index: int, like: Any = None) -> None:
        like = array if like is None else like
        self.array, self.index, self.shape, self.dtype = array, index, like.shape, like.dtype


class Window(NamedTuple):
    """Aligned memory that holds an array's elements from `start` on.

    NumPy aligns to 16 bytes. XLA reads such an array in place if it gets the aligned memory around
    it, as the slice then fuses with whatever reads it.
    """

    memory: Any
    start: Any

    def opened(self, shape: tuple[Any, ...]) -> jax.Array:
        size = self.memory.size - _ALIGNMENT // self.memory.dtype.itemsize
        flat = lax.dynamic_slice(self.memory, [self.start], [size], allow_negative_indices=False)
        return flat.reshape(shape)


class _Memory:
    def __init__(self, owner: Any, address: int, nbytes: int, read_only: bool = True) -> None:
        self.owner, data = owner, (address, read_only)
        self.__array_interface__ = {"data": data, "shape": (nbytes,), "typestr": "|u1"}


@cache
def _start(at: int, device: Any) -> jax.Array:
    """Kept on the device, as a transfer costs as much for a scalar as for a borrowed array."""
    with own_settings():
        made: jax.Array = jax.device_put(np.int32(at), device)
    return made


def borrowed(array: Array, index: int, device: Any) -> Buffer:
    if array.nbytes < LARGE:
        return Buffer(array, index)
    address, nbytes = array.ctypes.data, array.nbytes + _ALIGNMENT
    lead = address % _ALIGNMENT
    last, window_last = address + array.nbytes - 1, address - lead + nbytes - 1
    # No run reads the margins, but a transfer may, so they must lie in the array's own pages.
    if lead % array.itemsize == 0 and last // mmap.PAGESIZE == window_last // mmap.PAGESIZE:
        memory = np.asarray(_Memory(array, address - lead, nbytes)).view(array.dtype)
    else:
        spacious, lead = np.empty(nbytes + _ALIGNMENT, np.uint8), 0
        memory = spacious[-spacious.ctypes.data % _ALIGNMENT :][:nbytes].view(array.dtype)
        memory[: array.size] = array.reshape(-1)
    return Buffer(Window(memory, _start(lead // array.itemsize, device)), index, array)


class Slot(NamedTuple):
    """A large result of a part. An array that has served one slot can serve any equal one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    device: Any


class Spares:
    """The arrays of dead results, which later runs donate for their own.

    New memory costs a fault for each page, which takes longer than the work of a fused loop.
    """

    def __init__(self) -> None:
        self._arrays: dict[Slot, list[jax.Array]] = {}
        self._nbytes = 0
        self._lock = threading.RLock()  # The collector may call `keep` from inside either method.

    def take(self, slot: Slot) -> jax.Array:
        with self._lock:
            if arrays := self._arrays.get(slot):
                self._nbytes -= slot.nbytes
                return arrays.pop()
        empty = np.empty(slot.shape, slot.dtype)
        made: jax.Array = jax.device_put(empty, slot.device, may_alias=False)
        return made

    def keep(self, array: jax.Array, slot: Slot) -> None:
        with self._lock:
            if self._nbytes + slot.nbytes > MAX_SPARE:
                self._arrays, self._nbytes = {}, 0
            self._arrays.setdefault(slot, []).append(array)
            self._nbytes += slot.nbytes


class Recycled(Buffer):
    """A result whose array becomes a spare when it dies."""

    __slots__ = ("slot", "spares")

    def __init__(self, array: jax.Array, index: int, spares: Spares, slot: Slot) -> None:
        super().__init__(array, index, slot)
        self.spares, self.slot = spares, slot

    def __del__(self) -> None:
        self.spares.keep(self.array, self.slot)


def donated(buffer: Recycled) -> Array:
    """An array over the buffer's own memory, which keeps the buffer alive."""
    address = buffer.array.unsafe_buffer_pointer()
    memory = _Memory(buffer, address, buffer.slot.nbytes, read_only=False)
    return np.ndarray(buffer.shape, buffer.dtype, np.asarray(memory))
