"""Random ufunc calls, over every kind of operand and option, by the short way and by the op."""

import contextlib
import random

import ml_dtypes
import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg.numpy._pointwise import OPS
from tests.numpy.compare import CAUGHT, case

UFUNCS = [ufunc for ufunc, op in OPS.items() if op.name.startswith("opreg::") and ufunc.nin < 3]
DTYPES = [*"? i1 u1 i4 i8 u8 f2 f4 f8 c8".split(), ml_dtypes.bfloat16]  # noqa: SIM905
SHAPES = [(), (3,), (3,), (2, 3), (2, 3), (2, 1), (1, 3), (0, 3)]
NUMBERS = [0, 1, 2, -1, 300, 0.5, -2.0, 1e300, True, 1j]


class Watching(opreg.Mode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs)


def array(rng, dtype=None):
    shape = rng.choice(SHAPES)
    values = [rng.choice([0, 1, 2, 3, 2.5]) for _ in range(int(np.prod(shape)))]
    return np.reshape(values, shape).astype(dtype or rng.choice(DTYPES))


def random_call(seed, wrap):
    """The same call for each `wrap`, which is applied to the arrays that are to be Tensors."""
    rng = random.Random(seed)
    ufunc = rng.choice(UFUNCS)
    # NumPy's logical ufuncs overflow on an integer past 64 bits, whose truth opreg just takes.
    numbers = NUMBERS if ufunc.__name__.startswith("logical") else [*NUMBERS, 2**63, -(2**70)]
    kinds = [
        lambda: wrap(array(rng)),
        lambda: rng.choice(numbers),
        lambda: array(rng),
        lambda: array(rng, "i8").tolist(),
        lambda: np.dtype(rng.choice(DTYPES)).type(2),
    ]
    inputs = [kinds[0](), *[rng.choice(kinds)() for _ in range(ufunc.nin - 1)]]
    rng.shuffle(inputs)
    options = {}
    if rng.random() < 0.5:
        options["out"] = tuple(wrap(array(rng)) for _ in range(ufunc.nout))
        if rng.random() < 0.4:
            options["where"] = wrap(array(rng, "?"))
    if rng.random() < 0.25:
        options["dtype"] = rng.choice(DTYPES)
    if rng.random() < 0.3:
        options["casting"] = rng.choice(["no", "safe", "unsafe", "unsafe"])
    return ufunc, inputs, options


def outcome(seed, wrap):
    ufunc, inputs, options = random_call(seed, wrap)
    try:
        results = ufunc(*inputs, **options)
    except CAUGHT as error:
        return error
    return results if ufunc.nout > 1 else (results,)


def disagreement(seed):
    want, got = outcome(seed, lambda array: array), outcome(seed, xp.asarray)
    if isinstance(want, Exception):
        return None if isinstance(got, opreg.OpregError) else f"{got!r}, but NumPy raises {want!r}"
    if isinstance(got, Exception):
        return f"{got!r}, but NumPy gives {want}"
    for mine, theirs in zip(got, want, strict=True):
        facts = mine.dtype, mine.shape, mine._scalar
        same = facts == (theirs.dtype, theirs.shape, isinstance(theirs, np.generic))
        if not same or not np.array_equal(mine.numpy(), theirs, equal_nan=True):
            return f"{mine!r}, but NumPy gives {theirs!r}"
    return None


@pytest.mark.slow
@pytest.mark.parametrize("way", [contextlib.nullcontext, Watching], ids=["short", "op"])
def test_random_calls_agree_with_numpy(way):
    for seed in range(6000):
        with case(seed), way():
            assert disagreement(seed) is None, random_call(seed, lambda array: array)
