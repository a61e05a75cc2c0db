"""Seeded programs over Python state: see tests/fuzz/python_state.py."""

import gc

import numpy as np
import pytest

import opreg
from opreg._compile import live
from opreg._compile.side_effects import SideEffects
from opreg._pystate.guards import Guards
from opreg._pystate.watch import Watch
from tests.fuzz import python_state
from tests.fuzz.python_state import HOMES, KINDS, ROUTES, WRITERS, campaign


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.slow)], ids=str
)
def test_no_program_is_wrong(seeds):
    verdicts, features, faults = campaign(seeds)
    assert not faults, faults[0]
    assert verdicts["right"] > 0.85 * len(seeds)
    assert set(features) == {*HOMES, *KINDS, *ROUTES, *WRITERS, "a mode", "a local"}


@pytest.mark.parametrize(
    ("holder", "name", "fault"),
    [
        (Guards, "failure", lambda self: None),
        (Watch, "undo", lambda self: None),
        (live.LiveCapture, "reason_to_rerun", lambda self: None),
        (SideEffects, "hand_over", lambda self, values: None),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, holder, name, fault):
    monkeypatch.setattr(holder, name, fault)
    assert any(python_state.campaign([seed])[2] for seed in range(200))


def test_no_new_object_gets_the_id_of_a_container_among_the_arguments(monkeypatch):
    """A collection empties Python's free lists, so a list can get the memory of a dead tuple."""
    run, taken = SideEffects.run, []

    def then_allocate(effects, *call):
        result = run(effects, *call)
        gc.collect()
        made = [[] for _ in range(100_000)]
        taken.append(sum(id(each) in effects.originals for each in made))
        return result

    monkeypatch.setattr(SideEffects, "run", then_allocate)
    assert opreg.compile(lambda x: x * 2)(np.ones(1)) == 2
    assert taken == [0]
