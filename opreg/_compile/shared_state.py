"""Finds Python state that a function shares with the kernels of its custom ops.

A graph runs its kernels after all of the function's Python, and the untraced function runs them in
between. That shows only where one of the two stores what the other uses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opreg._compile.recapture import CHANGE, Obstacle
from opreg._compile.side_effects import SideEffects
from opreg._core import Op
from opreg._core.reachable import reachable_from, survey
from opreg._core.schema_info import info_of
from opreg._ir.nodes import Node, Passed
from opreg._pystate.survey import Survey

_CURE = "Keep that state in a Tensor, and pass it to the op."


class KernelState:
    def __init__(self) -> None:
        self._seen: dict[Survey, Op] = {}  # One for each state in which an op was called.

    def note(self, op: Op) -> None:
        """For each call of a custom op, as it is traced."""
        for key in ("CPU", "Composite"):
            if op._impl(key) is not None:
                self._seen[reachable_from(op, key)] = op

    def obstacle(self, effects: SideEffects) -> Obstacle | None:
        ours = dict(effects.watch.reach.uses()) if self._seen else {}
        # The guards detect all other stores, as those are in place when the graph runs.
        moved = {id(change.holder) for change in effects.watch.changes if change.is_whole}
        traced = {change.name for change in effects.holders}
        for found, op in [*self._seen.items(), *_of_arguments(effects)]:
            late = found.guards.failure()
            shared = [late.name] if late is not None else []
            for place, (name, use) in found.uses.items():
                if place in ours and (
                    use.is_store or place[0] in moved or ours[place][0] in traced
                ):
                    shared.append(name)
            if shared:
                problem = (
                    f"shares {shared[0]} with the impl of {op.name}, and one of them changes it"
                )
                return Obstacle(problem, _CURE, CHANGE)
        return None


def _of_arguments(effects: SideEffects) -> Iterator[tuple[Survey, Op]]:
    """What kernels reach through their arguments that are no tensors, if anything has changed."""
    generators = {passed: key for key, passed in effects.record.passed.items()}
    escaped = effects.watch.reach.escaped
    for node in effects.record.nodes if effects.watch.changes else ():
        if not (op := node.op.original)._builtin:
            given = [escaped[generators[v]] if type(v) is Passed else v for v in _objects(node)]
            if objects := [value for value in given if id(value) in escaped]:
                yield survey(op, "CPU", objects), op


def _objects(node: Node) -> Iterator[Any]:
    """The arguments that reach the kernel as they are."""
    info = info_of(node.op.original)
    if info.has_others:
        values = enumerate(node._values[: len(info.names)])
        yield from (value for i, value in values if i not in info.tensor_at)
