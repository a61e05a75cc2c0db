"""Models of transformers, exported with dynamic sizes and compared at another shape."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from tests.torch.importer.harness import array


class Inputs(NamedTuple):
    make: Callable  # Gives keyword arguments for (batch, length).
    dynamic: dict  # The dynamic axes of each.


def _tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length - length // 3 :] = 0
    return {"input_ids": torch.randint(3, 30, (batch, length)), "attention_mask": mask}


TEXT = Inputs(_tokens, {"input_ids": (0, 1), "attention_mask": (0, 1)})
TRANSLATION = Inputs(
    lambda b, n: {**_tokens(b, n), "decoder_input_ids": torch.randint(3, 30, (b, n + 2))},
    {**TEXT.dynamic, "decoder_input_ids": (0, 1)},
)
IMAGES = Inputs(
    lambda b, n: {"pixel_values": torch.randn(b, 3, 16 * n, 16 * n + 8)},
    {"pixel_values": (0, 2, 3)},
)


def export_model(model, inputs):
    torch.manual_seed(0)
    shapes = {name: dict.fromkeys(axes, Dim.DYNAMIC) for name, axes in inputs.dynamic.items()}
    return torch.export.export(model.eval(), (), inputs.make(2, 6), dynamic_shapes=shapes)


def largest_error(graph, model, kwargs):
    with torch.no_grad():
        want = model(**kwargs)
    got = graph(**{name: array(tensor) for name, tensor in kwargs.items()})
    assert type(got) is type(want)
    assert got.keys() == want.keys()
    errors = []
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, array(theirs).dtype)
        errors.append(np.abs(ours.astype(float) - theirs.double().numpy()).max())
    return np.max(errors)
