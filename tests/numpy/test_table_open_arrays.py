"""Every row, inside a capture, on arrays that `np.array` and `np.empty` have made there."""

import numpy as np
import pytest

import opreg
from tests.numpy.compare import assert_same, each_row, is_array, leaves, run_numpy

NAMESPACES = {"numpy": np, "opreg.numpy": opreg.numpy}


def filled(x):
    array = np.empty(x.shape, x.dtype)
    array[...] = x
    return array


def check(row, fn):
    expected = run_numpy(row, row.inputs())
    got = leaves(opreg.capture(fn)(*row.inputs())(*row.inputs()))
    for mine, theirs in zip(got, leaves([expected.result, expected.inputs]), strict=True):
        if is_array(theirs):
            assert_same(row, mine, theirs)
        else:
            assert mine == theirs or (mine != mine and theirs != theirs)


def can_run(row):
    return row.traced and row.args and run_numpy(row, row.inputs()).error is None


@pytest.mark.slow
@pytest.mark.parametrize("namespace", NAMESPACES)
@each_row(can_run)
def test_after_traced_data_has_reached_them(row, namespace):
    xp = NAMESPACES[namespace if row.protocol and row.oracle is None else "opreg.numpy"]

    def fn(*inputs):
        arrays = [filled(x) for x in inputs]
        return row.fn(xp, *arrays), arrays

    check(row, fn)


@pytest.mark.slow
@each_row(lambda row: can_run(row) and row.oracle is None)
def test_before_it_has(row):
    def fn(*_):
        arrays = [np.array(x) for x in row.inputs()]
        results = [x.copy() if is_array(x) else x for x in leaves(row.fn(np, *arrays))]
        return results, arrays

    check(row, fn)
