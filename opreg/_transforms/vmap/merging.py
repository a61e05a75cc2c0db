"""One call of an op for a whole batch, by its `axes`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, Final

from opreg._core import Op, Tensor
from opreg._core.axes import Merge, merge_for
from opreg._core.schema_info import info_of, leaves, map_leaves, map_tensors
from opreg._ops.views import broadcast, contiguous, moved, reshape
from opreg._transforms.transform import call_pure
from opreg._transforms.vmap.values import Batched

_KINDS: Final = (Tensor, Batched)
_XP: Final = SimpleNamespace(moveaxis=moved, reshape=reshape, broadcast_to=broadcast)


def merge_of(op: Op, values: list[Any], size: Any, sums: bool = False) -> Merge | None:
    groups = [leaves(values[i], _KINDS) for i in info_of(op).tensor_at]
    shapes = [[value.shape for value in group] for group in groups]
    flags = [type(value) is Batched for group in groups for value in group]
    return merge_for(op, shapes, flags, size, sums)


def call_merged(op: Op, values: list[Any], merge: Merge) -> list[Any]:
    """The outputs of a pure op or a functional form. A sum over the batch is a plain Tensor."""
    tensor_at = info_of(op.original).tensor_at
    given = leaves([values[i] for i in tensor_at], _KINDS)
    operands = merge.operands(_XP, [v.data if type(v) is Batched else v for v in given])
    # A kernel that is right in a loop over a C-ordered batch may rest on that order.
    feed = (
        new if new is old else contiguous(new) for new, old in zip(operands, given, strict=True)
    )
    merged = list(values)
    for i in tensor_at:
        merged[i] = map_leaves(lambda _: next(feed), values[i], _KINDS)

    def split(at: int, tensor: Tensor) -> Any:
        return tensor if merge.is_summed(at) else Batched(merge.output(_XP, at, tensor))

    outputs = info_of(op).unpack(call_pure(op, merged))
    return [map_tensors(partial(split, at), output) for at, output in enumerate(outputs)]


def with_deferred_sums(outputs: list[Any], loop: Callable[[], list[Any]]) -> list[Any]:
    """Makes each sum over the batch a value whose elements `loop` gives, should one be needed."""
    flat = leaves(outputs, _KINDS)

    def elements(at: int) -> Tensor:
        return leaves(loop(), Batched)[at].data  # type: ignore[no-any-return]

    feed = (
        Batched.deferred(value, partial(elements, at)) if type(value) is Tensor else value
        for at, value in enumerate(flat)
    )
    return map_leaves(lambda _: next(feed), outputs, _KINDS)  # type: ignore[no-any-return]
