"""Copies between NumPy's memory and a torch device's that keep strides, offsets and overlap."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg._core import Array
from opreg._core.memory.overlap import address
from opreg.testing._memory import Block
from opreg.testing._torch.guards import Guards, bytes_of, tensor_in
from opreg.torch._arrays import materialized, numpy_dtype, to_array, torch_dtype


class _Pair(NamedTuple):
    theirs: torch.Tensor  # Both are bytes.
    ours: Array


class Mirror:
    """Gives each piece of PyTorch's memory one array, and keeps the latest alive.

    So two arrays overlap if their tensors did, even those of two calls.
    """

    def __init__(self, kept: int | None = None) -> None:
        self._lent: list[_Pair] = []
        self._found: deque[_Pair] = deque(maxlen=kept)

    def lend(
        self, blocks: Sequence[Block], devices: Sequence[torch.device], guards: Guards
    ) -> list[torch.Tensor]:
        """The blocks' members, in order, each on its device. `fetch` copies them back."""
        self._lent, tensors = [], {}
        for block in blocks:
            whole = guards.allocate(block.memory.size, devices[min(block.members)])
            self._lent.append(_Pair(bytes_of(whole), block.memory))
            self._lent[-1].theirs.copy_(torch.from_numpy(block.memory))
            starts = {k: _start(array, block) for k, array in block.members.items()}
            low = min(starts.values()) // 64 * 64  # So only an offset layout has an offset.
            storage = whole[low:]
            for k, array in block.members.items():
                size = array.itemsize
                strides = [stride // size for stride in array.strides]
                offset = (starts[k] - low) // size
                tensors[k] = tensor_in(
                    storage, torch_dtype(array.dtype), offset, array.shape, strides
                )
        return [tensors[k] for k in range(len(tensors))]

    def fetch(self) -> None:
        for theirs, ours in self._lent:
            torch.from_numpy(ours).copy_(theirs)

    def copy_of(self, tensor: torch.Tensor) -> Array:
        tensor = materialized(tensor)
        dtype, size = numpy_dtype(tensor.dtype), tensor.itemsize
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        length = size * (1 + sum((n - 1) * stride for n, stride in steps))
        theirs, ours = self._pair_of(tensor, length)
        start = tensor.data_ptr() - theirs.data_ptr()
        torch.from_numpy(ours[start : start + length]).copy_(theirs[start : start + length])
        strides = [stride * size for stride in tensor.stride()]
        return np.ndarray(tensor.shape, dtype, ours.data, start, strides)

    def array_of(self, tensor: torch.Tensor) -> Array:
        """The tensor's own memory if that is the CPU's, and else a copy."""
        return to_array(tensor.detach()) if tensor.is_cpu else self.copy_of(tensor)

    def _pair_of(self, tensor: torch.Tensor, length: int) -> _Pair:
        for pair in (*self._lent, *self._found):
            start = tensor.data_ptr() - pair.theirs.data_ptr()
            if pair.theirs.device == tensor.device and 0 <= start <= pair.ours.size - length:
                return pair
        theirs = bytes_of(tensor.untyped_storage())
        raw = np.empty(len(theirs) + 64, np.uint8)
        start = (theirs.data_ptr() - address(raw)) % 64
        self._found.append(_Pair(theirs, raw[start : start + len(theirs)]))
        return self._found[-1]


def _start(array: Any, block: Block) -> int:
    return address(array) - address(block.memory) if array.size else 0
