"""A derivative's effects happen once in each run, and a mere chance of one refuses nothing."""

import collections
import itertools
import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opreg
from opreg.jax import wrap

pytestmark = pytest.mark.peer

X = np.float32([1, 2])
ROWS = np.float32([[1, 2], [-3, 4]])
TABLE = np.ones(2, np.float32)
_names = itertools.count()


@pytest.fixture
def make():
    with opreg.Library("je") as library:

        def make(**impls):
            op = library.define(f"op{next(_names)}(Tensor x) -> Tensor", axes="... -> ...")
            for key, fn in {"CPU": lambda x: x * x, **impls}.items():
                op.impl(key)(fn)
            return op

        yield make


def gradient(fn):
    return jax.grad(lambda x: fn(x).sum())


def run(fn, *args):
    found = jax.block_until_ready(fn(*args))
    jax.effects_barrier()
    return found


def into_tensor():
    total = opreg.tensor([0.0])

    def effect(g):
        total[...] += g.detach().sum() / 2

    return effect, total.item


def into_tensor_by_data():
    total = opreg.tensor([0.0])
    return lambda g: np.add(total, g.numpy()[0], out=total), total.item


def into_new_key():
    counts = collections.Counter()

    def effect(g):
        counts["n"] += 1

    return effect, lambda: counts["n"]


def into_new_list():
    logs = collections.defaultdict(list)
    return lambda g: logs["n"].append(1), lambda: len(logs["n"])


@pytest.mark.parametrize("way", [into_tensor, into_tensor_by_data, into_new_key, into_new_list])
def test_an_effect_of_an_unused_backward_happens_once_in_each_run(make, way):
    effect, count = way()
    fn = wrap(make(Autograd=lambda ctx, g: (effect(g), g)[1]))
    unused = jax.jit(lambda x: (gradient(fn)(x), x)[1])
    assert [(run(unused, X), count())[1] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("before", [{}, {"ran": True}])
def test_a_store_of_one_value_is_no_cache(make, before):
    flags = dict(before)

    def backward(ctx, g):
        flags["ran"] = True
        return g

    fn = wrap(make(Autograd=backward))
    unused = jax.jit(lambda x: (gradient(fn)(x), x)[1]).lower(X).compile()
    assert flags == before
    flags.clear()
    run(unused, X)
    assert flags == {"ran": True}


def test_an_effect_of_a_jvp_impl_is_kept_and_reverse_mode_has_none(make):
    log = []
    op = make(
        JVP=lambda ctx, t: log.append(t.numpy().tolist()) or 2 * ctx.inputs.x * t,
        Autograd=lambda ctx, g: 2 * ctx.inputs.x * g,
    )
    fn = wrap(op)
    run(jax.jit(lambda x: jax.jvp(fn, (x,), (x,))[0]), X)
    assert run(jax.jit(jax.jacfwd(fn)), X).tolist() == [[2, 0], [0, 4]]
    assert run(jax.jit(gradient(jax.checkpoint(fn))), X).tolist() == [2, 4]
    assert log == [[1, 2], [1, 0], [0, 1]]


def may_speak(ctx, g):
    if len(g) > 1000:
        warnings.warn("slow", stacklevel=1)
    logging.getLogger(__name__).debug("backward")
    return 2 * g * ctx.inputs.x


def in_cond(fn):
    return jax.vmap(gradient(lambda x: jax.lax.cond(x[0] > 0, fn, lambda x: x, x)))


def in_while(fn):
    def step(carry):
        return carry[0] + 1, gradient(fn)(carry[1])

    return jax.vmap(lambda x: jax.lax.while_loop(lambda c: c[0] < x[0], step, (0.0, x))[1])


def in_checkpoint(fn):
    return gradient(jax.checkpoint(gradient(fn)))


@pytest.mark.parametrize(
    ("around", "backward"),
    [
        (in_cond, lambda ctx, g: 2 * g * ctx.inputs.x.numpy() * TABLE),
        *[(around, may_speak) for around in (in_cond, in_while, in_checkpoint)],
    ],
)
def test_a_backward_that_only_may_have_an_effect_runs_anywhere(make, around, backward):
    found = jax.jit(around(wrap(make(Autograd=backward))))(ROWS)
    assert found.tolist() == jax.jit(around(jnp.square))(ROWS).tolist()


def test_a_known_effect_does_not_run_for_a_branch_that_is_not_taken(make):
    effect, count = into_tensor()
    with pytest.raises(NotImplementedError, match="vmap-of-cond"):
        jax.jit(in_cond(wrap(make(Autograd=lambda ctx, g: (effect(g), g)[1]))))(ROWS)
    assert count() == 0


def test_explain_says_that_a_callback_is_gathered(make):
    text = make(Autograd=may_speak).explain(jnp.asarray(X))
    assert text.count("axes:") == 1
    assert "In the backward, a callback, every axis is gathered" in text
    assert "a callback, every" not in make(Autograd=lambda ctx, g: g).explain(jnp.asarray(X))
