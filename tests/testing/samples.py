"""What the tables of planted faults and of honest ops share."""

import ml_dtypes
import numpy as np

import opreg

BF16 = ml_dtypes.bfloat16
UNARY = "(Tensor x) -> Tensor"
BINARY = "(Tensor x, Tensor y) -> Tensor"
VIEW = "(Tensor(a) x) -> Tensor(a)"
WRITE = "(Tensor(a!) x) -> ()"


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def positive(*shape, dtype=np.float64):
    return (np.abs(normal(*shape)) + 0.5).astype(dtype)


def like(x, *others):
    return np.empty_like(x)


def like_one(x):
    return np.empty_like(x)


def shaped(x, *shape, dtype=None):
    return np.empty_like(x, shape=shape, dtype=dtype)


def some(x, low=0, high=None, dtype=None):
    return shaped(x, opreg.dynamic_size(low, high), dtype=dtype)


def assign(target, value, key=...):
    target[key] = value


def then(_, result):
    """`then(effect, result)` lets a lambda do two things."""
    return result


def demand(condition):
    if not condition:
        raise ValueError("this kernel does not take that input")


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def only(dtype, fn):
    return lambda x: then(demand(x.dtype == dtype), fn(x))
