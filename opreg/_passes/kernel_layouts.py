"""After decomposition, restores the eager memory order of custom kernels' inputs.

An expansion keeps values but not strides, and a kernel may depend on strides. So both programs are
followed on arrays with no memory, and an operand that differs is put back in order. Sizes stay
free, since an order does not depend on them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg._core import CPU, Array
from opreg._core.memory.layout import is_dense, order_of, phantom, strides_of
from opreg._core.memory.overlap import overlaps_itself
from opreg._ir.layouts import old_value, phantom_of_result
from opreg._ir.nodes import Node, Value, operands, renamed, values_in
from opreg._ops.writes import UPDATE_SLICE
from opreg._passes.alias_analysis import in_order
from opreg._passes.editor import Editor
from opreg._symbolic import evaluate, symbols_of

# Whether these nodes, which put an operand in order, may go before that call of a kernel.
MayReorder = Callable[[Node, list[Node]], bool]

_SOME_SIZE = 12  # For a symbol with no example.


class Orders:
    """How the values of one program lie in memory, given the examples. The default is C order."""

    def __init__(self, editor: Editor) -> None:
        self._origins: dict[Value, Node | Value] = {}
        self._arrays: dict[Value, Array] = {}
        self._given = {source.value: source.outer for source in editor.sources}

    def note(self, node: Node) -> None:
        self._origins.update(dict.fromkeys(values_in(node.outputs), node))

    def array(self, value: Value) -> Array:
        stack = [value]
        while stack:
            origin = self._origins.get(stack[-1])
            needs = operands(origin) if isinstance(origin, Node) else [origin] if origin else []
            if missing := [need for need in needs if need not in self._arrays]:
                stack += missing
            elif (at := stack.pop()) not in self._arrays:
                self._arrays[at] = self._made(at, origin)
        return self._arrays[value]

    def _made(self, value: Value, origin: Node | Value | None) -> Array:
        c_ordered = phantom([max(_number(size), 0) for size in value.shape], value.dtype)
        if isinstance(origin, Node):
            return self._result(origin, value, c_ordered)
        if origin is not None:
            return self._arrays[origin]
        given = self._given.get(value)
        if given is not None and given._buffer is not None and given.device is CPU:
            return phantom(given.shape, value.dtype, strides_of(given))
        return c_ordered if value.constant is None else value.constant

    def _result(self, node: Node, value: Value, c_ordered: Array) -> Array:
        # After reinplacing, this writes its operand in place.
        if node.op is UPDATE_SLICE and not overlaps_itself(self._arrays[node._values[0]]):
            return self._arrays[node._values[0]]
        result = phantom_of_result(node, value, self._arrays, _number)
        return c_ordered if result is None else result


class AsWritten(Orders):
    """The program as it runs eagerly, and the calls of custom kernels that stay."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._editor = editor
        self.kernels: dict[Node, Node] = {}  # From the emitted node to the one that was written.

    def emit(self, node: Node) -> None:
        self._editor.emit(node)
        if not node.op.original._builtin:
            self.kernels[self._editor.out[-1]] = node

    def note_expansion(self, node: Node, nodes: list[Node], results: list[Value]) -> None:
        op = node.op.original
        if op._builtin:
            return
        for inner in nodes:
            self.note(inner)
        if "CPU" not in op._impls:  # Eager runs this very expansion.
            pairs = zip(values_in(node.outputs), results, strict=True)
            self._origins.update({old: new for old, new in pairs if old_value(node, old) is None})


def _number(size: Any) -> Any:
    sizes = {s: _SOME_SIZE if s.example is None else s.example for s in symbols_of(size)}
    try:
        return evaluate(size, sizes)
    except (ArithmeticError, ValueError):
        return _SOME_SIZE


def restore_for_kernels(editor: Editor, eager: AsWritten, may_reorder: MayReorder) -> None:
    if not (kernels := eager.kernels):
        return
    lowered, nodes, editor.out = Orders(editor), editor.out, []
    for node in nodes:
        names: dict[Value, Value] = {}
        pairs = zip(operands(kernels[node]), operands(node), strict=True) if node in kernels else ()
        for old, new in pairs:
            if new in names or new.device is not CPU:
                continue
            steps = _reordering(eager.array(old), lowered.array(new), new, node.source)
            if steps and may_reorder(node, steps):
                names[new] = steps[-1].outputs[0]
                editor.out += steps
                for step in steps:
                    lowered.note(step)
                if not eager.array(old).flags.c_contiguous:
                    _guard_layouts(editor)
        editor.out.append(renamed(node, names))
        lowered.note(editor.out[-1])


def _reordering(wanted: Array, found: Array, value: Value, source: str) -> list[Node]:
    order = order_of(wanted.shape, wanted.strides)
    is_apart = is_dense(wanted) and not is_dense(found)
    if overlaps_itself(wanted) or (not is_apart and order == order_of(found.shape, found.strides)):
        return []
    return in_order(value, list(order or range(value.ndim)), source, copies=is_apart)


def _guard_layouts(editor: Editor) -> None:
    """Any kernel takes C order. Another is right only for arguments that lie as the examples do."""
    for value in editor.graph.inputs:
        if value.ndim > 1 and not editor.layouts.is_contiguous(value):
            editor.layouts.strides(value)
