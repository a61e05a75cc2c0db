"""A short run of `tests.fuzz.aliasing` and `tests.fuzz.gradients`, and proof that they can fail."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg._compile import fusing, guards, program, runtime
from opreg._ir import layouts
from opreg._passes import reinplace
from opreg._transforms.autograd import edges, tape
from opreg._transforms.functionalize import functionalizer, outputs, overlapping_sources
from opreg._transforms.record import recorder
from tests.fuzz.gradients import WAYS
from tests.fuzz.programs import FEATURES, GRAPH, RUNNERS, Runner, campaign, check, generate
from tests.fuzz.programs.campaign import MAX_REFUSED
from tests.fuzz.programs.gradients import check_gradient, check_joint_gradient
from tests.fuzz.programs.memory import check_memory
from tests.fuzz.programs.runners import FUNCTIONALIZE
from tests.fuzz.programs.shrinking import script, shrink


@pytest.mark.slow
def test_graphs_equal_numpy():
    tally = campaign(GRAPH, range(600))
    assert tally.passed, str(tally)
    assert tally.rare_features() == []


def assert_passed(tallies):
    """Each tally is too short for a rate of its own."""
    report = "\n".join(map(str, tallies))
    kinds = sum((tally.kinds for tally in tallies), collections.Counter())
    assert not any(tally.failures for tally in tallies), report
    assert kinds["refused"] <= MAX_REFUSED * kinds.total(), report


@pytest.mark.slow
def test_every_other_way_to_run_equals_numpy():
    others = enumerate((runner for runner in RUNNERS if runner is not GRAPH), 10)
    assert_passed([campaign(runner, range(40 * i, 40 * i + 40)) for i, runner in others])


@pytest.mark.slow
def test_gradients_equal_finite_differences():
    assert_passed(
        [
            campaign(runner, range(60 * i, 60 * i + 60), judge, smooth=True)
            for i, (runner, judge) in enumerate(WAYS.values())
        ]
    )


def test_a_graph_without_copies_needs_no_more_memory():
    tally = campaign(GRAPH, range(40), check_memory, large=True)
    assert not tally.failures, str(tally)
    assert tally.kinds["right"] > 20


def test_a_seed_gives_one_program_and_features_can_be_left_out():
    assert generate(5) == generate(5) != generate(6)
    unwanted = {"overlapping arguments", "closed-over Tensor", "dtype view"}
    assert unwanted < set(FEATURES)
    assert not any(generate(seed, without=unwanted).features & unwanted for seed in range(50))


def without_effects(live_nodes):
    return lambda nodes, wanted: live_nodes([n for n in nodes if n.outputs], wanted)


def keeping_results(call):
    def remember(self, bindings, given):
        finals, paths = call(self, bindings, given)
        for old, new in zip(vars(self).setdefault("kept", finals), finals, strict=True):
            if isinstance(old, np.ndarray) and old.base is None and old.flags.writeable:
                old[...] = new
        return self.kept, paths

    return remember


def unbound(value):
    return lambda original: lambda *args, **kwargs: value


# Each is an object, the name of its attribute, and what makes a faulty one of that.
FAULTS = {
    "overlapping arguments are parted": (
        functionalizer,
        "group_overlapping",
        lambda f: lambda info, values: (values, None),
    ),
    "a view misses a write": (functionalizer, "bump_version", unbound(None)),
    "inputs that overlap are twins": (overlapping_sources, "is_same", unbound(True)),
    "a reshape always aliases": (layouts.Layouts, "is_view", unbound(True)),
    "a reshape never aliases": (layouts.Layouts, "is_view", unbound(False)),
    "a constant is not frozen": (recorder, "is_frozen", unbound(True)),
    "a view is returned as a copy": (runtime, "follow_array", lambda f: lambda *a: f(*a).copy()),
    "a scalar is returned as an array": (
        outputs._Aliases,
        "_root",
        lambda f: lambda *a: h._replace(kind="fresh") if (h := f(*a)).kind == "scalar" else h,
    ),
    "an assignment is dropped": (reinplace._Reinplacer, "_is_no_change", unbound(True)),
    "an input is not written back": (reinplace._Reinplacer, "_finish", unbound(())),
    "an effect is dropped": (reinplace, "_live_nodes", without_effects),
    "a kernel gets a dense copy": (
        reinplace._Reinplacer,
        "_copy",
        lambda f: lambda self, value, reason, node: f(self, value, reason, None),
        *(reinplace._Reinplacer, "_obstacle", unbound("it is planted")),
    ),
    "two runs share a result": (program.Program, "__call__", keeping_results),
    "overlap is not guarded": (guards, "_overlapping", unbound([])),
    "a placement is not guarded": (guards, "_is_placed", unbound(True)),
    "a refusal has no cure": (
        layouts.Layouts,
        "is_view",
        lambda f: lambda *a: (_ for _ in ()).throw(opreg.CaptureError("the layout is unknown")),
    ),
}
GRADIENT_FAULTS = {
    "a write does not reach the base": (tape._Target, "write_back", unbound(None)),
    "a view keeps its old edge": (edges, "stale_views", unbound([])),
}
MEMORY_FAULTS = {
    "an in-place operator makes a temporary": (fusing, "_kernel_with_out", unbound(None)),
    "a copy is not listed": (
        reinplace._Reinplacer,
        "_obstacle",
        unbound("it is planted"),
        *(opreg.Graph, "copies", unbound([])),
    ),
}


def first_catch(monkeypatch, fault, judge, runner=GRAPH, **options):
    """The first program that is right as things are, and wrong with the fault."""
    for seed in range(400):
        candidate = generate(seed, **options)
        with monkeypatch.context() as patch:
            plant(patch, fault)
            verdict = judge(candidate, runner)
        if verdict.kind == "wrong" and judge(candidate, runner).kind == "right":
            return candidate
    return None


def plant(patch, fault):
    for owner, name, spoil in zip(fault[::3], fault[1::3], fault[2::3], strict=True):
        patch.setattr(owner, name, spoil(getattr(owner, name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    assert first_catch(monkeypatch, FAULTS[name], check) is not None


def test_a_missed_overlap_of_inputs_is_caught(monkeypatch):
    # A graph's guards would refuse the call, so this takes the way that has none.
    fault = (overlapping_sources, "share_memory", unbound(False))
    assert first_catch(monkeypatch, fault, check, FUNCTIONALIZE) is not None


@pytest.mark.parametrize("judge", [check_gradient, check_joint_gradient])
@pytest.mark.parametrize("name", GRADIENT_FAULTS)
def test_a_planted_fault_in_the_tape_is_caught(name, judge, monkeypatch):
    assert first_catch(monkeypatch, GRADIENT_FAULTS[name], judge, smooth=True) is not None


@pytest.mark.parametrize("name", MEMORY_FAULTS)
def test_planted_waste_is_caught(name, monkeypatch):
    assert first_catch(monkeypatch, MEMORY_FAULTS[name], check_memory, large=True) is not None


def test_a_failure_shrinks_to_a_script_that_runs(monkeypatch):
    fault = FAULTS["overlapping arguments are parted"]
    found = first_catch(monkeypatch, fault, check)
    plant(monkeypatch, fault)
    small = shrink(found, check)
    assert check(small).kind == "wrong"
    assert len(small.body) <= 2 < len(found.body)
    root = Path(__file__).parents[2]
    run = subprocess.run(
        [sys.executable, "-c", script(small)],
        env=os.environ | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "fuzz::" in run.stdout


def test_a_crash_fails_a_campaign_and_so_do_many_refusals():
    def raising(error):
        def prepare(fn, examples):
            raise error

        return campaign(Runner("broken", prepare), range(2))

    crashed = raising(opreg.ShapeError("the shapes differ, as it happens. Use others."))
    assert (crashed.kinds["crashed"], crashed.passed) == (2, False)
    refused = raising(opreg.CaptureError("this cannot be captured. Use another function."))
    assert (refused.kinds["refused"], refused.failures, refused.passed) == (2, [], False)
