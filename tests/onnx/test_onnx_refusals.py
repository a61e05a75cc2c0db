"""A model fails, or is not written, where it would give another value than the function."""

import numpy as np
import pytest

import opreg
from tests.onnx.models import FAILURES, exported

pytestmark = pytest.mark.peer

ARITHMETIC = [
    lambda n: n * n,
    lambda n: n**3 % 1_000_003,
    lambda n: (n * 6364136223846793005 + 1) // 2**40,
    lambda n: (n + n) / 2,
    lambda n: -n * n < 0,
    lambda n: abs(n * n - 5) % 7,
    lambda n: n - 1,
]


@pytest.mark.parametrize("fn", ARITHMETIC)
def test_integers_are_pythons_or_the_run_fails(fn):
    model = exported(fn, 5, dynamic=True)
    for n in (1, -1, 2**21, 2**31, 2**32, -(2**40), 2**62, -(2**63)):
        try:
            (got,) = model(np.int64(n))
        except FAILURES as error:
            assert abs(n) > 1 and "fits no int64" in str(error)
        else:
            assert got == fn(n), n


def test_a_power_of_a_size_does_not_wrap_into_the_data():
    model = exported(lambda x: x / x.shape[0] ** 5, np.ones(3), dynamic=True)
    assert model(np.ones(10))[0][0] == 1e-5
    with pytest.raises(FAILURES, match="fits no int64"):
        model(np.ones(10_000))


class Gain:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x):
        return x * self.gain


def test_a_runtime_that_ignores_overloads_fails():
    double, triple = (opreg.leaf("onnxrefusals::gain", Gain(gain)) for gain in (2, 3))
    model = exported(lambda x: [double(x), triple(x)], np.ones(1))
    assert np.array_equal(model(np.ones(1)), [[2], [3]])
    with pytest.raises((NotImplementedError, RuntimeError), match="needs_overloads"):
        model.by_reference(np.ones(1))


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_fails(index, checks):
    def put(x, i):
        x[i] = 0

    for fn in (lambda x, i: x[i], lambda x, i: x[i, i], lambda x, i: np.add.at(x, i, 1), put):
        model = exported(fn, np.ones((3, 3)), np.array([0]), checks=checks)
        with pytest.raises(FAILURES):
            model(np.ones((3, 3)), np.array([index]))


def test_a_scalar_that_does_not_fit_fails():
    model = exported(lambda a, x: a.fill(x.sum()), np.zeros(1, np.int8), np.ones(2))
    assert model(np.zeros(1, np.int8), np.full(2, 50.0))[0] == 100
    with pytest.raises(FAILURES):
        model(np.zeros(1, np.int8), np.full(2, 150.0))
