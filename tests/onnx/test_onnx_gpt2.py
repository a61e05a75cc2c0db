"""The graphs of examples/gpt2 in onnxruntime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
from examples.gpt2.graphs import capture_forward, capture_step
from tests.onnx.models import FAILURES, Model, session_of

pytestmark = pytest.mark.peer


def test_distilgpt2_gives_its_logits_at_any_size(distilgpt2, tmp_path):
    path = tmp_path / "distilgpt2.onnx"
    opreg.onnx.export(capture_forward(distilgpt2), path)
    # The embedding is read twice, and stored once.
    assert path.stat().st_size < sum(w.nbytes for w in distilgpt2.weights.values()) + 1e6
    session = session_of(path)
    path.unlink()
    assert session.get_outputs()[0].shape == ["batch", "length", 50257]
    sentence = [464, 1266, 835, 284, 2193, 257, 3303, 318]
    for tokens in (np.array([sentence, sentence[::-1]]), np.array([sentence[:1]])):
        (logits,) = session.run(None, {"tokens": tokens})
        assert_allclose(logits, distilgpt2.forward(tokens), rtol=0, atol=1e-3)


def test_the_forward_pass_refuses_what_the_graph_does(tiny_gpt2):
    model = Model(capture_forward(tiny_gpt2))
    assert model(np.zeros((2, 0), np.int64))[0].shape == (2, 0, 11)
    for tokens in (np.zeros((1, 17), np.int64), np.array([[11]])):
        with pytest.raises(FAILURES):
            model(tokens)


def test_the_decode_step_hands_its_cache_on(tiny_gpt2):
    cache = theirs = tiny_gpt2.new_cache(4, batch=2)
    model = Model(capture_step(tiny_gpt2, cache))
    assert model.outputs == ["output", "cache.new"]
    for position, token in enumerate(np.array([[3, 1], [0, 10], [7, 7]])):
        logits, theirs = model(theirs, token, position)
        assert_allclose(logits, tiny_gpt2.step(cache, token, np.int64(position)), atol=1e-4)
        assert_allclose(theirs, cache, atol=1e-5)
