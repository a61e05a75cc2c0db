"""A kernel for a name cannot serve leaves whose settings differ, as it never sees those."""

import numpy as np
import pytest

import opreg
from tests.backends.devices import Pure, installed

X = np.array([1.0, 2.0])


class Scale:
    def __init__(self, factor, label=""):
        self.factor, self.label = factor, label

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize("kind", [float, np.array])
@pytest.mark.parametrize("late", [False, True])
def test_a_kernel_for_leaves_that_differ_is_refused(late, kind):
    name = f"rivals::{kind.__name__}_{late}"
    double, triple = (opreg.leaf(name, Scale(kind(factor))) for factor in (2, 3))
    with installed(Pure()) as backend:
        fast = opreg.compile(lambda x: triple(double(x)), device="pure")
        if late:
            assert fast(X).tolist() == [6, 12]
        double.impl("pure")(backend.kernel(lambda x: x * 2))
        with pytest.raises(opreg.UnsupportedError, match="cannot tell them apart"):
            fast(X)
        assert triple(double(X)).tolist() == [6, 12]


class Positives:
    def __call__(self, x):
        return np.ones_like(x, shape=x[x > 0].shape).sum()


def test_sizes_that_data_decides_make_no_rivals():
    first, second = (opreg.leaf("rivals::positives", Positives()) for _ in range(2))
    first.impl("CPU")(lambda x: np.array(-1.0))
    assert opreg.capture(lambda x: first(x) + second(x))(X)(X) == -2


def test_settings_that_are_unused_or_tensors_leave_the_kernel_in_use():
    layers = [opreg.leaf("rivals::fine", Scale(opreg.tensor(n), str(n))) for n in (2.0, 3.0)]
    calls = []
    layers[0].impl("CPU")(lambda x, factor: calls.append(1) or x * factor)
    assert opreg.capture(lambda x: layers[0](layers[1](x)))(X)(X).tolist() == [6, 12]
    assert len(calls) == 2
