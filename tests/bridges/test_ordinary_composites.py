"""A Composite that fills an array from `np.zeros`, under PyTorch and JAX."""

import numpy as np
import pytest

import opreg

pytestmark = pytest.mark.peer

X = np.array([1.0, 2, 3], np.float32)


@pytest.fixture
def shift():
    with opreg.Library("filled") as library:
        op = library.define("shift(Tensor x) -> Tensor")

        @library.impl("shift", "Composite")
        def _(x):
            y = np.zeros(x.shape[0] + 1, x.dtype)
            y[1:] = np.asarray(x) ** 2
            return y

        yield op


@pytest.mark.parametrize("compiled", [False, True])
def test_under_pytorch(shift, compiled):
    import torch

    import opreg.torch  # noqa: F401

    def fn(x):
        return shift(x).sum()

    x = torch.tensor(X, requires_grad=True)
    total = (torch.compile(fn, backend="aot_eager", dynamic=True) if compiled else fn)(x)
    total.backward()
    assert total.item() == 14 and x.grad.tolist() == [2, 4, 6]


def test_under_jax(shift):
    import jax

    import opreg.jax

    wrapped = opreg.jax.wrap(shift)
    total, gradient = jax.jit(jax.value_and_grad(lambda x: wrapped(x).sum()))(X)
    assert total == 14 and gradient.tolist() == [2, 4, 6]
