"""Runs an impl in torch as a `Runner` does one in NumPy."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from opreg._core import Array, Device, Op
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT, ROLE_KEYS
from opreg._core.results import native
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg.testing._cases import Case, argument_slots, map_slots
from opreg.testing._memory import FILLS, Block
from opreg.testing._running import Declined, Run, Runner
from opreg.testing._torch.examples import Place
from opreg.testing._torch.guards import Guards
from opreg.testing._torch.mirror import Mirror
from opreg.torch import _private
from opreg.torch._adopt import kernels_of
from opreg.torch._arrays import fits_torch, from_array
from opreg.torch._devices import accepts, key_of
from opreg.torch._kernels import kernel_of
from opreg.torch._results import typed_results
from opreg.torch._values import in_numpy, in_torch, refuse_numpy_generators


def impls_by_key(op: Op, place: Place) -> dict[str, list[Impl]]:
    """The kernels and the Composite, starting with those that the example's call would try."""
    table = {k: row for k, row in kernels_of(op).items() if k not in ROLE_KEYS - {"Composite"}}
    first = (key_of(place.device), DEFAULT, "Composite")
    return {key: table[key] for key in (*first, *table) if key in table}


def places_for(key: str, table: dict[str, list[Impl]], place: Place) -> list[Place]:
    """Where the impls in torch of one key can run here."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device("cpu"), *[accelerator] * (accelerator is not None)]
    places = [place, *(Place(d) for d in others if d is not None and d.type != place.device.type)]
    if key == "Composite":
        return places[:1]
    if key == DEFAULT:  # Also on a GPU for which it is the kernel.
        unserved = (p for p in places[1:] if key_of(p.device) not in (*table, "CPU"))
        return [place, *unserved]
    return [each for each in places if key_of(each.device) == key]


def values_in_torch(op: Op, values: list[Any], tensors: list[Any], place: Place) -> list[Any]:
    """The values as an impl in torch gets them, with these tensors."""
    feed = iter(tensors)
    values = map_slots(op, values, lambda _: next(feed))
    for i in info_of(op).device_at:
        values[i] = map_leaves(lambda _: place.device, values[i], Device)
    return in_torch(op, values)


def in_torch_layout(case: Case) -> Case:
    """The case, in C order if PyTorch cannot hold the example's own layout or byte order."""
    is_held = all(a.dtype.isnative if case.layouts else fits_torch(a) for a in case.arrays)
    if is_held:
        return case
    arrays = [array.astype(native(array.dtype)) for array in case.arrays]
    return case.derive("", arrays, layouts=case.layouts or ("C",) * len(arrays))


class TorchRunner(Runner):
    takes_torch = True

    def __init__(self, op: Op, impl: Impl, place: Place) -> None:
        self._declared, self._place = impl, place
        on_arrays = copy.copy(impl)
        on_arrays.origin, on_arrays.when = impl, impl.when and self._accepts
        super().__init__(op, on_arrays)
        self.place = None if place.device.type == "cpu" else place
        self.name += "" if self.place is None else f", on {place.device.type},"
        self.trusts_sizes = self._is_unprobed = True
        self._mirror = Mirror(kept=32)

    def run(self, case: Case, fill: int = FILLS[0], *, frozen: int | None = None) -> Run:
        if "reversed" in case.layouts:  # No torch tensor is.
            raise Declined
        return super().run(in_torch_layout(case), fill, frozen=frozen)

    def _accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        op = self.op
        values = info_of(op).join(args, kwargs)
        slots = argument_slots(op, values)
        tensors = [from_array(slot.value).to(self._place.of(slot.at)) for slot in slots]
        return accepts(op, self._declared, values_in_torch(op, values, tensors, self._place))

    def _send(self, run: Run, blocks: list[Block], views: dict[int, Array], layouts: Any) -> Any:
        self._run, self._blocks = run, blocks
        return super()._send(run, blocks, views, layouts)

    def _spy(self, /, *args: Any, **kwargs: Any) -> Any:
        op, info, run = self.op, info_of(self.op), self._run
        guards = Guards(run.fill, self._is_unprobed)
        devices = [self._place.of(slot.at) for slot in run.case.slots]
        tensors = self._mirror.lend(self._blocks, devices, guards)
        values = values_in_torch(op, info.join(args, kwargs), tensors, self._place)
        refuse_numpy_generators(op, values)
        before = [(_private.version_of(t), _layout(t)) for t in tensors]
        args, kwargs = info.split(values)
        guards.remember()
        with torch.no_grad(), guards:
            result = kernel_of(op, self._declared)(*args, **kwargs)
        if result is NotImplemented and self.is_composite:
            raise Declined
        guards.compare()
        if self._is_unprobed:
            self.trusts_sizes, self._is_unprobed = guards.has_raw_write, False
        self._mirror.fetch()
        if guards.has_overrun():
            run.overruns.append("a result, or another tensor that was allocated for the call")
        for k, (tensor, (version, layout)) in enumerate(zip(tensors, before, strict=True)):
            if changed := [name for name, now in _layout(tensor).items() if now != layout[name]]:
                run.relaid[k] = changed[0]
            is_frozen = any(run.arguments[k] is array for array in self._frozen)
            if is_frozen and _private.version_of(tensor) != version:
                raise ValueError("it wrote a read-only tensor")
        self._returned = [result]  # So that an error from here on is one in the results.
        results = typed_results(op, self._declared, values, result)
        run.devices = [tensor.device for tensor in leaves(results, torch.Tensor)]
        owners = dict(zip(map(id, tensors), run.arguments, strict=True))

        def as_array(tensor: torch.Tensor) -> np.ndarray:
            return owners[id(tensor)] if id(tensor) in owners else self._mirror.copy_of(tensor)

        self._returned = [info.pack(in_numpy(map_leaves(as_array, results, torch.Tensor)))]
        return self._returned[0]


def _layout(tensor: torch.Tensor) -> dict[str, Any]:
    """An axis of one element has no stride that matters, and an empty tensor none at all."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in steps if size > 1 and tensor.numel()]
    return {"shape": tensor.shape, "strides": strides, "memory": tensor.data_ptr()}
