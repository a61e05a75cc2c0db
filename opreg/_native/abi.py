"""Python's copy of the numbers and structs of include/opreg/opreg.h."""

from __future__ import annotations

from ctypes import Structure, c_char_p, c_uint32, c_void_p
from typing import Any, Final

import numpy as np

from opreg._core.abstract_eval import as_dtype
from opreg._core.device import DLPACK_DEVICES, Device

MAJOR, MINOR = 1, 0
DEFINE, KERNEL, ABSTRACT = 1, 2, 3
OVERRIDE, EFFECTFUL, STRIDED, RELEASE_GIL = 1, 2, 4, 8

DTypeCode = tuple[int, int, int]  # An OpregDType: code, bits, lanes.

_OTHER_DEVICE: Final = 12
_DEVICE_TYPES: Final = {name: number for number, name in reversed(DLPACK_DEVICES.items())}
_FLOAT8: Final = (
    "e3m4",
    "e4m3",
    "e4m3b11fnuz",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0fnu",
)

# Types narrower than a byte are left out: ml_dtypes pads them, and DLPack packs them.
DTYPE_CODES: Final[dict[str, DTypeCode]] = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (64, 128)},
    **{f"float8_{name}": (code, 8, 1) for code, name in enumerate(_FLOAT8, 7)},
}
_DTYPE_NAMES: Final = {code: name for name, code in DTYPE_CODES.items()}


class Entry(Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("flags", c_uint32),
        ("op", c_char_p),
        ("text", c_char_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
        ("signature", c_char_p),
        ("location", c_char_p),
    )


class Plugin(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("min_host_minor", c_uint32),
        ("entry_size", c_uint32),
        ("entry_count", c_uint32),
        ("entries", c_void_p),
        ("error", c_char_p),
    )


def dtype_code(dtype: np.dtype[Any]) -> DTypeCode | None:
    return DTYPE_CODES.get(dtype.name)


def dtype_of_code(code: DTypeCode) -> np.dtype[Any] | None:
    name = _DTYPE_NAMES.get(code)
    return None if name is None else as_dtype(name)


def device_code(device: Device) -> tuple[int, int]:
    return _DEVICE_TYPES.get(device.type, _OTHER_DEVICE), device.index
