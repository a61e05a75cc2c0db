"""Calls through XLA's FFI: of a native kernel, with no Python in the call, or of any C function.

One handler, in handler.cpp, serves them all. It is built on first use, against the header of
the installed jaxlib. Each call site gives it a *plan*, whose layout that file describes.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import struct
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opreg._C import KernelBase
from opreg._core import CPU, Device
from opreg._core.schema_info import leaves
from opreg._errors import BuildError
from opreg._native import abi, get_include
from opreg._native.building import build
from opreg.jax._calls import Call, Operand, default_device, struct_of

TARGET = "opreg_native_v1"
# Tags of opreg.h, then this handler's own.
_NONE, _INT, _BOOL, _FLOAT, _DTYPE, _DEVICE, _STRING, _LIST, _COMPLEX = 0, 1, 2, 3, 5, 6, 8, 32, 33
_OPERAND, _RESULT, _NUMBER = -1, -2, -3
# A plan holds addresses, so one that a cache kept from another process must not run.
_PROCESS = int.from_bytes(os.urandom(7), "little")
_kernels: set[Any] = set()  # A compiled program may call one for as long as the process lives.
_sites = itertools.count()


class _Unfit(Exception):
    """This call has a value that no plan can hold."""


def _is_in_callback() -> bool:
    """Whether another thread runs Python though Python did not start it, as is so of XLA's."""
    started = [t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    frames = sys._current_frames()
    asking = sys._getframe().f_code  # The other shards that wait ask too.
    return any(not _is_under(frames[i], asking) for i in frames.keys() - started)


def _is_under(frame: Any, code: Any) -> bool:
    return any(each.f_code is code for each, _ in traceback.walk_stack(frame))


_IN_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool)(_is_in_callback)


@functools.cache
def handler() -> ctypes.CDLL | None:
    files = [Path(__file__).with_name(name) for name in ("rendezvous.cpp", "handler.cpp")]
    flags = [f"-I{jax.ffi.include_dir()}", "-pthread"]
    try:
        path = build(
            "xla_handler", "".join(map(Path.read_text, files)), "c++", flags, get_include()
        )
    except BuildError as error:
        warnings.warn(
            "under JAX, native kernels run through a slower callback, and every sharded axis of a "
            f"kernel's operands is gathered: {error}",
            stacklevel=2,
        )
        return None
    library = ctypes.CDLL(str(path))
    ctypes.c_int64.in_dll(library, "opreg_xla_process").value = _PROCESS
    address = ctypes.cast(_IN_CALLBACK, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "opreg_xla_in_callback").value = address
    for platform, function in (("cpu", library.opreg_xla_cpu), ("CUDA", library.opreg_xla_cuda)):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(function), platform=platform)
    return library


def function_for(call: Call, will_meet: bool) -> Callable[..., Any] | None:
    """The call as a function of its operands, if its kernel is native and a plan can hold it."""
    plan = plan_of(call, will_meet)
    if plan is None or handler() is None:
        return None
    return _planned(plan, call.results, call.aliases)


def on_buffers(
    name: str,
    function: tuple[int, int],
    count: int,
    results: Sequence[Any],
    aliases: Mapping[int, int],
    will_meet: bool,
) -> Callable[..., Any]:
    """For the address and the context of a kernel that takes `count` operands, then the results."""
    words = _string(name)
    for tag, length in ((_OPERAND, count), (_RESULT, len(results))):
        words += [word for i in range(length) for word in (tag, i, 0)]
    total = count + len(results)
    plan = _plan(default_device(), will_meet, *function, total, total + 1, *words)
    return _planned(plan, results, aliases)


def rendezvous(arrays: Sequence[Any], devices: int) -> Any:
    """The arrays, once each CPU device has come here. See rendezvous.cpp."""
    plan = _plan(CPU, False, 0, next(_sites), devices)
    return _planned(plan, [*map(struct_of, arrays)], {i: i for i in range(len(arrays))})(*arrays)


def _plan(device: Device, will_meet: bool, *words: int) -> np.ndarray[Any, Any]:
    return np.array([_PROCESS, abi.device_code(device)[0], will_meet, *words], np.int64)


def _planned(plan: Any, results: Sequence[Any], aliases: Mapping[int, int]) -> Callable[..., Any]:
    function = jax.ffi.ffi_call(TARGET, list(results), input_output_aliases=dict(aliases))
    return functools.partial(function, plan=plan)


def plan_of(call: Call, will_meet: bool = False) -> np.ndarray[Any, Any] | None:
    kernel = _kernel_of(call)
    fresh = call.outputs[: len(call.outputs) - len(call.info.written_at)]
    if not isinstance(kernel, KernelBase) or leaves(
        [output for output, is_number in zip(fresh, call.is_number, strict=False) if is_number],
        jax.ShapeDtypeStruct,
    ):
        return None
    writer = _Writer(call)
    try:
        for value in (call.op.name, *call.values, *fresh):
            writer.add(value)
    except (_Unfit, OverflowError, struct.error):
        return None
    _kernels.add(kernel)
    counts = len(call.values) + len(fresh), writer.values
    return _plan(call.device, will_meet, kernel.address, kernel.context, *counts, *writer.words)


def _kernel_of(call: Call) -> Any:
    impl = call.kernel()
    # Only the run can tell what a predicate says of a traced number.
    return None if impl is None or (impl.when is not None and call.has_numbers) else impl.fn


class _Writer:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.words: list[int] = []
        self.values = 0
        self._results = 0

    def add(self, value: Any) -> None:
        self.values += 1
        self.words += self._words(value)
        for item in value if isinstance(value, (list, tuple)) else ():
            self.add(item)

    def _words(self, value: Any) -> list[int]:
        if isinstance(value, Operand):
            return self._operand(value)
        if isinstance(value, jax.ShapeDtypeStruct):
            self._results += 1
            return [_RESULT, self._results - 1, _dtype(value.dtype)]
        if value is None or isinstance(value, (list, tuple)):
            return [_NONE, 0] if value is None else [_LIST, len(value)]
        if isinstance(value, int):
            return [_BOOL if isinstance(value, bool) else _INT, *_pack("q", value)]
        if isinstance(value, float):
            return [_FLOAT, *_pack("d", value)]
        if isinstance(value, complex):
            return [_COMPLEX, *_pack("dd", value.real, value.imag)]
        if isinstance(value, str):
            return _string(value)
        if isinstance(value, np.dtype):
            return [_DTYPE, _dtype(value)]
        if isinstance(value, Device):
            return [_DEVICE, *_pack("ii", *abi.device_code(value))]
        raise _Unfit

    def _operand(self, operand: Operand) -> list[int]:
        call, dtype = self.call, self.call.operands[operand.index].dtype
        if operand.index in call.aliases:
            return [_RESULT, call.aliases[operand.index], _dtype(dtype)]
        if not operand.is_number:
            return [_OPERAND, operand.index, _dtype(dtype)]
        # The handler reads such a number on the host, and gives it the tag that the schema says.
        at = next(i for i, value in enumerate(call.values) if operand in leaves(value, Operand))
        name = str(call.info.types[at])
        if call.device is not CPU or dtype not in _READABLE or "complex" in name or "(" in name:
            raise _Unfit
        tag = (
            _FLOAT if "float" in name or dtype.kind == "f" else _BOOL if dtype.kind == "b" else _INT
        )
        return [_NUMBER, operand.index, tag]


_READABLE = tuple(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))


def _pack(layout: str, *values: Any) -> list[int]:
    return [word for (word,) in struct.iter_unpack("=q", struct.pack(f"={layout}", *values))]


def _string(text: str) -> list[int]:
    data = text.encode()
    return [_STRING, len(data), *_pack(f"{len(data) // 8 * 8 + 8}s", data)]


def _dtype(dtype: np.dtype[Any]) -> int:
    code = abi.dtype_code(dtype)
    if code is None:
        raise _Unfit
    return _pack("BBH4x", *code)[0]
