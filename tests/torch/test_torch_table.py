"""The table of ops in NumPy and in each of PyTorch's ways to run, against one oracle."""

import numpy as np
import pytest
import torch

import opreg
from tests.bridges import ops
from tests.bridges.ops import LOG, ROWS, arrays_in, map_arrays, weights
from tests.torch.torch_runners import RUNNERS, calls_in, export

pytestmark = pytest.mark.peer

TRACEABLE = [row for row in ROWS if row.op is not ops.evens]


@pytest.fixture(autouse=True)
def _native():
    ops.load_native()
    LOG.clear()
    torch.compiler.reset()


def outputs_of(row, args):
    """The outputs of the functional form, from a call of the op itself."""
    result = row.op(*args)
    written = [args[i] for i in row.written]
    if row.op is ops.scale_:
        assert result is written[0]
        return written
    return arrays_in(result) + written


def all_rows(rows):
    """One function for many rows, as Inductor is slow to start on each."""

    def run(*tensors):
        given = iter(tensors)
        return [outputs_of(row, map_arrays(lambda _: next(given), plain[row.name])) for row in rows]

    # Dynamo would take NumPy's examples for inputs.
    plain = {row.name: map_arrays(torch.from_numpy, row.args()) for row in rows}
    return run


def close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_numpy(row):
    leaves = map_arrays(lambda x: opreg.tensor(x, requires_grad=True), row.args())
    outputs = outputs_of(row, map_arrays(lambda x: x * 1, leaves))
    for actual, expected in zip(outputs, row.outputs(*row.args()), strict=True):
        close(actual, expected)
    if outputs:
        found = opreg.grad(outputs, arrays_in(leaves), weights(outputs))
        for actual, expected in zip(
            found, row.gradients(row.args(), weights(outputs)), strict=True
        ):
            close(actual, expected)


# A decomposed program writes by aten.copy, for which PyTorch has no derivative.
@pytest.mark.parametrize(
    ("way", "needs_grad"),
    [(way, False) for way in RUNNERS] + [(way, True) for way in RUNNERS if "decomposed" not in way],
)
def test_torch(way, needs_grad):
    rows = ROWS if way == "eager" else TRACEABLE
    leaves = [
        [torch.tensor(x, requires_grad=needs_grad) for x in arrays_in(row.args())] for row in rows
    ]
    inputs = [[x * 1 for x in own] for own in leaves]
    results = RUNNERS[way](all_rows(rows))(*arrays_in(inputs))

    assert [("seen", ROWS[-2].example[0].tolist())] == LOG
    for row, outputs, own in zip(rows, results, inputs, strict=True):
        expected = row.outputs(*row.args())
        for actual, wanted in zip(outputs, expected, strict=True):
            assert actual.dtype == torch.float32
            close(actual, wanted)
        for i, (tensor, before) in enumerate(zip(own, arrays_in(row.args()), strict=True)):
            close(tensor, expected[-1] if i in row.written else before)
            assert (tensor._version > 0) == (i in row.written)
    if not needs_grad:
        return
    seeds = [torch.from_numpy(w) for outputs in results for w in weights(outputs)]
    torch.autograd.backward(arrays_in(results), seeds)
    for row, outputs, own in zip(rows, results, leaves, strict=True):
        for leaf, wanted in zip(own, row.gradients(row.args(), weights(outputs)), strict=True):
            close(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, wanted)


@pytest.mark.parametrize("strict", [False, True])
def test_each_op_is_one_node(strict):
    tensors = [torch.from_numpy(x) for row in TRACEABLE for x in arrays_in(row.args())]
    calls = calls_in(export(all_rows(TRACEABLE), tensors, strict=strict))
    assert calls == [f"{row.op.name.replace('::', '.')}.default" for row in TRACEABLE]
    assert not LOG


@pytest.mark.parametrize("way", ["aot_eager", "export", "strict export"])
def test_a_view_is_refused_in_a_whole_graph(way):
    error = opreg.UnsupportedError if way == "export" else torch._dynamo.exc.Unsupported
    with pytest.raises(error, match="table::evens cannot be traced by PyTorch: it returns a view"):
        RUNNERS[way](lambda x: ops.evens(x) + 1)(torch.ones(4))


def test_a_view_runs_between_graphs():
    @torch.compile(backend="aot_eager")
    def bump(x):
        y = x * 2
        ops.evens(y).add_(1)
        return y + 1

    assert bump(torch.ones(4)).tolist() == [4, 3, 4, 3]
