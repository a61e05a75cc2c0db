"""Finds DTensors, and mixes tensors that opreg makes with them. It never imports their package."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from opreg._core.schema_info import leaves, map_leaves
from opreg.torch import _private
from opreg.torch._unsaved import Unsaved


def is_dtensor(tensor: Any) -> bool:
    cls = _private.dtensor_class()
    return cls is not None and isinstance(tensor, cls)


def mesh_of(tensors: Iterable[Any]) -> Any:
    """That of the first DTensor, or None."""
    if (cls := _private.dtensor_class()) is not None:
        for tensor in tensors:
            if isinstance(tensor, cls):
                return tensor.device_mesh
    return None


def fits_mesh(tensor: Any, mesh: Any) -> bool:
    """Whether PyTorch's own ops would take it beside a DTensor on that mesh."""
    if is_dtensor(tensor):
        return bool(tensor.device_mesh == mesh)
    return tensor.ndim == 0 or _private.replicates_implicitly()


def replicated(values: Any, mesh: Any) -> Any:
    """With a DTensor for each plain tensor, which is the same on every rank."""

    def lift(tensor: torch.Tensor) -> Any:
        return tensor if is_dtensor(tensor) else _private.dtensor_class().from_local(tensor, mesh)

    return map_leaves(lift, values, torch.Tensor)


def gathered(values: Any) -> Any:
    return map_leaves(lambda tensor: tensor.full_tensor(), values, _private.dtensor_class())


class _OnMesh(torch.overrides.TorchFunctionMode):
    """For an impl that knows nothing of the mesh, and whose constants are plain tensors.

    PyTorch's `implicit_replication` would not last until their gradients are taken.
    """

    def __init__(self) -> None:
        # DTensor gathers to slice a sharded axis, so such a view is a copy. With its version.
        self.false_views: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (mesh := mesh_of(leaves((args, kwargs), torch.Tensor))) is None:
            return func(*args, **kwargs)
        if Unsaved in types:
            with self:
                return Unsaved.__torch_function__(func, types, args, kwargs)
        args, kwargs = replicated((args, kwargs), mesh)
        is_spread = bool(args) and is_dtensor(args[0]) and any(_spread(args[0]))
        if _is_miscomputed(func.__name__, leaves((args, kwargs), torch.Tensor)):
            raise NotImplementedError(f"DTensor may miscompute {func.__name__} of these shards")
        if func in (torch.Tensor.item, torch.Tensor.tolist):  # Or it is this rank's part.
            return func(*gathered(args))
        result = func(*args, **kwargs)
        for each in leaves(result, _private.dtensor_class()) if is_spread else ():
            if _private.view_base(each) is not None and _spread(each) != _spread(args[0]):
                self.false_views.append((each, _private.version_of(each)))
        return result


def _is_miscomputed(name: str, tensors: list[Any]) -> bool:
    first, *others = tensors
    if name == "__setitem__":  # It may write to a gathered copy.
        return any(_spread(first))
    if name in ("reshape", "view", "flatten", "unflatten"):
        return any(map(_private.is_strided_shard, first.placements))
    if name.startswith("conv"):  # Its handler redistributes nothing.
        is_by_batch = all(each.is_replicate() or each.is_shard(0) for each in first.placements)
        return not is_by_batch or any(any(_spread(each)) for each in others)
    return False


def _spread(tensor: Any) -> list[int]:
    """For each dimension of the mesh: 0 if it is replicated, 1 if sharded, and 2 if partial."""
    return [(not each.is_replicate()) + each.is_partial() for each in tensor.placements]


def as_dtensor_ops(
    mesh: Any, run: Callable[..., Any], *args: Any, watches_views: bool = False
) -> Any:
    """`run(*args)`, whose ATen ops DTensor shards. NotImplementedError if it has no way to."""
    try:
        with _OnMesh() as mode:
            result = run(*args)
    except RuntimeError as error:
        # Any other error may be this rank's alone, and the others would not follow it.
        if not _private.is_failed_sharding(error):
            raise
        raise NotImplementedError(*error.args) from error
    if watches_views and any(_private.version_of(v) != old for v, old in mode.false_views):
        raise NotImplementedError("DTensor has lost a write to a part of a sharded tensor")
    return replicated(result, mesh)
