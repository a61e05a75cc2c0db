"""The ops that imported models keep whole, against plain NumPy and loops."""

import math

import numpy as np

import opreg
from tests.numpy.table import arr, mask, row

ops = opreg.ops.opreg
FLOATS = ("float32", "float64")


def layer(name, fn, oracle, *args, **options):
    options = {"special": False, "signed_zeros": False, "layout": False, "tol": 16, **options}
    return row(name, lambda xp, *xs: fn(*xs), *args, dtypes=FLOATS, oracle=oracle, **options)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu(x):
    return (x * (1 + np.vectorize(math.erf, otypes=[float])(x / 2**0.5)) / 2).astype(x.dtype)


def standard(x, eps):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)


def attention(query, key, value, visible):
    weights = np.exp(query @ key.T / 2) * visible
    total = weights.sum(-1, keepdims=True)
    return weights @ value / np.where(total > 0, total, 1)


def grouped_linear(x, weight):
    return np.concatenate([x[:2] @ weight[0].T, x[2:-1] @ weight[2].T, 0 * x[-1:] @ weight[0].T])


def run_grouped_linear(x, weight):
    ends = np.full_like(x, x.shape[0] - 1, np.int32, shape=3)
    ends[:2] = 2
    return ops.grouped_linear(x, weight, ends)


def convolution(x, weight, bias):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    windows = [padded[..., i : i + 3] for i in range(0, x.shape[2], 2)]
    return np.stack([np.einsum("nck,ock->no", each, weight) + bias for each in windows], -1)


def transposed_convolution(x, weight):
    result = np.zeros((len(x), 2, 2 * x.shape[2] + 1), x.dtype)
    for i in range(x.shape[2]):
        result[..., 2 * i : 2 * i + 3] += np.einsum("nc,cok->nok", x[..., i], weight)
    return result[..., 1:-1]


ROWS = [
    layer("relu", ops.relu, lambda x: x * (x > 0), "n m"),
    layer("sigmoid", ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), "n m"),
    layer("gelu", lambda x: ops.gelu(x, False), gelu, arr("n m", lo=-1)),
    layer("softmax", lambda x: ops.softmax(x, -1), softmax, "n m"),
    layer("log_softmax", lambda x: ops.log_softmax(x, 1), lambda x: np.log(softmax(x)), "n m"),
    layer("linear", ops.linear, lambda x, w, b: x @ w.T + b, "b n m", "k m", "k"),
    layer("grouped_linear", run_grouped_linear, grouped_linear, "n+3 m", "3 k m"),
    layer(
        "attention",
        lambda q, k, v, visible: ops.attention(q, k, v, visible, False, 0.5),
        attention,
        *["n 2", "m 2", "m k", mask("n m")],
    ),
    layer(
        "layer_norm",
        lambda x, w, b: ops.layer_norm(x, w, b, 1, 0.5),
        lambda x, w, b: standard(x, 0.5) * w + b,
        *["n 3", "3", "3"],
    ),
    layer(
        "rms_norm",
        lambda x, w: ops.rms_norm(x, w, 1, 0.5),
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * w,
        *["n 3", "3"],
    ),
    layer(
        "group_norm",
        lambda x, w: ops.group_norm(x, w, None, 2, 0.5),
        lambda x, w: standard(x.reshape(len(x), 2, 4), 0.5).reshape(x.shape) * w[:, None],
        *["n 4 2", "4"],
    ),
    layer(
        "batch_norm",
        lambda x, mean, variance, b: ops.batch_norm(x, mean, variance, None, b, 0.5),
        lambda x, mean, variance, b: (x - mean) / np.sqrt(variance + 0.5) + b,
        *["n m", "m", arr("m", lo=0), "m"],
    ),
    layer(
        "convolution",
        lambda x, w, b: ops.convolution(x, w, b, [2], [1], [1], 1),
        convolution,
        *["n 2 m+1", "k 2 3", "k"],
    ),
    layer(
        "transposed_convolution",
        lambda x, w: ops.transposed_convolution(x, w, None, [2], [1], [1], [0], 1),
        transposed_convolution,
        *["n k m+1", "k 2 3"],
    ),
    layer(
        "max_pool",
        lambda x: ops.max_pool(x, [2], [2], [0], [1], True),
        lambda x: np.stack([x[:, i : i + 2].max(1) for i in range(0, x.shape[1], 2)], 1),
        "n m+1",
    ),
]
