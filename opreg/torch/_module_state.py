"""A graph's parameters as those of a module."""

from __future__ import annotations

import dataclasses
from typing import Any, Final, NamedTuple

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
from opreg.torch._arrays import copy_of_array, fits_torch, to_array, torch_dtype
from opreg.torch._views import can_write_through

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
    held, own = [], {}
    with isolated():
        for at, (spec, tensor) in enumerate(pairs):
            if tensor._buffer is None and root_of(tensor)._buffer is None:
                raise UnsupportedError(f"{spec.name} has no data. Capture with real parameters.")
            link = link_of(tensor, set(places)) if tensor._view is not None else None
            if link is not None and (not spec.written or all(map(can_write_through, link[1]))):
                held.append(Held(name_of(graph, places[id(link[0])]), *link[1:]))
            else:
                held.append(Held(name_of(graph, at)))
                own[held[-1].name] = spec, tensor
        tensors = {name: _copy(*pair) for name, pair in own.items()}
        twins = _twins(own)
    held = [Held(twins[h.name][0], h.path, h.detached or twins[h.name][1]) for h in held]
    return {name: t for name, t in tensors.items() if twins[name][0] == name}, held


def _refuse_overlap_with_arguments(graph: Graph) -> None:
    specs, first = graph._signature.sources, len(graph.inputs)
    for at, spec in enumerate(specs):
        if spec.placement is not None and (at < first) != (spec.placement.leader < first):
            raise UnsupportedError(
                f"{spec.name} shares memory with {specs[spec.placement.leader].name}, and one is "
                "written, but a module has a copy of each parameter. Pass both as arguments."
            )


def _twins(own: dict[str, tuple[SourceSpec, Tensor]]) -> dict[str, tuple[str, bool]]:
    """For each, the first with the same elements, and whether it takes no gradient to that."""
    twins = {name: (name, False) for name in own}
    hosted = [name for name, (_, tensor) in own.items() if tensor.device is CPU]
    groups = buffers.overlapping([own[name][1]._buffer for name in hosted])
    for names in [*([hosted[i] for i in group] for group in groups), [*own.keys() - hosted]]:
        names.sort(key=lambda name: (not own[name][1].requires_grad, [*own].index(name)))
        for at, name in enumerate(names):
            for other in names[:at]:
                (a, x), (b, y) = own[other], own[name]
                if twins[other][0] != other or not share_memory(x, y):
                    continue
                if x.dtype == y.dtype and is_same(x, y):
                    twins[name] = other, not y.requires_grad
                elif a.written or b.written or x.requires_grad or y.requires_grad:
                    raise UnsupportedError(
                        f"the parameters {other} and {name} overlap in part, and their copies "
                        "would drift apart. Take both from one Tensor, inside the function."
                    )
    return twins


def _copy(spec: SourceSpec, tensor: Tensor) -> torch.Tensor:
    array = to_device(tensor.detach(), CPU)._buffer
    if spec.written and overlaps_itself(array):
        raise UnsupportedError(
            f"{spec.name} is written, but has elements that share memory. Capture with a copy."
        )
    with torch.inference_mode(False):
        if isinstance(spec.layout, tuple) and fits_torch(array) and not overlaps_itself(array):
            strides = [stride // array.itemsize for stride in array.strides]
            copy = torch.empty_strided(
                array.shape, strides, dtype=torch_dtype(array.dtype), device="cpu"
            )
            to_array(copy)[...] = array
        else:
            copy = copy_of_array(array)
        return torch.nn.Parameter(copy) if tensor.requires_grad else copy
