"""Runs a program on plain NumPy and the raw kernels, and says what a caller could observe."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tests.fuzz.programs import kernels
from tests.fuzz.programs.kernels import JOURNAL

# What NumPy raises for a program that the shrinker, or another layout, has broken.
INVALID = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)


def addresses(array):
    """The address of each of its bytes, in the order of its indices."""
    start = array.__array_interface__["data"][0]
    found = np.array(start)
    for size, stride in zip((*array.shape, array.itemsize), (*array.strides, 1), strict=True):
        found = found[..., None] + stride * np.arange(size)
    return found.ravel()


def _as_strided(x, shape, strides):
    view = np.lib.stride_tricks.as_strided(x, shape, strides)
    if x.flags.c_contiguous:
        (low, high), (first, last) = map(np.lib.array_utils.byte_bounds, (x, view))
        inside = low <= first and last <= high
    else:
        inside = np.isin(addresses(view)[:: x.itemsize], addresses(x)[:: x.itemsize]).all()
    if not inside:
        raise IndexError("the view leaves its array")
    return view


def _blend(out, x):
    return np.asarray(kernels.blend(out, np.asarray(x)))


NAMES = {
    "xp": SimpleNamespace(
        as_strided=_as_strided,
        **{name: getattr(np, name) for name in ("arange", "asarray", "empty", "full", "zeros")},
    ),
    "ops": SimpleNamespace(**kernels.KERNELS, blend=_blend),
    "captured": lambda fn: fn,
    "prepared": lambda fn: fn,
}


@dataclass
class Outcome:
    outputs: list
    buffers: list
    calls: list
    effects: list


def observe(fn, arguments, buffers):
    JOURNAL.clear()
    with np.errstate(all="ignore"):
        outputs = fn(*arguments)
    return Outcome(list(outputs), buffers, list(JOURNAL.calls), list(JOURNAL.effects))


def expected(program, buffers, rearranged=False):
    """What NumPy makes of the program, which writes `buffers`. None if it is not valid."""
    try:
        fn = program.function(buffers, NAMES)
        return observe(fn, program.given(buffers, rearranged), buffers)
    except INVALID:
        return None


def sharing(outcome):
    """For each byte of the buffers and then of the outputs, the first that has its address."""
    arrays = [x for x in outcome.buffers + outcome.outputs if isinstance(x, np.ndarray)]
    parts = [addresses(array) for array in arrays]
    _, first, inverse = np.unique(np.concatenate(parts), return_index=True, return_inverse=True)
    return first[inverse]
