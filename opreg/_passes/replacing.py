"""`replace_nodes`: a pass of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opreg._context import using
from opreg._core.describe import describe
from opreg._errors import CallError, GraphError
from opreg._ir.nodes import Node, Value, device_of, values_in
from opreg._passes.cse import key_of
from opreg._passes.editor import Editor, PieceTracer, editing
from opreg._passes.expansion import keep_history
from opreg._passes.fitting import fit

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

Rule = Callable[[Node, Callable[[Any], Any]], Any]


def replace_nodes(graph: Graph, rule: Rule) -> Graph:
    """A graph in which each node is what `rule(node, read)` makes of it.

    `read(node.args)` gives a traced Tensor for each Value in a nest, and takes any Value that comes
    before the node. The rule computes with them as a captured function does. It returns the node's
    new outputs, of the same shapes and dtypes, or None to keep the node, or `()` to drop one
    with no outputs. Tensors that it closes over become parameters, and may be written.
    """
    if not callable(rule):
        raise CallError(f"replace_nodes takes a function (node, read), but got {rule!r}")
    with editing(graph, "replace_nodes") as editor:
        defined = {spec.value for spec in graph._signature.sources}
        for node in graph.nodes:
            _replace(editor, node, partial(_apply, rule, node, defined))
            defined.update(values_in(node.outputs))
        return editor.finish()


def _apply(rule: Rule, node: Node, defined: set[Value], tracer: PieceTracer) -> Any:
    def read(nest: Any) -> Any:
        for value in values_in(nest):
            if value not in defined and value.constant is None:
                raise GraphError(
                    f"the rule for {node.op.name} at {node.source} reads a {describe(value)} that "
                    "does not come before that node. To use its result, call node.op again."
                )
        return tracer.stand_ins(nest)

    with using(device=device_of(node)):
        results = tracer.values_of(tracer.run(rule, (node, read), {}))
    tracer.refuse_draws(f"the rule for {node.op.name} at {node.source}")
    return results


def _replace(editor: Editor, node: Node, apply: Callable[[PieceTracer], Any]) -> None:
    piece = editor.record(
        apply, node.source, node._grad_mode, may_write=True, errstate=node.errstate
    )
    if piece is None or piece.results is None:
        nodes = piece.nodes if piece else []
        # `return node.op(...)` gives None too, where that op returns nothing.
        is_made_again = not node.outputs and any(each.op is node.op for each in nodes)
        for each in nodes if is_made_again else [*nodes, node]:
            editor.emit(each)
        return
    if len(piece.nodes) == 1 and _is_same_call(piece.nodes[0], node, piece.results):
        editor.emit(node)
        return
    wanted = node.outputs[0] if len(node.outputs) == 1 else node.outputs
    nodes, made = fit(editor, piece, wanted, node.source, f"the rule for {node.op.name}")
    results = values_in(made)
    if node._grad_mode is False and node.op._original is not None:
        results = keep_history(node, nodes, results)
    editor.replace(nodes, values_in(node.outputs), results)


def _is_same_call(new: Node, old: Node, results: Any) -> bool:
    return (
        (new.op, new._grad_mode, new.errstate) == (old.op, old._grad_mode, old.errstate)
        and key_of(list(new._values), id) == key_of(list(old._values), id)
        and values_in(results) == values_in(new.outputs)
    )
