"""Forward and backward through 20 custom ops, beside `torch.library.custom_op`."""

import numpy as np
import torch
from harness import Report, best_times

import opreg

DEPTH = 20


@opreg.custom_op("bench::scale(Tensor x, Tensor w) -> Tensor")
def ours(x, w):
    return x * w


@ours.impl("Autograd", saves=["w"])
def _(ctx, grad):
    return grad * ctx.inputs.w, None


@torch.library.custom_op("bench::scale", mutates_args=())
def theirs(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x * w


theirs.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def train(op, x, w):
    x.grad = None
    y = x
    for _ in range(DEPTH):
        y = op(y, w)
    y.sum().backward()


def main():
    torch.set_num_threads(1)
    data = np.ones((8, 16), np.float32)
    x, w = opreg.tensor(data, requires_grad=True), opreg.tensor(data)
    tx, tw = torch.tensor(data, requires_grad=True), torch.tensor(data)
    times = best_times({"opreg": lambda: train(ours, x, w), "torch": lambda: train(theirs, tx, tw)})
    report = Report("Forward and backward, for each of 20 custom ops on float32[8, 16]")
    report.times({name: seconds / DEPTH for name, seconds in times.items()})
    report.at_least("torch.library.custom_op / opreg", times["torch"] / times["opreg"], 4)
    report.finish()


if __name__ == "__main__":
    main()
