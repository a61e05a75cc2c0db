"""Llamas on the kernels of examples/llm_kernels, against transformers' own."""

import collections
import contextlib
import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from examples.llm_kernels import generation
from examples.llm_kernels.generation import MODES, generate
from examples.llm_kernels.llama import IGNORED, Loss
from tests.examples.llm_cases import CUDA, ORACLES, TRITON, launches, using

pytestmark = pytest.mark.peer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a short story about a robot who learns to paint."]
PROMPTS = [[5, 17, 3, 42, 9], [60, 2]]


@pytest.fixture(scope="module", autouse=True)
def _private_torch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def small_llama(device="cpu"):
    """No size is a power of two, and the weights are large enough for positions to matter."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=61,
        hidden_size=36,
        intermediate_size=50,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        initializer_range=0.3,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model.to(device)


@contextlib.contextmanager
def op_calls(namespaces=("llm_kernels",)):
    """Counts the calls of each op, as PyTorch's profiler sees them."""
    counts = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield counts
    names = [event.name.partition("::") for event in profile.events()]
    counts.update(name for space, _, name in names if space in namespaces and name in ORACLES)


def calls_of_a_pass(model, **others):
    layers = model.config.num_hidden_layers
    return {
        "add_rms_norm": 2 * layers + 1,
        "rotary_embedding": layers,
        "silu_mul": layers,
        **others,
    }


def calls_of_a_step(model):
    return calls_of_a_pass(model, write_cache=model.config.num_hidden_layers, sample=1)


def ops_in(module):
    targets = [str(node.target).split(".") for node in module.graph.nodes]
    return collections.Counter(t[1] for t in targets if t[::2] == ["llm_kernels", "default"])


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(tokens), "eos_token_id": None, "do_sample": False}
    return model.generate(tokens, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def check_generation(model, prompts, count, mode, kernels, page_size):
    expected = [greedy(model, prompt, count) for prompt in prompts]
    steps, prepare = [], generation.prepare
    with pytest.MonkeyPatch.context() as patch, launches() as launched:
        patch.setattr(generation, "prepare", lambda *args: steps.append(prepare(*args)) or steps[0])
        assert generate(model, prompts, count, mode=mode, page_size=page_size) == expected
    each = calls_of_a_step(model)
    # The rotation and the cache write launch once for each tensor that they write.
    twice = ("rotary_embedding", "write_cache")
    in_triton = {op: n * count * (1 + (op in twice)) for op, n in each.items() if op in TRITON}
    assert launched == ({} if kernels == "cpu" else in_triton)
    with torch.no_grad(), op_calls() as calls:
        steps[0](*generation.first_inputs(model, prompts, count, page_size))
    assert calls == each
    if mode == "export":
        assert ops_in(steps[0]) == each


@pytest.mark.parametrize("kernels", ["cpu", "triton", CUDA])
@pytest.mark.parametrize("mode", MODES)
def test_a_small_llama_gives_the_original_s_tokens(mode, kernels):
    with using(kernels) as device:
        check_generation(small_llama(device).eval(), PROMPTS, 8, mode, kernels, page_size=3)


@pytest.mark.parametrize("mode", MODES[1:])
def test_sampling_draws_as_it_does_eagerly(mode):
    def drawn(mode, seed):
        rng = torch.Generator().manual_seed(seed)
        return generate(model, PROMPTS, 8, mode=mode, temperature=2.0, generator=rng)

    model = small_llama().eval()
    assert drawn(mode, 1) == drawn("eager", 1) != drawn("eager", 2)


def train(module, loss_of, batches):
    """The losses, and the first gradients. SGD, unlike Adam, shows a gradient's scale."""
    optimizer, losses, gradients = torch.optim.SGD(module.parameters(), lr=0.1), [], []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(*batch))
        losses[-1].backward()
        gradients = gradients or [weight.grad.clone() for weight in module.parameters()]
        optimizer.step()
    return torch.stack(losses).detach(), gradients


@pytest.mark.parametrize("kernels", ["cpu", "triton", CUDA])
@pytest.mark.parametrize("mode", MODES)
def test_a_small_llama_trains_with_the_original_s_losses(mode, kernels):
    with using(kernels) as device, launches() as launched:
        original = small_llama(device)
        tokens = torch.randint(61, (2, 2, 7), device=device)
        labels = tokens.masked_fill(tokens % 4 == 0, IGNORED)
        batches = [*zip(tokens, labels, strict=True)] * 3
        ours = Loss(copy.deepcopy(original))
        each = calls_of_a_pass(original, cross_entropy=1)
        if mode == "export":
            ours = torch.export.export(ours, batches[0]).module()
            assert ops_in(ours) == each
        run = torch.compile(ours, fullgraph=True) if mode == "compile" else ours
        losses, gradients = train(ours, run, batches)
    # In a compiled graph with gradients, an op that writes stands as its functional form.
    with op_calls(["llm_kernels", *["opreg_llm_kernels"] * (mode == "compile")]) as calls:
        run(*batches[0]).backward()
    expected = train(original, lambda x, y: original(x, labels=y).loss, batches)
    torch.testing.assert_close((losses, gradients), expected, rtol=1e-4, atol=1e-5)
    assert losses[-2] < losses[0] - 1
    each |= {"cross_entropy_backward": 1}
    assert calls == each
    in_triton = {op: n * len(batches) * (1 + (op == "rotary_embedding")) for op, n in each.items()}
    assert launched == ({} if kernels == "cpu" else in_triton)


@pytest.mark.parametrize("kernels", ["cpu", "triton", CUDA])
def test_a_small_llama_under_autocast(kernels):
    with using(kernels) as device:
        model, tokens = small_llama(device), torch.randint(61, (2, 7), device=device)
        with torch.autocast(device, torch.bfloat16):
            losses = Loss(model)(tokens, tokens), model(tokens, labels=tokens).loss
        ours, theirs = (torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
    torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
    assert all((a - b).norm() < 0.1 * b.norm() for a, b in zip(ours, theirs, strict=True))


@pytest.fixture(scope="module")
def smollm2():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), prompts


def test_smollm2_gives_the_original_s_tokens(smollm2):
    check_generation(*smollm2, 12, "eager", "cpu", page_size=16)


@pytest.mark.models
@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize("mode", MODES)
def test_smollm2_in_every_mode(smollm2, mode, kernels):
    with using(kernels):
        check_generation(*smollm2, 20, mode, kernels, page_size=16)


@pytest.mark.models
def test_the_command(smollm2):
    model, prompts = smollm2
    done = subprocess.run(
        [sys.executable, "-m", "examples.llm_kernels", QUESTIONS[0], "--tokens", "8"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answer = AutoTokenizer.from_pretrained(SMOLLM2).decode(greedy(model, prompts[0], 8))
    assert done.stdout == answer + "\n"


def test_bad_requests():
    model = small_llama()
    for prompts, count in (([], 1), ([[1], []], 1), ([[1]], 0)):
        with pytest.raises(ValueError, match="Give prompts that are not empty"):
            generate(model, prompts, count)
    with pytest.raises(ValueError, match="mode must be one of"):
        generate(model, PROMPTS, 1, mode="fast")
    model.config.hidden_act = "gelu"
    with pytest.raises(ValueError, match="need a Llama with SiLU"):
        generate(model, PROMPTS, 1)
