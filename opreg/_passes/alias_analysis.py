"""Alias analysis for `decompose`: an expansion may change a layout, but not what shares memory.

Whether a reshape gives a view depends on its operand's layout. That shows in two places: between
results, and between the overlapping arguments of a call. There the operand is put back in the order
that it has eagerly, which may guard the inputs' layouts as a write through that reshape would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opreg._core import Op, Tensor, abstract_like
from opreg._core.memory.layout import inverse_order
from opreg._core.memory.views import Path, always_views, shape_at
from opreg._ir.layouts import old_value
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ops.basics import CONVERT
from opreg._ops.views import RESHAPE, TRANSPOSE
from opreg._ops.writes import UPDATE_SLICE
from opreg._passes.editor import Editor
from opreg._passes.output_specs import roots_of, viewed

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def ordered_values(graph: Graph) -> set[Value]:
    """The values whose layout decides what shares memory."""
    found = set(_shared_roots(graph))
    for node in graph.nodes:
        if node.op._original is not None:
            for position, _, path in node._values[-1] or ():
                base = operands(node)[position]
                found.update([base] if _follow(abstract_like(base), path)[1] else [])
    return found


def _shared_roots(graph: Graph) -> Iterator[Value]:
    """Fresh arrays with results on both sides of a reshape that may copy."""
    aliases, roots = graph._output_spec.aliases, roots_of(graph._output_spec.aliases)
    below = Counter({at: 1 for kind, at in graph._output_spec.results if kind == "array"})
    for at, alias in reversed(list(enumerate(aliases))):
        below[alias.at if alias.kind == "view" else -1] += below[at]
    likes: dict[int, Tensor] = {}
    for at, alias in enumerate(aliases):
        if aliases[roots[at]].kind != "fresh" or below[roots[at]] < 2:
            continue
        root = graph._block.outputs[aliases[roots[at]].at]
        parent = likes[alias.at] if alias.kind == "view" else abstract_like(root)
        likes[at], may_copy = _follow(parent, alias.steps)
        if may_copy and below[at] < below[roots[at]]:
            yield root


def _follow(like: Tensor, path: Path) -> tuple[Tensor, bool]:
    may_copy = False
    for step in path:
        old, like = like, shape_at(like, (step,))
        may_copy |= step.op._may_copy and not always_views(step, old.shape, like.shape)
    return like, may_copy


def restore_order(editor: Editor, value: Value, source: str) -> list[Node]:
    """Nodes that give the elements of `value` in its eager order in memory, if that is known."""
    axes = list(range(value.ndim))
    if value.ndim < 2:
        return []
    if not editor.layouts.is_contiguous(value):
        if (strides := editor.layouts.strides(value)) is None:
            return []
        axes.sort(key=lambda axis: -strides[axis])
    return in_order(value, axes, source)


def in_order(value: Value, axes: list[int], source: str, copies: bool = False) -> list[Node]:
    """Nodes that lay `value` out with `axes` from outer to inner. A copy closes gaps as well."""
    shape = [value.shape[axis] for axis in axes]
    steps: list[tuple[Op, Any]] = [(CONVERT, value.dtype)] * copies
    if value.ndim > 1:
        steps = [(RESHAPE, [abstract_like(value).size]), *steps, (RESHAPE, shape)]
    if axes != sorted(axes):
        steps = [(TRANSPOSE, axes), *steps, (TRANSPOSE, inverse_order(axes))]
    nodes = []
    for op, argument in steps:
        sizes = argument if op is RESHAPE else value.shape
        if op is TRANSPOSE:
            sizes = [value.shape[axis] for axis in argument]
        old, value = value, Value(tuple(sizes), value.dtype, value.device)
        nodes.append(Node(op, [old, argument], [value], source))
    return nodes


def sharing_nodes(graph: Graph) -> set[Node]:
    """The views behind a result that shares whatever a custom kernel made it share."""
    values = {graph._block.outputs[a.at] for a in graph._output_spec.aliases if a.kind == "loose"}
    found = set()
    for node in reversed(graph.nodes) if values else ():
        if not values.isdisjoint(values_in(node.outputs)) and (bases := viewed(node)):
            found.add(node)
            values.update(bases)
    return found


def visible_to_kernels(graph: Graph, stays: Callable[[Op], bool]) -> set[Value]:
    """The values whose memory a custom kernel gets, now or after further writes."""
    visible: set[Value] = set()
    for node in reversed(graph.nodes):
        if not node.op.original._builtin and stays(node.op.original):
            visible.update(operands(node))
        elif visible and (outputs := visible.intersection(values_in(node.outputs))):
            visible.update(viewed(node), filter(None, [old_value(node, new) for new in outputs]))
    return visible


def restore_place(editor: Editor, node: Node, new: Value) -> list[Node]:
    """A node that stores what an expanded write gave where the old value was, as eager does."""
    old, last = old_value(node, new), editor.out[-1:]
    if old is None or node.no_grad or not new.ndim or new not in editor.names:
        return []
    names = editor.names.get(old, old), editor.names[new]
    is_there = last and last[0].op is UPDATE_SLICE and names == (last[0].args[0], *last[0].outputs)
    if is_there or names[0] is names[1]:
        return []
    result = Value(new.shape, new.dtype, new.device)
    values = [old, new, [0] * new.ndim, [1] * new.ndim]
    return [Node(UPDATE_SLICE, values, [result], node.source)]
