"""A backward in torch that only calls ops and moves data is those calls, outside PyTorch."""

import itertools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import opreg
import opreg.numpy as xp
from opreg.jax import wrap

pytestmark = pytest.mark.peer

RNG = np.random.default_rng(0)
X, G = RNG.standard_normal((2, 8, 4, 6), np.float32)
W = RNG.standard_normal(6, np.float32)
WANT = G * W, (G * X).sum((0, 1))
CALLS = []
NUMBERS = itertools.count()


@opreg.custom_op(
    "seen::grads(Tensor g, Tensor x, Tensor w, float by=1.0) -> (Tensor, Tensor)",
    axes="... [d], ... [d], [d] -> ... [d], + [d]",
    arrays="torch",
)
def grads(g, x, w, by):
    assert g.is_contiguous()
    CALLS.append(tuple(g.shape))
    return by * g * w, by * (g * x).reshape(-1, len(w)).sum(0)


def scale(backward, **options):
    """A new op, `x * w`."""
    schema = f"seen::scale{next(NUMBERS)}(Tensor x, Tensor w) -> Tensor"
    op = opreg.custom_op(schema, axes="... [d], [d] -> ... [d]", arrays="torch")(lambda x, w: x * w)
    op.impl("Autograd", **options)(backward)
    return op


def plain(ctx, g):
    return grads(g.contiguous(), ctx.inputs.x, ctx.inputs.w)


def pull(fn):
    return lambda x, w, g: opreg.vjp(fn, x, w)[1](g)


def close(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5, strict=True)


def names(graph):
    return {node.op.name for node in graph.nodes}


def on_four_devices():
    from tests.jax.on_four_devices import mesh_of, run

    subject = wrap(scale(plain)), lambda x, w: x * w, (X, W)
    assert run(subject, mesh_of(2, 2), ["ij", ""])[0] == ["all-reduce"]
    assert CALLS == [(4, 2, 6)] * 4


def test_jax_shards_the_call():
    code = (
        "import jax; jax.config.update('jax_num_cpu_devices', 4);"
        "from tests.bridges.test_rules_seen_through import on_four_devices; on_four_devices()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_vmap_makes_one_call():
    CALLS.clear()
    close(pull(opreg.vmap(scale(plain), (0, None)))(X, W, G), WANT)
    assert [X.shape] == CALLS


def test_jax_vmap_makes_one_call():
    @opreg.custom_op("seen::times(Tensor g, Tensor w) -> Tensor", axes="... d, d -> ... d")
    def times(g, w):
        CALLS.append(g.shape)
        return g * w

    op = wrap(scale(lambda ctx, g: (times(g, ctx.inputs.w), None)))
    CALLS.clear()
    forward = jax.vmap(lambda x: op(x, W))
    close(jax.jit(lambda x, g: jax.vjp(forward, x)[1](g))(X, G), WANT[:1])
    assert [X.shape] == CALLS


def moving(ctx, g):
    x, w = ctx.inputs.x, ctx.inputs.w
    flat = g.transpose(0, 1).reshape(-1, g.shape[-1]).to(torch.float64)
    found = grads(flat, x.permute(1, 0, 2).contiguous().view(flat.shape).double(), w.double())
    return found[0].view(x.shape[1], x.shape[0], -1).transpose(0, 1), found[1].to(w.dtype)


@pytest.mark.parametrize("backward", [plain, moving])
def test_a_capture_holds_the_call(backward):
    graph = opreg.capture(pull(scale(backward)))(X, W, G)
    assert "seen::grads" in names(graph) and "opreg::torch_rule" not in names(graph)
    close(graph(X, W, G), WANT)
    close(graph(X, W, np.asfortranarray(G)), WANT)


def test_none_is_zeros():
    graph = opreg.capture(pull(scale(lambda ctx, g: (plain(ctx, g)[0], None))))(X, W, G)
    assert "seen::grads" in names(graph)
    close(graph(X, W, G), (G * W, 0 * W))


def by_size(ctx, g):
    return grads(g.contiguous(), ctx.inputs.x, ctx.inputs.w, 2.0 if g.shape[0] == 1 else 1.0)


@pytest.mark.parametrize("backward", [plain, moving, by_size])
def test_symbolic_sizes_are_not_pinned(backward):
    graph = opreg.capture(pull(scale(backward)), dynamic=True)(X, W, G)
    assert ("seen::grads" in names(graph)) == (backward is plain)
    for rows in (1, 3):
        x, g, by = X[:rows, :3], G[:rows, :3], 2 if backward is by_size and rows == 1 else 1
        close(graph(x, W, g), (by * g * W, by * (g * x).sum((0, 1))))


BY, STATE, TABLE = 1.0, {"by": 1.0}, torch.ones(1)


def reads_data(ctx, g):
    return plain(ctx, g) if g.abs().sum() > 0 else (None, None)


def in_place(ctx, g):
    dx, dw = plain(ctx, g)
    return dx.mul_(1), dw


def appends(ctx, g):
    CALLS.append("backward")
    return plain(ctx, g)


def off_the_tape(ctx, g):
    with torch.no_grad():
        return plain(ctx, g)


def with_factor(factor):
    return lambda ctx, g: grads(g.contiguous(), ctx.inputs.x, ctx.inputs.w, factor(g))


OPAQUE = {
    "data": reads_data,
    "in place": in_place,
    "effect": appends,
    "no_grad": off_the_tape,
    "global": with_factor(lambda g: BY),
    "dict": with_factor(lambda g: STATE["by"]),
    "tensor": with_factor(lambda g: len(TABLE)),
    "setting": with_factor(lambda g: 1.0 + torch.are_deterministic_algorithms_enabled()),
    "layout": with_factor(lambda g: g.stride(-1)),
    "other order": lambda ctx, g: grads(
        g.contiguous(), ctx.inputs.x.mT.contiguous().mT, ctx.inputs.w
    ),
    "draw": lambda ctx, g: plain(ctx, g + 0 * torch.rand_like(g)),
    "other node": lambda ctx, g: plain(ctx, g.flip(0).flip(0)),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_the_rest_stays_opaque(name):
    graph = opreg.capture(pull(scale(OPAQUE[name])))(X, W, G)
    assert "seen::grads" not in names(graph)
    close(graph(X, W, G), WANT)


def test_state_is_read_by_each_run(monkeypatch):
    op = wrap(scale(OPAQUE["global"]))
    fn = jax.jit(lambda x, w, g: jax.vjp(op, x, w)[1](g))
    close(fn(X, W, G), WANT)
    monkeypatch.setitem(globals(), "BY", 3.0)
    close(fn(X, W, G), [3 * each for each in WANT])


def test_an_unsaved_tensor_raises():
    with pytest.raises(opreg.GradientError, match="'x', which was not saved"):
        pull(opreg.vmap(scale(plain, saves=["w"]), (0, None)))(X, W, G)


def test_a_change_takes_effect(monkeypatch):
    op = scale(lambda ctx, g: plain(ctx, g))
    fn = opreg.compile(pull(op))
    close(fn(X, W, G), WANT)
    monkeypatch.setitem(globals(), "plain", with_factor(lambda g: 2.0))
    close(fn(X, W, G), [2 * each for each in WANT])
    op.impl("Autograd", override=True)(with_factor(lambda g: 3.0))
    close(fn(X, W, G), [3 * each for each in WANT])


def test_the_called_op_gives_the_tangent_and_the_second_derivative():
    @opreg.custom_op(
        "seen::mul(Tensor a, Tensor b) -> Tensor", axes="..., ... -> ...", arrays="torch"
    )
    def mul(a, b):
        return a * b

    mul.impl("Autograd")(lambda ctx, g: (mul(g, ctx.inputs.b), mul(g, ctx.inputs.a)))
    close(opreg.jvp(lambda x: mul(x, x), (X,), (G,)), (X * X, 2 * X * G))

    def derivative(fn):
        return lambda x: opreg.vjp(fn, x)[1](xp.ones_like(x))[0]

    close([opreg.vmap(derivative(derivative(lambda x: mul(mul(x, x), x))))(X)], [6 * X])
