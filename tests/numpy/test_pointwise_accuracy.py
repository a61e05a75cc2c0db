"""Each ufunc on primitives alone, against NumPy: over a dtype's whole range, in relative error."""

import math

import ml_dtypes
import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._ops.pointwise import ERF
from opreg.numpy._pointwise import OPS

UFUNCS = sorted(
    (ufunc for ufunc, op in OPS.items() if op.name.startswith("opreg::") and ufunc.nin < 3),
    key=lambda ufunc: ufunc.__name__,
)
FLOATS = ("float16", "float32", "float64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)
FLOATS += (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz)
INTEGERS = ("bool", "int8", "uint8", "int16", "uint32", "int64", "uint64")
# NumPy's own answer for 0.0 against -0.0 depends on the processor.
EITHER_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin)
EXACT = """absolute add ceil copysign divide divmod fabs floor floor_divide fmod frexp heaviside
    ldexp modf multiply negative nextafter reciprocal remainder rint sign spacing sqrt square
    subtract trunc"""


class OnPrimitives(opreg.Mode):
    def dispatch(self, op, args, kwargs):
        if op.name.startswith("prim::"):
            return op(*args, **kwargs)
        with OnPrimitives():
            result = op.kernel("Composite")(*map(as_tensor, args), **kwargs)
        assert result is not NotImplemented, op
        return result


def as_tensor(value):
    return xp.asarray(value) if isinstance(value, np.ndarray) else value


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 8, 63, 64, info.max - 1, info.max]
        return np.array(near + [-1, -2, -7, info.min, info.min + 1] * (info.min < 0), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.1, 0.5, 1, 1.5, 2, 3, 8, 10]
    sizes += [1 - float(info.eps), 1 + float(info.eps), math.log(info.max) + 0.5, info.max]
    sizes = np.array([*sizes, math.inf, math.nan], np.float64)
    return np.concatenate([sizes, -sizes]).astype(dtype)


def samples(dtype, count, rng):
    """Half are random bits, which spread over every magnitude, and half are of ordinary size."""
    if dtype.kind == "b":
        return rng.random(2 * count) < 0.5
    spread = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    spread = np.where(spread == spread, spread, np.zeros((), dtype))  # No signalling NaNs.
    ordinary = rng.uniform(0, 100, count) if dtype.kind in "iu" else rng.normal(0, 2, count)
    return np.concatenate([spread, ordinary.astype(dtype)])


def operands(ufunc, dtype):
    rng, known = np.random.default_rng(0), edges(dtype)
    if ufunc.nin == 1:
        return [np.concatenate([known, samples(dtype, 1000, rng)])]
    second = np.dtype("int32") if ufunc is np.ldexp else dtype
    grid = np.meshgrid(known, edges(second))
    x, y = (np.concatenate([axis.ravel(), samples(axis.dtype, 500, rng)]) for axis in grid)
    if ufunc is np.ldexp:
        y[-1000:] = rng.integers(-2200, 2200, 1000) // rng.choice([1, 8, 64], 1000)
    if ufunc is np.power and dtype.kind == "i":
        y = np.maximum(y, 0)
    return x, y


def check(ufunc, arrays, got, want):
    assert got.dtype == want.dtype
    wrong = got != want
    if xp.isdtype(want.dtype, "real floating"):
        info = ml_dtypes.finfo(want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.maximum(abs(want), float(info.tiny))
        if ufunc in (np.logaddexp, np.logaddexp2):  # The sum of two terms, which may cancel.
            scale = np.maximum(scale, np.minimum(abs(np.maximum(*arrays).astype(np.float64)), 1))
        units = 0 if ufunc.__name__ in EXACT.split() else 4 if info.bits > 16 else 1
        near = np.isfinite(want) & (abs(got - want) <= units * float(info.eps) * scale)
        wrong &= ~near & ~(np.isnan(got) & np.isnan(want))
        if ufunc not in EITHER_ZERO:
            wrong |= (want == 0) & (got == 0) & (np.signbit(got) != np.signbit(want))
    shown = [each[wrong][:4].tolist() for each in (*arrays, got, want)]
    assert not wrong.any(), f"{arrays[0].dtype}: inputs, ours, NumPy's: {shown}"


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_decomposition_keeps_accuracy_and_special_values(ufunc):
    checked = 0
    for dtype in map(np.dtype, FLOATS + INTEGERS):
        with np.errstate(all="ignore"):
            arrays = operands(ufunc, dtype)
            try:
                want = ufunc(*arrays)
            except TypeError:
                continue
            with OnPrimitives():
                got = ufunc(*map(xp.asarray, arrays))
            pairs = zip(got, want, strict=True) if ufunc.nout > 1 else [(got, want)]
            for mine, theirs in pairs:
                check(ufunc, arrays, mine.numpy(), theirs)
        checked += 1
    assert checked >= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_whole_powers_are_exact(dtype):
    twos, tens = np.arange(-140, 128), np.arange(-30, 31)
    with OnPrimitives():
        assert xp.log2(np.ldexp(1.0, twos).astype(dtype)).tolist() == twos.tolist()
        powers = np.array([f"1e{n}" for n in tens]).astype(dtype)
        assert xp.log10(powers).tolist() == tens.tolist()


@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_erf_is_within_two_units(dtype):
    dtype = np.dtype(dtype)
    with np.errstate(all="ignore"):
        x = np.concatenate([edges(dtype), samples(dtype, 4000, np.random.default_rng(1))])
    want = np.array([math.erf(value) for value in x.astype(np.float64)])
    got = ERF.op(x)
    info = ml_dtypes.finfo(dtype)
    assert got.dtype == dtype
    np.testing.assert_allclose(
        got.astype(np.float64), want, 2 * float(info.eps), float(info.smallest_subnormal)
    )
    assert np.array_equal(np.signbit(got[x == 0]), np.signbit(x[x == 0]))


def slopes(function, arrays):
    leaves = [opreg.tensor(array, requires_grad=True) for array in arrays]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    # The last term gives a function with no slope at all a gradient of zeros.
    total = sum((result * 1.0).sum() for result in results) + 0 * sum(leaves).sum()
    return [grad.numpy() for grad in opreg.grad([total], leaves)]


@pytest.mark.parametrize(
    "function",
    [
        *(u for u in UFUNCS if f"{'d' * u.nin}->d" in [loop[: u.nin + 3] for loop in u.types]),
        lambda x: np.clip(x, 0, 2),
        lambda x: np.ldexp(x, 3),
    ],
    ids=lambda function: function.__name__,
)
def test_decomposition_keeps_the_gradient(function):
    """At zero, ties and bounds too, which real data hits often."""
    points = np.array([0, 1e-20, 0.3, 0.5, 1, 2, 7.5, 300, -0.4, -1, -2, -300])
    arrays = np.meshgrid(*[points] * getattr(function, "nin", 1))

    def decomposed(*leaves):
        with OnPrimitives():
            return function(*leaves)

    with np.errstate(all="ignore"):
        defined = np.isfinite(np.reshape(function(*arrays), (-1, *arrays[0].shape))).all(axis=0)
        for got, want in zip(slopes(decomposed, arrays), slopes(function, arrays), strict=True):
            wrong = defined & np.isfinite(want) & ~np.isclose(got, want, rtol=1e-9, atol=1e-12)
            assert not wrong.any(), [each[wrong][:6].tolist() for each in (*arrays, got, want)]
