"""Generation for a batch of prompts, with a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .llama import Step

MODES = ("eager", "compile", "export")


def first_inputs(model: Any, prompts: list[list[int]], count: int, page_size: int) -> list[Any]:
    """The arguments of the step that reads the prompts, with pages for `count` more tokens."""
    if not (prompts and all(prompts)) or count < 1 or page_size < 1:
        raise ValueError("Give prompts that are not empty, and a count and page size of 1 or more.")
    config, batch, longest = model.config, len(prompts), max(map(len, prompts))
    pages = -(-(longest + count) // page_size)
    shape = batch * pages, page_size, config.num_key_value_heads, config.head_dim
    with torch.device(model.device):
        # Padding goes on the left, so that each sequence's last token is in the last column.
        tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        positions = torch.stack([torch.arange(len(p) - longest, len(p)) for p in prompts])
        # The sequences take pages in turn, as they would from a server's pool.
        page_table = torch.arange(batch * pages).view(pages, batch).T.contiguous()
        keys, values = (
            [torch.zeros(shape, dtype=model.dtype) for _ in range(config.num_hidden_layers)]
            for _ in range(2)
        )
    return [tokens, positions, page_table, keys, values]


def prepare(step: Step, mode: str, inputs: list[Any]) -> Callable[..., Tensor]:
    """The step as it is, under Inductor, or exported once for any number of tokens."""
    if mode == "eager":
        return step
    if mode == "compile":
        return torch.compile(step, fullgraph=True)
    if mode != "export":
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    # An example of length 1 would fix that length.
    tokens, positions = (x[:, -1:].repeat(1, 2) for x in inputs[:2])
    sizes = torch.export.ShapesCollection()
    sizes[tokens] = sizes[positions] = {1: torch.export.Dim("length", min=1)}
    example = tokens, positions, *inputs[2:]
    return torch.export.export(step, example, dynamic_shapes=sizes).module()


@torch.no_grad()
def generate(
    model: Any,
    prompts: list[list[int]],
    count: int,
    *,
    mode: str = "eager",
    temperature: float = 0.0,
    generator: torch.Generator | None = None,
    page_size: int = 16,
) -> list[list[int]]:
    """The next `count` tokens of each prompt, by a `LlamaForCausalLM`'s weights."""
    inputs = first_inputs(model, prompts, count, page_size)
    step = prepare(Step(model, temperature, generator), mode, inputs)
    tokens, positions, *cache = inputs
    chosen = []
    for _ in range(count):
        tokens, positions = step(tokens, positions, *cache)[:, None], positions[:, -1:] + 1
        chosen.append(tokens)
    return torch.cat(chosen, 1).tolist()
