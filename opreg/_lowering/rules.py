"""The table of a host's rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opreg._ir.nodes import Node

F = TypeVar("F", bound=Callable[..., Any])
# It takes a node's arguments in schema order, with the host's array for each Value and its number
# for each symbolic one, and returns as the op does.
Rule = Callable[..., Any]
Maker = Callable[[Node], Rule | None]


class Rules:
    def __init__(self) -> None:
        self._makers: dict[str, list[Maker]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._makers

    def maker(self, *names: str) -> Callable[[F], F]:
        """Registers a function from a node to its rule, or to None if it has none for that node.

        A maker runs once for each node, so it is the place for all that dtypes and ranks decide.
        """

        def register(make: F) -> F:
            for name in names:
                self._makers.setdefault(name, []).append(make)
            return make

        return register

    def rule(self, *names: str, when: Callable[[Node], Any] | None = None) -> Callable[[F], F]:
        """Registers one rule for all nodes of these ops, or for those that `when` accepts."""

        def register(rule: F) -> F:
            self.maker(*names)(lambda node: rule if when is None or when(node) else None)
            return rule

        return register

    def find(self, node: Node) -> Rule | None:
        """That of the first maker that has one."""
        makers = self._makers.get(node.op.name, ()) if node.op.original._builtin else ()
        return next((rule for make in makers if (rule := make(node)) is not None), None)
