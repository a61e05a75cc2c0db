"""A parameter that is a view of another stays one, so that they share gradients and versions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from opreg._core import CPU, Tensor, abstract_like, root_of
from opreg._core.memory.layout import follow_phantom
from opreg._core.memory.views import Path, follow_tensor, lineage, shape_at
from opreg._core.stack import grad_enabled, setting
from opreg._errors import OpregError
from opreg._ir.signature import SourceSpec
from opreg._ops.views import CONTIGUOUS
from opreg._serialize import soundness
from opreg._serialize.container import damaged

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def with_specs(graph: Graph) -> Iterable[tuple[SourceSpec, Tensor]]:
    specs = graph._signature.sources
    return zip(specs[len(specs) - len(graph.parameters) :], graph.parameters, strict=True)


def link_of(tensor: Tensor, held: set[int]) -> tuple[Tensor, Path, bool] | None:
    """The farthest ancestor whose id is `held`, the steps from it, and whether any detaches."""
    links = lineage(tensor)
    first = next((i for i, link in enumerate(links) if id(link.parent) in held), None)
    if first is None:
        return None
    try:
        steps = [step for link in links[first:] for step in link.steps]
    except OpregError:  # A custom view that does not say which elements it shows.
        return None
    path = tuple(s for s in steps if s.op is not CONTIGUOUS and not s.op._detaches)
    parent = links[first].parent
    if not _takes_no_memory(parent, path):
        return None
    return parent, path, any(link.detached for link in links[first:])


def _takes_no_memory(parent: Tensor, path: Path) -> bool:
    if any(step.op is CONTIGUOUS for step in path):
        return False
    if parent.device is CPU and parent._buffer is not None:
        try:
            follow_phantom(parent._buffer, path)
        except ValueError:  # A reshape would copy.
            return False
        return True
    # A device may hold each view as a buffer of its own.
    like = abstract_like(parent)
    for step in path:
        like = shape_at(like, (step,))
        if like.size * like.dtype.itemsize > parent.size * parent.dtype.itemsize:
            return False
    return True


def view_of(parent: Tensor, path: Path, detached: bool) -> Tensor:
    soundness.check_path(path)
    soundness.view_at(abstract_like(parent), path)
    if _takes_no_memory(parent, path):
        with setting(grad_enabled, not detached):
            view = follow_tensor(parent, path) if path else parent[...]
        if root_of(view) is root_of(parent):
            return view
    raise damaged("a parameter is no view of the one that it names")
