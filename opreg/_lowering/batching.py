"""Runs an op's Vmap impl for a host's batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opreg._core import Device, Op
from opreg._core.schema_info import info_of, map_arguments, map_leaves
from opreg._core.stack import current_stack
from opreg._transforms.vmap.batch import Batch
from opreg._transforms.vmap.values import Batched


def call_vmap_impl(
    op: Op, values: list[Any], flags: Sequence[bool], size: Any, device: Device
) -> Any:
    """The outputs of the functional form, batch first. NotImplemented if the impl declines.

    `flags` says of each Tensor among `values` whether it has the batch as its first axis.
    """
    info, feed = info_of(op), iter(flags)
    impl: Any = op._impl("Vmap")
    given = map_arguments(lambda x: Batched(x) if next(feed) else x, info, values)
    outputs = Batch(current_stack(), size).run_rule(op, impl.fn, given, device)
    return map_leaves(lambda y: y.data, outputs, Batched)
