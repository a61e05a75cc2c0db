"""Composites and backwards as JAX's own ops, against the same formulas in `jax.numpy`."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
from opreg.jax import wrap
from tests.bridges import ops

pytestmark = pytest.mark.peer

X = np.array([[0.5, -1.25, 2.0], [1.5, 0.75, -0.5]], np.float32)
V = X[0]
SCALE = 2.0
_names = itertools.count()


@pytest.fixture
def make():
    with opreg.Library("jt") as library:

        def make(schema="(Tensor x) -> Tensor", saves=None, **impls):
            op = library.define(f"op{next(_names)}{schema}")
            for key, fn in impls.items():
                op.impl(key, **({"saves": saves} if key == "Autograd" else {}))(fn)
            return op

        yield make


def like(x, *others):
    return np.empty_like(x)


def callbacks(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("callback")


def total(fn):
    return lambda *args: (fn(*args) ** 2).sum()


def close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == jnp.asarray(b).dtype
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)


def in_a_loop(fn):
    return lambda x: jax.lax.scan(lambda c, _: (fn(c) / 2 + x, None), x, length=2)[0]


TRANSFORMS = {
    "grad": lambda fn: jax.grad(total(fn)),
    "grad of jit": lambda fn: jax.grad(total(jax.jit(fn))),
    "jvp": lambda fn: lambda x: jax.jvp(fn, (x,), (x + 1,)),
    "hessian": lambda fn: jax.jit(jax.hessian(total(fn))),
    "jacrev twice": lambda fn: jax.jit(jax.jacrev(jax.grad(total(fn)))),
    "jacfwd twice": lambda fn: jax.jit(jax.jacfwd(jax.jacfwd(total(fn)))),
    "grad of vmap of jit": lambda fn: jax.jit(
        jax.grad(lambda x: total(jax.vmap(jax.jit(fn), 1))(jnp.stack([x, 2 * x], 1)))
    ),
    "a loop, twice": lambda fn: jax.jit(jax.grad(total(jax.grad(total(in_a_loop(fn)))))),
    "checkpoint": lambda fn: jax.jit(jax.grad(total(jax.checkpoint(fn)))),
}


def norm(x, xp=np):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def rotated(x, xp=np):
    """It has int64 indices and float64 angles."""
    angles = xp.arange(x.shape[0]) / xp.sqrt(x.shape[0]) * x[xp.argmax(x)]
    return (xp.cos(angles) * x).astype(x.dtype)


@jax.custom_jvp
def lying_sine(x):
    return jnp.sin(x)


lying_sine.defjvp(lambda xs, ts: (lying_sine(*xs), ts[0] * (1 + lying_sine(*xs) ** 2)))


def cases(make):
    ops.load_native()
    lying = {"Autograd": lambda ctx, g: g * (1 + ctx.outputs[0] ** 2), "saves": [0]}
    return {
        "a Composite": (make(Composite=norm), lambda x: norm(x, jnp)),
        "64 bits inside": (make(Composite=rotated), lambda x: rotated(x, jnp)),
        "a native kernel": (ops.cube, lambda x: x**3),
        "an Autograd impl": (make(Composite=lambda x: np.sin(x), **lying), lying_sine),
    }


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "case", ["a Composite", "64 bits inside", "a native kernel", "an Autograd impl"]
)
def test_transforms_agree_with_jax(make, case, name):
    op, formula = cases(make)[case]
    transform, x = TRANSFORMS[name], jnp.asarray(V)
    if (case, name) == ("an Autograd impl", "a loop, twice"):  # JAX loses a custom_jvp there.
        unrolled = total(lambda x: formula(formula(x) / 2 + x) / 2 + x)
        want = jax.jit(jax.grad(total(jax.grad(unrolled))))(x)
    else:
        want = jax.jit(transform(formula))(x)
    close(transform(wrap(op))(x), want)
    assert not jax.config.jax_enable_x64


def test_no_callback_is_left(make):
    for name, (op, _) in cases(make).items():
        for fn in (wrap(op), jax.grad(total(wrap(op))), jax.hessian(total(wrap(op)))):
            assert "callback" not in str(jax.make_jaxpr(fn)(V)), name
    assert callbacks(jax.grad(total(wrap(ops.cube))), V) == 0
    text = str(jax.make_jaxpr(jax.vmap(wrap(make(Composite=norm))))(X))
    assert "scan" not in text and "while" not in text and "with_x64" not in text


def test_64_bit_intermediates_are_exact(make):
    def hashed(x):
        return ((x.astype(np.int64) * 2654435761 >> 20) % 1000).astype(np.int32)

    def cancelled(x):
        x = x.astype(np.float64)
        return ((x + 1e9) * x - 1e9 * x).astype(np.float32)

    i = np.array([[3, 2**31 - 1, -77]], np.int32)
    assert jax.vmap(jax.jit(wrap(make(Composite=hashed))))(i).tolist() == hashed(i).tolist()
    fn = jax.jit(wrap(make(Composite=cancelled)))
    close(jax.value_and_grad(lambda x: fn(x).sum())(V), ((V * V).sum(), 2 * V))


def test_a_kernel_runs_once_beside_64_bit_values(make):
    calls = []

    def kernel(x):
        calls.append(x.dtype)
        return np.exp(x)

    inner = make(CPU=kernel, Abstract=like, Autograd=lambda ctx, g: g * ctx.outputs[0], saves=[0])
    outer = make(Composite=lambda x: (inner(x.astype(np.float64)) ** 2).astype(np.float32))
    got = jax.jit(jax.value_and_grad(lambda x: wrap(outer)(x).sum()))(V)
    close(got, (np.exp(2 * V).sum(), 2 * np.exp(2 * V)))
    assert calls == [np.float64]


def test_writes_views_lists_and_numbers(make):
    def composite(cache, rows, at, by):
        cache[at] = rows[0] * by
        rows[1][::2] += 1
        return cache[1:], len(rows), None

    schema = "(Tensor(a!) cache, Tensor(b!)[] rows, int at, float by) -> (Tensor(a), int, Tensor?)"
    fn = wrap(make(schema, Composite=composite))
    cache = np.stack([X[0], 3 * V])
    want = cache[1:], np.int32(2), None, cache, [V, V + np.float32([1, 0, 1])]
    for run in (fn, jax.jit(fn), jax.jit(fn, static_argnums=(2, 3))):
        close(run(X, [V, V], -1, 3.0), want)
    assert "callback" not in str(jax.make_jaxpr(fn)(X, [V, V], 1, 3.0))
    close(jax.grad(lambda row: jax.jit(fn)(X, [row, V], 1, 3.0)[0].sum())(V), 3 + 0 * V)
    with pytest.raises(Exception, match=r"out of|assumed"):
        jax.block_until_ready(jax.jit(fn)(X, [V, V], 2, 3.0))


def test_a_traced_number_that_decides_a_branch_reaches_the_composite(make):
    op = make("(Tensor x, int n) -> Tensor", Composite=lambda x, n: x * 2 if n > 1 else -x)
    op.impl("Abstract")(like)
    fn = jax.jit(wrap(op))
    close([fn(V, 2), fn(V, 1)], [2 * V, -V])


def test_an_int_for_a_float_is_a_float(make):
    def composite(x, ks):
        return (x * ks[0]).astype(np.float32)

    fn, x = wrap(make("(Tensor x, float[]? ks) -> Tensor", Composite=composite)), np.int8([100])
    three = jnp.int32(3)
    assert jax.jit(fn)(x, [3]).item() == jax.jit(lambda x: fn(x, [three]))(x).item() == 300


def test_an_eager_gradient_is_that_under_jit(make):
    spectrum = wrap(make(Composite=lambda x: np.abs(np.fft.fft(x))))
    close(jax.grad(total(spectrum))(V), 6 * V)
    pair = wrap(make("(Tensor x) -> (Tensor, Tensor)", Composite=lambda x: (2 * x, x * np.inf)))
    gradient = jax.grad(lambda x: pair(x)[0].sum())
    close([gradient(V), jax.jit(gradient)(V)], [0 * V + 2] * 2)


def test_constants_that_compare_equal_have_their_own_traces(make):
    fn = wrap(make("(Tensor x, Scalar k) -> Tensor", Composite=lambda x, k: 1 / (x * k)))
    found = [jax.jit(lambda x, k=k: fn(x, k))(V[:1]).item() for k in (0.0, -0.0)]
    assert found == [np.inf, -np.inf]


def test_a_kernel_that_takes_the_call_comes_first(make):
    op = make(Composite=lambda x: x + 1)
    op.impl("CPU", when=lambda x: x.ndim == 2)(lambda x: x + 100)
    fn = jax.jit(wrap(op))
    close([fn(V), fn(X)], [V + 1, X + 100])
    assert callbacks(wrap(op), V) == 0 and callbacks(jax.grad(lambda x: fn(x).sum()), X) == 0


def test_a_backward_that_is_not_linear_serves_reverse_mode_alone(make):
    fn = wrap(make(Composite=lambda x: x * 1, Autograd=lambda ctx, g: np.clip(g, -1.5, 1.5)))
    close(jax.jit(jax.grad(total(fn)))(V), np.clip(2 * V, -1.5, 1.5))
    with pytest.raises(opreg.GradientError, match="linear"):
        jax.jvp(fn, (V,), (V,))


def test_a_backward_with_a_mask_is_transposed(make):
    backward = lambda ctx, g: np.where(ctx.inputs.x > 0, 3 * g, 0)  # noqa: E731
    fn = wrap(make(Composite=lambda x: np.rint(x), Autograd=backward, saves=["x"]))
    close(jax.jit(jax.jacfwd(fn))(V), np.diag(np.float32([3, 0, 3])))


def test_a_jvp_impl_gives_the_tangents(make):
    fn = wrap(make(Composite=lambda x: x * x, JVP=lambda ctx, t: 7 * t * ctx.inputs.x))
    close(jax.jit(lambda x: jax.jvp(fn, (x,), (x,)))(V), (V * V, 7 * V * V))
    close(jax.jit(jax.grad(lambda x: fn(x).sum()))(V), 2 * V)


def test_the_composite_is_the_derivative_of_a_kernel(make):
    fn = wrap(make(CPU=norm, Composite=norm))
    for transform in (TRANSFORMS["hessian"], lambda fn: jax.jit(jax.jacfwd(fn))):
        close(transform(fn)(V), transform(lambda x: norm(x, jnp))(V))


def test_a_composite_that_branches_on_data_is_one_opaque_call(make):
    op = make(Composite=lambda x: x * x if x.sum() > 0 else -x, Abstract=like)
    fn = jax.jit(jax.value_and_grad(lambda x: wrap(op)(x).sum()))
    close([fn(V), fn(-V)], [((V * V).sum(), 2 * V), (V.sum(), 0 * V - 1)])
    close([jax.jvp(wrap(op), (x,), (V,))[1] for x in (V, -V)], [2 * V * V, -V])


@pytest.mark.parametrize("holder", [[2.0], {0: 2.0}, np.array([2.0], np.float32)], ids=type)
def test_an_impl_that_reads_a_mutable_object_follows_it(make, holder):
    inner = make(Composite=lambda x: x * holder[0])
    outer = make(Composite=lambda x: inner(x) + 1, Autograd=lambda ctx, g: g * holder[0])
    fn = jax.jit(jax.value_and_grad(lambda x: wrap(outer)(x).sum()))
    for scale in (2.0, 5.0):
        holder[0] = scale
        close(fn(V), ((V * scale + 1).sum(), 0 * V + scale))


def test_a_plain_name_is_bound_when_jax_traces(make, monkeypatch):
    op = make(Composite=lambda x: x * SCALE)
    gradient = jax.grad(lambda x: wrap(op)(x).sum())
    jitted = jax.jit(gradient)
    close([gradient(V), jitted(V)], [0 * V + 2] * 2)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    close([gradient(V), jitted(V)], [0 * V + 3, 0 * V + 2])


def test_an_effect_of_python_happens_in_each_call(make):
    seen = []
    fn = jax.jit(wrap(make(Composite=lambda x: seen.append(1) or x + 1, Abstract=like)))
    close([fn(V), fn(V)], [V + 1] * 2)
    assert seen == [1, 1]


def test_a_change_of_impls_reaches_what_was_jitted(make):
    inner = make(Composite=lambda x: 2 * x)
    outer = make(Composite=lambda x: inner(x) + 1)
    fn = jax.jit(jax.value_and_grad(lambda x: wrap(outer)(x)))

    def found():
        return [float(each) for each in fn(np.float32(1))]

    assert found() == [3, 2]
    with opreg.Library("jt") as library:
        library.impl(inner.name, "Composite", override=True)(lambda x: 4 * x)
        assert found() == [5, 4]
        library.impl(inner.name, "Autograd")(lambda ctx, g: 7 * g)
        assert found() == [5, 7]
        library.impl(inner.name, "Autograd", override=True)(lambda ctx, g: 8 * g)
        assert found() == [5, 8]
        library.impl(outer.name, "CPU")(lambda x: x - 1)
        assert found() == [0, 8]
    assert found() == [3, 2]


def test_a_change_to_an_op_that_was_not_traced_keeps_the_caches(make):
    traces = []
    op = make(CPU=lambda x: x + 1, Abstract=like)
    fn = jax.jit(lambda x: traces.append(1) or wrap(op)(x))
    close(fn(V), V + 1)
    op.impl("CPU", override=True)(lambda x: x + 2)
    make(Composite=norm)
    close(fn(V), V + 2)
    assert len(traces) == 1


def test_an_eager_call_compiles_nothing_anew(make, caplog):
    op = make("(Tensor x, float k) -> Tensor", Composite=lambda x, k: rotated(x) * k)
    kernel = make(
        "(Tensor x, float k) -> Tensor", CPU=lambda x, k: x * k, Composite=lambda x, k: x * k
    )

    def calls(k):
        for fn in (wrap(op), wrap(kernel)):
            fn(jnp.asarray(V), k), jax.grad(total(fn))(jnp.asarray(V), k)

    calls(2.0)
    with jax.log_compiles():
        calls(2.0), calls(3.0)
    assert "Compiling" not in caplog.text


def test_no_tracer_is_kept(make):
    op = make(CPU=rotated, Composite=rotated)
    with jax.check_tracer_leaks():
        found = jax.jit(jax.grad(total(wrap(op))))(V)
    close(found, jax.jit(jax.grad(total(lambda x: rotated(x, jnp))))(V))


def test_explain_says_what_is_traced(make):
    x, scale = jnp.ones(3), [2.0]
    text = make(Composite=norm).explain(x)
    assert "the Composite is traced" in text and "JAX's own, of the traced Composite" in text
    text = make(Composite=lambda x: x if x.sum() > 0 else -x, Abstract=like).explain(x)
    assert "the Composite is not traced, and runs in a callback: it needs the data" in text
    text = make(Composite=norm, Autograd=lambda ctx, g: g * scale[0]).explain(x)
    assert "the backward is not traced, and runs in a callback: it reads scale" in text
    text = ops.wave.explain(x)
    assert "in a callback" in text and "the backward is traced" in text


ELSEWHERE = """
import sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
x = np.float32([0.5, -1.25, 2.0])
print([exported.call(x).tolist(), jax.grad(lambda x: exported.call(x).sum())(x).tolist()])
assert "opreg" not in sys.modules
"""


def test_an_export_runs_without_opreg(make):
    inner = make(Composite=lambda x: np.rint(x), Autograd=lambda ctx, g: 2 * g)
    op = make(Composite=lambda x: rotated(x) + inner(x))
    data = jax.export.export(jax.jit(wrap(op)))(V).serialize(vjp_order=1)
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], input=data, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    slope = jax.jit(jax.grad(lambda x: rotated(x, jnp).sum()))(V) + 2
    close([*np.float32(json.loads(done.stdout))], [rotated(V) + np.rint(V), slope])


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, opreg
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from opreg.jax import wrap

def formula(x, w, xp=np):
    return (x / xp.sqrt((x * x).mean(-1, keepdims=True) * xp.sqrt(2))).astype(x.dtype) * w

plain = opreg.custom_op("jt::plain(Tensor x, Tensor w) -> Tensor", key="Composite")(
    lambda x, w: formula(x, w))
custom = opreg.custom_op("jt::custom(Tensor x, Tensor w) -> Tensor", key="Composite")(
    lambda x, w: x * w)
custom.impl("Autograd")(lambda ctx, g: (g * ctx.inputs.w, (g * ctx.inputs.x).sum(0)))
x, w = np.arange(1, 13, dtype="f4").reshape(4, 3), np.float32([1, 2, 3])
graph = opreg.decompose(opreg.capture(lambda x, w: custom(plain(x, w), w), dynamic=True)(x, w))

def both(fn):
    return jax.jit(jax.value_and_grad(lambda x, w: (fn(x, w) ** 2).sum(), (0, 1)))

def check(got):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)

want = both(lambda x, w: formula(x, w, jnp) * w)(x, w)
mesh = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Auto,))
explicit = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Explicit,))
rows = jax.device_put(x, NamedSharding(mesh, P("i")))
for fn in (lambda x, w: wrap(custom)(wrap(plain)(x, w), w), wrap(graph)):
    check(both(jax.shard_map(fn, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i")))(x, w))
    check(both(fn)(rows, w))
    assert "all-gather" not in jax.jit(fn).lower(rows, w).compile().as_text()
    typed = jax.device_put(x, NamedSharding(explicit, P("i")))
    check(both(fn)(typed, w))
    with jax.set_mesh(explicit):
        check(both(fn)(typed, w))
        assert jax.jit(fn)(typed, w).sharding.spec[0] == "i"
        assert "all-gather" not in both(fn).lower(typed, w).compile().as_text()
"""


def test_sharding_on_two_devices():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-c", SHARDED], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_backward_that_ignores_its_gradient_has_no_tangent(make):
    op = make(CPU=np.square, Abstract=like, Autograd=lambda ctx, grad: 2 * ctx.inputs.x)
    with pytest.raises(opreg.GradientError, match="must be linear"):
        jax.jacfwd(wrap(op))(V)


def test_a_composite_that_reads_data_is_told_to_state_its_shapes(make):
    op = make(Composite=lambda x: x * 2 if x.sum() > 0 else -x)
    with pytest.raises(opreg.ConversionError, match="if the op has an Abstract impl"):
        wrap(op)(V)
