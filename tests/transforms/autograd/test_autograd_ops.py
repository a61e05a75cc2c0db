"""Gradients of custom ops, writes and views: eagerly, through a graph, and as a joint graph."""

import gc
import weakref

import numpy as np
import pytest

import opreg
from opreg import GradientError, custom_op


def leaf(data):
    return opreg.tensor(data, dtype=float, requires_grad=True)


def eagerly(fn, w):
    return opreg.grad(fn(w), w)[0]


def through_a_graph(fn, w):
    return opreg.grad(opreg.capture(fn)(w.detach())(w), w)[0]


def as_a_joint_graph(fn, w):
    return opreg.capture(lambda w: eagerly(fn, w))(w)(w.detach())


def functionalized(fn, w):
    return opreg.grad(opreg.functionalize(fn)(w), w)[0]


@pytest.fixture(params=[eagerly, through_a_graph, as_a_joint_graph, functionalized])
def gradient(request):
    return lambda fn, data: request.param(fn, leaf(data)).tolist()


@pytest.fixture
def make():
    with opreg.Library("ag") as library:

        def make(schema, kernel, backward=None, **options):
            op = library.define(schema)
            op.impl("CPU")(kernel)
            if len(op.schema.returns) == 1:
                op.impl_abstract(lambda x, *rest: np.empty_like(x))
            if backward is not None:
                op.impl("Autograd", **options)(backward)
            return op

        yield make


def triple(y):
    y *= 3


def add_into(out, x):
    out += x


def square(y):
    y *= y


def after(op, view=lambda y: y):
    def fn(w):
        y = w * 1
        op(view(y))
        return y.sum()

    return fn


def test_an_op_that_writes(gradient, make):
    op = make("triple(Tensor(a!) y) -> ()", triple, lambda ctx, g: 3 * g)
    assert gradient(after(op), [1, 2]) == [3, 3]
    assert gradient(after(op, lambda y: y[::-1][:1]), [1, 2]) == [1, 3]


def test_no_backward_is_an_error_and_not_a_zero(gradient, make):
    with pytest.raises(GradientError, match="ag::triple, which has no Autograd impl"):
        gradient(after(make("triple(Tensor(a!) y) -> ()", triple)), [1, 2])


def test_the_old_value_must_be_named(gradient, make):
    backward = lambda ctx, g: 2 * ctx.inputs.y * g  # noqa: E731
    named = make("named(Tensor(a!) y) -> ()", square, backward, saves=["y"])
    assert gradient(after(named), [3, 4]) == [6, 8]
    with pytest.raises(GradientError, match="Add 'y' to `saves`"):
        gradient(after(make("unnamed(Tensor(a!) y) -> ()", square, backward)), [3, 4])


def test_fake_quantization_passes_straight_through(gradient, make):
    def kernel(x, low, high):
        low[...], high[...] = np.minimum(low, x.min()), np.maximum(high, x.max())
        return np.round(x)

    op = make(
        "fq(Tensor x, Tensor(a!) low, Tensor(b!) high) -> Tensor",
        kernel,
        lambda ctx, g, g_low, g_high: {"x": g},
        saves=[],
    )
    low, high = opreg.tensor(0.0), opreg.tensor(0.0)
    assert gradient(lambda w: op(w, low, high).sum(), [-1.4, 2.2]) == [1, 1]
    assert (low.item(), high.item()) == (-1.4, 2.2)


def test_none_means_no_gradient(gradient, make):
    op = make("round(Tensor x) -> Tensor", lambda x: np.round(x), lambda ctx, g: None)
    assert gradient(lambda x: (x * op(x)).sum(), [1.4]) == [1]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g, r"ag::add, at .*one gradient for each tensor argument \('x', 'y'\)"),
        (lambda ctx, g: (g, g[:1]), r"ag::add.*float64\[1\] for argument 'y', whose shape is \(2,"),
        (lambda ctx, g: {"z": g}, "names 'z'"),
    ],
)
def test_a_wrong_backward(gradient, make, backward, message):
    op = make("add(Tensor x, Tensor y) -> Tensor", lambda x, y: x + y, backward)
    with pytest.raises(GradientError, match=message):
        gradient(lambda w: op(w, w).sum(), [1, 2])


def test_what_a_backward_gets(make):
    seen = {}

    def backward(ctx, g_first, g_index, g_rest, g_absent):
        seen.update(needs=(ctx.needs_grad.x, ctx.needs_grad.ys), k=ctx.inputs.k, index=g_index)
        seen.update(rest=[g.tolist() for g in g_rest], absent=g_absent, out=ctx.outputs[0].tolist())
        return g_first * ctx.inputs.k, [None, np.zeros_like(ctx.inputs.ys[1])], None

    op = make(
        "many(Tensor x, Tensor[] ys, int k, Tensor(a!)? out=None) -> (Tensor, Tensor, Tensor[])",
        lambda x, ys, k, out: (x * k, x.argsort(), [y + 0 for y in ys]),
        backward,
        saves=[0],
    )
    x, y = leaf([1.0]), leaf([2.0])
    op(x, [np.ones(1), y], 5)[0].backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([5], [0])
    assert seen == {
        **{"needs": (True, [False, True]), "k": 5, "index": None},
        **{"rest": [[0], [0]], "absent": None, "out": [5]},
    }


def test_overwritten_saves_are_errors(make):
    op = make("exp(Tensor x) -> Tensor", lambda x: np.exp(x), lambda ctx, g: g * ctx.outputs[0])
    x = leaf([0.0]) * 1
    y = op(x)
    x += 1  # The backward never reads this one.
    y.backward()
    y[...] = 5 * y
    with pytest.raises(GradientError, match=r"ag::exp reads output 0, which .* overwritten"):
        y.backward()


def test_a_bare_array_is_copied_when_saved():
    w, bare = leaf([1.0]), np.array([2.0])
    y = w * bare
    bare[0] = 9
    assert opreg.grad(y, w)[0].tolist() == [2]


def test_a_backward_cannot_write_its_gradient(make):
    def backward(ctx, g):
        g *= 2
        return g

    op = make("double(Tensor x) -> Tensor", lambda x: x * 2, backward)
    w = leaf([1.0])
    with pytest.raises(ValueError, match="read-only"):
        (op(w) + w).backward()
    assert w.grad is None


def test_overlapping_written_arguments(gradient, make):
    op = make(
        "mix(Tensor(a!) out, Tensor x) -> ()",
        add_into,
        lambda ctx, g: (g, g),
    )
    assert gradient(after(lambda y: op(y[:1], y[1:])), [1, 2]) == [1, 2]
    with pytest.raises(GradientError, match="overlap"):
        gradient(after(lambda y: op(y, y)), [1, 2])


def test_a_composite_gives_the_gradient_without_a_second_write(gradient):
    calls = []
    with opreg.Library("agc") as library:
        op = library.define("scale(Tensor(a!) y, Tensor k) -> Tensor")

        def body(y, k):
            y *= k
            return y * y

        op.impl("Composite")(body)
        op.impl("CPU")(lambda y, k: calls.append(1) or body(y, k))

        def fn(w):
            y = w * 1
            return (op(y, w) + y).sum()

        assert gradient(fn, [2.0]) == [4 * 8 + 2 * 2] and len(calls) == 1


def test_an_effect_is_not_repeated_for_a_gradient():
    @custom_op("age::noisy(Tensor x, Generator rng) -> Tensor", key="Composite")
    def noisy(x, rng):
        return x * rng.normal()

    w = leaf([1.0])
    y = noisy(w, np.random.default_rng(0))
    assert opreg.grad(y, w)[0].item() == y.item() == np.random.default_rng(0).normal()


def test_a_custom_view_keeps_its_gradient(gradient, make):
    op = make("flip(Tensor(a) x) -> Tensor(a)", lambda x: x[...], lambda ctx, g: -g)
    op.impl("Abstract", override=True)(lambda x: x)
    assert gradient(lambda w: op(w), [1.0]) == [-1]


def test_detach_and_no_grad(gradient):
    def fn(w):
        y = w * w.detach()
        with opreg.no_grad():
            z = w * 5
            y[0] += 100
        return (y * z).sum()

    assert gradient(fn, [1.0, 2.0]) == [5, 20]


def test_old_views_follow_a_write_to_their_base(gradient):
    def fn(w):
        buffer = np.zeros_like(w, shape=(2, 2))
        column = buffer.T[0]
        buffer[1] = w * w
        buffer.reshape(-1)[2] *= 3
        return column.sum()

    assert gradient(fn, [2.0, 5.0]) == [12, 0]


def test_second_derivatives(make):
    op = make("exp(Tensor x) -> Tensor", lambda x: np.exp(x), lambda ctx, g: g * ctx.outputs[0])
    w = leaf([0.5])
    (first,) = opreg.grad(op(w * w), w, create_graph=True)
    (second,) = opreg.grad(first, w)
    assert second.item() == pytest.approx((2 + 4 * 0.25) * np.exp(0.25))


def test_a_leaf_is_written_only_under_no_grad():
    w = leaf([1.0, 2.0])
    with pytest.raises(GradientError, match="writes a leaf"):
        w[:1] += 1

    def step():
        (gradient,) = opreg.grad((w * w).sum(), w)
        with opreg.no_grad():
            w[...] -= 0.25 * gradient

    graph = opreg.capture(step)()
    graph(), graph(), step()
    assert w.tolist() == [0.125, 0.25] and w.requires_grad


def test_a_gradient_passes_a_graph_that_writes_its_input():
    def fn(x, k):
        x *= k

    w = leaf([3.0])
    y = w * 2
    opreg.capture(fn)(np.ones(1), np.ones(1))(y, w)
    assert y.item() == 18 and opreg.grad(y, w)[0].item() == 12


def test_gradients_accumulate_and_share_no_memory():
    a, b = leaf([1.0]), leaf([1.0])
    total = a + b
    total.backward(), total.backward()
    a.grad[0] = 7
    assert b.grad.tolist() == [2]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w: np.asarray(w), "needs a gradient, which would be lost"),
        (lambda w: np.zeros(2).__iadd__(w), "bare array"),
        (lambda w: (w * 2).backward(), "no scalar"),
        (lambda w: w.detach().sum().backward(), "needs no gradient"),
        (lambda w: abs(w * 1j).sum().backward(), "complex"),
        (lambda w: w.view(np.float32).sum().backward(), "bits"),
        (lambda w: opreg.capture(lambda: w.sum().backward())(), "opreg.grad"),
        (lambda w: opreg.tensor([1], requires_grad=True), "floating"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(opreg.OpregError, match=message):
        fn(leaf([1.0, 2.0]))


def test_a_joint_graph_refuses_a_history_that_it_cannot_see():
    w = leaf([2.0])
    hidden = w * w
    with pytest.raises(GradientError, match="computed from"):
        opreg.capture(lambda: opreg.grad(hidden * w, w))()


def test_the_tape_makes_no_reference_cycles():
    gc.disable()
    try:
        y = np.exp(leaf([1.0]))
        data = weakref.ref(y.detach().numpy().base)
        del y
        assert data() is None
    finally:
        gc.enable()


def test_a_long_chain_needs_no_recursion():
    w = y = leaf([1.0])
    for _ in range(5000):
        y = (y + 1)[...]
    assert opreg.grad(y, w)[0].item() == 1
