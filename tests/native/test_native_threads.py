"""When a native kernel lets go of the GIL."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.peer

PATIENCE = 60.0  # Seconds. Only a failing test waits for them.


@contextlib.contextmanager
def answered(flags):
    """A thread answers `meet`, which it can only do while the kernel does not hold the GIL."""
    done = threading.Event()

    def answer():
        while not done.wait(0.001):
            if flags[0]:
                flags[1] = 1

    thread = threading.Thread(target=answer)
    thread.start()
    try:
        yield flags
    finally:
        done.set()
        thread.join()


def after_quick_calls(op):
    for _ in range(100):
        op(np.zeros(2, np.int32), 0)
    return op


def test_large_tensors_let_go(probe):
    with answered(np.zeros(1 << 16, np.int32)) as flags:
        assert after_quick_calls(probe.meet)(flags, PATIENCE)


def test_the_flag_lets_go(probe):
    with answered(np.zeros(2, np.int32)) as flags:
        assert after_quick_calls(probe.meet_flagged)(flags, PATIENCE)


def test_a_kernel_that_was_slow_on_small_tensors_lets_go(probe):
    after_quick_calls(probe.meet)(np.zeros(2, np.int32), 0.03)
    with answered(np.zeros(2, np.int32)) as flags:
        assert probe.meet(flags, PATIENCE)


def test_eight_threads_get_their_own_results(probe):
    def work(seed):
        rng, counter = np.random.default_rng(seed), np.array(0)
        for size in rng.choice([0, 5, 70_000, *range(100, 110)], 60):
            x = rng.normal(size=size)
            np.testing.assert_array_equal(probe.positives(counter, x), x[x > 0])
        return int(counter)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [60] * 8


def test_the_process_can_exit_while_a_daemon_thread_is_in_a_kernel(probe):
    library = probe.meet.kernel("CPU").location.rpartition(" in ")[2]
    program = f"""
import threading, time, numpy as np, opreg
opreg.load_plugin({library!r})
def spin(op=opreg.ops.probe.positives, x=np.ones(100_000)):
    while True:
        op(np.array(0), x)
for _ in range(4):
    threading.Thread(target=spin, daemon=True).start()
time.sleep(0.1)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
