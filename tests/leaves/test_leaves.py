import collections
import functools
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg

X = np.array([[-1.5, 0.25, 2.0], [0.5, -0.75, 3.0]])
SCALE = opreg.tensor([1.0, 2.0, 3.0], requires_grad=True)


class Dense:
    def __init__(self, seed, slope=0.0):
        rng = np.random.default_rng(seed)
        self.weight = opreg.tensor(rng.normal(size=(3, 3)), requires_grad=True)
        self.bias = opreg.tensor(rng.normal(size=3), requires_grad=True)
        self.slope = slope

    def __call__(self, x):
        y = x @ self.weight + self.bias
        return np.maximum(y, self.slope * y)


def gelu(x):
    return x / (1 + np.exp(-1.702 * x))


def others(graph):
    return [node.op.name for node in graph.nodes if node.op not in opreg.primitives()]


def plain(tensor):
    return tensor.detach().numpy()


def gradients(fn, tensors, x=X):
    x = opreg.tensor(x, requires_grad=True)
    return np.concatenate(
        [g.numpy().ravel() for g in opreg.grad(np.sin(fn(x)).sum(), [x, *tensors])]
    )


def test_leaves_stay_whole_and_gradients_reach_their_parameters():
    layer = Dense(0)

    def model(x, dense, act):
        e = np.exp(act(dense(x) + np.arange(3.0)))
        return e / e.sum(axis=-1, keepdims=True)

    leaves = opreg.leaf("low::dense", layer), opreg.leaf("low::gelu", gelu)
    graph = opreg.decompose(opreg.capture(lambda x: model(x, *leaves), dynamic=True)(X))
    graph.verify()
    assert others(graph) == ["low::dense", "low::gelu"]
    node = graph.nodes[0]
    assert str(node.op.schema) == "low::dense(Tensor x, Tensor weight, Tensor bias) -> Tensor"
    assert graph.parameter_of(node.args[1]) is layer.weight
    x, held = np.tile(X, (3, 1)), [layer.weight, layer.bias]
    want = gradients(lambda x: model(x, layer, gelu), held, x)
    assert_allclose(gradients(graph, held, x), want)
    assert_allclose(gradients(lambda x: model(x, *leaves), held, x), want)


def test_a_joint_graph_differentiates_a_leaf():
    layer = Dense(0)
    dense = opreg.leaf("low::dense", layer)
    joint = opreg.capture(lambda x: opreg.grad(dense(x).sum(), layer.weight)[0])(X)
    assert_allclose(joint(X), opreg.grad(layer(X).sum(), layer.weight)[0].numpy())


@pytest.mark.parametrize("way", ["captured", "pickled", "saved"])
def test_objects_of_one_class_share_a_name_but_not_their_settings(way, tmp_path):
    a, b = Dense(0, slope=0.1), Dense(1, slope=0.5)
    first, second = opreg.leaf("low::dense", a), opreg.leaf("low::dense", b)
    graph = opreg.capture(lambda x: second(first(x)))(X)
    want = plain(b(a(X)))
    if way != "captured":
        graph.save(tmp_path / "graph")
        graph = pickle.loads(pickle.dumps(graph))
        graph = opreg.Graph.load(tmp_path / "graph") if way == "saved" else graph
        a.weight = a.weight * 0  # The copy has parameters of its own.
    assert others(graph) == ["low::dense"] * 2
    assert_allclose(plain(graph(X)), want)


def test_another_process_loads_a_graph_once_it_has_the_leaf(tmp_path):
    layer = Dense(0, slope=0.1)
    opreg.capture(opreg.leaf("low::dense", layer))(X).save(tmp_path / "graph")
    script = f"""
import opreg
from tests.leaves.test_leaves import X, Dense
try:
    opreg.Graph.load({str(tmp_path / "graph")!r})
except opreg.OpregError as error:
    print(error)
opreg.leaf("low::dense", Dense(7, slope=0.1))
print(opreg.Graph.load({str(tmp_path / "graph")!r})(X).sum().item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Make it with opreg.leaf" in done.stdout, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(plain(layer(X)).sum())


def scaled(x):
    return x * SCALE


class Slotted:
    __slots__ = ("parts",)

    def __init__(self):
        self.parts = {"scales": [(SCALE, SCALE)], "owner": self}

    def forward(self, x):
        return x * self.parts["owner"].parts["scales"][0][1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled,
        lambda: lambda x: scaled(x),
        lambda: (lambda w: lambda x: x * w)(SCALE),
        lambda: functools.partial(lambda w, x: x * w, SCALE),
        lambda: Slotted().forward,
        lambda: opreg.leaf("low::inner", scaled),
        lambda: opreg.capture(scaled)(X),
        lambda: opreg.compile(scaled),
    ],
    ids=["global", "call", "closure", "partial", "method", "leaf", "graph", "compiled"],
)
def test_a_node_computes_with_its_inputs_however_the_body_holds_them(make):
    graph = opreg.capture(opreg.leaf("low::f", make()))(X)
    (node,) = graph.nodes
    assert len(node.inputs) == 2 and graph.parameters[0] is SCALE
    assert_array_equal(node.op(X, np.full(3, 7.0)), X * 7)
    assert_allclose(gradients(graph, [SCALE]), gradients(scaled, [SCALE]))


def test_a_tensor_that_the_search_cannot_reach_is_refused():
    class Hides:
        def __call__(self, x):
            return x * SCALE

    with pytest.raises(opreg.CaptureError, match="Pass it as an argument, or keep it"):
        opreg.capture(opreg.leaf("low::f", Hides()))(X)


def test_arguments_and_results_keep_their_structure():
    def f(x, pair, mixed, n=2, *, mask=None):
        y = x * n + pair[0] - pair[1] + mixed["a"] * mixed["k"]
        return {"y": y if mask is None else y * mask, "rest": (x.sum(), None, "text")}

    whole = opreg.leaf("low::f", f)

    def twice(x, f):
        mixed = {"a": x, "k": 3}
        return f(x, (x, x * 2), mixed), f(x, [x, x], mixed, x.shape[0], mask=x > 0)

    graph = opreg.capture(lambda x: twice(x, whole), dynamic=True)(X)
    assert [node.op.name for node in graph.nodes].count("low::f") == 2
    x = np.tile(X, (2, 1))
    for got, want in zip(graph(x), twice(x, f), strict=True):
        assert_array_equal(got["y"], want["y"])
        assert got["rest"] == want["rest"] and type(got["rest"][0]) is np.float64


def test_writes_views_and_effects_come_from_the_body(make):
    log = []
    note = make("note(Tensor x) -> ()", CPU=lambda x: log.append(x.tolist()))

    class Cache:
        def __init__(self):
            self.calls = opreg.tensor(0)

        def __call__(self, rows, x):
            self.calls += 1
            rows[0] = x
            note(self.calls)
            return rows[:1]

    cache = opreg.leaf("low::cache", Cache())
    graph = opreg.remove_dead_code(opreg.capture(cache)(X, np.ones(3)))
    (node,) = [node for node in graph.nodes if node.op.name.startswith("low::")]
    assert node.op.name == "low::cache.functional" and node.op.effectful and not log
    rows = np.zeros((2, 3))
    assert np.shares_memory(graph(rows, X[1]), rows) and graph.copies() == []
    assert_array_equal(rows[0], X[1])
    assert cache.calls.item() == 1 and log == [1]


def untraceable(x, k):
    return np.array(sorted(np.asarray(x).ravel().tolist())).reshape(x.shape) * k


def test_a_body_that_cannot_be_traced_takes_an_abstract_and_an_autograd_impl(lib):
    op = opreg.leaf("low::f", untraceable)
    with opreg.Mode():
        assert_array_equal(op(X, 2), untraceable(X, 2))
    with pytest.raises(opreg.CaptureError, match="depends on data") as caught:
        opreg.capture(op)(X, 2)
    assert "@opreg.impl_abstract('low::f')\ndef _(x, k):" in caught.value.__notes__[0]
    op.impl("Autograd", saves=[])(lambda ctx, grad: grad * ctx.inputs.k)
    want = 2 * np.cos(untraceable(X, 2)).ravel()
    assert_allclose(gradients(lambda x: op(x, 2), []), want)
    lib.impl("low::f", "Abstract")(lambda x, k: np.empty_like(x))
    graph = opreg.decompose(opreg.capture(op, dynamic=True)(X, 2))
    assert others(graph) == ["low::f"]
    assert_array_equal(graph(X[:1], 3), untraceable(X[:1], 3))
    assert_allclose(gradients(lambda x: graph(x, 2), []), want)


def test_a_body_that_branches_on_data_gets_its_gradient_from_its_run():
    runs = []

    class Branches(Dense):
        def __call__(self, x):
            runs.append(None)
            return x @ self.weight if x.sum() > 0 else x + self.bias

    layer = Branches(0)
    op = opreg.leaf("low::f", layer)
    op.impl_abstract(lambda x, weight, bias: np.empty_like(x))
    graph, held = opreg.capture(op)(X), [layer.weight, layer.bias]
    with opreg.no_grad():
        graph(X)
    assert len(runs) == 1
    for x in (X, -X):
        assert_allclose(gradients(graph, held, x), gradients(layer, held, x))


def test_a_body_that_cannot_be_traced_must_name_what_it_writes():
    def sort(x):
        x.sort(axis=0)
        return x * 1

    undeclared = opreg.leaf("low::f", sort)
    declared = opreg.leaf("low::f", sort, mutates_args=["x"])
    declared.impl_abstract(lambda x: np.empty_like(x))
    with pytest.raises(ValueError, match="read-only"):
        opreg.capture(undeclared)(X)(X.copy())
    opreg.capture(declared)(X)(x := X.copy())
    assert_array_equal(x, np.sort(X, axis=0))


def test_a_kernel_for_the_name_serves_graphs_that_exist(lib):
    graph = opreg.capture(opreg.leaf("low::dense", Dense(0)))(X)
    with pytest.raises(opreg.RegistrationError, match="no positional parameter for 'weight'"):
        lib.impl("low::dense", "CPU")(lambda x: x)
    lib.impl("low::dense", "CPU")(lambda x, weight, bias: x + 1)
    assert_array_equal(plain(graph(X)), X + 1)
    lib.close()
    assert_allclose(plain(graph(X)), plain(Dense(0)(X)))


def test_state_that_is_rebound_is_refused():
    class Running(Dense):
        def __call__(self, x):
            self.bias = self.bias + x.mean()
            return x * 1

    with pytest.raises(opreg.CaptureError, match="stores a Tensor in 'bias'"):
        opreg.capture(opreg.leaf("low::f", Running(0)))(X)


def test_a_name_belongs_to_one_function_or_class(make):
    opreg.leaf("low::f", gelu)
    make("g(Tensor x) -> Tensor")
    for name in ("low::f", "low::g"):
        with pytest.raises(opreg.DuplicateRegistrationError):
            opreg.leaf(name, scaled)
    with pytest.raises(opreg.RegistrationError, match="mylib::foo"):
        opreg.leaf("dense", gelu)
    with pytest.raises(opreg.RegistrationError, match="a name and a callable"):
        opreg.leaf(gelu, "low::f")


def test_a_graph_of_leaves_runs_from_many_threads():
    layer = Dense(0)
    graph = opreg.capture(opreg.leaf("low::dense", layer))(X)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: plain(graph(X * k)), range(40)))
    assert_allclose(results, [plain(layer(X * k)) for k in range(40)])


def test_a_compiled_method_with_leaves_is_captured_once_for_each_shape(captures):
    class Model:
        def __init__(self):
            self.dense, self.act = opreg.leaf("low::dense", Dense(0)), opreg.leaf("low::f", np.tanh)

        @opreg.compile
        def __call__(self, x):
            return self.act(self.dense(x))

    model = Model()
    for x in (X, X[:1], X, X[:1]):
        assert_allclose(plain(model(x)), np.tanh(plain(Dense(0)(x))))
    assert len(captures) == 2
    model.dense.slope = 0.5
    assert_allclose(plain(opreg.functionalize(model.dense)(X)), plain(Dense(0, 0.5)(X)))


class Shared:
    weight = opreg.tensor([1.0, 2.0, 3.0], requires_grad=True)

    def __call__(self, x):
        return x * self.weight


class Sized:
    def __new__(cls, size):
        return super().__new__(cls)

    def __init__(self, size):
        self.weight = opreg.tensor(np.arange(size) + 1.0, requires_grad=True)

    __call__ = Shared.__call__


class Sequential(list):
    def __init__(self):
        super().__init__([Dense(0)])
        self.weight = opreg.tensor([1.0, 2.0, 3.0], requires_grad=True)

    def __call__(self, x):
        return self[0](x) * self.weight


class Queued:
    def __init__(self):
        self.queue = collections.deque([opreg.tensor([1.0, 2.0, 3.0], requires_grad=True)])

    weight = property(lambda self: self.queue[0])
    __call__ = Shared.__call__


@pytest.mark.parametrize("build", [Shared, lambda: Sized(3), Sequential, Queued])
def test_parameters_are_found_in_objects_of_many_kinds(build):
    layer = build()
    graph = opreg.capture(opreg.leaf("low::layer", layer))(X)
    assert len(graph.nodes) == 1
    got, want = (opreg.grad(fn(X).sum(), layer.weight)[0].numpy() for fn in (graph, layer))
    assert_allclose(got, want)


def test_a_run_does_not_finalize_what_the_object_owns():
    closed = []

    class Owner(Dense):
        def __del__(self):
            closed.append(True)

    layer = Owner(0)
    assert_allclose(plain(opreg.capture(opreg.leaf("low::owner", layer))(X)(X)), plain(layer(X)))
    gc.collect()
    assert not closed


@pytest.mark.parametrize(
    "pair", [(np.tanh, np.exp), (np.sum, np.max), (lambda x: x + 2, lambda x: x * 2)]
)
def test_a_loaded_graph_tells_objects_apart_by_the_functions_that_they_hold(pair, tmp_path):
    class Activated:
        def __init__(self, fn):
            self.fn = fn

        def __call__(self, x):
            return self.fn(x)

    first, second = (opreg.leaf("low::activated", Activated(fn)) for fn in pair)
    opreg.capture(lambda x: first(x) - second(x))(X).save(tmp_path / "graph")
    assert_allclose(opreg.Graph.load(tmp_path / "graph")(X), pair[0](X) - pair[1](X))


@pytest.mark.parametrize("view", [lambda h: h, lambda h: h[-1], lambda h: h.T[::2]])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_is_a_view_of_another_stays_one(view, dynamic):
    def body(x):
        states = np.tanh(x)
        return view(states), states

    def fn(x, body):
        part, states = body(x)
        part += 1
        return states

    marked = opreg.leaf("low::states", body)
    graph = opreg.capture(lambda x: fn(x, marked), dynamic=dynamic)(X)
    assert_allclose(graph(X), fn(X, body))


def test_results_that_overlap_otherwise_are_refused():
    def windows(x, shift):
        y = np.tanh(x)
        return y[:, :2], y[:, shift:]

    marked = opreg.leaf("low::windows", windows)
    assert len(opreg.capture(lambda x: marked(x, 2))(X).nodes) == 1
    with pytest.raises(opreg.CaptureError, match=r"may share memory.*\.copy\(\)"):
        opreg.capture(lambda x: marked(x, 1))(X)


def test_results_that_take_turns_do_not_overlap_at_any_size():
    def halves(x, start):
        y = np.tanh(x)
        return y[:, ::2], y[:, start::2]

    marked = opreg.leaf("low::halves", halves)
    graph = opreg.capture(lambda x: marked(x, 1), dynamic=True)(X)
    assert_allclose(graph(X.T)[1], np.tanh(X.T)[:, 1::2])
    with pytest.raises(opreg.CaptureError, match="may share memory"):
        opreg.capture(lambda x: marked(x, 2), dynamic=True)(X)


def test_a_function_of_numpy_is_a_leaf():
    total = opreg.leaf("low::total", np.sum)
    graph = opreg.capture(lambda x: total(x, 0, keepdims=True))(X)
    assert len(graph.nodes) == 1
    assert_allclose(graph(X), X.sum(0, keepdims=True))
