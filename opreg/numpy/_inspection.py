"""Questions about a Tensor that are no op, and the array API's inspection of the namespace."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, default_device, root_of
from opreg._core.device import CPU, Device
from opreg._core.memory.overlap import tensors_overlap
from opreg._errors import ShapeError
from opreg._ops.shapes import normalize_axis
from opreg._symbolic import sym_prod
from opreg.numpy._conversion import tensor_of
from opreg.numpy._dtypes import isdtype
from opreg.numpy._protocols import implements

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_STANDARD_DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float32", "float64", "complex64", "complex128"),
)

implements(np.shape)(lambda a: tensor_of(a).shape)
implements(np.ndim)(lambda a: tensor_of(a).ndim)
implements(np.iscomplexobj)(lambda x: tensor_of(x).dtype.kind == "c")
implements(np.isrealobj)(lambda x: tensor_of(x).dtype.kind != "c")


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    x = tensor_of(a)
    if axis is None:
        return x.size
    axes = axis if isinstance(axis, (tuple, list)) else (axis,)
    return sym_prod(x.shape[normalize_axis(each, x.ndim)] for each in axes)


def _memory(x: Any) -> Any:
    """The array behind a real Tensor. One that is traced or abstract refuses."""
    return np.asarray(x.detach()) if type(x) is Tensor else x


def _overlap(numpys: Any, a: Any, b: Any, max_work: Any) -> bool:
    if any(type(x) is Tensor and x._buffer is not None and x.device is not CPU for x in (a, b)):
        return tensors_overlap(tensor_of(a), tensor_of(b))
    if type(a) is type(b) is Tensor and a._owner is b._owner is not None and not a._scalar:
        # Libraries ask this of an array and its conversion, to learn whether that is a copy.
        if a is b:
            return bool(a.size != 0)
        roots = root_of(a), root_of(b)
        if roots[0] is not roots[1] and any(root._aliasing is None for root in roots):
            return False
    return bool(numpys(_memory(a), _memory(b), max_work))


@implements(np.shares_memory)
def _shares_memory(a: Any, b: Any, /, max_work: Any = -1) -> bool:
    return _overlap(np.shares_memory, a, b, max_work)


@implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, /, max_work: Any = 0) -> bool:
    return _overlap(np.may_share_memory, a, b, max_work)


def check_api_version(version: str | None) -> None:
    if version is not None and version not in API_VERSIONS:
        raise ShapeError(f"The array API version {version!r} is not among {API_VERSIONS}.")


class Info:
    """What `opreg.numpy` offers, in the terms of the array API standard."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> list[Device]:
        """The CPU and the default device. `opreg backends` lists the others, by loading them."""
        return list(dict.fromkeys((CPU, default_device())))

    def default_dtypes(self, *, device: Any = None) -> dict[str, np.dtype[Any]]:
        return {
            "real floating": np.dtype(np.float64),
            "complex floating": np.dtype(np.complex128),
            "integral": np.dtype(np.int64),
            "indexing": np.dtype(np.int64),
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, np.dtype[Any]]:
        names = [name for name in _STANDARD_DTYPES if kind is None or isdtype(name, kind)]
        return {name: np.dtype(name) for name in names}
