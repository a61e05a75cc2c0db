"""What a device runs, and a graph decomposed until the device runs as much as it can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._backends import Backend
from opreg._backends.kernels import needs_float32
from opreg._core import Device, Op
from opreg._core.schema_info import info_of, leaves
from opreg._ir.nodes import Node, Passed, operands, sizes_in, values_in
from opreg._ir.symbols import symbols_given, symbols_in, symbols_read
from opreg._ops import basics, gather, views
from opreg._ops.functional_forms import VIEWS
from opreg._ops.writes import ASSIGN, UPDATE_SLICE
from opreg._passes.decomposition import decompose_for, primitives, runs_whole

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

_ASSIGN_NEEDS = {basics.CONVERT, UPDATE_SLICE, views.RESHAPE, views.BROADCAST, views.SLICE}
_ASSIGN_NEEDS |= {views.TRANSPOSE}
_SIMPLE_STEPS = {views.GETITEM, views.SLICE, views.TRANSPOSE, views.RESHAPE, views.CONTIGUOUS}


class Target:
    def __init__(self, backend: Backend, device: Device, fuses: bool) -> None:
        """`fuses` says that `Backend.compile` will get the parts that run on the device."""
        self.backend, self.device, self.fuses = backend, device, fuses
        # A backend that only compiles has no kernels to say what it takes.
        self._takes_primitives = fuses and not any(map(self._registers, primitives()))
        self._asks = fuses and backend._overrides("supports")

    def _registers(self, op: Op) -> bool:
        return self.device._key in op._impls

    def runs(self, node: Node) -> bool:
        """Whether the device runs this node as it is."""
        if node._traps or not _holds(self.backend, node):
            return False
        if self._asks:
            return self._supports(node) or self._has_kernel(node)
        if self._takes_primitives and node.op.original.name.startswith("prim::"):
            return _fits_a_part(node, self.backend)
        return self._has_kernel(node)

    def takes(self, node: Node) -> bool:
        """Whether a node of the lowered graph goes to the device."""
        return self.runs(node) and (not self._varies(node) or self._registers(node.op.original))

    def compiles(self, node: Node) -> bool:
        """Whether a part holds this node, if it is on the device."""
        if self._asks:
            return self._supports(node) and not self._varies(node)
        return _is_pure(node) and self.runs(node)

    def _varies(self, node: Node) -> bool:
        """Whether it reads a number that is no size, each value of which would cost a compile."""
        if not self._asks or not (read := symbols_read(node)):
            return False
        return not set(symbols_in(sizes_in([operands(node), node.outputs]))).issuperset(read)

    def _supports(self, node: Node) -> bool:
        if not may_be_compiled(node, self.backend):
            return False
        return node.op is views.DETACH or bool(self.backend.supports(node))

    def _has_kernel(self, node: Node) -> bool:
        op, backend, device = node.op.original, self.backend, self.device
        if backend._has_views:
            return runs_whole(node, device)
        if op is ASSIGN:
            return self._assigns(node)
        return not (node.op is not op and VIEWS in node.kwargs) and runs_whole(node, device)

    def _assigns(self, node: Node) -> bool:
        """An assignment stays whole where that lets it be made in place."""
        in_place = self.backend._overrides("write_slice")
        is_simple = all(step.op in _SIMPLE_STEPS for step in node._values[2])
        return in_place and is_simple and all(map(self._registers, _ASSIGN_NEEDS))

    def lower(self, graph: Graph) -> Graph:
        def stays(node: Node) -> bool:
            op = node.op.original
            is_whole = op._builtin or "CPU" in op._impls or "Composite" not in op._impls
            return is_whole or self.runs(node)

        # A Composite-only op or an `opreg.leaf` is no faster whole: its nodes may change sides.
        if not all(map(stays, graph.nodes)):
            graph = decompose_for(graph, stays)
        return decompose_for(graph, self.runs, has_host=True)


def may_be_compiled(node: Node, backend: Backend) -> bool:
    """Whether `Backend.supports` is asked about this node."""
    is_held = not node._traps and _holds(backend, node)
    return is_held and _is_pure(node) and _fits_a_part(node, backend)


def _holds(backend: Backend, node: Node) -> bool:
    return all(backend._holds(v.dtype) for v in values_in([node._values, node.outputs]))


def _fits_a_part(node: Node, backend: Backend) -> bool:
    """A part has static sizes, so none may come from its data. Narrow floats add in float32."""
    given = symbols_in(sizes_in(operands(node))) + symbols_read(node)
    if node.op is gather.NONZERO or not set(given).issuperset(symbols_given(node)):
        return False
    return not needs_float32(backend, node.op.original, values_in(node.outputs))


def _is_pure(node: Node) -> bool:
    """Whether it does no more than make new arrays from arrays and plain arguments."""
    op = node.op
    if op.effectful or op._original is not None:
        return False
    if op._tensor_rule is not None and op is not views.DETACH:
        return False
    returns = info_of(op).returns
    gives_arrays = bool(returns) and all(role.kind != "value" for role in returns)
    return gives_arrays and not leaves(list(node._values), Passed)
