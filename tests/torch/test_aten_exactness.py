"""Where ATen's own op, or Inductor's, gives another value, gradient or error than NumPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import opreg
import opreg.numpy as xp
from tests.numpy.compare import case, leaves
from tests.torch.aten_runs import (
    array,
    assert_close,
    assert_gradients_agree,
    module_of,
    run,
    tensors,
)

pytestmark = pytest.mark.peer

FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
UFUNCS = {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}
SCIPY = "erf erfc erfcx erfinv expit gammaln i0e i1e log_ndtr ndtr ndtri xlogy"


def extremes(dtype):
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, -7, -1, 0, 1, 2, 3, 63, 64, high // 2, high // 2 + 1, high - 1, high]
        return np.array([value for value in values if value >= low], dtype)
    if dtype.kind == "c":
        parts = np.array([np.nan, np.inf, -np.inf, 0.0, 1, -2.5, 3])
        values = np.empty((len(parts), len(parts)), dtype)
        values.real, values.imag = parts[:, None], parts
        return values.ravel()
    info = ml_dtypes.finfo(dtype)
    values = np.array([np.inf, 0, 1, 3, 0.1, 1e-12, 89, 710, 1e20, info.max, info.tiny], float)
    return np.concatenate([[np.nan], values, -values]).astype(dtype)


def assert_relatively_close(got, want):
    got = array(got)
    if want.dtype.kind in "biuc":
        return assert_close(got, want, 1e-5)
    info = np.finfo(want.dtype)
    return np.testing.assert_allclose(got, want, rtol=16 * info.eps, atol=16 * info.eps * info.tiny)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "uint64", "float32", "float64", "complex64"])
def test_ufuncs_on_all_pairs_of_extreme_values(dtype):
    x, y = (each.ravel() for each in np.meshgrid(*[extremes(np.dtype(dtype))] * 2))
    for ufunc in sorted(UFUNCS, key=str):
        with case(ufunc.__name__):
            try:
                wanted = ufunc(*(x, y)[: ufunc.nin])
            except (TypeError, ValueError):
                continue
            got = run(lambda *xs: ufunc(*xs), *(x, y)[: ufunc.nin])  # noqa: B023
            for mine, want in zip(leaves(got), leaves(wanted), strict=True):
                assert_relatively_close(mine, want)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1])
def test_constant_powers(exponent):
    with case(exponent):
        x = extremes(np.dtype(np.float32))
        assert_relatively_close(run(lambda x: x**exponent, x), x**exponent)


@pytest.mark.parametrize("name", SCIPY.split())
def test_scipys_special_functions(name):
    ufunc = getattr(scipy.special, name)
    arrays = [np.array([np.nan, -np.inf, -20, -2, -0.3, 0, 1e-9, 0.6, 7, np.inf])] * ufunc.nin
    got = run(lambda *xs: ufunc(*xs), *[x.copy() for x in arrays])
    np.testing.assert_allclose(array(got), ufunc(*arrays), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FLOAT8])
def test_a_conversion_rounds_once_and_overflows_as_numpys(dtype):
    above_ties = [1 + 2.0**-bits + 2.0**-40 for bits in (3, 4, 8, 11)]
    x = np.array([*above_ties, 0, -1, 464, 465, 1e5, 1e-10, np.inf, np.nan])
    with case(dtype):
        assert_close(run(lambda x: x.astype(dtype), x), x.astype(dtype), 0)


CONVERTED = "bool int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"


@pytest.mark.parametrize("source", CONVERTED.split())
def test_conversions_as_written_for_a_compiler(source):
    def fn(x):
        return [x.astype(dtype) for dtype in CONVERTED.split()]

    x = np.array([0, 1, 2.5, 100, 127]).astype(source)
    with case(source):
        traced = make_fx(module_of(fn, x))(*tensors(x))
        for got, want in zip(traced(*tensors(x)), fn(x), strict=True):
            assert_close(got, want, 0)


def scattered(x, i):
    x = x.copy()
    x[i] = 1
    return x


def added_at(x, i):
    x = x.copy()
    np.add.at(x, i, 1)
    return x


def required(x, i):
    opreg.require((i < 3).all())
    return x + 1


X, GOOD = np.arange(6.0).reshape(3, 2), np.array([0, 2])
SINGULAR, REGULAR = np.ones((2, 2)), np.eye(2)
FAILURES = {
    "index": (IndexError, lambda x, i: x[i], [X, GOOD], [X, np.array([0, 3])]),
    "negative": (IndexError, lambda x, i: np.take(x, i, 0), [X, GOOD], [X, np.array([0, -4])]),
    "of nothing": (
        IndexError,
        lambda x, i: opreg.ops.prim.take(x[:, :0], i, 0),
        [X, GOOD],
        [X, -GOOD],
    ),
    "scatter": (IndexError, scattered, [X, GOOD], [X, np.array([3, 0])]),
    "scatter_add": (IndexError, added_at, [X, GOOD], [X, np.array([-4, 0])]),
    "power": (ValueError, lambda x, i: i**i, [X, GOOD], [X, -GOOD]),
    "require": (opreg.RequirementError, required, [X, GOOD], [X, GOOD + 1]),
    "inv": (np.linalg.LinAlgError, np.linalg.inv, [REGULAR], [SINGULAR]),
    "solve": (np.linalg.LinAlgError, lambda a: np.linalg.solve(a, a[0]), [REGULAR], [SINGULAR]),
    "cholesky": (np.linalg.LinAlgError, np.linalg.cholesky, [REGULAR], [-REGULAR]),
}


@pytest.mark.parametrize("name", FAILURES)
def test_bad_data_raises_eagerly_batched_and_traced(name):
    error, fn, good, bad = FAILURES[name]
    module, good, bad = module_of(lambda *xs: fn(*xs), *good), tensors(*good), tensors(*bad)
    assert module(*[x.to("meta") for x in good]).shape == module(*good).shape
    with pytest.raises(error):
        module(*bad)
    with pytest.raises(error):
        torch.vmap(module)(*map(torch.stack, zip(good, bad, strict=True)))
    traced = make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*good)
    assert torch.equal(traced(*good), module(*good))
    with pytest.raises((RuntimeError, IndexError)):
        traced(*bad)


def overwritten(x, y):
    x = x.copy()
    x[np.array([1, 1, 0, 1])] = y
    return x


KINKS = {
    "ties": (lambda x: x.max(1) + 2 * x.min(), [[1, 3, 3], [1, 1, 1]]),
    "maximum": (np.maximum, [1, 2, 3], [1, 3, 2]),
    "last of equal indices": (overwritten, [1, 2, 3], [4, 5, 6, 7]),
    "zeros in a product": (lambda x: x.prod(1), [[2, 0, 3], [0, 0, 3], [0, 0, 0]]),
    "zeros in a running product": (np.cumprod, [2, 0, 3, 0, 4, 0, 0]),
    "fmod": (np.fmod, [1, 7], [0.1, 2]),
    "singular": (np.linalg.det, [[[1, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]]),
    "rank one": (np.linalg.det, [[1, 2, 3], [2, 4, 6], [0, 0, 0]]),
}


@pytest.mark.parametrize("name", KINKS)
def test_gradients_at_ties_and_zeros(name):
    fn, *arrays = KINKS[name]
    assert_gradients_agree(lambda *xs: fn(*xs), *[np.array(x, float) for x in arrays], order=2)


def gradient_of(fn, x, *rest):
    module, (x, *rest) = module_of(fn, x, *rest), tensors(x, *rest)
    result = module(x.requires_grad_(), *rest)
    return torch.autograd.grad(result, x, torch.ones_like(result))[0].double().tolist()


def test_only_what_is_largest_gets_a_gradient():
    x = np.array([[1, np.nan, 2], [-np.inf, -np.inf, -np.inf], [0, -1, -2]])
    got = gradient_of(lambda x: x.max(1)[:2].sum() + np.sqrt(x[2].max()), x)
    assert got == [[0, 1, 0], [1 / 3] * 3, [np.inf, 0, 0]]


def test_a_product_runs_from_its_first_factor():
    x = np.array([0] + [1e10] * 63, np.float32)
    assert run(lambda x: x.prod(), x) == 0
    x = np.array([1e30, 1e30, 1e-30, -1, 0], np.float32)
    with case("overflow"):
        assert_close(run(lambda x: x.cumprod(), x), x.cumprod())
    x = np.array([1e-30, 1e-30, 1e30], np.float32)
    assert gradient_of(lambda x: x.prod(), x) == pytest.approx([1, 1, 0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ones: np.broadcast_to(x, (4096, 1)),
        lambda x, ones: x * ones,
        lambda x, ones: x[np.zeros(4096, int)],
        lambda x, ones: opreg.ops.prim.take(x, np.zeros(4096, int), 0),
        lambda x, ones: opreg.ops.prim.matmul(ones, x),
    ],
)
def test_a_backward_adds_narrow_floats_in_float32(fn, dtype):
    assert gradient_of(fn, np.ones((1, 1), dtype), np.ones((4096, 1), dtype)) == [[4096]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.linalg.svd(x)[0],
        lambda x: np.linalg.qr(x, "complete")[0],
        lambda x: x.view(np.float32) * 2,
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(fn):
    with pytest.raises(opreg.GradientError, match="no gradient"):
        gradient_of(fn, X + np.eye(3, 2))


def test_slices_of_sizes_that_data_decides_export():
    def fn(x):
        picked = x[x > 0]
        padded = np.concatenate([picked[::-2], picked[1:]])
        padded[::3] = 7
        return padded, np.max(picked, initial=-1), np.sort(picked).cumprod()

    x = np.array([3.0, -1, 2, 5, 4, 1])
    exported = torch.export.export(module_of(fn, x), tuple(tensors(x))).module()
    for other in (x, -x, -abs(x)):
        for got, want in zip(exported(*tensors(other)), fn(other), strict=True):
            assert_close(got, want)


def test_inductor_finds_the_place_of_the_first_extreme_byte():
    def fn(*arrays):
        return [pick(x, axis) for x in arrays for pick in (np.argmin, np.argmax) for axis in (0, 1)]

    mask = np.random.default_rng(0).random((37, 67)) < 0.5
    arrays = mask, mask.astype(np.int8), mask.astype(np.uint8)
    compiled = torch.compile(module_of(fn, *arrays), fullgraph=True)
    for got, want in zip(compiled(*tensors(*arrays)), fn(*arrays), strict=True):
        assert_close(got, want)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_the_first_compiled_run_on_complex_numbers():
    """PyTorch makes that run under a dispatch mode."""

    def fn(z):
        return np.linalg.pinv(z), np.linalg.pinv(z.T), np.nanmax(z, 0)

    z = np.random.default_rng(0).normal(size=(5, 6)).view(complex)
    compiled = torch.compile(module_of(fn, z), fullgraph=True)
    for got, want in zip(compiled(*tensors(z)), fn(z), strict=True):
        assert_close(got, want)


def test_inductor_gives_numpys_values_and_errors():
    def fn(x, small, wide, places):
        numbers = xp if isinstance(x, opreg.Tensor) else np
        return (
            *(x.astype(dtype).astype(np.float32) for dtype in ("float16", "bfloat16")),
            *(np.floor(np.rint(x) * 41 / 41), x * 0, np.expm1(x), scipy.special.erf(x)),
            *(small + 1 > small, wide + 1 > wide, (wide * 2) >> 1, abs(wide) < 0),
            small.sum(dtype=np.int8).astype(np.int64),
            numbers.arange(5 * len(small)).astype(np.int8).astype(np.int64),
            x[places],
        )

    x = np.resize(np.array([np.nan, np.inf, 1e-9, -1e-5, 0.3, 7.77, 83, 1999], np.float32), 40)
    small, wide = (np.resize(extremes(np.dtype(dtype)), 40) for dtype in ("int32", "int64"))
    arrays = x, small, wide, np.array([39, -40])
    compiled = torch.compile(module_of(fn, *arrays), fullgraph=True)
    # What is written for a compiler must also run on ATen's own kernels.
    traced = make_fx(module_of(fn, *arrays))(*tensors(*arrays))
    for module in (compiled, traced):
        with case("compiled"):
            for got, want in zip(module(*tensors(*arrays)), fn(*arrays), strict=True):
                assert_relatively_close(got, np.asarray(want))
    for places in ([40, 0], [0, -41]):
        with pytest.raises(RuntimeError, match="out of bounds for an axis of size 40"):
            compiled(*tensors(*arrays[:3], places))
