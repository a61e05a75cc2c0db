"""The model's two graphs, and greedy decoding."""

import numpy as np

import opreg


def capture_step(model, cache):
    """`model.step` as a graph, for every token and position of a cache of this shape."""
    # As Tensors the weights are the graph's parameters: held by reference, and saved with it.
    model = model.map(opreg.numpy.asarray)
    # A NumPy integer is an input of the graph, where a Python one would be a constant.
    token, position = np.zeros(cache.shape[2], np.int64), np.int64(0)
    return opreg.capture(model.step)(cache, token, position)


def capture_forward(model):
    """`model.forward` as a graph, for every batch size and length."""
    tokens = opreg.abstract(("batch", opreg.Dim("length", max=model.max_length)), np.int64)
    return opreg.capture(model.map(opreg.numpy.asarray).forward)(tokens)


def generate(step, cache, prompt, count):
    """Yields the `count` likeliest tokens after `prompt`. `step` is `model.step` or its graph."""
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        logits = step(cache, np.array([tokens[position]], np.int64), np.int64(position))
        if position + 1 == len(tokens):
            tokens.append(int(logits[0].argmax()))
            yield tokens[-1]
