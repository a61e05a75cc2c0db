import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.peer


def test_a_graph_runs_on_worker_processes():
    command = [sys.executable, "-m", "examples.dask_cluster"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    summary, difference = done.stdout.splitlines()
    assert summary == "4 blocks on 2 workers gave (10000, 4)"
    assert float(difference.split()[-1]) < 1e-12
