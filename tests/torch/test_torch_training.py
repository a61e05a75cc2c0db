"""A transformers model with its norm swapped for an op trains as the original does."""

import copy

import numpy as np
import pytest
import torch
import transformers

import opreg
import opreg.torch

pytestmark = pytest.mark.peer

CALLS = []


@opreg.custom_op("training::rms_norm(Tensor x, Tensor weight, float eps) -> Tensor")
def rms_norm(x, weight, eps):
    CALLS.append(x.shape)
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


@rms_norm.impl("Abstract")
def _(x, weight, eps):
    return np.empty_like(x)


@rms_norm.impl("Autograd", saves=["x", "weight"])
def _(ctx, grad):
    x, weight = ctx.inputs.x, ctx.inputs.weight
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + ctx.inputs.eps)
    unit, pull = x * scale, grad * weight
    grad_x = scale * (pull - unit * np.mean(pull * unit, axis=-1, keepdims=True))
    return grad_x, np.sum(grad * unit, axis=(0, 1))


class Norm(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.weight, self.eps = original.weight, original.variance_epsilon

    def forward(self, x):
        return rms_norm(x, self.weight, self.eps)


def losses(model, run, tokens):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    found = []
    for _ in range(5):
        loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def test_llama_trains_under_inductor_with_the_original_losses():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    original = transformers.LlamaForCausalLM(config)
    swapped = copy.deepcopy(original)
    for name, module in list(swapped.named_modules()):
        if type(module).__name__ == "LlamaRMSNorm":
            swapped.set_submodule(name, Norm(module))
    tokens = torch.randint(32, (2, 8))

    expected = losses(original, original, tokens)
    actual = losses(swapped, torch.compile(swapped, fullgraph=True), tokens)

    assert expected[-1] < 0.9 * expected[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert CALLS == [(2, 8, 16)] * 3 * 5
    torch.testing.assert_close(swapped.state_dict(), original.state_dict(), rtol=1e-3, atol=1e-4)
