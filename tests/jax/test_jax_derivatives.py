"""Forward mode through impls that are not traced, transposes, and effects in a backward."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
from opreg.jax import wrap
from tests.bridges import ops

pytestmark = pytest.mark.peer

X = np.float32([0.5, -1.25, 2.0])
ONE = [1.0]  # An impl that reads it is not traced.
_names = itertools.count()


@pytest.fixture
def make():
    with opreg.Library("jd") as library:

        def make(schema="(Tensor x) -> Tensor", saves=None, **impls):
            op = library.define(f"op{next(_names)}{schema}")
            op.impl("Abstract")(lambda x: None if "!" in schema else np.empty_like(x))
            for key, fn in impls.items():
                op.impl(key, **({"saves": saves} if key == "Autograd" else {}))(fn)
            return op

        yield make


def close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def formula(x, xp=np):
    return xp.sin(x) * x[::-1]


def backward(ctx, g):
    x = ctx.inputs.x
    return (g * np.cos(x) * x[::-1] + (g * np.sin(x))[::-1]) * ONE[0]


def tangent(ctx, t):
    x = ctx.inputs.x
    return (t * np.cos(x) * x[::-1] + np.sin(x) * t[::-1]) * ONE[0]


def write(x):
    x[...] = formula(x)


OPAQUE = {
    "a backward": {"CPU": formula, "Autograd": backward},
    "a JVP impl": {"CPU": formula, "Autograd": backward, "JVP": tangent},
    "a Composite": {"Composite": lambda x: formula(x) if x.sum() < 1e9 else x},
    "a write": {
        "schema": "(Tensor(a!) x) -> ()",
        "saves": ["x"],
        "CPU": write,
        "Autograd": backward,
    },
}


def forward(fn):
    return lambda x: jax.jvp(fn, (x,), (X[::-1],))[1]


def reverse(fn):
    return lambda x: jax.vjp(fn, x)[1](X)[0]


def mixes(fn):
    orders = [(forward, reverse), (reverse, forward), (forward, reverse, forward)]
    nested = [functools.reduce(lambda f, mode: mode(f), modes, fn) for modes in orders]
    return lambda x: [jax.linearize(fn, x)[1](x), *[each(x) for each in nested]]


@functools.cache
def expected():
    fn = functools.partial(formula, xp=jnp)
    return jax.jit(lambda x: [mixes(fn)(x), jax.jacfwd(fn)(x), jax.hessian(fn)(x)])(X)


@pytest.mark.parametrize("case", OPAQUE)
def test_any_mix_of_modes_passes_an_opaque_impl(make, case):
    fn = wrap(make(**OPAQUE[case]))
    close(mixes(fn)(jnp.asarray(X)), expected()[0])
    close(jax.jit(lambda x: [jax.jacfwd(fn)(x), jax.hessian(fn)(x)])(X), expected()[1:])


def test_impls_in_torch(make):
    import torch

    import opreg.torch  # noqa: F401

    op = make(CPU=lambda x: np.exp(x))
    op.impl("Autograd", saves=["x"], arrays="torch")(lambda ctx, g: g * torch.exp(ctx.inputs.x))
    op.impl("Vmap", arrays="torch")(lambda ctx, x: torch.exp(x) + 1)
    close(jax.jit(jax.hessian(lambda x: wrap(op)(x).sum()))(X), np.diag(np.exp(X)))
    close(jax.jit(jax.vmap(wrap(op)))(X), np.exp(X) + 1)
    op.impl("JVP", arrays="torch")(lambda ctx, t: 7 * t)
    close(jax.jit(forward(wrap(op)))(X), 7 * X[::-1])


def test_a_tangent_follows_a_mutable_object(make):
    scale = [2.0]
    fn = jax.jit(forward(wrap(make(CPU=formula, JVP=lambda ctx, t: t * scale[0]))))
    for scale[0] in (2.0, 5.0):
        close(fn(X), X[::-1] * scale[0])


@pytest.mark.parametrize(
    ("impls", "problem"),
    [
        ({"Autograd": lambda ctx, g: np.clip(g, -ONE[0], ONE[0])}, 'must be linear.*"JVP"'),
        ({"Autograd": lambda ctx, g: g.numpy() * 2}, 'reads their data.*"JVP"'),
        ({"Autograd": backward, "saves": []}, "not saved"),
        ({"Autograd": lambda ctx, g: g * ctx.outputs[0] * ONE[0], "saves": []}, "not saved"),
        ({}, "no JVP impl"),
    ],
)
def test_a_tangent_that_cannot_be_known_is_never_zero(make, impls, problem):
    with pytest.raises(opreg.GradientError, match=problem):
        forward(wrap(make(CPU=formula, **impls)))(X)


def transpose(fn):
    return lambda g: jax.linear_transpose(fn, g)(g)[0]


def running_sum(x):
    return np.cumsum(x)


def from_the_end(ctx, g):
    return np.cumsum(g[::-1])[::-1]


@pytest.mark.parametrize(
    "impls",
    [
        {"CPU": running_sum, "Autograd": lambda ctx, g: from_the_end(ctx, g) * ONE[0] ** 2},
        {"Composite": running_sum, "Autograd": from_the_end},
        {"Composite": running_sum},
    ],
    ids=lambda impls: " and ".join(impls),
)
def test_a_linear_op_is_transposed(make, impls):
    fn, rows = jax.vmap(jax.jit(wrap(make(**impls)))), np.stack([X, X * X])
    close(jax.jit(transpose(fn))(rows), rows[:, ::-1].cumsum(1)[:, ::-1])


def smoothed(x):
    return np.cumsum(x - x.mean()) / 3


SMOOTHED = np.stack([smoothed(row) for row in np.eye(3, dtype=np.float32)], 1)


def test_a_graph_is_transposed_as_a_whole():
    graph = wrap(opreg.capture(lambda x, w: (smoothed(x), w + 1))(X, X))
    close(transpose(lambda x: jnp.multiply(*graph(x, jnp.asarray(X))))(X), X * (X + 1) @ SMOOTHED)
    close(jax.vmap(graph, (0, None), (0, None))(X[None], X)[1], X + 1)
    with pytest.raises(opreg.GradientError, match="to be linear"):
        transpose(lambda x: graph(x, x)[1])(X)


def test_a_traced_backward_is_transposed(make):
    fn = wrap(make(CPU=formula, Autograd=lambda ctx, g: smoothed(g)))
    close(transpose(lambda g: jax.vjp(fn, X)[1](g)[0])(X), X @ SMOOTHED)


def test_a_transpose_is_transposed(make):
    fn = wrap(make(CPU=lambda x: np.roll(x, 1), Autograd=lambda ctx, g: np.roll(g, -1)))
    close(transpose(transpose(fn))(X), np.roll(X, 1))


def test_a_backward_with_an_effect_is_not_transposed(make):
    fn = wrap(make(CPU=formula, Autograd=lambda ctx, g: ops.log(g, "back") or 2 * g))
    with pytest.raises(opreg.GradientError, match="may have an effect"):
        transpose(lambda g: jax.vjp(fn, X)[1](g)[0])(X)


def test_the_range_of_a_narrow_float_does_not_make_an_op_curved(make):
    fn = wrap(make(CPU=lambda x: x / 64 * 4, Autograd=lambda ctx, g: g / 16))
    assert transpose(fn)(X.astype(np.float16)).tolist() == (X / 16).tolist()


def test_an_op_is_transposed_in_one_argument():
    close(transpose(lambda x: wrap(ops.scale_)(x, X + 1))(X), X * (X + 1))


@pytest.mark.parametrize(
    "impls",
    [
        {"CPU": formula, "Autograd": backward},
        {"CPU": lambda x: x + 1, "Autograd": lambda ctx, g: g},
        {"Composite": lambda x: np.maximum(x, 0)},
        {"Composite": lambda x: np.sort(x)[1] + 0 * x},
        {"CPU": lambda x: np.clip(x, -6, 6), "Autograd": lambda ctx, g: g},
        {"CPU": lambda x: np.maximum(x, -1e20), "Autograd": lambda ctx, g: g},
        {"CPU": lambda x: x * (abs(x) > 1e-12), "Autograd": lambda ctx, g: g},
    ],
    ids=["curved", "affine", "a ramp", "a median", "a clip", "a far floor", "a dead zone"],
)
def test_what_is_not_linear_is_not_transposed(make, impls):
    with pytest.raises(opreg.GradientError, match="to be linear"):
        transpose(wrap(make(**impls)))(X)


def noted(tag, g):
    ops.LOG.append((tag, g.numpy().tolist()))


@pytest.mark.parametrize("way", ["an effectful op", "Python", "a Composite that it calls"])
def test_effects_in_a_backward_are_kept_in_order(make, way):
    helper = make(Composite=lambda g: ops.log(g, "back") or g * 1)
    effect = {"an effectful op": lambda g: ops.log(g, "back"), "Python": lambda g: noted("back", g)}
    effect = effect.get(way, helper)
    fn = wrap(make(CPU=formula, Autograd=lambda ctx, g: (effect(g), 2 * g)[1]))

    @jax.jit
    def unused(x):
        pullback = jax.vjp(lambda x: fn(fn(x)), x)[1]
        pullback(x), wrap(ops.log)(x, "between"), pullback(x)
        return x

    one_pass = [("back", X.tolist()), ("back", (2 * X).tolist())]
    for _ in range(2):
        ops.LOG.clear()
        unused(X), jax.effects_barrier()
        assert [*one_pass, ("between", X.tolist()), *one_pass] == ops.LOG


def test_a_backward_with_no_effect_is_not_ordered(make):
    for impl in (backward, lambda ctx, g: g.numpy() * 2):
        assert not jax.make_jaxpr(reverse(wrap(make(CPU=formula, Autograd=impl))))(X).effects
