"""`jvp` of every row against finite differences."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import assert_same, bare, case, each_row, is_array, leaves
from tests.numpy.test_table_gradient import STEP, differentiable, direction, varied

pytestmark = pytest.mark.slow


def outputs(function, arrays, places, moved):
    """The results, and the arguments afterwards, with `moved` in the given places."""
    given = dict(zip(places, moved, strict=True))
    own = [given.get(k, x).copy() for k, x in enumerate(arrays)]
    return [*leaves(function(*own)), *own]


def pushed(row, arrays, places):
    """A function from the varied arguments and their tangents to the outputs and theirs."""

    def fn(*moved):
        held = [xp.asarray(x) for x in arrays]
        return outputs(lambda *xs: row.fn(xp, *xs), held, places, moved)

    return lambda primals, tangents: opreg.jvp(fn, primals, tangents)


def differences(function, primals, tangents):
    ends = [
        function([np.asarray(x + distance * t) for x, t in zip(primals, tangents, strict=True)])
        for distance in (STEP, -STEP)
    ]
    return [
        (a - b) / (2 * STEP) if is_array(a) and a.dtype.kind in "fc" else None
        for a, b in zip(*ends, strict=True)
    ]


def assert_slopes(got, want):
    for mine, theirs in zip(got, want, strict=True):
        if theirs is not None and theirs.dtype in (np.float64, np.complex128):
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
            known = np.isfinite(theirs)
            scale = 1 + np.abs(theirs[known]).max(initial=0)
            np.testing.assert_allclose(bare(mine)[known], theirs[known], rtol=0, atol=2e-6 * scale)


def completes_a_basis(row):
    """These take the columns that have a gradient from a factor which as a whole has no tangent."""
    return row.name in ("svd-full", "qr-complete")


@each_row(completes_a_basis)
def test_a_full_factor_is_refused(row):
    arrays = row.inputs()
    with pytest.raises(opreg.GradientError, match="reduced factors"):
        pushed(row, arrays, [0])(arrays, arrays)


@each_row(lambda row: differentiable(row) and not completes_a_basis(row))
def test_tangents_equal_finite_differences(row):
    arrays, everything = row.inputs(), varied(row)
    steps = dict(zip(everything, direction(row, arrays, 1), strict=True))
    for places in [everything, *([k] for k in everything if len(everything) > 1)]:
        with case(f"tangents for {places}"):
            primals, tangents = [arrays[k] for k in places], [steps[k] for k in places]
            values, got = pushed(row, arrays, places)(primals, tangents)

            def plain(moved, places=places):
                return outputs(row.expect, arrays, places, moved)

            for mine, theirs in zip(values, plain(primals), strict=True):
                if is_array(theirs):
                    assert_same(row, bare(mine), theirs, loosen=4)
            assert_slopes(got, differences(plain, primals, tangents))


@each_row(lambda row: differentiable(row) and row.grad > 1 and not completes_a_basis(row))
def test_second_tangents_equal_finite_differences(row):
    arrays, places = row.inputs(), varied(row)
    primals = [arrays[k] for k in places]
    inner, outer = direction(row, arrays, 2), direction(row, arrays, 3)

    def first(*moved):
        return pushed(row, arrays, places)(moved, inner)[1]

    with case("second order"):
        got = opreg.jvp(first, primals, outer)[1]
        assert_slopes(got, differences(lambda moved: first(*moved), primals, outer))


@each_row(lambda row: varied(row) and not row.grad)
def test_a_function_with_no_useful_slope_keeps_its_values(row):
    """Finite differences mean nothing here. The tangents are those of the backward, or refused."""
    arrays, places = row.inputs(), varied(row)
    primals, tangents = [arrays[k] for k in places], direction(row, arrays, 1)

    def total(*moved):
        held = [xp.asarray(x) for x in arrays]
        results = outputs(lambda *xs: row.fn(xp, *xs), held, places, moved)
        return sum(xp.sum(x) for x in results if getattr(x, "dtype", None) == np.float64)

    with case("against the backward"):
        try:
            gradients = opreg.vjp(total, *primals)[1](1.0)
        except (opreg.GradientError, opreg.ConversionError):
            gradients = None
        try:
            value, tangent = opreg.jvp(total, primals, tangents)
        except (opreg.GradientError, opreg.ConversionError):
            assert gradients is None
            return
        np.testing.assert_allclose(value, bare(total(*map(xp.asarray, primals))), rtol=1e-9)
        if gradients is not None:
            want = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
            np.testing.assert_allclose(tangent, want, rtol=1e-6, atol=1e-9)
