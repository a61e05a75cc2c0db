"""What the table cannot show of reductions and sorting: kinks, long axes and refusals."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

prim, builtin = opreg.ops.prim, opreg.ops.opreg


def gradient(function, values, dtype=np.float64):
    x = opreg.tensor(np.array(values, dtype), requires_grad=True)
    return opreg.grad([function(x).sum()], [x])[0].numpy()


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (np.max, [1, 3, 3], [0, 0.5, 0.5]),
        (np.min, [2, 2, 2, 2], [0.25] * 4),
        (np.max, [1, np.nan, 3], [0, 1, 0]),
        (np.nanmax, [1, np.nan, 3], [0, 0, 1]),
        (lambda x: np.max(x, initial=9), [1, 3], [0, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.prod, [2, 0, 0], [0, 0, 0]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (np.std, [2, 2], [0, 0]),
        (np.nanstd, [2, np.nan, 2], [0, 0, 0]),
        (lambda x: np.std(x, where=[True, True, False]), [2, 2, np.nan], [0, 0, 0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 0.5), [0, 4], [0, 1]),
        (lambda x: np.sum(x, where=[True, False]), [1, np.inf], [1, 0]),
        (np.nanmean, [1, np.nan, 3], [0.5, 0, 0.5]),
        (np.median, [5, 1, 3, 9], [0.5, 0, 0.5, 0]),
    ],
)
def test_gradient_at_a_special_point(function, values, expected):
    np.testing.assert_array_equal(gradient(function, values), expected)


def test_second_derivative_of_a_product_at_zeros():
    x = opreg.tensor(np.array([0.0, 0.0, 3.0]), requires_grad=True)
    (first,) = opreg.grad([np.prod(x)], [x], create_graph=True)
    np.testing.assert_array_equal(opreg.grad([first[0]], [x])[0].numpy(), [0, 3, 0])


def test_gradient_of_a_float16_mean_of_more_elements_than_float16_can_count():
    grads = gradient(lambda x: np.mean(x) * 1024, np.ones(2**17), np.float16)
    assert grads.dtype == np.float16
    assert (grads == 2.0**-7).all()


@pytest.mark.parametrize("size", [0, 1, 2, 5, 64, 65, 1000])
def test_a_scan_by_doubling_covers_any_length(size):
    x = np.random.default_rng(size).integers(-(10**6), 10**6, (2, size))
    got = builtin.accumulate.kernel("Composite")(xp.asarray(x), 1, "bitwise_xor")
    np.testing.assert_array_equal(got.numpy(), np.bitwise_xor.accumulate(x, 1))


def test_ties_fall_as_in_numpy_but_the_namespace_is_stable():
    x = np.random.default_rng(0).integers(0, 4, 500)
    np.testing.assert_array_equal(np.argsort(xp.asarray(x)).numpy(), np.argsort(x))
    np.testing.assert_array_equal(xp.asarray(x).argsort().numpy(), x.argsort())
    np.testing.assert_array_equal(xp.argsort(x).numpy(), np.argsort(x, stable=True))


def test_the_tape_runs_the_kernels_of_ops_that_give_no_floats():
    x = opreg.tensor(np.ones(3), requires_grad=True)
    with opreg.Library("opreg") as library:
        for name in ("argmax", "argsort", "greater", "any"):
            library.impl(f"opreg::{name}", "Composite", override=True)(lambda *args: 1 / 0)
        assert (x.argmax(), x.argsort()[2], (x > 0).any()) == (0, 2, True)


def test_unchanged_data_has_one_number_of_unique_values():
    x = opreg.abstract(("n",), "int64")
    assert xp.unique_values(x).shape[0] is xp.unique_counts(x).counts.shape[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum(x, (0, -2)),
        lambda x: np.sum(x, 2),
        lambda x: np.sum(x, 1.0),
        lambda x: np.sum(x, where=x),
        lambda x: np.sum(x, 0, out=x[:, 0]),
        lambda x: np.sum(x, initial=[1, 2]),
        lambda x: np.max(x, where=x > 0),
        lambda x: np.max(x[:0], 0),
        lambda x: np.argmax(x[:0]),
        lambda x: np.argmax(x, (0, 1)),
        lambda x: np.max(x.astype(np.uint8), initial=-1),
        lambda x: np.mean(x[0, 0], 0),
        lambda x: np.var(x, ddof=1, correction=1),
        lambda x: np.average(x, weights=x[0]),
        lambda x: np.average(x, 0, x[0]),
        lambda x: np.nanmean(x, dtype=int),
        lambda x: np.cumulative_sum(x),
        lambda x: np.diff(x, -1),
        lambda x: np.diff(x[0, 0]),
        lambda x: np.subtract.reduce(x, (0, 1)),
        lambda x: np.bitwise_or.reduce(x),
        lambda x: np.add.accumulate(x, (0, 1)),
        lambda x: np.add.accumulate(x[0, 0]),
        lambda x: np.sort(x, kind="bogus"),
        lambda x: np.sort(x[0, 0]),
        lambda x: np.partition(x, 3),
        lambda x: np.searchsorted(x, 1),
        lambda x: np.searchsorted(x[0], 1, "middle"),
        lambda x: np.quantile(x, 1.5),
        lambda x: np.percentile(x, [5, -1]),
        lambda x: np.lexsort((x[0], x[:, 0])),
        lambda x: x @ x,
        lambda x: np.matmul(x, 2),
        lambda x: np.dot(x, x),
        lambda x: np.vecdot(x, x[:, :1]),
        lambda x: np.tensordot(x, x, 1),
        lambda x: np.tensordot(x, x, ([0, 1], [0])),
        lambda x: np.einsum("ii", x),
        lambda x: np.einsum("i", x),
        lambda x: np.einsum("ij,jk", x, x),
        lambda x: np.einsum("ij,jk", x),
        lambda x: np.einsum("ij->k", x),
        lambda x: np.einsum("ij->ii", x),
        lambda x: np.einsum("...j->j", x),
        lambda x: np.einsum("i.j", x),
        lambda x: np.linalg.inv(x),
        lambda x: np.linalg.svd(x[0]),
        lambda x: np.linalg.solve(x[:, :2], x[0]),
        lambda x: np.linalg.norm(x[0], "fro"),
        lambda x: np.linalg.norm(x, 3),
        lambda x: np.linalg.cross(x.T, x.T),
        lambda x: np.fft.fft(x, 0),
        lambda x: np.fft.fft(x, norm="unit"),
        lambda x: np.fft.fftn(x, (2, 2), (0,)),
    ],
)
@pytest.mark.parametrize("make", [xp.asarray, lambda x: opreg.abstract(x.shape, x.dtype)])
def test_what_numpy_rejects_is_rejected(function, make):
    x = np.arange(6.0).reshape(2, 3)
    with pytest.raises((TypeError, ValueError, OverflowError)) as theirs:
        function(x)
    kinds = (np.linalg.LinAlgError, np.exceptions.AxisError, TypeError, ValueError, OverflowError)
    with pytest.raises(next(kind for kind in kinds if isinstance(theirs.value, kind))) as ours:
        function(make(x))
    assert isinstance(ours.value, opreg.OpregError)


def test_data_that_has_no_answer_is_refused():
    with pytest.raises(ZeroDivisionError, match="sum to zero"):
        xp.average([1.0, 2.0], weights=[1, -1])
    with pytest.raises(ValueError, match="nothing but NaN"):
        xp.nanargmax([[1.0, 2.0], [np.nan, np.nan]], axis=1)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: np.add.reduceat(x, [0]), "reduceat"),
        (lambda x: np.subtract.reduce(x, where=x > 0, initial=0), "where"),
        (lambda x: np.sum(x, 0, out=xp.zeros(2, dtype=int)), "out="),
        (lambda x: np.quantile(x, 0.5, method="hazen"), "hazen"),
        (lambda x: np.quantile(x, 0.5, weights=x), "weights"),
        (lambda x: np.matmul(x, x, axes=[(0, 1)] * 3), "axes"),
        (lambda x: np.einsum("ij->i", x, order="F"), "order"),
        (lambda x: np.linalg.eig(x), "eig"),
        (lambda x: np.linalg.svd(x, hermitian=True), "hermitian"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(function, named):
    with pytest.raises(opreg.UnsupportedError, match=named):
        function(xp.ones((2, 2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: prim.reduce_sum(x, [1, 0]),
        lambda x: prim.reduce_max(x, [-1]),
        lambda x: prim.reduce_prod(x > 0, [0]),
        lambda x: prim.cumsum(x > 0, 0),
        lambda x: prim.argsort(x, 2),
        lambda x: prim.matmul(x, x.astype(np.float32)),
        lambda x: prim.matmul(x, x[0]),
        lambda x: prim.matmul(x[None], np.stack([x, x])),
    ],
)
@pytest.mark.parametrize("x", [np.ones((2, 2)), opreg.abstract((2, 2), "float64")])
def test_primitives_neither_broadcast_nor_promote(function, x):
    with pytest.raises((opreg.ShapeError, opreg.CallError), match="prim::"):
        function(x)


@pytest.mark.parametrize(
    ("dtype", "lowest"),
    [("bool", False), ("int8", -128), ("float32", -np.inf), (xp.float8_e4m3fn, -448)],
)
def test_the_primitive_maximum_of_nothing_is_the_lowest_value(dtype, lowest):
    assert prim.reduce_max(np.zeros((0, 2), dtype), [0]).tolist() == [lowest] * 2


def test_a_mode_and_an_overriding_kernel_see_eager_reductions():
    x, seen = xp.ones((2, 2)), []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

    with Log():
        (x @ x).mean(0).sum()
    assert seen == ["opreg::matmul", "opreg::mean", "opreg::sum"]
    with opreg.Library("opreg") as library:
        library.impl("opreg::sum", "CPU", override=True)(lambda x, axes, keepdims, dtype: x[0, 0])
        assert x.sum() == 1
    assert x.sum() == 4
