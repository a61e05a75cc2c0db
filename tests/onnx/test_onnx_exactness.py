"""The places where ONNX's nearest operator, or onnxruntime's kernel, differs from NumPy."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal, assert_array_max_ulp

import opreg
import opreg.numpy as xp
from opreg._ops import gather
from opreg.onnx._rules import RULES
from tests.numpy.table import REAL
from tests.onnx.models import FAILURES, exported, session_of

pytestmark = pytest.mark.peer

DTYPES = (*REAL, *map(np.dtype, ("int16", "uint16", "uint32")))


def assert_same_bits(got, want):
    want = np.asarray(want)
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_every_primitive_has_a_rule_and_every_rule_an_op():
    assert {op.name for op in opreg.primitives()} - RULES.keys() == {"prim::with_gradient"}
    assert all(opreg.ops[name].name == name for name in RULES if not name.startswith("ufunc::"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_nan_wins_at_any_place_of_a_long_axis(dtype):
    def fn(x):
        return [f(x, axis) for f in (np.max, np.min, np.argmax, np.argmin) for axis in (0, 1)]

    x = np.random.default_rng(0).normal(size=(70, 70)).astype(dtype)
    x[np.arange(69), np.arange(69)] = x[3, 40] = np.nan
    x[5, 0], x[6, 1] = np.inf, -np.inf
    for got, want in zip(exported(fn, x)(x), fn(x), strict=True):
        assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.kind in "iu"], ids=str)
def test_integers_are_exact_and_wrap_around(dtype):
    def fn(x, y):
        n = y & 63
        totals = x.sum(0), x.sum(dtype=dtype), (x | 1).prod(1), x.cumsum(1), (x | 1).cumprod(0)
        orders = x.max(0), x.min(), x.argmax(1), np.sort(x), np.clip(x, 3, 100), np.sign(x)
        return *totals, *orders, x @ y.T, x**n, x**5, x % 7, x // y, x % y, x << n, x >> n, abs(x)

    info = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 9, 33), dtype, endpoint=True)
    with np.errstate(all="ignore"):
        wanted = fn(x, y)
    for i, (got, want) in enumerate(zip(exported(fn, x, y)(x, y), wanted, strict=True)):
        assert_array_equal(got, want, strict=True, err_msg=f"output {i}")


@pytest.mark.parametrize("optimize", [True, False])
def test_where_keeps_the_sign_of_a_zero(optimize):
    def fn(c, x, y):
        sides = (x, y, np.float32(0), np.float32(-0.0), x[0])
        return [np.where(k, a, b) for k in (c, ~c, c[0], c[1]) for a in sides for b in sides]

    arguments = np.array([True, False] * 2), *np.float32([[-0.0, -0.0, 0, 0], [0, -0.0, -0.0, 0]])
    model = exported(fn, *arguments)
    outputs = session_of(model.data, optimize).run(None, model.feeds(arguments))
    for got, want in zip(outputs, fn(*arguments), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_argsort_is_stable_with_nan_last(dtype):
    pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1], dtype)
    x = np.random.default_rng(0).choice(pool, (3, 500))
    model = exported(lambda x: np.argsort(x, kind="stable"), x, dynamic=True)
    assert_array_equal(model(x)[0], np.argsort(x, kind="stable"))


def test_the_last_of_equal_indices_wins():
    indices, updates = np.random.default_rng(0).integers(0, 9, 50_000), np.arange(50_000.0)
    model = exported(lambda x, i, u: gather.scatter(x, i, u, 0), np.zeros(10), indices, updates)
    want = np.zeros(10)
    want[indices] = updates
    assert_array_equal(model(np.zeros(10), indices, updates)[0], want)


@pytest.mark.parametrize("name", ["take", "scatter", "scatter_add"])
@pytest.mark.parametrize("columns", [2, 0])
@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_fails_even_without_checks(name, columns, index):
    def fn(x, i):
        return gather.take(x, i, 0) if name == "take" else getattr(gather, name)(x, i, x[:1], 0)

    x = np.ones((3, columns), np.float32)
    model = exported(fn, x, np.array([0]), checks=False)
    assert model(x, np.array([2]))[0].shape[1] == columns
    with pytest.raises(FAILURES):
        model(x, np.array([index]))


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.name != "bfloat16"], ids=str)
def test_the_maximum_of_nothing_is_the_lowest_value(dtype):
    def fn(x):
        return opreg.ops.prim.reduce_max(x, [0])

    x = np.ones((0, 2), dtype)
    assert_same_bits(exported(fn, np.ones((3, 2), dtype), dynamic=True)(x)[0], fn(x))


@pytest.mark.parametrize("old", ["uint8", "float16", "int32", "float64"])
@pytest.mark.parametrize("new", ["int8", "uint16", "float32", "int64"])
def test_bits_are_read_as_another_dtype(old, new):
    x = (np.arange(48, dtype=np.uint8) * 37).reshape(2, 24).view(old)
    assert_same_bits(exported(lambda x: x.view(new), x, dynamic=True)(x)[0], x.view(new))


def test_arctan_in_float64_is_accurate_everywhere():
    x = np.concatenate([np.logspace(-323, 308, 5000), np.linspace(0, 30, 5000), [math.inf]])
    x = np.concatenate([x, -x])
    (got,) = exported(np.arctan, x)(x)
    assert_array_max_ulp(got, np.arctan(x), 6)
    assert_array_equal(np.signbit(got), np.signbit(x))


def test_float64_stays_float64():
    def fn(x):
        return np.log1p(x) * 0.1 + np.expm1(x).mean() + np.tanh(x) / 3 + xp.arange(3) * 1e-300

    x = np.array([1e-20, 0.1, 2])
    model = exported(fn, x)
    codes = {tensor.data_type for tensor in model.graph.initializer}
    codes |= {a.i for node in model.graph.node for a in node.attribute if a.name == "to"}
    assert codes <= {7, 9, 11}  # int64, bool, float64
    assert_array_max_ulp(model(x)[0], fn(xp.asarray(x)).numpy(), 8)


def test_a_rounding_through_float16_is_kept():
    x = np.float32([1.0001, 1e5, 1e-9])
    with np.errstate(over="ignore"):
        want = x.astype(np.float16).astype(np.float32)
    assert_same_bits(exported(lambda x: x.astype(np.float16).astype(np.float32), x)(x)[0], want)


def test_a_broadcast_to_nothing_is_empty():
    x = np.ones((1, 2), np.float32)
    assert exported(lambda x: -np.broadcast_to(-x, (0, 2)), x)(x)[0].shape == (0, 2)


def test_of_foreign_ufuncs_only_erf_is_exported():
    x = np.linspace(-4, 4, 99, dtype=np.float32)
    model = exported(lambda x: scipy.special.erf(x), x)
    assert model.operators == ["Erf"]
    assert_array_max_ulp(model(x)[0], scipy.special.erf(x), 2)
    with pytest.raises(opreg.ExportError, match=r"ufunc::j0\.scipy, called at"):
        exported(lambda x: scipy.special.j0(x), x)
