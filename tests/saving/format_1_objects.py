"""What `format_1_objects.pickle` holds: `pickle.dumps(record(), 4)` as release 0.1 wrote it."""

from typing import NamedTuple

import numpy as np

import opreg

X = np.array([1.0, 2.0])


@opreg.custom_op("pickled::add_(Tensor(a!) x, float by) -> ()")
def add_(x, by):
    x += by


def _double(x, options):
    return {"twice": x * options["by"]}


double = opreg.leaf("pickled::double", _double)


class Dense:
    def __init__(self):
        self.weight = opreg.tensor([3.0, 4.0], requires_grad=True)

    def __call__(self, x, scale=1.0):
        return x * self.weight * scale


class Pair(NamedTuple):
    first: object
    second: object


def forward(dense, x):
    y = double(x, {"by": 2})["twice"]
    add_(y, 1.0)
    return Pair(dense(y, scale=0.5), y[::-1][y > 3])


def record():
    dense = opreg.leaf("pickled::dense", Dense())
    graph = opreg.capture(forward, dynamic=True)(dense, X)
    return {
        "leaf": dense,
        "graph": graph,
        "ops of the graph": [node.op for node in graph.nodes],
        "ops": [add_, add_.functional, opreg.ops.pickled, opreg.ops.prim.add],
        "schema": add_.schema,
        "tensors": [opreg.tensor(X, requires_grad=True), opreg.tensor(X)[::-1]],
        "abstract": opreg.abstract((2, 3), "float32", "npu"),
        "values": [opreg.Device("cuda:1"), opreg.Dim("n", 1, 9)],
        "error": opreg.ShapeError("a message"),
    }
