"""What takes the place of `dense`: first a layer that imitates integers, then one that has them."""

import numpy as np

import opreg

BITS = 3
LIMIT = 2 ** (BITS - 1) - 1


def levels(x, step):
    return np.minimum(np.maximum(np.rint(x / step), -LIMIT), LIMIT)


@opreg.custom_op("quantize::fake_quantize(Tensor x, Tensor step) -> Tensor", key="Composite")
def fake_quantize(x, step):
    return levels(x, step) * step


@fake_quantize.impl("Autograd")
def _(ctx, grad):
    # Straight through: the true slope of rounding is zero, and would train nothing.
    return np.where(abs(ctx.inputs.x / ctx.inputs.step) <= LIMIT + 0.5, grad, 0), None


def weight_step(weight):
    """One step for each output channel."""
    return abs(weight.detach()).max(axis=0) / LIMIT


class FakeQuantizedDense:
    """`rewrite` makes one for each match, so each layer observes its own input."""

    def __init__(self):
        self.peak = opreg.tensor(np.float32(1))  # A running mean of the largest input.
        self.rate = opreg.tensor(np.float32(0.1))  # At 0, the observer stands still.

    def __call__(self, x, weight, bias):
        self.peak += self.rate * (abs(x.detach()).max(initial=0) - self.peak)
        x = fake_quantize(x, self.peak / LIMIT)
        return x @ fake_quantize(weight, weight_step(weight)) + bias


class IntegerDense:
    """A trained layer with its steps fixed, int8 weights, and sums in int32."""

    def __init__(self, trained, weight):
        self.step = (trained.peak / LIMIT).numpy()
        steps = weight_step(weight).numpy()
        self.weight = opreg.tensor(levels(weight.detach().numpy(), steps), dtype=np.int8)
        self.scale = self.step * steps

    def __call__(self, x, float_weight, bias):
        total = levels(x, self.step).astype(np.int32) @ self.weight
        return total.astype(np.float32) * self.scale + bias
