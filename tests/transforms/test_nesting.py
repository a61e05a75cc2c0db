"""Every ordered pair of transforms, on a function with a view, a write and a custom gradient."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
import opreg.numpy as xp
from tests.transforms.ops import bare, cube, jacobian, odd, rounded, scale_, slope

X = np.array([0.3, -0.7, 1.1, 0.9])
DIRECTION = np.array([1.0, -2.0, 0.5, 1.5])
SCALES = np.array([[1.0], [-0.5], [0.8]])


def program(x):
    y = x * 1.5
    tail = y[1:]
    tail += np.sin(x[:-1])
    scale_(odd(y), cube(x[:2]))
    y.reshape(2, 2).T[0] *= x[2]
    return cube(y) * 0.25 + tail.sum()


def by_numpy(x):
    y = x * 1.5
    y[1:] += np.sin(x[:-1])
    y[1::2] *= x[:2] ** 3
    y[::2] *= x[2]
    return y**3 * 0.25 + y[1:].sum()


class Passing(opreg.Mode):
    calls = 0

    def dispatch(self, op, args, kwargs):
        self.calls += 1
        return op(*args, **kwargs)


def under_mode(fn):
    def run(x):
        with Passing() as mode:
            result = fn(x)
        assert mode.calls
        return result

    return run


def by_grad(fn):
    def gradient(x):
        x = xp.asarray(x) * 1
        if not x.requires_grad:
            x.requires_grad = True
        return opreg.grad(fn(x), x, DIRECTION, create_graph=True)[0]

    return gradient


def by_vmap(fn):
    return lambda x: (opreg.vmap(fn)(x * SCALES) * SCALES).sum(axis=0)


def unchanged(fn):
    return fn


def pulled_back(fn):
    return lambda x: DIRECTION @ jacobian(fn, x, 1e-4)


# Each transform, and the same by plain NumPy. Both map functions from four numbers to four.
TRANSFORMS = {
    "mode": (under_mode, unchanged),
    "grad": (by_grad, pulled_back),
    "vjp": (lambda fn: lambda x: opreg.vjp(fn, x)[1](DIRECTION)[0], pulled_back),
    "jvp": (
        lambda fn: lambda x: opreg.jvp(fn, (x,), (DIRECTION,))[1],
        lambda fn: lambda x: slope(fn, x, DIRECTION, 1e-4),
    ),
    "vmap": (by_vmap, lambda fn: lambda x: sum(fn(x * s) * s for s in SCALES)),
    "functionalize": (opreg.functionalize, unchanged),
    "capture": (lambda fn: lambda x: opreg.capture(fn)(x)(x), unchanged),
    "compile": (opreg.compile, unchanged),
}
PAIRS = list(itertools.product(TRANSFORMS, repeat=2))
DERIVATIVES = {"grad", "vjp", "jvp"}


def nested(names, fn, oracle):
    for name in reversed(names):
        fn, oracle = TRANSFORMS[name][0](fn), TRANSFORMS[name][1](oracle)
    return fn, oracle


def check(names, kind):
    fn, oracle = nested(names, program, by_numpy)
    for x in (X, X[::-1] * 0.9):  # The second call finds what the first has cached.
        given = kind(x.copy())
        assert_allclose(bare(fn(given)), oracle(x), rtol=2e-5, atol=1e-5)
        assert (bare(given) == x).all()


@pytest.mark.parametrize("kind", [np.asarray, opreg.tensor])
@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_a_pair_equals_a_loop_or_finite_differences(names, kind):
    check(names, kind)


@pytest.mark.slow
@pytest.mark.parametrize("outer", TRANSFORMS)
def test_so_does_a_triple(outer):
    for inner in PAIRS:
        # Finite differences are too coarse for a third derivative.
        if not DERIVATIVES.issuperset((outer, *inner)):
            try:
                check((outer, *inner), np.asarray)
            except Exception as error:
                error.add_note(f"under {outer} of {inner}")
                raise


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_a_gradient_that_is_not_the_kernels_holds_through_a_pair(names):
    """The oracle has the same derivatives as `rounded` is given, and the same value at `X`."""
    if not DERIVATIVES.intersection(names):
        names = ("vjp", *names)
    fn, oracle = nested(names, lambda x: rounded(x * 2)[::-1], lambda x: (4 * x * x)[::-1])
    assert_allclose(bare(fn(X)), oracle(X), rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_the_tape_outside_a_pair_gets_the_gradient(names):
    if DERIVATIVES.issuperset(names):
        fn, oracle = nested(names, lambda x: cube(x)[::-1] * x, lambda x: (x**3)[::-1] * x)
    else:
        fn, oracle = nested(names, program, by_numpy)
    x = opreg.tensor(X, requires_grad=True)
    fn(x).backward(DIRECTION)
    assert_allclose(x.grad.numpy(), DIRECTION @ jacobian(oracle, X, 1e-3), rtol=2e-3, atol=2e-2)


def loss(w, x):
    hidden = cube(x @ w)
    hidden[1:] *= hidden[0]
    return hidden.sum()


def loss_by_numpy(w, x):
    hidden = (x @ w) ** 3
    return hidden[0] * (1 + hidden[1:].sum())


W, SAMPLES = np.linspace(-1, 1, 6).reshape(2, 3), np.linspace(-1, 2, 10).reshape(5, 2)


def gradient(w, x):
    return opreg.vjp(lambda w: loss(w, x), w)[1](1.0)[0]


@pytest.mark.parametrize("around", [unchanged, opreg.compile])
def test_per_sample_gradients_through_an_op_with_only_a_backward(around):
    wanted = [jacobian(lambda w: loss_by_numpy(w, x), W) for x in SAMPLES]  # noqa: B023
    found = around(opreg.vmap(gradient, (None, 0)))(W, SAMPLES)
    assert type(found) is np.ndarray
    assert_allclose(found, wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("around", [unchanged, opreg.compile])
def test_a_hessian_by_jvp_of_vjp_through_an_op_with_only_a_backward(around):
    def column(direction):
        return opreg.jvp(lambda w: gradient(w, SAMPLES[4]), (W,), (direction,))[1]

    found = around(opreg.vmap(column))(np.eye(6).reshape(6, 2, 3))
    wanted = jacobian(lambda v: jacobian(lambda w: loss_by_numpy(w, SAMPLES[4]), v, 1e-4), W, 1e-4)
    assert_allclose(found.reshape(2, 3, 2, 3), wanted, rtol=1e-5, atol=1e-4)
