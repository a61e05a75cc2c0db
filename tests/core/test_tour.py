import subprocess
import sys
from pathlib import Path


def test_the_tour():
    # In a process of its own: other tests import the tour, and its ops can be defined only once.
    command = [sys.executable, "-m", "examples.tour"]
    out = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert out.count("tour::append.functional(") == 1
    assert out.count("tour.py:9") == 1 and "tour.py:40" in out
    assert "x.grad = Tensor([0.26894142, 0.5       , 0.73105858]" in out
    assert out.endswith("copies: []\n")
