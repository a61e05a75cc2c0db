import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg

X = np.array([-1.4, 0.3, 1.4, 2.6])


def fake_quantize(x, low, high):
    low[...] = np.minimum(low, x.min())
    high[...] = np.maximum(high, x.max())
    step = (high - low) / 3
    return np.rint((x - low) / step) * step + low


@pytest.fixture
def quantize(make):
    return make(
        "quantize(Tensor x, Tensor(a!) low, Tensor(b!) high) -> Tensor",
        Composite=fake_quantize,
        Autograd=lambda ctx, grad, low, high: (grad, None, None),
        saves=[],
    )


def saved(graph, folder):
    graph.save(folder / "graph")
    return opreg.Graph.load(folder / "graph")


WAYS = {
    "decomposed": lambda graph, examples, folder: graph,
    "cleaned up": lambda graph, *_: opreg.remove_dead_code(opreg.merge_repeats(graph)),
    "captured again": lambda graph, examples, _: opreg.capture(graph)(*examples),
    "saved": lambda graph, _, folder: saved(graph, folder),
    "pickled": lambda graph, *_: pickle.loads(pickle.dumps(graph)),
}


def gradient(fn, x=X):
    leaf = opreg.tensor(x, requires_grad=True)
    return opreg.grad(fn(leaf).sum(), leaf)[0].numpy()


@pytest.mark.parametrize("way", WAYS)
def test_a_straight_through_gradient_survives(quantize, way, tmp_path):
    examples = X, np.zeros(()), np.zeros(())
    graph = opreg.decompose(opreg.capture(quantize, dynamic=True)(*examples))
    assert {node.op for node in graph.nodes} <= set(opreg.primitives())
    graph = WAYS[way](graph, examples, tmp_path)
    low, high = opreg.tensor(0.0), opreg.tensor(9.0)
    assert_array_equal(gradient(lambda x: graph(x, low, high)), np.ones(4))
    assert (low.detach().item(), high.detach().item()) == (-1.4, 9)
    assert_allclose(graph(X, np.zeros(()), np.zeros(())), fake_quantize(X, *np.zeros((2, 1))))


def test_a_backward_gets_its_context_and_can_be_differentiated_again(make):
    calls = []

    def backward(ctx, grad, more, index):
        calls.append((ctx.inputs.k, ctx.needs_grad.ys, ctx.inputs.absent, index))
        return {"x": ctx.inputs.k * grad * ctx.outputs[0] + more[1] * ctx.inputs.ys[0]}

    op = make(
        "f(Tensor x, Tensor[] ys, Tensor? absent, *, float k) -> (Tensor, Tensor[], Tensor)",
        Composite=lambda x, ys, absent, *, k: (np.exp(x), [x, x * 2], x.argmax()),
        Autograd=backward,
    )

    def f(x):
        y, (_, z), _ = op(x, [X * 3], None, k=5.0)
        return y + z

    graph = opreg.decompose(opreg.capture(f)(X))
    assert_allclose(gradient(graph), 5 * np.exp(X) + 3 * X)
    assert calls == [(5.0, [False], None, None)]
    second = gradient(lambda x: opreg.grad(graph(x).sum(), x, create_graph=True)[0])
    assert_allclose(second, 25 * np.exp(X))
    joint = opreg.capture(lambda x: opreg.grad(graph(x).sum(), x)[0])
    x = opreg.tensor(X, requires_grad=True)
    assert_allclose(joint(x)(x).detach().numpy(), 5 * np.exp(X) + 3 * X)


def test_the_outermost_custom_gradient_wins(make):
    inner = make("inner(Tensor x) -> Tensor", Composite=np.floor, Autograd=lambda ctx, g: 2 * g)
    plain = make("plain(Tensor x) -> Tensor", Composite=lambda x: 3 * inner(x))
    outer = make("outer(Tensor x) -> Tensor", Composite=plain, Autograd=lambda ctx, g: 100 * g)
    graph = opreg.decompose(opreg.capture(lambda x: plain(x) + outer(x))(X))
    assert [node.op.name for node in graph.nodes].count("prim::with_gradient") == 2
    assert_array_equal(gradient(graph), np.full(4, 106.0))


def test_a_backward_that_returns_none_cuts_the_gradient(make):
    op = make("round(Tensor x) -> Tensor", Composite=lambda x: x * 1, Autograd=lambda ctx, g: None)
    assert_array_equal(gradient(opreg.decompose(opreg.capture(lambda x: x * op(x))(X))), X)


def test_no_grad_and_detach_keep_their_meaning():
    def f(x):
        y = x * 2
        with opreg.no_grad():
            z = np.tan(x)
            y[1:] = 0
        return y + z * x + x.detach()

    graph = opreg.decompose(opreg.capture(f)(opreg.tensor(X)))
    assert_allclose(gradient(graph), 2 + np.tan(X))


def test_an_update_under_no_grad_may_write_a_leaf():
    w = opreg.tensor(X, requires_grad=True)

    def step():
        (grad,) = opreg.grad((w * w).sum(), w)
        with opreg.no_grad():
            w[...] -= 0.25 * grad

    opreg.decompose(opreg.capture(step)())()
    assert_allclose(w.detach().numpy(), X / 2)
    assert w.requires_grad


def test_a_write_of_values_with_no_gradient_stays_on_the_tape_of_an_outer_graph():
    w = opreg.tensor(1.0, requires_grad=True)

    def f(x):
        x *= 3
        return w * 1

    outer = opreg.capture(opreg.capture(f)(X))(X)

    def written(x):
        outer(y := x * 1)
        return y

    assert_array_equal(gradient(written), np.full(4, 3.0))


def test_a_mark_costs_nothing_where_no_gradient_is_needed(make):
    arrays, alive = [], []

    def remember(x):
        arrays.append(weakref.ref(y := x + 1))
        return y

    first = make("first(Tensor x) -> Tensor", CPU=remember, Abstract=np.empty_like)
    look = make("look(Tensor x) -> ()", CPU=lambda x: alive.append(arrays[0]() is not None))

    def composite(x):
        look(y := x.sum())
        return y

    op = make("f(Tensor x) -> Tensor", Composite=composite, Autograd=lambda ctx, g: None)
    graph, seen = opreg.decompose(opreg.capture(lambda x: op(first(x)))(X)), []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

    graph(X)
    with Log():
        graph(X)
    assert alive[0] is False and "prim::with_gradient" not in seen
    assert graph.nodes[-1].op.name == "prim::with_gradient"


def test_a_saved_graph_runs_without_the_op_and_refuses_only_the_backward(tmp_path):
    with opreg.Library("low") as lib:
        op = lib.define("ste(Tensor x) -> Tensor")
        lib.impl(op, "Composite")(lambda x: np.rint(x))
        lib.impl(op, "Autograd")(lambda ctx, grad: grad)
        opreg.decompose(opreg.capture(op)(X)).save(tmp_path / "graph")
    graph = opreg.Graph.load(tmp_path / "graph")
    assert_array_equal(graph(X), np.rint(X))
    with pytest.raises(opreg.GradientError, match="stands for low::ste, but it is not defined"):
        gradient(graph)


def test_no_backward_passes_overlapping_arguments(make):
    op = make(
        "add(Tensor(a!) out, Tensor x) -> ()",
        Composite=lambda out, x: np.add(out, x, out=out) is None or None,
        Autograd=lambda ctx, grad: (grad, grad),
    )

    def f(x):
        op((y := x * 1)[1:], y[:-1])
        return y

    with pytest.raises(opreg.GradientError, match="overlap"):
        gradient(opreg.decompose(opreg.capture(f)(X)))


def test_an_autograd_impl_that_comes_later_fails_a_guard(make, lib):
    op = make("f(Tensor x) -> Tensor", Composite=lambda x: np.rint(x))
    graph = opreg.decompose(opreg.capture(op)(X))
    lib.impl(op, "Autograd")(lambda ctx, grad: grad)
    with pytest.raises(opreg.GuardError, match="Autograd impl of low::f has changed"):
        graph(X)


@pytest.mark.parametrize("way", WAYS)
def test_a_custom_view_keeps_its_gradient_and_its_memory(make, way, tmp_path):
    op = make(
        "reverse(Tensor(a) x) -> Tensor(a)",
        Composite=lambda x: x[::-1],
        Autograd=lambda ctx, grad: -grad[::-1],
    )
    for f, slope in ((op, -1), (lambda x: op(x) * 2, -2)):
        graph = WAYS[way](opreg.decompose(opreg.capture(f)(X)), [X], tmp_path)
        assert np.shares_memory(graph(X), X) == (f is op)
        assert_array_equal(gradient(graph), np.full(4, slope))
