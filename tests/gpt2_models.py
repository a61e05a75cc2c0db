"""A GPT-2 small enough for any test. tests/conftest.py has fixtures for it and for the real one."""

import numpy as np

from examples.gpt2.model import GPT2


def random_gpt2(layers=2, heads=2, width=8, vocabulary=11, max_length=16, dtype=np.float32):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (max_length, width)}
    parts = {"ln_f": (width,)}
    for layer in range(layers):
        parts |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    return GPT2(weights, layers, heads)
