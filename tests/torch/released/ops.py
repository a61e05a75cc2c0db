"""The ops of the programs in this folder, which the release cf31243 exported and saved.

Each program is `Step`, on a cache of shape (4, 2) and a row of two float32. The second went through
`run_decompositions()`. Their stack traces were taken out. Never save them again.
"""

import numpy as np
import torch

import opreg
import opreg.torch

LOG = []


@opreg.custom_op("released::scale(Tensor x, float by=2.0) -> Tensor")
def scale(x, by):
    return x * np.float32(by)


@scale.impl("Abstract")
def _(x, by):
    return np.empty_like(x)


@scale.impl("Autograd", saves=[])
def _(ctx, grad):
    return grad * ctx.inputs.by


@opreg.custom_op("released::put(Tensor(a!) cache, Tensor row, SymInt at) -> ()")
def put(cache, row, at):
    cache[at] = row


@opreg.custom_op("released::log(Tensor x, str label) -> ()", effectful=True)
def log(x, label):
    LOG.append((label, x.tolist()))


class Step(torch.nn.Module):
    def forward(self, cache, row):
        put(cache, scale(row), 0)
        put(cache[1:], row, 1)
        log(row, "row")
        return scale(cache, 3.0).sum(0)
