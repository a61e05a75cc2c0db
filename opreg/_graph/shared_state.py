"""Finds Python state that a function shares with the kernels of its custom ops.

A graph runs its kernels after all of the function's Python, and the plain function runs them in
between. That shows only where one of the two stores what the other uses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opreg._core.roles import roles_of
from opreg._graph.ir import Node, Passed
from opreg._graph.side_effects import Obstacle, SideEffects
from opreg._pystate.survey import Survey


def shared_state_obstacle(effects: SideEffects) -> Obstacle | None:
    ours = dict(effects.watch.reach.uses())
    changed = {id(change.holder) for change in effects.watch.changes if change.is_whole}
    stored = {place for place, (_, use) in ours.items() if use.is_store or place[0] in changed}
    generators = {passed: key for key, passed in effects.recorder.passed.items()}
    surveyed = set()
    for node in effects.recorder.nodes:
        op = node.op.original
        if op._builtin or not (stored or op.effectful):
            continue
        roots = [] if op in surveyed else [op._python_of(key) for key in ("CPU", "Composite")]
        surveyed.add(op)
        for value in _objects(node):
            is_passed = type(value) is Passed
            roots.append(effects.watch.reach.escaped[generators[value]] if is_passed else value)
        for place, (name, use) in Survey(roots, lambda value, names: ()).uses.items():
            if place in stored or (place in ours and use.is_store and op.effectful):
                problem = f"shares {name} with the impl of {op.name}, and one of them changes it"
                return Obstacle(problem, "Keep that state in a Tensor, and pass it to the op.")
    return None


def _objects(node: Node) -> Iterator[Any]:
    """The arguments that reach the kernel as they are."""
    roles = roles_of(node.op.original)
    if roles.has_others:
        values = enumerate(node._values[: len(roles.names)])
        yield from (value for i, value in values if i not in roles.tensor_at)
