"""Lets XLA split a step among devices, along its free axes.

It reads shardings as tilings, with no mesh: one that a reshape has made may fit no `PartitionSpec`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.sharding_impls import GSPMDSharding, ShardingContext
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import Mesh
from jaxlib import xla_client

from opreg._core import CPU
from opreg._core.axes import Labels
from opreg.jax import _native
from opreg.jax._callbacks import by_callback
from opreg.jax._calls import default_device
from opreg.jax._hosts_by_id import Keeper
from opreg.jax._shards import no_mesh, without_mesh
from opreg.jax._steps import FreeAxes, Step

_AXIS = "opreg_devices"


def may_split(context: Any, step: Step) -> bool:
    """If not, XLA gathers the operands. Under `shard_map` they are one shard's already."""
    module = context.module_context
    axes = module.axis_context
    if not isinstance(axes, ShardingContext) or axes.num_devices == 1:
        return False
    # An exported program is partitioned in another process, where no Python can be asked.
    if module.lowering_parameters.for_export or axes.num_devices > jax.device_count():
        return False
    if tuple(module.platforms) != (default_device()._key.lower(),):
        return False
    if not step.results or not all(x.size for x in (*step.operands, *step.results)):
        return False
    return any(map(any, step.free_axes().operands)) and _native.handler() is not None


def lower_split(
    context: Any, step: Step, on_shard: Callable[..., list[Any]], operands: Sequence[Any]
) -> Any:
    """`on_shard` takes a `Caller`, whether a rendezvous follows, and a shard of each operand."""
    module, free, keeper = context.module_context, step.free_axes(), Keeper(step.name)
    # Only their positions matter. To ask JAX for the real ones would forbid abstract meshes.
    devices = tuple(jax.devices()[: module.axis_context.num_devices])
    will_meet = default_device() is CPU and jax.process_count() == 1
    # The executable keeps this alive while it runs, and JAX then stores none in its disk cache.
    module.add_host_callback(keeper)

    def local(split: _Split, *arrays: Any) -> list[Any]:
        with no_mesh(), jax.enable_x64(is_x64):
            results = on_shard(partial(keeper.caller, will_meet), will_meet, *arrays)
            if will_meet:
                results = _native.rendezvous(results, len(devices))
            return list(map(split.summed, results, free.results))

    def partition(mesh: Any, given: Any, made: Any) -> Any:
        split = _Split(devices, [*given, *made], [*free.operands, *free.results])
        shardings = [*map(split.sharding, free.results)], (*map(split.sharding, free.operands),)
        return Mesh(np.array(devices), (_AXIS,)), partial(local, split), *shardings

    def infer(mesh: Any, given: Any, made: Any) -> Any:  # For GSPMD, as the rule is for Shardy.
        return [*map(_Split(devices, given, free.operands).sharding, free.results)]

    is_x64 = jax.enable_x64.value  # XLA calls `local` later, outside any `with_x64`.
    function = custom_partitioning(lambda *arrays: on_shard(by_callback, False, *arrays))
    function.def_partition(partition, infer, decode_shardings=False, sharding_rule=_rule(free))
    module = module.replace(axis_context=ShardingContext(len(devices), devices))
    return without_mesh(function)(context.replace(module_context=module), *operands)


def _rule(free: FreeAxes) -> SdyShardingRule:
    factors: dict[Any, str] = {}

    def mapping(labels: Labels) -> ArrayMapping:
        keys = [label or object() for label in labels]
        return ArrayMapping(*[factors.setdefault(key, f"f{len(factors)}") for key in keys])

    operands, results = (tuple(map(mapping, side)) for side in free)
    whole = tuple(factor for key, factor in factors.items() if type(key) is not str)
    return SdyShardingRule(operands, results, need_replication_factors=whole)


class _Split:
    """For each label that is split, the part of it that each device has.

    It follows the largest tensors. XLA moves the data of any other that is sharded differently.
    """

    def __init__(self, devices: Any, tensors: Sequence[Any], labels: Sequence[Labels]) -> None:
        self._devices, count = devices, len(devices)
        self._parts: dict[str, list[int]] = {}
        for tensor, own in sorted(zip(tensors, labels, strict=True), key=lambda p: -p[0].size):
            if tensor.sharding is None:
                continue
            slices = tensor.sharding.devices_indices_map((count,) * tensor.ndim)
            for axis, label in enumerate(own):
                if label is None or label in self._parts:
                    continue
                spans = [range(count)[slices[device][axis]] for device in devices]
                parts, ways = [span.start // len(span) for span in spans], count // len(spans[0])
                if ways > 1 and tensor.shape[axis] % ways == 0 and self._is_grid_with(parts):
                    self._parts[label] = parts

    def _is_grid_with(self, parts: list[int]) -> bool:
        """Whether each combination of parts is on the same number of devices."""
        columns = [*self._parts.values(), parts]
        copies = Counter(zip(*columns, strict=True))
        cells = np.prod([max(column) + 1 for column in columns])
        return len(copies) == cells and len(set(copies.values())) == 1

    def _grid(self, labels: Sequence[str | None]) -> np.ndarray[Any, Any]:
        """The devices' positions, with an axis for each label, and a last one for copies."""
        count = len(self._devices)
        columns = [self._parts.get(label or "", [0] * count) for label in labels]
        order = sorted(range(count), key=lambda device: [column[device] for column in columns])
        return np.reshape(order, [*(max(column) + 1 for column in columns), -1])

    def sharding(self, labels: Labels) -> Any:
        grid = self._grid(labels)
        if grid.shape[-1] == grid.size:
            return GSPMDSharding.get_replicated(self._devices)
        proto = xla_client.OpSharding()
        proto.type = xla_client.OpSharding.Type.OTHER
        proto.replicate_on_last_tile_dim = has_copies = grid.shape[-1] > 1
        proto.tile_assignment_dimensions = grid.shape if has_copies else grid.shape[:-1]
        proto.tile_assignment_devices = grid.ravel().tolist()
        return GSPMDSharding(self._devices, proto)

    def summed(self, result: Any, labels: Labels) -> Any:
        """A shard's result, added up over the parts of each label that it lacks."""
        lacked = [label for label in self._parts if label not in labels]
        if not lacked:
            return result
        grid = self._grid([*(label for label in self._parts if label in labels), *lacked])
        size = np.prod(grid.shape[-1 - len(lacked) : -1])
        groups = np.moveaxis(grid, -1, 0).reshape(-1, size).tolist()
        return jax.lax.psum(result, _AXIS, axis_index_groups=groups).astype(result.dtype)
