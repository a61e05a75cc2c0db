"""Faults that no one input proves, as it may break a precondition, but a pattern over many does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from opreg._core import Array
from opreg.testing import _deriving as derive
from opreg.testing._agreement import drift
from opreg.testing._cases import Case, show
from opreg.testing._contract import Call, Shapes
from opreg.testing._judging import Judge
from opreg.testing._report import Findings
from opreg.testing._running import Run, Runner
from opreg.testing._values import Rng, is_inexact, may_index

_LARGEST_INT: Final = 4096  # A larger one is likely a seed, a handle or an address.
# Factors for sizes that no other input has had, and whether each first gets blank values. The
# pattern follows neither their order nor their parity.
_FIRST_CALLS: Final = ((3, True), (4, False), (5, False), (6, True), (7, False), (9, True))


def check_other_ints(judge: Judge, base: Run) -> None:
    """Finds an Abstract impl that is right for the example's int, and for none near it."""
    runner = base.runner
    if not _fits(judge, base):
        return
    for cases in _near_ints(base.case):
        runs = [run for case in cases if (run := judge.attempt(runner, case)) is not None]
        verdicts = [(run, fits) for run in runs if (fits := _fits(judge, run)) is not None]
        for run, _ in verdicts:
            judge.found.note_tried(runner.name, run.case.label)
        # An int that the kernel's shapes ignore only tells the Abstract impl what the data holds.
        moved = [run for run, _ in verdicts if _form(run) != _form(base)]
        if len(moved) > 1 and not any(fits for _, fits in verdicts):
            shapes = judge.shapes(moved[0].case, runner.device)
            assert isinstance(shapes, Shapes)
            judge.call(runner, moved[0].case).check_shapes(shapes, moved[0].results)


def _fits(judge: Judge, run: Run) -> bool | None:
    """Whether the Abstract impl foretold this run. None if it rejects the input."""
    shapes = judge.shapes(run.case, run.runner.device)
    if not isinstance(shapes, Shapes):
        return None
    return Call(Findings(judge.op), "", str).check_shapes(shapes, run.results)


def _form(run: Run) -> list[str]:
    return [show(output.value) for output in run.outputs]


def _near_ints(case: Case) -> Iterator[list[Case]]:
    """For each int that states no size of an argument, the case with other values for it."""
    stated = {*derive.sizes_of(case), *(array.size for array in case.arrays)} - {1}
    for i in derive.counts_at(case):
        value = case.values[i]
        is_list = isinstance(value, (list, tuple))
        items = list(value) if is_list else [value]
        for k, n in enumerate(items[:6]):
            if type(n) is int and 0 <= n <= _LARGEST_INT and n not in stated:
                others = dict.fromkeys([n + 1, n - 1, n + 2, n // 2])  # It may be an exponent.
                changed = ([*items[:k], m, *items[k + 1 :]] for m in others if 0 < m != n)
                yield [case.assign(i, c if is_list else c[0], wild=True) for c in changed]


def check_cache_by_shape(judge: Judge, base: Run, varied: Run, rng: Rng) -> None:
    """Finds a kernel that answers for each shape with what the first call of that shape gave.

    Such a kernel never contradicts itself. But where that first call had blank values, all later
    answers are blank too, which an op that only ignores its values cannot follow.
    """
    runner = base.runner
    pairs = zip(base.case.arrays, varied.case.arrays, strict=True)
    if drift(base, varied) is not None or all(a.tobytes() == b.tobytes() for a, b in pairs):
        return
    for size in derive.sizes_of(base.case)[:3]:
        answers = []
        for factor, blank_first in _FIRST_CALLS if size else ():
            case = next(derive.resized(base.case, {size: factor * size}, rng, False), None)
            if case is None or not derive.is_affordable(base.case, {size: factor * size}):
                break
            run = _second_answer(judge, runner, case, blank_first)
            if run is None:
                break
            answers.append((blank_first, _blankness(run), case))
        kinds = {(first, blankness) for first, blankness, _ in answers}
        if len(answers) == len(_FIRST_CALLS) and len(kinds) == len({b for _, b in kinds}) == 2:
            call = judge.call(runner, answers[0][2])
            judge.hidden_state(
                call,
                f"{call.who} ignored the values, and answered for those of its first call with "
                "these shapes, as a cache keyed by shape does",
            )
            return


def _second_answer(judge: Judge, runner: Runner, case: Case, blank_first: bool) -> Run | None:
    """The run on the case's values, if a run on blank ones, before or after it, gives the same."""
    arrays = [_blank(a) if not may_index(a, case.arrays) else a for a in case.arrays]
    order = [case.derive("", arrays, wild=True), case][:: 1 if blank_first else -1]
    first, second = (judge.attempt(runner, each) for each in order)
    if first is None or second is None or drift(first, second) is not None:
        return None
    return second


def _blank(array: Array) -> Array:
    return np.full_like(array, np.nan) if is_inexact(array.dtype) else np.zeros_like(array)


def _blankness(run: Run) -> tuple[Any, ...]:
    arrays = (o.value for o in run.outputs if o.kind == "fresh")
    return tuple((a != a).any() if is_inexact(a.dtype) else any(a.tobytes()) for a in arrays)
