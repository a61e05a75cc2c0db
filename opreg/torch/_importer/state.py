"""The model's parameters, buffers and constants, as copies that the graph holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from opreg._core import Array, Tensor, wrap
from opreg._errors import UnsupportedError
from opreg.torch._arrays import materialized, numpy_dtype, to_array
from opreg.torch._private import is_fake


def _with_data(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or is_fake(tensor):
        raise UnsupportedError(f"{name} has no data. Load the weights before you export the model.")
    return materialized(tensor.detach())


def _copy(tensor: torch.Tensor) -> Array:
    return to_array(tensor.cpu()).copy(order="K")


def constant(tensor: torch.Tensor) -> Array:
    """Read-only, so that a capture holds it as it is."""
    array = _copy(_with_data("a constant", tensor))
    array.flags.writeable = False
    return array


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def copies(given: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    """Tied tensors become one Tensor, and others that share memory go on sharing it."""
    by_storage: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in given.items():
        tensor = _with_data(name, tensor)
        by_storage[tensor.untyped_storage()._cdata][name] = tensor
    result = {}
    for group in by_storage.values():
        distinct = {_place(tensor): tensor for tensor in group.values()}
        arrays = (
            _views(list(distinct.values())) if len(distinct) > 1 else map(_copy, distinct.values())
        )
        made = dict(zip(distinct, map(wrap, arrays), strict=True))
        result.update({name: made[_place(tensor)] for name, tensor in group.items()})
    return result


def _views(tensors: list[torch.Tensor]) -> list[Array]:
    whole = torch.empty(0, dtype=torch.uint8, device=tensors[0].device)
    memory = _copy(whole.set_(tensors[0].untyped_storage()))
    return [
        np.ndarray(
            tuple(each.shape),
            numpy_dtype(each.dtype),
            memory,
            int(each.storage_offset()) * each.element_size(),
            [stride * each.element_size() for stride in each.stride()],
        )
        for each in tensors
    ]
