"""Guards compiled code on how the inputs that an op writes lie among the other inputs.

PyTorch looks at that once, when it compiles. Code for separate inputs may read one of them on the
wrong side of the write, and code for overlapping inputs has their offsets built in. So has the
code for a written view of an input.
"""

from __future__ import annotations

from typing import Any

import torch

from opreg._errors import UnsupportedError
from opreg.torch import _private
from opreg.torch._private import storage_address


def guard_writes(output: Any, fakes: list[torch.Tensor]) -> list[tuple[int, ...]]:
    """`fakes` are what the graph's ops write. Gives the overlaps that it is compiled for."""
    inputs = _private.tensor_inputs(output) if fakes else []
    storages = {*map(storage_address, fakes)}
    whole = {id(each.fake) for each in inputs}
    viewed = {storage_address(fake) for fake in fakes if id(fake) not in whole}
    written = [each for each in inputs if storage_address(each.fake) in storages]
    inputs = written + [each for each in inputs if storage_address(each.fake) not in storages]
    for each in written:
        if storage_address(each.fake) in viewed and each.real.storage_offset() == 0:
            _private.add_guard(output, "opreg_starts_its_storage", _starts_storage, [each])
    if not written or len(inputs) < 2:
        return []
    count = len(written)
    found = _overlaps(count, [each.real for each in inputs])
    if any(inputs[i].is_wrapped or inputs[j].is_wrapped for i, j, *_ in found):
        raise UnsupportedError(
            "an input that an op writes overlaps another by way of a tensor subclass, which "
            "PyTorch's compilers would lose. Pass a clone() of what is only read."
        )
    _private.add_guard(
        output, "opreg_same_overlaps", lambda *now: _overlaps(count, now) == found, inputs
    )
    return found


def _starts_storage(tensor: torch.Tensor) -> bool:
    return tensor.storage_offset() == 0


def _overlaps(count: int, tensors: Any) -> list[tuple[int, ...]]:
    """The pairs that overlap, of which one is among the first `count`, with their offsets."""
    storages = [*map(storage_address, tensors)]
    if len({*storages}) == len(storages):
        return []
    return [
        (i, j, int(tensors[i].storage_offset()), int(tensors[j].storage_offset()))
        for i in range(count)
        for j in range(i + 1, len(tensors))
        if storages[i] == storages[j] and _private.may_overlap(tensors[i], tensors[j], False)
    ]
