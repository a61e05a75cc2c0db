"""Ops and classes that saved graphs name, and a function with most of what a file can hold."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

import opreg


@opreg.custom_op("saved::round_through(Tensor x, *, float step=1.0) -> Tensor")
def round_through(x, *, step):
    return np.round(x / step) * step


round_through.impl("Composite")(round_through.kernel("CPU"))


@round_through.impl("Autograd", saves=[])
def _(ctx, grad):
    return grad


@opreg.custom_op("saved::add_to(Tensor(a!) out, Tensor x) -> ()")
def add_to(out, x):
    out += 1
    out += x


@opreg.custom_op("saved::tail(Tensor(a) x) -> Tensor(a)")
def tail(x):
    return x[1:]


tail.impl_abstract(tail.kernel("CPU"))


@opreg.custom_op("saved::noise(Tensor x, Generator rng) -> Tensor")
def noise(x, rng):
    return x + rng.random(x.shape)


noise.impl_abstract(lambda x, rng: np.empty_like(x))

seen = []


@opreg.custom_op("saved::note(Tensor x, Any what) -> ()")
def note(x, what):
    seen.append((x, what))


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True)
class Record:
    values: Any
    label: str


class Color(enum.Enum):
    RED = 1


def tour():
    """A function, its parameters, and a function of a size that makes its arguments."""
    weight = opreg.tensor(np.arange(9.0).reshape(3, 3) / 7, requires_grad=True)
    flipped, calls = weight.T, opreg.tensor(np.zeros(1, np.int32))
    table = np.arange(6, dtype=np.float16).reshape(2, 3).T

    def fn(pair, state, scale, rng, *, mode):
        x, count = pair
        hidden = round_through(x @ weight, step=0.5) @ flipped * scale
        if x.shape[0] > 1:
            hidden = hidden + table[:, 1]
        with opreg.no_grad():
            calls[...] += 1
            add_to(state["total"][1:], state["total"][:-1])
        n = count.item()
        opreg.require(n >= 1)
        positive = x[x > 0]
        rest = Record(noise(opreg.numpy.zeros((n, 2)), rng), mode)
        return Pair(hidden, {"positive": positive, "tail": tail(state["total"]), "rest": rest}), n

    def arguments(size):
        x = np.sin(np.arange(size * 3.0)).reshape(size, 3)
        state = {"total": np.arange(size + 2.0)}
        return (Pair(x, np.int64(size)), state, size / 4, np.random.default_rng(size))

    return fn, (weight, flipped, calls), arguments


def tour_graph():
    fn, _, arguments = tour()
    return opreg.capture(fn, dynamic=True)(*arguments(4), mode="fast")


class Dense:
    def __init__(self, gain):
        self.weight, self.gain = opreg.tensor(np.eye(2), requires_grad=True), gain

    def __call__(self, x):
        return x @ self.weight * self.gain


LAYERS = [opreg.leaf("saved::dense", Dense(gain)) for gain in (2, 3)]


def two_leaves(x):
    return LAYERS[0](x) + LAYERS[1](x * 10)
