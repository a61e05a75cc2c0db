"""Random programs of views, writes and custom ops, as modules. `make fuzz` runs many more."""

import pytest

import opreg
from opreg.torch import _in_place
from tests.fuzz.programs import campaign
from tests.torch import module_programs as modules

pytestmark = pytest.mark.peer


def assert_passes(tally):
    assert not tally.failures and tally.refused <= 0.05, str(tally)


@pytest.mark.parametrize("at", range(len(modules.RUNNERS)), ids=[r.name for r in modules.RUNNERS])
def test_they_give_what_numpy_gives(at):
    assert_passes(campaign(modules.RUNNERS[at], range(50 * at, 50 * at + 50)))


def test_their_results_share_memory_as_numpys_do():
    assert_passes(campaign(modules.NO_PARAMETERS, range(400, 450), modules.check_sharing))


@pytest.mark.parametrize("options", [{"dynamic": True}, {"lower": opreg.decompose}])
def test_their_gradients_agree_with_finite_differences(options):
    judge = modules.gradient_check(**options)
    assert_passes(campaign(modules.NO_PARAMETERS, range(500, 540), judge, smooth=True))


def test_a_write_through_a_reversed_copy_is_caught(monkeypatch):
    monkeypatch.setattr(_in_place, "can_write_through", lambda step: True)
    assert any(campaign(modules.MODULE, [seed]).kinds["wrong"] for seed in range(100))
