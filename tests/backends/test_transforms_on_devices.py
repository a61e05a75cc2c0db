"""`vmap`, `jvp` and `vjp` on a device that has the primitives and nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
from tests.backends.devices import Pure, installed

ROWS = np.array([[1.0, -2.0, 3.0], [-1.0, 2.0, 0.5]])


@opreg.custom_op("on_devices::square(Tensor x) -> Tensor", key="Composite")
def square(x):
    return x * x


@square.impl("Autograd")
def _(ctx, grad):
    doubled = np.zeros(grad.shape)
    doubled += 2 * grad
    return doubled * ctx.inputs.x


def fn(x):
    y = square(x)
    y[1:] += np.sin(x[:-1])
    y[x.argmax()] = 2
    return y * x[x > 0].sum() + x.max().item()


def mapped(x):
    return opreg.vmap(fn)(x)


CALLS = {
    "vmap": mapped,
    "jvp": lambda x: opreg.jvp(mapped, (x,), (x,))[1],
    "vjp": lambda x: opreg.vjp(mapped, x)[1](ROWS)[0],
    "per sample": opreg.vmap(lambda x: opreg.vjp(fn, x)[1](x)[0]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_transform_gives_what_it_does_on_the_cpu(call):
    with installed(Pure()):
        found = call(opreg.tensor(ROWS, device="pure"))
        assert found.device == opreg.Device("pure")
        assert_allclose(found.numpy(), call(ROWS))
        assert_allclose(opreg.compile(call, device="pure")(ROWS), call(ROWS))
