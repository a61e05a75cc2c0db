"""A Llama of transformers, run with the kernels. Nothing here imports opreg."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import add_rms_norm, cross_entropy, rotary_embedding, sample, silu_mul, write_cache

IGNORED = -100

# Takes a layer's number, then its query, key and value as [batch, length, heads, head_size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    by_head = [x.transpose(1, 2) for x in (query, key, value)]
    attend = nn.functional.scaled_dot_product_attention
    return attend(*by_head, enable_gqa=True, **options).transpose(1, 2)


class Llama(nn.Module):
    """Shares the weights of a `LlamaForCausalLM`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        config = original.config
        if config.model_type != "llama" or config.hidden_act != "silu" or config.attention_dropout:
            raise ValueError("The kernels need a Llama with SiLU and no attention dropout.")
        self.model, self.head = original.model, original.lm_head
        self.eps, self.head_size = config.rms_norm_eps, config.head_dim

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.model.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        # transformers repeats each angle for the second half of a head.
        angles = self.model.rotary_emb(x, positions)
        cos, sin = (table.flatten(0, 1)[:, : self.head_size // 2] for table in angles)
        for number, layer in enumerate(self.model.layers):
            attn, mlp = layer.self_attn, layer.mlp
            add_rms_norm(x, residual, layer.input_layernorm.weight, self.eps)
            query, key, value = (
                project(x).unflatten(-1, (-1, self.head_size))
                for project in (attn.q_proj, attn.k_proj, attn.v_proj)
            )
            rotary_embedding(*(y.view(-1, *y.shape[2:]) for y in (query, key)), cos, sin)
            x = attn.o_proj(attend(number, query, key, value).flatten(2))
            add_rms_norm(x, residual, layer.post_attention_layernorm.weight, self.eps)
            x = mlp.down_proj(silu_mul(mlp.gate_proj(x), mlp.up_proj(x)))
        add_rms_norm(x, residual, self.model.norm.weight, self.eps)
        return x


class Loss(Llama):
    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of predicting each label from the tokens before it, but for `IGNORED`."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        x = self.hidden_states(tokens, positions, lambda _, *qkv: attention(*qkv, is_causal=True))
        target = labels[:, 1:].flatten()
        losses, _ = cross_entropy(self.head(x[:, :-1]).flatten(0, 1), target, IGNORED)
        return losses.sum() / (target != IGNORED).sum()


class Step(Llama):
    """Reads some tokens of each sequence into the cache, and chooses the next."""

    def __init__(
        self, original: Any, temperature: float = 0.0, generator: torch.Generator | None = None
    ) -> None:
        super().__init__(original)
        self.temperature, self.generator = temperature, generator

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        page_table: Tensor,
        key_caches: list[Tensor],
        value_caches: list[Tensor],
    ) -> Tensor:
        """`page_table` lists the pages of each sequence. Padding has a negative position."""
        page_size = key_caches[0].shape[1]
        is_padding, positions = positions < 0, positions.clamp(min=0)
        slots = page_table.gather(1, positions // page_size) * page_size + positions % page_size
        slots = slots.masked_fill(is_padding, -1).flatten()
        cached = torch.arange(page_table.shape[1] * page_size, device=tokens.device)
        visible = cached <= positions[:, None, :, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            caches = key_caches[layer], value_caches[layer]
            write_cache(*caches, key.flatten(0, 1), value.flatten(0, 1), slots)
            keys, values = (cache[page_table].flatten(1, 2) for cache in caches)
            return attention(query, keys, values, attn_mask=visible)

        x = self.hidden_states(tokens, positions, attend)
        return sample(self.head(x[:, -1]), self.temperature, self.generator)
