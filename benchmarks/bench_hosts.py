"""NumPy code run as a host's own ops: on the xla backend, and as a Composite in PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import Report, best_times

import opreg
import opreg.jax
import opreg.torch

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight


def rms_norm_in_torch(x, weight):
    return x / torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + 1e-6) * weight


def rms_norm_in_jax(x, weight):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight


composite = opreg.custom_op("bench::rms_norm(Tensor x, Tensor weight) -> Tensor", key="Composite")(
    rms_norm
)


def norm_and_gelu(x, weight):
    x = rms_norm(x, weight)
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def adam(parameters, grad, mean, square, step=10):
    update_moments(grad, mean, square)
    unbiased_mean, unbiased_square = mean / (1 - 0.9**step), square / (1 - 0.999**step)
    return parameters - 1e-3 * unbiased_mean / (np.sqrt(unbiased_square) + 1e-8)


def uncorrected_adam(parameters, grad, mean, square):
    update_moments(grad, mean, square)
    return parameters - 1e-3 * mean / (np.sqrt(square) + 1e-8)


def update_moments(grad, mean, square):
    mean *= 0.9
    mean += 0.1 * grad
    square *= 0.999
    square += 0.001 * grad * grad


def assert_same(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        theirs = np.asarray(theirs)
        np.testing.assert_allclose(np.asarray(ours), theirs, atol=1e-5 * abs(theirs).max())


def on_xla(report, title, fn, arrays, target):
    runs = {"NumPy": fn, "opreg": opreg.compile(fn, device="xla")}
    states = {name: [array.copy() for array in arrays] for name in runs}
    for _ in range(2):
        results = {name: run(*states[name]) for name, run in runs.items()}
        seen = {name: [a for a in (results[name], *states[name]) if a is not None] for name in runs}
        assert_same(seen["opreg"], seen["NumPy"])
    cases = {name: lambda name=name: runs[name](*states[name]) for name in runs}
    report.section(title)
    report.times(times := best_times(cases, rounds=40, slice_seconds=0.01))
    report.at_least(f"{fn.__name__}: NumPy / opreg", times["NumPy"] / times["opreg"], target)


def beside_host(report, title, host, step_of, ours, theirs, target):
    """`step_of(fn)` runs `fn` forward and backward, and gives the result and both gradients."""
    cases = {host: step_of(theirs), "opreg": step_of(ours)}
    assert_same(cases["opreg"](), cases[host]())
    report.section(title)
    report.times(times := best_times(cases, rounds=60, slice_seconds=0.01))
    report.at_most(f"opreg / {host}", times["opreg"] / times[host], target)


def torch_steps(rows, transform):
    x, weight, grad = map(torch.from_numpy, (normal(rows, 4096), normal(4096), normal(rows, 4096)))
    inputs = x.requires_grad_(), weight.requires_grad_()

    def step_of(fn):
        run = transform(fn)

        def step():
            result = run(*inputs)
            return result.detach(), *torch.autograd.grad(result, inputs, grad)

        return step

    return step_of


def jax_steps(rows):
    arrays = [jnp.asarray(a) for a in (normal(rows, 4096), normal(4096), normal(rows, 4096))]

    def step_of(fn):
        @jax.jit
        def step(x, weight, grad):
            result, backward = jax.vjp(fn, x, weight)
            return result, *backward(grad)

        return lambda: jax.block_until_ready(step(*arrays))

    return step_of


def inductor(fn):
    return torch.compile(lambda x, weight: fn(x, weight), fullgraph=True, dynamic=False)


def main():
    # Once it has freed a large block, glibc keeps the pages of smaller ones. Until then the cost
    # of their faults, which is most of NumPy's time here, would depend on the order of the rows.
    np.empty(30 << 20, np.uint8)
    report = Report("NumPy as the host's ops")
    arrays = [normal(256, 4096), normal(4096)]
    on_xla(report, "An RMS norm and a GELU on float32[256, 4096], on xla", norm_and_gelu, arrays, 3)
    arrays = [*normal(3, 10**6), normal(10**6) ** 2]
    title = "An Adam step on a million float32 values, on xla, that writes its two moments"
    on_xla(report, title, adam, arrays, 1.5)
    on_xla(report, "The same, with no bias correction", uncorrected_adam, arrays, 1)

    title = "A Composite RMS norm on float32[{}, 4096], forward and backward, {}"
    in_torch, in_jax = (composite, rms_norm_in_torch), (opreg.jax.wrap(composite), rms_norm_in_jax)
    steps = torch_steps(256, inductor)
    beside_host(report, title.format(256, "under Inductor"), "Inductor", steps, *in_torch, 1.15)
    beside_host(report, title.format(256, "under jax.jit"), "JAX", jax_steps(256), *in_jax, 1.15)
    steps = torch_steps(128, lambda fn: fn)
    beside_host(report, title.format(128, "eagerly"), "PyTorch", steps, *in_torch, 1.5)
    report.finish()


if __name__ == "__main__":
    main()
