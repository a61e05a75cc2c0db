"""Per-sample gradients of a 16-32-10 network, for 256 samples."""

import numpy as np
import torch
from harness import Report, best_times

import opreg

torch.set_num_threads(1)
rng = np.random.default_rng(0)
params = [rng.normal(size=shape).astype("float32") for shape in [(16, 32), 32, (32, 10), 10]]
xs, ys = (rng.normal(size=(256, width)).astype("float32") for width in (16, 10))


def loss(params, x, y, tanh=np.tanh):
    w1, b1, w2, b2 = params
    error = tanh(x @ w1 + b1) @ w2 + b2 - y
    return (error * error).mean()


def gradient(params, x, y):
    return opreg.vjp(lambda params: loss(params, x, y), params)[1](1.0)[0]


mapped = opreg.vmap(gradient, (None, 0, 0))
compiled = opreg.compile(mapped)
leaves = [opreg.tensor(each, requires_grad=True) for each in params]
samples = [(opreg.tensor(x), opreg.tensor(y)) for x, y in zip(xs, ys, strict=True)]


def looped():
    rows = [opreg.grad(loss(leaves, x, y), leaves) for x, y in samples]
    return [np.stack([each.numpy() for each in column]) for column in zip(*rows, strict=True)]


by_torch = torch.func.vmap(torch.func.grad(lambda *args: loss(*args, torch.tanh)), (None, 0, 0))
for_torch = list(map(torch.from_numpy, params)), torch.from_numpy(xs), torch.from_numpy(ys)

cases = {
    "a loop over opreg.grad": looped,
    "vmap of vjp": lambda: mapped(params, xs, ys),
    "the same, compiled": lambda: compiled(params, xs, ys),
    "torch.func.vmap of grad": lambda: by_torch(*for_torch),
}
for case in cases.values():
    for found, wanted in zip(case(), by_torch(*for_torch), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-3)

times = best_times(cases, rounds=40)
report = Report("Per-sample gradients")
report.times(times)
report.at_least("the loop / vmap", times["a loop over opreg.grad"] / times["vmap of vjp"], 10)
for name in ("vmap of vjp", "the same, compiled"):
    report.row(f"torch.func / {name}", f"{times['torch.func.vmap of grad'] / times[name]:.2f} x")
report.finish()
