"""Holds one run of a row against NumPy's."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import opreg
from tests.numpy.table import all_rows, is_real_float

# NumPy's errors that a user would catch. opreg's must derive from the same one.
CAUGHT = (IndexError, TypeError, ValueError, OverflowError, ZeroDivisionError)


def each_row(wanted=lambda row: True):
    rows = [row for row in all_rows() if wanted(row)]
    return pytest.mark.parametrize("row", rows, ids=[row.id for row in rows])


@contextmanager
def case(label):
    """Names the inputs in a failure, and silences the warnings that special values bring."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            yield
        except BaseException as error:
            error.add_note(f"case: {label}")
            raise


@dataclass
class Expected:
    """What NumPy did with `inputs`, which it may have written."""

    inputs: list
    result: object = None
    error: Exception | None = None

    @property
    def caught_by(self):
        return tuple(kind for kind in CAUGHT if isinstance(self.error, kind))


def run_numpy(row, arrays):
    try:
        return Expected(arrays, row.expect(*arrays))
    except CAUGHT as error:
        return Expected(arrays, error=error)


def leaves(nest):
    if isinstance(nest, tuple | list):
        return [leaf for item in nest for leaf in leaves(item)]
    return [nest]


def is_array(value):
    return isinstance(value, np.ndarray | np.generic)


def bare(value):
    return value.detach().numpy() if isinstance(value, opreg.Tensor) else value


def assert_same(row, got, want, *, loosen=1.0):
    """Shape, dtype and values, with NaN, infinities and the signs of zeros in the same places."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if not (is_real_float(want.dtype) or want.dtype.kind == "c"):
        assert np.array_equal(got, want), f"got\n{got}\nbut NumPy gives\n{want}"
        return
    if got.tobytes() == want.tobytes():
        return
    info = ml_dtypes.finfo(want.dtype)
    # A float8 has three bits of precision: eight units in the last place would accept anything.
    rtol = float(info.eps) * row.tol * loosen * {1: 1, 2: 4}.get(want.itemsize, 16)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    # Sums cancel, so the error of a small element is that of the terms, which are near 1.
    np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol)
    if row.signed_zeros and wide is np.float64:
        zeros = (want == 0) & (got == 0)
        assert np.array_equal(np.signbit(got[zeros]), np.signbit(want[zeros])), (
            f"signs of zeros: got\n{got}\nbut NumPy gives\n{want}"
        )


def assert_matches(row, result, arrays, expected, *, loosen=1.0):
    """The results, the arguments afterwards, and which of them share memory."""
    got, want = leaves(result), leaves(expected.result)
    assert len(got) == len(want)
    for mine, theirs in zip(got, want, strict=True):
        mine = bare(mine)
        if not is_array(theirs):
            assert mine == theirs or (mine != mine and theirs != theirs)
            continue
        assert_same(row, mine, theirs, loosen=loosen)
        shares = [np.shares_memory(mine, array) for array in arrays]
        assert shares == [np.shares_memory(theirs, array) for array in expected.inputs], "aliasing"
    for mine, theirs in zip(arrays, expected.inputs, strict=True):
        assert_same(row, mine, theirs, loosen=loosen)


def assert_graph_matches(row, graph, *, loosen=1.0, **inputs):
    """Runs a graph and NumPy on `row.inputs(**inputs)`. Where NumPy raises, the graph must."""
    expected = run_numpy(row, row.inputs(**inputs))
    arrays = row.inputs(**inputs)
    if expected.error is not None:
        with pytest.raises((opreg.OpregError, *expected.caught_by)):
            graph(*arrays)
        return
    assert_matches(row, graph(*arrays), arrays, expected, loosen=loosen)


def capture(row, dtype=None, **options):
    return opreg.capture(lambda *xs: row.fn(opreg.numpy, *xs), **options)(*row.inputs(dtype))


def accepted_dtypes(row, among):
    """Those of the row's dtypes for which NumPy gives a result."""
    with case("NumPy"):
        return [
            dtype
            for dtype in row.dtypes
            if dtype in among and run_numpy(row, row.inputs(dtype)).error is None
        ]
