"""Activations and softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._nn.defining import held, layer
from opreg._ops import erf as bare
from opreg._ops.shapes import normalize_axis
from opreg.numpy._transcendental import erf


def _same(x: Any, *options: Any) -> Any:
    return x.shape


def _along(x: Any, axis: int) -> Any:
    normalize_axis(axis, x.ndim)
    return x.shape


def _relu(x: Any) -> Any:
    """x where it is above 0 or NaN, and 0 elsewhere. The slope at 0 is 0."""
    return np.where(x <= 0, 0, x)


def _sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    # exp never overflows here, which would make the gradient NaN.
    negative = x < 0
    small = np.exp(np.where(negative, x, -x))
    return np.where(negative, small, 1) / (1 + small)


def _gelu(x: Any, approximate: bool) -> Any:
    """x * (1 + erf(x / sqrt(2))) / 2, or with `approximate` the usual formula with tanh."""
    if approximate:
        bend = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        bend = (erf if type(x) is Tensor else bare.erf)(x * math.sqrt(0.5))
    return 0.5 * x * (1 + bend)


def largest(x: Any, axis: Any) -> Any:
    """The shift that keeps exp from overflowing. It cancels, so it takes no gradient."""
    return np.max(held(x), axis, keepdims=True, initial=-np.inf)


def _softmax(x: Any, axis: int) -> Any:
    """exp(x) over its sum along `axis`."""
    weights = np.exp(x - largest(x, axis))
    return weights / np.sum(weights, axis, keepdims=True)


def _log_softmax(x: Any, axis: int) -> Any:
    """x less the logarithm of the sum of exp(x) along `axis`."""
    shifted = x - largest(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


RELU = layer("relu(Tensor x)", _same, kernel=lambda x: np.maximum(x, 0), integers=True)(_relu)
SIGMOID = layer("sigmoid(Tensor x)", _same, kernel=lambda x: 1 / (1 + np.exp(-x)))(_sigmoid)
GELU = layer("gelu(Tensor x, bool approximate)", _same)(_gelu)
SOFTMAX = layer("softmax(Tensor x, int axis)", _along)(_softmax)
LOG_SOFTMAX = layer("log_softmax(Tensor x, int axis)", _along)(_log_softmax)
