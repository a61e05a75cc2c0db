"""Products whose partial products leave the range of floats, against NumPy and exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import opreg
from tests.backends.devices import Pure, installed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def rows(dtype):
    """Each is padded with ones. In float32, `ten` is 10."""
    ten = 10.0 ** (np.finfo(dtype).maxexp // 128)
    huge, rng = ten**30, np.random.default_rng(0)
    found = [
        [0, *[ten] * 80],
        [-0.0, *[-ten] * 80],
        [1 / huge, *[ten] * 60],
        [huge, *[1 / ten] * 60],
        [1 / huge, huge, huge, 1 / huge, 1 / huge, huge],
        [huge, -huge, 1 / huge, -2, 0, 3],
        [1 / huge, -1 / huge, huge, huge, np.inf, 3],
        [np.inf, *[1 / ten] * 80],
        [2, np.nan, 0],
        [*[ten] * 30, 0, *[ten] * 50],
        [2, 0, huge, huge, 0, 1 / huge],
    ]
    found += [ten ** np.diff(rng.uniform(-18, 18, 81), prepend=0) for _ in range(4)]
    return np.array([[*row, *[1] * (81 - len(row))] for row in found], dtype)


def assert_close(got, want):
    info = np.finfo(want.dtype)
    np.testing.assert_allclose(got, want, rtol=100 * info.eps, atol=info.tiny)


@DTYPES
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decomposed_cumprod_is_numpys(dtype, dynamic):
    x = rows(dtype)
    graph = opreg.decompose(opreg.capture(lambda x: np.cumprod(x, 1), dynamic=dynamic)(x))
    got, want = graph(x), np.cumprod(x, 1)
    assert_close(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
    with installed(Pure()):
        assert_close(np.cumprod(opreg.tensor(x.T, device="pure"), 0).numpy().T, want)


def exact_gradient(row, weights):
    """That of the weighted sum of the running products."""
    x, gradient = [Fraction(float(each)) for each in row], []
    tail = Fraction(0)
    for i in reversed(range(len(x))):
        tail = Fraction(float(weights[i])) + (x[i + 1] * tail if i + 1 < len(x) else 0)
        exact = math.prod(x[:i]) * tail
        gradient.append(float(exact) if abs(exact) < 2**1024 else np.inf * (1 if exact > 0 else -1))
    return gradient[::-1]


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("picked", [slice(None), slice(3), slice(-1, None), None])
def test_gradients_are_right_wherever_they_are_in_range(dtype, picked):
    """`picked` are the running products that count. None stands for `prod`."""
    x = abs(rows(dtype)[np.isfinite(rows(dtype)).all(1)])
    weights = np.zeros_like(x)
    weights[:, picked or slice(-1, None)] = 1
    want = np.array([exact_gradient(*pair) for pair in zip(x, weights, strict=True)]).astype(dtype)

    def forward(x):
        return np.prod(x, 1) if picked is None else np.cumprod(x, 1)[:, picked]

    def gradient(x, forward=forward):
        y = forward(x)
        return opreg.grad(y, x, np.ones_like(y))[0]

    leaf = opreg.tensor(x, requires_grad=True)
    assert_close(gradient(leaf).numpy(), want)
    assert_close(gradient(leaf, opreg.decompose(opreg.capture(forward)(x))).numpy(), want)
    assert_close(opreg.decompose(opreg.capture(gradient)(leaf))(leaf).detach().numpy(), want)


def test_the_second_derivative_is_right_at_zeros():
    x = opreg.tensor([2.0, 0.0, 3.0, 0.0, 5.0], requires_grad=True)
    (first,) = opreg.grad(np.cumprod(x).sum(), x, create_graph=True)
    assert first.tolist() == [1, 8, 0, 0, 0]
    assert opreg.grad(first[1], x)[0].tolist() == [4, 0, 2, 36, 0]


@DTYPES
def test_a_decomposed_multiply_at_is_numpys(dtype):
    x = rows(dtype)[:5]
    places = np.tile(np.arange(5), 80)

    def fn(totals, factors):
        np.multiply.at(totals, places, factors)
        return totals

    first, factors = x[:, 0], x[:, 1:].T.ravel()
    graph = opreg.decompose(opreg.capture(fn)(first.copy(), factors))
    assert_close(graph(first.copy(), factors), fn(first.copy(), factors))
