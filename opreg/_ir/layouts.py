"""What a capture can know of the memory layouts that its values will have.

The first way is structural: a value is in C order if the inputs behind it are, which becomes their
guard and leaves all sizes free. Failing that, the built-in kernels are run on zeros with the
examples' strides, which pins those strides and sizes.

A custom view lies as its Abstract impl says. Nothing is known of a custom kernel's fresh result.
Where the function cannot go on without its strides, it is taken to be in C order, and each run
checks that.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Array, abstract_tensor
from opreg._core.describe import describe
from opreg._core.memory.indices import expand_key
from opreg._core.memory.layout import is_contiguous, phantom, strides_of
from opreg._core.memory.views import Path, Step
from opreg._core.quiet import quiet
from opreg._core.schema_info import info_of, map_leaves
from opreg._core.stack import interpreter, setting
from opreg._errors import CaptureError
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ir.sources import Source, seen_from_outside
from opreg._ops import basics, views
from opreg._ops.strided import REQUIRE_C_ORDER
from opreg._ops.writes import ASSIGN, shape_at
from opreg._symbolic import Sym, known

Layout = str | tuple[int, ...]  # "C", or the very strides.

_FACTORIES = {basics.FULL, basics.EMPTY, basics.IOTA, basics.JOINT_MEMORY}
_ALWAYS_C = {*_FACTORIES, views.RESHAPE_COPY, views.CONTIGUOUS}
_KEEPS_ORDER = {views.RESHAPE, views.DETACH, views.VIEW_DTYPE}
_FOLLOWS_ORDER = {basics.CONVERT, basics.COPY, basics.TO, basics.FULL_LIKE, basics.EMPTY_LIKE}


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
        result = step.op.kernel("CPU")(array, *map_leaves(int, step.args, Sym))
        return array.size == 0 or bool(np.may_share_memory(result, array))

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
            settled = self._in_c_order.get(at)
            needs = self._needs(at) if settled is None else [] if settled else None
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
            self._in_c_order = {at: True for at, proven in self._in_c_order.items() if proven}
            self._in_c_order[unknown] = True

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
        op = node.op
        if (old := old_value(node, value)) is not None:
            return [old]
        if op in _ALWAYS_C or (op is basics.COPY and node._values[1] == "C"):
            return []
        if op in _KEEPS_ORDER or (op is views.GETITEM and _takes_a_block(*node._values)):
            return operands(node)
        if op is basics.COPY and node._values[1] in ("F", "strides"):
            return operands(node) if node._values[1] == "strides" else None
        kernel = op._impl("CPU") if op._builtin else None
        if op in _FOLLOWS_ORDER or (kernel is not None and isinstance(kernel.fn, np.ufunc)):
            is_matrix = op.name == "opreg::matmul" and value.ndim == 2
            return [] if value.ndim == 1 or is_matrix else operands(node)
        return None

    def _simulate(self, value: Value) -> Array | None:
        """Zeros with the layout that `value` will have, if built-in kernels alone decide that."""
        order = self._ancestors(value)
        if any(map(self._is_unknown, order)):
            return None
        arrays: dict[Value, Any] = {}
        try:
            with quiet(), setting(interpreter, None):
                for at in order:
                    arrays[at] = self._stand_in(at, arrays)
        except Exception:  # A size that data decides, or a kernel that rejects zeros.
            return None
        return arrays[value]  # type: ignore[no-any-return]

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

    def _stand_in(self, value: Value, arrays: dict[Value, Any]) -> Array:
        if value.constant is not None:
            return value.constant
        shape = [int(size) for size in value.shape]
        if self.is_contiguous(value):
            return np.zeros(shape, value.dtype)
        node = self._origin(value)
        if isinstance(node, Source):
            with seen_from_outside([node]) as [outer]:
                strides = self.guards[node.index] = strides_of(outer)
            return _zeros_with(shape, value.dtype, strides)
        assert node is not None
        if (old := old_value(node, value)) is not None:
            return arrays[old]  # type: ignore[no-any-return]
        if node.op is basics.TO:
            return np.zeros_like(arrays[node._values[0]])  # type: ignore[no-any-return]
        arguments = map_leaves(arrays.__getitem__, list(node._values), Value)
        arguments = map_leaves(lambda n: int(n) if hasattr(n, "__index__") else 1, arguments, Sym)
        results = info_of(node.op).unpack(node.op._run("CPU", tuple(arguments), {}))
        flat = [r for result in results for r in (result if type(result) is list else [result])]
        array: Array = flat[values_in(node.outputs).index(value)]
        if list(array.shape) != shape:
            raise ValueError("the data decides this shape")
        return array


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


def _takes_a_block(x: Value, key: tuple[Any, ...]) -> bool:
    """Whether a key is integers, then at most one slice of step 1, then whole axes."""
    items = [item for item in expand_key(key, x.ndim) if item is not None]
    first = next((i for i, item in enumerate(items) if type(item) is slice), len(items))
    for i, item in enumerate(items[first:]):
        if type(item) is not slice or item.step not in (None, 1):
            return False
        if i and (item.stop is not None or not (item.start is None or known(item.start == 0))):
            return False
    return True


def _zeros_with(shape: list[int], dtype: np.dtype[Any], strides: tuple[int, ...]) -> Array:
    if 0 in shape:
        return phantom(shape, dtype, strides)
    spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -sum(s for s in spans if s < 0), strides)
