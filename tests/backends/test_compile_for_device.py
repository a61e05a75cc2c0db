"""`compile(fn, device=...)`."""

import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._passes.min_cut import cheapest_side
from tests.backends.devices import Pure, Sealed, Thrifty, count, events, installed

X = np.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture
def lib():
    with opreg.Library("split") as library:
        yield library


@pytest.fixture
def host(lib):
    """An op that only the CPU has."""
    op = lib.define("host(Tensor x) -> Tensor")
    lib.impl(op, "CPU")(lambda x: x * 3)
    lib.impl(op, "Abstract")(lambda x: np.empty_like(x))
    lib.impl(op, "Autograd")(lambda ctx, grad: grad * 3)
    return op


class Noting(Pure):
    def __init__(self):
        self.ran = []

    def primitive(self, op):
        kernel = super().primitive(op)
        return lambda *args: self.ran.append(op.name) or kernel(*args)


def transfers(fn, *args):
    """The uploads and downloads of a second run, which must give what NumPy does."""
    fast = opreg.compile(fn, device="pure")
    fast(*args)
    with events() as seen:
        got = fast(*args)
    want = fn(*args)
    assert type(got) is type(want)
    np.testing.assert_allclose(got, want, atol=1e-12)
    assert not count(seen, "fallback")
    return count(seen, "upload"), count(seen, "download")


def test_all_that_can_runs_on_the_device(host):
    with installed(Noting()) as backend:
        assert transfers(lambda x: np.tanh(host(np.exp(x) + 1)).mean(), X) == (2, 2)
    assert {"prim::exp", "prim::add", "prim::tanh", "prim::reduce_sum"} <= set(backend.ran)


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (lambda host, x: host(x.T[1:]), (0, 0)),
        (lambda host, x: host(host(x).T.copy()), (0, 0)),
        (lambda host, x: host(np.zeros_like(x)), (0, 0)),
        (lambda host, x: x[0] * x[1] + x[2], (1, 1)),
        (lambda host, x: host(y := x * x) + host(y[0]) + y, (3, 2)),
        (lambda host, x: x + np.arange(4.0), (1, 1)),
        (lambda host, x: np.linalg.inv(x @ x.T + np.eye(3)), (1, 1)),
    ],
)
def test_the_fewest_transfers(host, fn, wanted):
    with installed(Pure()):
        assert transfers(lambda x: fn(host, x), X) == wanted


def test_of_equally_many_transfers_the_smallest():
    fast = opreg.compile(lambda x: (x[0] * 2)[:1].copy(), device="pure")
    with installed(Pure()):
        fast(X)
        with events() as seen:
            fast(X)
    assert [event.nbytes for event in seen] == [32, 8]


def test_the_cut_is_minimal():
    rng = random.Random(0)
    for _ in range(100):
        nets = [(set(rng.sample(range(7), rng.randint(1, 3))), rng.randint(1, 4)) for _ in range(9)]

        def cost(side, nets=nets):
            return sum(price for net, price in nets if net & side and net - side)

        sides = [{0, *s} for n in range(6) for s in itertools.combinations(range(2, 7), n)]
        assert cost(cheapest_side(nets, 0, 1)) == min(map(cost, sides))


def test_an_op_whose_decomposition_the_device_lacks_stays_whole_on_the_cpu():
    with installed(Noting(), without=["exp"]) as backend:
        assert transfers(lambda x: np.cosh(x) * x, X) == (2, 1)
    assert backend.ran == ["prim::multiply"] * 2


def test_dtypes_that_the_device_lacks_stay_on_the_cpu():
    def fn(x):
        small = (x * x).astype(np.float32)
        return (small + small).astype(np.float64) + x

    with installed(Noting(), dtypes=["float32"]) as backend:
        assert transfers(fn, X) == (1, 1)
    assert backend.ran == ["prim::add"] * 2


def test_a_composite_and_a_leaf_are_split_too(lib, host):
    mixed = lib.define("mixed(Tensor x) -> Tensor")
    lib.impl(mixed, "Composite")(lambda x: host(np.exp(x)))
    dense = opreg.leaf("split::dense", lambda x: np.sin(x))
    with installed(Noting()) as backend:
        fast = opreg.compile(lambda x: dense(mixed(x)), device="pure")
        np.testing.assert_allclose(fast(X), np.sin(3 * np.exp(X)))
    assert backend.ran == ["prim::exp", "prim::sin"]


def test_parameters_are_uploaded_once_for_each_change():
    array = X.copy()
    w = xp.asarray(array)
    fast = opreg.compile(lambda x: x @ w, device="pure")

    def uploads(rows):
        with events() as seen:
            np.testing.assert_allclose(fast(x := np.ones((rows, 3))), x @ array)
        return count(seen, "upload") - 1

    with installed(Pure()):
        assert [uploads(2), uploads(2), uploads(5)] == [1, 0, 0]
        w[0] += 1
        assert [uploads(2), uploads(5)] == [1, 0]
        array[1, 1] = 9  # This gives the Tensor no new version.
        assert [uploads(2), uploads(2)] == [1, 0]


def test_arguments_and_results_stay_where_the_function_has_them(host):
    def fn(cache, x):
        cache[0] = host(x * 2)[1]
        return cache[0], x.to("cpu") + 1, x.sum()

    with installed(Pure()):
        cache = opreg.tensor(X, device="pure")
        row, moved, total = opreg.compile(fn, device="pure")(cache, opreg.tensor(X, device="pure"))
        assert [str(t.device) for t in (row, moved, total)] == ["pure:0", "cpu", "pure:0"]
        assert cache[0].tolist() == (X[1] * 6).tolist() and np.shares_memory(row, cache)


def test_symbolic_and_data_dependent_sizes(host):
    def fn(x, scale):
        return host(x[x > 0] * scale).sum() / x.shape[0]

    with installed(Pure()):
        fast = opreg.compile(fn, device="pure", dynamic=True)
        for x, scale in ((X, 2.0), (X[:2], 3.0), (X[:1], 1.0)):
            assert fast(x, scale) == pytest.approx(fn(x, scale))
    assert len(fast._graphs) == 1


def test_a_training_step(host):
    def train(w, x):
        loss = (host(x @ w) ** 2).mean()
        (grad,) = opreg.grad(loss, [w])
        with opreg.no_grad():
            w -= 0.01 * grad
        return loss

    weights = [opreg.tensor(X.T, requires_grad=True) for _ in range(2)]
    with installed(Pure()):
        for step, w in zip((train, opreg.compile(train, device="pure")), weights, strict=True):
            losses = [step(w, X).item() for _ in range(3)]
            assert losses[2] < losses[0] and w.requires_grad
    np.testing.assert_allclose(*[w.detach().numpy() for w in weights])


def test_a_gradient_reaches_a_parameter_through_both_sides(host):
    w = opreg.tensor(X, requires_grad=True)
    with installed(Pure()):
        opreg.compile(lambda x: (host(x * w) * w).sum(), device="pure")(X).backward()
    np.testing.assert_allclose(w.grad.numpy(), 6 * X * X)


def test_a_new_kernel_moves_its_op(lib, host):
    with installed(Pure()) as backend:
        fast = opreg.compile(host, device="pure")
        assert fast(X)[0, 0] == -3
        lib.impl(host, "pure", when=lambda x: x.shape[0] == 3)(backend.kernel(lambda x: x * 5))
        assert (fast(X)[0, 0], fast(X[:2])[0, 0]) == (-5, -3)


def test_it_pickles_and_needs_its_backend():
    fast = opreg.compile(np.tanh, device="pure")
    with installed(Pure()):
        fast(X)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(fast))(X), np.tanh(X))
    with pytest.raises(opreg.BackendError, match="no backend serves the device pure"):
        fast(X)


class Compiling(Noting):
    """Runs a graph's nodes with the CPU's kernels, as one call."""

    def __init__(self):
        super().__init__()
        self.graphs = []

    def compile(self, graph):
        self.graphs.append(graph)

        def run(*buffers):
            held = {value: b._array for value, b in zip(graph.inputs, buffers, strict=True)}

            def read(arg):
                if isinstance(arg, opreg.Value):
                    return held.get(arg, arg.constant)
                return list(map(read, arg)) if isinstance(arg, list) else arg

            for node in graph.nodes:
                held[node.outputs[0]] = node.op.kernel("CPU")(*map(read, node.args))
            return [Sealed(np.array(read(value))) for value in graph.outputs]

        return run


@pytest.mark.parametrize("without", [(), "all"], ids=["with kernels", "compile alone"])
def test_a_backend_compiles_whole_parts(host, without):
    def fn(x):
        first = np.exp(x).T
        aside = host(x)  # It needs nothing of the first part, so it does not end that.
        return host(first.sum(0)[:, None] + aside) / x.shape[0] + np.arange(4.0)

    with installed(Compiling(), without=without) as backend:
        fast = opreg.compile(fn, device="pure", dynamic=True)
        for x in (X, X, X[:2]):
            np.testing.assert_allclose(fast(x), fn(x))
    assert not backend.ran and len(backend.graphs) == 4
    assert {node.op for g in backend.graphs for node in g.nodes} <= set(opreg.primitives())


class Choosing(Compiling):
    def supports(self, node):
        return node.op.name in {"opreg::cosh", "split::host", "prim::multiply", "prim::nonzero"}


def test_parts_hold_what_the_backend_supports(host):
    def fn(x):
        y = np.exp(np.square(host(np.cosh(x))))
        return np.sin(y * y), np.flatnonzero(x)

    kernels = {op.name.removeprefix("prim::") for op in opreg.primitives()} - {"exp"}
    with installed(Choosing(), without=kernels) as backend:
        for got, want in zip(opreg.compile(fn, device="pure")(X), fn(X), strict=True):
            np.testing.assert_allclose(got, want)
    assert backend.ran == ["prim::exp"]
    assert [[node.op.name for node in graph.nodes] for graph in backend.graphs] == [
        ["opreg::cosh", "split::host", "prim::multiply"],
        ["prim::multiply"],
    ]
    lines = [int(graph.nodes[0].source.rpartition(":")[2]) for graph in backend.graphs]
    assert lines == [fn.__code__.co_firstlineno + i for i in (1, 2)]


def test_results_of_a_part_get_buffers_of_their_own():
    with installed(Thrifty(), compile=lambda graph: lambda x: [x, x]):
        x = opreg.tensor(X, device="thrifty")
        first, second = opreg.compile(lambda x: (x * 1, x + 0), device="thrifty")(x)
        first[0], second[1] = 5, 6
        assert [(t.numpy() == X).all(1).tolist() for t in (x, first, second)] == [
            [True, True, True],
            [False, True, True],
            [True, False, True],
        ]


class Borrowing(Compiling):
    def borrow(self, array, index):
        self.lent.append(array)
        return Sealed(array)


def test_a_part_borrows_its_arguments_as_they_were(lib):
    clear = lib.define("clear(Tensor(a!) x) -> ()")
    lib.impl(clear, "CPU")(lambda x: x.fill(0))

    def fn(x, y):
        total = x + y
        clear(y)
        return total

    x, y = X.copy(), X.copy()
    with installed(Borrowing(), without="all", lent=[]) as backend:
        np.testing.assert_array_equal(opreg.compile(fn, device="pure")(x, y), 2 * X)
    assert np.shares_memory(backend.lent[0], x) and not y.any()


def test_a_result_is_the_array_that_the_backend_donates():
    given = []

    def donate(buffer):
        given.append(np.array(Pure().download(buffer)))
        return given[-1]

    fast = opreg.compile(lambda x: x + 1, device="pure")
    with installed(Borrowing(), without="all", lent=[], donate=donate), events() as seen:
        assert np.shares_memory(fast(X), given[0]) and (fast(X) == X + 1).all()
    assert count(seen, "upload") == count(seen, "download") == 2
    bad = installed(Borrowing(), without="all", lent=[], donate=lambda buffer: np.zeros(2))
    with bad, pytest.raises(opreg.ResultError, match="donate must keep"):
        fast(X)


@pytest.mark.parametrize("backend", [Pure, Borrowing])
def test_a_tensor_that_a_composite_closes_over_is_followed(lib, backend):
    weight = opreg.tensor(X)
    scaled = lib.define("scaled(Tensor x) -> Tensor")
    lib.impl(scaled, "Composite")(lambda x: x * weight)
    fast = opreg.compile(lambda x: scaled(x) + 1, device="pure")
    with installed(backend(), lent=[]):
        for _ in range(3):
            np.testing.assert_array_equal(fast(X), X * weight.numpy() + 1)
            weight += 1
        weight.requires_grad = True
        fast(opreg.tensor(X)).sum().backward()
    np.testing.assert_array_equal(weight.grad.numpy(), X)


@pytest.mark.parametrize("kind", ["uploads", "borrows", "donates"])
@pytest.mark.parametrize("order", "CF")
def test_results_of_a_part_lie_as_numpys_do(kind, order):
    def fn(x):
        y = x.T * 2
        return y, y.reshape(-1), x + 1, (x * 3)[:, ::2].copy()

    hooks = {"donate": lambda buffer: Pure().download(buffer).copy()} if kind == "donates" else {}
    backend = Compiling() if kind == "uploads" else Borrowing()
    x = np.array(X, order=order)
    with installed(backend, without="all", lent=[], **hooks):
        got, want = opreg.compile(fn, device="pure")(x), fn(x)
    assert [(y.strides, y.tolist()) for y in got] == [(y.strides, y.tolist()) for y in want]
    assert np.shares_memory(*got[:2]) == np.shares_memory(*want[:2])


def test_a_written_argument_is_downloaded_into_its_own_memory():
    def fn(x):
        x += 1

    fast, x = opreg.compile(fn, device="pure"), np.zeros(1 << 17)
    ones = Sealed(np.ones_like(x))
    with installed(Borrowing(), without="all", lent=[], compile=lambda graph: lambda x: [ones]):
        fast(x)
        x[...] = 0
        tracemalloc.start()
        fast(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert x.all() and peak < x.nbytes / 4


def test_a_backend_that_only_compiles_leaves_sizes_from_data_to_the_cpu():
    def fn(x):
        return np.exp(x[x > x.mean()]).sum()

    with installed(Compiling(), without="all") as backend:
        np.testing.assert_allclose(opreg.compile(fn, device="pure")(X), fn(X))
    assert "prim::exp" in {node.op.name for graph in backend.graphs for node in graph.nodes}


def test_a_host_kernel_gets_its_operand_in_the_eager_order():
    def fn(x):
        rows = np.empty_like(x)
        rows[...] = x[0]
        return in_memory(np.exp(rows))

    with opreg.Library("placed") as lib, installed(Pure()):
        in_memory = lib.define("in_memory(Tensor x) -> Tensor")
        lib.impl(in_memory, "CPU")(lambda x: x.flatten("K"))
        lib.impl(in_memory, "Abstract")(lambda x: np.empty_like(x, shape=x.size))
        np.testing.assert_allclose(opreg.compile(fn, device="pure")(X), fn(X))


def test_a_backend_may_decline_a_part_but_not_miscount():
    with installed(Noting(), compile=lambda graph: None) as backend:
        assert transfers(lambda x: np.exp(x).T * 2, X) == (1, 1) and backend.ran
    wrong = installed(Pure(), compile=lambda graph: lambda *buffers: [])
    with wrong, pytest.raises(opreg.ResultError, match="a list of 1 buffers"):
        opreg.compile(np.exp, device="pure")(X)
