"""The last resort of `vmap`: one call for each element, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opreg._core import Device, Op, Tensor, abstract_tensor, needs_grad
from opreg._core.abstract_eval import infer
from opreg._core.describe import describe, user_line
from opreg._core.memory.indices import same_structure
from opreg._core.schema_info import info_of, leaves, map_leaves, map_tensors
from opreg._errors import UnsupportedError
from opreg._ir.symbols import Substitution
from opreg._ops.basics import full
from opreg._ops.gather import concatenate
from opreg._ops.views import getitem
from opreg._symbolic import Sym, symbols_of
from opreg._transforms.transform import call_pure
from opreg._transforms.vmap.numbers import ElementNumbers
from opreg._transforms.vmap.values import VARYING, Batched, Ragged


def call_for_each(
    op: Op,
    values: list[Any],
    elements_of: Callable[[Any], list[Tensor]],
    count: int,
    numbers: ElementNumbers,
) -> list[Any]:
    """The outputs of a pure op, with a `Batched` or a `Ragged` for each Tensor."""
    info, columns = info_of(op), {id(v): elements_of(v) for v in leaves(values, VARYING)}
    rows = []
    for at in range(count):
        own = map_leaves(lambda value: columns[id(value)][at], values, VARYING)  # noqa: B023
        rows.append(info.unpack(call_pure(op, numbers.for_element(own, at))))
    return _joined(op, rows, numbers)  # type: ignore[no-any-return]


def unstack(batch: Tensor, count: int) -> list[Tensor]:
    """By halves where a backward may follow, as that fills the whole of what was indexed."""
    if count <= 8 or not needs_grad(batch):
        return [getitem(batch, (at, ...)) for at in range(count)]
    half = count // 2
    return unstack(batch[:half], half) + unstack(batch[half:], count - half)


def stack(elements: Sequence[Tensor]) -> Tensor:
    return concatenate([getitem(element, None) for element in elements], 0)


def _joined(op: Op, items: list[Any], numbers: ElementNumbers) -> Any:
    """One nest for the same nest of each element."""
    first = items[0]
    if all(isinstance(item, (int, float, complex, Sym)) for item in items):
        return numbers.number_for(items)
    if any(type(item) is not type(first) for item in items):
        raise _unlike(op, "results of different kinds")
    if type(first) is Tensor:
        for item in items:
            if (item.dtype, item.ndim) != (first.dtype, first.ndim):
                raise _unlike(op, f"a {describe(first)} and a {describe(item)}")
        shape = tuple(map(numbers.number_for, zip(*[item.shape for item in items], strict=True)))
        return Ragged(items, shape) if numbers.varies(shape) else Batched(stack(items), items)
    if isinstance(first, (list, tuple, dict)):
        keys = list(first) if isinstance(first, dict) else range(len(first))
        for item in items:
            if len(item) != len(first) or (isinstance(item, dict) and list(item) != keys):
                raise _unlike(op, "different numbers of results")
        parts = [_joined(op, [item[key] for item in items], numbers) for key in keys]
        if isinstance(first, dict):
            return dict(zip(keys, parts, strict=True))
        return type(first)(parts)
    if not all(item is first or same_structure(item, first) for item in items):
        raise _unlike(op, f"a different {type(first).__name__}")
    return first


def _unlike(op: Op, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"under vmap, {op.original.name} at {user_line()} gives {what} for two elements, so that "
        "one run of the function cannot stand for both. Call it in a Python loop."
    )


def call_for_none(op: Op, values: list[Any], device: Device) -> Any:
    """The outputs for an empty batch, by the Abstract impl."""
    likes = map_leaves(
        lambda x: abstract_tensor(x.shape, x.dtype, device), values, (Tensor, Batched)
    )

    def some_number(size: Any) -> Any:
        unknown = {symbol: symbol.min or 0 for symbol in symbols_of(size) if symbol.from_data}
        return Substitution(unknown).apply(size)

    def nothing(like: Tensor) -> Batched:
        return Batched(full([0, *map(some_number, like.shape)], 0, like.dtype, device))

    outputs = infer(op, info_of(op), likes, device)[0]
    return map_tensors(nothing, map_leaves(some_number, outputs, Sym))
