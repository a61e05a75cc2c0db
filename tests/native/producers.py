"""Arrays of pretend devices, whose memory is the host's, and a way to read the probe's answers."""

import ctypes
import re

import numpy as np
import pytest

import opreg

CUDA, EXT_DEV = 2, 12
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def said(op, *args, **kwargs):
    with pytest.raises(opreg.KernelError) as caught:
        op(*args, **kwargs)
    return re.search("<(.*)>", str(caught.value))[1]


class Labelled:
    """A NumPy array that DLPack shows as another device's."""

    def __init__(self, array, index=0, kind=CUDA):
        self.array, self.place, self.streams = array, (kind, index), []
        self.shape, self.dtype = array.shape, array.dtype

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        name, offset = (b"dltensor_versioned", 32) if max_version else (b"dltensor", 0)
        tensor = _pointer(capsule, name) + offset
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.place
        # Some producers point at the start of the allocation, and give an offset.
        ctypes.c_uint64.from_address(tensor).value -= 256
        ctypes.c_uint64.from_address(tensor + 40).value += 256
        return capsule

    def copy(self):
        return type(self)(self.array.copy(), self.place[1], self.place[0])

    def __setitem__(self, key, other):
        self.array[key] = other.array


class Legacy(Labelled):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def in_records(array):
    """With strides that are no multiple of the itemsize."""
    records = np.zeros(array.shape, [("value", array.dtype), ("pad", "u1")])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "gapped": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "records": in_records,
}
