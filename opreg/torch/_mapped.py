"""The derivatives of a batch that one call has computed.

An op's backward and JVP see one element, and never the batch. So one that looks across all that it
gets, as a clip by the norm does, gives what it gives in a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch

from opreg._core.schema_info import leaves
from opreg._core.stack import setting
from opreg.torch._backwards import backward_in_torch
from opreg.torch._primitives import KEPT, Batch, Primitive, each, replaced
from opreg.torch._private import Level
from opreg.torch._pullbacks import TorchTensors
from opreg.torch._reading import works_in_place
from opreg.torch._saved import Slot
from opreg.torch._sums import Sum, elements_of, summing

# A backward holds the gradient of a shared argument for each element, up to this many numbers.
_MAX_HELD: Final = 2**24


class Mapped(Primitive):
    """`inner` for each element of a batch, with `run` to give the outputs in any way."""

    def __init__(self, inner: Primitive, batch: Batch, run: Callable[[Any], list[Any]]) -> None:
        self.op, self.has_views = inner.op, inner.has_views
        self.saves, self.constants = inner.saves, inner.constants  # type: ignore[method-assign]
        self._inner, self._batch, self._run = inner, batch, run

    def run(self, values: list[Any]) -> list[Any]:
        return self._run(values)

    def batch(self, values: list[Any], batch: Batch) -> list[Any]:
        return Mapped(self, batch, partial(each, self._run, batch=batch))(values)

    def vjp(self, values: list[Any], outputs: list[Any], grads: Any, wanted: Any) -> TorchTensors:
        own, given = self._batch.flags, [values, outputs, [*grads]]
        flags = [*own, *[True] * len(leaves(given[1:], KEPT))]
        trios = zip(leaves(values, KEPT), own, wanted, strict=True)
        held = sum(math.prod(x.shape) for x, is_batched, want in trios if want and not is_batched)
        size = leaves(grads, torch.Tensor)[0].shape[0]
        if type(size * held) is not int or size * held <= _MAX_HELD or size == 1:
            return self._whole_vjp(given, self._batch._replace(flags=flags), wanted)
        first, second = (
            self.vjp(*_part(given, flags, *ends), wanted)  # type: ignore[call-arg]
            for ends in ((0, size // 2), (size // 2, size))
        )
        return [
            a if a is None else torch.cat([a, b]) if is_batched else a + b  # type: ignore[list-item, operator]
            for a, b, is_batched in zip(first, second, own, strict=True)
        ]

    def _whole_vjp(self, given: list[Any], batch: Batch, wanted: Any) -> TorchTensors:
        own, totals = self._batch.flags, {}
        # The elements of a Sum come from the arguments of its call, which must stay as they were.
        may_sum = backward_in_torch(self.op) is None or not works_in_place(self.op, "Autograd")

        def of_element(given: list[Any]) -> Any:
            with setting(summing, (*summing.get(), Level().number) if may_sum else ()):
                found = [*self._inner.vjp(given[0], given[1], given[2], wanted)]
            for at, gradient in enumerate(found):
                if isinstance(gradient, Sum) and not own[at]:
                    totals[at], found[at] = gradient.total, None
            return elements_of(found)

        return [
            totals.get(at) if g is None else g if own[at] else g.sum(0)
            for at, g in enumerate(each(of_element, given, batch))
        ]

    def jvp(self, values: list[Any], outputs: list[Any], tangents: Any) -> TorchTensors:
        own = self._batch.flags
        flags = [*own, *[True] * len(leaves(outputs, KEPT))]
        flags += [flag for flag, t in zip(own, tangents, strict=True) if t is not None]
        return each(  # type: ignore[no-any-return]
            lambda given: [*self._inner.jvp(*given)],
            [values, outputs, [*tangents]],
            self._batch._replace(flags=flags),
        )


def _part(nest: Any, flags: list[bool], start: int, stop: int) -> Any:
    def part(x: Any, is_batched: bool) -> Any:
        if is_batched and type(x) is Slot:
            return Slot((stop - start, *x.shape[1:]), x.dtype, x.index)
        return x[start:stop] if is_batched else x

    return replaced(nest, map(part, leaves(nest, KEPT), flags), KEPT)
