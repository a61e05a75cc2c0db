import runpy
from pathlib import Path


def test_the_tour(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tour.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.count("tour::append.functional(") == 1
    assert out.count("tour.py:9") == 1 and "tour.py:40" in out
    assert "x.grad = Tensor([0.26894142, 0.5       , 0.73105858]" in out
    assert out.endswith("copies: []\n")
