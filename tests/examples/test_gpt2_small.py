"""The GPT-2 example on small random weights, against the same code on plain NumPy."""

from functools import partial

import numpy as np
import pytest

import opreg
from examples.gpt2 import ops
from examples.gpt2.graphs import capture_forward, capture_step, generate
from tests.backends.devices import Pure, installed
from tests.gpt2_models import random_gpt2


def tokens_of(shape):
    return np.random.default_rng(1).integers(0, 11, shape)


def test_one_forward_graph_serves_every_shape(tiny_gpt2):
    graph = capture_forward(tiny_gpt2)
    for shape in [(1, 1), (3, 5), (2, 16), (0, 4), (2, 0)]:
        tokens = tokens_of(shape)
        np.testing.assert_allclose(
            graph(tokens), tiny_gpt2.forward(tokens), 1e-5, 1e-5, strict=True
        )
    with pytest.raises(opreg.GuardError, match="length must be at most 16"):
        graph(tokens_of((1, 17)))


def test_steps_through_the_cache_equal_the_forward_pass(tiny_gpt2):
    tokens = tokens_of((3, 6))
    cache, eager_cache = tiny_gpt2.new_cache(8, batch=3), tiny_gpt2.new_cache(8, batch=3)
    step = capture_step(tiny_gpt2, cache)
    assert step.copies() == []
    assert [node.op for node in step.nodes].count(ops.write_cache.functional) == 2
    for position, want in enumerate(tiny_gpt2.forward(tokens).swapaxes(0, 1)):
        arguments = tokens[:, position], np.int64(position)
        np.testing.assert_allclose(step(cache, *arguments), want, 1e-4, 1e-4)
        tiny_gpt2.step(eager_cache, *arguments)
    np.testing.assert_allclose(cache, eager_cache, 1e-5, 1e-5)


def test_generate_takes_the_likeliest_token_each_time(tiny_gpt2):
    cache = tiny_gpt2.new_cache(8)
    tokens = [3, 1, 4, *generate(capture_step(tiny_gpt2, cache), cache, [3, 1, 4], 5)]
    assert tiny_gpt2.forward(np.array([tokens]))[0, 2:-1].argmax(-1).tolist() == tokens[3:]
    assert len(tokens) == 8


def test_gradients_of_the_weights_match_finite_differences():
    model, tokens, rng = random_gpt2(dtype=np.float64), tokens_of((2, 4)), np.random.default_rng(2)
    trained = model.map(lambda weight: opreg.tensor(weight, requires_grad=True))
    loss = np.sin(capture_forward(trained)(tokens)).sum()
    grads = opreg.grad(loss, list(trained.weights.values()))
    for weight, grad in zip(model.weights.values(), grads, strict=True):
        start, move, losses = weight.copy(), rng.normal(0, 1e-6, weight.shape), []
        for moved in (start + move, start - move, start):
            weight[...] = moved
            losses.append(np.sin(model.forward(tokens)).sum())
        assert (grad.numpy() * move).sum() == pytest.approx((losses[0] - losses[1]) / 2, 1e-4)


def test_it_runs_on_a_device_that_has_only_the_primitives(tiny_gpt2):
    tokens, cache = tokens_of((2, 3)), tiny_gpt2.new_cache(4, batch=2)
    with installed(Pure()):
        there = partial(opreg.tensor, device="pure")
        model, cache = tiny_gpt2.map(there), there(cache)
        step = opreg.capture(model.step)(cache, there(tokens[:, 0]), there(0))
        steps = [step(cache, there(tokens[:, i]), there(i)).numpy() for i in range(3)]
        whole = model.forward(there(tokens)).numpy()
    for logits in (whole, np.stack(steps, axis=1)):
        np.testing.assert_allclose(logits, tiny_gpt2.forward(tokens), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        (ops.layer_norm, [(2, 3, 4), (4,), (4,)], [1e-5]),
        (ops.gelu, [(2, 3)], []),
        (ops.write_cache, [(2, 3, 5, 4)] * 2 + [(2, 3, 4)] * 2, [np.array(1)]),
        (ops.attention, [(2, 3, 2, 4)] + [(2, 3, 5, 4)] * 2, [np.array([1, 2])]),
    ],
    ids=["layer_norm", "gelu", "write_cache", "attention"],
)
def test_each_op_passes_opcheck(op, shapes, rest):
    rng = np.random.default_rng(3)
    opreg.opcheck(op, (*[rng.normal(size=shape) for shape in shapes], *rest))
