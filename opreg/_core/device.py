"""Devices, and how to tell which one a buffer lives on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NoReturn

import numpy as np

from opreg._core import hooks
from opreg._core.keys import DEFAULT, ROLE_KEYS, canonical_key
from opreg._errors import DeviceError, RegistrationError

_devices: dict[tuple[str, int], Device] = {}
_spelled: dict[str, Device] = {}
_buffer_types: dict[type, Callable[[Any], Device]] = {}

# DLPack's device types. Pinned host memory (3, 11) is the CPU's, and managed memory (13) CUDA's.
DLPACK_DEVICES: Final = {
    **{1: "cpu", 2: "cuda", 3: "cpu", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi", 10: "rocm"},
    **{11: "cpu", 12: "ext_dev", 13: "cuda", 14: "xpu", 15: "webgpu", 16: "hexagon", 17: "maia"},
    18: "trn",
}


class Device:
    """Where data lives: `Device("cpu")`, `Device("cuda:1")` or `Device("npu", 1)`.

    The device need not be present. An index that is left out is 0.
    """

    # There is one object for each device, so equality is identity.
    __slots__ = ("_key", "index", "type")
    type: str
    index: int
    _key: str

    def __new__(cls, device: str | Device, index: int | None = None) -> Device:
        if isinstance(device, Device):
            if index is None:
                return device
            device = device.type
        if not isinstance(device, str):
            raise DeviceError(
                f'a device is a str such as "cpu" or "cuda:1", not {type(device).__name__}'
            )
        text = device if index is None else f"{device}:{index}"
        return _spelled.get(text) or _spelled.setdefault(text, _parse(text))

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a Device is frozen")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name!r}: a Device is frozen")


def _parse(text: str) -> Device:
    name, colon, digits = text.partition(":")
    if not name.isidentifier() or (colon and not (digits.isdecimal() and len(digits) < 10)):
        raise DeviceError(f'{text!r} is not a device. Write a name and an index, as in "cuda:1".')
    try:
        key = canonical_key(name)
    except RegistrationError as error:
        raise DeviceError(str(error).replace("is not a key", "is not a device")) from None
    if key in ROLE_KEYS:
        raise DeviceError(f"{text!r} is not a device. For a tensor with no data, use abstract().")
    if key == DEFAULT:
        raise DeviceError(f'{text!r} is a key, not a device. Name one, such as "cpu".')
    index = int(digits or 0)
    if key == "CPU" and index:
        raise DeviceError(f'{text!r} is not a device: there is only one "cpu".')
    device = object.__new__(Device)
    for field, value in (("type", key.lower()), ("index", index), ("_key", key)):
        object.__setattr__(device, field, value)
    return _devices.setdefault((key, index), device)


CPU: Final = Device("cpu")


def register_buffer_type(cls: type, device_of: Callable[[Any], Device]) -> None:
    """Makes a call on bare instances of `cls` go to the kernels of their device."""
    _buffer_types[cls] = device_of


def unregister_buffer_type(cls: type) -> None:
    _buffer_types.pop(cls, None)


def dlpack_code(device: Device) -> int:
    """DLPack's number for the type of a device. It has one, 12, for all that it does not know."""
    return next((code for code, name in DLPACK_DEVICES.items() if name == device.type), 12)


def device_of_buffer(obj: object) -> Device | None:
    """The device of a NumPy array, a registered buffer or a DLPack producer; else None."""
    cls = type(obj)
    if cls is np.ndarray:
        return CPU
    for base in cls.__mro__:
        if device_of := _buffer_types.get(base):
            return Device(device_of(obj))
    if isinstance(obj, type):
        return None
    try:
        kind, index = obj.__dlpack_device__()  # type: ignore[attr-defined]
        name = DLPACK_DEVICES[kind]
        device: Device | None = CPU if name == "cpu" else Device(name, int(index))
    except (AttributeError, BufferError, LookupError, TypeError, ValueError):
        device = CPU if issubclass(cls, np.ndarray) else None
    is_unknown = device is None or device.type not in ("cpu", "cuda")
    return device_of_buffer(obj) if is_unknown and hooks.driver.load_vendor_of(obj) else device
