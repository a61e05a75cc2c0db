"""Holds an op's `axes` against its kernel: the shapes of a call, and the call against its parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Final

from opreg._core.axes import labels_of, name_of
from opreg._errors import ResultError, ShapeError
from opreg._schema.axes import ELLIPSIS
from opreg.testing import _deriving as derive
from opreg.testing._agreement import disagreement
from opreg.testing._backward import reason
from opreg.testing._cases import Case, show
from opreg.testing._contract import Call, Shapes
from opreg.testing._judging import Judge
from opreg.testing._running import Declined, Run, Runner, TooSlow
from opreg.testing._splits import (
    FIRST_OF_ELLIPSIS,
    Split,
    bound_of,
    placed_outputs,
    shortened,
    stretched,
    with_batch,
    with_room,
)
from opreg.testing._values import Rng, may_index

_LONG: Final = 131  # More than two blocks of a tiled loop.
_MOST_ELEMENTS: Final = 1 << 18


class AxesCheck:
    """For one `row` of kernels. With `careful`, they may trust an int or an index to fit a size."""

    def __init__(self, judge: Judge, row: list[Runner], rng: Rng, careful: bool) -> None:
        self.judge, self.found, self.row = judge, judge.found, row
        self.rng, self.careful = rng, careful
        self.axes: Any = judge.op._axes
        self._has_shapes = False

    def check(self, example: Case, others: Sequence[Case]) -> None:
        """`others` are calls that the kernel takes, with other flags and numbers."""
        first = self._run(example)
        if not isinstance(first, Run) or not self._fits(first):
            return None
        self._has_shapes = isinstance(self.judge.shapes(example, self.row[0].device), Shapes)
        self.found.note_tried("axes", "the shapes")
        if not bound_of(example).free and not self._has_ellipsis(example):
            return None
        if not (self.judge.has_values(first) and self.judge.is_steady(first, 1)):
            return self.found.note_untried("splitting the axes: the kernel's values vary")
        bases = [(example, True), *((case, False) for case in others if _binds(case))]
        if any(size < 2 for size in bound_of(example).sizes.values()):
            roomy = with_room(example, 3)
            bases += [(roomy, True)] * isinstance(self._run(roomy), Run)
        if any(term.is_sum for term in self.axes.results) and self._may_shrink(example):
            bases.append((shortened(example, 2), False))
        for base, thorough in bases:
            for case, split in self._trials(base, thorough):
                if self.found.wants("axes", name_of(split.label)):
                    self._check_split(case, split)
        return None

    def _has_ellipsis(self, case: Case) -> bool:
        """Whether a batch would join `...`, which may have no axes in this call."""
        is_free = ELLIPSIS in self.axes.free and not self.judge.op.effectful
        return is_free and bound_of(case).rank is not None

    def _may_shrink(self, case: Case) -> bool:
        indices = any(may_index(array, case.arrays) for array in case.arrays)
        return not (self.careful and (indices or derive.counts_at(case)))

    def _trials(self, base: Case, thorough: bool) -> Iterator[tuple[Case, Split]]:
        bound, rng, may_shrink = bound_of(base), self.rng, self._may_shrink(base)
        for label in bound.free:
            size = bound.sizes[label]
            if size > 1 and may_shrink:
                yield base, Split(label, tuple(sorted({1, size // 2})))
            if size and (thorough or size == 1 or not may_shrink):
                longer = stretched(base, label, 2 * size + 1, rng)
                for k, case in enumerate(self._with_other_values(longer)):
                    yield case, Split(label, (size + k % 2,))
            elements = sum(array.size for array in base.arrays) // max(size, 1) * _LONG
            if thorough and 0 < size < _LONG // 2 and elements <= _MOST_ELEMENTS:
                longest = derive.like_values(stretched(base, label, _LONG, rng), rng)
                yield longest, Split(label, (_LONG // 2,))
        if self._has_ellipsis(base):
            batch = with_batch(base, 3)
            for case in self._with_other_values(batch):
                yield case, Split(FIRST_OF_ELLIPSIS)
            if thorough:  # As nested maps give.
                yield derive.like_values(with_batch(batch, 2), rng), Split(FIRST_OF_ELLIPSIS)

    def _with_other_values(self, case: Case) -> Iterator[Case]:
        yield case
        yield derive.like_values(case, self.rng)
        yield derive.mixed_signs(case, self.rng)
        if not self.careful and any(array.dtype.kind in "biu" for array in case.arrays):
            yield derive.other_indices(case, self.rng)

    def _run(self, case: Case) -> Run | BaseException:
        """By the kernel that a call would get."""
        if self._has_shapes:
            shapes = self.judge.shapes(case, self.row[0].device)
            if isinstance(shapes, Exception):
                return shapes
        for runner in self.row:
            try:
                return runner.run(case)
            except Declined:
                continue
            except (Exception, TooSlow) as error:
                return error
        return Declined()

    def _fits(self, run: Run) -> bool:
        """Whether a call that the kernel took has the shapes of the terms."""
        try:
            problem = _misfit(run)
        except ShapeError as error:
            text = str(error).removeprefix(f"{self.judge.op.name}: ")
            problem = f"{run.runner.name} takes a call in which {text.partition('. ')[0]}"
        if problem is not None:
            claim = f'axes="{self.axes}" should give the shapes of each call'
            call = self.judge.call(run.runner, run.case)
            call.fault("axes", None, claim, problem, "mend the term, or the kernel.")
        return problem is None

    def _check_split(self, case: Case, split: Split) -> None:
        whole, parts = self._run(case), [self._run(part) for part in split.parts(case)]
        errors = [each for each in (whole, *parts) if not isinstance(each, Run)]
        runs = [each for each in parts if isinstance(each, Run)]
        problem = None
        if isinstance(whole, Run) and not errors:
            if not all(map(self._fits, (whole, *runs))):
                return
            self._check_abstract(whole)
            problem = self._difference(whole, runs, split)
        elif case.wild or any(isinstance(error, Declined) for error in errors):
            return
        elif isinstance(whole, Run):
            problem = f"with {split}, a part raised {reason(errors[0])}"
        elif len(runs) == len(parts):
            problem = f"the call raised {reason(whole)}, and works with {split}"
        else:  # These values are no input of the op.
            return
        self.found.note_tried("axes", f"{split.label} split" if split.cuts else "a batch in ...")
        if problem is not None:
            self._report(case, split, problem)

    def _check_abstract(self, run: Run) -> None:
        shapes = self.judge.shapes(run.case, run.runner.device) if self._has_shapes else None
        if isinstance(shapes, Shapes):
            self.judge.call(run.runner, run.case).check_shapes(shapes, run.results)

    def _difference(self, whole: Run, parts: list[Run], split: Split) -> str | None:
        try:
            joined = replace(whole, outputs=split.joined(whole, parts))
        except ValueError:
            return f"with {split}, the outputs of the parts do not fit together"

        def attempt(run: Run, case: Case) -> Run | None:
            again = self._run(case)
            if run is whole or not isinstance(again, Run):
                return again if isinstance(again, Run) else None
            parts: list[Any] = [self._run(part) for part in split.parts(case)]
            if not all(isinstance(part, Run) for part in parts):
                return None
            try:
                return replace(again, outputs=split.joined(again, parts))
            except (ValueError, ResultError):
                return None

        problem = disagreement(whole, joined, attempt, self.rng)
        if problem is None or not self.judge.is_steady(whole, 4):
            return None
        return f"with {split}, {problem} from the whole call"

    def _report(self, case: Case, split: Split, problem: str) -> None:
        name, who = name_of(split.label), self.row[-1].name
        claim = f'axes="{self.axes}" says that {who} treats each position along {name} alone'
        cure = f"if it needs that axis whole, write [{name}] in each term."
        if not split.cuts:
            claim = f'axes="{self.axes}" says that {who} takes any number of axes as ...'
            cure = "count the axes after ... from the end, or name each axis in place of it."
        Call(self.found, who, case.__str__).fault("axes", name, claim, problem, cure)


def _binds(case: Case) -> bool:
    try:
        bound_of(case)
    except ShapeError:
        return False
    return True


def _misfit(run: Run) -> str | None:
    """An axis that only results have takes its size from the first of them."""
    bound = bound_of(run.case)
    sizes = dict(bound.sizes)
    for at, output in placed_outputs(run):
        term, shape = bound.axes.outputs[at], output.value.shape
        if term is None or term.names is None:
            continue
        labels, wanted = labels_of(term, len(shape)), bound.shape_of(term)
        start = f"{run.runner.name} gave {show(output.value)} for {output.name}"
        if labels is None or (wanted is not None and len(wanted) != len(shape)):
            return f'{start}, whose term "{bound.axes.show(term)}" has another rank'
        for label, size in zip(labels, shape, strict=True):
            if sizes.setdefault(label, size) != size:
                return f"{start}, where the axis {label} should have size {sizes[label]}"
    return None
