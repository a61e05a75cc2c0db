"""The table of ops that have a form in ONNX. Export decomposes all others.

Every primitive has a rule. Another op has one where that says in ONNX's own words, and exactly,
what its decomposition would spell out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from opreg._ir.nodes import Node

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`write(scope, result, *arguments)` gives the Wire for a node's one result, if it has one.

    The arguments are the node's, with a Wire for each Value. `when(result, *arguments)`, which gets
    the Values, says whether the rule serves that node.
    """

    write: Callable[..., Any]
    when: Callable[..., Any] | None


RULES: dict[str, Rule] = {}


def rule(*names: str, when: Callable[..., Any] | None = None) -> Callable[[F], F]:
    def register(write: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(write, when)))
        return write

    return register


def result_of(node: Node) -> Any:
    return node.outputs[0] if node.outputs else None


def rule_for(node: Node) -> Rule | None:
    found = RULES.get(node.op.name) if node.op._builtin else None
    if found is None or (found.when and not found.when(result_of(node), *node._values)):
        return None
    return found
