"""What one run of a program knows while its rules are called."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Final

from opreg._core.schema_info import leaves
from opreg._ir.nodes import Node, Value
from opreg._lowering.rules import Rule
from opreg._ops.basics import ITEM
from opreg._symbolic import Symbol, as_symbol


class Run:
    def __init__(self) -> None:
        self.checks: list[Any] = []
        self.node: Node | None = None  # The one whose rule runs now.
        self.arguments: tuple[Any, ...] = ()
        # For each value so far: its node, and that node's arguments, with numbers for symbols.
        self.origins: dict[Value, tuple[Node, list[Any]]] = {}
        self.items: dict[Symbol | None, Value] = {}  # What each `prim::item` read.
        self.shapes: dict[Value, Any] = {}
        self.facts: dict[Any, Any] = {}  # The memory of `ranges`.

    def value_of(self, array: Any) -> Value | None:
        """The graph's name for an argument of the rule that runs now."""
        if self.node is not None:
            for value, given in _pairs(self.node._values, self.arguments):
                if given is array:
                    return value
        return None

    def note(self, node: Node, arguments: tuple[Any, ...], result: Any) -> None:
        if node.op is ITEM:
            self.items[as_symbol(node.outputs[0])] = node._values[0]
        elif len(node.outputs) == 1 and type(node.outputs[0]) is Value:
            self.origins[node.outputs[0]] = node, _with_values(node._values, arguments)
            self.shapes[node.outputs[0]] = result.shape
            self.shapes.update((value, x.shape) for value, x in _pairs(node._values, arguments))


CURRENT: Final[ContextVar[Run | None]] = ContextVar("opreg.jax_run", default=None)


def call_rule(node: Node, rule: Rule, *arguments: Any) -> Any:
    run = CURRENT.get() or Run()
    run.node, run.arguments = node, arguments
    result = rule(*arguments)
    run.note(node, arguments, result)
    return result


def _pairs(values: Any, arguments: Any) -> list[tuple[Value, Any]]:
    pairs = []
    for value, given in zip(values, arguments, strict=True):
        if type(value) is Value:
            pairs.append((value, given))
        elif isinstance(value, (list, tuple)):
            pairs += _pairs(value, given)
    return pairs


def _with_values(values: Any, arguments: Any) -> list[Any]:
    """It keeps no array alive."""
    pairs = zip(values, arguments, strict=True)
    return [value if leaves(value, Value) else given for value, given in pairs]
