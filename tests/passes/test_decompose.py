import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp
from tests.passes import primitives_table

X = np.array([[-1.5, 0.25, 2.0], [0.5, -0.75, 3.0]])


def names(graph):
    return [node.op.name for node in graph.nodes]


def others(graph):
    return [node.op.name for node in graph.nodes if node.op not in opreg.primitives()]


def lowered(fn, *examples, dynamic=False, **options):
    graph = opreg.decompose(opreg.capture(fn, dynamic=dynamic)(*examples), **options)
    graph.verify()
    return graph


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_the_primitives_are_few_pure_and_documented():
    primitives = opreg.primitives()
    assert len(primitives) <= 50
    for op in primitives:
        assert op.kernel("CPU") and not op.schema.is_mutable
        assert op.__doc__.endswith(".") and "Composite" not in op._impls


def test_softmax_opens_to_primitives_and_keeps_sizes_symbolic():
    graph = lowered(softmax, X, dynamic=True)
    assert not others(graph)
    for shape in [(1, 1), (0, 4), (5, 7)]:
        x = np.random.default_rng(0).normal(size=shape)
        assert_allclose(graph(x), softmax(x))
    assert names(opreg.decompose(graph)) == names(graph)


def test_the_old_graph_is_unchanged_and_nodes_keep_the_users_line():
    graph = opreg.capture(softmax)(X)
    before = str(graph)
    assert {n.source for n in opreg.decompose(graph).nodes} == {n.source for n in graph.nodes}
    assert str(graph) == before


@pytest.mark.parametrize("keep", [[opreg.ops.opreg.sum], ["opreg::sum"], "opreg::sum"])
def test_kept_ops_stay_inside_expansions_too(make, keep):
    total = make("total(Tensor x) -> Tensor", Composite=lambda x: x.sum() * 2)
    graph = lowered(lambda x: total(x) + x.sum(), X, keep=keep)
    assert others(graph) == ["opreg::sum"] * 2


def test_keeping_an_op_that_writes_keeps_its_functional_form(make):
    bump = make("bump(Tensor(a!) x) -> ()", Composite=lambda x: x.__iadd__(1) is None or None)
    assert names(lowered(bump, X, keep=[bump])) == ["low::bump.functional"]


def test_bad_arguments_are_named():
    graph = opreg.capture(softmax)(X)
    with pytest.raises(opreg.CallError, match="takes a Graph"):
        opreg.decompose(softmax)
    with pytest.raises(opreg.CallError, match="`keep` takes ops"):
        opreg.decompose(graph, keep=[np.exp])
    with pytest.raises(opreg.UnknownOpError):
        opreg.decompose(graph, keep=["opreg::expp"])
    with pytest.raises(opreg.CallError, match="`to` is a device"):
        opreg.decompose(graph, to=3)


def test_an_op_stays_whole_if_the_target_lacks_one_op_of_its_expansion(make):
    swish = make("swish(Tensor x) -> Tensor", Composite=lambda x: x / (1 + np.exp(-x)))
    cube = make("cube(Tensor x) -> Tensor", Composite=lambda x: x * x * x)

    def runs(node):
        return node.op.name.startswith("prim::") and node.op.name != "prim::exp"

    graph = lowered(lambda x: cube(swish(x)), X, to=runs)
    assert names(graph) == ["low::swish", "prim::multiply", "prim::multiply"]
    assert_allclose(graph(X), (X / (1 + np.exp(-X))) ** 3)


def test_a_device_keeps_the_ops_that_it_has_kernels_for(make, lib):
    fast = make("fast(Tensor x) -> Tensor", Composite=lambda x: x * x, lowchip=lambda x: x)
    twice = make("twice(Tensor x) -> Tensor", Composite=lambda x: fast(fast(x)))
    graph = lowered(lambda x: np.tan(twice(x)), X, to="lowchip")
    assert names(graph) == ["low::fast", "low::fast", "opreg::tan"]


def test_a_rejected_expansion_leaves_no_guard_parameter_or_dependence(make, lib):
    weight = opreg.tensor(2.0)

    def composite(x):
        return np.exp(x) * weight if x.shape[0] > 1 else np.exp(x) * 2

    op = make(
        "odd(Tensor x) -> Tensor",
        Composite=composite,
        Abstract=lambda x: np.empty_like(x),
        CPU=lambda x: np.exp(x) * 2,
    )
    graph = lowered(op, X, dynamic=True, to=lambda node: False)
    assert names(graph) == ["low::odd"] and not graph.parameters
    lib.impl(op, "Composite", override=True)(lambda x: x)
    assert_allclose(graph(X[:1]), np.exp(X[:1]) * 2)


def test_decomposing_leaves_no_trace_in_a_capture_or_a_mode():
    inner, seen = opreg.capture(lambda x: softmax(x) + xp.ones(3))(X), []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

    def outer(x):
        opreg.decompose(inner, to=lambda node: node.op.name.startswith("prim::"))
        return -x

    with Log():
        graph = opreg.capture(outer)(X)
    assert names(graph) == seen == ["opreg::negative"]


def test_a_composite_that_branches_on_a_size_adds_a_guard(make):
    op = make(
        "pick(Tensor x) -> Tensor",
        Composite=lambda x: x * 2 if x.shape[0] > 1 else x * 3,
        Abstract=lambda x: np.empty_like(x),
    )
    graph = lowered(op, X, dynamic=True)
    assert_array_equal(graph(np.ones((5, 2))), np.full((5, 2), 2.0))
    with pytest.raises(opreg.GuardError, match=r"test_decompose\.py:\d+ assumed"):
        graph(X[:1])


def test_a_changed_composite_fails_a_guard(make, lib):
    op = make("f(Tensor x) -> Tensor", Composite=lambda x: x * 2, Abstract=np.empty_like)
    graph = lowered(op, X)
    lib.impl(op, "Composite", override=True)(lambda x: x * 3)
    with pytest.raises(opreg.GuardError, match="Composite impl of low::f has changed"):
        graph(X)


def test_a_composite_that_declines_leaves_its_op(make):
    op = make(
        "f(Tensor x) -> Tensor",
        Composite=lambda x: NotImplemented,
        Abstract=lambda x: np.empty_like(x),
        CPU=lambda x: x + 1,
    )
    assert names(lowered(op, X)) == ["low::f"]


def test_a_composite_that_disagrees_with_its_abstract_impl_is_refused(make):
    op = make("f(Tensor x) -> Tensor", Composite=lambda x: x[0], Abstract=np.empty_like)
    with pytest.raises(opreg.ResultError, match=r"low::f gives float64\[3\] .* float64\[2, 3\]"):
        lowered(op, X)


def test_a_composite_without_end_is_refused(make):
    op = make("f(Tensor x) -> Tensor", Composite=lambda x: op(x), Abstract=np.empty_like)
    with pytest.raises(opreg.CaptureError, match="leads back to itself"):
        lowered(op, X)


def test_a_composite_that_cannot_be_traced_is_named_or_stays_for_a_target(make):
    op = make(
        "f(Tensor x) -> Tensor",
        Composite=lambda x: x if x.sum() > 0 else -x,
        Abstract=np.empty_like,
    )
    with pytest.raises(opreg.ConversionError) as caught:
        lowered(op, X)
    assert "opened low::f" in caught.value.__notes__[0]
    assert names(lowered(op, X, to=lambda node: False)) == ["low::f"]


def test_a_closed_over_tensor_becomes_one_parameter(make):
    weight = opreg.tensor([1.0, 2.0, 3.0], requires_grad=True)
    op = make("f(Tensor x) -> Tensor", Composite=lambda x: x * weight)
    graph = lowered(lambda x: op(op(x)), X)
    assert len(graph.parameters) == 1 and graph.parameters[0] is weight
    graph(X).sum().backward()
    assert_allclose(weight.grad.numpy(), 2 * X.sum(axis=0) * [1, 2, 3])


def test_a_composite_may_write_only_what_its_schema_marks(make):
    state = opreg.tensor(0.0)

    def hidden(x):
        state[...] += 1
        return x * 1

    def undeclared(x):
        x += 1
        return x * 1

    f = make("f(Tensor x) -> Tensor", Composite=hidden, Abstract=np.empty_like)
    g = make("g(Tensor x) -> Tensor", Composite=undeclared, Abstract=np.empty_like)
    with pytest.raises(opreg.CaptureError, match="only the arguments that its schema marks"):
        lowered(f, X)
    with pytest.raises(opreg.ReadOnlyError):
        lowered(g, X)


def test_a_composite_sees_the_overlap_of_its_arguments(make):
    def accumulate(out, x):
        out += 1
        out += x

    op = make("accumulate(Tensor(a!) out, Tensor x) -> ()", Composite=accumulate)
    graph = lowered(lambda y: op(y.reshape(-1)[1:], y.reshape(-1)[:-1]), X)
    got, want = X.copy(), X.copy()
    graph(got)
    accumulate(want.reshape(-1)[1:], want.reshape(-1)[:-1])
    assert not others(graph)
    assert_array_equal(got, want)


def test_a_composite_that_writes_through_a_reshape_guards_the_layout(make):
    def first(x):
        x.reshape(-1)[0] = 9

    graph = lowered(make("first(Tensor(a!) x) -> ()", Composite=first, Abstract=lambda x: None), X)
    x = X.copy()
    graph(x)
    assert x[0, 0] == 9
    with pytest.raises(opreg.GuardError, match="C order"):
        graph(np.asfortranarray(X))


@pytest.mark.parametrize(
    "composite",
    [
        lambda x: x[x > 0],
        lambda x: np.concatenate([x[x > 0], x[x > 1]]),
        lambda x: np.repeat(x[x > 0], 2),
        lambda x: x.reshape(-1),
    ],
    ids=["one", "sum", "product", "known"],
)
def test_sizes_that_data_decides_are_tied_to_the_old_ones(make, composite):
    op = make(
        "some(Tensor x) -> Tensor",
        Composite=composite,
        Abstract=lambda x: np.empty_like(x, shape=(opreg.dynamic_size(max=10),)),
    )

    def f(x):
        y = op(x)
        return y[1:] * 2, xp.zeros(y.shape[0] + 1), y.shape[0]

    graph = lowered(f, X, dynamic=True)
    assert not others(graph)
    for x in (X, -np.ones((1, 2))):
        y = composite(x)
        for got, want in zip(graph(x), (y[1:] * 2, np.zeros(len(y) + 1), len(y)), strict=True):
            assert_array_equal(got, want)
    with pytest.raises(opreg.RequirementError, match="at most 10"):
        graph(np.full((4, 4), 2.0))


def test_number_results_and_requirements_survive(make):
    count = make(
        "count(Tensor x) -> (SymInt, SymInt)",
        Composite=lambda x: ((x > 0).sum().item(), x.shape[1] * 2),
        Abstract=lambda x: (opreg.dynamic_size(), opreg.dynamic_size()),
    )

    def f(x):
        n, m = count(x)
        opreg.require(n >= 2)
        return xp.ones((n, m))

    graph = lowered(f, X, dynamic=True)
    assert not others(graph) and graph(X).shape == (4, 6)
    with pytest.raises(opreg.RequirementError):
        graph(-np.abs(X))


def test_effects_survive_in_order(make):
    log = []
    note = make("note(Tensor x) -> ()", CPU=lambda x: log.append(float(x)))
    both = make("both(Tensor x) -> ()", Composite=lambda x: note(x.min()) or note(x.max()))
    in_python = make("plain(Tensor x) -> ()", Composite=lambda x: log.append("python"))
    graph = lowered(lambda x: (both(x), in_python(x), both(x * 2)), X)
    assert others(graph) == ["low::note", "low::note", "low::plain", "low::note", "low::note"]
    log.clear()
    graph(X)
    assert log == [-1.5, 3, "python", -3, 6]


@pytest.mark.parametrize("by_op", [True, False])
def test_noise_that_a_composite_draws_and_stores_equals_eager(make, by_op):
    uniform = make(
        "uniform(Tensor like, Generator rng) -> Tensor",
        CPU=lambda like, rng: rng.random(like.shape, np.float32),
        Abstract=lambda like, rng: np.empty_like(like, np.float32),
    )

    def rrelu(x, noise, rng):
        wide = x.astype(np.float32)
        drawn = uniform(wide, rng) if by_op else rng.random(x.shape, np.float32)
        noise[...] = np.where(wide < 0, drawn, 1)
        return (wide * noise.astype(np.float32)).astype(x.dtype)

    op = make(
        "rrelu(Tensor x, Tensor(a!) noise, Generator rng) -> Tensor",
        Composite=rrelu,
        Abstract=lambda x, noise, rng: np.empty_like(x),
        Autograd=lambda ctx, grad, _: (grad * ctx.outputs[1], None),
    )
    blank = np.zeros(X.shape, bfloat16)
    graph = lowered(op, blank, blank.copy(), np.random.default_rng(9))
    assert others(graph) == ["low::uniform" if by_op else "low::rrelu.functional"]
    results = []
    for run in (op, graph):
        x, noise = opreg.tensor(X, dtype=bfloat16, requires_grad=True), opreg.tensor(blank)
        y = run(x, noise, np.random.default_rng(1))
        results.append([t.detach().numpy() for t in (y, noise, *opreg.grad(y.sum(), x))])
    assert_array_equal(*(np.array(each, np.float32) for each in results))
    assert 0 < results[1][1][0, 0] < 1 and results[1][1].tobytes() == results[1][2].tobytes()


@pytest.mark.parametrize(
    "root",
    [lambda x: np.sort(x, axis=0), lambda x: x.T + 1, lambda x: np.cumprod(x, 0), np.zeros_like],
)
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X[:, ::-1]], ids=["C", "F", "strided"])
def test_results_share_memory_as_in_numpy(root, x):
    def f(x):
        y = root(x)
        return y, y.reshape(-1), y.T.reshape(-1)

    got, want = lowered(f, x)(x), f(x)
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b)
        assert np.shares_memory(a, got[0]) == np.shares_memory(b, want[0])


def test_a_kernel_sees_an_overlap_that_rests_on_the_layout_of_an_expanded_op(make, lib):
    def accumulate(out, x):
        out += 1
        out += x

    op = make("accumulate(Tensor(a!) out, Tensor x) -> ()", CPU=accumulate)
    lib.impl("opreg::negative", "Composite", override=True)(lambda x: (0 - x).T.copy().T)

    def f(x, op):
        y = -x
        op(y.reshape(-1)[1:], y.reshape(-1)[:-1])
        return y

    assert_array_equal(lowered(lambda x: f(x, op), X)(X), f(X, accumulate))


def test_a_custom_view_of_unknown_steps_still_shares_memory(make):
    op = make(
        "trace(Tensor(a) x) -> Tensor(a)",
        CPU=lambda x: x.diagonal(),
        Composite=lambda x: x.diagonal(),
        Abstract=lambda x: np.empty_like(x, shape=(2,)),
    )
    assert np.shares_memory(lowered(op, X)(X), X)


def test_a_write_to_part_of_an_input_still_costs_no_copy(make):
    bump = make("bump(Tensor(a!) x) -> ()", CPU=lambda x: np.add(x, 1, out=x) is None or None)

    def step(cache, row, at):
        cache[at] = row
        cache[:, 1:] *= 2
        bump(cache[1:])
        return cache.sum()

    graph = lowered(step, X, np.ones(3), 1, dynamic=True)
    assert others(graph) == ["low::bump.functional"] and graph.copies() == []
    got, want = np.ones((4, 3)), np.ones((4, 3))
    assert graph(got, X[1], 2) == step(want, X[1], 2)
    assert_array_equal(got, want)


def test_the_page_has_the_primitives_own_words():
    assert primitives_table.PAGE.read_text() == primitives_table.page()


def test_an_update_opens_to_no_more_nodes_than_it_needs():
    def f(x, y):
        x[1:] += x[:1]
        y *= y
        return y.mean()

    ops = [name.removeprefix("prim::") for name in names(lowered(f, X, X.copy()))]
    assert ops.count("update_slice") == 1 and "convert" not in ops


def test_a_kernel_gets_the_callers_own_array_after_an_expanded_write(make):
    seen = []
    look = make("look(Tensor x) -> ()", CPU=seen.append)

    def f(x):
        x.sort()
        x.T[0] *= 2
        look(x[1:])

    x = np.asfortranarray(X)
    lowered(f, x)(x)
    assert np.shares_memory(seen[0], x) and seen[0].strides == x.strides
    assert_array_equal(x, np.sort(X) * [2, 1, 1])


def test_a_graph_on_an_absent_device_is_lowered_there():
    x = opreg.abstract(("n", 3), np.float32, "absent")
    graph = lowered(lambda x: softmax(x[x > 0] + 1), x)
    assert not others(graph)
    assert {value.device for node in graph.nodes for value in node.inputs} == {x.device}


def test_a_graph_that_closes_over_an_enclosing_captures_values_is_lowered():
    def outer(x):
        count = x[x > 0].shape[0]
        inner = lowered(lambda y: np.tile(y, count).mean() * x.shape[0] + x, x)
        return opreg.remove_dead_code(inner)(x * 2)

    x = np.tile(X, (2, 1))
    assert_allclose(opreg.capture(outer, dynamic=True)(X)(x), x.mean() * 8 + x)


def test_a_generator_that_the_function_closes_over_is_not_drawn_from(make):
    draw = make(
        "draw(Tensor x, Generator rng) -> Tensor",
        CPU=lambda x, rng: x + rng.random(),
        Abstract=lambda x, rng: np.empty_like(x),
    )
    twice = make(
        "twice(Tensor x, Generator g) -> Tensor", Composite=lambda x, g: draw(draw(x, g), g)
    )
    rng = np.random.default_rng(3)
    graph = opreg.merge_repeats(lowered(lambda x: twice(x, rng) + twice(x, rng), X))
    assert_allclose(graph(X), 2 * X + np.random.default_rng(3).random(4).sum())


@pytest.mark.parametrize("kind", [float, complex])
def test_a_symbolic_int_promotes_as_the_type_that_it_is_passed_for(kind):
    with opreg.Library("widened") as library:
        op = library.define(f"scale(Tensor x, {kind.__name__}[] k) -> Tensor")
        library.impl(op, "Composite")(lambda x, k: x * k[0])
        x = np.int8([100])
        result = lowered(lambda x, k: op(x, [k]), x, 3, dynamic=True)(x, 3)
    assert_array_equal(result, x * kind(3), strict=True)
