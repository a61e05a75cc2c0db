"""The model's custom ops. Each is one opaque node in a graph, until `opreg.decompose` opens it.

A body is the CPU kernel, and may do whatever NumPy can. The Composite says the same in traceable
NumPy: it serves other devices, lowers to primitives, and gives the gradient where no Autograd does.
"""

import math

import numpy as np

import opreg


@opreg.custom_op("gpt2::layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor")
def layer_norm(x, weight, bias, eps):
    centered = x - x.mean(axis=-1, keepdims=True)
    variance = (centered * centered).mean(axis=-1, keepdims=True)
    return centered / np.sqrt(variance + eps) * weight + bias


# That kernel is traceable as it is, so it is its own Composite.
layer_norm.impl("Composite")(layer_norm.kernel("CPU"))


@layer_norm.impl("Abstract")
def _(x, weight, bias, eps):
    return np.empty_like(x, dtype=np.result_type(x.dtype, weight.dtype, bias.dtype))


LINEAR = math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def _gate(x):
    return 0.5 + 0.5 * np.tanh(x * (LINEAR + CUBIC * x * x))


@opreg.custom_op("gpt2::gelu(Tensor x) -> Tensor")
def gelu(x):
    return x * _gate(x)


gelu.impl("Composite")(gelu.kernel("CPU"))


@gelu.impl("Abstract")
def _(x):
    return np.empty_like(x)


@gelu.impl("Autograd", saves=["x"])
def _(ctx, grad):
    # The Composite's gradient would keep every intermediate alive. This one keeps only x.
    x = ctx.inputs.x
    gate = _gate(x)
    return grad * gate * (1 + 2 * x * (1 - gate) * (LINEAR + 3 * CUBIC * x * x))


@opreg.custom_op(
    "gpt2::write_cache(Tensor(a!) keys, Tensor(b!) values, Tensor key, Tensor value, "
    "Tensor position) -> ()"
)
def write_cache(keys, values, key, value, position):
    """Stores one token's key and value, each (batch, heads, size), in rows of the cache."""
    keys[:, :, position] = key
    values[:, :, position] = value


# An op that only writes needs no Abstract, and its Composite may write too.
write_cache.impl("Composite")(write_cache.kernel("CPU"))


@opreg.custom_op(
    "gpt2::attention(Tensor query, Tensor keys, Tensor values, Tensor positions) -> Tensor"
)
def attention(query, keys, values, positions):
    """Row i of `query` attends to the rows of `keys` up to `positions[i]`.

    The first three are (batch, heads, rows, size).
    """
    # A kernel may let the data decide a size, so this one skips the unused end of the cache.
    used = positions.max(initial=0) + 1
    return masked_attention(query, keys[:, :, :used], values[:, :, :used], positions)


@attention.impl("Composite")
def masked_attention(query, keys, values, positions):
    xp = query.__array_namespace__()  # Its `arange` takes a symbolic size, as NumPy's cannot.
    scores = query @ keys.mT * query.shape[-1] ** -0.5
    scores = np.where(xp.arange(keys.shape[2]) <= positions[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis=-1, keepdims=True) @ values


@attention.impl("Abstract")
def _(query, keys, values, positions):
    dtype = np.result_type(query.dtype, keys.dtype, values.dtype)
    return np.empty_like(query, shape=(*query.shape[:-1], values.shape[-1]), dtype=dtype)
