"""GPT-2 itself. This is plain NumPy, and runs as it is on arrays, on Tensors and under capture."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .ops import attention, gelu, layer_norm, write_cache


@dataclasses.dataclass(frozen=True)
class GPT2:
    weights: Mapping[str, Any] = dataclasses.field(repr=False)  # By the checkpoint's names.
    layers: int
    heads: int
    eps: float = 1e-5

    @property
    def max_length(self):
        return self.weights["wpe.weight"].shape[0]

    def map(self, convert):
        """The same model with `convert(weight)` for each weight."""
        weights = {name: convert(weight) for name, weight in self.weights.items()}
        return dataclasses.replace(self, weights=weights)

    def new_cache(self, length, batch=1):
        """Room for the keys and values of `length` tokens, in every layer."""
        table = self.weights["wte.weight"]
        size = table.shape[1] // self.heads
        return np.zeros((self.layers, 2, batch, self.heads, length, size), table.dtype)

    def forward(self, tokens):
        """The logits (batch, length, vocabulary) for whole sequences (batch, length)."""
        positions = tokens.__array_namespace__().arange(tokens.shape[1], device=tokens.device)
        return self._logits(tokens, positions, lambda layer, key, value: (key, value))

    def step(self, cache, token, position):
        """The logits (batch, vocabulary) after one more token (batch,), which joins the cache."""

        def remember(layer, key, value):
            keys, values = cache[layer]
            write_cache(keys, values, key[:, :, 0], value[:, :, 0], position)
            return keys, values

        return self._logits(token[:, None], position[None], remember)[:, 0]

    def _logits(self, tokens, positions, remember):
        embedding = self.weights["wte.weight"]
        x = embedding[tokens] + self.weights["wpe.weight"][positions]
        batch, length, width = x.shape
        for layer in range(self.layers):
            name = f"h.{layer}"
            mixed = self._dense(f"{name}.attn.c_attn", self._norm(f"{name}.ln_1", x))
            mixed = mixed.reshape(batch, length, 3, self.heads, width // self.heads)
            query, key, value = mixed.transpose(2, 0, 3, 1, 4)
            heard = attention(query, *remember(layer, key, value), positions)
            x = x + self._dense(f"{name}.attn.c_proj", heard.swapaxes(1, 2).reshape(x.shape))
            hidden = gelu(self._dense(f"{name}.mlp.c_fc", self._norm(f"{name}.ln_2", x)))
            x = x + self._dense(f"{name}.mlp.c_proj", hidden)
        return self._norm("ln_f", x) @ embedding.T

    def _dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name, x):
        return layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], self.eps)
