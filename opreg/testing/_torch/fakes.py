"""Holds a fake in torch to what only PyTorch's tensors have: strides, an offset and a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opreg._bits import arrays_overlap
from opreg._core import Array, Op
from opreg._core.memory.layout import dense_strides
from opreg._core.memory.overlap import address
from opreg._core.results import native
from opreg._core.schema_info import info_of
from opreg.testing._cases import Slot, argument_slots, private, result_slots
from opreg.testing._contract import Call, shapes_source
from opreg.testing._torch.examples import Place
from opreg.testing._torch.runner import values_in_torch
from opreg.torch import _private
from opreg.torch._adopt import forwarded
from opreg.torch._arrays import fits_torch, torch_dtype
from opreg.torch._fakes import fake_results
from opreg.torch._storages import shares_storage
from opreg.torch._tracing import faking


def check_fake(
    call: Call,
    values: list[Any],
    returned: Sequence[Slot],
    devices: Sequence[torch.device],
    place: Place | None,
    in_c_order: bool = False,
) -> None:
    """`values` and `returned` hold arrays that lie as the kernel's arguments and results did.

    The results have the fake's shapes. `in_c_order` says that the kernel got such copies.
    """
    op, place = call.op, place or Place()
    info, arguments = info_of(op), argument_slots(op, values)
    if not all(fits_torch(slot.value) for slot in (*arguments, *returned)):
        return
    with faking(_private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)):
        fakes = [_fake(slot.value, place.of(slot.at), in_c_order) for slot in arguments]
        try:
            results = _results(op, values_in_torch(op, private(values), fakes, place))
        except Exception:  # A fake that refuses makes a compiler fail, and never makes it wrong.
            return
    pairs = zip(returned, result_slots(op, results), strict=False)
    for j, (slot, (_, _, fake)) in enumerate(pairs):
        kind = info.returns[slot.at].kind
        device = devices[j] if devices else place.device
        if kind != "written" and (misfit := _misfit(fake, slot.value, device)):
            _report(call, slot, *misfit)
        elif kind != "written" and slot.value.size:
            base = next((k for k, each in enumerate(fakes) if shares_storage(fake, each)), None)
            if misfit := _other_view(slot.value, fake, arguments, base):
                _report(call, slot, *misfit)


def _fake(array: Array, device: torch.device, in_c_order: bool) -> torch.Tensor:
    strides = dense_strides(array.shape, 1, None) if in_c_order else _strides(array)
    dtype = torch_dtype(native(array.dtype))
    return torch.empty_strided(array.shape, strides, dtype=dtype, device=device)


def _results(op: Op, values: list[Any]) -> list[Any]:
    """As PyTorch gets them. For an op of its own, nothing mends a fake that returns an argument."""
    if (target := forwarded(op)) is None:
        return fake_results(op, values)
    args, kwargs = info_of(op).split(values)
    return info_of(op).unpack(target(*args, **kwargs))


def _strides(array: Array) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def _misfit(fake: torch.Tensor, array: Array, device: torch.device) -> tuple[str, ...] | None:
    """The claim, the fact and the cure."""
    if fake.device.type != device.type:
        cure = "take the device from an argument, as x.new_empty does."
        return f"a tensor on {fake.device.type}", f"one on {device.type}, another device", cure
    sizes: Any = zip(fake.shape, array.shape, strict=True)
    known = {size.node.expr: n for size, n in sizes if isinstance(size, torch.SymInt)}
    strides = tuple(
        s.node.expr.subs(known) if isinstance(s, torch.SymInt) else s for s in fake.stride()
    )
    axes = zip(array.shape, strides, _strides(array), strict=True)
    if array.size and any(n > 1 and getattr(a, "is_Integer", True) and a != b for n, a, b in axes):
        cure = (
            "make the result in the fake as the kernel does. torch.empty_like(x) follows the "
            "strides of x, and x.new_empty(shape) is contiguous."
        )
        return f"the strides {strides}", f"{_strides(array)}, other strides", cure
    return None


def _other_view(
    array: Array, fake: torch.Tensor, arguments: Sequence[Slot], base: int | None
) -> tuple[str, ...] | None:
    cure = "return from the fake the very view that the kernel takes, or else a new tensor."
    parent = next((a for a in arguments if arrays_overlap(a.value, array)), None)
    if base is None:
        return None if parent is None else ("a new tensor", f"a view of {parent.name!r}", cure)
    name, start = arguments[base].name, address(array) - address(arguments[base].value)
    if parent is None:
        return f"a view of {name!r}", "a new tensor", cure
    wanted = fake.storage_offset() * fake.itemsize
    if isinstance(wanted, int) and wanted != start:
        return f"the view of {name!r} at byte {wanted}", f"one at byte {start}", cure
    return None


def _report(call: Call, slot: Slot, claim: str, got: str, cure: str) -> None:
    claim = f"{shapes_source(call.op)} gives {claim} for {slot.name}"
    call.fault("abstract", (slot.at, cure), claim, f"{call.who} returned {got}", cure)
