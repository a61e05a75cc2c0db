"""Runs an impl on a case and holds the run against the schema, the Abstract impl and itself."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core import CPU, Array, Device
from opreg._core.keys import DEFAULT
from opreg._core.schema_info import info_of
from opreg.testing._agreement import drift
from opreg.testing._cases import Case, Slot, private
from opreg.testing._contract import Call, Shapes, has_fake, infer_shapes, is_adopted, shapes_source
from opreg.testing._memory import FILLS, holds_fill, same_elements, show_elements
from opreg.testing._report import Findings
from opreg.testing._running import Run, Runner, TooSlow


@dataclass
class History:
    """What the runs of one impl have shown so far."""

    is_repeatable: bool = True
    results: deque[Any] = field(default_factory=lambda: deque(maxlen=32))
    views: set[int] = field(default_factory=set)  # The returns that have been views.
    copies: dict[int, tuple[Slot, Case]] = field(default_factory=dict)
    abstract_tensor: tuple[str, Case] | None = None  # A run that wrote none of its results.


class Judge:
    """`home` is the device of the example's torch tensors, for which NumPy's arrays stand."""

    def __init__(self, found: Findings, home: Device = CPU) -> None:
        self.home = home
        self.found, self.op, self.info = found, found.op, info_of(found.op)
        self.histories: dict[Runner, History] = {}
        self.written: set[int] = set()  # The arguments that some run has changed.
        self.writable: dict[int, Case] = {}  # Those that some run could have.
        self._has_filled = False
        self._spoiled: list[Run] = []

    def history(self, runner: Runner) -> History:
        return self.histories.setdefault(runner, History())

    def call(self, runner: Runner, case: Case) -> Call:
        return Call(self.found, runner.name, case.__str__)

    def attempt(self, runner: Runner, case: Case, fill: int = FILLS[0]) -> Run | None:
        """A run that is not judged, or None if the impl rejects the case."""
        try:
            return runner.run(case, fill)
        except (Exception, TooSlow):
            return None

    def repeat(self, run: Run, case: Case) -> Run | None:
        """`attempt` by the impl that made `run`."""
        return self.attempt(run.runner, case)

    def shapes(self, case: Case, device: Device) -> Shapes | Exception | None:
        """What the Abstract impl says of a case, or its error. None if nothing gives shapes."""
        if shapes_source(self.op) is None:
            return None
        device = self.home if device is CPU else device
        values = [v if i in self.info.tensor_at else private(v) for i, v in enumerate(case.values)]
        for i in self.info.device_at:
            values[i] = values[i] and device
        try:
            return infer_shapes(self.op, values, device)
        except Exception as error:
            return error

    def judge(self, run: Run, shapes: Shapes | None, *, repeat: bool) -> None:
        case, call = run.case, self.call(run.runner, run.case)
        self._check_writes(run, call)
        fits = False
        if shapes is not None and "abstract" in case.judged:
            fits = call.check_shapes(shapes, run.results)
        if "aliases" in case.judged:
            self._check_aliases(run, call, shapes if fits else None)
        if fits and has_fake(self.op):
            self._check_fake(run, call)
        self._check_reuse(run, call)
        if repeat and case.judged & {"unwritten", "state"}:
            self._check_repeats(run, call)

    def has_values(self, run: Run) -> bool:
        """Whether the outputs of a run are a function of its inputs, and so worth comparing."""
        return self.history(run.runner).is_repeatable and not any(run is r for r in self._spoiled)

    def misreturned(self, runner: Runner, case: Case, error: Exception) -> None:
        returns = ", ".join(str(result) for result in self.op.schema.returns)
        claim = f"the schema returns ({returns})"
        happened = f"{runner.name} returned something else: {error}"
        self.call(runner, case).fault("results", runner, claim, happened, "")

    def _check_fake(self, run: Run, call: Call) -> None:
        from opreg.testing._torch.fakes import check_fake

        runner = run.runner
        if runner.backend is not None or runner.is_composite or runner.impl is None:
            return
        # NumPy and PyTorch each have their own rule for the order of a result of other layouts.
        if runner.takes_torch or all(array.flags.c_contiguous for array in run.arguments):
            values, copies = run.case.holding(run.arguments), runner.impl.contiguous
            check_fake(call, values, run.returned, run.devices, runner.place, copies)

    def _check_writes(self, run: Run, call: Call) -> None:
        case = run.case
        for k, slot in enumerate(case.slots):
            if slot.at in self.info.written_at and slot.value.size:
                self.writable.setdefault(slot.at, case)
            if k in run.changes and slot.at in self.info.written_at:
                self.written.add(slot.at)
            elif k in run.changes and "writes" in case.judged:
                call.undeclared_write(slot, run.changes[k])
        for k, what in run.relaid.items() if "writes" in case.judged else ():
            claim = "a kernel may change nothing of an argument but its elements"
            happened = f"{call.who} changed the {what} of {case.slots[k].name!r}"
            cure = "work on a view of it, and write with copy_()."
            call.fault("writes", (case.slots[k].at, "layout"), claim, happened, cure)
        for where in run.overruns if "overrun" in case.judged else ():
            claim = "a kernel may write only the elements of its buffers"
            happened = f"{call.who} wrote outside those of {where}"
            cure = "check the bounds of its loops, and its use of strides."
            call.fault("overrun", (run.runner, where), claim, happened, cure)
        for i in run.changed_values if not self.op.effectful and "writes" in case.judged else ():
            name = self.info.names[i] if i < len(self.info.names) else "..."
            self.hidden_state(call, f"{call.who} changed argument {name!r}, which is no tensor")

    def _check_aliases(self, run: Run, call: Call, shapes: Shapes | None) -> None:
        runner, history = run.runner, self.history(run.runner)
        # A pure kernel for a primitive may answer with its argument. So may a Composite beside a
        # kernel, as it is written in calls whose aliasing its author does not choose.
        may_share = self.op._builtin and runner.backend is not None
        may_share |= runner.is_composite and bool({"CPU", DEFAULT} & self.op._declared.keys())
        arguments = [
            s._replace(value=b) for s, b in zip(run.case.slots, run.arguments, strict=True)
        ]
        results = [slot for slot in run.returned if _has_memory(slot.value)]
        for slot in results:
            kind, sources = self.info.returns[slot.at]
            shared = [a for a in arguments if _shares(runner, slot.value, a.value)]
            if kind == "written" or (kind == "fresh" and may_share):
                continue
            if shared and not any(a.at in sources for a in shared):
                call.undeclared_alias(slot, shared[0], _is_same(slot.value, shared[0].value))
            elif kind == "fresh":
                self._check_apart(call, runner, slot, results)
            elif runner.has_views and not (self.op._builtin and runner.is_composite):
                if shared:
                    history.views.add(slot.at)
                else:
                    history.copies.setdefault(slot.at, (slot, run.case))
                if shapes is not None and shapes.views is not None and runner.backend is None:
                    place = next(j for j, each in enumerate(run.returned) if each is slot)
                    call.check_view(slot, arguments, shapes.views[place])

    def _check_apart(self, call: Call, runner: Runner, slot: Slot, results: list[Slot]) -> None:
        for other in results:
            if other is slot:
                return
            if _shares(runner, slot.value, other.value):
                call.shared_results(slot, other)

    def _check_reuse(self, run: Run, call: Call) -> None:
        earlier = self.history(run.runner).results
        fresh = [slot for slot in run.handed if _has_memory(slot.value)]
        for slot in fresh:
            if any(_shares(run.runner, slot.value, other) for other in earlier):
                call.reused_buffer(slot.name)
        earlier.extend(slot.value for slot in fresh)

    def _check_repeats(self, first: Run, call: Call) -> None:
        """Runs again with other bytes in new memory. If that matters, twice more to see why."""
        runs = [first]
        for fill in (FILLS[1], FILLS[1], FILLS[0]):
            run = self.attempt(first.runner, first.case, fill)
            if run is None:
                return None if first.case.wild else self._changed(first, "it raised an error")
            self._check_reuse(run, call)
            runs.append(run)
            if len(runs) == 2 and not _may_be_unwritten(run) and drift(first, run) is None:
                self._has_filled |= any(np.any(a.view(np.uint8)) for a in _fresh(first))
                return None
        is_unwritten = self._check_unwritten(runs, call)
        if problem := drift(runs[0], runs[3]) or drift(runs[1], runs[2]):
            return self._changed(first, problem)
        self._spoiled.append(first)
        if not is_unwritten and self.op.effectful:
            self.history(first.runner).is_repeatable = False
        elif not is_unwritten and self.is_steady(first, 8) and self.is_steady(runs[1], 8):
            claim = "an op's outputs must come from its arguments"
            happened = f"{call.who} reads memory that it never wrote: {drift(runs[0], runs[1])}"
            call.fault("unwritten", first.runner, claim, happened, "start from zeros, not empty.")
        return None

    def _check_unwritten(self, runs: list[Run], call: Call) -> bool:
        first = runs[0]
        masks = {}
        for outputs in zip(*(run.outputs for run in runs), strict=False):
            arrays = [o.value for o in outputs if o.kind in ("fresh", "argument")]
            if arrays and arrays[0].size and len({(a.shape, a.dtype) for a in arrays}) == 1:
                held = [holds_fill(a, run.fill) for a, run in zip(arrays, runs, strict=True)]
                masks[outputs[0].name] = outputs[0].kind, np.logical_and.reduce(held)
        fresh = [mask for kind, mask in masks.values() if kind == "fresh"]
        unwritten = {name: np.asarray(mask) for name, (_, mask) in masks.items() if mask.any()}
        if fresh and all(mask.all() for mask in fresh) and len(unwritten) == len(fresh):
            # This is all that an op such as `empty` ever does.
            history = self.history(first.runner)
            history.abstract_tensor = history.abstract_tensor or (next(iter(unwritten)), first.case)
        else:
            for name, mask in unwritten.items():
                self._unwritten(call, first.runner, name, show_elements(mask))
        return bool(unwritten)

    def _unwritten(self, call: Call, runner: Runner, name: str, which: str) -> None:
        claim = f"all of {name} should have a value"
        happened = f"{call.who} left {which}, unwritten".replace("element,", "element")
        call.fault("unwritten", runner, claim, happened, "write each element, or start from zeros.")

    def is_steady(self, run: Run, times: int) -> bool:
        """Whether it gives the same again. A few runs of a random kernel can agree by chance."""
        for _ in range(times if self.history(run.runner).is_repeatable else 0):
            again = self.attempt(run.runner, run.case, run.fill)
            if again is None and run.case.wild:  # It may only have run out of time.
                return False
            if problem := drift(run, again) if again else "it raised an error":
                self._changed(run, problem)
                break
        return self.history(run.runner).is_repeatable

    def _changed(self, first: Run, problem: str) -> None:
        """Notes that the impl did not give the same again for the same arguments."""
        self.history(first.runner).is_repeatable = False
        if self.op.effectful:
            text = f"comparing the values of {first.runner.name}: they change from call to call"
            self.found.note_untried(text)
        else:
            call = self.call(first.runner, first.case)
            self.hidden_state(call, f"when {call.who} ran again on the same arguments, {problem}")

    def hidden_state(self, call: Call, happened: str) -> None:
        claim = "the op is not marked effectful, so a graph may drop, merge or reorder its calls"
        cure = (
            "this is hidden state. Define the op with effectful=True, or make the state a written "
            "tensor or a Generator argument."
        )
        if is_adopted(self.op):
            cure = (
                "this is hidden state. Make it a written tensor, or tag an op that draws random "
                "numbers torch.Tag.nondeterministic_seeded."
            )
        call.fault("state", None, claim, happened, cure)

    def conclude(self) -> None:
        """The faults that only all runs together show."""
        for runner, history in self.histories.items():
            for at, (slot, case) in history.copies.items():
                if at not in history.views:
                    self.call(runner, case).copied_alias(slot, always=True)
            if history.abstract_tensor is not None and self._has_filled:
                name, case = history.abstract_tensor
                self._unwritten(self.call(runner, case), runner, name, "every element")
            elif history.abstract_tensor is not None:
                self.found.note_untried(f"the values of {runner.name}: like empty, it writes none")
        for at in self.info.written_at:
            name = self.info.names[at]
            if at not in self.writable:
                self.found.note_untried(f"the write to {name!r}: the example gives it no elements")
            elif at not in self.written and Call(
                self.found, "", self.writable[at].__str__
            ).schema_fault(
                "writes",
                at,
                f"the schema says that argument {name!r} is written",
                "the write never happens, on the example or on any input derived from it",
                "write in place (`x[...] = y`, not `x = y`), or take the `!` away. If only some "
                "inputs are written, give one as the example.",
            ):
                self.found.truth.written[at] = False


def _may_be_unwritten(run: Run) -> bool:
    """Any byte but 0 is a true bool, so only its bits tell."""
    arrays = (o.value for o in run.outputs if o.kind != "value" and o.value.dtype.kind == "b")
    return any(holds_fill(array, run.fill).any() for array in arrays)


def _fresh(run: Run) -> list[Array]:
    return [output.value.ravel() for output in run.outputs if output.kind == "fresh"]


def _has_memory(buffer: Any) -> bool:
    return not isinstance(buffer, np.generic) and 0 not in buffer.shape


def _shares(runner: Runner, a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return arrays_overlap(a, b)
    return _has_memory(b) and runner.buffers.shares_memory(a, b)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (
        isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and same_elements(a, b)
    )
