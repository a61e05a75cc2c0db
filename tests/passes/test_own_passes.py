import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp
from tests.fuzz import passes
from tests.fuzz.programs import GRAPH, campaign, inputs

X = np.array([[-1.5, 0.25, 2.0], [0.5, -0.75, 3.0]])
OPS = opreg.ops.opreg


def names(graph):
    graph.verify()
    return [node.op.name.partition("::")[2] for node in graph.nodes]


def test_values_know_their_producer_and_users():
    w = opreg.tensor(2.0)
    graph = opreg.capture(lambda x: (y := x * w) * y + y)(X)
    scale, square, add = graph.nodes
    (x, weight), (y,) = scale.inputs, scale.outputs
    assert (graph.producer(x), graph.producer(y)) == (None, scale)
    assert (graph.users(y), graph.users(graph.outputs[0])) == ((square, add), ())
    assert graph.parameter_of(weight) is w and graph.parameter_of(x) is None
    with pytest.raises(opreg.CallError, match="Value of the graph"):
        opreg.capture(np.sin)(X).users(y)


def test_a_rule_may_fuse_nodes(make):
    fma = make("fma(Tensor a, Tensor b, Tensor c) -> Tensor", Composite=lambda a, b, c: a * b + c)
    graph = opreg.capture(lambda x: np.sin(x * x + x) + x, dynamic=True)(X)

    def fuse(node, read):
        first = graph.producer(node.args[0])
        if node.op is OPS.add and first.op is OPS.multiply:
            return fma(*read(first.args), read(node.args[1]))

    fused = opreg.remove_dead_code(opreg.replace_nodes(graph, fuse))
    assert names(fused) == ["fma", "sin", "add"]
    assert_allclose(fused(X[:1]), graph(X[:1]))


def test_a_rule_may_add_state_and_effects_or_drop_an_effect(make):
    log, total = [], opreg.tensor(0.0)
    note = make("note(Tensor x) -> ()", CPU=lambda x: log.append(float(x)))

    def rule(node, read):
        if node.op is note:
            return ()
        total[...] += read(node.args[0]).sum()
        note(total)

    graph = opreg.capture(lambda x: (note(x[0, 0]), np.abs(-x).T)[1])(X)
    changed = opreg.replace_nodes(
        graph, lambda n, read: None if "get" in n.op.name else rule(n, read)
    )
    assert_array_equal(changed(X), np.abs(X).T)
    assert log == np.cumsum([-1.5, 3.5, -3.5, 8]).tolist() and total.item() == log[-1]


def test_a_rule_is_held_to_the_graph():
    w = opreg.tensor(2.0)
    graph = opreg.capture(lambda x: np.sin(x) * w)(X)
    with pytest.raises(opreg.GraphError, match="does not come before"):
        opreg.replace_nodes(graph, lambda node, read: read(node.outputs[0]))
    with pytest.raises(opreg.ResultError, match="rule for opreg::sin gives float32"):
        opreg.replace_nodes(graph, lambda node, read: read(node.args[0]).astype(np.float32))
    with pytest.raises(opreg.ReadOnlyError):
        opreg.replace_nodes(graph, lambda node, read: read(node.args[0]).fill(0))
    with pytest.raises(opreg.CaptureError, match="The graph reads it too"):
        opreg.replace_nodes(graph, lambda node, read: w.fill(0))


def test_verify_finds_what_is_malformed():
    def with_nodes(graph, nodes):
        graph._block = graph._block._replace(nodes=nodes)

    def broken(change):
        graph = opreg.capture(lambda x: np.sin(x[x > 0]) + xp.ones(x[x > 0].shape[0]))(X)
        graph.verify()
        change(graph)
        with pytest.raises(opreg.GraphError) as caught:
            graph.verify()
        return str(caught.value)

    assert "nothing before it" in broken(lambda g: with_nodes(g, g.nodes[1:]))
    assert "nothing before it" in broken(lambda g: with_nodes(g, g.nodes[:-1]))
    assert "the size u" in broken(lambda g: with_nodes(g, g.nodes[-2:]))
    assert "has already" in broken(lambda g: with_nodes(g, g.nodes * 2))
    assert "but its op gives" in broken(lambda g: setattr(g.nodes[0], "op", OPS.add))
    assert "arguments for the schema" in broken(lambda g: setattr(g.nodes[0], "op", OPS.sin))
    assert "writes an argument" in broken(lambda g: setattr(g.nodes[0], "op", OPS.assign))


def test_dead_code_goes_but_writes_sizes_and_assertions_stay():
    def f(x, n):
        np.exp(x).fill(0)
        x[0] = 1
        size = (n + 1).item()
        opreg.require((n * 2).item() < 10)
        np.nonzero(x)
        return xp.zeros(size)

    graph = opreg.remove_dead_code(opreg.capture(f)(X, np.array(3)))
    assert not {"exp", "nonzero"} & set(names(graph))
    x = X.copy()
    assert graph(x, np.array(2)).shape == (3,) and x[0, 0] == 1
    with pytest.raises(opreg.RequirementError):
        graph(x, np.array(5))


def test_equal_calls_merge_and_results_stay_apart():
    graph = opreg.merge_repeats(opreg.capture(lambda x: [np.sin(x + 1) for _ in range(2)])(X))
    assert names(graph) == ["add", "sin"]
    a, b = graph(X)
    assert not np.shares_memory(a, b)
    assert_array_equal([a, b], [np.sin(X + 1)] * 2)


def test_calls_that_only_look_equal_stay_apart(make):
    op = make("f(Tensor x, Any k) -> Tensor", Abstract=lambda x, k: np.empty_like(x))
    ks = [1, 1.0, True, 0.0, -0.0, [1], (1,), "1", None, np.ones(1), np.ones(1, int), *[set()] * 2]

    def f(x):
        with opreg.no_grad():
            untaped = op(x, 1)
        return untaped, [op(x, k) for k in ks * 2]

    assert len(opreg.merge_repeats(opreg.capture(f)(X)).nodes) == 1 + len(ks) + 2


def test_arrays_that_are_written_later_are_not_merged(make):
    fill = make("fill(Tensor(a!) x, int n) -> ()", CPU=lambda x, n: x.fill(n))

    def f(x):
        arrays = [new(x) for new in (np.empty_like, np.zeros_like, np.sin) for _ in range(2)]
        for n, array in enumerate(arrays):
            fill(array[...], n)
        return arrays

    graph = opreg.merge_repeats(opreg.capture(f)(X))
    assert graph.copies() == [] and [x.mean() for x in graph(X)] == list(range(6))


@pytest.mark.parametrize(
    "apply",
    [
        opreg.decompose,
        opreg.remove_dead_code,
        opreg.merge_repeats,
        passes.each_node_again,
        lambda graph: opreg.rewrite(graph, np.negative, lambda x: 0 - x)[0],
    ],
)
def test_two_logs_of_a_temporary_stay_in_order(make, apply):
    entries = []
    log = make("log(Tensor x) -> ()", CPU=lambda x: entries.append(x.item()))

    def f(x):
        y = -x.sum()
        log(y), log(y), log(y * 2)

    apply(opreg.capture(f)(X))(X)
    assert entries == [-3.5, -3.5, -7]


@pytest.mark.slow
def test_no_pass_recurses_over_a_long_graph():
    def chain(x):
        for _ in range(1500):
            x = (-x)[::-1]
        return x

    graph = opreg.capture(chain)(X)
    graph, count = opreg.rewrite(graph, np.negative, lambda x: x * 1)
    graph = opreg.remove_dead_code(opreg.merge_repeats(opreg.decompose(graph)))
    graph.verify()
    assert count == 1500
    assert_array_equal(graph(X), X)


@pytest.mark.slow
@pytest.mark.parametrize("runner", passes.RUNNERS, ids=lambda runner: runner.name)
def test_random_programs_after_a_pass(runner):
    """So few programs show no rate of refusals, so a pass may refuse none that capture takes."""
    start = 1000 * passes.RUNNERS.index(runner)
    for trial, count in (("values", 25), ("gradients", 5), ("joint gradients", 3)):
        seeds, options = range(start, start + count), passes.TRIALS[trial]
        tally = campaign(runner, seeds, **options)
        assert not tally.failures and tally.kinds["right"], str(tally)
        if tally.kinds["refused"]:
            plain = passes.after(
                "captured", dynamic="symbolic" in runner.name, without=runner.without
            )
            assert tally.causes == campaign(plain, seeds, **options).causes


def interpret(graph, x, scale):
    """Runs primitives by their kernels, with public names alone."""
    arrays, sizes = {}, {"scale": scale}

    def keep(value, result):
        if isinstance(value, opreg.Value):
            arrays[value] = result
            sizes.update(zip(map(str, value.shape), result.shape, strict=True))
        else:
            sizes[str(value)] = result

    def read(arg):
        return arrays.get(arg, arg.constant) if isinstance(arg, opreg.Value) else arg

    keep(graph.inputs[0], x)
    for node in graph.nodes:
        result = node.op.kernel("CPU")(*map(read, opreg.evaluate(node.args, sizes)))
        for value in node.outputs:
            keep(value, result)
    return arrays[graph.outputs[0]]


def test_evaluate_gives_all_that_an_interpreter_needs():
    def fn(x, scale):
        picked = x[1:][x[1:] > 0]
        return picked[::2] * (scale / x.size) + x.argmax().item()

    graph = opreg.decompose(opreg.capture(fn, dynamic=True)(X, 0.5))
    x = np.random.default_rng(0).normal(size=(5, 4))
    assert_allclose(interpret(graph, x, 3.0), fn(x, 3.0))


def test_evaluate_opens_slices_and_names_what_it_lacks():
    n = opreg.abstract(("n",), float).shape[0]
    nest = {"at": (slice(n // 2, None), [n > 1, "text"])}
    assert opreg.evaluate(nest, {"n": np.int8(5)}) == {"at": (slice(2, None), [True, "text"])}
    for sizes, message in [({"m": 1}, "value for 'n'"), ({"n": 1.5}, "as int"), ([1], "a dict")]:
        with pytest.raises(opreg.CallError, match=message):
            opreg.evaluate(n, sizes)
    with pytest.raises(opreg.ShapeError, match="has no value"):
        opreg.evaluate(6 // n, {"n": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtypes",
    [["complex128", "complex64", "float64"], ["uint8", "int8", "int16", "uint64", "float16"]],
    ids=["complex", "narrow and unsigned"],
)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_random_programs_in_other_dtypes(monkeypatch, dtypes):
    monkeypatch.setattr(inputs, "DTYPES", dtypes)
    # Complex arithmetic stays whole, so this does not ask for primitives alone.
    lowered = passes.after("decomposed", opreg.decompose, without=passes.OTHER_STRIDES)
    for runner in (GRAPH, lowered):
        tally = campaign(runner, range(100))
        assert tally.passed, str(tally)
