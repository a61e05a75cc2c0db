"""The eager gradients of products in the range of floats, against the product rule term by term."""

import numpy as np
import pytest

import opreg


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 2, 5, 8, 13])
@pytest.mark.parametrize("fn", [np.prod, np.cumprod])
def test_a_gradient_follows_the_product_rule(fn, size, dtype, create_graph):
    rng = np.random.default_rng(size)
    x = rng.uniform(0.5, 2, (2, size, 3)).astype(dtype)
    x[0, size // 2 : size // 2 + 1] = 0
    weights = rng.uniform(1, 2, fn(x, 1).shape).astype(dtype)
    want = np.empty_like(x)
    for i in range(size):
        one, zero = x.copy(), x.copy()
        one[:, i], zero[:, i] = 1, 0  # A product is affine in each factor.
        terms = (fn(one, 1) - fn(zero, 1)) * weights
        want[:, i] = terms.sum(1) if fn is np.cumprod else terms
    leaf, before = opreg.tensor(x, requires_grad=True), weights.copy()
    (got,) = opreg.grad(fn(leaf, 1), leaf, weights, create_graph=create_graph)
    np.testing.assert_allclose(got.detach().numpy(), want, rtol=1e-5, strict=True)
    np.testing.assert_array_equal(weights, before)
