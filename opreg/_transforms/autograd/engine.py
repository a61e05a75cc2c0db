"""Runs the tape backward. It frees nothing, so one tape serves any number of backwards."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._context import context, using
from opreg._core import CPU, Device, Op, Tensor, abstract_tensor, constant, is_floating, wrap
from opreg._core.abstract_eval import AbstractEval
from opreg._core.accumulation import FLOAT32, is_narrow
from opreg._core.describe import describe
from opreg._core.interpreter import traced_by
from opreg._core.schema_info import leaves, map_leaves, map_tensors, tensors_in
from opreg._core.stack import current_tracer, depend_on_impl, grad_enabled, setting
from opreg._core.tensor import leaked
from opreg._errors import CallError, GradientError
from opreg._ops.basics import as_tensor, cast, copy, full
from opreg._symbolic import expect, known
from opreg._transforms.autograd.context import run_autograd_impl
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.nodes import (
    Call,
    Edge,
    Hidden,
    Junction,
    Leaf,
    Node,
    Rule,
    SavedTensor,
    no_backward,
)
from opreg._transforms.autograd.recompute import Seen, run_again
from opreg._transforms.autograd.saved import loss_of, recall, snapshot
from opreg._transforms.autograd.tape import functional_outputs

Seed = tuple[Edge, Tensor]

_grad_lock = threading.RLock()  # Threads that add to one `grad` take turns.


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `outputs`, weighted by `grad_outputs`, for each of `inputs`.

    An input on which the outputs do not depend gets zeros. With `create_graph` the gradients can
    be differentiated again. No `.grad` changes.
    """
    ys, xs = _tensors("outputs", outputs), _tensors("inputs", inputs)
    weights = [None] * len(ys) if grad_outputs is None else grad_outputs
    if not isinstance(weights, (list, tuple)):
        weights = [weights]
    if len(weights) != len(ys):
        raise GradientError(f"grad: got {len(weights)} grad_outputs for {len(ys)} outputs")
    targets = [_edge(x, f"input {i}") for i, x in enumerate(xs)]
    _refuse_closures(targets)
    live = [(y, w) for y, w in zip(ys, weights, strict=True) if edge_of(y) is not None]
    if not live and ys:
        _edge(ys[0], "the output")
    if any(y._owner is not None for y, _ in live):
        _refuse_hidden_paths([_edge(y, "the output") for y, _ in live], targets)
    with _backward_scope(ys, create_graph):
        found = propagate([_seed(y, weight) for y, weight in live], set(targets))
        # Copies, as a backward may return its own argument, or one value for several inputs.
        return tuple(
            copy(found[edge], "K") if edge in found else full(x.shape, 0, x.dtype, x.device)
            for x, edge in zip(xs, targets, strict=True)
        )


def backward(output: Tensor, gradient: Any, create_graph: bool) -> None:
    tracer, eager = current_tracer(), eager_functionalizer()
    if tracer is not None and eager is None and not isinstance(tracer, AbstractEval):
        raise GradientError(
            "backward() sets .grad, which a graph cannot do, nor a function under vmap, jvp or "
            "vjp. Use opreg.grad and return its results."
        )
    (output,) = _tensors("outputs", output)
    _edge(output, "the output")
    with _backward_scope([output], create_graph):
        seed = _seed(output, gradient)
        found = propagate([seed], None) if eager is None else _on_both_tapes(eager, output, seed)
        with _grad_lock:
            totals = []
            for (node, _), value in found.items():
                if type(node) is Leaf and (leaf := node.tensor()) is not None:
                    old = leaf._grad
                    total = copy(value, "K") if old is None else xp.add(old, value)
                    if eager is not None and leaf._owner is None:
                        total = eager.read(total)
                    total._scalar = False
                    totals.append((leaf, total))
            # Only now, so that a backward that fails changes no gradient.
            for leaf, total in totals:
                leaf._grad = total


def eager_functionalizer() -> Any:
    """The current tracer if it is that of `functionalize`, whose values are real Tensors."""
    tracer = current_tracer()
    return tracer if getattr(tracer, "shares_grads", False) else None


def _on_both_tapes(tracer: Any, output: Tensor, seed: Seed) -> dict[Edge, Tensor]:
    """The caller's autograd leaves are on the outer tape, and the function's own on the inner."""
    nodes = _nodes_to_run([seed[0]], None)
    own: set[Edge] = {(node, 0) for node in nodes if type(node) is Leaf and node.outer is None}
    found = propagate([seed], own) if own else {}
    value, weight = tracer.read(output), tracer.read(tracer.lift(seed[1], output.device))
    with tracer.parent.outside():
        edge = edge_of(value)
        return found if edge is None else found | propagate([(edge, weight)], None)


def leads_to(starts: list[Edge], targets: set[Edge]) -> bool:
    """Whether one of `starts` is among `targets`, or was computed from one."""
    nodes = _nodes_to_run(starts, targets) if targets else ()
    return not targets.isdisjoint([*starts, *(edge for node in nodes for edge in node.edges)])


def _refuse_hidden_paths(starts: list[Edge], targets: list[Edge]) -> None:
    """A capture's tape begins at its sources, so it would miss a path from one to another."""
    wanted = {node.outer: node for node, _ in targets if isinstance(node, Leaf) and node.outer}
    for node, _ in targets:
        if isinstance(node, Leaf):
            node.wanted = True
    for node in _nodes_to_run(starts, None) if wanted else ():
        if isinstance(node, Leaf) and node.outer is not None:
            node.reached = True
            others = {edge for edge, target in wanted.items() if target is not node}
            if leads_to([node.outer], others):
                raise GradientError(
                    "grad: the function uses a Tensor that was computed from one of the inputs "
                    "before the capture began. Compute it inside the function, or detach() it."
                )


def _refuse_closures(targets: list[Edge]) -> None:
    """A capture's tape sees only an op's arguments, and not what its Composite closes over."""
    tracer = current_tracer()
    wanted = set()
    for edge in targets:
        while isinstance(node := edge[0], Leaf) and node.outer is not None:
            wanted.add(edge := node.outer)
    for closure, is_taped in tracer.closures if tracer is not None and wanted else ():
        if not is_taped:
            continue
        starts = [e for t, passes in closure.tensors() if passes and (e := edge_of(t)) is not None]
        if leads_to(starts, wanted):
            raise _hidden_by(closure.op)


def _hidden_by(op: Op) -> GradientError:
    return GradientError(
        f"the Composite of {op.name} closes over a Tensor whose gradient is wanted, or one that "
        "was computed from it. Make that an argument of the op, or use opreg.leaf."
    )


def _tensors(name: str, given: Any) -> list[Tensor]:
    tensors = list(given) if isinstance(given, (list, tuple)) else [given]
    tracer = current_tracer()
    for i, tensor in enumerate(tensors):
        if type(tensor) is not Tensor:
            raise CallError(
                f"grad: {name} must be Tensors, but got {type(tensor).__name__}. "
                "Make one with opreg.tensor(data, requires_grad=True)."
            )
        if tensor._owner is not None and (tracer is None or tensor._owner.closed):
            raise leaked(tensor)
        if tracer is not None and tensor._owner is not tracer:
            tensors[i] = tracer.lift(tensor, tensor.device)
    return tensors


def _edge(tensor: Tensor, what: str) -> Edge:
    edge = edge_of(tensor)
    if edge is None:
        raise GradientError(
            f"{what}, a {describe(tensor)}, needs no gradient. Compute it outside no_grad from a "
            "Tensor with requires_grad=True."
        )
    return edge


def _backward_scope(outputs: list[Tensor], create_graph: bool) -> setting:
    """The tape records a backward only if asked to, and an abstract one makes no data."""
    for output in outputs:
        if output._buffer is None and output._owner is None:
            abstract = context.get()._replace(stack=traced_by(AbstractEval()))
            return setting(grad_enabled, create_graph or None, context, abstract)
    return setting(grad_enabled, create_graph or None)


def _seed(output: Tensor, weight: Any) -> Seed:
    edge = _edge(output, "the output")
    if not is_floating(output.dtype):
        raise GradientError(f"only real floating Tensors have gradients, not {describe(output)}")
    if weight is None:
        if output.shape and not known(output.size == 1):
            raise GradientError(
                f"the output {describe(output)} is no scalar: sum it, or pass its gradient"
            )
        if output._buffer is not None and output.device is CPU and context.get().stack is None:
            return edge, wrap(np.array(1, output.dtype, ndmin=output.ndim))
        return edge, full(output.shape, 1, output.dtype, output.device)
    given = as_tensor(weight)
    given = constant(given, output.device) if given._bare else given

    if given._buffer is None and current_tracer() is None:
        raise GradientError(f"the gradient {describe(given)} has no data, but the output has")

    def misfit() -> GradientError:
        return GradientError(f"the gradient {describe(given)} does not fit {describe(output)}")

    if given.ndim != output.ndim or given.device is not output.device:
        raise misfit()
    for size, wanted in zip(given.shape, output.shape, strict=True):
        expect(size == wanted, misfit)
    return edge, cast(given, output.dtype)


def propagate(seeds: list[Seed], targets: set[Edge] | None) -> dict[Edge, Tensor]:
    """The gradients that reach `targets`, or with None those that reach each autograd leaf."""
    nodes = _nodes_to_run([edge for edge, _ in seeds], targets)
    useful = None if targets is None else set(nodes)
    pending: dict[Node, dict[int, Tensor]] = {}
    narrow: dict[Edge, np.dtype[Any]] = {}  # The dtypes of the totals that are kept in float32.
    for edge, value in seeds:
        _accumulate(pending, narrow, edge, value)
    found = {}
    record, device = context.get().impl_dependencies, context.get().device
    with using(device=device):
        for node in nodes:
            grads = pending.pop(node, None)
            if grads is None:
                continue
            for i in grads if narrow else ():
                if (node, i) in narrow:
                    grads[i] = cast(grads[i], narrow.pop((node, i)))
            wanted = node.edges  # Those that lead to a target, with None for the others.
            if targets is not None and useful is not None:
                found.update({(node, i): g for i, g in grads.items() if (node, i) in targets})
                wanted = [edge if edge and edge[0] in useful else None for edge in wanted]
            elif not wanted:
                found[node, 0] = grads[0]
            if not any(wanted):
                continue
            results: Sequence[Any] = (grads.get(0),)
            if type(node) is Call:
                if node.device is not device:
                    context.set(context.get()._replace(device=(device := node.device)))
                if record is not None:
                    record[node.op, "Autograd"] = node.impl
                if node.info.is_builtin or node.problem is not None:
                    _check_passable(node)
                if (last := wanted[-1]) is not None and type(last[0]) is Hidden:
                    raise _hidden_by(node.op)
                run = _through_composite if node.impl is None else run_autograd_impl
                results = run(node, grads, wanted)
            elif type(node) is Rule:
                results = node.backward(node, grads, wanted)
            for at, result in enumerate(results):
                if result is not None and (to := wanted[at]) is not None:
                    if to[0] in pending:
                        _accumulate(pending, narrow, to, result)
                    else:
                        pending[to[0]] = {to[1]: result}
    return found


def op_vjp(
    op: Op,
    values: list[Any],
    outputs: list[Any],
    gradients: Mapping[int, Tensor],
    wanted: Sequence[Any],
    device: Device,
    seen: Seen | None = None,
) -> list[Tensor | None]:
    """The vector-Jacobian product (VJP) of one call that is not on the tape.

    `values` and `outputs`, which are those of the functional form, have a `SavedTensor` for each
    Tensor. `gradients` are by flat position among the outputs. The result has an entry for each
    Tensor argument, which is None unless it is `wanted`.
    """
    outer = [None if x.tensor is None else edge_of(x.tensor) for x in leaves(values, SavedTensor)]
    # One that is not wanted keeps its history too, for a second derivative.
    edges = [
        (Junction([edge]), 0) if want or edge is not None else None
        for edge, want in zip(outer, wanted, strict=True)
    ]
    targets = [edge if want else None for edge, want in zip(edges, wanted, strict=True)]
    node = Call(op, values, edges, device, outputs)
    node.seen, node.owns_outputs = seen, False
    seeds: list[Seed] = [((node, at), gradient) for at, gradient in gradients.items()]
    found = propagate(seeds, {edge for edge in targets if edge is not None})
    return [None if edge is None else found.get(edge) for edge in targets]


def _accumulate(
    pending: dict[Node, dict[int, Tensor]], narrow: dict[Edge, Any], edge: Edge, value: Tensor
) -> None:
    grads = pending.setdefault(edge[0], {})
    old = grads.get(edge[1])
    if old is not None and is_narrow(value.dtype):
        narrow[edge] = value.dtype
        old, value = cast(old, FLOAT32), cast(value, FLOAT32)
    grads[edge[1]] = value if old is None else xp.add(old, value)


def _nodes_to_run(starts: list[Edge], targets: set[Edge] | None) -> list[Node]:
    """The nodes between the starts and the targets, newest first."""
    oldest = -1 if targets is None else min((node.order for node, _ in targets), default=0)
    seen = {node for node, _ in starts}
    stack = list(seen)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None and (node := edge[0]) not in seen and node.order >= oldest:
                seen.add(node)
                stack.append(node)
    nodes = sorted(seen, key=attrgetter("order"))
    if targets is not None:
        useful = {node for node, _ in targets}
        for node in nodes:
            if any(edge is not None and edge[0] in useful for edge in node.edges):
                useful.add(node)
        nodes = [node for node in nodes if node in useful]
    return nodes[::-1]


def _check_passable(node: Call) -> None:
    op = node.op
    if node.problem is not None:
        raise no_backward(op, node.problem)
    for saved in leaves((node.values, node.outputs), SavedTensor) if op._builtin else ():
        if saved.dtype.kind == "c":
            raise GradientError(
                f"no backward can pass through {op.name} on complex values. Compute with the real "
                "and imaginary parts, or wrap that part in a custom op with an Autograd impl."
            )


def _through_composite(
    node: Call, grads: dict[int, Tensor], wanted: Sequence[Any]
) -> Sequence[Any]:
    """Runs the Composite again on the tape, on copies of what it writes, and then backward."""
    op, info = node.op, node.info
    missing = GradientError(
        f"a backward must pass through {op.name}, which has no Autograd impl. Register one with "
        f'@opreg.impl("{op.name}", "Autograd") or a Composite, or call the op under no_grad.'
    )
    if depend_on_impl(op, "Composite") is None:
        raise missing
    if op.effectful:
        raise GradientError(
            f"a backward inside a capture would repeat the effect of {op.name}. Give it an "
            "Autograd impl, or differentiate the graph from outside."
        )
    junctions: list[Junction] = []
    tracer = current_tracer()

    def restore(saved: SavedTensor) -> Tensor:
        if saved.tensor is None or saved.watch is None:
            raise missing
        if (data := recall(saved)) is None:
            raise GradientError(loss_of(saved, op, "its arguments"))
        edge = outer = node.edges[len(junctions)]
        if tracer is not None and data._owner is not tracer:  # The backward is being traced.
            data = tracer.lift(data, node.device)
            outer = edge_of(data)
        junctions.append(Junction([outer]))
        tensor = snapshot(data)
        if tensor.device != node.device:  # A constant, which an abstract call leaves where it is.
            tensor = abstract_tensor(tensor.shape, tensor.dtype, node.device)
        tensor._edge = None if edge is None else (junctions[-1], 0)
        return tensor

    with setting(grad_enabled, True):
        values = map_leaves(restore, node.values, SavedTensor)
        for i in info.written_at:
            values[i] = map_tensors(lambda tensor: copy(tensor, "K"), values[i])
        result = run_again(op, info, values, node.device, node.seen)
    if result is NotImplemented:
        raise missing
    outputs = tensors_in(functional_outputs(info, values, result))
    edges = [(edge_of(outputs[i]), value) for i, value in grads.items()]
    targets: set[Edge] = {(j, 0) for j, want in zip(junctions, wanted, strict=False) if want}
    found = propagate([(edge, value) for edge, value in edges if edge is not None], targets)
    return [found.get((junction, 0)) for junction in junctions]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_grad_lock.acquire,
        after_in_parent=_grad_lock.release,
        after_in_child=_grad_lock.release,
    )
