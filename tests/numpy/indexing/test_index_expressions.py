"""The seeded, quick run of the random index expressions."""

from collections import Counter

import pytest

from opreg.numpy import _index_keys
from tests.fuzz.index_expressions import KINDS, STATEMENTS, Case, run

SEEDS = {
    "eager": 500,
    "watched": 500,
    "abstract": 500,
    "gradient": 300,
    "captured": 400,
    "decomposed": 150,
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SEEDS)
def test_random_index_expressions_equal_numpy(way):
    outcomes = run(range(SEEDS[way]), way)
    assert outcomes["equal"] > 0.6 * outcomes.total()
    assert outcomes["refused"] < 0.05 * outcomes.total()


def test_the_shortest_run_holds_every_kind_of_index_and_statement():
    cases = [Case(seed) for seed in range(min(SEEDS.values()))]
    assert set(Counter(kind for case in cases for kind in case.kinds)) == set(KINDS)
    assert {case.statement for case in cases} == set(STATEMENTS)


def test_it_notices_picked_axes_in_the_wrong_place(monkeypatch):
    split = _index_keys._split

    def ignoring_integers(x, items, skipped):
        if items and type(items[0]) is int:
            x, items = x[items[0], ...], items[1:]
        return split(x, items, skipped)

    monkeypatch.setattr(_index_keys, "_split", ignoring_integers)
    with pytest.raises(AssertionError):
        run(range(5000), "watched")
