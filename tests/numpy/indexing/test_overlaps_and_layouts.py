"""Results that rest on an order of writes, or on an order in memory, against NumPy."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

X = np.arange(24.0).reshape(2, 3, 4)
ROWS = np.asfortranarray([[0, 1], [1, 2]])  # In C order the second 1 is last, in memory the first.
VALUES = np.asfortranarray([[10.0, 20.0], [30.0, 40.0]])


def scatter(rows, values):
    out = np.zeros_like(values, shape=3)
    out[rows] = values
    return out.sum()


def joint(rows, values):
    total = scatter(rows, values)
    return total, opreg.grad(total, values)[0]


@pytest.mark.parametrize("way", ["eager", "graph", "joint", "decomposed"])
def test_the_gradient_goes_to_the_value_that_an_assignment_kept(way):
    values = xp.asarray(VALUES.copy("K"))
    values.requires_grad = True
    if way in ("joint", "decomposed"):
        graph = opreg.capture(joint)(ROWS, values)
        total, gradient = (graph if way == "joint" else opreg.decompose(graph))(ROWS, values)
    else:
        total = (scatter if way == "eager" else opreg.capture(scatter)(ROWS, VALUES))(ROWS, values)
        (gradient,) = opreg.grad(total, values)
    assert total.item() == (gradient * values).sum().item()  # The function is linear.


def test_an_assignment_with_no_gradient_keeps_the_value_that_numpy_does():
    assert opreg.compile(scatter)(ROWS, VALUES) == scatter(ROWS, VALUES)


JOINS = [
    lambda x: np.concatenate([x[1:], x[:1]], out=x),
    lambda x: np.concatenate([x[:, 2:], x[:, :2]], axis=-2, out=x),
    lambda x: np.concatenate([x[1], x[0]], axis=None, out=x.reshape(-1)),
    lambda x: np.stack([x[1], x[0]], out=x),
    lambda x: np.concatenate([x[1:].astype(np.float32), x[:1]], out=x),
]


@pytest.mark.parametrize("fn", JOINS)
def test_joining_into_an_operand_reads_what_numpy_reads(fn):
    want, graph = X.copy(), opreg.capture(fn, dynamic=True)(X)
    fn(want)
    for run in (lambda x: fn(xp.asarray(x)), graph, opreg.decompose(graph)):
        got = X.copy()
        run(got)
        assert got.tolist() == want.tolist()


def test_argwhere_is_the_transpose_of_nonzero_in_memory_too():
    def fn(x):
        places = np.argwhere(x > 3)
        return places.tolist(), places.ravel("K").tolist()

    assert fn(xp.asarray(X)) == fn(X)
    assert opreg.capture(np.argwhere)(X)(X).flags.f_contiguous


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_convolution_with_an_infinite_filter_is_refused(mode):
    fn = lambda a, v: np.convolve(a, v, mode)  # noqa: E731
    a, v = np.arange(1.0, 5.0), np.array([1.0, np.inf])
    with pytest.raises(opreg.UnsupportedError):
        fn(xp.asarray(a), v)
    with pytest.raises(opreg.RequirementError):
        opreg.decompose(opreg.capture(fn)(a, v))(a, v)
