"""Reductions and sorts in graphs, where data decides a size or an option is an input."""

import numpy as np
import pytest

import opreg

OF_A_SELECTION = [
    *(np.max, np.mean, np.std, np.prod, np.average, np.median, np.nanmedian, np.linalg.norm),
    *(np.sort, np.unique, np.cumsum, np.cumprod, np.diff, np.maximum.accumulate),
    lambda x: np.quantile(x, 0.3),
    lambda x: np.einsum("i,j", x, x),
    lambda x: x @ x,
]


@pytest.mark.parametrize("function", OF_A_SELECTION)
def test_a_size_that_data_decides(function):
    def both(x):
        value = function(x[x > 0])
        return value, opreg.grad([np.sin(value).sum()], [x])[0]

    first, second = np.random.default_rng(0).normal(size=(2, 9))
    graph = opreg.capture(both)(opreg.tensor(first, requires_grad=True))
    x = opreg.tensor(second, requires_grad=True)
    value, grad = graph(x)
    assert (first > 0).sum() != (second > 0).sum()
    np.testing.assert_allclose(value.detach().numpy(), function(second[second > 0]))
    np.testing.assert_allclose(grad.detach().numpy(), both(x)[1].numpy())


@pytest.mark.parametrize(
    ("function", "example", "other"),
    [
        (lambda x, k: np.var(x, ddof=k), 1, 2),
        (lambda x, k: np.nanvar(x, ddof=k), 1, 2),
        (lambda x, k: np.quantile(x, k), 0.2, 0.7),
        (lambda x, k: np.max(x, initial=k), 0.2, 70.0),
        (lambda x, k: np.sort(np.partition(x, k)[:k]), 2, 3),
        (lambda x, k: np.searchsorted(np.sort(x), k), 0.1, 0.7),
        (lambda x, k: np.diff(x, prepend=k), 1.0, 2.0),
        (lambda x, k: np.fft.rfft(x, k), 4, 7),
    ],
)
def test_an_option_that_is_an_input(function, example, other):
    rng = np.random.default_rng(0)
    graph = opreg.capture(function, dynamic=True)(rng.random(6), example)
    x = rng.random(8)
    np.testing.assert_allclose(graph(x, other), function(x, other))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: x[x > 0].max(), [-1.0, -2.0]),
        (lambda x: np.average(x, weights=x), [1.0, -1.0]),
        (np.nanargmax, [np.nan, np.nan]),
        (lambda x: np.quantile(x, x[0]), [1.5, 2.0]),
    ],
)
def test_a_graph_refuses_the_data_that_numpy_rejects(function, bad):
    good = np.array([0.5, 2.0])
    graph = opreg.capture(function)(good)
    assert graph(good) == function(good)
    with pytest.raises(opreg.OpregError):
        graph(np.array(bad))


def test_numpys_mark_for_an_absent_option_is_not_a_value():
    x = opreg.numpy.ones((2, 3))
    assert np.sum(x, keepdims=np._NoValue, initial=np._NoValue).shape == ()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (np.mean, np.float16),
        (np.linalg.norm, np.float16),
        (lambda x: np.var(x + 1000), np.float32),
        (lambda x: np.cumprod(1 + x / 1000), np.float64),
        (np.maximum.accumulate, np.float32),
        (lambda x: np.searchsorted(np.sort(x), x), np.float16),
    ],
)
def test_a_decomposition_captured_small_is_accurate_on_a_long_axis(function, dtype):
    x = np.random.default_rng(0).random(70_000).astype(dtype)
    graph = opreg.decompose(opreg.capture(function, dynamic=True)(x[:3]))
    np.testing.assert_allclose(graph(x), function(x), rtol=1e-3 if dtype is np.float16 else 1e-6)
