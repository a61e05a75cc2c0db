"""Constant folding, on demand, of values that only sizes make: `np.ceil(n / 2)`, `np.arange(n)`.

They are nodes, so that they stay symbolic. A branch on one is still a branch on sizes: a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._context import using
from opreg._core import CPU, Array
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._ir.layouts import Layouts
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ops.basics import CONVERT, SCALAR
from opreg._symbolic import Sym, example
from opreg._symbolic.context import decide


class Folder:
    """Computes the arrays that built-in ops make of constants and sizes, and pins those sizes."""

    def __init__(self) -> None:
        self._arrays: dict[Value, Array] = {}
        self._opaque: set[Value] = set()  # The values that depend on data.

    def fold(self, value: Value, layouts: Layouts) -> Array | None:
        nodes = self._nodes_to(value, layouts)
        if nodes is None:
            return None
        for node in nodes:
            values = map_leaves(self._now, list(node._values), (Value, Sym))
            args, kwargs = info_of(node.op).split(values)
            with using(stack=None, device=None):
                results = leaves(node.op(*args, **kwargs), np.ndarray)
            for output, array in zip(values_in(node.outputs), results, strict=True):
                array.flags.writeable = False
                self._arrays[output] = array
        return self._now(value)  # type: ignore[no-any-return]

    def _now(self, argument: Any) -> Any:
        if isinstance(argument, Sym):
            return decide(argument.node)
        return self._arrays[argument] if argument.constant is None else argument.constant

    def _nodes_to(self, value: Value, layouts: Layouts) -> list[Node] | None:
        """The nodes yet to run, each after the nodes of its operands."""
        order: dict[Node, None] = {}
        ready: set[Value] = set()
        path = [value]

        def is_missing(each: Value) -> bool:
            return each.constant is None and each not in self._arrays and each not in ready

        while path and is_missing(value):
            node = layouts._origin(path[-1])
            if path[-1] in self._opaque or not isinstance(node, Node) or not _can_fold(node):
                self._opaque.update(path)
                return None
            if (operand := next(filter(is_missing, operands(node)), None)) is not None:
                path.append(operand)
            else:
                order[node] = None
                ready.update([path.pop(), *values_in(node.outputs)])
        return list(order)


def _can_fold(node: Node) -> bool:
    return (
        node.op.original._builtin
        and all(output.device is CPU for output in values_in(node.outputs))
        and all(example(number) is not None for number in leaves(node._values, Sym))
    )


def decide_scalar(nodes: Sequence[Node], value: Value) -> Array | None:
    """What `value` is in this capture, with guards on the sizes. None if it depends on data."""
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
