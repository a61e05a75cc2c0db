"""Whole numerical programs under `compile`, held to plain NumPy in results and writes."""

import warnings

import numpy as np
import pytest

import opreg
from tests.compile.benchmark_programs import PROGRAMS
from tests.compile.test_ordinary_numpy import assert_same


def _with_arrays(result, arguments):
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    return [*arrays] if result is None else [result, *arrays]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_program_is_numpys(name, dynamic):
    fn, arguments = PROGRAMS[name]
    compiled = opreg.compile(fn, dynamic=dynamic)
    for n, scale in [(4, 1), (4, 1.5), (5, 1)]:
        ours, theirs = (
            [a * scale if getattr(a, "dtype", None) == np.float64 else a for a in arguments(n)]
            for _ in range(2)
        )
        with warnings.catch_warnings(action="error"):  # One would say that it ran as plain `fn`.
            got = compiled(*ours)
        assert_same(_with_arrays(got, ours), _with_arrays(fn(*theirs), theirs))
