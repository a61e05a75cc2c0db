"""The GPT-2 example on distilgpt2's weights, against transformers."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import opreg
from examples.gpt2.graphs import capture_forward, capture_step, generate

pytestmark = pytest.mark.peer

ROOT = Path(__file__).parents[2]
PROMPT = "The best way to learn a language is"


@pytest.fixture(scope="module")
def reference():
    """By transformers: the prompt's tokens, 20 more, the logits for all of them, and the text."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    given = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        tokens = model.generate(**given, max_new_tokens=20, do_sample=False)
        logits = model(tokens).logits[0].numpy()
    tokens = tokens[0].tolist()
    return tokens[:-20], tokens[-20:], logits, tokenizer.decode(tokens)


def test_the_captured_step_gives_the_logits_and_tokens_of_transformers(distilgpt2, reference):
    prompt, continuation, logits, _ = reference
    cache = distilgpt2.new_cache(64)
    graph, seen = capture_step(distilgpt2, cache), []

    def step(*arguments):
        seen.append(graph(*arguments))
        return seen[-1]

    assert list(generate(step, cache, prompt, 20)) == continuation
    np.testing.assert_allclose(np.concatenate(seen), logits[:-1], rtol=0, atol=1e-3)


def test_the_forward_graph_gives_the_logits_of_transformers(distilgpt2, reference):
    prompt, continuation, logits, _ = reference
    got = capture_forward(distilgpt2)(np.array([prompt + continuation]))
    np.testing.assert_allclose(got[0], logits, rtol=0, atol=1e-3)


def test_a_step_does_not_copy_the_cache(distilgpt2):
    cache = distilgpt2.new_cache(1024)
    step, token = capture_step(distilgpt2, cache), np.array([464])
    assert step.copies() == []
    step(cache, token, np.int64(0))
    tracemalloc.start()
    try:
        step(cache, token, np.int64(1023))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cache[..., 1023, :].all()
    assert peak < 1_000_000 < cache[0, 0].nbytes


def test_the_command_line_continues_its_prompt(reference):
    command = [sys.executable, "-m", "examples.gpt2", PROMPT]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == reference[3] + "\n"
    assert "0 copies" in done.stderr


def test_a_saved_forward_graph_runs_at_other_shapes_in_a_new_process(distilgpt2, tmp_path):
    capture_forward(distilgpt2).save(tmp_path / "gpt2.opreg")
    rng = np.random.default_rng(0)
    batches = [rng.integers(0, 50257, shape) for shape in [(1, 1), (3, 5), (2, 17)]]
    np.savez(tmp_path / "tokens.npz", *batches)
    script = """
import sys, numpy as np, opreg, examples.gpt2.ops
graph = opreg.Graph.load(sys.argv[1] + "/gpt2.opreg")
np.savez(sys.argv[1] + "/logits.npz", *map(graph, np.load(sys.argv[1] + "/tokens.npz").values()))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)
    (tmp_path / "gpt2.opreg").unlink()
    with np.load(tmp_path / "logits.npz") as results:
        for tokens, logits in zip(batches, results.values(), strict=True):
            np.testing.assert_allclose(logits, distilgpt2.forward(tokens), 0, 1e-3, strict=True)


def test_it_runs_on_primitives_alone(distilgpt2, reference):
    prompt, continuation, logits, _ = reference
    cache = distilgpt2.new_cache(32)
    forward = opreg.decompose(capture_forward(distilgpt2))
    step = opreg.decompose(capture_step(distilgpt2, cache))
    assert {node.op for node in forward.nodes + step.nodes} <= set(opreg.primitives())
    got = forward(np.array([prompt + continuation]))
    np.testing.assert_allclose(got[0], logits, rtol=0, atol=1e-3)
    assert list(generate(step, cache, prompt, 3)) == continuation[:3]
