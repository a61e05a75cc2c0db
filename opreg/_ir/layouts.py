"""How the values of a block lie in memory in an eager run.

The first method is structural: a value is in C order if the inputs behind it are, which becomes
their guard and leaves all sizes free. Failing that, the nodes are followed on phantoms with the
examples' strides (see `_core/memory/order.py`), which pins those strides and sizes.

A custom view lies as its Abstract impl says. Nothing is known of a custom kernel's fresh result.
Where the function cannot go on without its strides, it is taken to be in C order, and each run
checks that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from opreg._core import Array, abstract_tensor
from opreg._core.describe import describe
from opreg._core.memory.layout import (
    dense_strides,
    follow_phantom,
    gives_view,
    is_contiguous,
    phantom,
    strides_of,
)
from opreg._core.memory.order import keeps_strides, layout_rule, result_orders
from opreg._core.memory.views import Path, Step, shape_at
from opreg._core.schema_info import info_of, map_leaves
from opreg._errors import CaptureError, OpregError
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ir.sources import Source, seen_from_outside
from opreg._ops import views
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.strided import REQUIRE_C_ORDER
from opreg._ops.writes import ASSIGN
from opreg._symbolic import Sym

Layout = str | tuple[int, ...]  # "C", or the very strides.


class Layouts:
    def __init__(self, nodes: list[Node], sources: list[Source]) -> None:
        self.guards: dict[int, Layout] = {}  # By the index of a source.
        self._nodes = nodes
        self._sources = sources
        self._origins: dict[Value, Node | Source] = {}
        self._indexed = (0, 0)
        self._in_c_order: dict[Value, bool] = {}
        self._views: dict[Value, Node] = {}  # The steps that stand for custom views.

    def note_view(self, value: Value, base: Value, path: Path) -> None:
        for step in path:
            like = shape_at(abstract_tensor(base.shape, base.dtype), (step,))
            view = Value(like.shape, like.dtype, base.device)
            self._views[view] = Node(step.op, [base, *step.args], [view], "")
            base = view
        self._views[value] = Node(views.DETACH, [base], [value], "")

    def _origin(self, value: Value) -> Node | Source | None:
        nodes, sources = self._indexed
        for node in self._nodes[nodes:]:
            self._origins.update(dict.fromkeys(values_in(node.outputs), node))
        self._origins.update({source.value: source for source in self._sources[sources:]})
        self._indexed = (len(self._nodes), len(self._sources))
        return self._views.get(value) or self._origins.get(value)

    def producer(self, value: Value) -> Node:
        node = self._origin(value)
        assert isinstance(node, Node)
        return node

    def is_view(self, value: Value, step: Step) -> bool | None:
        if self.is_contiguous(value):
            return True
        array = self._simulate(value)
        if array is None:
            return None
        return array.size == 0 or gives_view(array, map_leaves(int, step, Sym))

    def strides(self, value: Value) -> tuple[int, ...] | None:
        array = self._simulate(value)
        return None if array is None else array.strides

    def is_contiguous(self, value: Value) -> bool:
        """True if it is sure to be in C order. That may add guards, but pins no size."""
        needed_by: dict[Value, Value | None] = {value: None}
        stack = [value]
        while stack:
            at: Value | None = stack.pop()
            assert at is not None
            cached = self._in_c_order.get(at)
            needs = self._needs(at) if cached is None else [] if cached else None
            if needs is None:
                while at is not None:
                    self._in_c_order[at] = False
                    at = needed_by[at]
                return False
            for need in needs:
                if need not in needed_by:
                    needed_by[need] = at
                    stack.append(need)
        for proven in needed_by:
            self._in_c_order[proven] = True
            if proven.shape and isinstance(source := self._origin(proven), Source):
                self.guards.setdefault(source.index, "C")
        return True

    def assume_c_order(self, value: Value) -> None:
        """Takes the results of custom kernels behind `value` to be in C order, and checks them."""
        for unknown in [at for at in self._ancestors(value) if self._is_unknown(at)]:
            self._add_check(self.producer(unknown), unknown)
            self.forget_unproven()
            self._in_c_order[unknown] = True

    def forget_unproven(self) -> None:
        """For when more has become known of some value."""
        self._in_c_order = {at: True for at, proven in self._in_c_order.items() if proven}

    def _add_check(self, node: Node, value: Value) -> None:
        message = (
            f"{node.op.original.name} at {node.source} returned a {describe(value)} that is not "
            "in C order, and the function reads its strides. Take a .copy() of it."
        )
        at = self._nodes.index(node) + 1
        # The assignments that store its written views must stay right behind it.
        news = [new for new in values_in(node.outputs) if old_value(node, new) is not None]
        while at < len(self._nodes) and self._nodes[at].op._original is ASSIGN:
            if self._nodes[at]._values[1] not in news:
                break
            at += 1
        self._nodes.insert(at, Node(REQUIRE_C_ORDER, [value, message], (), node.source))

    def _needs(self, value: Value) -> list[Value] | None:
        """Values whose C order gives this one's, or None if no such rule applies."""
        if not value.shape:
            return []
        if value.constant is not None:
            return [] if value.constant.flags.c_contiguous else None
        node = self._origin(value)
        if not isinstance(node, Node):
            return [] if node is not None and _example_is_contiguous(node) else None
        if (old := old_value(node, value)) is not None:
            return [old]
        rule = layout_rule(node.op, node._values)
        if rule == "C" or (rule in ("K", "first") and value.ndim == 1):
            return []
        return None if rule is None else operands(node)

    def _simulate(self, value: Value) -> Array | None:
        """A phantom with the layout that `value` will have, if built-in ops alone decide that."""
        order = self._ancestors(value)
        if any(map(self._is_unknown, order)):
            return None
        arrays: dict[Value, Array] = {}
        try:
            for at in order:
                if (array := self._phantom(at, arrays)) is None:
                    return None
                arrays[at] = array
        except OpregError:  # A size that data decides.
            return None
        return arrays[value]

    def _ancestors(self, value: Value) -> list[Value]:
        """The values whose layouts decide this one's, each after those that it needs."""
        order: dict[Value, None] = {}
        stack = [(value, False)]
        while stack:
            at, ready = stack.pop()
            if ready:
                order[at] = None
            elif at not in order:
                stack.append((at, True))
                node = self._origin(at)
                if isinstance(node, Node) and not (self.is_contiguous(at) or self._is_unknown(at)):
                    old = old_value(node, at)
                    stack += [(v, False) for v in (operands(node) if old is None else [old])]
        return list(order)

    def _is_unknown(self, value: Value) -> bool:
        """Whether a custom kernel alone decides its layout."""
        node = self._origin(value)
        if not isinstance(node, Node) or node.op._builtin or self.is_contiguous(value):
            return False
        return old_value(node, value) is None

    def _phantom(self, value: Value, arrays: dict[Value, Array]) -> Array | None:
        if value.constant is not None:
            return value.constant
        if self.is_contiguous(value):
            return phantom(value.shape, value.dtype)
        origin = self._origin(value)
        if isinstance(origin, Source):
            with seen_from_outside([origin]) as [outer]:
                strides = self.guards[origin.index] = strides_of(outer)
            return phantom(value.shape, value.dtype, strides)
        assert origin is not None
        return phantom_of_result(origin, value, arrays, _pinned, insists=True)


def _pinned(number: Any) -> int:
    return int(number) if hasattr(number, "__index__") else 1


def phantom_of_result(
    node: Node,
    value: Value,
    arrays: Mapping[Value, Array],
    number: Callable[[Any], Any],
    insists: bool = False,
) -> Array | None:
    """How `value` lies, given the phantoms of the operands. None if that is unknown.

    `number` makes a symbolic number concrete, and `insists` is as for `result_orders`.
    """
    if (old := old_value(node, value)) is not None:
        return arrays[old]
    op, results = node.op, values_in(node.outputs)
    if op is WITH_GRADIENT:
        return arrays[node._values[0][results.index(value)]]
    if not op._builtin:
        return None
    values = map_leaves(
        lambda v: arrays[v] if type(v) is Value else number(v), list(node._values), (Value, Sym)
    )
    shapes = [tuple(max(number(size), 0) for size in result.shape) for result in results]
    shape = shapes[results.index(value)]
    if info_of(op).is_view_step and layout_rule(op, values) != "C":
        try:
            return follow_phantom(values[0], (Step(op, tuple(values[1:])),))
        except (ValueError, IndexError):  # A reshape that copies, or sizes that do not fit.
            return phantom(shape, value.dtype)
    if keeps_strides(op, values):
        return values[0]  # type: ignore[no-any-return]
    if (orders := result_orders(op, values, shapes, insists)) is None:
        return None
    order = orders[results.index(value)]
    return phantom(shape, value.dtype, dense_strides(shape, value.dtype.itemsize, order))


def _example_is_contiguous(source: Source) -> bool:
    with seen_from_outside([source]) as [outer]:
        try:
            return is_contiguous(outer)
        except CaptureError:  # The enclosing capture does not know either.
            return False


def old_value(node: Node, value: Value) -> Value | None:
    """The argument that `value` is the new value of. It keeps that one's strides."""
    if node.op._original is None:
        return None
    written = info_of(node.op._original).written_at
    olds = values_in([node._values[i] for i in written])
    news = values_in(node.outputs[len(node.outputs) - len(written) :])
    return next((old for old, new in zip(olds, news, strict=True) if new is value), None)
