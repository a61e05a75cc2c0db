"""The table of ops that must act alike in NumPy, PyTorch and JAX. It imports neither framework.

    for row in ROWS:
        args = row.args()                         # new NumPy arguments each time
        outputs = row.outputs(*args)              # of the op's functional form, as a flat list
        expected = row.gradients(args, weights(outputs))

The expectations are plain NumPy and finite differences, so they owe nothing to opreg.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import opreg
from opreg import custom_op

LOG = []


@custom_op("table::wave(Tensor x, float scale=2.0) -> Tensor")
def wave(x, scale):
    return scale * np.sin(x)


@wave.impl("Abstract")
def _(x, scale):
    return np.empty_like(x)


@wave.impl("Autograd", saves=["x"])
def _(ctx, grad):
    return grad * ctx.inputs.scale * np.cos(ctx.inputs.x)


@custom_op("table::append(Tensor(a!) cache, Tensor row, SymInt at) -> ()")
def append(cache, row, at):
    cache[at] = row


@append.impl("Autograd", saves=[])
def _(ctx, grad):
    kept = grad.copy()
    kept[ctx.inputs.at] = 0
    return kept, grad[ctx.inputs.at]


@custom_op("table::scale_(Tensor(a!) x, Tensor by) -> Tensor(a!)")
def scale_(x, by):
    x *= by
    return x


@scale_.impl("Autograd", saves=["x", "by"])
def _(ctx, grad):
    return grad * ctx.inputs.by, grad * ctx.inputs.x


@custom_op("table::evens(Tensor(a) x) -> Tensor(a)")
def evens(x):
    return x[::2]


@evens.impl("Abstract")
def _(x):
    return x[::2]


@evens.impl("Autograd", saves=[])
def _(ctx, grad):
    spread = np.zeros_like(ctx.inputs.x)
    spread[::2] = grad
    return spread


@custom_op("table::shift(Tensor[] xs, Tensor? bias, Tensor? gain=None) -> Tensor[]")
def shift(xs, bias, gain):
    return [x * (x if gain is None else gain) + (0 if bias is None else bias) for x in xs]


shift.impl("Composite")(shift.kernel("CPU"))


@custom_op("table::positives(Tensor x) -> Tensor")
def positives(x):
    return x[x > 0]


@positives.impl("Abstract")
def _(x):
    return np.empty_like(x, shape=(opreg.dynamic_size(max=x.size),))


@positives.impl("Autograd", saves=["x"])
def _(ctx, grad):
    spread = np.zeros_like(ctx.inputs.x)
    spread[ctx.inputs.x > 0] = grad
    return spread


@custom_op("table::log(Tensor x, str tag) -> ()")
def log(x, tag):
    LOG.append((tag, x.tolist()))


@custom_op("table::rms(Tensor x, Tensor w, float eps) -> Tensor", axes="... [d], [d] -> ... [d]")
def rms(x, w, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * w


@rms.impl("Autograd", saves=["x", "w"])
def _(ctx, grad):
    x, w = ctx.inputs.x, ctx.inputs.w
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + ctx.inputs.eps)
    unit, scaled = x * scale, grad * w
    along = np.mean(scaled * unit, axis=-1, keepdims=True)
    return scale * (scaled - unit * along), np.sum(grad * unit, axis=tuple(range(x.ndim - 1)))


@custom_op("table::rope_(Tensor(a!) x, Tensor table) -> ()", axes="... s [d], s [d] ->")
def rope_(x, table):
    x[...] = x * np.cos(table) + x[..., ::-1] * np.sin(table)


@rope_.impl("Autograd", saves=["x", "table"])
def _(ctx, grad):
    x, cos, sin = ctx.inputs.x, np.cos(ctx.inputs.table), np.sin(ctx.inputs.table)
    turned = grad * (x[..., ::-1] * cos - x * sin)
    return grad * cos + (grad * sin)[..., ::-1], np.sum(turned, axis=tuple(range(x.ndim - 2)))


SOURCE = """
#include <opreg/opreg.hpp>

void cube(opreg::Tensor x, opreg::Tensor out) {
  opreg::dispatch<float, double>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const T* in = x.data<T>();
    for (int64_t i = 0; i < x.numel(); ++i) out.data<T>()[i] = in[i] * in[i] * in[i];
  });
}

OPREG_PLUGIN(m) { m.impl("table::cube", "CPU", cube); }
"""
cube = opreg.define("table::cube(Tensor x) -> Tensor")


@cube.impl("Abstract")
def _(x):
    return np.empty_like(x)


@cube.impl("Autograd", saves=["x"])
def _(ctx, grad):
    return 3 * grad * ctx.inputs.x**2


@functools.cache
def load_native():
    """Gives `cube` its kernel. Call it from a fixture: it needs a compiler."""
    return opreg.load_inline("bridge_table", SOURCE, flags=["-O0"])


def arrays_in(value):
    """The arrays of a nest of lists and tuples, whatever framework they are of."""
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in arrays_in(item)]
    return [value] if hasattr(value, "shape") else []


def map_arrays(fn, value):
    if isinstance(value, (list, tuple)):
        return type(value)(map_arrays(fn, item) for item in value)
    return fn(value) if hasattr(value, "shape") else value


def weights(outputs):
    """A gradient for each output, with a different number for each element."""
    return [
        np.cos(np.arange(np.prod(y.shape, dtype=int)) + i).reshape(y.shape).astype(np.float32)
        for i, y in enumerate(outputs)
    ]


class Row(NamedTuple):
    name: str
    op: opreg.Op
    example: tuple
    outputs: Callable  # The functional form in plain NumPy, as a flat list. It writes nothing.
    written: tuple = ()  # The positions of the written arguments.

    def args(self):
        return copy.deepcopy(self.example)

    def gradients(self, args, weights):
        """For each of `arrays_in(args)`, that of the weighted sum of the outputs."""
        args = map_arrays(lambda x: x.astype(np.float64), args)

        def loss():
            return sum((y * w).sum() for y, w in zip(self.outputs(*args), weights, strict=True))

        found = []
        for x in arrays_in(args):
            found.append(np.zeros_like(x))
            for at in np.ndindex(x.shape):
                x[at] += 1e-5
                above = loss()
                x[at] -= 2e-5
                found[-1][at] = (above - loss()) / 2e-5
                x[at] += 1e-5
        return found


def _random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


ROWS = [
    Row("pure", wave, (_random(0, 2, 3), 1.5), lambda x, scale: [scale * np.sin(x)]),
    Row(
        "writes",
        append,
        (_random(1, 4, 3), _random(2, 3), 2),
        lambda cache, row, at: [np.concatenate([cache[:at], row[None], cache[at + 1 :]])],
        written=(0,),
    ),
    Row(
        "returns what it writes",
        scale_,
        (_random(3, 5), _random(4, 5)),
        lambda x, by: [x * by],
        written=(0,),
    ),
    Row("a view", evens, (_random(5, 5, 2),), lambda x: [x[::2]]),
    Row(
        "lists and optionals",
        shift,
        ([_random(6, 3), _random(7, 2, 3)], _random(8, 3), None),
        lambda xs, bias, gain: [x * x + bias for x in xs],
    ),
    Row("a data-dependent size", positives, (_random(9, 7),), lambda x: [x[x > 0]]),
    Row(
        "axes",
        rms,
        (_random(12, 2, 3), _random(13, 3), 0.5),
        lambda x, w, eps: [x * w / np.sqrt((x * x).mean(-1, keepdims=True) + eps)],
    ),
    Row(
        "axes, and writes",
        rope_,
        (_random(14, 2, 3, 4), _random(15, 3, 4)),
        lambda x, table: [x * np.cos(table) + x[..., ::-1] * np.sin(table)],
        written=(0,),
    ),
    Row("an effect", log, (_random(10, 2), "seen"), lambda x, tag: []),  # It appends to LOG.
    Row("a native kernel", cube, (_random(11, 2, 3),), lambda x: [x**3]),
]
