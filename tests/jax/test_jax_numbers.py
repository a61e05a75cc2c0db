"""What JAX would change or lose with no word is right, or refused."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import custom_op
from opreg.jax import wrap

pytestmark = pytest.mark.peer

SOURCE = """
#include <cmath>
#include <opreg/opreg.hpp>

void log_(opreg::Tensor x, opreg::Tensor out) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = std::log(x.data<float>()[i] / 2);
}

OPREG_PLUGIN(m) {
  m.def("jn::native_log(Tensor x) -> Tensor");
  m.impl("jn::native_log", "CPU", log_);
  m.impl_abstract("jn::native_log", "empty_like(x)");
}
"""
SEEN = []


@pytest.fixture(scope="module")
def native_log():
    with opreg.load_inline("jax_numbers", SOURCE, flags=["-O0"]):
        yield opreg.ops.jn.native_log


def like_first(name, kernel, effectful=False):
    op = custom_op(f"jn::{name}(Tensor x) -> Tensor", effectful=effectful)(kernel)
    op.impl_abstract(lambda x: np.empty_like(x))
    return op


flip = like_first("flip", lambda x: x[::-1].copy())
noisy_flip = like_first("noisy_flip", lambda x: x[::-1].copy(), True)
log = like_first("log", lambda x: np.log(x / 2))
log.impl("Autograd")(lambda ctx, g: g * np.log(ctx.inputs.x))
noisy_log = like_first("noisy_log", lambda x: np.log(x / 2), True)


@custom_op("jn::fill(Tensor(a!) x, Tensor row) -> Tensor")
def fill(x, row):
    x[1] = row
    return x.astype(np.float32)


fill.impl_abstract(lambda x, row: np.empty_like(x, np.float32))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (jnp.int4, [-8, 7, 1, -1, 3]),
        (jnp.uint4, [15, 8, 0, 1, 3]),
        (jnp.int2, [-2, 1, 0, -1, 1]),
        (jnp.uint2, [3, 2, 0, 1, 1]),
        (jnp.float4_e2m1fn, [-6, 0.5, 0, 1.5, 3]),
    ],
)
def test_packed_dtypes(dtype, values):
    row = jnp.asarray(np.array(values).astype(dtype))
    for op in (flip, noisy_flip):
        for run in (wrap(op), jax.jit(wrap(op))):
            result = run(row)
            assert result.dtype == dtype and result.tolist() == values[::-1]
    assert jax.jit(jax.vmap(wrap(flip)))(jnp.stack([row] * 3)).tolist() == [values[::-1]] * 3
    wide, written = jax.jit(wrap(fill))(jnp.zeros((3, 5), dtype), row)
    assert written.dtype == dtype
    assert wide.tolist() == written.tolist() == [[0] * 5, values, [0] * 5]


def test_a_native_kernel_refuses_a_packed_dtype(native_log):
    with pytest.raises(Exception, match="int4"):
        jax.jit(wrap(native_log))(jnp.zeros(4, jnp.int4)).block_until_ready()


def test_kernels_keep_subnormals(native_log):
    x = np.full(3, 1e-40, np.float32)
    for op in (log, noisy_log, native_log):
        mine, xla = jax.jit(lambda x, op=op: (y := wrap(op)(x), x * y))(x)
        np.testing.assert_allclose(mine, np.log(0.5e-40), 1e-5)
        np.testing.assert_array_equal(xla, jax.jit(jnp.multiply)(x, mine))  # Its own are as before.
    gradient = jax.jit(jax.grad(lambda x: wrap(log)(x).sum()))(x)
    np.testing.assert_allclose(gradient, np.log(1e-40), 1e-5)


@pytest.mark.parametrize(
    "value", [np.int64(2**33 + 1), np.uint64(2**32), np.int64(-(2**31) - 1), 1e300, 1e-300, 1e300j]
)
def test_an_argument_that_jax_would_narrow_out_of_range_is_refused(value):
    x = np.array([value, 0], type(value))
    for run in (lambda: wrap(flip)(x), jax.jit(lambda: wrap(flip)(x))):
        with pytest.raises(opreg.OpregError, match=r"jn::flip: JAX would narrow .*jax_enable_x64"):
            run()
    with jax.enable_x64(True):
        assert jax.jit(lambda: wrap(flip)(x))().tolist() == [0, value]


def test_an_argument_in_range_is_narrowed():
    assert wrap(flip)(np.array([2**31 - 1, -(2**31)])).tolist() == [-(2**31), 2**31 - 1]
    x = np.array([0.1, np.inf, np.nan, 0])
    np.testing.assert_array_equal(wrap(flip)(x), x[::-1].astype(np.float32))


@custom_op("jn::measure(Tensor x, float scale) -> (Tensor, float)")
def measure(x, scale):
    return 2 * x, float(x.sum()) * scale


measure.impl_abstract(lambda x, scale: (np.empty_like(x), x.sum().item()))
measure.impl("Autograd")(lambda ctx, g, _: 2 * g)


def test_a_returned_number_out_of_range_is_refused():
    for run in (wrap(measure), jax.jit(wrap(measure), static_argnums=1)):
        with pytest.raises(Exception, match="JAX would narrow the float64 1e"):
            jax.block_until_ready(run(jnp.ones(1), 1e300))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_gradient_through_a_returned_number_is_refused_and_never_zero(transform):
    def loss(x, use):
        y, total = transform(lambda x: wrap(measure)(x, 1.0))(x)
        return y.sum() * use(total)

    x = jnp.ones(3)
    with pytest.raises(opreg.GradientError, match="a number that jn::measure returns"):
        jax.grad(loss)(x, lambda total: total)
    assert jax.grad(loss)(x, jax.lax.stop_gradient).tolist() == [6, 6, 6]
    assert jax.grad(loss)(x, lambda total: 1).tolist() == [2, 2, 2]


@custom_op("jn::tick(Tensor x) -> Tensor", effectful=True)
def tick(x):
    SEEN.append(len(SEEN) + 1)
    return x * SEEN[-1]


tick.impl_abstract(lambda x: np.empty_like(x))


def ticked(_=None):
    return wrap(tick)(jnp.ones(()))


def discarded(_):
    ticked()
    return 1.0


BODIES = {
    "plain": (ticked, 6),
    "unused": (discarded, 1),
    "jit": (jax.jit(ticked), 6),
    "cond": (lambda x: jax.lax.cond(True, ticked, lambda x: x, 1.0), 6),
    "unused in cond": (lambda x: jax.lax.cond(x > 0, discarded, lambda x: 1.0, x), 1),
    "while": (lambda x: jax.lax.while_loop(lambda v: v < 1, ticked, 0.0), 6),
    "scan": (lambda x: jax.lax.scan(lambda c, _: (ticked(), None), 0.0, length=1)[0], 6),
}


@pytest.mark.parametrize("name", BODIES)
def test_an_effect_runs_in_each_step_of_a_differentiated_loop(name):
    body, slope = BODIES[name]

    def fn(x):
        return jax.lax.fori_loop(0, 3, lambda i, c: c * body(c), x)

    second = jax.grad(jax.grad(lambda x: fn(x) * x / 2))
    for run in (jax.grad(fn), jax.jit(jax.grad(fn)), jax.grad(jax.jit(fn)), second):
        SEEN.clear()
        assert run(1.0) == slope
        jax.effects_barrier()
        assert SEEN == [1, 2, 3]


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, opreg
from jax.sharding import PartitionSpec as P
from opreg.jax import wrap

seen = {0: [], 1: []}

@opreg.custom_op("jn::note(Tensor x, str word) -> ()", effectful=True)
def note(x, word):
    seen[int(x[0])].append(word)

def body(x):
    slow = jnp.ones((300, 300)) * x[0]
    wrap(note)((slow @ slow @ slow).sum() * 0 + x, "first")
    wrap(note)(x, "second")
    return jax.lax.fori_loop(0, 2, lambda i, c: (wrap(note)(x, "step"), 2 * c)[1], x)

mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
fn = jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
assert jax.jit(fn)(jnp.arange(2.0)).tolist() == [0, 4]
assert jax.jit(jax.grad(lambda x: fn(x).sum()))(jnp.arange(2.0)).tolist() == [4, 4]
jax.effects_barrier()
assert seen[0] == seen[1] == ["first", "second", "step", "step"] * 2, seen
"""


def test_each_shard_keeps_the_order_of_its_effects():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-c", SHARDED], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_narrow_weight_gets_the_gradient_of_every_row(dtype):
    with opreg.Library("jn") as library:
        op = library.define("scale(Tensor x, Tensor w) -> Tensor")
        op.impl("Composite")(lambda x, w: x * w)
        gradient = jax.grad(lambda w: wrap(op)(jnp.ones((4096, 2), dtype), w).sum())
        for run in (gradient, jax.jit(gradient)):
            assert run(jnp.ones(2, dtype)).tolist() == [4096, 4096]
