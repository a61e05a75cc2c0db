"""Readies a graph's calls of custom ops for PyTorch, whose layouts are not NumPy's."""

from __future__ import annotations

from opreg._compile.graph import Graph
from opreg._core import Op, abstract_tensor
from opreg._core.memory.views import Path, shape_at
from opreg._core.schema_info import info_of
from opreg._core.stack import depend_on_impl
from opreg._ir.nodes import Node, Value, values_in
from opreg._lowering.program import refusal
from opreg._ops.views import CONTIGUOUS
from opreg._passes.alias_analysis import ordered_values, restore_order, visible_to_kernels
from opreg._passes.editor import Editor, editing
from opreg._passes.gradient_marks import gradient_of
from opreg._passes.kernel_layouts import Orders
from opreg._passes.reinplace import view_paths
from opreg.torch._views import reverses

_NO_KERNELS = frozenset(("Abstract", "Autograd", "Composite", "JVP", "Vmap"))


def prepare_custom_calls(graph: Graph) -> Graph:
    """A kernel gets C order wherever NumPy would give it, which ATen's ops may not. That is done to
    the arrays that built-in ops make, whose views and writes then keep it. So does an array whose
    order decides whether a reshape shares its memory.

    A custom view that reverses an axis, which the bridge refuses, becomes its Abstract's steps.
    """
    has_custom, shared = not all(n.op.original._builtin for n in graph.nodes), ordered_values(graph)
    if not (has_custom or shared):
        return graph
    visible = visible_to_kernels(graph, has_kernel) | shared
    with editing(graph, "to_module") as editor:
        eager = Orders(editor)
        for node in graph.nodes:
            eager.note(node)
            if not _emit_as_steps(editor, node):
                editor.emit(node)
            makes_arrays = node.op._builtin and not info_of(node.op).has_views
            for value in values_in(node.outputs) if makes_arrays else ():
                if has_custom and value in shared:
                    _follow_with(editor, value, restore_order(editor, value, node.source))
                elif value in visible and value.ndim and eager.array(value).flags.c_contiguous:
                    ordered = Value(value.shape, value.dtype, value.device)
                    _follow_with(editor, value, [Node(CONTIGUOUS, [value], [ordered], node.source)])
        return editor.finish()


def _follow_with(editor: Editor, value: Value, nodes: list[Node]) -> None:
    for node in nodes:
        editor.emit(node)
    if nodes:
        editor.rename(value, nodes[-1].outputs[0])


def has_kernel(op: Op) -> bool:
    return not _NO_KERNELS.issuperset(op._declared)


def _emit_as_steps(editor: Editor, node: Node) -> bool:
    op, results = node.op, values_in(node.outputs)
    if op.original._builtin or not info_of(op).has_views or not has_kernel(op.original):
        return False
    paths = view_paths(op, info_of(op), node._values, node.outputs)
    if not any(reverses(step) for _, path in paths.values() for step in path):
        return False
    gives_views = all(role.kind == "view" for role in info_of(op).returns)
    if op.effectful or not gives_views or not paths.keys() >= {*results}:
        raise refusal(node, "gives a reversed view, which PyTorch cannot hold. Return a copy.")
    depend_on_impl(op, "Abstract")
    made = [_emit_path(editor, node, *paths[result]) for result in results]
    if depend_on_impl(op, "Autograd") is not None:
        editor.emit(mark := gradient_of(node, made))
        made = mark.outputs[0]
    for old, new in zip(results, made, strict=True):
        editor.rename(old, new)
    return True


def _emit_path(editor: Editor, node: Node, value: Value, path: Path) -> Value:
    for step in path:
        like = shape_at(abstract_tensor(value.shape, value.dtype), (step,))
        parent, value = value, Value(like.shape, like.dtype, value.device)
        editor.emit(node._with(step.op, [parent, *step.args], [value]))
    return value
