"""Checks torch tensors against what a graph assumes of their layouts and overlaps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from opreg._bits import arrays_overlap
from opreg._core.memory.overlap import overlaps_itself
from opreg._ir.signature import SourceSpec
from opreg.torch import _private
from opreg.torch._storages import overlap, shares_storage
from opreg.torch._tracing import has_no_memory
from opreg.torch._values import has_flags


def memory_problem(specs: Sequence[SourceSpec], tensors: Sequence[torch.Tensor]) -> str:
    """Nothing, or why the graph would not do to these tensors what its function does."""
    for spec, tensor in zip(specs, tensors, strict=True):
        if spec.layout is not None and not _has_layout(tensor, spec.layout):
            want = "C order" if spec.layout == "C" else f"the strides {spec.layout}, in bytes"
            return f"{spec.name} must have {want}, which decided what shares its memory"
        if spec.placement is not None and not _is_placed(spec, tensor, tensors):
            other = specs[spec.placement.leader].name
            return f"{spec.name} must overlap {other} just as it did in the capture"
        if spec.written and (problem := _why_unwritable(spec, tensor)):
            return f"{spec.name} is written, but {problem}"
    if len(specs) > 1 and any(spec.written for spec in specs):
        stored = [*map(_private.unwrapped, tensors)]
        for pair in _neighbours(stored):
            i, j = sorted(pair, key=lambda at: not specs[at].written)
            is_new = specs[i].written and _group(specs, i) != _group(specs, j)
            if is_new and _overlap(stored[i], stored[j]):
                names = f"{specs[i].name} is written and overlaps {specs[j].name}"
                return f"{names}, which it did not in the capture"
    return ""


def _group(specs: Sequence[SourceSpec], at: int) -> int:
    placement = specs[at].placement
    if placement is None or placement.leader == at:
        return at
    return _group(specs, placement.leader)


def _has_layout(tensor: torch.Tensor, layout: Any) -> bool:
    return tensor.is_contiguous() if layout == "C" else _has_strides(tensor, layout)


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(n == 1 or a * tensor.itemsize == b for n, a, b in axes)


def _is_placed(spec: SourceSpec, tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    assert spec.placement is not None
    at, offset, strides = spec.placement
    leader = tensors[at]
    if strides is None:
        strides = tuple(stride * leader.itemsize for stride in leader.stride())
    a, b = _private.unwrapped(tensor), _private.unwrapped(leader)
    if not has_no_memory([a, b]):
        distance: Any = a.data_ptr() - b.data_ptr()
    elif shares_storage(a, b):
        distance = a.storage_offset() * a.itemsize - b.storage_offset() * b.itemsize
    else:
        return False
    return bool(distance == offset) and _has_strides(tensor, strides)


def _why_unwritable(spec: SourceSpec, tensor: torch.Tensor) -> str:
    if has_flags(tensor):
        return "is conjugated, negated or zero only by a flag"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "was made in inference mode"
    if spec.placement is None and _repeats_elements(tensor):
        return "has elements that share memory"
    return ""


def _repeats_elements(tensor: torch.Tensor) -> bool:
    if all(type(n) is int for n in (*tensor.shape, *tensor.stride())):
        return not tensor.is_contiguous() and overlaps_itself(_outline(tensor, 4096))
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(type(stride) is int and stride == 0 and size > 1 for size, stride in pairs)


def _neighbours(tensors: list[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """The pairs whose storages meet. Two from `from_numpy` do, with no storage in common."""
    spans = sorted((*_span(tensor), at) for at, tensor in enumerate(tensors))
    reaching: list[tuple[int, int]] = []
    for start, end, at in spans:
        reaching = [each for each in reaching if each[0] > start]
        yield from ((other, at) for _, other in reaching)
        reaching.append((end, at))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if has_no_memory([tensor]):
        place = -_private.storage_address(tensor)
        return place, place + 1
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if has_no_memory([a, b]):
        return overlap(a, b)
    outlines = _outline(a, a.data_ptr()), _outline(b, b.data_ptr())
    return a.device == b.device and a.numel() * b.numel() > 0 and arrays_overlap(*outlines)


def _outline(tensor: torch.Tensor, address: int) -> Any:
    """An array in the tensor's place, for NumPy's exact tests. It is never read."""
    interface = {
        "data": (address or 4096, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(type("Outline", (), {"__array_interface__": interface})())
