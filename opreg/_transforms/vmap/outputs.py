"""The end of a `vmap`: its results as stacked arrays, and its writes."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

from opreg._core import Tensor
from opreg._core.describe import describe
from opreg._core.memory.overlap import share_memory
from opreg._core.results import is_array
from opreg._errors import ShapeError, UnsupportedError
from opreg._ir.sources import Source
from opreg._ops.basics import as_tensor
from opreg._ops.views import moved, with_batch
from opreg._symbolic import Sym, expect, known
from opreg._transforms.running import NUMBERS, Run, refuse_aliased_closure
from opreg._transforms.vmap.batch import Batch
from opreg._transforms.vmap.loop import stack
from opreg._transforms.vmap.values import Batched, Ragged

SUM: Final = "sum"  # In place of an axis for the batch.


def stacked(run: Run, batch: Batch, name: str, result: Any, axis: Any, is_scalar: bool) -> Any:
    result = _as_one_array(batch, name, result)
    is_batched = type(result) is Batched
    if axis is None:
        if is_batched:
            raise ShapeError(
                f"vmap: out_axes has None for {name}, but that differs among the elements. Give it "
                "an axis."
            )
        return run.kinds.to_caller(run.own(result), is_scalar) if type(result) is Tensor else result
    if not (is_batched or is_array(result) or isinstance(result, (*NUMBERS, Sym))):
        return result
    if axis is SUM and is_batched and result.total is not None:
        return run.kinds.to_caller(run.own(result.total))
    whole = with_batch(result.data if is_batched else as_tensor(result), is_batched, batch.size)
    if axis is SUM:
        return run.kinds.to_caller(whole.sum(axis=0))
    if not -whole.ndim <= axis < whole.ndim:
        raise ShapeError(
            f"vmap: out_axes has {axis} for {name}, which has {whole.ndim} axes with the batch"
        )
    return run.kinds.to_caller(run.own(moved(whole, 0, axis % whole.ndim)))


def _as_one_array(batch: Batch, name: str, result: Any) -> Any:
    if isinstance(result, Sym) and batch.numbers.varies(result):
        numbers = [batch.numbers.for_element(result, at) for at in range(int(batch.size))]
        return Batched(stack([as_tensor(number) for number in numbers]))
    if type(result) is not Ragged:
        return result
    first, *others = result.elements
    for other in others:
        for size, wanted in zip(other.shape, first.shape, strict=True):
            expect(size == wanted, partial(_unstackable, name, first, other))
    return Batched(stack(result.elements))


def _unstackable(name: str, first: Tensor, other: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"vmap: {name} is a {describe(first)} for one element and a {describe(other)} for another, "
        "which cannot be stacked. Return a fixed shape, as np.where gives in place of a mask."
    )


def store_writes(fn: Any, run: Run, batch: Batch, mapped: dict[int, tuple[Tensor, int]]) -> None:
    """All reach the caller's arrays, or none. `mapped` has the array and axis of each batch."""
    if not run.writes or known(batch.size == 0):
        return
    writes = [(source, _as_one_array(batch, source.name, new)) for source, new in run.writes]
    batches = {index: moved(whole, axis, 0) for index, (whole, axis) in mapped.items()}
    wholes = [batches.get(source.index, source.outer) for source in run.tracer.sources]
    refuse_aliased_closure(fn, [(source.name, wholes[source.index]) for source, _ in writes])
    for source, new in writes:
        if source.index in mapped:
            _refuse_overlap(source, run.tracer.sources, wholes, batches)
        elif type(new) is Batched or batch.has_read(source.value):
            how = "a batched value" if type(new) is Batched else "after reading it, a new value"
            raise UnsupportedError(
                f"under vmap, the function writes {how} into {source.name}, which all elements "
                "share, so that each would see the others' writes. Return the value, or pass an "
                "array with a place for each element and map it."
            )
    for source, new in writes:
        run.store(source, wholes[source.index], new.data if type(new) is Batched else new)


def _refuse_overlap(
    written: Source, sources: list[Source], wholes: list[Tensor], batches: dict[int, Tensor]
) -> None:
    """Each element must have the overlaps of the first, and none with another element."""
    own = batches[written.index]
    if known(own.shape[0] <= 1):
        return
    for other in sources:
        if not share_memory(own, wholes[other.index]):
            continue
        twin = batches.get(other.index)
        if (
            twin is None
            or share_memory(own[:1], twin[1:])
            or share_memory(own[1:], twin[:1])
            or (twin is not own and own.strides[0] != twin.strides[0])
        ):
            whose = "its other elements" if other is written else other.name
            raise UnsupportedError(
                f"under vmap, the function writes {written.name}, which shares memory with "
                f"{whose}, so that one element would see the writes of another. Pass a copy."
            )
