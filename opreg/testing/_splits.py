"""Cuts a case along a free axis, joins the outputs of the parts, and makes cases worth cutting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from opreg._core import Array
from opreg._core.axes import BoundAxes, bind_axes
from opreg._core.schema_info import info_of
from opreg._schema.axes import ELLIPSIS
from opreg.testing._cases import Case, result_slots
from opreg.testing._running import Output, Run
from opreg.testing._values import Rng, epsilon, is_inexact, resampled, widened

FIRST_OF_ELLIPSIS = f"{ELLIPSIS}0"


def bound_of(case: Case) -> BoundAxes:
    tensor_at = info_of(case.op).tensor_at
    return bind_axes(case.op, [[s.value.shape for s in case.slots if s.at == i] for i in tensor_at])


def placed_outputs(run: Run) -> list[tuple[int, Output]]:
    """Each tensor among the outputs, with the position of its output in the functional form."""
    op, info = run.case.op, info_of(run.case.op)
    kept = [i for i, role in enumerate(info.returns) if role.kind != "written"]
    places = [kept.index(s.at) for s in result_slots(op, run.results) if s.at in kept]
    written = [s.at for s in run.case.slots if s.at in info.written_at]
    places += [len(kept) + info.written_at.index(at) for at in written]
    return list(zip(places, run.outputs, strict=False))


def stretched(case: Case, label: str, size: int, rng: Rng) -> Case:
    """With `size` of its own positions along a free axis, in any order, so each stays valid."""
    bound = bound_of(case)
    order = rng.permutation(size) % bound.sizes[label]
    arrays = [
        array.take(order, labels.index(label)) if label in labels else array
        for array, labels in zip(case.arrays, bound.operands, strict=True)
    ]
    return case.derive(f"{label} as {size}", arrays)


def with_batch(case: Case, size: int) -> Case:
    """With one more axis at the start of `...`."""
    arrays = []
    for array, (term, _) in zip(case.arrays, bound_of(case).tensors, strict=True):
        at = term.place(ELLIPSIS)
        arrays.append(array if at is None else np.stack([array] * size, at, dtype=array.dtype))
    return case.derive(f"a batch of {size} in ...", arrays)


def shortened(case: Case, size: int) -> Case:
    """With at most `size` positions along each free axis, where rounding hides little of a sum."""
    arrays = [
        array[(*(slice(size if label else None) for label in labels), ...)]
        for array, labels in zip(case.arrays, bound_of(case).operands, strict=True)
    ]
    return case.derive(f"the first {size} positions", arrays)


def with_room(case: Case, size: int) -> Case:
    """Each axis with under two positions has `size`, as such an axis hides what is done to it."""
    arrays = []
    for array, (term, shape) in zip(case.arrays, bound_of(case).tensors, strict=True):
        is_named = term.names is not None
        arrays.append(resampled(array, tuple(size if n < 2 and is_named else n for n in shape)))
    return case.derive(f"the shortest axes as {size}", arrays)


@dataclass(frozen=True)
class Split:
    """Along a free axis, at `cuts`. With none, into single positions that lack the axis."""

    label: str
    cuts: tuple[int, ...] = ()

    def parts(self, case: Case) -> list[Case]:
        bound = bound_of(case)
        size = bound.sizes[self.label]
        keys: Sequence[Any] = range(size)
        if self.cuts:
            keys = [slice(*ends) for ends in pairwise((0, *self.cuts, size))]

        def part(array: Array, labels: tuple[str | None, ...], key: Any) -> Array:
            if self.label not in labels:
                return array
            return array[(*[slice(None)] * labels.index(self.label), key, ...)]

        pairs = list(zip(case.arrays, bound.operands, strict=True))
        return [case.derive("", [part(*pair, key) for pair in pairs]) for key in keys]

    def joined(self, whole: Run, parts: Sequence[Run]) -> list[Output]:
        """What the parts say that the outputs of `whole` are. A ValueError if they do not join."""
        bound, outputs = bound_of(whole.case), []
        columns = zip(placed_outputs(whole), *(part.outputs for part in parts), strict=True)
        for (at, output), *pieces in columns:
            arrays, labels = [each.value for each in pieces], bound.output(at, output.value.ndim)
            if self.label in labels:
                join = np.concatenate if self.cuts else np.stack
                value = join(arrays, labels.index(self.label))
            else:
                count = math.prod(bound.sizes[each] for each in bound.free if each not in labels)
                value = _total(np.stack(arrays), output.value, count)
            outputs.append(output._replace(value=value))
        return outputs

    def __str__(self) -> str:
        if not self.cuts:
            return "one call for each element of that batch"
        return f"{self.label} split at {' and '.join(map(str, self.cuts))}"


def _total(terms: Array, whole: Array, count: int) -> Array:
    """Their sum, or `whole` where the rounding of `count` additions in a row explains the gap."""
    if not is_inexact(terms.dtype):
        return np.asarray(terms.sum(0, dtype=terms.dtype))
    total = widened(terms).sum(0)
    if total.shape == whole.shape:
        slack = (2 + count / 4) * epsilon(terms.dtype) * np.abs(widened(terms)).sum(0)
        total = np.where(np.abs(total - widened(whole)) <= slack, widened(whole), total)
    return np.asarray(total).astype(terms.dtype)
