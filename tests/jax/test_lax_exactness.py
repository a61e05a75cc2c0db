"""Where XLA by itself would silently differ from NumPy."""

import itertools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import _nn
from opreg._core.registry import all_ops
from opreg.jax._lax import RULES, holds
from tests.jax.lax_programs import assert_identical, jax_gradients, jitted, own_gradients, wrap

pytestmark = pytest.mark.peer

f32, bf16 = np.float32, ml_dtypes.bfloat16
MULTIPLES = np.arange(1, 2000, dtype=f32) * 41
NOISE = np.random.default_rng(0).normal(size=1000).astype(f32)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_each_primitive_layer_and_opaque_op_has_a_rule():
    opaque = [
        op
        for op in all_ops()
        if op._builtin
        and op.name.startswith(("prim::", "opreg::"))
        and "Composite" not in op._impls
    ]
    layers = [getattr(_nn, name) for name in _nn.__all__]
    lacking = {op.name for op in [*opreg.primitives(), *opaque, *layers] if op.name not in RULES}
    # The data decides the size of the first. The host runs the second, and a graph holds the third
    # in its functional form, which has a Composite.
    assert lacking == {"prim::nonzero", "prim::with_gradient", "opreg::assign"}


def test_the_dtypes_that_jax_lacks():
    assert all(holds(np.dtype(each)) for each in ("?", "u8", "f2", "c16", bf16))
    lacking = (np.longdouble, np.clongdouble, ">f4", "m8[s]", "U1", ml_dtypes.float8_e8m0fnu)
    assert not any(holds(np.dtype(each)) for each in lacking)


def test_division_is_exact_whatever_the_divisor_is():
    want, divide = (
        np.arange(1, 2000),
        wrap(lambda v, d: np.floor(v / d), MULTIPLES, np.array(41, f32)),
    )
    assert (np.asarray(jax.jit(lambda v: jnp.floor(v / 41))(MULTIPLES)) != want).any()
    for got in (
        jitted(lambda v: np.floor(v / 41), MULTIPLES),
        jitted(lambda v: v // 41, MULTIPLES),
        jitted(
            lambda v, d: np.floor(v / d)[0], np.stack([MULTIPLES] * 2), np.full((2, 1), 41, f32)
        ),
        jitted(lambda d: np.floor(MULTIPLES / d), np.array(41, f32)),
        jitted(lambda v: np.floor(v / 41).mean(1), np.repeat(MULTIPLES[:, None], 64, 1)),
        jitted(lambda v: v.mean(1), np.repeat(want[:, None], 41, 1).astype(f32)),
        jax.jit(lambda v: divide(v, jnp.float32(41)))(MULTIPLES),
        jax.jit(jax.vmap(wrap(lambda v: np.floor(v / 41), np.array(1, f32))))(MULTIPLES),
        jax.jit(jax.vmap(divide, (0, None)))(np.stack([MULTIPLES] * 2), f32(41))[1],
    ):
        np.testing.assert_array_equal(got, want)


def test_exact_arithmetic_is_one_fused_loop():
    fn = wrap(lambda x: np.floor(np.tanh(x * 3 + 1) / 41 - x**3), NOISE)
    assert jax.jit(fn).lower(NOISE).compile().as_text().count(" fusion(") == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1e6 - 1e6,
        lambda x: x * 1e30 * 1e30 * 1e-30,
        lambda x: x / x[::-1] / (x + 2),
        lambda x: x / (x[::-1] / 3),
        lambda x: x / np.sqrt(x * x),
        lambda x: np.sqrt((x * 1e20) * (x * 1e20)),
        lambda x: np.isfinite(np.log(np.exp(x * 1000))) & (abs(x) > 0.2),
        lambda x: np.isnan(np.exp(abs(x) + 200) * np.exp(-abs(x) - 200)),
        lambda x: x * 0,
        lambda x: x * 0 + 0.0,
        lambda x: 0 - x * 0,
        lambda x: (x / 0) * 0,
        lambda x: np.cumsum(x * 0),
        lambda x: np.cumsum(-abs(x) * 0),
        lambda x: (x * 0)[:, None].sum(1),
        lambda x: x.astype(bf16).astype(f32),
        lambda x: (x * 1e-6).astype(np.float16).astype(f32),
        lambda x: (x * 200).astype(ml_dtypes.float8_e4m3fn).astype(f32),
        lambda x: x.astype(np.float64).astype(f32).astype(np.float64) / 3,
        lambda x: (lambda h: h * h + h)(x.astype(bf16)),
        lambda x: (lambda h: h * h + h)(x.astype(np.float16)),
    ],
)
def test_floats_are_not_rewritten_as_real_numbers(fn):
    assert_identical(jitted(fn, NOISE), fn(NOISE))


@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 11), (bf16, 8)])
def test_a_double_is_rounded_once(dtype, bits):
    x = np.array([1 + 2.0**-bits + 2.0**-40, -1 - 3 * 2.0**-bits + 2.0**-40, 1e-60, 1e60, np.nan])
    assert_identical(jitted(lambda x: x.astype(dtype), x), x.astype(dtype))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.max((1, 2)),
        lambda x: x.min(0),
        lambda x: x.argmax(-1),
        lambda x: np.isnan(np.maximum(x, 0).sum((1, 2))),
        lambda x: np.isnan(np.clip(x, 0, 1).sum((1, 2))),
        lambda x: np.sort(x.reshape(8, -1))[:, -2:],
        lambda x: _nn.MAX_POOL(x, [2, 2], [2, 2], [0, 0], [1, 1], False),
    ],
)
def test_a_nan_in_a_large_array_is_not_skipped(fn):
    """XLA hands large reductions to a library that has other rules."""
    x = np.random.default_rng(0).normal(size=(8, 128, 64)).astype(f32)
    x[0, 5, 5] = x[3] = np.nan
    assert_identical(jitted(fn, x), fn(x))


def test_floats_go_to_integers_as_in_numpy():
    x = np.array(
        [np.nan, np.inf, -np.inf, 300.7, -1.5, -129, 7e4, 3e9, -3e9, 1e19, -1e19, -0.9], f32
    )

    def casts(x):
        return [x.astype(dtype) for dtype in ("i1", "u1", "i2", "u2", "i4", "i8", "u8", "?")]

    for got, want in zip(jitted(casts, x), casts(x), strict=True):
        assert_identical(got, want)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_integer_arithmetic_at_the_ends_of_the_range(dtype):
    info = np.iinfo(dtype)
    pool = np.array([info.min, info.max, 0, 1, 2, 3, 7, 8, 32, 63, 64, 67], dtype)
    x, y = np.meshgrid(*[np.concatenate([pool, ~pool])] * 2)

    def results(x, y):
        ufuncs = (np.floor_divide, np.remainder, np.fmod, np.lcm, np.left_shift, np.right_shift)
        return [*[ufunc(x, y) for ufunc in ufuncs], x ** np.maximum(y, 0), x**67]

    for got, want in zip(jitted(results, x, y), results(x, y), strict=True):
        assert_identical(got, want)


@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_functions_are_accurate_over_their_whole_range(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = 2 ** np.concatenate([rng.uniform(-100, 100, 2000), rng.uniform(-3, 3, 6000)])
    x = (sizes * rng.choice([-1, 1], sizes.size)).astype(dtype)
    names = "exp expm1 log log1p log2 log10 sin cos tan tanh arctan arctanh sinh arcsinh cbrt"
    ufuncs = [getattr(np, name) for name in names.split()]
    for ufunc, got in zip(ufuncs, jitted(lambda x: [f(x) for f in ufuncs], x), strict=True):
        np.testing.assert_allclose(got, ufunc(x), 8 * info.eps, info.tiny, err_msg=ufunc.__name__)


def test_the_logarithm_of_a_subnormal_is_finite():
    x = np.array([1e-45, 1e-40, 1.2e-38, 0], f32)
    np.testing.assert_allclose(jitted(np.log, x), np.log(x), rtol=1e-6)


def test_the_last_of_equal_indices_wins_and_takes_the_gradient():
    index = np.random.default_rng(0).integers(-5, 5, NOISE.size)

    def put(x, values):
        x = x.copy()
        x[index] = values
        return x

    assert_identical(jitted(put, NOISE[:7], NOISE), put(NOISE[:7], NOISE))
    for got, want in zip(
        jax_gradients(put, NOISE[:7], NOISE), own_gradients(put, NOISE[:7], NOISE), strict=True
    ):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.broadcast_to(x, (4096, 2)),
        lambda x: x[np.arange(8192) % 2],
        lambda x: x * np.ones((4096, 2), bf16),
        lambda x: np.where(np.ones((4096, 2), bool), x, x[0]),
        lambda x: np.ones((4096, 2), bf16) @ x,
        lambda x: np.ones((1024, 4, 2), bf16) @ x[None, :, None],
        lambda x: np.ones((2, 1024, 2, 2), bf16) @ np.stack([x, x])[:, None, :, None],
        lambda x: _nn.LINEAR(np.ones((4096, 2), bf16), x[None], None),
    ],
)
def test_narrow_gradients_accumulate_in_float32(fn):
    assert_identical(jax_gradients(fn, np.ones(2, bf16))[0], np.full(2, 4096, bf16))


@pytest.mark.parametrize("fn", [np.prod, np.cumprod])
def test_a_zero_factor_beats_an_overflow(fn):
    x = np.array([0, *[10] * 80, *[0.1] * 79], f32)
    assert_identical(jitted(fn, x), fn(x))
    np.testing.assert_allclose(jax_gradients(fn, x)[0], own_gradients(fn, x)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda a: np.linalg.eigh(a)[1][:, -1] ** 4, np.diag([1.0, 1, 2])),
        (lambda a: np.linalg.eigvalsh(a) ** 2, np.eye(3)),
        (
            lambda a: np.linalg.svd(a)[0][:, 0] ** 4 + np.linalg.svd(a)[1][0],
            np.eye(4, 3) * [2, 1, 1],
        ),
        (np.linalg.det, np.array([[1.0, 2, 3, 4]] * 2 + [[0, 1, 5, 2], [7, 1, 1, 0]])),
        (np.max, np.array([1, np.nan, 3, np.nan])),
        (np.expm1, np.array([-50.0])),
        (lambda x: x / x[::-1], np.array([1e200, 2e200])),
    ],
)
def test_gradients_where_jaxs_own_fail(fn, x):
    (want,) = own_gradients(fn, x)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(jax_gradients(fn, x)[0], want, 1e-9, 1e-12 * abs(want).max())


def test_no_gradient_passes_through_bits():
    with pytest.raises(opreg.GradientError, match="bits of float32 read as float16"):
        jax_gradients(lambda x: x.view(np.float16), NOISE)


def test_solvers_compute_in_double_precision_as_numpy_does():
    hilbert = (1 / (np.arange(6)[:, None] + np.arange(1, 7))).astype(f32)
    got = jax.jit(wrap(np.linalg.inv, hilbert))(hilbert)
    np.testing.assert_allclose(got, np.linalg.inv(hilbert), rtol=1e-6)


def test_two_equal_rows_have_no_determinant():
    a = np.array([[0.1, 0.2], [0.1, 0.2]])
    assert jitted(lambda a: (np.linalg.det(a), *np.linalg.slogdet(a)), a) == (0, 0, -np.inf)


def test_a_program_of_32_bits_has_nothing_wider():
    def fn(x, i):
        y = np.where(x > 0, np.log(abs(x)), np.maximum(x, -1)) ** 2 / x.max() + np.clip(x, 0, 1)
        return _nn.SOFTMAX(np.sort(y), 0)[i].mean() + (i // 3 + i % 2).astype(f32).prod()

    i = np.arange(4, dtype=np.int32)
    jaxpr = jax.make_jaxpr(jax.grad(wrap(fn, NOISE, i)))(NOISE, i)
    assert not re.findall(r"[fiux]64\b", str(jaxpr))


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("key", [slice(2), slice(1), slice(None, 3, 2), np.array([1])])
def test_an_update_may_read_what_it_overwrites(rows, key):
    def fn(x):
        y = np.negative(x).reshape(rows + 1, 4, 4)
        y[key] = y[key] * y[key][:, :, ::-1]
        z = np.negative(x).reshape(rows + 1, 4, 4)
        np.add.at(z, [0], z[:1].swapaxes(1, 2))
        return y.reshape(-1), z

    x = NOISE[: (rows + 1) * 16]
    for got, want in zip(jitted(fn, x), fn(x), strict=True):
        assert_identical(got, want)


STEPS = [
    lambda x: x + x,
    lambda x: -x,
    lambda x: x // 7,
    lambda x: x.astype(np.int8),
    lambda x: x.astype(bf16),
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, f32])
def test_a_large_reduction_leaves_the_op_before_it_exact(dtype):
    """Each op needs an input and a reduction of its own, or XLA does not merge the two."""
    ends = [lambda y: y.max(1), lambda y: y.astype(f32).sum(1)]
    cases = list(itertools.product(STEPS, ends))
    column = np.arange(256)[:, None] if dtype is not f32 else np.arange(256)[:, None] / 2.003
    arrays = [column.astype(dtype).repeat(64, 1) for _ in cases]

    def fn(*xs):
        return [end(step(x)) for (step, end), x in zip(cases, xs, strict=True)]

    for got, want in zip(jitted(fn, *arrays), fn(*arrays), strict=True):
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-5)


def test_views_of_one_array_in_several_dtypes():
    def fn(x):
        x.view(np.uint8)[::3, 1:4] += 1
        return x.view(np.int32) + 1

    x = np.arange(32.0).reshape(2, 4, 4)
    assert_identical(jitted(fn, x.copy())[0], fn(x))
