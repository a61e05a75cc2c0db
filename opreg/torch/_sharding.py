"""A call of an opaque torch op on DTensors: on each rank's shards, as far as `axes` allows.

It is a rule of the subclass, and no strategy of DTensor's. Those lose a write to an argument that
they redistribute, skip keyword tensors, and are cached with no regard to most other arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opreg._core import Op
from opreg._core.axes import Labels, bind_axes
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import CallError, ResultError, UnsupportedError
from opreg.torch import _private
from opreg.torch._dtensors import fits_mesh, is_dtensor, mesh_of, replicated
from opreg.torch._placements import Operand, choose_splits, placements_for
from opreg.torch._reading import draws
from opreg.torch._storages import overlap, torch_tensors
from opreg.torch._values import call_as_given, values_as_given
from opreg.torch._writes import KEEP


def shard_by_axes(
    target: Any, current_op: Callable[[], Op], fake: Callable[..., Any], is_functional: bool = False
) -> None:
    """For a torch op whose arguments begin as the op's do, unless a user gives it a rule.

    With `is_functional` it returns no written argument, but a last list of their new values.
    """
    _private.offer_dtensor_rule(target, partial(_rule, current_op, fake, is_functional))


@_private.untraced
def _rule(current_op: Any, fake: Any, is_functional: bool, *call: Any) -> Any:
    _, target, _, args, kwargs = call
    op = current_op()
    info, values = info_of(op), values_as_given(op, args, kwargs)
    with torch.no_grad():
        shards = _Shards(op, values)
        if shards.skips_kernel:
            result = call_as_given(fake, args, kwargs, op, map_leaves(_meta, values, torch.Tensor))
        else:
            result = call_as_given(target, args, kwargs, op, shards.values)
        roles = [role for role in info.returns if not is_functional or role.kind != "written"]
        count = len(roles) + (is_functional and bool(info.written_at))
        returned = [result] if count == 1 else list(result or ())
        results, at = [], 0
        for (kind, sources), each in zip(roles, returned, strict=False):
            if kind == "fresh":
                each = map_leaves(partial(shards.result, at), each, torch.Tensor)
            results.append(values[sources[0]] if kind == "written" else each)
            at += kind != "written"
        if count > len(roles):
            return info.pack([*results, shards.new_values(returned[-1])])
        shards.write_back()
        return info.pack(results)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _Shards:
    """This rank's part of a call."""

    def __init__(self, op: Op, values: list[Any]) -> None:
        info = info_of(op)
        self._op, self._mesh = op, mesh_of(torch_tensors(values, info.tensor_at))
        _check_call(op, values, self._mesh)
        tensors = replicated(torch_tensors(values, info.tensor_at), self._mesh)
        shapes = {i: [t.shape for t in leaves(values[i], torch.Tensor)] for i in info.tensor_at}
        self._bound: Any = op._axes and bind_axes(op, [*shapes.values()])
        labels = self._bound.operands if self._bound else [(None,) * t.ndim for t in tensors]
        writes = [i in info.written_at for i in shapes for _ in shapes[i]]
        operands = list(map(Operand, tensors, labels, writes))
        self._splits = choose_splits(operands, self._mesh.ndim)
        self._labels = {split.label for split in self._splits if split}
        wanted = [placements_for(self._splits, each.labels) for each in operands]
        _check_overlaps(op, operands, wanted)
        local = _local_tensors(tensors, wanted)
        self._written = [(o, t) for o, t in zip(operands, local, strict=True) if o.is_written]
        feed = iter(local)
        self.values = [
            map_leaves(lambda _: next(feed), value, torch.Tensor) if i in info.tensor_at else value
            for i, value in enumerate(values)
        ]
        self._device = local[0].device
        self._is_member = self._mesh.get_coordinate() is not None
        self._sizes: dict[Any, Any] = {
            label: size
            for each, tensor in zip(operands, local, strict=True)
            for label, size in zip(each.labels, tensor.shape, strict=False)
            if label in self._labels
        }
        # Few kernels are written for an empty shard, and one rank must not fail alone.
        is_empty = any(guard_or_false(size == 0) for size in self._sizes.values())
        has_fake = bool(op._impl("Abstract") or op._impl("Composite")) or not info.returns
        self.skips_kernel = not self._is_member or (is_empty and has_fake)

    def result(self, at: int, local: torch.Tensor) -> Any:
        """The DTensor for a tensor of output `at`."""
        labels = self._bound.output(at, local.ndim) if self._bound else (None,) * local.ndim
        axes = list(zip(labels, local.shape, strict=True))
        shape = [self._bound.sizes[a] if a in self._labels else size for a, size in axes]
        if self.skips_kernel:
            sizes = [self._sizes.get(a, size) for a, size in axes] if self._is_member else [0]
            local = torch.zeros(sizes, dtype=local.dtype, device=self._device)
        else:
            self._check_result(at, axes)
        return self._joined(local, labels, shape)

    def _check_result(self, at: int, axes: list[tuple[Any, Any]]) -> None:
        for label, size in axes:
            if label in self._labels and size != self._sizes[label]:
                raise ResultError(
                    f"{self._op.name}: a shard has {self._sizes[label]} along the axis {label}, "
                    f'but output {at} has {size}, which does not fit axes="{self._op._axes}". Mend '
                    "`axes` or the kernel."
                )

    def _joined(self, local: torch.Tensor, labels: Labels, shape: Sequence[Any]) -> Any:
        placements = placements_for(self._splits, labels, is_result=True)
        if self._is_member and _may_differ_by_rank(self._op):
            for dim, placement in enumerate(placements):
                if placement.is_replicate():
                    local = _private.from_first_rank(local.contiguous(), self._mesh, dim)
        return _from_local(local, self._mesh, placements, shape)

    def new_values(self, news: Sequence[torch.Tensor]) -> list[Any]:
        """Those of the written arguments, each placed as its argument is."""
        if self.skips_kernel:
            news = [local.clone() for _, local in self._written]
        pairs = zip(self._written, news, strict=True)
        return [self._placed_back(operand, new) for (operand, _), new in pairs]

    def write_back(self) -> None:
        for operand, local in self._written:
            own = operand.tensor.to_local()
            if local is not own or _may_differ_by_rank(self._op):
                own.copy_(self._placed_back(operand, local).to_local())

    def _placed_back(self, operand: Operand, local: torch.Tensor) -> Any:
        from torch.distributed.tensor import Replicate

        old, mesh = operand.tensor, self._mesh
        new = self._joined(local, operand.labels, old.shape)
        if new.placements == old.placements:
            return new
        whole = [Replicate() if p.is_partial() else p for p in old.placements]
        local = new.redistribute(mesh, whole).to_local()
        # DTensor would divide a sum among the ranks, which rounds it.
        places = zip(old.placements, mesh.get_coordinate() or (), strict=False)
        if any(placement.is_partial("sum") and rank for placement, rank in places):
            local = torch.zeros_like(local)
        return _from_local(local, mesh, old.placements, old.shape)


def _local_tensors(tensors: list[Any], wanted: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    """A tensor that is passed twice, to be placed alike, stays one."""
    found: dict[Any, torch.Tensor] = {}
    for tensor, placements in zip(tensors, wanted, strict=True):
        if (id(tensor), placements) not in found:
            stays = tensor.placements == placements
            moved = tensor if stays else tensor.redistribute(placements=placements)
            found[id(tensor), placements] = moved.to_local()
    return [found[key] for key in zip(map(id, tensors), wanted, strict=True)]


def _from_local(local: torch.Tensor, mesh: Any, placements: Any, shape: Sequence[Any]) -> Any:
    """In C order. Any other could not be told on a rank whose shard has axes of size 1."""
    strides = [1] * len(shape)
    for at in range(len(shape) - 1, 0, -1):
        strides[at - 1] = strides[at] * torch.sym_max(shape[at], 1)
    return _private.dtensor_class().from_local(
        local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def _may_differ_by_rank(op: Op) -> bool:
    if "torch differs by rank" not in op._cache:
        op._cache["torch differs by rank"] = op.effectful or draws(op, surely=True)
    return bool(op._cache["torch differs by rank"])


def _check_call(op: Op, values: list[Any], mesh: Any) -> None:
    info = info_of(op)
    if info.has_views:
        raise UnsupportedError(
            f"{op.name} returns a view, which a kernel cannot take of a DTensor. Call it on "
            "x.to_local() or x.full_tensor(), or have it return a copy."
        )
    for i in info.tensor_at:
        for tensor in leaves(values[i], torch.Tensor):
            name = f"{op.name}: argument {info.names[i]!r}"
            if not fits_mesh(tensor, mesh):
                what = "on another mesh" if is_dtensor(tensor) else "a plain tensor"
                raise CallError(
                    f"{name} is {what}, in a call with a DTensor on {mesh}. Put it on that mesh, "
                    "with distribute_tensor or DTensor.from_local."
                )
            placements = tensor.placements if i in info.written_at and is_dtensor(tensor) else ()
            for placement in placements:
                if placement.is_partial() and not _private.is_plain_partial(placement):
                    raise UnsupportedError(
                        f"{name} is written, but is {placement!r}, which cannot hold its new "
                        "value. Call redistribute() on it first."
                    )


def _check_overlaps(op: Op, operands: list[Operand], wanted: list[tuple[Any, ...]]) -> None:
    """A tensor that is redistributed is a copy, which shows no write to another."""
    pairs = list(zip(operands, wanted, strict=True))
    for target, places in filter(lambda pair: pair[0].is_written, pairs):
        for other, others in pairs:
            is_one = target.tensor is other.tensor and places == others
            stay = (target.tensor.placements, other.tensor.placements) == (places, others)
            if not (is_one or stay) and overlap(target.tensor.to_local(), other.tensor.to_local()):
                raise UnsupportedError(
                    f"{op.name}: a written argument overlaps another, and one of them must be "
                    "redistributed, which would part them. Pass a clone() of what is only read."
                )


def _keep(cls: Any, target: Any, types: Any, args: Any, kwargs: Any) -> Any:
    (tensor,) = args
    with torch.no_grad():
        local = KEEP(tensor.to_local())
        return _from_local(local, tensor.device_mesh, tensor.placements, tensor.shape)


_private.offer_dtensor_rule(KEEP, _keep)
