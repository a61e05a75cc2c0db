"""Holds a row of the table of built-in functions, run on a device, against NumPy."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._core.memory.overlap import tensors_overlap
from tests.numpy.compare import assert_same, case, is_array, leaves, run_numpy
from tests.numpy.table import SIZES
from tests.numpy.test_table_eager import steps


def variants(row, dtypes):
    usable = [dtype for dtype in row.dtypes if dtype in dtypes]
    for dtype in usable:
        # How infinities pass through complex products depends on the order of the steps.
        special = row.special and dtype != row.main_dtype and dtype.kind != "c"
        yield {"dtype": dtype, "special": special}
    if row.main_dtype in usable:
        yield from ({"sizes": SIZES[2]}, {"sizes": SIZES[3]}, {"layout": "F"})
        if row.any_rank:
            yield {"zero_d": True}


def check_row(row, device, dtypes):
    for inputs in variants(row, dtypes):
        with case(inputs):
            _check(row, device, inputs)


def _check(row, device, inputs):
    expected = run_numpy(row, row.inputs(**inputs))
    tensors = [opreg.tensor(array, device=device) for array in row.inputs(**inputs)]
    if expected.error is not None:
        with pytest.raises(opreg.OpregError):
            row.fn(xp, *tensors)
        return
    result = row.fn(xp, *tensors)
    for mine, theirs in zip(leaves(result), leaves(expected.result), strict=True):
        if not is_array(theirs):
            assert mine == theirs or (mine != mine and theirs != theirs)
            continue
        assert not row.protocol or mine.device == opreg.Device(device)
        assert_same(row, mine.numpy(), theirs, loosen=4)
        if theirs.size:
            shares = [np.shares_memory(theirs, array) for array in expected.inputs]
            assert [tensors_overlap(mine, tensor) for tensor in tensors] == shares, "aliasing"
        if row.layout and isinstance(theirs, np.ndarray):
            assert _order(mine) == _order(theirs), "layout"
    for mine, theirs in zip(tensors, expected.inputs, strict=True):
        assert_same(row, mine.numpy(), theirs, loosen=4)


def _order(array):
    return np.argsort(np.abs(steps(array)), kind="stable").tolist()
