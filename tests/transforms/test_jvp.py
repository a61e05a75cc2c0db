"""Forward mode: its arguments, JVP impls, and backwards that can or cannot be transposed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import jvp
from tests.transforms.ops import cube, odd, rounded, scale_, slope

X, DX = np.array([0.5, -1.5, 2.0, 3.0]), np.array([1.0, 2.0, -3.0, 0.5])


@pytest.fixture
def library():
    with opreg.Library("forward") as library:
        yield library


def doubling(library, backward=None, name="twice"):
    op = library.define(f"{name}(Tensor x) -> Tensor")
    op.impl("CPU")(lambda x: x * 2)
    op.impl_abstract(lambda x: np.empty_like(x))
    if backward is not None:
        op.impl("Autograd")(backward)
    return op


def test_tangents_follow_the_nests_and_skip_what_is_not_floating():
    def fn(params, at, scale):
        return {"y": params["w"][at] * scale, "at": at + 1, "fixed": np.ones(2)}, "aux"

    at = np.array([3, 0])
    out, tangent, aux = jvp(fn, ({"w": X}, at, 2.0), ({"w": DX}, None, 1.0), has_aux=True)
    assert_array_equal(out["y"], X[at] * 2)
    assert_array_equal(tangent["y"], DX[at] * 2 + X[at])
    assert_array_equal(tangent["fixed"], [0, 0])
    assert (tangent["at"], aux, type(tangent["y"])) == (None, "aux", np.ndarray)


def test_a_tangent_has_the_dtype_of_its_result():
    _, tangent = jvp(lambda x: x.sum(), (X.astype("float32"),), (DX,))
    assert type(tangent) is np.float32


def test_writes_reach_the_argument_and_leave_the_tangent_that_was_given():
    def fn(x):
        scale_(odd(x), x[::2] * 1)
        return x * x

    x, dx = X.copy(), DX.copy()
    assert_allclose(jvp(fn, (x,), (dx,))[1], slope(lambda x: fn(x.copy()), X, DX))
    assert_array_equal(x, [0.5, -0.75, 2, 6])
    assert_array_equal(dx, DX)


def test_the_function_may_branch_on_data():
    assert_array_equal(jvp(lambda x: x * 2 if x[1] > 0 else -x, (X,), (DX,))[1], -DX)


def under_no_grad(x):
    with opreg.no_grad():
        return x * 1


@pytest.mark.parametrize("stop", [under_no_grad, lambda x: x.detach(), lambda x: x[0].item()])
def test_what_cuts_the_tape_stops_a_tangent(stop):
    value, tangent = jvp(lambda x: x * stop(x), (X,), (DX,))
    assert_allclose(tangent, DX * value / X)


def test_no_grad_around_the_call_stops_no_tangent():
    with opreg.no_grad():
        assert_allclose(jvp(cube, (X,), (DX,))[1], 3 * X**2 * DX)


@pytest.mark.parametrize(
    "escape", [lambda x: math.sin(x[0]), lambda x: x.numpy(), lambda x: x.view("int64").view("f8")]
)
def test_a_tangent_is_never_lost_in_silence(escape):
    with pytest.raises((opreg.GradientError, opreg.ConversionError), match=r"item|detach"):
        jvp(lambda x: x * escape(x), (X,), (DX,))


def test_nested_derivatives_are_not_confused():
    def fn(x):
        return x * jvp(lambda y: x + y, (1.0,), (1.0,))[1]

    assert jvp(fn, (1.0,), (1.0,))[1] == 1


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "message"),
    [
        (X, DX, opreg.CallError, r"jvp\(fn, \(x,\), \(dx,\)\)"),
        ((X,), (DX, DX), opreg.CallError, "must have the structure"),
        ((X,), (DX[:2],), opreg.ShapeError, r"tangents\[0\] must be like float64\[4\]"),
        ((X,), ("one",), opreg.CallError, "must be an array"),
        ((np.arange(4),), (DX,), opreg.CallError, "is not floating"),
    ],
)
def test_a_bad_call_names_cause_and_cure(primals, tangents, error, message):
    with pytest.raises(error, match=message):
        jvp(np.sin, primals, tangents)


def test_an_impl_gets_zeros_and_none_and_returns_a_tangent_for_each_output(library):
    op = library.define("step(Tensor(a!) x, Tensor by, Tensor at) -> Tensor")
    seen = []

    @op.impl("CPU")
    def _(x, by, at):
        x *= by
        return x[at]

    @op.impl("JVP")
    def _(ctx, dx, dby, dat):
        seen.append((dby.tolist(), dat))
        new = dx * ctx.inputs.by + ctx.inputs.x * dby
        return new[ctx.inputs.at], new

    def fn(x):
        return op(x, np.full(4, 3.0), np.array([2])), x

    _, (picked, written) = jvp(fn, (X.copy(),), (DX,))
    assert_array_equal(picked, [-9])
    assert_array_equal(written, 3 * DX)
    assert seen == [([0] * 4, None)]


def test_an_impl_comes_before_the_backward_and_that_before_the_composite(library):
    op = doubling(library)
    op.impl("Composite")(lambda x: x * 2)
    compiled = opreg.compile(lambda x: jvp(op, (x,), (DX,))[1])
    assert_array_equal(compiled(X), 2 * DX)
    op.impl("Autograd")(lambda ctx, grad: np.roll(grad, 1))
    assert_array_equal(compiled(X), np.roll(DX, -1))
    op.impl("JVP")(lambda ctx, dx: 5 * dx)
    assert_array_equal(compiled(X), 5 * DX)


def test_a_custom_derivative_survives_decomposition():
    graph = opreg.decompose(opreg.capture(rounded)(X))
    assert rounded not in [node.op for node in graph.nodes]
    assert_array_equal(jvp(graph, (X,), (DX,))[1], 2 * X * DX)


@pytest.mark.parametrize("wrong", [lambda dx: dx[:2], lambda dx: None, lambda dx: (dx, dx)])
def test_an_impl_that_returns_a_misfit_is_refused(library, wrong):
    op = doubling(library)
    op.impl("JVP")(lambda ctx, dx: wrong(dx))
    with pytest.raises(opreg.ResultError, match="the JVP impl of forward::twice"):
        jvp(op, (X,), (DX,))


def test_an_op_with_no_derivative_is_refused_only_if_a_result_needs_it(library):
    op = doubling(library)
    with pytest.raises(opreg.GradientError, match=r'forward::twice.*"JVP"'):
        jvp(lambda x: op(x) + x, (X,), (DX,))
    assert_array_equal(jvp(lambda x: x * (op(x) > 0), (X,), (DX,))[1], DX * (X > 0))


def hiding_a_read(grad):
    try:
        return grad * float(grad.max())
    except Exception:
        return grad


NOT_LINEAR = [
    lambda grad: np.clip(grad, -1, 1),
    lambda grad: grad * grad,
    lambda grad: grad + 1,
    lambda grad: np.ones(4),
    lambda grad: abs(grad),
    lambda grad: grad / np.linalg.norm(grad),
    lambda grad: np.where(grad > 0, grad, 0),
    lambda grad: grad if grad.max() < 9 else grad / 2,
    lambda grad: grad * grad.max().item(),
    lambda grad: grad.astype("int64").astype("float64"),
    hiding_a_read,
]


@pytest.mark.parametrize("around", [lambda fn: fn, opreg.compile])
@pytest.mark.parametrize("backward", NOT_LINEAR)
def test_a_backward_that_is_not_linear_is_refused(library, backward, around):
    op = doubling(library, lambda ctx, grad: backward(grad))
    with pytest.raises(opreg.GradientError, match='"JVP"'):
        around(lambda x: jvp(op, (x,), (DX,)))(X)


def filling(grad):
    out = np.zeros(4)
    out[1:] += grad[:-1]
    out[0] = grad.sum()
    return out


LINEAR = [
    filling,
    lambda grad: np.cumsum(grad[::-1]) / X,
    lambda grad: np.where(X > 0, grad, 0) - grad.mean(),
    lambda grad: np.outer(X, DX) @ grad,
    lambda grad: np.zeros_like(grad),
    lambda grad: grad.astype("float32")[[0, 0, 3, 1]],
]


@pytest.mark.parametrize("around", [lambda fn: fn, opreg.compile])
@pytest.mark.parametrize("backward", LINEAR)
def test_a_linear_backward_is_transposed(library, backward, around):
    op = doubling(library, lambda ctx, grad: backward(grad))
    matrix = np.stack([backward(row) for row in np.eye(4)])
    assert_allclose(around(lambda x: jvp(op, (x,), (DX,))[1])(X), matrix @ DX)


def test_a_backward_that_calls_a_kernel_needs_that_kernels_backward(library):
    inner = doubling(library, name="inner")
    op = doubling(library, lambda ctx, grad: inner(grad))
    with pytest.raises(opreg.GradientError, match="forward::inner, which has no Autograd impl"):
        jvp(op, (X,), (DX,))
    inner.impl("Autograd")(lambda ctx, grad: inner(grad))
    assert_array_equal(jvp(op, (X,), (DX,))[1], 2 * DX)


def test_explain_names_the_impls_for_transforms(library):
    op = doubling(library)
    op.impl("JVP")(lambda ctx, dx: 2 * dx)
    op.impl("Vmap")(lambda ctx, x: 2 * x)
    lines = [line.strip().partition(" kernel")[0] for line in op.explain(X).splitlines()]
    assert lines[-2:] == ["tangents: from the JVP", "batching: from the Vmap"]


WIDE, TURN = np.random.default_rng(0).normal(size=(2, 2, 3))


@pytest.mark.parametrize("around", [lambda fn: fn, opreg.compile])
def test_vectors_that_only_complete_a_basis_have_no_tangent(around):
    def tangent(fn):
        return around(lambda a: jvp(fn, (a,), (TURN,))[1])(WIDE)

    for fn in (lambda a: np.linalg.svd(a)[2], lambda a: np.linalg.qr(a.T, "complete")[0]):
        with pytest.raises(opreg.GradientError, match="reduced factors"):
            tangent(fn)
    for fn in (lambda a: np.linalg.svd(a)[0], lambda a: np.linalg.svd(a[:, :2])[2]):
        assert_allclose(tangent(fn), slope(fn, WIDE, TURN), atol=1e-8)


def test_eigenvectors_of_equal_eigenvalues_get_no_finite_tangent():
    with np.errstate(all="ignore"):
        _, (values, vectors) = jvp(np.linalg.eigh, (np.eye(2),), (np.ones((2, 2)),))
    assert_array_equal(values, [1, 1])
    assert not np.isfinite(vectors).any()


def test_an_impl_cannot_write_the_ops_inputs(library):
    op, x = doubling(library), X.copy()
    op.impl("JVP")(lambda ctx, dx: np.multiply(ctx.inputs.x, dx, out=ctx.inputs.x))
    with pytest.raises(opreg.ReadOnlyError):
        jvp(op, (x,), (DX,))
    assert_array_equal(x, X)


def test_what_a_backward_masks_has_a_tangent_of_zero(library):
    op = doubling(library, lambda ctx, grad: np.where(ctx.inputs.x > 0, grad / ctx.inputs.x, 0))
    with np.errstate(all="ignore"):
        assert_array_equal(jvp(op, (np.array([0.0, 4.0]),), (np.ones(2),))[1], [0, 0.25])


def test_a_python_complex_has_a_tangent():
    assert jvp(lambda z: z * 2, (1 + 1j,), (1j,))[1] == 2j


def test_a_jacobian_of_a_function_that_writes_its_argument():
    def square(x):
        x *= x
        return x

    found = opreg.vmap(lambda v: jvp(square, (np.array(X),), (v,))[1])(np.eye(4))
    assert_array_equal(found, np.diag(2 * X))
