"""Ops on DTensors, over two gloo processes on loopback. The cases are in sharded_cases.py."""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bridges.ops import ROWS

pytestmark = pytest.mark.peer

WAYS = pytest.mark.parametrize("way", ["eager", "aot_eager"])


class Ranks:
    """One pair serves all the tests. After a failure it may be out of step, and is replaced."""

    def __init__(self, folders):
        self.folders, self.process, self.pipes = folders, None, []

    def start(self):
        self.pipes, theirs = zip(*[multiprocessing.Pipe() for _ in range(2)], strict=True)
        descriptors, store = (
            [pipe.fileno() for pipe in theirs],
            self.folders.mktemp("gloo") / "store",
        )
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.torch.sharded_cases", store, *map(str, descriptors)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"},
            pass_fds=descriptors,
            start_new_session=True,
        )
        for pipe in theirs:
            pipe.close()

    def stop(self):
        if self.process is not None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def __call__(self, name, *args):
        if self.process is None:
            self.start()
        waiting = list(self.pipes)
        try:
            for pipe in waiting:
                pipe.send((name, args))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, timeout=300)
                assert ready, "a rank did not answer"
                for pipe in ready:
                    waiting.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.mark.parametrize("way", ["eager", "aot_eager", "inductor"])
def test_a_norm_and_an_attention_need_no_collective(ranks, way):
    ranks("batch_and_heads", way)


@pytest.mark.parametrize("way", ["eager", "inductor"])
def test_an_axis_in_brackets_is_gathered(ranks, way):
    ranks("an_axis_in_brackets", way)


@WAYS
@pytest.mark.parametrize(
    "case",
    [
        "placements_of_all_kinds",
        "lists_keywords_and_numbers",
        "writes",
        "backwards_that_need_the_whole",
        "a_traced_composite",
        "an_effect_runs_whole_and_the_ranks_agree",
    ],
)
def test_eagerly_and_compiled(ranks, case, way):
    ranks(case, way)


@pytest.mark.parametrize(
    "case",
    [
        "operands_that_differ",
        "an_empty_shard_with_no_abstract_impl",
        "meshes",
        "dynamic_sizes",
        "a_backward_that_writes",
        "second_derivatives",
        "under_torch_func",
        "a_users_rule_wins",
        "refusals",
    ],
)
def test_once(ranks, case):
    ranks(case)


@pytest.mark.parametrize(
    ("name", "way"),
    # The cases above compile ops with `axes`.
    [(row.name, "eager") for row in ROWS] + [(r.name, "aot_eager") for r in ROWS if not r.op._axes],
)
def test_each_row_of_the_table(ranks, name, way):
    ranks("table_row", name, way)
