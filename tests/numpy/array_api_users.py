"""Captures SciPy and einops as they are installed. SciPy needs SCIPY_ARRAY_API=1 at its import."""

import einops.array_api as einops
import numpy as np
import pytest
import scipy.special
import scipy.stats

import opreg
import opreg.numpy as xp

# Each function, and whether the library itself pins the sizes: scipy.stats gives their product to
# math.isnan, and logsumexp and einops hash them.
USERS = {
    "softmax": (lambda x: scipy.special.softmax(x, axis=-1), False),
    "log_softmax": (lambda x: scipy.special.log_softmax(x, axis=-1), False),
    "logsumexp": (lambda x: scipy.special.logsumexp(x, axis=1), True),
    "logsumexp of all": (scipy.special.logsumexp, True),
    "zscore": (scipy.stats.zscore, True),
    "skew": (scipy.stats.skew, True),
    "gmean": (scipy.stats.gmean, True),
    "rearrange": (lambda x: einops.rearrange(x, "a (b c) -> c (a b)", c=2), True),
    "reduce": (lambda x: einops.reduce(x, "a (b c) -> b a", "mean", c=2), True),
}


def data(shape, dtype="float64"):
    return np.random.default_rng(0).uniform(0.5, 3, shape).astype(dtype)


def assert_agrees(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=1e-4 if want.dtype == np.float32 else 1e-10)


@pytest.mark.parametrize("name", USERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eager_and_captured(name, dtype):
    function, x = USERS[name][0], data((5, 4), dtype)
    assert_agrees(function(xp.asarray(x)).numpy(), function(x))
    graph = opreg.capture(function)(x)
    assert_agrees(graph(x * x), function(x * x))
    assert_agrees(opreg.decompose(graph)(x * x), function(x * x))


@pytest.mark.parametrize("name", USERS)
def test_other_sizes(name):
    function, pins = USERS[name]
    graph = opreg.capture(function, dynamic=True)(data((5, 4)))
    other = data((7, 6))
    if pins:
        with pytest.raises(opreg.GuardError):
            graph(other)
        graph = opreg.compile(function, dynamic=True)
    assert_agrees(graph(other), function(other))
    # einops remembers its answers, which must not bring a symbol to a later call.
    assert_agrees(function(xp.asarray(data((5, 4)))).numpy(), function(data((5, 4))))


def test_the_gradient_of_logsumexp_is_softmax():
    x = opreg.tensor(data((3, 4)), requires_grad=True)
    scipy.special.logsumexp(x, axis=1).sum().backward()
    assert_agrees(x.grad.numpy(), scipy.special.softmax(data((3, 4)), axis=1))


def test_helpers_of_scikit_learn():
    import sklearn
    from sklearn.metrics.pairwise import linear_kernel
    from sklearn.preprocessing import StandardScaler, normalize

    x = np.array([[3.0, 4.0], [1.0, 2.0]])
    scaler = StandardScaler().fit(np.eye(2))
    with sklearn.config_context(array_api_dispatch=True, assume_finite=True):
        for helper in (linear_kernel, normalize, scaler.transform):
            graph = opreg.capture(lambda x, helper=helper: helper(x))(x)
            np.testing.assert_allclose(graph(x + 1), helper(x + 1))
