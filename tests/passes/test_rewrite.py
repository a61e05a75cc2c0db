import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp

X = np.array([[-1.5, 0.25, 2.0], [0.5, -0.75, 3.0]])
W, B = np.arange(9.0).reshape(3, 3) / 9, np.array([0.5, -1.0, 0.25])


def dense(x, w, b):
    return x @ w + b


def network(x):
    for _ in range(3):
        x = np.tanh(dense(x, W, B))
    return x


def rewritten(fn, pattern, replacement, *examples, dynamic=False, **options):
    graph = opreg.capture(fn, dynamic=dynamic)(*(examples or [X]))
    graph, count = opreg.rewrite(graph, pattern, replacement, **options)
    graph.verify()
    return graph, count


class Observed:
    def __init__(self):
        self.peak = opreg.tensor(0.0)

    def __call__(self, x, w, b):
        self.peak[...] = np.maximum(self.peak, np.abs(x).max())
        return dense(x, w, b)


def test_each_match_gets_an_observer_of_its_own():
    graph, count = rewritten(network, dense, Observed, dynamic=True)
    assert count == 3
    x = np.tile(X, (2, 1))
    assert_allclose(graph(x), network(x))
    graph(x * 0)
    for peak in graph.parameters:
        assert peak.item() == np.abs(x).max()
        x = np.tanh(dense(x, W, B))
    assert len(graph.parameters) == 3


def test_a_factory_is_called_for_each_match_and_an_object_is_shared():
    made = []
    graph, _ = rewritten(network, dense, lambda: made.append(Observed()) or made[-1])
    assert [id(each.peak) for each in made] == list(map(id, graph.parameters))
    calls = opreg.tensor(0)

    def counted(x, w, b):
        calls[...] += 1
        return dense(x, w, b) * calls

    graph, _ = rewritten(lambda x: (dense(x, W, B).T, dense(-x, W, B)[0]), dense, counted)
    assert_allclose(graph(X)[1], 2 * dense(-X, W, B)[0])
    assert calls.item() == 2


def test_a_class_may_take_the_matched_values_and_be_trained():
    class Gain:
        def __init__(self, x, w, b):
            self.gain = opreg.tensor(np.ones(w.shape[1]), requires_grad=True)

        def __call__(self, x, w, b):
            return dense(x, w, b) * self.gain

    graph, _ = rewritten(lambda x: dense(x, W, B), dense, Gain)
    graph(X).sum().backward()
    assert_allclose(graph.parameters[0].grad.numpy(), dense(X, W, B).sum(axis=0))


@pytest.mark.parametrize("use", [lambda y: y * 2, lambda y: y, lambda y: y.T])
def test_a_match_whose_inner_value_is_used_outside_is_skipped(use):
    def f(x):
        y = x @ W
        return y + B, use(y), dense(-x, W, B)

    graph, count = rewritten(f, dense, lambda x, w, b: np.zeros_like(x))
    assert count == 1
    assert_array_equal(graph(X)[0], f(X)[0])
    assert not graph(X)[2].any()


def test_constants_and_arguments_must_be_the_patterns_in_any_shape_and_dtype():
    def f(x):
        y = x.astype(np.float32)[None]
        return [(v * k).sum(axis=a) for v in (x, y) for k, a in ((2, -1), (3, -1), (2, 0))]

    graph, count = rewritten(f, lambda x: (x * 2).sum(axis=-1), lambda x: x[..., 0])
    assert count == 2
    assert [np.allclose(a, b) for a, b in zip(graph(X), f(X), strict=True)] == [0, 1, 1] * 2


def test_an_argument_matches_one_value_wherever_it_appears():
    graph, count = rewritten(lambda x: x * x + x * -x, lambda x: x * x, np.square)
    assert count == 1 and graph.nodes[0].op.name == "opreg::square"
    assert rewritten(lambda x: (x * x) * 0.5, np.multiply, np.add)[1] == 2


def test_matches_do_not_overlap_and_may_follow_each_other():
    def f(x):
        for _ in range(5):
            x = np.sin(x)
        return x

    graph, count = rewritten(f, lambda x: np.sin(np.sin(x)), lambda x: x + 1)
    assert count == 2
    assert_allclose(graph(X), np.sin(X + 2))


def test_a_pattern_may_have_several_results_that_are_used_early():
    def f(x):
        s = np.sin(x)
        t = s * 2
        return t + np.cos(x)

    graph, count = rewritten(f, lambda x: (np.sin(x), np.cos(x)), lambda x: (x, x + 1))
    assert count == 1
    assert_allclose(graph(X), 3 * X + 1)


def test_a_match_that_would_need_its_own_result_is_skipped():
    def f(x):
        return np.sin(x), x * (np.sin(x) + 1)

    def pattern(x, y):
        return np.sin(x), x * y

    graph = opreg.merge_repeats(opreg.capture(f)(X))
    assert opreg.rewrite(graph, pattern, pattern)[1] == 0


def test_a_result_that_is_a_view_gets_the_replacements_value():
    def f(x):
        y = (x @ W).T
        return y, y[0], x.T

    graph, count = rewritten(f, lambda x, w: (x @ w).T, lambda x, w: x.T + 1)
    y, row, view = graph(X)
    assert count == 1 and np.shares_memory(y, row) and np.shares_memory(view, X)
    assert_array_equal(y, X.T + 1)
    graph, _ = rewritten(lambda x: x[1:], lambda x: x[1:], lambda x: x[:1])
    assert_array_equal(graph(X), X[:1])
    assert np.shares_memory(graph(X), X)


def test_a_pattern_that_needs_certain_arguments_finds_them_in_the_graph(make):
    def shapes(table, ids):
        assert table.ndim == 2 and ids.ndim == 1 and ids.dtype == np.int64
        return np.empty_like(table, shape=(ids.shape[0], table.shape[1]))

    embed = make("embed(Tensor table, Tensor ids) -> Tensor", Abstract=shapes)

    def pattern(table, ids):
        return embed(table, ids) * 2

    ids = np.array([1, 1, 0])
    graph, count = rewritten(pattern, pattern, lambda table, ids: table[ids], X, ids)
    assert count == 1
    assert_array_equal(graph(X, ids), X[ids])
    assert rewritten(network, pattern, pattern)[1] == 0


def test_examples_serve_a_pattern_for_which_no_guess_does():
    def pattern(x):
        assert x.shape[1] == 3
        return np.exp(x)

    with pytest.raises(opreg.CallError, match="pass `examples`"):
        rewritten(np.exp, pattern, np.sin)
    assert rewritten(np.exp, pattern, np.sin, examples=[X])[1] == 1


def test_a_pattern_may_write_and_have_sizes_that_data_decides(make):
    bump = make("bump(Tensor(a!) x) -> ()")

    def double(x):
        x *= 2

    graph, count = rewritten(lambda x: bump(x[1]), bump, double)
    graph(x := X.copy())
    assert count == 1
    assert_array_equal(x, X * [[1], [2]])

    def f(x):
        y = x[x > 0]
        return xp.concat([y, xp.ones(y.shape[0])])

    graph, count = rewritten(f, lambda x: x[x > 0], lambda x: x[x < 0], dynamic=True)
    assert count == 1
    assert_array_equal(graph(X), [-1.5, -0.75, 1, 1])


def test_no_effect_passes_another(make):
    log = []
    note = make("note(Tensor x, int n) -> ()", CPU=lambda x, n: log.append(n))

    def f(x):
        for n in (1, 2, 1, 3, 2):
            note(x, n)

    graph, count = rewritten(f, lambda x: note(x, 1) or note(x, 2), lambda x: note(x, 12))
    graph(X)
    assert count == 1 and log == [12, 1, 3, 2]


def test_a_match_under_no_grad_stays_so():
    def f(x):
        with opreg.no_grad():
            y = np.sin(x)
        return y + np.sin(x)

    graph, count = rewritten(f, np.sin, lambda x: x * 5)
    x = opreg.tensor(X, requires_grad=True)
    assert count == 2
    assert_array_equal(opreg.grad(graph(x).sum(), x)[0].numpy(), np.full(X.shape, 5.0))


def test_a_leaf_can_be_the_pattern_or_the_replacement():
    whole = opreg.leaf("low::dense", dense)
    graph, count = rewritten(network, dense, whole)
    assert count == 3 == [n.op.name for n in opreg.decompose(graph).nodes].count("low::dense")
    graph, count = opreg.rewrite(graph, whole, lambda x, w, b: x @ w + b)
    assert count == 3
    assert_allclose(graph(X), network(X))


def test_bad_patterns_and_replacements_are_named():
    def writes(x):
        x += 1
        return x

    with pytest.raises(opreg.ResultError, match=r"replacement gives float64\[3\]"):
        rewritten(np.exp, np.exp, lambda x: x[0])
    with pytest.raises(opreg.GraphError, match="writes its argument 0"):
        rewritten(np.exp, np.exp, writes)
    with pytest.raises(opreg.CallError, match="reads its argument 1"):
        rewritten(np.exp, lambda x, y: np.exp(x), np.add)
    with pytest.raises(opreg.CallError, match="must be a function"):
        rewritten(np.exp, np.exp, None)
    with pytest.raises(opreg.CallError, match="must make a function"):
        rewritten(np.exp, np.exp, lambda: 3)


def test_the_state_of_each_match_is_saved_and_lowered_with_the_graph(tmp_path):
    graph, _ = rewritten(lambda x: network(x).T[1:], dense, Observed)
    graph(X * 2)
    opreg.decompose(graph).save(tmp_path / "graph")
    loaded = opreg.Graph.load(tmp_path / "graph")
    assert loaded.parameters[0].item() == 6
    assert_allclose(loaded(X * 3), network(X * 3).T[1:])
    assert (loaded.parameters[0].item(), graph.parameters[0].item()) == (9, 6)


def test_an_observer_under_no_grad_lets_the_graph_be_trained():
    class Quiet(Observed):
        def __call__(self, x, w, b):
            with opreg.no_grad():
                super().__call__(x, w, b)
            return dense(x, w, b)

    w = opreg.tensor(W, requires_grad=True)
    graph, _ = rewritten(lambda x: dense(dense(x, w, B), w, B), dense, Quiet)
    want = opreg.grad(dense(dense(X, w, B), w, B).sum(), w)[0].numpy()
    for run in (graph, graph, opreg.decompose(graph)):
        assert_allclose(opreg.grad(run(X).sum(), w)[0].numpy(), want)
    assert not any(p.requires_grad for p in graph.parameters if p is not w)


def test_a_leaf_with_parameters_is_a_pattern():
    weight = opreg.tensor(np.arange(15.0).reshape(5, 3))
    dense = opreg.leaf("low::dense", lambda x: x @ weight)
    x = np.ones((4, 5))
    graph = opreg.capture(lambda x: np.tanh(dense(x)))(x)
    changed, count = opreg.rewrite(graph, dense, lambda x: x @ (weight / 100))
    assert count == 1
    np.testing.assert_allclose(changed(x), np.tanh(x @ weight.numpy() / 100))
