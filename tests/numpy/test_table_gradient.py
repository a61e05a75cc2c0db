"""The gradients of every row against finite differences, along a random direction."""

import itertools

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import bare, capture, case, each_row, is_array, leaves, run_numpy
from tests.numpy.table import SIZES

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


def overwrite(array):
    """Gives each element another value, and keeps an index in range."""
    if array.dtype.kind == "b":
        np.logical_not(array, out=array)
    elif array.dtype.kind in "iu":
        array[...] = np.where(array == 0, -1 if array.dtype.kind == "i" else 1, 0)
    else:
        array[...] = 1.75 - 0.5 * array


def is_written(row, place):
    tensors = [opreg.tensor(x) for x in row.inputs()]
    row.fn(xp, *tensors)
    return tensors[place]._version > 0


def choices_of_leaves(row):
    """All that can vary, each alone, and all but each."""
    places = varied(row)
    choices = [places, *([p] for p in places), *([q for q in places if q != p] for p in places)]
    return sorted({tuple(choice) for choice in choices if choice})


def check_overwritten(row, places, hold, prepare):
    """The leaves are at `places`, and `hold` gives the others. All lose their data in between."""
    arrays, before = row.inputs(), row.inputs()
    written = [place for place in range(len(arrays)) if is_written(row, place)]
    given = [xp.asarray(x) if i in places else hold(x) for i, x in enumerate(arrays)]
    for place in places:
        given[place].requires_grad = True

    def forward(*xs):
        xs = [xp.array(x) if i in written else x for i, x in enumerate(xs)]
        return row.fn(xp, *xs), xs

    results, xs = prepare(forward)(*given)
    total = loss(xp, lambda *_: results, xs)
    for array in arrays:
        overwrite(array)
    found = dict(zip(places, opreg.grad([total], [given[p] for p in places]), strict=True))
    steps = [
        step * (p in places) for p, step in zip(varied(row), direction(row, before, 1), strict=True)
    ]
    want = slope(row, lambda xs: loss(np, row.expect, xs), before, steps)
    got = along([bare(found[p]) if p in places else 0 for p in varied(row)], steps)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.slow
@each_row(differentiable)
def test_operands_may_be_overwritten_before_the_backward(row):
    ways = {"eager": lambda fn: fn} | ({"compiled": opreg.compile} if row.traced else {})
    for places in choices_of_leaves(row):
        holds = {"wrapped": xp.asarray} | (
            {"bare": np.asarray} if len(places) < len(row.args) else {}
        )
        for way, held in itertools.product(ways, holds):
            with case((places, way, held)):
                try:
                    check_overwritten(row, places, holds[held], ways[way])
                except (opreg.ConversionError, ValueError) as error:
                    # The methods of a bare array, and writes to it, refuse a gradient.
                    is_refusal = isinstance(error.__cause__ or error, opreg.ConversionError)
                    if not (is_refusal and (way, held) == ("eager", "bare")):
                        raise
