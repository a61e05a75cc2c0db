"""`jax.vmap` of ops, against `jax.numpy` and plain loops."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
from opreg.jax import wrap
from tests.bridges import ops
from tests.jax.split_ops import SEEN, attend, attend_formula, random, rms, rms_formula, rms_grad

pytestmark = pytest.mark.peer

X, W = random(0, 5, 3, 4), random(1, 4)
EAGER_AND_JIT = pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
_names = itertools.count()


@pytest.fixture
def make():
    with opreg.Library("jb") as library:

        def make(schema="(Tensor x) -> Tensor", options=None, **impls):
            op = library.define(f"op{next(_names)}{schema}", **(options or {}))
            for key, fn in impls.items():
                op.impl(key)(fn)
            return op

        yield make


def calls_in(fn, args, want):
    """The shapes that kernels saw."""
    SEEN.clear()
    for a, b in zip(jax.tree.leaves(fn(*args)), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
    jax.effects_barrier()
    return [shape for _, shape in SEEN]


def running_sum(x):
    SEEN.append(("running_sum", x.shape))
    return np.cumsum(x, -1)


def like(x):
    return np.empty_like(x)


@EAGER_AND_JIT
def test_a_batch_of_256_is_one_call(jit):
    x = random(2, 3, 256, 4)
    fn = jit(jax.vmap(wrap(rms), (1, None), 1))
    assert calls_in(fn, (x, W), rms_formula(x, W)) == [(256, 3, 4)]


@EAGER_AND_JIT
def test_nested_batches_join_a_named_axis(jit):
    def nested(fn):
        return jax.vmap(jax.vmap(fn, (0, None, None)), (2, 1, None))

    q = random(2, 3, 2, 2, 2, 3, 4)
    args = q, q[0], q[0, :, 0]
    want = jax.jit(nested(partial(attend_formula, xp=jnp)))(*args)
    assert calls_in(jit(nested(wrap(attend))), args, want) == [(12, 2, 3, 4)]


def test_only_the_batch_of_a_whole_operand_is_a_loop():
    by_weight, by_row = partial(jax.vmap, in_axes=(None, 0)), partial(jax.vmap, in_axes=(0, None))
    want = np.stack([rms_formula(X, w) for w in X[0]])
    assert calls_in(jax.jit(by_weight(by_row(wrap(rms)))), (X, X[0]), want) == [X.shape] * 3
    swapped = jax.jit(by_row(by_weight(wrap(rms))))
    assert calls_in(swapped, (X, X[0]), want.swapaxes(0, 1)) == [X.shape] * 3


def test_an_empty_batch_calls_nothing():
    assert calls_in(jax.vmap(wrap(rms), (0, None)), (X[:0], W), X[:0]) == []


def test_a_shared_argument_is_written_for_each_element():
    want = np.stack([X * np.cos(table) + X[..., ::-1] * np.sin(table) for table in X])
    calls_in(jax.jit(jax.vmap(wrap(ops.rope_), (None, 0))), (X, X), want)


def test_a_number_may_differ_between_elements():
    fn = jax.jit(jax.vmap(wrap(ops.rms), (None, None, 0)))
    calls_in(fn, (X, W, np.float32([1, 2])), np.stack([ops.rms(X, W, eps) for eps in (1, 2)]))


def test_gradients_under_vmap_are_one_call_too():
    def gradient(fn):
        return jax.jit(jax.grad(lambda *xs: (jax.vmap(fn)(*xs) ** 2).sum(), (0, 1, 2)))

    args = random(3, 3, 5, 2, 2, 3, 4)
    want = gradient(partial(attend_formula, xp=jnp))(*args)
    assert calls_in(gradient(wrap(attend)), args, want) == [(10, 2, 3, 4)] * 2


def test_a_batch_is_not_merged_into_a_sum():
    def per_sample(fn):
        return jax.jit(jax.vmap(jax.grad(lambda w, x: fn(x, w).sum()), (None, 0)))

    want = per_sample(partial(rms_formula, xp=jnp))(W, X)
    assert calls_in(per_sample(wrap(rms)), (W, X), want) == [(3, 4)] * 5


def by_row(fn):
    return jax.vmap(fn, (0, None))


def gradient(fn, wanted=(0, 1)):
    return jax.grad(lambda x, w: (fn(x, w) ** 2).sum(), wanted)


NEEDS_NO_ELEMENT = {
    "summed": lambda fn: gradient(by_row(fn)),
    "summed twice": lambda fn: gradient(by_row(by_row(fn))),
    "unused": lambda fn: by_row(gradient(fn, 0)),
}


@pytest.mark.parametrize("way", NEEDS_NO_ELEMENT)
def test_a_sum_whose_elements_nothing_reads_is_one_call(way):
    around = NEEDS_NO_ELEMENT[way]
    want = jax.jit(around(partial(rms_formula, xp=jnp)))(X, W)
    for fn in (around(wrap(rms)), jax.jit(around(wrap(rms)))):
        assert calls_in(fn, (X, W), want) == [X.shape] * 2


def test_a_batch_is_merged_only_at_the_levels_that_are_summed():
    def around(fn):
        return jax.jit(by_row(gradient(by_row(fn))))

    want = around(partial(rms_formula, xp=jnp))(X, W)
    assert calls_in(around(wrap(rms)), (X, W), want) == [X.shape] + [(3, 4)] * 5


def test_a_backward_that_reads_a_sum_gets_that_of_each_element(make):
    def backward(ctx, g):
        dx, dw = rms_grad(g, ctx.inputs.x, ctx.inputs.w)
        return dx, abs(dw)

    options = {"axes": "... [d], [d] -> ... [d]"}
    op = make("(Tensor x, Tensor w) -> Tensor", options, CPU=rms_formula, Autograd=backward)
    dxs, dws = zip(*[rms_grad(2 * rms_formula(x, W), x, W) for x in X], strict=True)
    calls_in(jax.jit(gradient(by_row(wrap(op)))), (X, W), [np.stack(dxs), np.abs(dws).sum(0)])


def test_a_merged_sum_has_derivatives(make):
    def both(g, x, w):
        SEEN.append(("both", g.shape))
        return g * w, (g * x).sum(tuple(range(g.ndim - 1)))

    def of_both(ctx, a, b):
        g, x, w = ctx.inputs.g, ctx.inputs.x, ctx.inputs.w
        one = ctx.outputs[1] / (g * x).sum(0)  # It must be that of one element.
        return a * w + b * x, b * g * one, (a * g).sum(0)

    schema = "(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)"
    inner = make(schema, {"axes": "... [d], ... [d], [d] -> ... [d], + [d]"}, CPU=both)
    inner.impl("Autograd")(of_both)
    op = make(
        "(Tensor x, Tensor w) -> Tensor", {"axes": "... [d], [d] -> ... [d]"}, CPU=np.multiply
    )
    op.impl("Autograd")(lambda ctx, g: inner(g, ctx.inputs.x, ctx.inputs.w))

    def first(fn):
        summed, unused = gradient(by_row(fn)), by_row(gradient(fn, 0))
        return lambda x, w: summed(x, w)[1] + unused(x, w)

    want = 2 * W * (X * X).sum((0, 1)) + 2 * X * W * W
    assert set(calls_in(jax.jit(first(wrap(op))), (X, W), want)) == {X.shape}
    ours, theirs = (jax.jit(gradient(first(fn))) for fn in (wrap(op), jnp.multiply))
    calls_in(ours, (X, W), theirs(X, W))


AXES = {"axes": "... [d] -> ... [d]"}
WAYS = {  # A Vmap impl, the op's options, and the shapes that the kernel sees.
    "traced": (lambda op, x: np.cumsum(x, -1), AXES, []),
    "traced, of the op": (lambda op, x: op(x), {}, [(5, 3, 4)]),
    "opaque": (lambda op, x: op(x) if x.sum() < 1e9 else x, {}, [(15, 4)]),
    "declined": (lambda op, x: NotImplemented, {}, [(4,)] * 15),
    "declined, with axes": (lambda op, x: NotImplemented, AXES, [(5, 3, 4)]),
    "declined on the data": (lambda op, x: NotImplemented if x.sum() < 1e9 else x, AXES, [(15, 4)]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_vmap_impl_comes_first_and_leaves_the_gradient(make, way):
    impl, options, shapes = WAYS[way]
    op = make(options=options, CPU=running_sum, Abstract=like, Autograd=lambda ctx, g: 3 * g)
    op.impl("Vmap")(lambda ctx, x: impl(op, x))

    def both(x):
        y, pullback = jax.vjp(jax.vmap(jax.vmap(wrap(op))), x)
        return y, pullback(x)

    assert calls_in(jax.jit(both), (X,), [X.cumsum(-1), 3 * X]) == shapes


@EAGER_AND_JIT
def test_a_vmap_impl_may_write(make, jit):
    def add(ctx, x, y):
        if y.sum() < 1e9:
            x += y

    op = make("(Tensor(a!) x, Tensor y) -> ()", CPU=lambda x, y: None, Vmap=add)
    calls_in(jit(jax.vmap(wrap(op), (None, 0))), (X[0], X), X[0] + X)


def test_a_vmap_impl_of_other_shapes_is_refused(make):
    op = make(CPU=running_sum, Abstract=like, Vmap=lambda ctx, x: x[:, :1])
    with pytest.raises(opreg.ResultError, match=r"the Vmap impl returned float32\[5, 1, 4\]"):
        jax.vmap(wrap(op))(X)


def test_the_composite_spares_a_loop_and_keeps_a_custom_gradient(make):
    op = make(CPU=running_sum, Composite=lambda x: np.cumsum(x, -1), Autograd=lambda ctx, g: 3 * g)
    fn = jax.jit(jax.value_and_grad(lambda x: jax.vmap(wrap(op))(x).sum()))
    assert calls_in(fn, (X,), [X.cumsum(-1).sum(), 0 * X + 3]) == []


def test_a_composite_may_call_its_own_kernel(make):
    op = make(Composite=lambda x: op(x.reshape(-1)).reshape(x.shape), Abstract=like)
    op.impl("CPU", when=lambda x: x.ndim == 1)(lambda x: 2 * x)
    calls_in(jax.jit(jax.vmap(wrap(op))), (X,), 2 * X)


@EAGER_AND_JIT
def test_an_effect_is_never_merged(make, jit):
    rows = []
    op = make(options={**AXES, "effectful": True}, CPU=lambda x: rows.append(x.tolist()) or 2 * x)
    calls_in(jit(jax.vmap(jax.vmap(wrap(op)))), (X,), 2 * X)
    assert rows == X.reshape(-1, 4).tolist()


def test_shapes_that_do_not_fit_are_refused_by_the_axis(make):
    options = {"axes": "n [d], [d] -> n [d]"}
    op = make("(Tensor x, Tensor w) -> Tensor", options, CPU=np.add, Abstract=lambda x, w: like(x))
    with pytest.raises(opreg.ShapeError, match="the axis d has size 4"):
        jax.vmap(wrap(op), (0, None))(X, W[:1])


def test_explain_says_how_an_op_is_batched_and_sharded(make):
    x = jnp.asarray(X)
    text = rms.explain(x, jnp.asarray(W))
    assert "one call, by its axes, for a batch of 'x'. Otherwise a call for each element" in text
    assert "sharding: split along ... with no gather" in text
    text = make(CPU=running_sum, Composite=lambda x: np.cumsum(x, -1)).explain(x)
    assert "batching: by the traced Composite" in text and "every axis is gathered" in text
    text = make(CPU=running_sum, Abstract=like, Vmap=lambda ctx, x: x.numpy()).explain(x)
    assert "the Vmap impl is not traced, and runs in a callback" in text
    assert "sharding: JAX's own" in make(Composite=lambda x: 2 * x).explain(x)
