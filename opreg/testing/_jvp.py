"""The checks of an op's JVP impl: that it runs, is linear, and gives the op's derivative."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import numpy as np

from opreg._core import Array
from opreg._core.impls import Impl
from opreg._errors import OpregError
from opreg.testing._backward import reason
from opreg.testing._cases import Case
from opreg.testing._contract import Call
from opreg.testing._gradients import Moves, Tape, Verdict, float_outputs, in_float64, jittered
from opreg.testing._report import Findings
from opreg.testing._running import Run
from opreg.testing._tangents import Tangents, push_forward
from opreg.testing._values import Rng, is_indicator

_UNTRANSPOSABLE: Final = re.compile(r"in the gradients that it gets, but (.*)\. Register ")


def note_refusal(found: Findings, run: Run, wanted: Sequence[int]) -> None:
    """For an op with a backward and no JVP impl: says so if `jvp` cannot transpose the backward."""
    moves = {k: np.ones(run.case.arrays[k].shape) for k in wanted}
    try:
        if moves:
            push_forward(run.case, moves, run.runner.device)
    except Exception as error:
        cause = _UNTRANSPOSABLE.search(str(error))
        why = f"the backward cannot be transposed, as {cause[1]}" if cause else reason(error)
        found.note_untried(f"forward mode: jvp refuses the op until it has a JVP impl: {why}")


class _Raised(Exception):
    """`jvp` raised, and that has been noted."""


class JVPCheck:
    """`evaluate` runs the forward, and gives None for an input that is rejected."""

    def __init__(
        self,
        found: Findings,
        impl: Impl,
        evaluate: Callable[[Case], Run | None],
        rng: Rng,
        example: Case,
        wanted: Sequence[int],
    ) -> None:
        self.found, self.evaluate, self.rng = found, evaluate, rng
        self.who = f"the JVP impl at {impl.location}"
        self.backward = found.op._impl("Autograd")
        # By name, as the positions move when an optional tensor is absent.
        self.names = {example.slots[k].name for k in wanted}

    def check(self, run: Run, *, numeric: bool) -> None:
        case, wanted = run.case, self._wanted(run.case)
        if not wanted or not any(y.size for y in float_outputs(run)):
            if not case.is_derived:
                self.found.note_untried(f"{self.who}: it needs a floating argument and output")
            return
        with contextlib.suppress(_Raised):
            for k in wanted:
                self._check_runs(run, k, may_be_mask=len(wanted) > 1 and not case.is_derived)
            self._push(run, {k: np.ones(case.arrays[k].shape) for k in wanted})
            self.found.note_tried(self.who, case.label)
            if not numeric:
                self.found.note_untried(f"the values of {self.who}: the op's outputs vary")
            elif self._wanted(case) and self.found.wants("jvp"):
                self._check_numbers(case)

    def check_repeats(self, reordered: Case, case: Case) -> None:
        """Where an index comes again. It lets off the ops that the backward's check does."""
        if not self._wanted(case) or self._follows_backward() or not self.found.wants("jvp"):
            return
        with contextlib.suppress(_Raised):
            control, point = self._point(in_float64(reordered)), self._point(in_float64(case))
            for k in self._wanted(case) if control and point else ():
                assert control is not None and point is not None
                if control.judge([k]).is_proven:
                    verdict = point.judge([k])
                    if verdict.is_proven or (verdict.is_located and not verdict.is_flat):
                        self._report([k], verdict, point.case)

    def _wanted(self, case: Case) -> list[int]:
        return [k for k, s in enumerate(case.slots) if s.name in self.names and s.value.size]

    def _follows_backward(self) -> bool:
        """Whether the op's derivative is its backward's by intent, and not its kernel's."""
        return self.backward is not None and "gradient" in self.found.skipped

    def _check_runs(self, run: Run, k: int, *, may_be_mask: bool) -> None:
        slot = run.case.slots[k]
        tangents = self._push(run, {k: self.rng.uniform(0.5, 1, slot.value.shape)})
        if may_be_mask and is_indicator(slot.value) and not any(t.any() for t in tangents):
            self.names.remove(slot.name)
            self.found.note_untried(
                f"the tangent of {slot.name!r}: it holds only 0 and 1 and is ignored, like a mask"
            )

    def _push(self, run: Run, moves: Moves, strict: bool = True) -> list[Array]:
        case, device = run.case, run.runner.device
        try:
            tangents = push_forward(case, moves, device)
        except Exception as error:
            is_own = isinstance(error, OpregError)
            is_refusal = isinstance(error, NotImplementedError) and not is_own
            if is_refusal or not (is_own or (strict and not case.wild)) or not _traces(run):
                self.found.note_untried(f"{self.who}, on {case.label}: {reason(error)}", "jvp")
            else:
                self._fault(
                    case,
                    "should give the tangents of this call",
                    f"it raised {reason(error)}",
                    "return one tangent for each fresh result, view and written argument. To "
                    "refuse a call, raise NotImplementedError.",
                )
            raise _Raised from None
        shapes = [y.shape for y in float_outputs(run)]
        if [tangent.shape for tangent in tangents] != shapes:  # Chance decides them.
            raise _Raised
        return tangents

    def _point(self, case: Case) -> Tangents | None:
        run = self.evaluate(jittered(case, self._wanted(case), self.rng))
        if run is None or not any(y.size for y in float_outputs(run)):
            return None
        return Tangents(run, partial(self._push, run, strict=False), self.evaluate, self.rng)

    def _check_numbers(self, case: Case) -> None:
        wide, is_done = in_float64(case), False
        with contextlib.suppress(_Raised):
            is_done = self._check_near(wide, is_last=wide is case)
        if not is_done and wide is not case and self.found.wants("jvp"):
            is_done = self._check_near(case, is_last=True)
        if not is_done and not case.is_derived:
            self.found.note_untried(f"the values of {self.who}: no point near the example runs")

    def _check_near(self, case: Case, *, is_last: bool) -> bool:
        """False if the example's own dtype should decide in place of this one."""
        point, wanted = self._point(case), self._wanted(case)
        if point is None:
            return False
        if problem := point.nonlinearity(wanted):
            cure = "only add the tangents, and multiply them by what does not depend on them."
            self._fault(point.case, "should be linear in its tangents", problem, cure)
            return True
        if self._follows_backward() and self._check_against_backward(point, wanted):
            return True
        groups = [[k] for k in wanted] + [wanted] * (len(wanted) > 1)
        verdicts = [point.judge(ks) for ks in groups]
        # A kernel that rounds its input to the example's dtype is flat on any finer scale.
        if not is_last and any(verdict.is_flat for verdict in verdicts):
            return False
        for ks, verdict in zip(groups, verdicts, strict=True):
            self._report(ks, verdict, point.case)
        # A narrow dtype has ties, at which the two impls may each choose their own slope.
        unproven = [
            k for k, verdict in zip(wanted, verdicts, strict=False) if not verdict.is_proven
        ]
        if self.backward is not None and unproven and point.differences.eps < 1e-9:
            self._check_against_backward(point, unproven)
        return True

    def _check_against_backward(self, point: Tangents, wanted: Sequence[int]) -> bool:
        """False if the backward is no oracle, as it raises or is not linear."""
        assert self.backward is not None
        weights, case = point.differences.weights, point.case
        try:
            tape = Tape(case, wanted, point.run.runner.device)
            # A backward that clips is linear in gradients this small.
            small = tape.gradients([w / point.far for w in weights])
            usual = tape.gradients([-w for w in weights])
        except Exception:
            return False
        for k in wanted:
            gradient, name = small[k] * point.far, case.slots[k].name
            if (problem := point.mismatch(k, gradient)) is None:
                self.found.note_tried(f"tangents from {name!r} against the backward", case.label)
                continue
            if not np.allclose(-usual[k], gradient, 0.02, 0.02 * np.abs(gradient).max()):
                return False
            claim = f"should agree for {name!r} with the backward at {self.backward.location}"
            cure = 'mend the one that is wrong. If they are meant to differ, add "jvp" to `skip`.'
            self._fault(case, claim, problem, cure)
        return True

    def _report(self, ks: Sequence[int], verdict: Verdict, case: Case) -> None:
        what = repr(case.slots[ks[0]].name) if len(ks) == 1 else "all arguments at once"
        if verdict.wrong is not None:
            skip = "gradient" if self.backward and not self._follows_backward() else "jvp"
            cure = f'mend the JVP impl. If it is meant to differ, add "{skip}" to `skip`.'
            self._fault(case, f"should give the tangents from {what}", verdict.wrong, cure)
        elif verdict.is_proven:
            self.found.note_tried(f"tangents from {what} against finite differences", case.label)
        elif not case.wild:
            text = f"tangents from {what}: finite differences do not settle on {case.label}"
            self.found.note_untried(text, ("tangents", what))

    def _fault(self, case: Case, claim: str, happened: str, cure: str) -> None:
        call = Call(self.found, self.who, case.__str__)
        call.fault("jvp", None, f"{self.who} {claim}", happened, cure)


def _traces(run: Run) -> bool:
    """Whether `jvp` takes the call with no tangents, and so without the impl."""
    try:
        push_forward(run.case, {}, run.runner.device)
    except Exception:
        return False
    return True
