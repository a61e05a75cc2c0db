"""`vjp` and its pullback."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import vjp
from tests.transforms.ops import cube, jacobian, odd, scale_

X = np.array([0.5, -1.5, 2.0, 3.0])


def test_gradients_follow_the_nests_and_skip_what_is_not_floating():
    def fn(params, at, scale):
        return (params["w"][at] * scale, at), {"note": params["w"].sum()}

    at = np.array([3, 3])
    out, pullback, aux = vjp(fn, {"w": X, "unused": X[:1]}, at, 2.0, has_aux=True)
    params, of_at, of_scale = pullback((np.array([1.0, 10.0]), None))
    assert_array_equal(out[0], [6, 6])
    assert_array_equal(params["w"], [0, 0, 0, 22])
    assert_array_equal(params["unused"], [0])
    assert (of_at, of_scale, aux, type(params["w"])) == (None, 33, {"note": 4}, np.ndarray)


def test_a_pullback_can_be_called_again_and_outlasts_writes():
    def fn(x):
        scale_(odd(x), x[::2] * 1)
        return np.exp(x / 4)

    x, wanted = X.copy(), jacobian(lambda x: fn(x.copy()), X)
    out, pullback = vjp(fn, x)
    assert_array_equal(x, [0.5, -0.75, 2, 6])
    x[...] = out[...] = 0
    assert_allclose([pullback(row)[0] for row in np.eye(4)], wanted, atol=1e-8)
    assert_allclose(opreg.vmap(pullback)(np.eye(4))[0], wanted, atol=1e-8)


def test_a_closed_over_tensor_gets_its_gradient_through_a_pullback():
    w = opreg.tensor(X, requires_grad=True)
    (gradient,) = vjp(lambda x: cube(x * w).sum(), np.ones(4))[1](1.0)
    assert w.grad is None
    assert_allclose(opreg.grad(gradient.sum(), w)[0].numpy(), 9 * X**2)


def test_nested_derivatives_are_not_confused():
    def fn(x):
        return x * vjp(lambda y: x + y, x)[1](1.0)[0]

    assert vjp(fn, 1.0)[1](1.0) == (1,)


def test_one_array_passed_twice_gets_a_gradient_for_each_place():
    first, second = vjp(lambda a, b: (a * b * b).sum(), X, X)[1](1.0)
    assert_array_equal([first, second], [X * X, 2 * X * X])


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        ((X, X), opreg.CallError, "must have the structure"),
        (X[:2], opreg.ShapeError, r"must be like float64\[4\]"),
        ("one", opreg.CallError, "must be an array"),
    ],
)
def test_bad_cotangents_are_refused(cotangents, error, message):
    with pytest.raises(error, match=message):
        vjp(np.sin, X)[1](cotangents)


def test_has_aux_needs_a_pair():
    with pytest.raises(opreg.CallError, match=r"\(output, aux\)"):
        vjp(np.sin, X, has_aux=True)


def test_a_composite_may_close_over_a_traced_value():
    def fn(x):
        square = x * x
        op = library.define("times(Tensor y) -> Tensor")
        op.impl("Composite")(lambda y: y * square)
        return op(x).sum()

    with opreg.Library("pulled") as library:
        assert_allclose(vjp(fn, X)[1](1.0)[0], 3 * X**2)


def test_the_rows_of_a_buffer_that_is_filled_keep_no_old_copy_of_it():
    def trajectory(x):
        rows = np.zeros((100, 500))
        rows[0] = x
        for at in range(1, 100):
            rows[at] = np.sin(rows[at - 1])
        return rows.sum()

    tracemalloc.start()
    vjp(trajectory, np.ones(500))[1](1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * 100 * 500 * 8


@pytest.mark.parametrize(
    "matrix", [[[1, 2], [2, 4]], [[0, 0], [3, 1]], np.zeros((2, 2)), np.outer([1, 2, 4], [1, 0, 2])]
)
def test_the_hessian_of_a_determinant_holds_at_a_singular_matrix(matrix):
    a = np.array(matrix, float)
    found = opreg.vmap(vjp(lambda a: vjp(np.linalg.det, a)[1](1.0)[0], a)[1])(
        np.eye(a.size).reshape(-1, *a.shape)
    )
    wanted = jacobian(lambda b: jacobian(np.linalg.det, b, 1e-2), a, 1e-2)
    assert_allclose(found[0].reshape(wanted.shape), wanted, atol=1e-8)


def by_eigh(a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * values) @ vectors.T


def by_svd(a):
    u, s, vh = np.linalg.svd(a)
    return (u * s) @ vh


@pytest.mark.parametrize("rebuilt", [by_eigh, by_svd])
def test_vectors_of_equal_values_give_no_gradient_of_zero(rebuilt):
    with np.errstate(all="ignore"):
        assert np.isnan(vjp(rebuilt, np.eye(2))[1](1 - np.eye(2))[0]).any()
    assert_allclose(vjp(rebuilt, np.eye(2))[1](np.eye(2))[0], np.eye(2))
