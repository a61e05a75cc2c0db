"""A graph's parameters as those of a module."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Final, NamedTuple

import numpy as np
import torch

from opreg._compile.graph import Graph
from opreg._core import CPU, Tensor, root_of
from opreg._core.memory.layout import is_contiguous, strides_of
from opreg._core.memory.overlap import overlaps_itself, share_memory
from opreg._core.memory.views import Path
from opreg._core.pytree import Tree
from opreg._core.stack import isolated
from opreg._errors import UnsupportedError
from opreg._ir.signature import Slot, SourceSpec
from opreg._ops.basics import to_device
from opreg._pystate.guards import Guards
from opreg._serialize import buffers
from opreg._serialize.parameters import link_of, with_specs
from opreg._transforms.functionalize.overlapping_sources import is_same
from opreg.torch import _private
from opreg.torch._arrays import copy_of_array, fits_torch, to_array, torch_dtype
from opreg.torch._views import can_write_through

Group = dict[str, tuple[SourceSpec, Tensor]]  # Parameters by name.

_KEYWORD: Final = "the parameters"


class Held(NamedTuple):
    """Where a run finds one of the graph's parameters: in an attribute, or as a view of that."""

    name: str
    path: Path = ()
    detached: bool = False


def name_of(graph: Graph, at: int) -> str:
    return f"p{at}"


def with_lifted_parameters(graph: Graph) -> Graph:
    """The graph with no data, and no guard on Python. Its last keyword takes the parameters."""
    signature, first = graph._signature, len(graph.inputs)
    tree: Any = signature.tree
    args, kwargs = tree.children
    extra = Tree(list, None, (None,) * len(graph.parameters))
    kwargs = kwargs._replace(keys=(*kwargs.keys, _KEYWORD), children=(*kwargs.children, extra))
    specs, slots, strides = list(signature.sources), list(signature.slots), dict(signature.strides)
    for at, tensor in enumerate(graph.parameters, first):
        specs[at] = specs[at]._replace(name=name_of(graph, at - first))
        slots.append(Slot(specs[at].name, "array", at))
        if tensor.device is CPU and not is_contiguous(tensor):
            strides[at] = strides_of(tensor)
    signature = dataclasses.replace(
        signature,
        tree=tree._replace(children=(args, kwargs)),
        slots=tuple(slots),
        sources=tuple(specs),
        strides=strides,
        state=Guards(),
        call=None,
    )
    block = graph._block
    return graph._make(
        graph._name, signature, (), block.nodes, block.outputs, graph._output_spec, graph._tree
    )


def call_tree(lifted: Graph) -> Tree:
    """That of the arguments before the parameters were lifted."""
    tree: Any = lifted._signature.tree
    args, kwargs = tree.children
    kwargs = kwargs._replace(keys=kwargs.keys[:-1], children=kwargs.children[:-1])
    return Tree(tree.kind, None, (args, kwargs))


def copied_state(graph: Graph) -> tuple[dict[str, torch.Tensor], list[Held]]:
    """The module's own tensors by name, and where each of the graph's parameters is among them.

    One that is a view of another is taken from that on each run, so the two stay tied.
    """
    pairs = list(with_specs(graph))
    _refuse_overlap_with_arguments(graph)
    places = {id(tensor): at for at, (_, tensor) in enumerate(pairs)}
    ids = set(places)
    held, own = [], Group()
    with isolated(), torch.inference_mode(False), _private.unwatched():
        for at, (spec, tensor) in enumerate(pairs):
            if tensor._buffer is None and root_of(tensor)._buffer is None:
                raise UnsupportedError(f"{spec.name} has no data. Capture with real parameters.")
            link = link_of(tensor, ids)
            if link is not None and (not spec.written or all(map(can_write_through, link[1]))):
                held.append(Held(name_of(graph, places[id(link[0])]), *link[1:]))
            else:
                held.append(Held(name_of(graph, at)))
                own[held[-1].name] = spec, tensor
        tensors: dict[str, torch.Tensor] = {}
        twins: dict[str, str] = {}
        for group in _neighbours(own):
            twins |= (found := _twins(group))
            tensors |= _copies({name: pair for name, pair in group.items() if name not in found})
    for at, (name, path, detached) in enumerate(held):
        if name in twins:
            held[at] = Held(twins[name], path, detached or not own[name][1].requires_grad)
    return {name: tensors[name] for name in own if name in tensors}, held


def _refuse_overlap_with_arguments(graph: Graph) -> None:
    specs, first = graph._signature.sources, len(graph.inputs)
    for at, spec in enumerate(specs):
        if spec.placement is not None and (at < first) != (spec.placement.leader < first):
            raise UnsupportedError(
                f"{spec.name} shares memory with {specs[spec.placement.leader].name}, and one is "
                "written, but a module has a copy of each parameter. Pass both as arguments."
            )


def _neighbours(own: Group) -> list[Group]:
    """In groups that may share memory."""
    hosted = [name for name, (_, tensor) in own.items() if tensor.device is CPU]
    groups = buffers.overlapping([own[name][1]._buffer for name in hosted])
    named = [[hosted[at] for at in sorted(group)] for group in groups]
    named.append([name for name, (_, tensor) in own.items() if tensor.device is not CPU])
    return [{name: own[name] for name in names} for names in named]


def _twins(group: Group) -> dict[str, str]:
    """For each that has the very elements of another, that other. One that trains comes first."""
    names = sorted(group, key=lambda name: not group[name][1].requires_grad)
    twins: dict[str, str] = {}
    for first, second in itertools.combinations(names, 2):
        x, y = group[first][1], group[second][1]
        if first not in twins and share_memory(x, y) and x.dtype == y.dtype and is_same(x, y):
            twins.setdefault(second, first)
    return twins


def _copies(group: Group) -> dict[str, torch.Tensor]:
    """Buffers that overlap in part, and are written, get one storage."""
    pairs = itertools.combinations(group, 2)
    tied = [(a, b) for a, b in pairs if share_memory(group[a][1], group[b][1])]
    tied = [pair for pair in tied if any(_changes(*group[name]) for name in pair)]
    if not tied:
        return {name: _copy(*pair) for name, pair in group.items()}
    tensors = [tensor for _, tensor in group.values()]
    if not all(
        t.device is CPU and t.dtype == tensors[0].dtype and fits_torch(t._buffer) for t in tensors
    ) or any(tensor.requires_grad for tensor in tensors):
        raise UnsupportedError(
            f"the parameters {' and '.join(tied[0])} overlap in part, and their copies would "
            "drift apart. Take both from one Tensor, inside the function."
        )
    arrays = [tensor._buffer for tensor in tensors]
    spans, size = [*map(np.lib.array_utils.byte_bounds, arrays)], arrays[0].itemsize
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    memory = _empty([(high - low) // size], [size], arrays[0].dtype).zero_()
    copies = {}
    for name, array, (start, _) in zip(group, arrays, spans, strict=True):
        strides = [stride // size for stride in array.strides]
        copies[name] = memory.as_strided(array.shape, strides, (start - low) // size).detach()
        to_array(copies[name])[...] = array
    return copies


def _changes(spec: SourceSpec, tensor: Tensor) -> bool:
    return spec.written or tensor.requires_grad


def _copy(spec: SourceSpec, tensor: Tensor) -> torch.Tensor:
    array = to_device(tensor.detach(), CPU)._buffer
    keeps_strides = isinstance(spec.layout, tuple) or (spec.written and overlaps_itself(array))
    if not keeps_strides:
        copy = copy_of_array(array)
    elif fits_torch(array) and not overlaps_itself(array):
        copy = _empty(array.shape, array.strides, array.dtype)
        to_array(copy)[...] = array
    else:
        raise UnsupportedError(
            f"the graph rests on the strides {array.strides} of {spec.name}, which a module cannot "
            "hold. Capture with a copy of it."
        )
    return torch.nn.Parameter(copy) if tensor.requires_grad else copy


def _empty(shape: Any, strides: Any, dtype: np.dtype[Any]) -> torch.Tensor:
    steps = [stride // dtype.itemsize for stride in strides]
    return torch.empty_strided(shape, steps, dtype=torch_dtype(dtype), device="cpu")
