"""The gradients of every row against finite differences, along a random direction."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.surface.compare import bare, capture, case, each_row, is_array, leaves, run_numpy
from tests.surface.table import SIZES

STEP = 1e-6


def varied(row):
    """The positions of the arguments that the gradient is taken for."""
    return [
        place
        for place, arg in enumerate(row.args)
        if arg.grad and np.dtype(arg.dtype or row.main_dtype) == np.float64
    ]


def differentiable(row):
    return row.grad > 0 and varied(row)


def loss(namespace, function, arguments):
    """One number that depends, not linearly, on each float result and written argument."""
    copies = [x.copy() for x in arguments]
    total = 0.0
    for place, value in enumerate([*leaves(function(*copies)), *copies]):
        if isinstance(value, opreg.Tensor | np.ndarray | np.generic) and value.dtype == np.float64:
            flat = namespace.reshape(value, (-1,))
            flat = namespace.where(namespace.isnan(flat), 0.0, flat)
            phases = namespace.arange(flat.shape[0]) + place
            # Without arcsinh, a large result would swing too fast for finite differences.
            total = total + namespace.sum(namespace.sin(namespace.arcsinh(flat) + phases))
    return total


def gradients(row, tensors, create_graph=False):
    total = loss(xp, lambda *xs: row.fn(xp, *xs), tensors)
    return opreg.grad([total], [tensors[place] for place in varied(row)], create_graph=create_graph)


def as_leaves(row, arrays):
    return [opreg.tensor(x, requires_grad=place in varied(row)) for place, x in enumerate(arrays)]


def direction(row, arrays, seed):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, arrays[place].shape) for place in varied(row)]


def along(grads, steps):
    return sum((grad * step).sum() for grad, step in zip(grads, steps, strict=True))


def slope(row, function, arrays, steps):
    def at(distance):
        moved = list(arrays)
        for place, step in zip(varied(row), steps, strict=True):
            moved[place] = np.asarray(arrays[place] + distance * step)
        return float(bare(function(moved)))

    return (at(STEP) - at(-STEP)) / (2 * STEP)


def check_first(row, grads, arrays):
    steps = direction(row, arrays, 1)
    for grad, place in zip(grads, varied(row), strict=True):
        assert (grad.shape, grad.dtype) == (arrays[place].shape, np.float64)
    want = slope(row, lambda xs: loss(np, row.expect, xs), arrays, steps)
    got = along([bare(grad) for grad in grads], steps)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.slow
@each_row(differentiable)
def test_gradients_equal_finite_differences(row):
    arrays = row.inputs()
    with case("first order"):
        tensors = as_leaves(row, arrays)
        grads = gradients(row, tensors, create_graph=row.grad > 1)
        check_first(row, grads, arrays)
    if row.grad < 2:
        return
    with case("second order"):
        inner, outer = direction(row, arrays, 2), direction(row, arrays, 3)
        second = opreg.grad([along(grads, inner)], [tensors[place] for place in varied(row)])
        want = slope(
            row, lambda xs: along(gradients(row, as_leaves(row, xs)), inner), arrays, outer
        )
        got = along([bare(grad) for grad in second], outer)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.slow
@each_row(lambda row: differentiable(row) and row.traced and not row.pins)
def test_symbolic_backward_runs_at_other_sizes(row):
    with case("capture"):
        joint = opreg.capture(lambda *xs: gradients(row, xs), dynamic=True)
        graph = joint(*as_leaves(row, row.inputs()))
    for sizes in SIZES[1:]:
        with case(sizes):
            expected = run_numpy(row, row.inputs(sizes=sizes))
            arrays = row.inputs(sizes=sizes)
            # The mean of nothing is NaN, and has no slope to compare with.
            results = filter(is_array, leaves(expected.result))
            if expected.error is None and all(np.isfinite(x).all() for x in results):
                check_first(row, graph(*as_leaves(row, arrays)), arrays)


@pytest.mark.slow
@each_row(lambda row: differentiable(row) and row.traced and row.devices and row.protocol)
def test_backward_runs_on_an_absent_device(row):
    with case("abstract, on npu"):
        blanks = [
            opreg.abstract(x.shape, x.dtype, "npu", requires_grad=place in varied(row))
            for place, x in enumerate(row.inputs())
        ]
        results = leaves(row.fn(xp, *(x.copy() for x in blanks)))
        total = sum(x.sum() for x in (*results, *blanks) if getattr(x, "dtype", None) == np.float64)
        wanted = [blanks[place] for place in varied(row)]
        for grad, x in zip(opreg.grad([total], wanted), wanted, strict=True):
            assert (grad.shape, grad.dtype, grad.device) == (x.shape, x.dtype, x.device)


@pytest.mark.slow
@each_row(lambda row: differentiable(row) and row.traced and not row.opaque)
def test_gradients_survive_decomposition(row):
    with case("decomposed"):
        arrays, graph = row.inputs(), opreg.decompose(capture(row))
        tensors = as_leaves(row, arrays)
        total = loss(xp, graph, tensors)
        check_first(row, opreg.grad([total], [tensors[place] for place in varied(row)]), arrays)
