"""Partitions a graph between the CPU and a device, with a transfer wherever a value crosses.

A node that computes runs on the device if it can. One that only moves or makes data, such as a
view, is as cheap on either side, so those are placed by a minimum cut: first by the number of
transfers, then by their bytes.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, NamedTuple

from opreg._core import CPU, Device
from opreg._core.schema_info import info_of, map_leaves
from opreg._ir.nodes import (
    Block,
    Node,
    Value,
    device_of,
    operands,
    renamed,
    renamed_outputs,
    values_in,
)
from opreg._ops import basics
from opreg._ops.views import DETACH
from opreg._passes.min_cut import cheapest_side
from opreg._passes.target import Target

_TRANSFER = 1 << 44  # Costs more than any number of bytes.
_GUESSED_SIZE = 64  # For a symbolic one.


class Partition(NamedTuple):
    block: Block
    copies: dict[Value, Value]  # The resident values that the device reads, and their names there.


def partition(block: Block, target: Target, resident: Container[Value]) -> Partition:
    """`resident` are sources that a run finds on both sides. Outputs stay where they are."""
    homes = [output.device if type(output) is Value else None for output in block.outputs]
    nodes, flat_outputs = _without_transfers(block, target.device)
    sides = {node: _side(node, target) for node in nodes}
    nets: dict[Value, set[Any]] = {}
    for node, side in sides.items():
        for value in operands(node):
            if value.constant is None and value not in resident:
                nets.setdefault(value, {value.device}).add(side or node)
        nets.update({value: {side or node} for value in values_in(node.outputs)})
    for output, home in zip(flat_outputs, homes, strict=True):
        if home is not None and output.constant is None and output not in resident:
            nets.setdefault(output, {output.device}).add(home)
    costs = [(members, _TRANSFER + _bytes(value)) for value, members in nets.items()]
    on_cpu = cheapest_side(costs, CPU, target.device)
    mover = _Mover(resident, target.device)
    for node, side in sides.items():
        mover.emit(node, side or (CPU if node in on_cpu else target.device))
    pairs = zip(flat_outputs, homes, strict=True)
    moved = [output if home is None else mover.at(output, home, "") for output, home in pairs]
    return Partition(
        Block([*block.inputs, *mover.copies.values()], mover.nodes, moved), mover.copies
    )


def _without_transfers(block: Block, device: Device) -> tuple[list[Node], list[Any]]:
    """The function's own transfers between the two sides are placed anew, like all others."""
    names: dict[Value, Value] = {}
    nodes = []
    for node in block.nodes:
        node = renamed(node, names)
        if node.op is not basics.TO or {node._values[0].device, node._values[1]} - {CPU, device}:
            nodes.append(node)
        elif node.no_grad:
            nodes.append(Node(DETACH, node._values[:1], node.outputs, node.source, False))
        else:
            names[node.outputs[0]] = node._values[0]
    return nodes, renamed_outputs(block, names)


def _side(node: Node, target: Target) -> Device | None:
    """Where a node must run, or None if it is free."""
    op, info, home = node.op.original, info_of(node.op), device_of(node)
    if op is basics.TO:
        return node._values[0].device  # type: ignore[no-any-return]
    if home not in (CPU, target.device) or not (operands(node) or info.device_at):
        return home
    if not target.takes(node):
        return CPU if "CPU" in op._impls or "Composite" in op._impls else home
    is_copy = op is basics.CONVERT and node._values[0].dtype == node._values[1]
    is_factory = op._builtin and not info.tensor_at
    is_free = (
        info.is_view_step or op._moves_data or op._tensor_rule is not None or is_copy or is_factory
    )
    return None if is_free else target.device


def _bytes(value: Value) -> int:
    sizes = [size if type(size) is int else _GUESSED_SIZE for size in value.shape]
    return min(math.prod(sizes) * value.dtype.itemsize, 1 << 36)


class _Mover:
    def __init__(self, resident: Container[Value], device: Device) -> None:
        self.resident, self.device = resident, device
        self.nodes: list[Node] = []
        self.copies: dict[Value, Value] = {}
        self._places: dict[Value, dict[Device, Value]] = {}  # The first is where it is made.

    def at(self, value: Value, device: Device, line: str) -> Value:
        places = self._places.setdefault(value, {value.device: value})
        if device not in places:
            made = next(iter(places.values()))
            places[device] = new = Value(value.shape, value.dtype, device, value.constant)
            if value in self.resident and device is self.device:
                self.copies[value] = new
            elif value.constant is None:
                self.nodes.append(Node(basics.TO, [made, device], [new], line))
        return places[device]

    def emit(self, node: Node, side: Device) -> None:
        info, values = info_of(node.op), list(node._values)
        for i in info.tensor_at:
            values[i] = map_leaves(lambda v: self.at(v, side, node.source), values[i], Value)
        if not operands(node):
            for i in info.device_at[:1]:
                values[i] = side
        where = values[1] if node.op is basics.TO else side

        def result(value: Value) -> Value:
            self._places[value] = {where: Value(value.shape, value.dtype, where)}
            return self._places[value][where]

        outputs = map_leaves(result, node.outputs, Value)
        self.nodes.append(node._with(node.op, values, outputs))
