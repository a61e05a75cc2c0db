"""What a graph takes and returns, what it guards, and how captures nest."""

import collections
import dataclasses
import math
import threading
import warnings

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import custom_op
from tests.compile.programs import inc, names, sine

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    data: object
    scale: float


def test_the_printed_graph():
    weight = opreg.tensor([1.0, 2.0])

    def step(x, n):
        inc(x[:n])
        return sine(x) * weight + 0.5

    first = step.__code__.co_firstlineno
    here = f"# test_capture_guards.py:{first + 1}", f"# test_capture_guards.py:{first + 2}"
    assert str(opreg.capture(step)(np.ones(2), 1)).splitlines() == [
        "graph step(x: float64[2], n=1):",
        "  parameter p0: float64[2]",
        f"  %0: float64[1] = opreg::getitem(x, [:1])  {here[0]}",
        f"  %1: float64[1] = cap::inc.functional(%0)  {here[0]}",
        f"  %2: float64[2] = opreg::assign.functional(x, %1, at=[:1])  {here[0]}",
        f"  %3: float64[2] = cap::sine(%2)  {here[1]}",
        f"  %4: float64[2] = opreg::multiply(%3, p0)  {here[1]}",
        f"  %5: float64[2] = opreg::add(%4, 0.5)  {here[1]}",
        "  x <- %2",
        "  return %5",
    ]


def test_containers_go_in_and_out():
    def fn(batch, extra):
        return {"pair": Pair(batch.data * batch.scale, None), "more": [Batch(extra["b"] + 1, 3.0)]}

    graph = opreg.capture(fn)(Batch(np.ones(2), 2.0), extra={"b": np.zeros(1)})
    result = graph(Batch(np.full(2, 4.0), 2.0), {"b": np.ones(1)})
    assert result["pair"].left.tolist() == [8, 8] and result["pair"].right is None
    assert result["more"][0].data.tolist() == [2] and result["more"][0].scale == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3), 0.0), r"x must be float64\[2\], but is float64\[3\]"),
        ((np.ones(2, np.float32), 0.0), r"but is float32\[2\]"),
        ((opreg.abstract((2,), float, "npu"), 0.0), "npu:0"),
        ((np.ones(2), -0.0), "k is the constant 0.0 in this graph, but got -0.0"),
        ((np.ones(2), 0), "but got 0"),
        (([1.0, 1.0], 0.0), r"of the form \(_, _\), but got \(\[_, _\], _\)"),
        ((np.ma.ones(2), 0.0), "MaskedArray"),
    ],
)
def test_guards(arguments, message):
    graph = opreg.capture(lambda x, k: x * k)(np.ones(2), 0.0)
    with pytest.raises(opreg.GuardError, match=message):
        graph(*arguments)


def test_a_nan_constant_is_itself():
    graph = opreg.capture(lambda x, k: x * k)(np.ones(1), math.nan)
    assert np.isnan(graph(np.ones(1), float("nan")))


def test_a_read_only_input_is_refused_before_any_write():
    def fn(a, b):
        inc(a), inc(b)

    a, b = np.zeros(1), np.zeros(1)
    graph = opreg.capture(fn)(a, b)
    b.flags.writeable = False
    with pytest.raises(opreg.GuardError, match="b is written, but is read-only"):
        graph(a, b)
    assert a == [0]


def test_numpy_scalars_are_inputs_and_python_numbers_may_be():
    graph = opreg.capture(lambda x, i: x[i])(np.arange(4.0), np.int64(1))
    assert graph(np.arange(4.0), np.int64(-1)) == 3
    fn = lambda x, n, k: (x[:n] * k, n + 1)  # noqa: E731
    part, count = opreg.capture(fn, dynamic=True)(np.ones(4, "f4"), 2, 0.5)(
        np.ones(5, "f4"), -1, 3.0
    )
    np.testing.assert_array_equal(part, np.full(4, 3, "f4"), strict=True)
    assert count == 0


def test_tensors_in_give_tensors_out():
    graph = opreg.capture(lambda x: (x + 1, x))(np.ones(2))
    x = opreg.tensor([1.0, 2.0])
    plus, same = graph(x)
    assert type(plus) is opreg.Tensor and same is x
    assert repr(graph(opreg.abstract((2,), float))[0]) == "Tensor(abstract float64[2] cpu)"


def test_a_generator_is_an_input():
    @custom_op("capg::noise(Tensor x, Generator rng) -> Tensor")
    def noise(x, rng):
        return x + rng.normal(size=x.shape)

    noise.impl_abstract(lambda x, rng: np.empty_like(x))
    fn = lambda x, rng: noise(x, rng) - noise(x, rng)  # noqa: E731
    graph = opreg.capture(fn)(np.ones(3), np.random.default_rng(0))
    got = graph(np.ones(3), np.random.default_rng(5))
    np.testing.assert_array_equal(got, fn(np.ones(3), np.random.default_rng(5)))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "branch on data.*np.where"),
        (lambda x: x.numpy(), "SCIPY_ARRAY_API"),
        (lambda x, table=np.ones(3): table[x.argmax()], r"opreg.numpy.asarray\(bare\)"),  # noqa: B008
        (lambda x: float(x[0]), r"item\(\)"),
        (lambda x: object(), "cannot return a object"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(opreg.OpregError, match=message):
        opreg.capture(fn)(np.ones(2))


def test_a_container_argument_cannot_be_changed():
    def fn(state):
        state["x"] = state["x"] + 1

    with pytest.raises(opreg.CaptureError, match="changes a list, dict or record"):
        opreg.capture(fn)({"x": np.ones(2)})


def test_the_refusal_for_a_missing_abstract_impl_can_be_pasted():
    @custom_op("capg::bare(Tensor x, *, int n) -> Tensor")
    def bare(x, *, n):
        return x * n

    fn = lambda x: bare(x, n=2)  # noqa: E731
    with pytest.raises(opreg.MissingKernelError, match='key="Composite"') as caught:
        opreg.capture(fn)(np.ones(2))
    exec(str(caught.value).split("\n\n")[1], {"opreg": opreg, "np": np})
    assert opreg.capture(fn)(np.ones(2))(np.ones(2)).tolist() == [2, 2]


def test_a_leaked_tensor_names_its_line():
    leaked = []
    opreg.capture(lambda x: leaked.append(x + 1))(np.ones(2))
    line = test_a_leaked_tensor_names_its_line.__code__.co_firstlineno + 2
    for use in (lambda t: t * 2, np.asarray, opreg.capture(lambda t: leaked[0] * t)):
        with pytest.raises(opreg.CaptureError, match=f"guards.py:{line}, was used after"):
            use(leaked[0])


def test_a_capture_inside_a_capture_is_isolated():
    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

    seen, inner = [], []

    def outer(x):
        with Log():
            inner.append(opreg.capture(lambda y: y + xp.ones(2))(np.ones(2)))
            return sine(x)

    assert names(opreg.capture(outer)(np.ones(2))) == ["cap::sine"]
    assert names(inner[0]) == ["opreg::full", "opreg::add"]
    assert seen == ["opreg::full", "opreg::add", "cap::sine"]


def test_an_inner_graph_may_close_over_outer_values_and_sizes():
    def outer(x):
        doubled = x * 2
        inner = opreg.capture(lambda y: (y + doubled) * x.shape[0])(x)
        return inner(x + 1)

    graph = opreg.capture(outer, dynamic=True)(np.ones(2))
    assert graph(np.ones(3)).tolist() == [12, 12, 12]


def test_graphs_run_the_kernels_of_today_and_guard_what_is_baked():
    with opreg.Library("capl") as library:
        op = library.define("f(Tensor x) -> Tensor")
        op.impl("CPU")(lambda x: x + 1)
        op.impl_abstract(lambda x: np.empty_like(x))
        graph = opreg.capture(op)(np.zeros(1))
        assert graph(np.zeros(1)) == [1]
        op.impl("CPU", override=True)(lambda x: x + 2)
        assert graph(np.zeros(1)) == [2]
        op.impl("Abstract", override=True)(lambda x: np.empty_like(x))
        with pytest.raises(opreg.GuardError, match="Abstract impl of capl::f has changed"):
            graph(np.zeros(1))
        graph = opreg.capture(op)(np.zeros(1))
    with pytest.raises(opreg.GuardError, match="capl::f"):
        graph(np.zeros(1))


def test_graphs_run_a_new_kernel_of_a_built_in_op():
    graph = opreg.capture(lambda x: np.tanh(x))(np.ones(1))
    graph(np.ones(1))
    with opreg.Library("opreg") as library:
        library.impl("tanh", "CPU", override=True)(lambda x: x * 7)
        assert graph(np.ones(1)) == [7]
    assert graph(np.ones(1)) == np.tanh(1)


@pytest.mark.parametrize("joint", [False, True])
def test_compile_sees_a_replaced_backward(joint):
    with opreg.Library("capb") as library:
        op = library.define("f(Tensor x) -> Tensor")
        op.impl("CPU")(lambda x: x + 0)
        op.impl_abstract(lambda x: np.empty_like(x))
        op.impl("Autograd")(lambda ctx, g: 2 * g)
        x = opreg.tensor([1.0], requires_grad=True)
        forward = opreg.compile(lambda x: op(x).sum())
        both = opreg.compile(lambda x: opreg.grad(op(x).sum(), x))
        gradient = both if joint else lambda x: opreg.grad(forward(x), x)
        assert gradient(x)[0].item() == 2
        op.impl("Autograd", override=True)(lambda ctx, g: 3 * g)
        assert gradient(x)[0].item() == 3


def test_compile_captures_once_for_each_case_and_then_warns(captures):
    @opreg.compile
    def fn(x):
        return x + 1

    for size in (1, 2, 1, 2):
        assert fn(np.zeros(size)).tolist() == [1] * size
    assert [x.shape for (x,) in captures] == [(1,), (2,)]
    with pytest.warns(UserWarning, match=r"x must be float64\[8\].*dynamic=True") as caught:
        for size in range(3, 40):
            fn(np.zeros(size))
    assert len(caught) == 1 and len(fn._graphs) == 16


def test_compiled_methods_follow_their_objects(captures):
    class Layer:
        def __init__(self, scale):
            self.weight, self.scale = opreg.tensor([1.0]), scale

        @opreg.compile(dynamic=True)
        def __call__(self, x):
            return x * self.weight * self.scale

    layers = [Layer(k) for k in range(20)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in (2, 3):
            assert [layer(np.ones(size))[0] for layer in layers] == list(range(20))
    layer = layers[3]
    layer.weight[0] = 2
    assert layer(np.ones(2))[0] == 6 and len(captures) == 20
    layer.scale = 5
    assert layer(np.ones(2))[0] == 10
    layer.weight = opreg.tensor([7.0])
    assert layer(np.ones(2))[0] == 35


def test_a_graph_of_a_method_cannot_store_a_traced_tensor():
    class Counter:
        total = None

        def add(self, x):
            self.total = x + 1

    with pytest.raises(opreg.CaptureError, match=r"stores a traced Tensor in self\.total"):
        opreg.capture(Counter.add)(counter := Counter(), np.ones(1))
    assert vars(counter) == {}


def test_many_threads_run_one_graph():
    graph = opreg.capture(lambda x: sine(inc(x)) + x)(np.zeros(50))
    wrong = []

    def work(k):
        for _ in range(50):
            if not np.allclose(graph(np.full(50, float(k))), np.sin(k + 1) + k + 1):
                wrong.append(k)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == []


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_a_traced_number_cannot_choose_a_norm(shape):
    with pytest.raises(opreg.ConversionError):
        opreg.capture(lambda x, order: np.linalg.norm(x, order))(np.ones(shape), np.int64(1))
    assert np.linalg.norm(opreg.tensor(np.ones(shape)), opreg.tensor(1)).item() == shape[0]
