"""Built-in ops carry no gradient mark, so their Composites must have their gradients."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import bare, case, each_row
from tests.numpy.test_table_gradient import as_leaves, differentiable, loss, varied


@pytest.mark.slow
@each_row(lambda row: differentiable(row) and row.traced and not row.opaque)
def test_a_decomposed_row_has_the_rows_gradient(row):
    """Whole numbers bring the ties, zeros and bounds at which the two could part."""

    def total(*xs):
        return loss(xp, lambda *xs: row.fn(xp, *xs), xs)

    def gradients(fn, arrays):
        leaves = as_leaves(row, arrays)
        wanted = [leaves[place] for place in varied(row)]
        result = fn(*leaves) + sum(0 * x.sum() for x in wanted)
        return bare(result), np.concatenate([bare(g).ravel() for g in opreg.grad(result, wanted)])

    smooth = row.inputs()
    whole = [np.array(np.rint(x)) if i in varied(row) else x for i, x in enumerate(smooth)]
    with case("decomposed"):
        captured = opreg.capture(total)(*smooth)
        graph = opreg.decompose(captured)
        np.testing.assert_allclose(
            gradients(graph, smooth)[1], gradients(total, smooth)[1], 1e-6, 1e-9
        )
    if any(node.op.name == "opreg::argpartition" for node in captured.nodes):
        return  # NumPy leaves open which of two equal elements it picks.
    with case("at whole numbers"), np.errstate(all="ignore"):
        try:
            value, want = gradients(total, whole)
        except (opreg.LinAlgError, opreg.DivisionError):
            return
        if np.isfinite(value) and np.isfinite(want).all():
            np.testing.assert_allclose(gradients(graph, whole)[1], want, 1e-6, 1e-9)


@pytest.mark.parametrize("ord", [2, 3, 0.5, -1.5])
def test_a_decomposed_norm_has_no_slope_at_zero(ord):
    graph = opreg.decompose(opreg.capture(lambda x: np.linalg.norm(x, ord))(np.ones(3)))
    x = opreg.tensor(np.zeros(3), requires_grad=True)
    with np.errstate(divide="ignore"):
        assert opreg.grad(graph(x), x)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("fn", "second"),
    [
        (np.log1p, lambda x: -1 / (1 + x) ** 2),
        (np.expm1, np.exp),
        (np.arcsinh, lambda x: -x / (1 + x * x) ** 1.5),
        (lambda x: np.logaddexp(x, 0), lambda x: np.exp(x) / (1 + np.exp(x)) ** 2),
        (lambda x: np.logaddexp2(1, x), lambda x: np.log(2) * 2 ** (x + 1) / (2 + 2**x) ** 2),
        (lambda x: np.hypot(x, 1), lambda x: (1 + x * x) ** -1.5),
    ],
)
def test_a_smooth_function_has_no_kink_where_its_expansion_changes_sides(fn, second):
    points = np.array([0.0, -0.0, 1e-20, -0.5, 1.0, 3.0])
    x = opreg.tensor(points, requires_grad=True)
    y = opreg.decompose(opreg.capture(fn)(points))(x)
    (slope,) = opreg.grad(y.sum(), x, create_graph=True)
    np.testing.assert_allclose(opreg.grad(slope.sum(), x)[0].numpy(), second(points), atol=1e-12)


@pytest.mark.parametrize(("dtype", "edge"), [(np.float32, 89.0), (np.float64, 710.0)])
@pytest.mark.parametrize(("fn", "slope"), [(np.sinh, np.cosh), (np.cosh, np.sinh)])
def test_a_hyperbolic_slope_overflows_no_sooner_than_it_must(fn, slope, dtype, edge):
    points = np.array([0, 0.5, 25, -25.5, edge, -edge], dtype)
    x = opreg.tensor(points, requires_grad=True)
    y = opreg.decompose(opreg.capture(fn)(points))(x)
    ones = np.ones_like(points)
    (first,) = opreg.grad(y, x, ones, create_graph=True)
    np.testing.assert_allclose(first.detach().numpy(), slope(points), 1e-5)
    np.testing.assert_allclose(opreg.grad(first, x, ones)[0].numpy(), fn(points), 1e-5)
