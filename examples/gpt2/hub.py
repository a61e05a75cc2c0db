"""Fetches a GPT-2 checkpoint from the Hugging Face Hub, or reads it from a folder."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from .model import GPT2

DEFAULT = "distilbert/distilgpt2"


def _fetch(name, file):
    return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)


def load_model(name=DEFAULT):
    config = json.loads(Path(_fetch(name, "config.json")).read_text(encoding="utf-8"))
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{name} is not a GPT-2 model. Try {DEFAULT}.")
    weights = {
        key.removeprefix("transformer."): weight
        for key, weight in load_file(_fetch(name, "model.safetensors")).items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # Stored masks, not weights.
    }
    return GPT2(weights, config["n_layer"], config["n_head"], config["layer_norm_epsilon"])


def load_tokenizer(name=DEFAULT):
    return Tokenizer.from_file(_fetch(name, "tokenizer.json"))
