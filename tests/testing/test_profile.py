import contextvars
import json
import time

import numpy as np
import pytest

import opreg
from tests.backends.devices import Pure, installed


@opreg.custom_op("prof::nap(Tensor x) -> Tensor")
def nap(x):
    time.sleep(0.002)
    return x + 1


nap.impl_abstract(lambda x: np.empty_like(x))
nap.impl("CPU", when=lambda x: x.size == 2)(lambda x: x + 1)


def test_calls_and_time_for_each_kernel():
    with opreg.profile() as run:
        for size in (1, 1, 2):
            nap(opreg.tensor(np.ones(size))) * 2
        opreg.capture(lambda x: nap(x))(np.ones(1))
    nap(np.ones(1))
    assert {(row.op, row.kernel): row.calls for row in run.rows if "nap" in row.op} == {
        ("prof::nap", "CPU test_profile.py:12"): 2,
        ("prof::nap", "CPU test_profile.py:19"): 1,
        ("prof::nap", "traced"): 1,
    }
    assert next(row for row in run.rows if row.kernel.endswith(":12")).seconds >= 0.004
    assert str(run).splitlines()[0].split() == ["op", "kernel", "calls", "ms", "us/call", "share"]
    assert ["opreg::multiply", "CPU", "3"] in [line.split()[:3] for line in str(run).splitlines()]


def test_a_failing_call_is_counted_and_raises_as_it_is():
    with opreg.profile() as run, pytest.raises(opreg.ShapeError):
        opreg.tensor([1, 2]) + np.ones(3)
    assert [row.calls for row in run.rows if row.op == "opreg::add"] == [1]


@pytest.mark.filterwarnings("ignore:.*CPU")
def test_fallbacks_and_transfers_reach_the_table_and_the_trace(tmp_path):
    with installed(Pure(), cpu_fallback=True):
        with opreg.profile() as run:
            x = opreg.tensor(np.ones(4)).to("pure")
            nap(x)
            later = contextvars.copy_context()
        later.run(x.numpy)
    assert run.fallbacks == {"prof::nap": 1}
    assert [(t.kind, t.nbytes) for t in run.transfers] == [
        *[("upload", 32), ("download", 32), ("upload", 32)]
    ]
    lines = [line.split() for line in str(run).splitlines()]
    assert ["prof::nap", "1"] in lines and ["upload", "pure:0", "2", "64"] in lines
    run.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (call,) = [event for event in events if event["name"] == "prof::nap"]
    (fallback,) = [event for event in events if event["name"] == "fallback"]
    assert call["ph"] == "X" and call["args"] == {"kernel": "CPU fallback"}
    assert call["ts"] <= fallback["ts"] <= call["ts"] + call["dur"] and call["dur"] >= 2000


def test_an_empty_profile():
    with opreg.profile() as run:
        pass
    assert run.rows == [] and len(str(run).splitlines()) == 1
