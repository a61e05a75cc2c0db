"""`opcheck`: which impls run on which inputs, and which runs must agree."""

from __future__ import annotations

import contextvars
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core import CPU, Device, Op, is_floating
from opreg._core.call_errors import missing_kernel_error
from opreg._core.quiet import quiet
from opreg._core.registry import find, lookup
from opreg._core.schema_info import info_of
from opreg._core.stack import current_tracer, isolated
from opreg._core.wrong_arrays import is_torch
from opreg._errors import CallError, ResultError
from opreg.testing import _deriving as derive
from opreg.testing._agreement import disagreement, draws_alike
from opreg.testing._axes import AxesCheck
from opreg.testing._backward import BackwardCheck, reason
from opreg.testing._cases import Case, example_of, has_torch_values, show
from opreg.testing._contract import Call, Shapes, is_adopted, own_impl, shapes_source
from opreg.testing._judging import Judge
from opreg.testing._jvp import JVPCheck, note_refusal
from opreg.testing._patterns import check_cache_by_shape, check_other_ints
from opreg.testing._report import Findings, OpReport
from opreg.testing._rows import rows_of
from opreg.testing._running import Declined, Misreturned, Run, Runner, TooSlow
from opreg.testing._searching import constants_of, inputs_for, write_provokers
from opreg.testing._vmap import VmapCheck

if TYPE_CHECKING:
    from opreg.testing._torch.examples import Place

_CLAIMS: Final = {
    "composite": "the Composite must agree with {}",
    "devices": "each device must agree with {}",
    "variants": "a kernel with `when` must agree with {}",
    "layouts": "the outputs of {} must not depend on the layout of its arguments",
}


def opcheck(
    op: Op | str | Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    skip: Iterable[str] = (),
) -> OpReport:
    """Tests an op's schema and impls on an example call, and on inputs that it derives from it.

    It returns a report of what it tried, or raises `OpCheckError` with every fault that it found.
    `skip` names checks that do not apply, such as "gradient" for a straight-through op. Kernels run
    some hundred times, effects included, on copies: the example is left as it is.

    The example may hold torch tensors, and `op` may be any op of `torch.library`, as it is.
    """
    op = _op_of(op)
    if not isinstance(args, (tuple, list)):
        raise CallError(f"opcheck: args is a tuple of arguments, as in (x,), but got {show(args)}")
    if not isinstance(kwargs, Mapping | None):
        raise CallError(f"opcheck: kwargs is a dict or None, but got {show(kwargs)}")
    if current_tracer() is not None:
        raise CallError("opcheck runs kernels on real data, so call it outside the capture")
    found, named = Findings(op, skip), dict(kwargs or {})

    def check() -> None:
        with isolated(), quiet():
            if (
                has_torch_values([*args, *named.values()])
                or found.op._impls is not found.op._declared
            ):
                from opreg.testing._torch.examples import example_in_torch, undisturbed

                with undisturbed():
                    example, wanted, place = example_in_torch(found.op, args, named)
                    _Session(found, place).check(example, wanted)
            else:
                _Session(found).check(*example_of(found.op, args, named))

    contextvars.copy_context().run(check)
    return found.report()


def _op_of(given: Any) -> Op:
    if isinstance(given, Op):
        return given
    is_unknown = isinstance(given, str) and find(given) is None
    if "torch" in sys.modules and (is_unknown or is_torch(given)):
        from opreg.testing._torch.examples import torch_op

        if (op := torch_op(given)) is not None:
            return op
    if not isinstance(given, str):
        raise CallError(f"opcheck takes an op or its name, but got {show(given)}")
    return lookup(given)


class _Session:
    def __init__(self, found: Findings, place: Place | None = None) -> None:
        self.found, self.op, self.info = found, found.op, info_of(found.op)
        self.rows = rows_of(found, place)
        self.runners = [runner for row in self.rows for runner in row]
        self.judge = Judge(found, Device(place.device.type) if place else CPU)
        self.rng = np.random.default_rng(0)
        self.reached: set[Runner] = set()
        self._shapes_work = False  # Whether the example's shapes could be inferred.
        self._was_rejected = False  # Whether the last `_run` failed by an error.
        self.rejected: dict[tuple[str, str], list[str]] = {}

    @property
    def careful(self) -> bool:
        return any(runner.trusts_sizes for runner in self.runners)

    @property
    def varies_numbers(self) -> bool:
        """A number may be a bound that native code trusts, or say what an effect acts on."""
        return not self.careful and not self.op.effectful

    def check(self, example: Case, wanted: list[bool]) -> None:
        started = time.perf_counter()
        first = self._trial(example, is_example=True)
        if not first:  # It has a fault that no derived input would get past.
            return
        for runner in self.runners:
            runner.patience = 2 + 100 * (time.perf_counter() - started)
        base = self._plain_copy(example, first)
        runs = self._derive(base)
        self._reach_all_kernels(base[0].case)
        self._provoke_writes(base[0].case)
        for run in first:  # State may have been left by the other inputs.
            self.judge.is_steady(run, 1)
        floats = [k for k, flag in enumerate(wanted) if flag]
        self._check_backward(runs, floats)
        self._check_transforms(runs, floats)
        self._check_axes(runs)
        self.judge.conclude()
        for (who, kind), labels in self.rejected.items():
            self.found.note_untried(f"{who} rejected {'; '.join(labels)} ({kind})")

    def _plain_copy(self, example: Case, first: list[Run]) -> list[Run]:
        """The runs of the example as separate arrays, in C order if the kernel takes that."""
        arrays = example.arrays
        overlap = any(arrays_overlap(a, b) for a, b in itertools.combinations(arrays, 2))
        plain = ("C",) * len(arrays)
        if not overlap and all(array.flags.c_contiguous for array in arrays):
            for run in first:
                run.case = example.derive("", layouts=plain)
            return first
        own = tuple(
            "C" if a.flags.c_contiguous else "transposed" if a.flags.f_contiguous else "strided"
            for a in arrays
        )
        for label, layouts in (("C-ordered copies", plain), ("separate copies", own)):
            if runs := self._trial(example.derive(label, layouts=layouts)):
                for run in first if not (overlap and self.info.written_at) else ():
                    self._compare_layouts(runs, run)
                for run in runs:
                    run.case = example.derive("", layouts=layouts)
                return runs
        return [Run(first[0].runner, example.derive("", layouts=own), first[0].fill)]

    def _derive(self, base: list[Run]) -> list[Run]:
        """Tries the derived inputs. Gives the oracle's runs on those that suit a gradient check."""
        case, rng = base[0].case, self.rng
        varied = self._trial(derive.like_values(case, rng)) if case.arrays else []
        has_floats = any(is_floating(array.dtype) for array in case.arrays)
        signed = self._trial(derive.mixed_signs(case, rng)) if has_floats else []
        sized = [self._trial(each) for each in derive.other_sizes(case, rng, self.careful)]
        sized = [runs for runs in sized if runs and "layouts" in runs[0].case.judged]
        others = [*derive.flipped_flags(case)]
        if self.varies_numbers:
            others += [*derive.other_floats(case), *derive.other_axes(case)]
        flagged = [self._trial(each) for each in others]
        for each in () if self.careful else derive.without_optionals(case):
            self._trial(each)
        for each in derive.extreme_values(case, rng, self.careful):
            self._trial(each)
        if not self.careful and own_impl(self.op, "Abstract") is not None:
            for each in derive.unequal_sizes(case, rng):
                self._trial(each, self.rows[:1], quiet=True)
        if self.varies_numbers:
            check_other_ints(self.judge, base[0])
        if varied and self.varies_numbers and self.judge.has_values(base[0]):
            check_cache_by_shape(self.judge, base[0], varied[0], rng)
        # An example of ones, or with axes of size 1, hides what a layout does.
        self._try_layouts(varied or base)
        if any(size < 2 for size in derive.sizes_of(case)):
            roomy = [runs for runs in sized if min(derive.sizes_of(runs[0].case)) > 1]
            self._try_layouts(roomy[0] if roomy else [])
        return [runs[0] for runs in (base, signed, *sized[:1], *flagged) if runs]

    def _trial(
        self,
        case: Case,
        rows: Sequence[list[Runner]] = (),
        *,
        is_example: bool = False,
        quiet: bool = False,
    ) -> list[Run]:
        """Runs a case by the impl that each key would choose, and compares them with the first."""
        runs: list[Run] = []
        for row in rows or self.rows:
            run = self._run(row, case, is_example, not runs, quiet)
            if run is not None:
                runs.append(run)
            elif not runs and self._was_rejected:
                return []  # What the oracle rejects is not an input of this op.
        if is_example and not runs:
            raise missing_kernel_error(self.op, self.rows[0][0].key)
        for run in runs if "composite" in case.judged else ():
            plain = next(row[-1] for row in self.rows if run.runner in row)
            if run.runner is not plain and plain.when is None:
                self._compare_with_plain(plain, run)
            if run is not runs[0]:
                self._compare("composite" if run.runner.is_composite else "devices", runs[0], run)
        return runs

    def _run(
        self,
        row: list[Runner],
        case: Case,
        is_example: bool,
        is_oracle: bool,
        quiet: bool = False,
        repeat: bool = True,
    ) -> Run | None:
        """Judges the run of the first impl of a row that takes the case."""
        self._was_rejected = False
        backend = row[0].backend
        unheld = [a.dtype for a in case.arrays if backend and not backend._holds(a.dtype)]
        if unheld:
            self._reject(row[0].name, case, f"its backend has no {unheld[0]}")
            return None
        shapes = self.judge.shapes(case, row[0].device)
        self._was_rejected = True
        if isinstance(shapes, Exception) and not is_example and self._shapes_work:
            if not quiet:
                self._reject(str(shapes_source(self.op)).rstrip(","), case, shapes)
            return None
        for runner in row:
            try:
                run = runner.run(case)
            except Declined:
                continue
            except Misreturned as error:
                if "results" in case.judged:
                    self.judge.misreturned(runner, case, error)
                return None
            except (Exception, TooSlow) as error:
                if isinstance(error, TooSlow):
                    runner.patience /= 4
                if is_example:
                    self._example_failed(runner, case, error, is_oracle, shapes)
                if not quiet:
                    self._reject(runner.name, case, error)
                return None
            if is_example and is_oracle:
                self._shapes_work = self._check_abstract_runs(case, shapes)
            self.reached.add(runner)
            self.found.note_tried(runner.name, case.label)
            self.judge.judge(run, shapes if isinstance(shapes, Shapes) else None, repeat=repeat)
            return run
        self._was_rejected = False
        return None

    def _reject(self, who: str, case: Case, why: BaseException | str) -> None:
        kind = why if isinstance(why, str) else type(why).__name__
        if not any(seen == who and text.startswith(kind) for seen, text in self.rejected):
            self.rejected[who, why if isinstance(why, str) else reason(why)] = []
        key = next(k for k in self.rejected if k[0] == who and k[1].startswith(kind))
        self.rejected[key].append(case.label)

    def _example_failed(
        self, runner: Runner, case: Case, error: BaseException, is_oracle: bool, shapes: Any
    ) -> None:
        if is_oracle:
            error.add_note(f"opcheck needs an example that {runner.name} accepts.")
            raise error
        if runner.is_composite and not isinstance(error, NotImplementedError):
            claim = _CLAIMS["composite"].format(f"the {self.runners[0].key} kernel")
            happened = f"{runner.name} raised {reason(error)}"
            self.judge.call(runner, case).fault("composite", runner, claim, happened, "")

    def _check_abstract_runs(self, case: Case, shapes: Shapes | Exception | None) -> bool:
        source = shapes_source(self.op)
        if isinstance(shapes, Shapes):
            self.found.note_tried(str(source).rstrip(","), "each input that a kernel ran on")
        elif shapes is None:
            if any(role.kind != "written" for role in self.info.returns):
                self.found.note_untried("shapes: the op has no Abstract impl, so no graph takes it")
        elif own_impl(self.op, "Abstract") is None or isinstance(shapes, NotImplementedError):
            self.found.note_untried(f"shapes: {source} raised {reason(shapes)}")
        else:
            is_misfit = isinstance(shapes, ResultError)
            happened = (
                f"it {'gave another count or type' if is_misfit else 'raised'}: {reason(shapes)}"
            )
            claim = f"{source} should give the results of a call that the kernel accepts"
            Call(self.found, "", case.__str__).fault("abstract", None, claim, happened, "")
        return isinstance(shapes, Shapes)

    def _try_layouts(self, base: list[Run]) -> None:
        rows = [
            row
            for row in self.rows
            if row[0].has_views and any(run.runner in row for run in base)
            if base[0].runner in row or not row[0].is_composite
        ]
        for case in derive.other_layouts(base[0].case) if rows else ():
            for row in rows:
                if run := self._run(row, case, False, False, repeat=False):
                    self._compare_layouts(base, run)

    def _compare_layouts(self, base: list[Run], run: Run) -> None:
        # A kernel may hand out its random numbers in the order of memory.
        reorders = bool({"transposed", "reversed"} & set(run.case.layouts)) or not run.case.layouts
        for plain in base:
            is_peer = any(plain.runner in row and run.runner in row for row in self.rows)
            if is_peer and not (reorders and run.changed_values):
                self._compare("layouts", plain, run)

    def _compare_with_plain(self, plain: Runner, run: Run) -> None:
        """The plain kernel never gets this input, so it is an oracle only if it copes with it."""
        other = self.judge.attempt(plain, run.case)
        if other is None or other.overruns:
            return
        shapes = self.judge.shapes(run.case, plain.device)
        unheard = Call(Findings(self.op), "", str)
        if not isinstance(shapes, Shapes) or unheard.check_shapes(shapes, other.results):
            self._compare("variants", other, run)

    def _compare(self, check: str, first: Run, second: Run) -> None:
        if not self.found.wants(check, second.runner) or not first.outputs + second.outputs:
            return
        if not (self.judge.has_values(first) and self.judge.has_values(second)):
            return
        if not draws_alike(first, second):
            text = f"comparing {second.runner.name} with {first.runner.name}: they draw differently"
            self.found.note_untried(text)
            return
        problem = disagreement(first, second, self.judge.repeat, self.rng)
        if problem is not None and self._is_steady(first) and self._is_steady(second):
            claim = _CLAIMS[check].format(first.runner.name)
            happened = f"from {second.runner.name} {problem}"
            cure = "mend the one that is wrong."
            if check == "layouts":
                happened = problem if second.runner is first.runner else happened
                happened += " for the same values in C order"
                cure = "follow the strides, or register the kernel with contiguous=True."
                if is_adopted(self.op):
                    cure = "follow the strides, or call contiguous() on what the kernel only reads."
            self.judge.call(second.runner, second.case).fault(
                check, second.runner, claim, happened, cure
            )

    def _is_steady(self, run: Run) -> bool:
        return self.judge.is_steady(run, 24 if self.op.effectful else 4)

    def _reach_all_kernels(self, base: Case) -> None:
        for row in self.rows:
            impls = [runner.impl for runner in row if runner.impl is not None]
            for runner in row if any(impl.when for impl in impls) else ():
                assert runner.impl is not None
                cases = inputs_for(runner.impl, impls, base, self.rng, self.careful)
                accepted = []
                for case in itertools.islice(cases, 12):
                    runs = self._trial(
                        case, self.rows[:1] * (row is not self.rows[0]) + [row], quiet=True
                    )
                    accepted += [[run] for run in runs if run.runner is runner]
                    is_large = sum(array.size for array in case.arrays) > 10_000
                    if len(accepted) >= (1 if is_large else 4):
                        break
                if accepted:
                    self._try_layouts(
                        max(
                            accepted, key=lambda runs: min(derive.sizes_of(runs[0].case), default=0)
                        )
                    )
                elif runner not in self.reached:
                    self.found.note_untried(
                        f"{runner.name}: no derived input reaches it. Give an example that does"
                    )

    def _provoke_writes(self, base: Case) -> None:
        def unseen() -> list[int]:
            return [at for at in self.judge.writable if at not in self.judge.written]

        row = self.rows[0]
        constants = [c for runner in row if runner.impl for c in constants_of(runner.impl.fn)]
        for case in write_provokers(base, constants, self.rng, self.careful) if unseen() else ():
            self._trial(case, quiet=True)
            if not unseen():
                return
        # A write that changes no bit still fails on a read-only array.
        for at, runner in itertools.product(unseen(), row if row[0].device is CPU else ()):
            try:
                if not runner.is_native:
                    runner.run(base, frozen=at)
            except Exception as error:
                if "read-only" in str(error):
                    self.judge.written.add(at)

    def _forward(self, case: Case) -> Run | None:
        for runner in self.runners:
            try:
                return runner.run(case)
            except Declined:
                continue
            except (Exception, TooSlow):
                break
        return None

    def _check_backward(self, runs: list[Run], wanted: list[int]) -> None:
        if not wanted or {"gradient", "saves"} <= set(self.found.skipped):
            return
        if not (self.op._impl("Autograd") or self.op._impl("Composite")):
            self.found.note_untried(
                "reverse mode: the op's JVP impl serves forward mode only"
                if self.op._impl("JVP")
                else "gradients: the op has no Autograd impl and no Composite"
            )
            return
        check = BackwardCheck(self.found, self._forward, self.rng)
        for run in runs:
            check.check(run, wanted, is_example=run is runs[0], numeric=self._is_numeric(run))
        if self.varies_numbers and self.judge.has_values(runs[0]):
            for reordered, repeated in derive.repeated_indices(runs[0].case):
                check.check_repeats(reordered, repeated, wanted)

    def _is_numeric(self, run: Run) -> bool:
        return self.judge.has_values(run) and (not self.op.effectful or self._is_steady(run))

    def _check_transforms(self, runs: list[Run], wanted: list[int]) -> None:
        jvp, vmap = (self.found.wants(k.lower()) and self.op._impl(k) for k in ("JVP", "Vmap"))
        example = runs[0].case
        if self.found.has("overrun") and self.op._impls is not self.op._declared:
            return  # Under a transform, the kernel's torch tensors would have no guard zones.
        if runs[0].runner.place is not None:  # opreg's own Tensors would not get that kernel.
            for name in [name for name, impl in (("JVP", jvp), ("Vmap", vmap)) if impl]:
                self.found.note_untried(f"the {name} impl: it needs an example on the CPU")
            return
        if jvp or vmap:
            runs = runs + self._other_calls(example)
        can_have_jvp = not (self.op._builtin or is_adopted(self.op))
        if jvp:
            check = JVPCheck(self.found, jvp, self._forward, self.rng, example, wanted)
            for run in runs:
                check.check(run, numeric=self._is_numeric(run))
            if self.varies_numbers and self.judge.has_values(runs[0]):
                for reordered, repeated in derive.repeated_indices(example):
                    check.check_repeats(reordered, repeated)
        elif self.found.wants("jvp") and self.op._impl("Autograd") and can_have_jvp:
            note_refusal(self.found, runs[0], wanted)
        if vmap:
            VmapCheck(self.judge, vmap, self._forward, self.rng, self.varies_numbers).check(runs)

    def _check_axes(self, runs: list[Run]) -> None:
        if self.op._axes is None or not self.found.wants("axes"):
            return
        example, *others = (run.case for run in runs)
        others += [run.case for run in self._other_calls(example)]
        for row in self.rows:
            if row is self.rows[0] or not row[0].is_composite:  # That is held to the kernel.
                AxesCheck(self.judge, row, self.rng, self.careful).check(example, others)

    def _other_calls(self, example: Case) -> list[Run]:
        """Calls that are all one to a kernel, and that a transform must tell apart."""
        cases = [] if self.careful else [*derive.without_optionals(example)]
        cases += derive.axes_from_other_end(example) if self.varies_numbers else ()
        if self._shapes_work:
            device = self.runners[0].device
            cases = [case for case in cases if isinstance(self.judge.shapes(case, device), Shapes)]
        return [run for case in cases if (run := self._forward(case))]
