"""The checks of an op's backward: that it runs, reads only what it saved, and is right."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opreg._errors import GradientError, OpregError
from opreg.testing._cases import Case
from opreg.testing._contract import Call, own_impl
from opreg.testing._gradients import Differences, Tape, Verdict, float_outputs, in_float64, jittered
from opreg.testing._report import Findings
from opreg.testing._running import Run
from opreg.testing._values import Rng, is_indicator

if TYPE_CHECKING:
    from opreg.testing._torch.tape import TorchTape

_UNSAVED = re.compile(r"reads the data of (.*), which was not saved\. Add (.*) to `saves`")


class BackwardCheck:
    """`evaluate` runs the forward, and gives None for an input that is rejected."""

    def __init__(self, found: Findings, evaluate: Callable[[Case], Run | None], rng: Rng) -> None:
        self.found, self.op, self.evaluate, self.rng = found, found.op, evaluate, rng
        self.impl = own_impl(self.op, "Autograd")
        impl = self.op._impl("Autograd") or self.op._impl("Composite")
        assert impl is not None
        self._is_in_torch = impl.origin is not None
        kind = "the backward" if self.impl else "the gradient through the Composite"
        self._labels: set[int] = set()  # The tensors that are floating only in their dtype.
        self.who = f"{kind} at {impl.location}"

    def check(self, run: Run, wanted: Sequence[int], *, is_example: bool, numeric: bool) -> None:
        case = run.case
        wanted = [k for k in wanted if case.arrays[k].size]
        if not wanted or not any(y.size for y in float_outputs(run)):
            return
        gradients = self._backward(run, wanted, None, is_example)
        if gradients is None:
            return
        self.found.note_tried(self.who, case.label)
        for k in wanted if is_example and len(wanted) > 1 else ():
            if is_indicator(case.arrays[k]) and not gradients[k].any():
                self._labels.add(k)
                self.found.note_untried(
                    f"finite differences for {case.slots[k].name!r}: it holds only 0 and 1 and "
                    "gets no gradient, like a mask"
                )
        wanted = [k for k in wanted if k not in self._labels]
        if not wanted:
            return
        for k in wanted[:6] if is_example and self.impl and len(wanted) > 1 else ():
            alone = self._backward(run, [k], None, is_example)
            if alone is not None and numeric:
                self._compare_alone(case, k, alone[k], gradients[k])
        if numeric and "gradient" not in self.found.skipped:
            self._check_numbers(case, wanted, is_example)
        if numeric and is_example and self.impl and self._is_in_torch and not run.runner.backend:
            self._check_layouts(run, wanted)

    def check_repeats(self, reordered: Case, case: Case, wanted: Sequence[int]) -> None:
        """The gradient where an index comes again, which must sum over all that read one element.

        An op that writes at its indices may need them distinct. It shows by an element that has a
        gradient and no effect, and is let off. So is one whose gradient does not stand another
        order of the indices, as they are then offsets or the like.
        """
        wanted = [k for k in wanted if case.arrays[k].size and k not in self._labels]
        if not wanted or "gradient" in self.found.skipped:
            return
        unheard = BackwardCheck(Findings(self.op), self.evaluate, self.rng)
        control, _ = unheard._verdicts(in_float64(reordered), wanted)
        if not control or not all(verdict.is_proven for verdict in control.values()):
            return
        verdicts, point = unheard._verdicts(in_float64(case), wanted)
        for k, verdict in verdicts.items():
            if verdict.is_proven or (verdict.is_located and not verdict.is_flat):
                self._report(k, verdict, point)

    def _backward(
        self,
        run: Run,
        wanted: Sequence[int],
        weights: Sequence[np.ndarray] | None,
        strict: bool,
        layout: str = "C",
    ) -> dict[int, np.ndarray] | None:
        """The gradients, or None after noting why there are none. The weights have `layout`."""
        case = run.case
        try:
            tape = self._tape(run, wanted, layout)
        except Exception as error:
            self.found.note_untried(f"{self.who}, on {case.label}: {reason(error)}", "tape")
            return None
        try:
            gradients = tape.gradients(weights)
        except Exception as error:
            self._explain(case, error, strict)
            return None
        if not isinstance(tape, Tape) and tape.backward_overruns:
            Call(self.found, self.who, case.__str__).fault(
                "overrun",
                self.who,
                "a kernel may write only the elements of its buffers",
                f"{self.who} wrote outside those of a tensor",
                "check the bounds of its loops, and its use of strides.",
            )
        return gradients

    def _tape(self, run: Run, wanted: Sequence[int], layout: str) -> Tape | TorchTape:
        runner = run.runner
        if runner.backend is not None or not (self._is_in_torch or runner.takes_torch):
            return Tape(run.case, wanted, runner.device)
        from opreg.testing._torch.tape import TorchTape

        return TorchTape(run.case, wanted, runner.place, layout)

    def _check_layouts(self, run: Run, wanted: Sequence[int]) -> None:
        """A backward in torch may be a kernel, and PyTorch hands it tensors of any strides."""
        if not self.found.wants("layouts", self.who):
            return
        weights = [self.rng.choice([-1, -0.5, 0.5, 1, 1.5], y.shape) for y in float_outputs(run)]
        plain = self._backward(run, wanted, weights, False)
        for layout in ("transposed", "strided") if plain else ():
            case = run.case.derive(layout, layouts=(layout,) * len(run.case.arrays))
            trials = [(run, layout, f"the gradients of the outputs are {layout}")]
            if (other := self.evaluate(case)) and self.found.wants("layouts", other.runner):
                trials.append((other, "C", f"the arguments are {layout}"))
            for each, given, how in trials:
                for k, found in (self._backward(each, wanted, weights, False, given) or {}).items():
                    if plain and not _is_near(found, plain[k]):
                        Call(self.found, self.who, each.case.__str__).fault(
                            "layouts",
                            self.who,
                            f"the gradients from {self.who} must not depend on a layout",
                            f"that for argument {case.slots[k].name!r} differs when {how}",
                            "follow the strides, or call contiguous() on what it hands a kernel.",
                        )

    def _explain(self, case: Case, error: Exception, strict: bool) -> None:
        call = Call(self.found, self.who, case.__str__)
        unsaved = _UNSAVED.search(str(error)) if isinstance(error, GradientError) else None
        if unsaved and self.impl is not None:
            saves = self.impl.saves
            claim = "by default the old value of a written argument is not saved"
            claim = claim if saves is None else f"the Autograd impl has saves={list(saves)}"
            happened = f"{self.who} reads the data of {unsaved[1]}"
            call.fault("saves", unsaved[2], claim, happened, f"add {unsaved[2]} to `saves`.")
            return
        # A backward may refuse an input. opreg's own errors say that it has got one wrong.
        is_refusal = isinstance(error, NotImplementedError) and not isinstance(error, OpregError)
        if self.op._builtin or self.impl is None:
            is_refusal = isinstance(error, GradientError | NotImplementedError)
        if is_refusal or not (strict or isinstance(error, OpregError)):
            self.found.note_untried(f"{self.who}, on {case.label}: {reason(error)}", "backward")
        else:
            claim = f"{self.who} should give the gradient of this call"
            call.fault("gradient", "raises", claim, f"it raised {reason(error)}", "")

    def _compare_alone(self, case: Case, k: int, alone: np.ndarray, together: np.ndarray) -> None:
        if not _is_near(alone, together):
            name = case.slots[k].name
            Call(self.found, self.who, case.__str__).fault(
                "gradient",
                case.slots[k].at,
                f"{self.who} should give one gradient for argument {name!r}",
                "it gives another when no other argument needs one",
                "check its use of ctx.needs_grad.",
            )

    def _check_numbers(self, case: Case, wanted: Sequence[int], is_example: bool) -> None:
        wide = in_float64(case)
        verdicts, point = self._verdicts(wide, wanted)
        # A kernel that rounds its input to the example's dtype is flat on any finer scale.
        if wide is not case and (not verdicts or any(v.is_flat for v in verdicts.values())):
            verdicts, point = self._verdicts(case, wanted)
        elif wide is not case and is_example and self._is_in_torch:
            # Such a backward may be a kernel with code of its own for the example's dtype.
            narrow, near = self._verdicts(case, wanted)
            for k, verdict in narrow.items():
                if (
                    verdict.wrong is not None
                    and verdicts.get(k, verdict).is_proven
                    and not verdict.is_flat
                ):
                    self._report(k, verdict, near)
        for k in wanted:
            verdict = verdicts.get(k, Verdict(False))
            if verdict.is_proven or verdict.wrong is not None:
                self._report(k, verdict, point)
            elif is_example:
                name = case.slots[k].name
                self.found.note_untried(
                    f"finite differences for {name!r}: they do not settle near the example"
                )

    def _report(self, k: int, verdict: Verdict, point: Case) -> None:
        slot = point.slots[k]
        if verdict.wrong is None:
            self.found.note_tried(f"finite differences for {slot.name!r}", point.label)
            return
        Call(self.found, self.who, point.__str__).fault(
            "gradient",
            slot.at,
            f"{self.who} should give the gradient for argument {slot.name!r}",
            f"for a weighted sum of the outputs it gives {verdict.wrong}",
            'mend the backward. If it is meant to differ, pass skip=["gradient"].',
        )

    def _verdicts(self, case: Case, wanted: Sequence[int]) -> tuple[dict[int, Verdict], Case]:
        point = jittered(case, wanted, self.rng)
        run = self.evaluate(point)
        if run is None or not any(y.size for y in float_outputs(run)):
            return {}, point
        differences = Differences(run, self.evaluate, self.rng)
        gradients = self._backward(run, wanted, differences.weights, False) or {}
        if self.impl is None and point.wild:  # The Composite may have a smaller domain.
            gradients = {k: g for k, g in gradients.items() if np.isfinite(g).all()}
        return {k: differences.judge(k, gradient) for k, gradient in gradients.items()}, point


def _is_near(gradient: np.ndarray, other: np.ndarray) -> bool:
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return np.allclose(gradient, other, rtol=0, atol=0.05 * scale, equal_nan=True)


def reason(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__
