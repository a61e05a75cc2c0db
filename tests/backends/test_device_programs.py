"""The random programs, gradients included, on devices. `make fuzz` runs many more."""

import pytest

from opreg._backends import opaque, writes
from tests.fuzz import devices
from tests.fuzz.programs import Tally, campaign


@pytest.mark.slow
@pytest.mark.parametrize("device", ["pure", "thrifty", "cuda"])
def test_none_is_wrong_and_few_are_refused(device):
    total = Tally(device)
    with devices.devices():
        for i, way in enumerate((*devices.WAYS, "compile")):
            for tally in devices.campaigns(device, way, range(30 * i, 30 * i + 30)):
                assert not tally.failures, str(tally)
                total.kinds += tally.kinds
    assert total.passed and total.kinds["right"] > 0.7 * total.count, total.kinds


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(opaque, "_lay_out", lambda *args: None), (writes, "bump_version", lambda *args: None)],
    ids=["every result is in C order", "a write leaves views stale"],
)
def test_a_planted_fault_is_caught(monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    runner = devices.OnDevice("pure", "eager")
    with devices.devices():
        tallies = (campaign(runner, [seed], devices.check_on_device) for seed in range(100, 400))
        assert any(tally.kinds["wrong"] for tally in tallies)
