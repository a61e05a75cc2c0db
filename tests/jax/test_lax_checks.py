"""What NumPy refuses must raise in JAX too, and what cannot fail must leave no check."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import opreg
from tests.jax.lax_programs import assert_identical, jitted, wrap

pytestmark = pytest.mark.peer

X = np.array([3, 1, 4, 1.5, 9], np.float32)
GOOD, BAD = np.array([0, -5, 4], np.int32), np.array([0, 5, 1], np.int32)
FAILURES = (jax.errors.JaxRuntimeError, ValueError)
OUT_OF_BOUNDS = r"opreg::index, called at .*test_lax_checks.py:\d+: an index is out of bounds"


def pick(x, i):
    return x[i].sum()


def put(x, i):
    x = x.copy()
    x[i] = 1
    return x


def add_at(x, i):
    x = x.copy()
    np.add.at(x, i, x[:3])
    return x


def put_masked(x, i):
    x = x.copy()
    x[np.arange(5) < i[1] + 7] = x[:2]
    return x


def required(x, i):
    opreg.require((i < 5).all())
    return x.sum()


def matrix(x, i):
    """It is positive definite for GOOD, and singular for BAD."""
    return np.diag(x[:3] * (5 - i).astype(np.float32))


def poisoned(x, i):
    return x[:3, None] * np.sqrt(4.5 - i.astype(np.float32)) + np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (pick, IndexError),
        (lambda x, i: x[-i - 1], IndexError),
        (lambda x, i: np.take(x, i.astype(np.int64) + (i == 5) * (2**32 - 5)), IndexError),
        (lambda x, i: x.reshape(5, 1)[0, i // 5 * (i > 0)], IndexError),
        (lambda x, i: x[(abs(i) % 5 + (i == 5) * 5).clip(0, 5)], IndexError),
        (lambda x, i: x[np.searchsorted(np.arange(5), i)], IndexError),
        (lambda x, i: x[(i.clip(4, 5).astype(np.int8) * 26) // 26 * 2 - 4], IndexError),
        (put, IndexError),
        (add_at, IndexError),
        (put_masked, ValueError),
        (required, opreg.RequirementError),
        (lambda x, i: i ** (4 - i), ValueError),
        (lambda x, i: np.linalg.inv(matrix(x, i)), np.linalg.LinAlgError),
        (lambda x, i: np.linalg.solve(matrix(x, i), x[:3]), np.linalg.LinAlgError),
        (lambda x, i: np.linalg.cholesky(matrix(x, i)), np.linalg.LinAlgError),
        (lambda x, i: np.linalg.svd(poisoned(x, i))[1], np.linalg.LinAlgError),
        (lambda x, i: np.linalg.pinv(poisoned(x, i)), np.linalg.LinAlgError),
        (lambda x, i: np.linalg.eigvalsh(poisoned(x, i)), np.linalg.LinAlgError),
    ],
)
def test_what_numpy_refuses_raises_eagerly_and_under_jit(fn, error):
    with np.errstate(all="ignore"), pytest.raises(error):
        fn(X, BAD)
    wrapped = wrap(fn, X, GOOD)
    with pytest.raises(error, match=r"test_lax_checks.py:\d+") as raised:
        wrapped(jnp.asarray(X), jnp.asarray(BAD))
    assert isinstance(raised.value, opreg.OpregError)
    compiled = jax.jit(wrapped)
    with pytest.raises(FAILURES, match=r"test_lax_checks.py:\d+"):
        compiled(X, BAD).block_until_ready()
    np.testing.assert_allclose(compiled(X, GOOD), fn(X, GOOD), rtol=1e-5)


def in_scan(fn):
    return lambda x, i: lax.scan(
        lambda total, j: (total + fn(x, j), None), 0.0, jnp.stack([GOOD, i])
    )[0]


def batched(fn):
    return lambda x, i: jax.vmap(fn, (None, 1))(x, jnp.stack([GOOD, i], 1)).sum()


TRANSFORMS = {
    "grad": jax.grad,
    "jvp": lambda fn: lambda x, i: jax.jvp(lambda x: fn(x, i), [x], [x])[1],
    "hessian": lambda fn: jax.hessian(lambda x, i: fn(x, i) ** 2),
    "vmap": batched,
    "vmap of vmap": lambda fn: batched(batched(fn)),
    "scan": in_scan,
    "grad of scan": lambda fn: jax.grad(in_scan(fn)),
    "grad of vmap": lambda fn: jax.grad(batched(fn)),
    "grad of remat": lambda fn: jax.grad(jax.checkpoint(fn)),
    "cond": lambda fn: lambda x, i: lax.cond(x[0] > 0, fn, lambda x, i: x[0], x, i),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    ("fn", "message"), [(pick, OUT_OF_BOUNDS), (required, "the requirement .* does not hold")]
)
def test_a_check_survives_each_transform(name, fn, message):
    transformed = jax.jit(TRANSFORMS[name](wrap(fn, X, GOOD)))
    plain = TRANSFORMS[name](pick if fn is pick else lambda x, i: x.sum())
    np.testing.assert_allclose(transformed(X, GOOD), jax.jit(plain)(X, GOOD), rtol=1e-6)
    with pytest.raises(FAILURES, match=message):
        transformed(X, BAD).block_until_ready()


def test_eager_vmap_and_grad_raise_opregs_own_error():
    for transform in (batched, jax.grad):
        with pytest.raises(IndexError, match=OUT_OF_BOUNDS):
            transform(wrap(pick, X, GOOD))(jnp.asarray(X), BAD)


def test_a_passing_check_calls_no_python_and_has_no_effect(monkeypatch):
    calls = []
    monkeypatch.setattr(opreg.jax._lax.checks, "_raise_first", lambda *given: calls.append(given))
    fn = batched(wrap(pick, X, GOOD))
    assert not jax.make_jaxpr(fn)(X, GOOD).effects
    compiled = jax.jit(fn)
    compiled(X, GOOD).block_until_ready()
    assert not calls
    compiled(X, BAD).block_until_ready()
    assert len(calls) == 1


def test_a_check_survives_export():
    exported = jax.export.export(jax.jit(batched(wrap(pick, X, GOOD))))(X, GOOD)
    assert "callback" not in exported.mlir_module()
    assert exported.call(X, GOOD) == 2 * pick(X, GOOD)
    with pytest.raises(FAILURES, match=OUT_OF_BOUNDS):
        exported.call(X, BAD).block_until_ready()


SHARDED = """
import jax, numpy as np, pytest
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
from tests.jax.lax_programs import wrap

def fn(x, i):
    return x[i] / 3 + (np.gcd(i, 6) ** abs(i)).astype("f") + np.prod(x * i[0].astype("f"))

x, good, bad = np.arange(1, 6, dtype="f"), np.int32([1, 2, 3, 4]), np.int32([1, 2, 3, 5])
mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
mapped = jax.shard_map(wrap(fn, x, good[:2]), mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
split = jax.jit(wrap(fn, x, good), in_shardings=(None, NamedSharding(mesh, P("d"))))
np.testing.assert_allclose(jax.jit(mapped)(x, good), [*fn(x, good[:2]), *fn(x, good[2:])], 1e-6)
np.testing.assert_allclose(split(x, good), fn(x, good), 1e-6)
assert np.isfinite(jax.jit(jax.grad(lambda x: mapped(x, good).sum()))(x)).all()
for run in (jax.jit(mapped), split):
    with pytest.raises(Exception, match="an index is out of bounds"):
        run(x, bad).block_until_ready()
"""


def test_a_check_runs_on_each_shard():
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[[0, -1, 2], [3, 0, -4]],
        lambda x, i: np.take_along_axis(x, np.argsort(-x, 1)[:, :2], 1),
        lambda x, i: x[np.arange(3), x.argmax(1)],
        lambda x, i: x.ravel()[np.argpartition(x.ravel(), 2)[2]],
        lambda x, i: x[i.clip(0, 2)],
        lambda x, i: x[i % 3 - 1],
        lambda x, i: x[np.minimum(np.maximum(i, 0), 5) // 2, i & 3],
        lambda x, i: x[np.where(i > 0, 1, -1)],
        lambda x, i: x[(x[:, 0] > 0).sum() - 1],
        lambda x, i: x[(i > 0).astype(np.int32)],
        lambda x, i: x[0, np.searchsorted(np.sort(x[:, 0]), x)],
        lambda x, i: np.take(x, i, mode="wrap") + np.take(x, i, mode="clip"),
        lambda x, i: np.sort(x) + np.roll(x, 5, 1) + np.tril(x) + np.cumprod(x, 1),
        lambda x, i: np.pad(x, 5, "reflect") + np.pad(x, 5, "wrap") + np.pad(x, 5, "edge"),
        lambda x, i: np.median(x, 1) + np.nanmedian(x, 1) + np.quantile(x, 0.3, 1),
        lambda x, i: np.diagonal(x) + np.maximum.accumulate(x, 1)[:, -1],
        lambda x, i: np.lib.stride_tricks.sliding_window_view(x, 2, 1).sum(-1),
        lambda x, i: np.interp(x, np.arange(4.0), x[0]),
        lambda x, i: i**2 + 2 ** (i & 7) + np.lexsort((i, -i)),
    ],
)
def test_a_needless_check_leaves_nothing(fn):
    assert_no_check(fn, lambda graph: graph)


def test_nor_does_one_among_bare_primitives():
    def fn(x, i):
        return np.pad(np.sort(x), 1, "reflect"), np.roll(x, 1), np.median(x, 0), x[i & 1]

    assert_no_check(fn, opreg.decompose)


def assert_no_check(fn, prepare):
    x = np.random.default_rng(0).normal(size=(3, 4))
    with jax.enable_x64(True):
        wrapped = jax.jit(opreg.jax.wrap(prepare(opreg.capture(fn)(x, BAD))))
        traced = wrapped.trace(x, BAD)
        assert "check_all" not in str(traced.jaxpr)
        assert "custom_call" not in traced.lower().as_text()


def test_a_constant_index_out_of_bounds_is_not_taken_for_safe():
    fn = wrap(lambda x: x[np.array([1, 4])], X, dynamic=True)
    with pytest.raises((IndexError, opreg.GuardError, *FAILURES), match=r"out of bounds|>= 5"):
        jax.jit(fn)(X[:4]).block_until_ready()


def test_a_traced_number_may_start_a_slice():
    def fn(x, i):
        y, start = x.copy(), i[2].item() % 2
        y[start] = 7
        return y * x[start]

    assert_identical(jitted(fn, X, BAD), fn(X, BAD))
    with pytest.raises(FAILURES, match=r"test_lax_checks.py:\d+"):
        jitted(lambda x, i: x[i[1].item()] * 1, X, BAD)


def test_least_squares_needs_full_rank_only_for_its_residuals():
    a, b = np.ones((4, 2)), np.arange(4.0)
    np.testing.assert_allclose(jitted(lambda a, b: np.linalg.lstsq(a, b)[0], a, b), [0.75, 0.75])
    with pytest.raises(FAILURES, match="lacks full rank"):
        jitted(lambda a, b: np.linalg.lstsq(a, b)[1], a, b)
