"""A Tensor's edge (PyTorch's `grad_fn`), which a view derives from its base after each write."""

from __future__ import annotations

from typing import Any

from opreg._core import Tensor, abstract_tensor, hooks, is_floating, root_of
from opreg._core.describe import describe
from opreg._core.memory.views import Path, lineage, shape_at, stale_views
from opreg._core.stack import current_tracer, grad_enabled
from opreg._errors import GradientError
from opreg._ops.views import VIEW_DTYPE
from opreg._transforms.autograd.nodes import Call, Edge, Entrance, Leaf, SavedTensor, blocked


def carries_grad(dtype: Any) -> bool:
    # Complex values get an edge too, so that a backward through them fails and is not zero.
    return dtype.kind in "fc" or is_floating(dtype)


def edge_of(tensor: Tensor) -> Edge | None:
    if tensor._base is None:
        return tensor._edge  # type: ignore[no-any-return]
    version = root_of(tensor)._version
    for view in stale_views(tensor, "_edge_stamp", version):
        link = view._view
        assert link is not None
        if not link.detached:
            edge = link.parent._edge
            view._edge = None if edge is None else _edge_along(link.parent, edge, link.steps)
            if edge is None and not carries_grad(link.parent.dtype) and carries_grad(view.dtype):
                view._edge = _edge_through_integers(view)
        view._edge_stamp = version
    return tensor._edge  # type: ignore[no-any-return]


def _edge_along(parent: Tensor, edge: Edge, path: Path) -> Edge | None:
    for step in path:
        op, args = step
        child = shape_at(abstract_tensor(parent.shape, parent.dtype), (step,))
        if not carries_grad(child.dtype):
            return None
        node = Call(op, [SavedTensor(parent), *args], [edge], parent.device, [SavedTensor(child)])
        parent, edge = child, (node, 0)
    return edge


def _edge_through_integers(view: Tensor) -> Edge | None:
    """Floats that were viewed as integers and back are not constant, so 0 would be wrong."""
    for link in reversed(lineage(view)):
        if link.detached:
            break
        if link.parent._edge is not None:
            problem = "it shows the bits of one dtype as another. Use astype, or detach()."
            return blocked(VIEW_DTYPE, [link.parent._edge], problem), 0
    return None


def is_leaf(tensor: Tensor) -> bool:
    """Whether it is an autograd leaf: it needs no gradient, or gradients end at it."""
    edge = edge_of(tensor)
    return edge is None or type(edge[0]) is Leaf


def is_view_of_leaf(tensor: Tensor) -> bool:
    """Whether its whole history is built-in views, as that of a tied weight `w.T` is."""
    edge = edge_of(tensor)
    while edge is not None and type(node := edge[0]) is Call and node.info.is_view_step:
        edge = node.edges[0]
    return tensor._view is not None and edge is not None and type(edge[0]) is Leaf


def set_requires_grad(tensor: Tensor, flag: bool) -> None:
    if flag == (edge_of(tensor) is not None):
        return
    if current_tracer() is not None and tensor._owner is None and tensor._buffer is not None:
        raise GradientError(
            "a graph cannot change requires_grad of a Tensor that it closes over. Set it before "
            "the capture, or on x.detach()."
        )
    if flag and not is_floating(tensor.dtype):
        raise GradientError(f"only real floating Tensors have gradients, not {describe(tensor)}")
    if tensor._owner is not None and not flag:
        raise GradientError("a graph cannot cut a Tensor's history in place. Use x.detach().")
    if not flag and grad_enabled.get() and not is_leaf(tensor):
        raise GradientError(
            f"this {describe(tensor)} was computed from a Tensor that needs a gradient, and only "
            "a leaf can stop needing one. Use x.detach()."
        )
    if tensor._view is not None:
        tensor._view.detached = True
    tensor._edge = (Leaf(tensor), 0) if flag else None


def mirror_edge(traced: Tensor, outer: Tensor) -> None:
    """Starts a tape inside a capture, at the stand-in for a Tensor that needs a gradient."""
    edge = edge_of(outer)
    assert edge is not None
    # A view of an autograd leaf cannot be written either.
    root = root_of(outer)._edge
    is_fixed = type(edge[0]) is Leaf or (root is not None and type(root[0]) is Leaf)
    traced._edge = ((Leaf if is_fixed else Entrance)(traced, edge), 0)


hooks.edge_of = edge_of
