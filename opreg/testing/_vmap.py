"""Holds an op's Vmap impl against a loop over its kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from opreg._core.impls import Impl
from opreg._errors import ResultError, UnsupportedError
from opreg.numpy._tensor import tensor
from opreg.testing import _deriving as derive
from opreg.testing._agreement import disagreement, drift, misfit
from opreg.testing._backward import reason
from opreg.testing._batches import Batch, batch_sizes, batched_sets
from opreg.testing._cases import Case, fingerprint
from opreg.testing._contract import Call
from opreg.testing._gradients import float_outputs
from opreg.testing._judging import Judge
from opreg.testing._memory import FILLS
from opreg.testing._running import Declined, Misreturned, Run
from opreg.testing._values import Rng, widened

_DISTINCT: Final = 5  # Elements in one batch. A longer one repeats them.


class VmapCheck:
    """`evaluate` runs the kernel, and gives None for an input that is rejected."""

    def __init__(
        self,
        judge: Judge,
        impl: Impl,
        evaluate: Callable[[Case], Run | None],
        rng: Rng,
        varies_indices: bool,
    ) -> None:
        self.judge, self.found, self.impl = judge, judge.found, impl
        self.evaluate, self.rng, self.varies_indices = evaluate, rng, varies_indices
        self.who = f"the Vmap impl at {impl.location}"
        self._declined: dict[str, None] = {}
        self._varied: set[str] = set()  # The tensors that have differed within some batch.

    def check(self, runs: Sequence[Run]) -> None:
        """The first run is that of the example."""
        if (obstacle := _obstacle(runs[0].case)) is not None:
            return self.found.note_untried(f"{self.who}: {obstacle}")
        for run in runs:
            for batched in batched_sets(run.case, thorough=run is runs[0]):
                if not self._check_batches(run, batched):
                    return None
        if self._declined:
            listed = "; ".join(self._declined)
            self.found.note_untried(f"{self.who} returned NotImplemented with {listed}")
        for slot in runs[0].case.slots:
            if slot.value.size and slot.name not in self._varied:
                self.found.note_untried(f"{self.who}, on elements that differ in {slot.name!r}")
        return None

    def _check_batches(self, first: Run, batched: frozenset[int]) -> bool:
        """False after a fault."""
        case = first.case
        sizes = batch_sizes(case)[: 2 if case.is_derived else None]
        count = min(max(sizes), _DISTINCT)
        pool = self._elements(first, batched, count, indices=False)
        for loop, batch in self._batches(pool, batched, sizes):
            if problem := self._problem(loop, batch):
                return self._report(loop, batch, problem)
        pool = self._elements(first, batched, _DISTINCT, indices=True)
        for loop, batch in self._batches(pool, batched, sizes[:2]) if pool else ():
            if (problem := self._problem(loop, batch)) and self._are_in_domain(loop, batch):
                return self._report(loop, batch, problem)
        return True

    def _elements(
        self, first: Run, batched: frozenset[int], count: int, *, indices: bool
    ) -> list[Run]:
        """The kernel's runs on cases that differ in `batched`. Empty if no `indices` can."""
        case, runs = first.case, [first]
        kinds = {case.arrays[k].dtype.kind for k in batched}
        if indices and not (self.varies_indices and kinds & {*"biu"}):
            return []
        seen = {tuple(fingerprint(case.arrays))}
        for _ in range(3 * count):
            if len(runs) == count:
                break
            other = derive.like_values(case, self.rng)
            other = derive.other_indices(other, self.rng) if indices else other
            arrays = [other.arrays[k] if k in batched else a for k, a in enumerate(case.arrays)]
            if (key := tuple(fingerprint(arrays))) in seen:
                continue
            seen.add(key)
            run = self.evaluate(case.derive("", arrays, wild=other.wild))
            if run is not None and (_is_finite(run) or not _is_finite(first)):
                runs.append(run)
                pairs = zip(case.slots, arrays, strict=True)
                self._varied |= {s.name for s, a in pairs if a.tobytes() != s.value.tobytes()}
        return runs

    def _batches(
        self, pool: list[Run], batched: frozenset[int], sizes: Sequence[int]
    ) -> Iterator[tuple[list[Run], Batch]]:
        for size in sizes:
            loop = list(itertools.islice(itertools.cycle(pool), size))
            batch = Batch([run.case for run in loop], batched)
            yield loop, batch
            if size == sizes[0] and self._takes_strides(pool[0], batched):
                yield loop, replace(batch, is_strided=True)

    def _takes_strides(self, run: Run, batched: frozenset[int]) -> bool:
        case = run.case
        if case.is_derived or not self.found.wants("layouts", run.runner):
            return False
        layouts = tuple("strided" if k in batched else way for k, way in enumerate(case.layouts))
        return self.evaluate(case.derive("", layouts=layouts)) is not None

    def _problem(self, loop: list[Run], batch: Batch) -> str | None:
        """How the impl fails on a batch, given the kernel's run on each element."""
        case = loop[0].case
        try:
            outputs = batch.run(self.impl, loop[0].runner.device)
        except Declined:
            names = ", ".join(repr(case.slots[k].name) for k in sorted(batch.batched))
            self._declined[f"{names} batched"] = None
            return None
        except Misreturned as error:
            return str(error)
        except Exception as error:
            verb = "gave another count or type:" if isinstance(error, ResultError) else "raised"
            return f"it {verb} {reason(error)}"
        self.found.note_tried(self.who, case.label if case.is_derived else str(batch))
        accepted: dict[int, Run] = {}
        for at, wanted in enumerate(loop):
            got = replace(wanted, outputs=outputs[at])
            # Telling rounding from a fault reruns the batch, so a repeated element is spared that.
            first = accepted.setdefault(id(wanted), got)
            if first is not got and drift(first, got) is None:
                continue
            if problem := self._compare(wanted, got, batch, at):
                return f"for element {at} {problem} from {wanted.runner.name}"
        return None

    def _compare(self, wanted: Run, got: Run, batch: Batch, at: int) -> str | None:
        def attempt(run: Run, case: Case) -> Run | None:
            if run is wanted:
                return self.evaluate(case)
            try:
                outputs = batch.with_element(at, case).run(self.impl, run.runner.device)
            except Exception:
                return None
            return replace(run, case=case, outputs=outputs[at])

        # A batch may take its random numbers in any order.
        if self.judge.has_values(wanted) and not wanted.changed_values:
            problem = disagreement(wanted, got, attempt, self.rng)
            if problem is None or self._is_determined(wanted):
                return problem
        self.found.note_untried(f"the values of {self.who}: its tensors do not determine them")
        return misfit(wanted, got)

    def _is_determined(self, run: Run) -> bool:
        """Whether neither chance nor unwritten memory has a part in the kernel's outputs."""
        fills = FILLS[::-1] * (12 if self.found.op.effectful else 2)
        repeats = (self.judge.attempt(run.runner, run.case, fill) for fill in fills)
        return all(again is not None and drift(run, again) is None for again in repeats)

    def _are_in_domain(self, loop: list[Run], batch: Batch) -> bool:
        """Other indices may break a precondition. They do not if the impl gets each one right."""
        return not any(
            self._problem([run] * 2, Batch([run.case] * 2, batch.batched))
            for run in loop[:_DISTINCT]
        )

    def _report(self, loop: list[Run], batch: Batch, problem: str) -> bool:
        case = loop[0].case
        cure = "the batch is the first axis of each batched argument and of each result."
        if len(batch.batched) < len(case.arrays):
            cure = "read ctx.batched: a shared argument has no axis for the batch."
        if batch.is_strided:
            cure = "do not count on C order. A reshape of such a batch is a copy."
        cure += " For a call that it cannot batch, return NotImplemented."
        claim = f"{self.who} should give what a loop over the elements gives"
        call = Call(self.found, self.who, lambda: f"{case}, in {batch}")
        call.fault("vmap", None, claim, problem, cure)
        return False


def _obstacle(example: Case) -> str | None:
    """Why `vmap` could never give the impl this call."""
    try:
        tensors = [tensor(array) for array in example.arrays]
    except UnsupportedError as error:
        return reason(error)
    return None if tensors else "the example has no tensor to batch"


def _is_finite(run: Run) -> bool:
    return all(np.isfinite(widened(output)).all() for output in float_outputs(run))
