"""Each row of the table under torch.func and forward mode, against a loop or finite differences."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import opreg
from tests.bridges import ops
from tests.bridges.ops import LOG, ROWS, arrays_in, map_arrays, weights
from tests.bridges.test_table_in_opreg import SIZE, arguments, assert_close, batches
from tests.torch.torch_runners import compiled

pytestmark = pytest.mark.peer

each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
# A whole graph holds no view, and sizes that the data decides cannot be stacked in one.
IN_GRAPHS = [row for row in ROWS if row.op not in (ops.evens, ops.positives, ops.log)]


@pytest.fixture(autouse=True)
def _native():
    ops.load_native()
    LOG.clear()


def tensors(arrays):
    return tuple(map(torch.from_numpy, arrays))


def functional(row):
    """The op as a function of flat tensors. The first output is there so that each row has one."""
    template = map_arrays(torch.from_numpy, row.args())

    def call(*given):
        feed = iter([x.clone() for x in given])
        args = map_arrays(lambda _: next(feed), template)
        result = row.op(*args)
        fresh = [] if row.op is ops.scale_ else arrays_in(result)
        return [given[0] * 0, *fresh, *[args[at] for at in row.written]]

    return call


def check_batching(row, found):
    for k in range(SIZE):
        wanted = row.outputs(*arguments(row, [x[k] for x in batches(row)]))
        assert_close([y[k] for y in found[1:]], wanted)


def check_tangents(row, found):
    primals = arrays_in(row.args())

    def at(step):
        moved = zip(primals, weights(primals), strict=True)
        return row.outputs(*arguments(row, [x + step * t.astype(np.float64) for x, t in moved]))

    assert_close(found[1:], [(a - b) / 2e-6 for a, b in zip(at(1e-6), at(-1e-6), strict=True)])


def per_sample_gradients(row):
    fn, seeds = functional(row), tensors(weights(row.outputs(*row.args())))

    def loss(*given):
        first, *outputs = fn(*given)
        return first.sum() + sum((y * w).sum() for y, w in zip(outputs, seeds, strict=True))

    return torch.vmap(torch.func.grad(loss, tuple(range(len(arrays_in(row.args()))))))


def check_gradients(row, found):
    seeds = weights(row.outputs(*row.args()))
    for k in range(SIZE):
        wanted = row.gradients(arguments(row, [x[k] for x in batches(row)]), seeds)
        assert_close([gradient[k] for gradient in found], wanted)


@each_row
def test_batching(row):
    check_batching(row, torch.vmap(functional(row))(*tensors(batches(row))))
    assert [("seen", x.tolist()) for x in batches(row)[0] if row.op is ops.log] == LOG


@each_row
def test_batching_reaches_written_arguments(row):
    given, before = batches(row), batches(row)
    torch.vmap(lambda *xs: (row.op(*arguments(row, xs)), xs[0])[1])(*tensors(given))
    for k in range(SIZE):
        args = arguments(row, [x[k] for x in before])
        row.op(*args)
        assert_close([x[k] for x in given], arrays_in(args))


@each_row
def test_forward_mode(row):
    primals = arrays_in(row.args())
    given = tensors(primals), tensors(weights(primals))
    check_tangents(row, torch.func.jvp(functional(row), *given)[1])
    with forward_ad.dual_level():
        duals = functional(row)(*map(forward_ad.make_dual, *given))
        check_tangents(row, [forward_ad.unpack_dual(y).tangent for y in duals])
    assert len(LOG) == 2 * (row.op is ops.log)


@each_row
def test_per_sample_gradients(row):
    check_gradients(row, per_sample_gradients(row)(*tensors(batches(row))))
    assert len(LOG) == SIZE * (row.op is ops.log)


def test_all_three_compiled():
    functions = [(functional(row), per_sample_gradients(row)) for row in IN_GRAPHS]
    primals = [arrays_in(row.args()) for row in IN_GRAPHS]

    def run(given):
        return [
            (torch.vmap(fn)(*batch), torch.func.jvp(fn, xs, tangents)[1], gradients(*batch))
            for (fn, gradients), (batch, xs, tangents) in zip(functions, given, strict=True)
        ]

    given = [
        (tensors(batches(row)), tensors(xs), tensors(weights(xs)))
        for row, xs in zip(IN_GRAPHS, primals, strict=True)
    ]
    for row, found in zip(IN_GRAPHS, compiled(run)(given), strict=True):
        for check, part in zip(
            (check_batching, check_tangents, check_gradients), found, strict=True
        ):
            check(row, part)


def test_elements_of_different_sizes_cannot_be_stacked():
    x = torch.tensor([[1.0, 2.0], [1.0, -2.0]])
    for fn in (ops.positives, torch.func.grad(lambda x: ops.positives(x).sum())):
        with pytest.raises(opreg.UnsupportedError, match="cannot be stacked"):
            torch.vmap(fn)(x)


def test_a_write_through_a_view_reaches_its_base():
    def bump(x, view=ops.evens):
        y = x * 2
        view(y).mul_(x[:2])
        return y

    x = torch.arange(8.0).view(2, 4)
    for transform in (torch.vmap, lambda fn: torch.vmap(torch.func.jacfwd(fn))):
        expected = transform(lambda x: bump(x, lambda y: y[::2]))(x)
        assert torch.equal(transform(bump)(x), expected)
    assert torch.equal(torch.func.functionalize(bump)(x[1]), bump(x[1]))
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        torch.func.jacrev(bump)(x[0])
    with pytest.raises(opreg.GradientError, match="only one derivative"):
        torch.func.hessian(lambda x: ops.evens(x).prod())(x[0])
