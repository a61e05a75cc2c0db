"""Scalars that NumPy computed from symbolic numbers alone, as in `int(np.ceil(n / 2))`.

They are nodes, so that they stay symbolic. A branch on one is still a branch on sizes: a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Array
from opreg._core.roles import leaves, map_leaves
from opreg._graph.ir import Node, Value, operands
from opreg._prims.basics import CONVERT, SCALAR
from opreg._symbolic import Sym, example
from opreg._symbolic.context import decide


def decide_scalar(nodes: Sequence[Node], value: Value) -> Array | None:
    """What `value` is in this capture, with guards on the sizes. None if data has a say."""
    steps = _steps_to(nodes, value)
    numbers = [number for node in steps for number in leaves(node._values, Sym)]
    if not numbers or any(example(number) is None for number in numbers):
        return None
    known: dict[int, Array] = {}

    def now(argument: Any) -> Any:
        if isinstance(argument, Sym):
            return decide(argument.node)
        return known[id(argument)] if argument.constant is None else argument.constant

    for node in steps:
        result = node.op.kernel("CPU")(*map_leaves(now, list(node._values), (Value, Sym)))
        results = result if len(node.outputs) > 1 else (result,)
        known.update(zip(map(id, node.outputs), map(np.asarray, results), strict=True))
    return known[id(value)]


def _steps_to(nodes: Sequence[Node], value: Value) -> list[Node]:
    """The nodes that make `value`, in order, if all are ufuncs on scalars from no input."""
    steps, wanted = [], {id(value)}
    for node in reversed(nodes):
        if wanted.isdisjoint(map(id, node.outputs)):
            continue
        impl = node.op._impl("CPU") if node.op._builtin else None
        is_ufunc = impl is not None and isinstance(impl.fn, np.ufunc)
        if not (is_ufunc or node.op in (SCALAR, CONVERT)) or node.outputs[0].shape:
            break
        steps.append(node)
        wanted.difference_update(map(id, node.outputs))
        wanted.update(id(operand) for operand in operands(node) if operand.constant is None)
        if not wanted:
            return steps[::-1]
    return []
