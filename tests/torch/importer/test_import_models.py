"""Whole architectures, in small random configurations."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as t
from torch.export import Dim
from torch.utils._pytree import tree_map
from transformers.integrations.executorch import register_dynamic_cache_export_support

import opreg
from opreg.torch import from_exported
from tests.torch.importer.harness import Function, array, assert_close, decomposed, export
from tests.torch.importer.models import (
    IMAGES,
    TEXT,
    TRANSLATION,
    Inputs,
    export_model,
    largest_error,
)

pytestmark = pytest.mark.peer

BLOCKS = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=4, intermediate_size=24)
WORDS = dict(vocab_size=30, use_cache=False, pad_token_id=0, bos_token_id=1, eos_token_id=2)
SQUARES = Inputs(lambda b, n: {"pixel_values": torch.randn(b, 3, 32, 32)}, {"pixel_values": (0,)})
SPEECH = Inputs(
    lambda b, n: {
        "input_features": torch.randn(b, 8, 20),
        "decoder_input_ids": torch.randint(3, 30, (b, n)),
    },
    {"input_features": (0,), "decoder_input_ids": (0, 1)},
)
WHISPER = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
MODELS = {
    "gpt2": (t.GPT2LMHeadModel, TEXT, dict(n_embd=16, n_layer=2, n_head=2, **WORDS)),
    "bert": (t.BertModel, TEXT, {**BLOCKS, **WORDS}),
    "llama": (t.LlamaForCausalLM, TEXT, dict(num_key_value_heads=2, **BLOCKS, **WORDS)),
    "resnet": (
        t.ResNetForImageClassification,
        IMAGES,
        dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]),
    ),
    "t5": (
        t.T5ForConditionalGeneration,
        TRANSLATION,
        dict(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, **WORDS),
    ),
    "vit": (t.ViTModel, SQUARES, dict(image_size=32, patch_size=8, **BLOCKS)),
    "whisper": (
        t.WhisperModel,
        SPEECH,
        dict(d_model=16, num_mel_bins=8, max_source_positions=10, **WHISPER, **WORDS),
    ),
    "mixtral": (
        t.MixtralForCausalLM,
        TEXT,
        dict(num_key_value_heads=1, num_local_experts=9, **BLOCKS, **WORDS),
    ),
    "mobilenet": (t.MobileNetV2Model, SQUARES, dict(depth_multiplier=0.1, output_stride=8)),
}


@functools.cache
def exported(name, dtype=torch.float32):
    kind, inputs, options = MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**options))
    with torch.no_grad():  # Fresh biases and statistics are 0 and 1, which would hide faults.
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor += torch.rand_like(tensor) if "var" in key else torch.randn_like(tensor) / 9
    return model.to(dtype), inputs, export_model(model, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_agrees_at_other_shapes_whole_and_decomposed(name):
    model, inputs, program = exported(name)
    graph = from_exported(program)
    graph.verify()
    for each in (graph, decomposed(graph)):
        for shape in ((3, 9), (1, 4)):
            assert largest_error(each, model, inputs.make(*shape)) < 1e-4


@pytest.mark.parametrize("name", ["bert", "llama", "resnet", "mixtral"])
def test_agrees_after_pytorchs_decompositions(name):
    model, inputs, program = exported(name)
    graph = from_exported(program.run_decompositions())
    for each in (graph, decomposed(graph)):
        assert largest_error(each, model, inputs.make(3, 9)) < 1e-4


def test_a_saved_model_gives_its_named_results_without_transformers(tmp_path):
    model, _, program = exported("gpt2")
    from_exported(program).save(tmp_path / "model.opreg")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "import numpy as np, opreg\n"
        "graph, ids = opreg.Graph.load(sys.argv[1] + '/model.opreg'), np.array([[5, 6, 7]])\n"
        "result = graph(input_ids=ids, attention_mask=np.ones_like(ids))\n"
        "np.save(sys.argv[1] + '/logits.npy', result.logits)\n"
    )
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=root)
    assert_close(np.load(tmp_path / "logits.npy"), model(torch.tensor([[5, 6, 7]])).logits)


def test_a_cache_of_transformers_goes_in_and_out_as_lists():
    register_dynamic_cache_export_support()
    model, ids = exported("llama")[0], torch.randint(3, 30, (3, 9))

    def cache_of(tokens):
        with torch.no_grad():
            return model(tokens, use_cache=True).past_key_values

    def lists(cache):
        return [[getattr(each, part) for each in cache.layers] for part in ("keys", "values")]

    step = Function(lambda new, past: model(new, past_key_values=past, use_cache=True))
    step.model = model
    layers = [{0: Dim.AUTO, 2: Dim.AUTO}] * 2
    given, sizes = (ids[:2, 3:5].clone(), cache_of(ids[:2, :3])), ([Dim.AUTO] * 2, [layers] * 2)
    graph = from_exported(export(step, *given, dynamic=sizes))
    past = tree_map(array, lists(cache_of(ids[:, :5])))
    for each in (graph, decomposed(graph)):
        result = each(array(ids[:, 5:]), past)
        assert_close(result.logits, model(ids).logits[:, 5:], 1e-4)
        assert_close(result.past_key_values, lists(cache_of(ids)), 1e-4)


def test_bfloat16_stays_bfloat16():
    model, inputs, program = exported("llama", torch.bfloat16)
    graph = from_exported(program)
    assert "bfloat16" in {parameter.dtype.name for parameter in graph.parameters}
    for each in (graph, decomposed(graph)):
        assert largest_error(each, model, inputs.make(3, 9)) < 0.1


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("gpt2", {"linear": 9, "attention": 2, "layer_norm": 5}),
        ("mixtral", {"grouped_linear": 4, "attention": 2}),
        ("resnet", {"convolution": 11, "batch_norm": 11, "max_pool": 1}),
    ],
)
def test_a_vendor_can_keep_the_layers(name, layers):
    model, inputs, program = exported(name)
    graph = opreg.decompose(from_exported(program), keep=[f"opreg::{layer}" for layer in layers])
    kept = [node.op.name for node in graph.nodes if node.op not in opreg.primitives()]
    assert {layer[7:]: kept.count(layer) for layer in kept} == layers
    assert largest_error(graph, model, inputs.make(3, 9)) < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "resnet", "mixtral"])
@pytest.mark.parametrize("lower", [lambda graph: graph, decomposed], ids=["whole", "decomposed"])
def test_gradients_of_the_parameters(name, lower):
    model, inputs, program = exported(name)
    graph, kwargs = lower(from_exported(program)), inputs.make(3, 5)
    theirs = list(model.parameters())
    ours = graph.parameters[: len(theirs)]
    for parameter in ours:
        parameter.requires_grad = True
    logits = graph(**{key: array(tensor) for key, tensor in kwargs.items()}).logits
    got = opreg.grad([np.sin(logits).sum()], ours)
    want = torch.autograd.grad(model(**kwargs).logits.sin().sum(), theirs)
    assert_close([grad.numpy() for grad in got], want, 1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        lambda: torch.nn.LSTM(4, 3, bias=False, batch_first=True, proj_size=2),
        lambda: torch.nn.GRU(4, 3, batch_first=True, bidirectional=True),
        lambda: torch.nn.RNN(4, 3, 2, "relu", batch_first=True),
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
    ids=["lstm", "projected", "gru", "rnn", "encoder"],
)
def test_modules_of_torch_nn(make):
    model = make().eval()
    graph = from_exported(export(model, torch.randn(2, 3, 4), dynamic=[{0: Dim.DYNAMIC}]))
    x = torch.randn(5, 3, 4)
    for each in (graph, decomposed(graph)):
        assert_close(each(array(x)), model(x))
