"""Use-def information: the node that gives each value of a block, and the nodes that read it."""

from __future__ import annotations

from opreg._ir.nodes import Block, Node, Value, operands, values_in


class UseDef:
    """Kept beside the block and not on its values, which other blocks may share."""

    def __init__(self, block: Block) -> None:
        self.inputs = {value: at for at, value in enumerate(block.inputs)}
        self.producers: dict[Value, Node] = {}
        self.users: dict[Value, list[Node]] = {
            value: [] for value in (*block.inputs, *values_in(block.outputs))
        }
        for node in block.nodes:
            for value in dict.fromkeys(operands(node)):
                self.users.setdefault(value, []).append(node)
            for value in values_in(node.outputs):
                self.producers[value] = node
                self.users.setdefault(value, [])
