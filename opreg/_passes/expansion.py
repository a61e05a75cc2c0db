"""One node, opened by its op's Composite."""

from __future__ import annotations

from functools import partial
from typing import Any

from opreg._core import Op, Tensor
from opreg._core.eval import run_composite
from opreg._core.memory.views import Path, link_step, shape_at
from opreg._core.schema_info import info_of
from opreg._core.stack import depend_on_impl
from opreg._errors import UnsupportedError
from opreg._ir.nodes import Node, Value, device_of, operands, values_in
from opreg._ops.functional_forms import map_call
from opreg._passes import gradient_marks
from opreg._passes.editor import Editor, Piece, PieceTracer
from opreg._passes.fitting import fit
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.record.snapshots import UnsteadyError


def composite_of(op: Op) -> Op | None:
    """The op whose Composite opens a node of `op`: a functional form may have its own."""
    return next((each for each in (op, op.original) if "Composite" in each._impls), None)


def expand(editor: Editor, node: Node, hidden: bool) -> tuple[Piece, bool] | None:
    """The piece that stands for a node, and whether a gradient may pass through its nodes.

    A `hidden` node is part of a piece that no gradient passes. None if the node must stay.
    """
    op = node.op.original
    results = values_in(node.outputs)
    # The Composites of built-in ops have the gradients of those ops.
    custom = (
        not (op._builtin or node.no_grad)
        and any(carries_grad(value.dtype) for value in results)
        and any(carries_grad(value.dtype) for value in operands(node))
        and depend_on_impl(op, "Autograd") is not None
    )
    cut = custom or node.no_grad
    who = f"the Composite impl of {op.name}"
    record = partial(
        editor.record,
        partial(_run, node),
        node.source,
        False if custom else node._grad_mode,
        errstate=node.errstate,
    )
    fn = (composite_of(node.op) or op)._python_of("Composite")
    try:
        piece = record() if op._builtin else editor.record_steady(who, fn, record)
    except UnsteadyError:
        return None  # Whole, it runs its Python on each call.
    if piece is None or (op.effectful and not _keeps_effect(op, piece)):
        return None
    nodes, made = fit(editor, piece, node.outputs, node.source, who)
    results = values_in(made)
    if custom:
        nodes.append(gradient_marks.gradient_of(node, results))
        results = list(nodes[-1].outputs[0])
    elif node.no_grad and op is not node.op and not hidden:
        results = keep_places(node, nodes, results)
    return Piece(nodes, results), cut


def keep_places(node: Node, nodes: list[Node], results: list[Value]) -> list[Value]:
    """The results of the piece for a functional node with `no_grad`."""
    olds = values_in([node._values[i] for i in info_of(node.op.original).written_at])
    first = len(results) - len(olds)
    return results[:first] + gradient_marks.keep_places(olds, results[first:], nodes, node)


def _keeps_effect(op: Op, piece: Piece) -> bool:
    """False where the effect is Python's own, such as a print, and so is in none of the nodes."""
    takes_generator = any("Generator" in str(a.type) for a in op.schema.arguments)
    return takes_generator or any(node.op.effectful for node in piece.nodes)


def _run(node: Node, tracer: PieceTracer) -> Any:
    op = composite_of(node.op)
    assert op is not None
    info, device = info_of(op), device_of(node)
    values = tracer.stand_ins(list(node._values))
    given = values
    if op is not node.op:
        values, given = _own_copies(tracer, op, values[:-1], values[-1])
    try:
        result = run_composite(op, info, given, device)
    except UnsupportedError:
        if op.original._builtin and any(value.dtype.kind == "c" for value in operands(node)):
            return NotImplemented
        raise
    if result is NotImplemented or tracer.has_drawn():
        return NotImplemented
    return functional_outputs(info, values, result)


def _own_copies(tracer: PieceTracer, op: Op, values: list[Any], views: Any) -> tuple[Any, Any]:
    """The arguments of a functional form with their own roots to write, and as `op` gets them."""
    shared = {position: (group, path) for position, group, path in views or ()}
    bases: dict[int, Tensor] = {}

    def own(position: int, tensor: Tensor, written: bool) -> Tensor:
        if position in shared:
            return bases.setdefault(shared[position][0], tracer.snapshot(tensor))
        return tracer.snapshot(tensor) if written else tensor

    def view(position: int, tensor: Tensor, written: bool) -> Tensor:
        return _follow(tracer, tensor, shared[position][1]) if position in shared else tensor

    owned = map_call(own, info_of(op), values)
    return owned, map_call(view, info_of(op), owned)


def _follow(tracer: PieceTracer, tensor: Tensor, path: Path) -> Tensor:
    """The view at `path`. The capture has shown that each reshape in it gives a view."""
    for step in path:
        child = shape_at(tensor, (step,))
        child._owner = tracer
        tensor = link_step(child, tensor, step)
        tensor._stamp = -1
    return tensor
