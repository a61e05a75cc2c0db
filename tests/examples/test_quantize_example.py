"""examples/quantize, from training to onnxruntime."""

import runpy
import sys

import numpy as np
import onnx
import pytest

import opreg
from examples.quantize import story
from examples.quantize.network import load_data
from tests.onnx.models import session_of

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    path, steps = tmp_path_factory.mktemp("quantize") / "digits.onnx", {}
    return story.run(path, steps.__setitem__), path, steps


def test_the_export_gives_the_very_outputs_of_the_graph(told):
    graph, path, _ = told
    session, (images, _) = session_of(path), load_data()[1]
    for batch in (images, images[:1]):
        with opreg.no_grad():
            want = np.asarray(graph(batch))
        np.testing.assert_array_equal(session.run(None, {"images": batch})[0], want, strict=True)


def test_fine_tuning_wins_back_what_quantization_lost(told):
    steps = told[2]
    assert list(steps)[1] == "3 layers rewritten to 3 bits"
    trained, rewritten, tuned, *later = steps.values()
    assert trained > 0.95
    assert tuned > max(rewritten + 0.05, 0.85)
    assert later[0] == pytest.approx(tuned, abs=0.01)
    assert later == [later[0]] * 3


def test_the_chip_gets_primitives_one_leaf_and_small_integer_weights(told):
    graph, path, _ = told
    others = [node.op.name for node in graph.nodes if node.op not in opreg.primitives()]
    assert others == ["chip::prelu"]
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path).graph
    assert [(node.domain, node.op_type) for node in model.node if node.domain] == [
        ("chip", "prelu")
    ]
    assert [port.name for port in (*model.input, *model.output)] == ["images", "output"]
    arrays = map(onnx.numpy_helper.to_array, model.initializer)
    weights = [array for array in arrays if array.size > 32]
    assert [(array.dtype, abs(array).max()) for array in weights] == [(np.int8, 3)] * 3


def test_the_command_line_prints_each_accuracy(tmp_path, monkeypatch, capsys, told):
    monkeypatch.setattr(sys, "argv", ["quantize", str(tmp_path / "mine.onnx")])
    runpy.run_module("examples.quantize", run_name="__main__")
    lines = [f"{accuracy:6.1%}  {step}" for step, accuracy in told[2].items()]
    assert capsys.readouterr().out.splitlines() == lines
    assert (tmp_path / "mine.onnx").read_bytes() == told[1].read_bytes()
