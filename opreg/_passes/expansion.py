"""Expands one node by its op's Composite."""

from __future__ import annotations

from functools import partial
from typing import Any

from opreg._core import Op
from opreg._core.schema_info import info_of
from opreg._core.stack import depend_on_impl
from opreg._errors import UnsupportedError
from opreg._ir.nodes import Node, Value, device_of, operands, values_in
from opreg._passes import gradient_marks
from opreg._passes.editor import Editor, Piece, PieceTracer
from opreg._passes.fitting import fit
from opreg._passes.piece_cache import record_once
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.decompose import composite_of, run_decomposition
from opreg._transforms.record.snapshots import UnsteadyError


def expand(editor: Editor, node: Node, hidden: bool) -> tuple[Piece, bool] | None:
    """The piece that stands for a node, and whether a gradient may pass through its nodes.

    A `hidden` node is part of a piece that no gradient passes. None if the node must stay.
    """
    op = node.op.original
    results = values_in(node.outputs)
    # The Composites of built-in ops have the gradients of those ops.
    may_differ = (
        not (op._builtin or node._grad_mode is False)
        and any(carries_grad(value.dtype) for value in results)
        and any(carries_grad(value.dtype) for value in operands(node))
    )
    custom = may_differ and depend_on_impl(op, "Autograd") is not None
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
        if op._builtin:
            piece = record_once(editor, node, record)
        else:
            piece = editor.record_steady(who, fn, record)
    except UnsteadyError:
        return None  # Whole, it runs its Python on each call.
    if piece is None or (op.effectful and not _keeps_effect(op, piece)):
        return None
    nodes, made = fit(editor, piece, node.outputs, node.source, who)
    results = values_in(made)
    if custom or (may_differ and depend_on_impl(op, "JVP") is not None):
        nodes.append(gradient_marks.gradient_of(node, results))
        results = list(nodes[-1].outputs[0])
    elif op is not node.op and not hidden and node._grad_mode is False:
        results = keep_history(node, nodes, results)
    return Piece(nodes, results), cut


def keep_history(node: Node, nodes: list[Node], results: list[Value]) -> list[Value]:
    """The results of the piece for a `no_grad` write, with the history of what they overwrite."""
    olds = values_in([node._values[i] for i in info_of(node.op.original).written_at])
    first = len(results) - len(olds)
    return results[:first] + gradient_marks.keep_history(olds, results[first:], nodes, node)


def _keeps_effect(op: Op, piece: Piece) -> bool:
    """False where the effect is Python's own, such as a print, and so is in none of the nodes."""
    takes_generator = any("Generator" in str(a.type) for a in op.schema.arguments)
    return takes_generator or any(node.op.effectful for node in piece.nodes)


def _run(node: Node, tracer: PieceTracer) -> Any:
    try:
        outputs = run_decomposition(
            tracer, node.op, tracer.stand_ins(list(node._values)), device_of(node)
        )
    except UnsupportedError:
        if node.op.original._builtin and any(value.dtype.kind == "c" for value in operands(node)):
            return NotImplemented
        raise
    return NotImplemented if tracer.has_drawn() else outputs
