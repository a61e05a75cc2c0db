"""What a device runs, and a graph decomposed until the device runs as much as it can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._backends import Backend
from opreg._backends.kernels import needs_float32
from opreg._core import Device, Op
from opreg._ir.nodes import Node, values_in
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

    def _registers(self, op: Op) -> bool:
        return self.device._key in op._impls

    def runs(self, node: Node) -> bool:
        """Whether the device runs this node as it is."""
        op, backend, device = node.op.original, self.backend, self.device
        if node._traps:
            return False
        if not all(backend._holds(v.dtype) for v in values_in([node._values, node.outputs])):
            return False
        if self._takes_primitives and op.name.startswith("prim::"):
            # A part has static sizes, and the data decides that of `nonzero`.
            results = values_in(node.outputs)
            return op is not gather.NONZERO and not needs_float32(backend, op, results)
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
