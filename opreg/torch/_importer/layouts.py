"""The inputs whose layout decides where a write of the model shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opreg._core.schema_info import leaves
from opreg._ir.layouts import Layout
from opreg.torch._importer.steps import Step, laid_out


def deciding_steps(steps: Sequence[Step], outputs: Any) -> set[Step]:
    """All that comes before a reshape which a write shows to be a view, or to be a copy."""
    used = {each: at for at, step in enumerate(steps) for each in leaves(step.args, Step)}
    used |= dict.fromkeys(leaves(outputs, Step), len(steps))
    written = {target.root: at for at, step in enumerate(steps) for target in step.writes}
    # For each root, the last use of it or of any view so far. The caller sees inputs and state.
    seen: dict[Step, int] = {}
    stack = []
    for at, step in enumerate(steps):
        if step.by_layout:
            roots = step.root, step.args[0].root
            if seen.get(roots[1], -1) > at and any(written.get(root, -1) > at for root in roots):
                stack.append(step)
        last = len(steps) if step.fn is None else used.get(step, -1)
        seen[step.root] = max(seen.get(step.root, -1), last)
    found = set[Step]()
    while stack:
        if (step := stack.pop()) not in found:
            found.add(step)
            stack += leaves(step.args, Step)
    return found


def layout_of(like: Any) -> Layout:
    """The guard that holds an array to the layout of one of the export's examples."""
    if laid_out(like).is_contiguous():
        return "C"
    return tuple(stride * like.itemsize for stride in laid_out(like).stride())
