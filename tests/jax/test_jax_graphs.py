"""`opreg.jax.wrap(graph)`, against the function on NumPy arrays."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens

import opreg
import opreg.numpy as xp
from opreg.jax import wrap
from tests.bridges import ops
from tests.fuzz.programs import campaign
from tests.jax.runners import through_wrap

pytestmark = pytest.mark.peer

X = np.array([[0.5, -1.25, 2.0], [1.5, 0.75, -0.5]], np.float32)
V = X[0]
Pair = collections.namedtuple("Pair", ["a", "b"])
eager_and_jit = pytest.mark.parametrize("stage", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


def wrapped(fn, *examples, **options):
    return wrap(
        opreg.capture(fn, **options)(*[np.copy(x) if x is X or x is V else x for x in examples])
    )


def close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def fails(match, fn, *args):
    """XLA passes on only the text of an error."""
    with pytest.raises((opreg.OpregError, jax.errors.JaxRuntimeError, ValueError), match=match):
        jax.block_until_ready(fn(*args))


@eager_and_jit
def test_nests_keywords_and_constants(stage):
    def fn(p, *, z, a):
        return {"y": Pair(p["w"] * z - p["b"][0], None), "x": [a - z, 3]}

    p = {"w": X, "b": [V]}  # `jit` sorts the keys.
    graph = wrap(opreg.capture(fn)(p, z=V, a=X))
    close(stage(graph)(p, a=2 * X, z=V), fn(p, a=2 * X, z=V))


@eager_and_jit
@pytest.mark.parametrize(
    ("result", "want"),
    [
        (lambda x: None, lambda x: x),
        (lambda x: x[1], lambda x: (x[1], x)),
        (lambda x: (x[1], [x.sum()]), lambda x: (x[1], [x.sum()], x)),
        (lambda x: [x[1]], lambda x: ([x[1]], x)),
    ],
)
def test_new_values_follow_the_results(stage, result, want):
    def fn(x):
        x[:, ::2] *= 2
        return result(x)

    given = X.copy()
    close(stage(wrapped(fn, X))(given), want(X * np.float32([2, 1, 2])))
    assert (given == X).all()


def test_a_write_may_read_its_target_in_another_order():
    def fn(x):
        y = np.sin(x).reshape(3, 2, 2)
        y[:2] = y[:2] * y[:2, :, ::-1]
        return y

    x = np.arange(12, dtype=np.float32)
    close(jax.jit(wrapped(fn, x))(x), fn(x))


def test_parameters_are_read_when_it_is_traced():
    weight, count = opreg.tensor(V.copy()), opreg.tensor(np.float32(0))

    def fn(x):
        count[...] += 1
        return x * weight, weight

    graph = wrapped(fn, X)
    jitted, early = jax.jit(graph), graph(X)
    close(jitted(X), (X * V, V, 1))
    weight[...] = 5
    close([early, jitted(X), graph(X)], [(X * V, V, 1)] * 2 + [(X * 5, 0 * V + 5, 1)])
    assert count.item() == 0


@eager_and_jit
def test_sizes_bind_to_the_call_and_guards_hold(stage):
    def fn(x):
        assert x.shape[0] > 1
        return x[1:].reshape(-1) / x.shape[0], x.size

    graph = stage(wrapped(fn, X, dynamic=True))
    tall = np.tile(X, (3, 2))
    close(graph(tall), fn(tall))
    for bad, match in ((X[:1], "assumed"), (V, "must be"), (X.astype(np.int32), "must be")):
        with pytest.raises(opreg.GuardError, match=match):
            graph(bad)


def test_numbers_may_be_traced():
    def fn(x, i, k):
        opreg.require(k < 10)
        x[i % 2] = x[(i - 4) // 3] * (k / 4)
        return x.sum() * k**2

    graph = jax.jit(wrapped(fn, X, 1, 2.0, dynamic=True))
    for i in (0, 3, 8):
        written = X.copy()
        close(graph(X, i, 3.0), (fn(written, i, 3.0), written))
    slope = (fn(X.astype(float), 0, 3.0 + 1e-6) - fn(X.astype(float), 0, 3.0)) / 1e-6
    assert jax.grad(lambda k: graph(X, 0, k)[0])(3.0) == pytest.approx(slope, 1e-4)
    fails("assumed|out of", graph, X, 10, 3.0)
    fails("assumed", graph, X, 0, 11.0)


def test_a_number_that_must_be_known_is_refused_when_traced():
    with pytest.raises(opreg.GuardError, match="static_argnums"):
        jax.jit(wrapped(lambda x, k: x * k, X, 2.0))(X, 2.0)
    head = wrapped(lambda x, n: x[:n], V, 2, dynamic=True)
    close(jax.jit(head, static_argnums=1)(V, 1), V[:1])
    with pytest.raises(opreg.UnsupportedError, match=r"test_jax_graphs.py:\d+.*in advance"):
        jax.jit(head)(V, 1)


def test_arithmetic_on_traced_numbers_is_pythons():
    def fn(x, i, k):
        return (
            x * 1,
            i // -3,
            i % -3,
            i / 41,
            round(k),
            math.trunc(-k),
            k // 0.75,
            i**2,
            abs(-i),
            i < k,
        )

    graph = jax.jit(wrapped(fn, V, 5, 1.5, dynamic=True))
    for i, k in ((7, 2.5), (41 * 7, 3.5)):
        close(graph(V, i, k), fn(V, i, k))
    fails("narrow", graph, V, 2**16, 1.0)
    fails("zero|assumed", jax.jit(wrapped(lambda x, i: x * (1 / i), V, 2, dynamic=True)), V, 0)


def test_sizes_from_data_need_concrete_arrays():
    graph = wrapped(lambda x: x[x > 0] * 2, X)
    close([graph(X), graph(-X)], [2 * X[X > 0], -2 * X[X < 0]])
    with pytest.raises(opreg.UnsupportedError, match=r"test_jax_graphs.py:\d+.*in advance"):
        jax.jit(graph)(X)


@eager_and_jit
def test_numbers_from_data(stage):
    def fn(x):
        at = x.argmax().item()
        return x[at] * x, at, x.sum().item()

    graph = stage(wrapped(fn, V))
    close(graph(V), fn(V))
    close(jax.grad(lambda x: graph(x)[0].sum())(V), np.float32([2, 2, 2 + V.sum()]))
    with pytest.raises(opreg.GradientError, match="through a number"):
        jax.grad(lambda x: graph(x)[2])(V)


@eager_and_jit
def test_an_index_out_of_range_is_an_error(stage):
    graph = stage(wrapped(lambda x, i: x[i], V, np.array([0, 1])))
    close(graph(V, jnp.array([-1, 0])), V[[-1, 0]])
    fails("out of", graph, V, jnp.array([0, 3]))
    fails("out of", jax.grad(lambda x: graph(x, jnp.array([0, 3])).sum()), V)


def test_nothing_is_narrowed_in_silence():
    big = np.array([2**40 + 3])
    low = wrapped(lambda i: (i % 1000).astype(np.int32), big)
    assert low(big).tolist() == jax.jit(lambda: low(big))().tolist() == [(2**40 + 3) % 1000]
    with pytest.raises(opreg.UnsupportedError, match=r"argmax.*jax_enable_x64"):
        wrapped(lambda x: x.argmax(), X)(X)
    with pytest.raises(opreg.GuardError, match="jax_enable_x64"):
        jax.jit(wrapped(lambda x: x.astype(np.float32), np.ones(2)))(np.ones(2))
    with pytest.raises(opreg.OpregError, match="JAX would narrow"):
        wrapped(lambda x: x + 1, V)(np.array([1e300, 0, 0]))
    with jax.enable_x64(True):
        assert jax.jit(wrapped(lambda i: i + 1, big))(big).tolist() == [2**40 + 4]


def test_what_cannot_be_lowered_is_named():
    def add_into(x, y):
        x += y

    base = V.copy()
    with pytest.raises(opreg.UnsupportedError, match="overlapping"):
        wrapped(add_into, base[1:], base[:-1])
    with pytest.raises(opreg.UnsupportedError, match=r"test_jax_graphs.py:\d+.*lacks that dtype"):
        wrapped(lambda x: (x.astype(np.longdouble) + 1).astype(np.float32), V)
    with pytest.raises(opreg.UnsupportedError, match=r"positives, called at .*graphs.py:\d+"):
        wrapped(lambda x: ops.positives(x), V)(V)
    with pytest.raises(opreg.CallError, match="not opreg Tensors"):
        wrapped(lambda x: x + 1, V)(opreg.tensor(V))


@opreg.custom_op("jg::round_through(Tensor x, float k) -> Tensor", key="Composite")
def round_through(x, k):
    return np.rint(x)


round_through.impl("Autograd")(lambda ctx, g: g * ctx.inputs.k * ctx.inputs.x)


def mixed(x):
    y = round_through(x, 3.0) * ops.wave(x, 1.5) + x.detach() * x
    with opreg.no_grad():
        scale = x.sum()
        y[0] *= 2
        ops.scale_(y, x)
    return (y * scale * np.cumprod(x, -1) / np.sqrt(3)).astype(x.dtype)


def batched(x):
    return opreg.vmap(lambda row: round_through(row, 2.0) * round_through(x[0], 3.0))(x)


@pytest.mark.parametrize("lower", [lambda graph: graph, opreg.decompose], ids=["whole", "opened"])
@pytest.mark.parametrize("fn", [mixed, batched])
def test_derivatives_are_opregs_own(fn, lower):
    x = opreg.tensor(X, requires_grad=True)
    graph = wrap(lower(opreg.capture(fn)(x)))
    (first,) = opreg.grad((fn(x) ** 2).sum(), [x], create_graph=True)
    gradient = jax.grad(lambda x: (graph(x) ** 2).sum())
    close(jax.jit(jax.vmap(gradient))(X[None])[0], first.detach().numpy())
    y, tangent = map(np.asarray, jax.jit(lambda x: jax.jvp(graph, (x,), (x,)))(X))
    close((2 * y * tangent).sum(), (first.detach().numpy() * X).sum())
    if fn is batched:
        (second,) = opreg.grad(first.sum(), [x])
        close(jax.jit(jax.grad(lambda x: gradient(x).sum()))(X), second.numpy())


def test_a_mark_of_an_op_that_is_gone_refuses_only_derivatives(tmp_path):
    with opreg.Library("jg") as library:
        op = library.define("gone(Tensor x) -> Tensor")
        op.impl("Composite")(lambda x: x + 1)
        op.impl("Autograd")(lambda ctx, g: g)
        opreg.decompose(opreg.capture(op)(V)).save(tmp_path / "graph")
    graph = wrap(opreg.Graph.load(tmp_path / "graph"))
    close(jax.jit(graph)(V), V + 1)
    with pytest.raises(opreg.GradientError, match="jg::gone"):
        jax.grad(lambda x: graph(x).sum())(V)


def test_effects_run_once_and_in_order_beside_64_bit_values():
    def fn(x):
        ops.log(x.argmax() + 2**40, "first")
        y = x.astype(np.float64) / 3
        ops.log(y, "second")
        return (y * y).sum().astype(np.float32)

    graph = wrapped(fn, V)
    want = [("first", 2**40 + 2), ("second", (V.astype(np.float64) / 3).tolist())]
    looped = jax.grad(lambda x: jax.lax.map(graph, x[None]).sum())
    for run in (
        graph,
        jax.jit(jax.grad(graph)),
        looped,
        lambda x: jax.vmap(jax.jit(graph))(x[None]),
    ):
        ops.LOG.clear()
        result = run(V)
        jax.effects_barrier()
        assert want == ops.LOG
        close(result.ravel(), 2 * V / 9 if result.size == 3 else (V * V).sum()[None] / 9)


def test_a_check_guards_an_effect_where_nothing_is_returned():
    graph = jax.jit(wrapped(lambda x, i: ops.log(x[i], "taken"), V, np.array([0])))
    with pytest.raises(Exception, match="out of"):
        graph(V, jnp.array([5]))
        jax.effects_barrier()
    runtime_tokens.clear()  # Or each later barrier would raise that error again.


def test_a_leaf_follows_its_impls():
    weight = opreg.tensor(V.copy())
    dense = opreg.leaf("jg::dense", lambda x: x * weight)
    fn = jax.jit(wrapped(lambda x: dense(x) + 1, X))
    close(fn(X), X * V + 1)
    with opreg.Library("jg") as library:
        library.impl("dense", "CPU")(lambda x, weight: x - weight)
        close(fn(X), X - V + 1)
    close(fn(X), X * V + 1)


def test_a_graph_exports_and_scans():
    def fn(x):
        return (xp.sort(x)[::-1] * np.arange(3)).astype(np.float32)

    graph = wrapped(fn, V)
    close(jax.export.export(jax.jit(graph))(V).call(V), np.asarray(fn(V)))
    close(jax.grad(lambda x: jax.lax.map(graph, x).sum())(X), np.float32([[1, 2, 0], [0, 1, 2]]))


@pytest.mark.parametrize(("dynamic", "seeds"), [(False, range(15)), (True, range(15, 30))])
def test_random_programs_give_what_numpy_gives(dynamic, seeds):
    tally = campaign(through_wrap(dynamic), seeds)
    assert tally.passed, str(tally)
