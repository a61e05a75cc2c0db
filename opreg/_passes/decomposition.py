"""`decompose`, and the primitives at which it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from opreg._backends.routing import has_kernel
from opreg._core import Device, Op, abstract_tensor
from opreg._core.registry import all_ops, lookup
from opreg._core.schema_info import map_leaves
from opreg._errors import (
    CallError,
    CaptureError,
    ConversionError,
    MissingKernelError,
    UnsupportedError,
)
from opreg._ir.nodes import Node, Value, values_in
from opreg._leaves import Leaf
from opreg._ops.basics import REQUIRE
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.views import DETACH
from opreg._passes.alias_analysis import (
    ordered_values,
    restore_order,
    restore_place,
    sharing_nodes,
    visible_to_kernels,
)
from opreg._passes.editor import Editor, editing
from opreg._passes.expansion import expand
from opreg._passes.kernel_layouts import AsWritten, MayReorder, restore_for_kernels
from opreg._passes.no_ops import is_spare_copy, stores_own_view
from opreg._transforms.decompose import composite_of

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

Target = Callable[[Node], Any]

_MAX_DEPTH = 1000
_NEED_NO_KERNEL = {WITH_GRADIENT, DETACH, REQUIRE}
_UNTRACEABLE = (CaptureError, ConversionError, MissingKernelError, UnsupportedError)


def primitives() -> tuple[Op, ...]:
    """The ops to which `decompose` lowers all others. The `__doc__` of each gives its meaning."""
    found = [op for op in all_ops() if op._builtin and op.name.startswith("prim::")]
    return tuple(sorted(found, key=lambda op: op.name))


def decompose(
    graph: Graph, *, keep: Iterable[Op | str] = (), to: Device | str | Target | None = None
) -> Graph:
    """The graph with each op that has a Composite impl expanded, down to `primitives()`.

    Each `opreg.leaf` and the ops in `keep` stay whole. `to` is a device, or a function that says
    whether the target runs a node. Then the ops that it runs stay too, and another is expanded only
    if it runs the whole expansion. Custom gradients, effects and symbolic sizes survive.
    """
    whole, runs = _ops_of(keep), _target_of(to)
    return _decompose(
        graph,
        lambda op: op in whole or op._leaf,
        runs,
        lambda kernel, steps: runs is None or all(map(runs, steps)),
    )


def decompose_for(graph: Graph, runs: Target, has_host: bool = False) -> Graph:
    """For a run on a device. It also expands each `opreg.leaf` that has no kernel there.

    With `has_host`, the custom ops that the device does not run go to their CPU kernels.
    """
    may_reorder: MayReorder = lambda kernel, steps: not runs(kernel)  # noqa: E731
    return _decompose(graph, lambda op: False, runs, may_reorder if has_host else None)


def _decompose(
    graph: Graph, keeps: Callable[[Op], bool], runs: Target | None, may_reorder: MayReorder | None
) -> Graph:
    with editing(graph, "decompose") as editor:
        ordered, sharing = ordered_values(graph), sharing_nodes(graph)
        visible = visible_to_kernels(graph, lambda op: keeps(op) or composite_of(op) is None)
        written = AsWritten(editor)
        for node in graph.nodes:
            written.note(node)
            if node in sharing:
                editor.emit(node)
            elif runs is None and stores_own_view(graph, node) and not keeps(node.op.original):
                editor.rename(node.outputs[0], node._values[0])
            else:
                _lower(editor, node, keeps, runs, written)
            for value in values_in(node.outputs) if ordered or visible else ():
                if value in visible:
                    _follow_with(editor, value, restore_place(editor, node, value), runs)
                if value in ordered and (runs is None or value in editor.names):
                    _follow_with(editor, value, restore_order(editor, value, node.source), runs)
        if may_reorder is not None:
            restore_for_kernels(editor, written, may_reorder)
        return editor.finish()


def _follow_with(editor: Editor, value: Value, nodes: list[Node], runs: Target | None) -> None:
    """Passes a value through these nodes, if the target runs them."""
    if nodes and (runs is None or all(map(runs, nodes))):
        for node in nodes:
            editor.emit(node)
        editor.rename(value, nodes[-1].outputs[0])


def _lower(
    editor: Editor, top: Node, keeps: Callable[[Op], bool], runs: Target | None, written: AsWritten
) -> None:
    """Emits what one node of the graph becomes."""
    undo = None if runs is None else editor.savepoint()
    # Each entry is a node with its depth and whether it is hidden from the tape, or a renaming.
    stack: list[Any] = [(top, 0, False)]
    while stack:
        if type(entry := stack.pop()) is zip:
            for old, new in entry:
                editor.rename(old, new)
            continue
        node, depth, hidden = entry
        op = node.op.original
        if is_spare_copy(editor, node, top):
            editor.rename(node.outputs[0], node._values[0])
        elif keeps(op) or op in _NEED_NO_KERNEL or (runs is not None and runs(node)):
            written.emit(node)
        elif (expanded := _try_expand(editor, node, depth, hidden, runs is not None)) is not None:
            (nodes, results), cut = expanded
            written.note_expansion(node, nodes, results)
            stack.append(zip(values_in(node.outputs), results, strict=True))
            stack += [(inner, depth + 1, hidden or cut) for inner in reversed(nodes)]
        elif undo is None:
            written.emit(node)
        else:
            undo()
            written.emit(top)
            return


def _try_expand(editor: Editor, node: Node, depth: int, hidden: bool, on_trial: bool) -> Any:
    if composite_of(node.op) is None or node._traps:
        return None
    name = node.op.original.name
    if depth > _MAX_DEPTH:
        raise CaptureError(
            f"the Composite impl of {name}, called at {node.source}, leads back to itself without "
            "end. Write it with other ops, or name the op in `keep`."
        )
    undo = editor.savepoint()
    try:
        expanded = expand(editor, node, hidden)
    except Exception as error:
        if not (on_trial and isinstance(error, _UNTRACEABLE)):
            error.add_note(
                f"This came up while decompose opened {name}, called at {node.source}. To leave "
                "that op whole, name it in `keep`."
            )
            raise
        expanded = None
    if expanded is None:
        undo()
    return expanded


def _ops_of(keep: Any) -> set[Op]:
    items = keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    items = [item.name if type(item) is Leaf else item for item in items]
    ops = [lookup(item) if isinstance(item, str) else item for item in items]
    for op in ops:
        if not isinstance(op, Op):
            raise CallError(
                f"decompose: `keep` takes ops or their names, such as 'opreg::mean', but got {op!r}"
            )
    return {op.original for op in ops}


def _target_of(to: Any) -> Target | None:
    if to is None or callable(to):
        return to  # type: ignore[no-any-return]
    if not isinstance(to, (str, Device)):
        raise CallError(f"decompose: `to` is a device or a function of a node, but got {to!r}")
    device = Device(to)
    return lambda node: runs_whole(node, device)


def runs_whole(node: Node, device: Device) -> bool:
    """Whether the device has a kernel that takes this node, its dtypes included."""
    values = node._values if node.op._original is None else node._values[:-1]
    arguments, results = map_leaves(
        lambda value: abstract_tensor(value.shape, value.dtype, device),
        [list(values), node.outputs],
        Value,
    )
    return has_kernel(node.op, arguments, results, device)
