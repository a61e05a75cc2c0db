"""Each row of the table under opreg's own `vmap`, `jvp` and per-sample gradients."""

import numpy as np
import pytest

import opreg
from tests.bridges import ops
from tests.bridges.ops import LOG, ROWS, arrays_in, map_arrays, weights

SIZE = 3


@pytest.fixture(
    params=[pytest.param(r, id=r.name, marks=[pytest.mark.peer] * (r.op is ops.cube)) for r in ROWS]
)
def row(request):
    if request.param.op is ops.cube:
        ops.load_native()
    LOG.clear()
    return request.param


def arguments(row, arrays):
    feed = iter(arrays)
    return map_arrays(lambda _: next(feed), row.args())


def functional(row):
    """The op as a function of a flat list of arrays, which it leaves as they are."""

    def call(*arrays):
        args = arguments(row, [x.copy() for x in arrays])
        result = row.op(*args)
        fresh = [] if row.op is ops.scale_ else arrays_in(result)
        return [*fresh, *(args[at] for at in row.written)]

    return call


def batches(row):
    """The elements have the same signs, and so the same sizes where data decides those."""
    return [np.stack([x * (1 + k / 2) for k in range(SIZE)]) for x in arrays_in(row.args())]


def assert_close(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def test_batching(row):
    given = batches(row)
    found = opreg.vmap(functional(row))(*given)
    for k in range(SIZE):
        assert_close([y[k] for y in found], row.outputs(*arguments(row, [x[k] for x in given])))
    assert [("seen", x.tolist()) for x in given[0] if row.op is ops.log] == LOG


def test_batching_reaches_written_arguments(row):
    given, before = batches(row), batches(row)
    opreg.vmap(lambda *arrays: row.op(*arguments(row, arrays)))(*given)
    for k in range(SIZE):
        args = arguments(row, [x[k] for x in before])
        row.op(*args)
        assert_close([x[k] for x in given], arrays_in(args))


def test_elements_of_different_sizes_cannot_be_stacked():
    x = np.array([[1.0, 2.0], [1.0, -2.0]])
    with pytest.raises(opreg.UnsupportedError, match="cannot be stacked"):
        opreg.vmap(ops.positives)(x)
    assert_close([opreg.vmap(lambda x: ops.positives(x).sum())(x)], [[3, 1]])
    gradient = opreg.vmap(lambda x: opreg.vjp(lambda x: ops.positives(x).sum(), x)[1](1.0)[0])
    assert_close([gradient(x)], [[[1, 1], [1, 0]]])


def test_forward_mode(row):
    primals = arrays_in(row.args())
    tangents = weights(primals)
    values, found = opreg.jvp(functional(row), primals, tangents)

    def at(step):
        moved = [x + step * t.astype(np.float64) for x, t in zip(primals, tangents, strict=True)]
        return row.outputs(*arguments(row, moved))

    assert_close(values, at(0))
    assert_close(found, [(a - b) / 2e-6 for a, b in zip(at(1e-6), at(-1e-6), strict=True)])
    assert len(LOG) == (row.op is ops.log)


def test_per_sample_gradients(row):
    given, seeds = batches(row), weights(row.outputs(*row.args()))
    found = opreg.vmap(lambda *arrays: opreg.vjp(functional(row), *arrays)[1](seeds))(*given)
    for k in range(SIZE):
        wanted = row.gradients(arguments(row, [x[k] for x in given]), seeds)
        assert_close([gradient[k] for gradient in found], wanted)
    assert len(LOG) == SIZE * (row.op is ops.log)


@pytest.mark.parametrize("backward", [np.sign, np.round, lambda g: g * (g > 0)])
def test_a_backward_with_steps_gives_no_tangent(backward):
    with opreg.Library("table") as library:
        library.impl(ops.wave, "Autograd", override=True)(lambda ctx, grad: backward(grad))
        with pytest.raises(opreg.GradientError, match=r'must be linear.*"JVP"'):
            opreg.jvp(ops.wave, (np.ones(2),), (np.ones(2),))
