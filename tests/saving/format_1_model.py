"""What `format_1.pickle` holds: `pickle.dumps(record(), 4)` as release 0.1 wrote it."""

import numpy as np

import opreg


class Slotted:
    __slots__ = ("rate",)


class Model:
    shift = 1.0

    def __init__(self):
        self.weight, self.table = opreg.tensor([2.0, 3.0]), np.array([1.0, 10.0])
        self.scales, self.options, self.tags = [2, 3], {"power": 2}, {"on"}
        self.inner = Slotted()
        self.inner.rate = 0.5


def forward(model, x):
    scale = model.scales[1] * model.inner.rate * len(model.tags)
    return x ** model.options["power"] * model.weight * scale + model.table + model.shift


def record():
    model = Model()
    return model, opreg.capture(forward)(model, np.ones(2)), opreg.compile(forward, dynamic=True)
