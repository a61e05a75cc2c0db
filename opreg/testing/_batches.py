"""Batches of an op's inputs, and one call of its Vmap impl on such a batch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from opreg._context import using
from opreg._core import Array, Device, Tensor
from opreg._core.abstract_eval import run_impl
from opreg._core.describe import describe
from opreg._core.impls import Impl
from opreg._core.results import conform
from opreg._core.schema_info import info_of, map_tensors, tensors_in
from opreg._transforms.vmap.batch import VmapContext
from opreg.numpy._tensor import tensor
from opreg.testing._cases import Case, result_slots
from opreg.testing._deriving import sizes_of
from opreg.testing._memory import show_change
from opreg.testing._running import Declined, Misreturned, Output, outputs_of

_MOST_ELEMENTS: Final = 1 << 20  # In a batch as long as one of the example's axes.
_MOST_ALONE: Final = 8


def batch_sizes(case: Case) -> list[int]:
    """One that no axis has, then those that let a wrong axis pass for the batch, then 1."""
    sizes, count = sizes_of(case), sum(array.size for array in case.arrays)
    unlike = next(n for n in itertools.count(2) if n not in sizes)
    alike = [n for n in sizes if n > 1 and n * count <= _MOST_ELEMENTS]
    return [unlike, *alike[:3], 1]


def batched_sets(case: Case, *, thorough: bool) -> list[frozenset[int]]:
    """Which tensors to batch: all, each alone, and if `thorough` all but each. Written ones are."""
    slots, written_at = case.slots, info_of(case.op).written_at
    every = frozenset(range(len(slots)))
    written = frozenset(k for k in every if slots[k].at in written_at)
    lists = [[*ks] for _, ks in itertools.groupby(sorted(every), lambda k: slots[k].at)]
    chosen = [k for ks in lists for k in dict.fromkeys([*ks[:2], ks[-1]])][:_MOST_ALONE]
    sets = [every, *({k} for k in chosen), *(every - {k} for k in chosen if thorough)]
    return [each for each in dict.fromkeys(written | each for each in sets) if each]


@dataclass(frozen=True)
class Batch:
    """Cases that differ only in the tensors at the positions in `batched`."""

    elements: Sequence[Case]
    batched: frozenset[int]
    is_strided: bool = False  # The batch is innermost in memory, as `in_axes=-1` leaves it.

    def with_element(self, at: int, case: Case) -> Batch:
        """`case` in one place. The other elements take its shared tensors and its dtypes."""

        def fitted(other: Case) -> Case:
            pairs = enumerate(zip(other.arrays, case.arrays, strict=True))
            arrays = [
                old.astype(new.dtype) if k in self.batched else new for k, (old, new) in pairs
            ]
            return case.derive("", arrays)

        elements = [case if i == at else fitted(other) for i, other in enumerate(self.elements)]
        return replace(self, elements=elements)

    def run(self, impl: Impl, device: Device) -> list[list[Output]]:
        """The outputs for each element. The impl gets and may return what it does under `vmap`."""
        case = self.elements[0]
        op, info = case.op, info_of(case.op)
        given = [tensor(self._array(k), device=device) for k in range(len(case.arrays))]
        before = [each.numpy().copy() for each in given]
        args, kwargs = info.split(case.values_on(device, given))
        with using(device=device):
            result = run_impl(op, impl.fn, (self._context(), *args), kwargs)
        after = [each.numpy() for each in given]
        for slot, old, new in zip(case.slots, before, after, strict=True):
            if slot.at not in info.written_at and (change := show_change(old, new)):
                raise Misreturned(f"it wrote argument {slot.name!r}, which has no `!`: {change}")
        if result is NotImplemented:
            raise Declined
        if result is None and all(role.kind == "written" for role in info.returns):
            results = [None] * len(info.returns)
        else:
            results = conform(op, info, "Vmap", result)
        return self._unstacked(results, after)

    def _array(self, k: int) -> Array:
        first = self.elements[0]
        array, axes = first.arrays[k], list(range(first.arrays[k].ndim))
        if first.layouts and first.layouts[k] == "transposed":
            axes.reverse()
        if k in self.batched:
            array = np.stack([element.arrays[k] for element in self.elements], dtype=array.dtype)
            axes = [axis + 1 for axis in axes]
            axes.insert(len(axes) if self.is_strided else 0, 0)
        return array.transpose(axes).copy().transpose(np.argsort(axes).tolist())

    def _context(self) -> VmapContext:
        case = self.elements[0]
        info = info_of(case.op)
        held = case.holding([k in self.batched for k in range(len(case.arrays))])
        flags: dict[str, Any] = dict.fromkeys(info.names, False)
        flags |= {info.names[i]: held[i] for i in info.tensor_at if held[i] is not None}
        return VmapContext(len(self.elements), SimpleNamespace(**flags), case.op)

    def _unstacked(self, results: list[Any], arguments: list[Array]) -> list[list[Output]]:
        for slot in result_slots(self.elements[0].op, results):
            if tuple(slot.value.shape[:1]) != (len(self.elements),):
                raise Misreturned(
                    f"{slot.name} is {describe(slot.value)}, whose first axis is not the batch"
                )
        on_host = {id(each): each.numpy() for each in tensors_in(results)}

        def element(at: int, case: Case) -> list[Output]:
            def part(whole: Tensor) -> Array:
                return on_host[id(whole)][at, ...]

            own = {k: arguments[k][at, ...] for k in self.batched}
            return outputs_of(case, map_tensors(part, results), own)

        return list(itertools.starmap(element, enumerate(self.elements)))

    def __str__(self) -> str:
        case = self.elements[0]
        names = ", ".join(repr(case.slots[k].name) for k in sorted(self.batched))
        which = "every tensor" if len(self.batched) == len(case.slots) > 1 else names
        layout = ", innermost in memory" * self.is_strided
        return f"a batch of {len(self.elements)} for {which}{layout}"
