"""Every row in bfloat16 and float16, with each of its sizes at 4,096 in turn, against float64.

No row is chosen by name, so a function that sums or multiplies many terms cannot be missed, whether
it does so forward or in its gradient. The values are near 1, where a narrow total stops growing.
"""

import re

import ml_dtypes
import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import bare, case, each_row, is_array, leaves, run_numpy
from tests.numpy.table import SIZES, is_real_float

TERMS = 4096
UNROLLED_TERMS = 320  # For a graph that has nodes for each term.
DTYPES = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))
# In units in the last place of the largest element. A narrow total is off by 20 or more.
ULPS = 4
# Differences of a few elements, whose error is that of those elements times their weights.
CANCELLING = r"numerics-gradient.*|ufuncs-overlapping in place"
# NumPy hands no bfloat16 to DLPack or to einsum's own loop.
NO_BFLOAT16 = {"creation-from_dlpack", "products-einsum-ab,bc,cd"}
# Which of equal elements it picks, and so which gets the gradient, depends on the dtype.
OPEN_ORDER = {"sorting-argpartition"}


def floating(row):
    return [place for place, arg in enumerate(row.args) if arg.dtype is None]


def inputs(row, dtype, sizes):
    arrays, rng = row.inputs(dtype, sizes), np.random.default_rng(0)
    for place in floating(row):
        arg = row.args[place]
        nans = np.isnan(arrays[place])
        if nans.any() or arg.make is arg.lo is arg.hi is None:
            values = np.exp(rng.uniform(-0.03, 0.03, nans.shape))
            # NumPy's nan-functions do not look for NaN in bfloat16.
            arrays[place] = np.where(nans & (dtype.kind == "f"), np.nan, values).astype(dtype)
    return arrays


def exactly(row, arrays):
    return [x.astype(np.float64 if i in floating(row) else x.dtype) for i, x in enumerate(arrays)]


def floats(result, arguments):
    found = [x for x in (*leaves(result), *arguments) if is_array(x) or type(x) is opreg.Tensor]
    return [x for x in found if is_real_float(x.dtype)]


def long_sizes(row, dtype):
    """One size at 4,096, wherever NumPy takes the call and its arrays grow no faster than that."""

    def elements(sizes):
        expected = run_numpy(row, inputs(row, dtype, sizes))
        if expected.error is None:
            return sum(x.size for x in floats(expected.result, expected.inputs))
        return np.inf

    def nodes(sizes):
        graph = opreg.capture(forward(row))(*inputs(row, dtype, sizes))
        return len(opreg.decompose(graph).nodes)

    for letter in sorted(set(re.findall("[nmkb]", " ".join(arg.shape for arg in row.args)))):
        short, longer = ({**SIZES[0], letter: size} for size in (32, 64))
        if elements(longer) < 2.2 * elements(short):
            is_unrolled = row.pins and row.traced and nodes(longer) > nodes(short) + 31
            yield {**SIZES[0], letter: UNROLLED_TERMS if is_unrolled else TERMS}


def assert_close(row, got, want, dtype, what):
    assert len(got) == len(want)
    info = ml_dtypes.finfo(dtype)
    least = 8 if re.fullmatch(CANCELLING, row.id) else float(info.tiny)
    for i, pair in enumerate(zip(got, want, strict=True)):
        mine, exact = (np.asarray(bare(x)).astype(np.float64) for x in pair)
        fits = abs(exact) < float(info.max) * (1 - ULPS * float(info.eps))
        scale = max(abs(exact[fits]).max(initial=0), least)
        error = abs(mine - exact)[fits].max(initial=0) / (scale * float(info.eps))
        assert error <= ULPS, f"{what} {i} is off by {error:.1f} units in the last place"


def forward(row):
    def function(*arguments):
        copies = [x.copy() for x in arguments]
        return [y.copy() for y in floats(row.fn(xp, *copies), copies)]

    return function


def backward(function, wanted):
    def gradients(*arguments):
        results = function(*arguments)
        weights = [
            (1 + xp.arange(y.size).reshape(y.shape) % 7 / 16).astype(y.dtype) for y in results
        ]
        return opreg.grad(results, [arguments[place] for place in wanted], weights)

    return gradients


def ways(function, arguments, traced):
    yield "eager", function
    if traced:
        graph = opreg.capture(function)(*arguments)
        yield "captured", graph
        yield "decomposed", opreg.decompose(graph)


def check(row, dtype, sizes):
    arrays = inputs(row, dtype, sizes)
    wanted = [place for place in floating(row) if row.grad and row.args[place].grad]

    def tensors(values, leaves=()):
        return [opreg.tensor(x, requires_grad=i in leaves) for i, x in enumerate(values)]

    expected = run_numpy(row, exactly(row, arrays))
    for way, run in ways(forward(row), tensors(arrays), row.traced):
        want = floats(expected.result, expected.inputs)
        assert_close(row, run(*tensors(arrays)), want, dtype, f"{way}, result")
    if not wanted or row.id in OPEN_ORDER:
        return
    # The gradients in float64 are those that test_table_gradient holds to finite differences.
    gradients = backward(forward(row), wanted)
    want = gradients(*tensors(exactly(row, arrays), wanted))
    # An unrolled backward is the same ops in a graph as eagerly, and takes long to lower.
    traced = row.traced and TERMS in sizes.values()
    for way, run in ways(gradients, tensors(arrays, wanted), traced):
        assert_close(row, run(*tensors(arrays, wanted)), want, dtype, f"{way}, gradient")


def takes_narrow_floats(row):
    """The opaque ops, LAPACK's and the transforms, have no loop in a narrow float."""
    return floating(row) and any(map(is_real_float, row.dtypes)) and not row.opaque


@pytest.mark.slow
@each_row(takes_narrow_floats)
def test_narrow_floats_are_held_to_float64(row):
    for dtype in DTYPES[row.id in NO_BFLOAT16 :]:
        with case(dtype):
            for sizes in long_sizes(row, dtype):
                with case(sizes):
                    check(row, dtype, sizes)
