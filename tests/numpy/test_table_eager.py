"""Every row on real and on abstract Tensors, against NumPy."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import assert_matches, bare, case, each_row, is_array, leaves, run_numpy
from tests.numpy.table import SIZES


def variants(row, *, data):
    """Options for `row.inputs`. Without `data`, only those that differ in shape or dtype."""
    for dtype in row.dtypes:
        yield {"dtype": dtype}
        if data and row.special:
            yield {"dtype": dtype, "special": True}
    for sizes in SIZES[1:]:
        yield {"sizes": sizes}
    if row.any_rank:
        yield {"zero_d": True}
    if data:
        yield {"layout": "F"}
        yield {"layout": "strided"}


def steps(array):
    """The strides that matter: those of axes with more than one element."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [stride for size, stride in pairs if size > 1 and array.size]


def check_eager(row, namespace, inputs):
    expected = run_numpy(row, row.inputs(**inputs))
    arrays = row.inputs(**inputs)
    tensors = [xp.asarray(array) for array in arrays]
    if expected.error is not None:
        with pytest.raises(expected.caught_by) as raised:
            row.fn(namespace, *tensors)
        assert isinstance(raised.value, opreg.OpregError), repr(raised.value)
        return
    result = row.fn(namespace, *tensors)
    assert_matches(row, result, arrays, expected)
    for mine, theirs in zip(leaves(result), leaves(expected.result), strict=True):
        if not is_array(theirs):
            continue
        assert isinstance(mine, opreg.Tensor)
        assert mine._scalar == isinstance(theirs, np.generic), "scalar or 0-d array"
        if isinstance(theirs, np.ndarray):
            assert bare(mine).flags.writeable == theirs.flags.writeable, "writeable"
            assert not row.layout or steps(bare(mine)) == steps(theirs), "layout"


@each_row()
def test_equals_numpy(row):
    with case("the example"):
        error = run_numpy(row, row.inputs()).error
        assert error is None, f"NumPy rejects the row itself: {error!r}"
    for inputs in variants(row, data=True):
        with case(inputs):
            check_eager(row, xp, inputs)


@each_row(lambda row: row.protocol and row.oracle is None and row.args)
def test_numpy_spelling_reaches_opreg(row):
    with case("np.<function>(tensor)"):
        check_eager(row, np, {})


@each_row(lambda row: row.traced)
def test_abstract_equals_real(row):
    for inputs in variants(row, data=False):
        with case(inputs):
            arrays = row.inputs(**inputs)
            blanks = [opreg.abstract(array.shape, array.dtype) for array in arrays]
            expected = run_numpy(row, arrays)
            if isinstance(expected.error, TypeError):
                with pytest.raises(TypeError):
                    row.fn(xp, *blanks)
            # Any other error may come from the data, which an abstract call does not see.
            if expected.error is not None:
                continue
            result = row.fn(xp, *blanks)
            for mine, theirs in zip(leaves(result), leaves(expected.result), strict=True):
                if is_array(theirs):
                    assert mine.dtype == theirs.dtype
                    assert mine._scalar == isinstance(theirs, np.generic), "scalar or 0-d array"
                    for size, real in zip(mine.shape, theirs.shape, strict=True):
                        assert not isinstance(size, int) or size == real, (mine, theirs.shape)


@each_row(lambda row: row.traced and row.args and row.devices)
def test_runs_on_an_absent_device(row):
    """The constants that a function makes must follow the arguments."""
    with case("abstract, on npu"):
        blanks = [opreg.abstract(x.shape, x.dtype, "npu") for x in row.inputs()]
        results = [x for x in leaves(row.fn(xp, *blanks)) if isinstance(x, opreg.Tensor)]
        assert not row.protocol or {str(x.device) for x in results} <= {str(blanks[0].device)}
