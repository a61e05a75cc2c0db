"""Calls a `Host` through opreg's own FFI handler, by an id.

JAX's callbacks belong to an executable when it is lowered. XLA partitions later, and a callback
that is first seen then crashes the process.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import traceback
import weakref
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_uint32, c_void_p
from typing import Any, Final

import numpy as np

from opreg._errors import UnsupportedError
from opreg.jax import _native
from opreg.jax._callbacks import Host, Results, run_on_buffers
from opreg.jax._calls import struct_of


class _Call(ctypes.Structure):
    """The start of an `OpregCall`."""

    _fields_ = (
        ("size", c_uint32),
        ("host_minor", c_uint32),
        ("device", c_int32 * 2),
        ("stream_handle", c_void_p),
        ("fail", CFUNCTYPE(c_int, c_void_p, c_int32, c_char_p)),
    )

    @property
    def stream(self) -> int:
        return self.stream_handle or 0


class _Value(ctypes.Structure):
    """An `OpregValue` of a tensor, whose first field is the address of its data."""

    _fields_ = (("tag", c_int32), ("length", c_uint32), ("tensor", POINTER(c_void_p)))


class _Buffer:
    """XLA's memory, as `buffer_callback` shows it."""

    def __init__(self, address: int, like: Any, device: tuple[int, int]) -> None:
        self._address, self._like, self._device = address, like, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        shape, own = self._like.shape, self._like.dtype
        memory = (ctypes.c_char * (math.prod(shape) * own.itemsize)).from_address(self._address)
        return np.ndarray(shape, own, memory)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        shape, typestr = self._like.shape, self._like.dtype.str
        return {"shape": shape, "typestr": typestr, "data": (self._address, False), "version": 3}


class _Entry:
    def __init__(self, host: Host, operands: Results, results: Results, aliases: Any) -> None:
        self.host, self.aliases = host, aliases
        self.likes, self.count = [*operands, *results], len(operands)


_entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()
_ids = itertools.count(1)


class Keeper:
    """The ids that its `caller` gives are good for as long as it lives."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: list[_Entry] = []

    def __call__(self) -> None:
        """JAX keeps only what it could call."""

    def caller(
        self, will_meet: bool, host: Host, results: Results, aliases: Mapping[int, int]
    ) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            key = next(_ids)
            _entries[key] = entry = _Entry(host, [*map(struct_of, arrays)], results, aliases)
            self._entries.append(entry)
            function = _ADDRESS, key
            return _native.on_buffers(
                self._name, function, len(arrays), results, aliases, will_meet
            )(*arrays)

        return call


def _run(key: int, call: _Call, values: Any) -> None:
    if (entry := _entries.get(key)) is None:
        raise UnsupportedError("the program that was compiled with this kernel is gone")
    device = call.device[0], call.device[1]
    buffers = [_Buffer(values[i].tensor[0], like, device) for i, like in enumerate(entry.likes)]
    run_on_buffers(entry.host, entry.aliases, call, buffers[entry.count :], *buffers[: entry.count])


def _kernel(key: int, call: Any, values: Any, count: int) -> int:
    try:
        _run(key, call.contents, values)
    except BaseException as error:  # ctypes would only print it.
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {error} (at {where.filename}:{where.lineno})"
        return int(call.contents.fail(call, 0, text.encode(errors="replace")))
    return 0


_THUNK: Final = CFUNCTYPE(c_int, c_void_p, POINTER(_Call), POINTER(_Value), c_int32)(_kernel)
_ADDRESS: Final = ctypes.cast(_THUNK, c_void_p).value or 0
