"""Runs an op's backward or JVP impl for a call that `vmap` has batched.

The impl sees one element, and never the batch. So one that looks across all that it gets, as a
clip by the norm does, gives what it gives in a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opreg._core.pytree import flatten
from opreg._core.schema_info import map_tensors, tensors_in
from opreg._errors import ConversionError
from opreg._ops.basics import full_like
from opreg._ops.views import getitem
from opreg._transforms.vmap import mapped_by
from opreg._transforms.vmap.loop import stack
from opreg._transforms.vmap.outputs import SUM

Rule = Callable[[list[Any], Any], Any]  # Gives a list of Tensors and Nones.


def for_each_element(
    fn: Rule, levels: Sequence[Sequence[bool]], inputs: list[Any], others: Any, sums: bool = False
) -> list[Any]:
    """`fn(inputs, others)` under one `vmap` for each level, which says which inputs it maps.

    With `sums`, there is a result for each input, and that of a shared one is summed.
    """
    for flags in reversed(levels):
        fn = partial(_one_level, fn, flags, sums)
    return fn(inputs, others)  # type: ignore[no-any-return]


def _one_level(
    fn: Rule, flags: Sequence[bool], sums: bool, inputs: list[Any], others: Any
) -> list[Any]:
    in_spec = flatten(([0 if flag else None for flag in flags], 0))
    out_spec = flatten([0 if flag else SUM for flag in flags] if sums else 0)
    try:
        return mapped_by(fn, in_spec, out_spec)(inputs, others)  # type: ignore[no-any-return]
    except ConversionError:  # It reads data, which it may for one element at a time.
        mapped = [x for x, flag in zip(inputs, flags, strict=True) if flag]
        count = int(tensors_in([mapped, others])[0].shape[0])
        if not count:
            raise
    rows = []
    for at in range(count):
        pick = partial(map_tensors, partial(getitem, key=(at, ...)))
        own = [pick(x) if flag else x for x, flag in zip(inputs, flags, strict=True)]
        rows.append(fn(own, pick(others)))
    found = [_stacked(column) for column in zip(*rows, strict=True)]
    return [
        x.sum(axis=0) if sums and x is not None and not flags[at] else x
        for at, x in enumerate(found)
    ]


def _stacked(column: Sequence[Any]) -> Any:
    """None stands for zeros."""
    like = next((x for x in column if x is not None), None)
    if like is None:
        return None
    return stack([full_like(like, 0) if x is None else x for x in column])
