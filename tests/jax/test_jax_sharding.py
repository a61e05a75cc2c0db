"""Runs the cases of `on_four_devices.py`, all in one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jax import on_four_devices

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def outcomes():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-m", on_four_devices.__name__], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", on_four_devices.CASES)
def test_sharding(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]
