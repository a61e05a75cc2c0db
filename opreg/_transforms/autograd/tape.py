"""`Tape`: the interpreter that records op calls for a backward, writes included."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from opreg._bits import is_frozen
from opreg._C import configure_tape, keep_plain, run_plain
from opreg._context import context, using
from opreg._core import (
    CPU,
    Device,
    Op,
    Tensor,
    hooks,
    needs_grad,
    root_of,
)
from opreg._core.abstract_eval import AbstractEval
from opreg._core.eval import Eval, run_composite
from opreg._core.interpreter import Hint, Interpreter, traced_by
from opreg._core.memory.overlap import share_memory
from opreg._core.memory.views import Watch, lineage, path_of
from opreg._core.reachable import may_hide_gradient, reachable_from
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_tensors, tensors_at, tensors_in
from opreg._core.stack import grad_enabled, setting
from opreg._errors import GradientError
from opreg._ops.basics import copy
from opreg._ops.functional_forms import expand_functional
from opreg._ops.views import VIEW_DTYPE
from opreg._ops.writes import ASSIGN
from opreg._transforms.autograd.bare_writes import refuse_bare_writes
from opreg._transforms.autograd.edges import carries_grad, edge_of
from opreg._transforms.autograd.nodes import Call, Hidden, Leaf, SavedTensor
from opreg._transforms.autograd.recompute import closed_over, seen_now
from opreg._transforms.autograd.saved import frozen_copy, keep_input, keep_output


class Tape(Interpreter):
    """It keeps no state: edges are on the Tensors, so each tracer's Tensors have a tape apart."""

    parent: Interpreter

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        tensors = leaves(values, Tensor)
        for tensor in tensors:
            if tensor._edge is not None or (
                tensor._base is not None and root_of(tensor)._edge is not None
            ):
                if grad_enabled.get():
                    return _record(self.parent, op, info, values, tensors, device)
                break
        # A Composite that runs in place of a kernel is on the tape by itself.
        may_hide = self.tracer is None and op._has_closure
        if may_hide and (info.written_at or device._key in op._impls) and may_hide_gradient(op):
            return _record(self.parent, op, info, values, tensors, device)
        return self.parent.process(op, info, values, device)


def _record(
    parent: Interpreter,
    op: Op,
    info: SchemaInfo,
    values: list[Any],
    tensors: list[Tensor],
    device: Device,
) -> Any:
    """Runs a call in which some Tensor, or the base of one, may need a gradient."""
    tracer = parent.tracer
    edges = [t._edge if t._base is None else edge_of(t) for t in tensors]
    written = tensors_at(values, info.written_at) if info.written_at else ()
    impl = op._impl("Autograd")
    may_hide = op._has_closure and tracer is None
    hidden = _hidden_from_backward(op, info, values, device, any(edges)) if may_hide else ()
    has_edges = any(edges) or bool(hidden)
    targets = [_Target(op, t, has_edges) for t in written]
    if op._nondifferentiable or op._detaches or not (has_edges or any(t.edge for t in targets)):
        with setting(grad_enabled, None if may_hide else True):
            result = parent.process(op, info, values, device)
        if op is VIEW_DTYPE:
            result._edge_stamp = -1  # So that `edge_of` looks past the integers that it shows.
        return result
    if op._original is not None:
        return expand_functional(op, values)
    if written and not op._builtin:
        refuse_bare_writes(op, info, values, device)
    if impl is None and op._tape_rule is not None:
        with setting(grad_enabled, None if tracer is None else True):
            result = parent.process(op, info, values, device)
        op._tape_rule(result, values, device)
        return result
    decomposes = impl is None and _should_decompose(op, info, device)
    # Only on the tape does a Composite give a gradient to what it closes over.
    if tracer is None and (decomposes or (hidden and (impl is None or not any(edges)))):
        result = _run_on_tape(op, info, values, tensors, device)
        if result is not NotImplemented:
            return result
    saves = saves_of(op, info, impl)
    # Eagerly this Composite would be on the tape, and no later write could spoil its arguments.
    snapshots = decomposes and tracer is not None
    saved_values = keep_inputs(info, values, saves, written, snapshots)
    if hidden:
        edges.append((Hidden([edge_of(tensor) for tensor in hidden]), 0))
    node = Call(op, saved_values, edges, device, [], info, impl)
    if written and not op._builtin and _overlap(written, tensors):
        node.problem = "its written arguments overlap others. Pass copies that do not."
    # A Composite that serves in place of a kernel must stay off the tape, and so must transfers. A
    # tracer runs neither, and notes with each call whether the tape was on. A kernel by itself runs
    # with the tape on, so that a Tensor which it closes over refuses to lose its gradient.
    is_kernel = device is CPU and not op._builtin and op._impl("Composite") is None
    with setting(grad_enabled, True if is_kernel or tracer is not None else None):
        result = parent.process(op, info, values, device)
    if info.has_others and not info.is_builtin:
        node.values = _as_now(saved_values)  # After the kernel, which may store data there.
    if impl is None or impl.key == "Composite":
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
    with using(stack=context.get().stack if is_real else traced_by(AbstractEval())):
        return run_composite(op, info, values, device)


def record_plain(op: Op, args: tuple[Any, ...]) -> Any:
    """`Tape.process`, for the calls that take the C++ fast path: see `call_plain`."""
    recipe = op._cache.get(record_plain)
    if recipe is None:
        info, impl = info_of(op), op._impl("Autograd")
        saves = saves_of(op, info, impl)
        saved = tuple(name in saves for name in (*info.names, 0))
        is_fast = (
            impl is not None
            and impl.key == "Autograd"
            and not op._nondifferentiable
            and info.tensors_are_flat
        )
        saved_at = tuple(i for i in info.tensor_at if saved[i])
        recipe = op._cache[record_plain] = (info, impl, saved, saved_at) if is_fast else ()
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
            result._edge = (Call(op, values, edges, CPU, outputs, info, impl), 0)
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
    """True: differentiate the decomposition. False: run the kernel, and recompute the decomposition
    in backward."""
    return op._builtin or op.effectful or info.has_views or op._impl(device._key) is None


def saves_of(op: Op, info: SchemaInfo, impl: Any) -> frozenset[str | int]:
    """The names of the arguments, and the positions of the outputs, whose data is saved."""
    try:
        return op._cache[saves_of]  # type: ignore[no-any-return]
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
    return op._cache.setdefault(saves_of, frozenset(saves))  # type: ignore[no-any-return]


def keep_inputs(
    info: SchemaInfo, values: list[Any], saves: Any, written: Any, snapshots: bool
) -> list[Any]:
    def save(tensor: Tensor) -> SavedTensor:
        if snapshots and tensor._owner is not None:
            tensor = tensor._owner.snapshot(tensor)
        elif written and any(root_of(tensor) is root_of(t) for t in written):
            tensor = copy(tensor, "K")
        return keep_input(tensor)

    saved_values = list(values)
    for i in info.tensor_at:
        saved_values[i] = map_tensors(save if info.names[i] in saves else SavedTensor, values[i])
    return saved_values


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
            root._edge = (Call(ASSIGN, values, edges, root.device, [SavedTensor(root)]), 0)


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
hooks.tape = Tape(Eval(None))
