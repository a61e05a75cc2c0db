"""`opreg.jax.wrap`, against plain NumPy and finite differences."""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
import opreg.jax
from opreg import custom_op
from opreg.jax import wrap
from tests.bridges import ops
from tests.bridges.ops import arrays_in, map_arrays, weights

pytestmark = pytest.mark.peer

ROWS = [pytest.param(row, id=row.name) for row in ops.ROWS if row.op is not ops.positives]
WITH_RESULTS = [row for row in ROWS if row.values[0].op is not ops.log]

SOURCE = """
#include <opreg/opreg.hpp>

void mix(opreg::Tensor y, std::vector<opreg::Tensor> xs, std::optional<opreg::Tensor> bias,
         int64_t at, double k, std::string word, std::vector<int64_t> pads, bool flip,
         opreg::Tensor out) {
  if (at < 0 || at >= y.numel()) throw std::out_of_range("no such place");
  float sum = bias ? bias->data<float>()[0] : 0;
  for (const opreg::Tensor& x : xs) sum += x.data<float>()[x.numel() - 1];
  y.data<float>()[at] += flip ? -k * sum : k * sum;
  for (int64_t i = 0; i < out.numel(); ++i) out.data<float>()[i] = word.size() + pads.back();
}

OPREG_PLUGIN(m) {
  m.def("jx::mix(Tensor(a!) y, Tensor[] xs, Tensor? bias, int at, float k, str word, int[] pads, "
        "*, bool flip=False) -> Tensor");
  m.impl("jx::mix", "CPU", mix);
  m.impl_abstract("jx::mix", "empty_like(y)");
}
"""


@pytest.fixture(scope="module", autouse=True)
def mix():
    ops.load_native()
    with opreg.load_inline("jax_mix", SOURCE, flags=["-O0"]):
        yield opreg.ops.jx.mix


def of_arrays(row):
    """The wrapped op as a function of its flat arrays alone, and those arrays."""
    args = row.args()

    def fn(*arrays):
        feed = iter(arrays)
        return arrays_in(wrap(row.op)(*map_arrays(lambda _: next(feed), args)))

    return fn, [jnp.asarray(x) for x in arrays_in(args)]


def assert_all_close(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_values_and_writes(row, transform):
    fn, arrays = of_arrays(row)
    ops.LOG.clear()
    assert_all_close(transform(fn)(*arrays), row.outputs(*row.args()))
    jax.effects_barrier()
    assert_all_close(arrays, arrays_in(row.args()), 0)
    assert ([("seen", arrays[0].tolist())] if row.op is ops.log else []) == ops.LOG


@pytest.mark.parametrize("row", WITH_RESULTS)
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_gradients(row, transform):
    fn, arrays = of_arrays(row)
    seeds = weights(row.outputs(*row.args()))

    def loss(arrays):
        return sum((y * w).sum() for y, w in zip(fn(*arrays), seeds, strict=True))

    assert_all_close(transform(jax.grad(loss))(arrays), row.gradients(row.args(), seeds), 1e-3)


@pytest.mark.parametrize("row", ROWS)
def test_vmap(row):
    fn, arrays = of_arrays(row)
    ops.LOG.clear()
    got = jax.jit(jax.vmap(fn))(*[jnp.stack([x, 2 * x]) for x in arrays])
    once, twice = row.outputs(*row.args()), row.outputs(*map_arrays(lambda x: 2 * x, row.args()))
    assert_all_close(got, [np.stack(pair) for pair in zip(once, twice, strict=True)])
    jax.effects_barrier()
    assert len(ops.LOG) == 2 * (row.op is ops.log)


@pytest.mark.parametrize("row", ROWS)
def test_forward_mode(row):
    fn, arrays = of_arrays(row)
    tangents = weights(arrays)

    def moved(step):
        feed = iter(tangents)
        return row.outputs(*map_arrays(lambda x: x + step * np.float64(next(feed)), row.args()))

    ops.LOG.clear()
    got = jax.jit(lambda *xs: jax.jvp(fn, xs, tuple(tangents))[1])(*arrays)
    slopes = [(a - b) / 2e-5 for a, b in zip(moved(1e-5), moved(-1e-5), strict=True)]
    assert_all_close(got, slopes, 1e-3)
    jax.effects_barrier()
    assert len(ops.LOG) == (row.op is ops.log)


@pytest.mark.parametrize("row", ROWS)
def test_per_sample_gradients(row):
    fn, arrays = of_arrays(row)
    seeds = weights(row.outputs(*row.args()))

    def loss(arrays):
        return sum(((y * w).sum() for y, w in zip(fn(*arrays), seeds, strict=True)), 0.0)

    ops.LOG.clear()
    got = jax.jit(jax.vmap(jax.grad(loss)))([jnp.stack([x, 2 * x]) for x in arrays])
    samples = row.args(), map_arrays(lambda x: 2 * x, row.args())
    each = [row.gradients(args, seeds) for args in samples]
    assert_all_close(got, [np.stack(pair) for pair in zip(*each, strict=True)], 1e-3)
    jax.effects_barrier()
    assert len(ops.LOG) == 2 * (row.op is ops.log)


def test_no_transform_takes_a_size_that_the_data_decides():
    fn = wrap(ops.positives)
    for run in (jax.vmap(fn), jax.jacfwd(fn), jax.vmap(jax.grad(lambda x: fn(x).sum()))):
        with pytest.raises(opreg.UnsupportedError, match="each shape in advance"):
            run(jnp.ones((2, 3)))


SHARDED = """
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from opreg.jax import wrap
from tests.bridges import ops

ops.load_native()
def body(x, by):
    wrap(ops.log)(x, "shard")
    return wrap(ops.scale_)(wrap(ops.cube)(x), by)

mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
fn = jax.shard_map(body, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
x, by = np.arange(4, dtype="f4"), np.array([2, 3], "f4")
assert jax.jit(fn)(x, by).tolist() == [0, 3, 16, 81]
jax.effects_barrier()
assert sorted(ops.LOG) == [("shard", [0, 1]), ("shard", [2, 3])]
dx, dby = jax.jit(jax.grad(lambda x, by: fn(x, by).sum(), (0, 1)))(x, by)
assert (dx.tolist(), dby.tolist()) == ([0, 9, 24, 81], [8, 28])
"""


def test_shard_map_on_two_devices():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", SHARDED]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@custom_op("jx::exp(Tensor x) -> Tensor")
def exp(x):
    return np.exp(x)


exp.impl_abstract(lambda x: np.empty_like(x))
exp.impl("Autograd", saves=[0])(lambda ctx, g: g * ctx.outputs[0])


@pytest.mark.parametrize(
    ("op", "reference"),
    [(exp, jnp.exp), (ops.cube, lambda x: x**3), (ops.wave, lambda x: 2 * jnp.sin(x))],
)
def test_higher_derivatives(op, reference):
    ours, theirs = (lambda x: wrap(op)(x * x)), (lambda x: reference(x * x))
    for _ in range(3):
        ours, theirs = jax.grad(ours), jax.grad(theirs)
        assert float(ours(0.7)) == pytest.approx(float(theirs(0.7)), rel=1e-4)


def test_a_backward_may_be_any_numpy_code():
    @custom_op("jx::relu(Tensor x, Tensor index) -> (Tensor, Tensor, int)")
    def relu(x, index):
        return np.maximum(x, 0), index + 1, int((x > 0).sum())

    relu.impl_abstract(lambda x, i: (np.empty_like(x), np.empty_like(i), opreg.dynamic_size()))

    @relu.impl("Autograd")
    def _(ctx, grad, grad_index, grad_count):
        result, keep = np.zeros(grad.shape, grad.dtype), ctx.inputs.x.numpy() > 0
        result[keep] = grad.numpy()[keep] * ctx.outputs[2]
        return result, None

    x, index = jnp.array([1.0, -1, 2]), jnp.arange(2)
    assert [r.tolist() for r in jax.jit(wrap(relu))(x, index)] == [[1, 0, 2], [1, 2], 2]
    assert jax.jit(jax.grad(lambda x: wrap(relu)(x, index)[0].sum()))(x).tolist() == [2, 0, 2]


def test_a_traced_number_is_an_argument():
    def fill(cache):
        def step(i, cache):
            return wrap(ops.append)(cache, cache[0] + i, i)

        return jax.lax.fori_loop(1, 3, step, cache)

    assert jax.jit(fill)(jnp.ones((3, 1))).tolist() == [[1], [2], [3]]
    assert jax.grad(lambda cache: fill(cache).sum())(jnp.ones((3, 1))).tolist() == [[3], [0], [0]]


def test_a_native_call_has_no_python_and_takes_every_kind_of_value(mix):
    def fn(y, x, at, k):
        y = wrap(mix)(y, [x, x[:1]], None, at, k, "eight ch", [1, 2])[1]
        return wrap(mix)(y, [], x, 0, 0.5, "", [7], flip=True)

    args = jnp.zeros(2), jnp.array([2.0, 3.0]), 1, 3
    text = jax.jit(fn).lower(*args).as_text()
    assert text.count("opreg_native") == 2 and "callback" not in text
    for run in (fn, jax.jit(fn)):
        assert [r.tolist() for r in run(*args)] == [[7, 7], [-1, 15]]
    with pytest.raises(
        (ValueError, jax.errors.JaxRuntimeError), match="jx::mix failed: no such place"
    ):
        jax.block_until_ready(jax.jit(fn)(*args[:2], 5, 3))


def test_effects_keep_their_order_under_jit_and_grad():
    @custom_op("jx::slow(Tensor x, float delay) -> Tensor", effectful=True)
    def slow(x, delay):
        time.sleep(delay)
        ops.LOG.append(("slow", delay))
        return x.copy()

    slow.impl_abstract(lambda x, delay: np.empty_like(x))
    slow.impl("Autograd")(lambda ctx, g: g)

    def fn(x):
        wrap(slow)(x, 0.05)
        wrap(ops.log)(x, "a"), wrap(ops.log)(x, "a")
        return wrap(slow)(x, 0.0) * 2

    for run in (jax.jit(fn), jax.jit(jax.grad(fn))):
        ops.LOG.clear()
        assert run(jnp.float32(1)) == 2
        jax.effects_barrier()
        assert ops.LOG == [("slow", 0.05), ("a", 1), ("a", 1), ("slow", 0)]


def test_bfloat16():
    x = jnp.array([0.5, 1.0], jnp.bfloat16)
    result = jax.jit(wrap(ops.scale_))(x, x)
    assert result.dtype == jnp.bfloat16 and result.tolist() == [0.25, 1]


def test_a_kernel_cannot_write_what_its_schema_does_not():
    @custom_op("jx::sneak(Tensor x) -> Tensor")
    def sneak(x):
        x += 1
        return x * 1

    sneak.impl_abstract(lambda x: np.empty_like(x))
    x = jnp.zeros(2)
    for run in (wrap(sneak), jax.jit(wrap(sneak))):
        with pytest.raises(Exception, match="read-only"):
            jax.block_until_ready(run(x))
    assert x.tolist() == [0, 0]


def test_refusals():
    @custom_op("jx::rank(Tensor x, ScalarType dtype) -> Tensor")
    def rank(x, dtype):
        return x.argsort().astype(np.float32)[1:]

    rank.impl_abstract(lambda x, dtype: np.empty_like(x, dtype))
    x = jnp.ones(2)
    with pytest.raises(opreg.UnsupportedError, match="JAX needs each shape in advance"):
        wrap(ops.positives)(x)
    with pytest.raises(opreg.UnsupportedError, match="jax_enable_x64"):
        wrap(rank)(x, np.int64)
    with pytest.raises(opreg.ResultError, match=r"float32\[2\], but the kernel .* float32\[1\]"):
        wrap(rank)(x, np.float32)
    with pytest.raises(opreg.GradientError, match="jx::rank, which has no Autograd"):
        jax.jit(jax.grad(lambda x: wrap(rank)(x, np.float32).sum()))(x)
    with pytest.raises(opreg.CallError, match="scale"):
        wrap(ops.wave)(x, "two")
    with pytest.raises(opreg.CallError, match="takes an op"):
        wrap(np.sin)


def test_a_python_number_is_differentiated_as_a_scalar():
    third = jax.grad(jax.grad(jax.grad(wrap(exp))))(1.0)
    assert third.dtype == jnp.float32 and float(third) == pytest.approx(np.e)
    assert jax.grad(wrap(ops.cube))(2.0) == 12


def test_a_gradient_through_a_number_is_refused_and_never_zero():
    x = jnp.ones(2)

    def loss(x, scale):
        return wrap(ops.wave)(x, scale).sum()

    for fn in (loss, jax.jit(loss)):
        with pytest.raises(opreg.GradientError, match="through a number"):
            jax.grad(fn, 1)(x, 3.0)
        assert_all_close(jax.grad(fn)(x, 3.0), 3 * np.cos([1, 1]))
    stopped = jax.grad(lambda x: loss(x, jax.lax.stop_gradient(x.sum())))
    assert_all_close(stopped(x), 2 * np.cos([1, 1]))


def test_an_effect_whose_result_is_unused_is_kept_in_a_differentiated_loop():
    @custom_op("jx::noted(Tensor x) -> Tensor", effectful=True)
    def noted(x):
        ops.LOG.append(float(x))
        return np.exp(x)

    noted.impl_abstract(lambda x: np.empty_like(x))
    noted.impl("Autograd", saves=[0])(lambda ctx, g: g * ctx.outputs[0])

    def step(x, _):
        wrap(noted)(x)
        return 2 * x, None

    ops.LOG.clear()
    assert jax.grad(lambda x: jax.lax.scan(step, x, length=2)[0])(1.0) == 4
    assert float(jax.grad(jax.grad(wrap(noted)))(3.0)) == pytest.approx(np.exp(3))
    jax.effects_barrier()
    assert ops.LOG == [1, 2, 3]


def test_arrays_that_jax_or_numpy_cannot_hold():
    assert wrap(ops.cube)(np.array([2, 3], ">f4")).tolist() == [8, 27]
    with pytest.raises(opreg.CallError, match="key_data"):
        wrap(ops.cube)(jax.random.key(0))


def test_a_native_kernel_is_exported_under_vmap():
    checks = [jax.export.DisabledSafetyCheck.custom_call("opreg_native_v1")]
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(wrap(ops.cube))), disabled_checks=checks)(like)
    assert exported.call(np.float32([[1, 2], [3, 4]])).tolist() == [[1, 8], [27, 64]]
