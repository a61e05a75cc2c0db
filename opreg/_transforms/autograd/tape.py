"""Records op calls, writes included, and keeps each view's edge up to date."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._bits import is_frozen
from opreg._C import configure_tape, keep_plain, run_plain
from opreg._core import (
    CPU,
    SHAPE_ONLY,
    Device,
    Op,
    Tensor,
    abstract_tensor,
    hooks,
    is_floating,
    needs_grad,
    root_of,
)
from opreg._core.abstract_eval import AbstractScope
from opreg._core.describe import describe
from opreg._core.dispatch import compute
from opreg._core.eval import run_composite
from opreg._core.memory.layout import share_memory
from opreg._core.memory.views import DETACHES, Path, Watch, lineage, path_of, stale_views
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import SchemaInfo, info_of, map_tensors, tensors_at, tensors_in
from opreg._core.stack import (
    Transform,
    current_transform,
    grad_enabled,
    interpreter,
    setting,
    with_transform,
)
from opreg._errors import GradientError
from opreg._ops.basics import copy
from opreg._ops.views import VIEW_DTYPE
from opreg._ops.writes import ASSIGN, shape_at
from opreg._transforms.autograd.bare_writes import refuse_bare_writes
from opreg._transforms.autograd.nodes import Call, Edge, Entrance, Hidden, Leaf, SavedTensor
from opreg._transforms.autograd.recompute import closed_over, seen_now
from opreg._transforms.autograd.saved import frozen_copy, keep_input, keep_output

# Ops that give their results edges by a rule of their own: `rule(results, values, device)`.
TAPE_RULES: dict[Op, Callable[[Any, list[Any], Device], None]] = {}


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
        values = [SavedTensor(parent), *args]
        node = Call(op, info_of(op), op._impl("Autograd"), values, [edge], parent.device)
        node.outputs = [SavedTensor(child)]
        parent, edge = child, (node, 0)
    return edge


def _edge_through_integers(view: Tensor) -> Edge | None:
    """Floats that were viewed as integers and back are not constant, so 0 would be wrong."""
    for link in reversed(lineage(view)):
        if link.detached:
            break
        if link.parent._edge is not None:
            node = Call(VIEW_DTYPE, info_of(VIEW_DTYPE), None, [], [link.parent._edge], view.device)
            node.problem = "it shows the bits of one dtype as another. Use astype, or detach()."
            return node, 0
    return None


def is_leaf(tensor: Tensor) -> bool:
    """Whether it has no history: it needs no gradient, or gradients end at it."""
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
    if current_transform() is not None and tensor._owner is None and tensor._buffer is not None:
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
    # A view of a leaf cannot be written either.
    root = root_of(outer)._edge
    is_fixed = type(edge[0]) is Leaf or (root is not None and type(root[0]) is Leaf)
    traced._edge = ((Leaf if is_fixed else Entrance)(traced, edge), 0)


def record(
    op: Op,
    info: SchemaInfo,
    values: list[Any],
    tensors: list[Tensor],
    device: Device,
    transform: Transform | None,
) -> Any:
    """Runs a call in which some Tensor, or the base of one, may need a gradient."""
    edges = [t._edge if t._base is None else edge_of(t) for t in tensors]
    written = tensors_at(values, info.written_at) if info.written_at else ()
    impl = op._impl("Autograd")
    may_hide = op._has_closure and transform is None
    hidden = _hidden_from_backward(op, info, values, device, any(edges)) if may_hide else ()
    has_edges = any(edges) or bool(hidden)
    targets = [_Target(op, t, has_edges) for t in written]
    if op in SHAPE_ONLY or op in DETACHES or not (has_edges or any(t.edge for t in targets)):
        with setting(grad_enabled, None if may_hide else True):
            result = compute(op, info, values, tensors, device, transform)
        if op is VIEW_DTYPE:
            result._edge_stamp = -1  # So that `edge_of` looks past the integers that it shows.
        return result
    if op._original is not None:
        return hooks.expand_functional(op, values)
    if written and not op._builtin:
        refuse_bare_writes(op, info, values, device)
    if impl is None and op in TAPE_RULES:
        with setting(grad_enabled, None if transform is None else True):
            result = compute(op, info, values, tensors, device, transform)
        TAPE_RULES[op](result, values, device)
        return result
    opens = impl is None and _should_decompose(op, info, device)
    # Only on the tape does a Composite give a gradient to what it closes over.
    if transform is None and (opens or (hidden and (impl is None or not any(edges)))):
        result = _run_on_tape(op, info, values, tensors, device)
        if result is not NotImplemented:
            return result
    saves = _saves(op, info, impl)
    # Eagerly this Composite would be on the tape, and no later write could spoil its arguments.
    lasting = opens and transform is not None
    kept = _keep_inputs(info, values, saves, written, lasting)
    if hidden:
        edges.append((Hidden([edge_of(tensor) for tensor in hidden]), 0))
    node = Call(op, info, impl, kept, edges, device)
    if written and not op._builtin and _overlap(written, tensors):
        node.problem = "its written arguments overlap others. Pass copies that do not."
    # A Composite that serves in place of a kernel must stay off the tape, and so must transfers. A
    # transform runs none, and notes with each call whether the tape was on. A kernel by itself runs
    # with the tape on, so that a Tensor which it closes over refuses to lose its gradient.
    is_kernel = device is CPU and not op._builtin and op._impl("Composite") is None
    with setting(grad_enabled, True if is_kernel or transform is not None else None):
        result = compute(op, info, values, tensors, device, transform)
    if info.has_others and not info.is_builtin:
        node.values = _as_now(kept)  # Only now, as the kernel may leave its backward a note there.
    if impl is None:
        node.seen = seen_now(op, values)
    if info.returns_one_fresh:
        if carries_grad(result.dtype):
            node.outputs = [keep_output(result) if 0 in saves else SavedTensor(result)]
            result._edge = (node, 0)
    else:
        _attach(node, values, result, saves, targets)
    return result


def _run_on_tape(
    op: Op, info: SchemaInfo, values: list[Any], tensors: list[Tensor], device: Device
) -> Any:
    # Beside abstract values, the Composite's factories must make abstract ones too.
    is_real = all(t._buffer is not None for t in tensors)
    with setting(interpreter, interpreter.get() if is_real else with_transform(AbstractScope())):
        return run_composite(op, info, values, device)


def record_plain(op: Op, args: tuple[Any, ...]) -> Any:
    """`record`, for the calls that C++ has found to be plain: see `call_plain`."""
    recipe = op._cache.get(record_plain)
    if recipe is None:
        info, impl = info_of(op), op._impl("Autograd")
        saves = _saves(op, info, impl)
        saved = tuple(name in saves for name in (*info.names, 0))
        is_plain = impl is not None and op not in SHAPE_ONLY and info.tensors_are_plain
        saved_at = tuple(i for i in info.tensor_at if saved[i])
        recipe = op._cache[record_plain] = (info, impl, saved, saved_at) if is_plain else ()
    if not recipe:
        return NotImplemented
    info, impl, saved, saved_at = recipe
    for i in saved_at:
        root = args[i]
        if root._base is not None:
            root = root._base
        if root._borrowed or root._bare:
            return NotImplemented
    result = run_plain(op, args)
    if result.dtype.kind == "f" or carries_grad(result.dtype):
        values, edges, outputs = keep_plain(args, saved, Watch, edge_of, result)
        if any(edges):
            if info.has_others and not info.is_builtin:
                values = _as_now(values)
            node = Call(op, info, impl, values, edges, CPU)
            node.outputs = outputs
            result._edge = (node, 0)
    return result


def _hidden_from_backward(
    op: Op, info: SchemaInfo, values: list[Any], device: Device, has_edges: bool
) -> list[Tensor]:
    """The Tensors in the closure that need a gradient."""
    if op._impl(device._key) is None and (op._impl("Autograd") is None or not has_edges):
        # The Composite runs on the tape in any case, so only the checks of its writes need these.
        tensors = reachable_from(op).tensors if info.written_at else ()
        return [tensor for tensor in tensors if needs_grad(tensor)]
    return closed_over(op, info, values, device)


def _should_decompose(op: Op, info: SchemaInfo, device: Device) -> bool:
    """Whether to run the Composite on the tape now, and not the kernel now and that later."""
    return op._builtin or op.effectful or info.has_views or op._impl(device._key) is None


def _saves(op: Op, info: SchemaInfo, impl: Any) -> frozenset[str | int]:
    """The names of the arguments, and the positions of the outputs, whose data is kept."""
    try:
        return op._cache[_saves]  # type: ignore[no-any-return]
    except KeyError:
        pass
    saves: list[str | int]
    if impl is None:
        saves = list(info.names) if op._impl("Composite") is not None else []
    elif impl.saves is not None:
        saves = list(impl.saves)
    else:
        saves = [name for i, name in enumerate(info.names) if i not in info.written_at]
        saves += range(len(info.returns) + len(info.written_at))
    return op._cache.setdefault(_saves, frozenset(saves))  # type: ignore[no-any-return]


def _keep_inputs(
    info: SchemaInfo, values: list[Any], saves: Any, written: Any, lasting: bool
) -> list[Any]:
    def save(tensor: Tensor) -> SavedTensor:
        if lasting and tensor._owner is not None:
            tensor = tensor._owner.snapshot(tensor)
        elif written and any(root_of(tensor) is root_of(t) for t in written):
            tensor = copy(tensor, "K")
        return keep_input(tensor)

    kept = list(values)
    for i in info.tensor_at:
        kept[i] = map_tensors(save if info.names[i] in saves else SavedTensor, values[i])
    return kept


def _as_now(value: Any) -> Any:
    """An argument that is no tensor, safe from what the caller does to its containers later."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_now, value))
    if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
        (twin := value.copy()).update({key: _as_now(item) for key, item in value.items()})
        return twin
    return frozen_copy(value) if type(value) is np.ndarray and not is_frozen(value) else value


def _overlap(written: Any, tensors: list[Tensor]) -> bool:
    return any(
        sum(other is target or share_memory(target, other) for other in tensors) > 1
        for target in written
    )


class _Target:
    """A written Tensor, with what the tape needs to carry the write up to its root."""

    def __init__(self, op: Op, tensor: Tensor, has_edges: bool) -> None:
        self.tensor = tensor
        self.root = root_of(tensor)
        self.detached = any(link.detached for link in lineage(tensor))
        self.edge = None if self.detached else self.root._edge
        if self.detached and has_edges and carries_grad(tensor.dtype):
            raise GradientError(
                f"{op.name} writes a view that is cut off from its base by detach, no_grad or "
                "requires_grad, in a call that needs a gradient. Write under opreg.no_grad(), or "
                "to a copy."
            )
        if self.edge is not None and type(self.edge[0]) is Leaf:
            raise GradientError(
                f"{op.name} writes a leaf that requires a gradient, or a view of one. Write under "
                "opreg.no_grad(), or to a copy."
            )
        self.path = path_of(tensor) if not self.detached and (has_edges or self.edge) else ()

    def write_back(self) -> None:
        tensor, root = self.tensor, self.root
        if tensor is not root and not self.detached and (tensor._edge or root._edge):
            values = [SavedTensor(root), SavedTensor(tensor), self.path]
            edges = [root._edge, tensor._edge]
            impl = ASSIGN._impl("Autograd")
            node = Call(ASSIGN, info_of(ASSIGN), impl, values, edges, root.device)
            node.outputs = [SavedTensor(root)]
            root._edge = (node, 0)


def functional_outputs(info: SchemaInfo, values: list[Any], result: Any) -> list[Any]:
    """The outputs of the functional form, given those of the call that has just written."""
    pairs = zip(info.unpack(result), info.returns, strict=True)
    fresh = [value for value, role in pairs if role.kind != "written"]
    return fresh + [values[i] for i in info.written_at]


def _attach(node: Call, values: list[Any], result: Any, saves: Any, targets: Any) -> None:
    outputs = functional_outputs(node.info, values, result)
    for i, output in enumerate(outputs):
        keep = keep_output if i in saves else SavedTensor
        node.outputs.append(map_tensors(keep, output))
    for i, tensor in enumerate(tensors_in(outputs)):
        if carries_grad(tensor.dtype):
            tensor._edge = (node, i)
            tensor._edge_stamp = root_of(tensor)._version
        elif tensor._base is not None:
            tensor._edge = None
    for target in targets:
        target.write_back()


configure_tape(grad_enabled, record_plain)
hooks.record = record
hooks.mirror_edge = mirror_edge
hooks.edge_of = edge_of
hooks.is_leaf = is_leaf
hooks.is_view_of_leaf = is_view_of_leaf
hooks.set_requires_grad = set_requires_grad
